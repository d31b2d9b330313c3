"""`mmfeat.stats`: each column's mean and variance, in one pass."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from .. import kernels, opening, parallel
from ..arriving import Arriving, one_pass
from ..errors import FormatError, UsageError
from ..moments import GroupedStats, Stats
from ..options import Path, make_options
from ..outputs import read_array
from ..record import Readable
from ..store import Store
from ..transforms import statistics
from ..transforms.tables import as_table, speaker_of
from .shards import as_one_array, pieces_of, shards_of

if TYPE_CHECKING:
    from concurrent.futures import Executor


class _Sums:
    """Sums about the first row, which lies near the mean however far both are from zero."""

    def __init__(self, key: str, first_row: np.ndarray) -> None:
        self.key, self.count = key, 0
        self.origin = first_row.astype(np.float64)
        self.sums, self.squares = np.zeros((2, len(first_row)))

    def stats(self) -> Stats:
        shift = self.sums / self.count
        variance = np.maximum(self.squares / self.count - shift * shift, 0)
        return Stats(self.count, self.origin + shift, variance)


def _speaker(by: Mapping[str, Any] | None, key: str) -> str | None:
    return None if by is None else speaker_of(key, by)


def _rows_of(record: Readable) -> tuple[str, Iterable[np.ndarray]]:
    """A record's key and its rows, a bounded number at a time. A vector is one row."""
    codec = record.stored.codec
    if not (record.is_array and record.shape) or record.dtype.kind not in "biuf":
        raise UsageError(f"{record.key!r} is a {codec.name} record, which has no columns of numbers")
    if len(record.shape) > 1:
        return record.key, map(np.asarray, pieces_of(record))
    if record.is_audio:
        return record.key, (piece[:, None] for piece in pieces_of(record))
    return record.key, [read_array(record)]


def _one_by_one(store: Store | Arriving) -> Iterator[tuple[str, np.ndarray]]:
    return ((key, piece) for key, pieces in store.read_each(_rows_of) for piece in pieces)


def _pieces(
    shard: Store | Arriving, by: Mapping[str, Any] | None
) -> Iterator[tuple[str, str | None, np.ndarray]]:
    """A key, its speaker, and rows of that record and perhaps of the speaker's next ones."""
    chunks: Iterable[Store | Arriving] = shard.chunks() if isinstance(shard, Store) else [shard]
    for chunk in chunks:
        if isinstance(chunk, Arriving) or (data := as_one_array(chunk)) is None:
            yield from ((key, _speaker(by, key), rows) for key, rows in _one_by_one(chunk) if rows.size)
            continue
        keys, start = list(chunk), 0
        speakers = [None] * len(keys) if by is None else [_speaker(by, key) for key in keys]
        for speaker, same in itertools.groupby(speakers):
            stop = start + len(list(same))
            yield keys[start], speaker, data[start:stop]
            start = stop


def _of_shard(by: Mapping[str, Any] | None, shard: Store | Arriving) -> dict[Any, tuple[str, Stats]]:
    accumulate = kernels.load("moments").accumulate
    groups: dict[Any, _Sums] = {}
    for key, group, values in _pieces(shard, by):
        exact = np.float32 if values.dtype.itemsize < 4 or values.dtype.str[1:] == "f4" else np.float64
        values = np.ascontiguousarray(values, exact).reshape(-1, values.shape[-1])
        sums = groups.get(group) or groups.setdefault(group, _Sums(key, values[0]))
        if values.shape[1] != len(sums.origin):
            raise _widths_differ(key, values.shape[1], sums.key, len(sums.origin))
        accumulate(values, sums.origin, sums.sums, sums.squares)
        sums.count += len(values)
        # A pipe cannot be searched for the record afterwards.
        if isinstance(shard, Arriving) and not np.isfinite(sums.squares).all():
            raise _not_finite(key)
    if not all(np.isfinite(sums.squares).all() for sums in groups.values()):
        key = next((key for key, values in _one_by_one(shard) if not np.isfinite(values).all()), "a record")
        raise _not_finite(key)
    return {group: (sums.key, sums.stats()) for group, sums in groups.items()}


def _not_finite(key: str) -> FormatError:
    return FormatError(
        f"{key!r} holds NaN or infinity, so there are no statistics; mmfeat verify lists them all"
    )


def _widths_differ(key: str, width: int, other: str, other_width: int) -> UsageError:
    return UsageError(
        f"{key!r} has {width} columns and {other!r} has {other_width}, so they share no statistics"
    )


@overload
def stats(source: Any, *, by: None = None, executor: Executor | None = None, **options: Any) -> Stats: ...
@overload
def stats(
    source: Any, *, by: Mapping[str, Any] | Path, executor: Executor | None = None, **options: Any
) -> GroupedStats: ...
def stats(source: Any, *, by: Any = None, executor: Executor | None = None, **options: Any) -> Any:
    """The count of rows, and each column's mean and deviation, in float64.

    Columns are the last axis, and a vector counts as one row.

    Parameters
    ----------
    source, **options
        A store, or what `mmfeat.open` or `mmfeat.stream` takes. An archive from a pipe is read as it
        arrives, in this process.
    by
        Each key's speaker, as a mapping or the path of a ``utt2spk``. The result is then a dict of `Stats`.
    executor
        Where to read the shards. The result does not depend on it.
    """
    with one_pass(source, **options) as store:
        by = None if by is None else as_table(by, store, "token")
        if isinstance(store, Arriving):
            return _total([_of_shard(by, store)], by, store.name)
        parts = parallel.run(functools.partial(_of_shard, by), shards_of(store), executor, "statistics")
        return _total(parts, by, store.index.inputs.anchor)


def _total(
    parts: Iterable[dict[Any, tuple[str, Stats]]], by: Mapping[str, Any] | None, name: str
) -> Stats | GroupedStats:
    totals: dict[Any, tuple[str, Stats]] = {}
    for part in parts:
        for group, (key, more) in part.items():
            first, so_far = totals.get(group) or (key, Stats(0, more.mean, more.var))
            if len(more.mean) != len(so_far.mean):
                raise _widths_differ(key, len(more.mean), first, len(so_far.mean))
            totals[group] = first, so_far + more
    if not totals:
        raise UsageError(f"{name}: there are no rows to take statistics of")
    if by is None:
        return totals[None][1]
    grouped = GroupedStats({group: total for group, (_, total) in totals.items()})
    grouped.by = by
    return grouped


def load_stats(path: Path, **options: Any) -> Stats | GroupedStats:
    """Read saved statistics: Kaldi's matrix or a table of them, or those of WeNet, ESPnet, ParallelWaveGAN or FunASR.

    `options` are those of `mmfeat.open`. `column` chooses among the arrays of a speech synthesis recipe's npz.
    """
    given = make_options(**options)
    of_table = given._replace(column=None)
    found = statistics.load(path, given, lambda file: opening.open_with(file, of_table)).stats
    if isinstance(found, Stats):
        return found
    return GroupedStats(
        opening.as_store(found).read_each(lambda record: (record.key, statistics.stored_stats(record)))
    )
