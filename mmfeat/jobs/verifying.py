"""`mmfeat.verify`: read everything, and report every problem."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .. import parallel
from ..errors import Error, FileError, MissingFileError, UsageError, printable
from ..formats.kaldi.examples import Example
from ..formats.sparse import Sparse
from ..indexing.catalog import Index, find_sidecar
from ..indexing.inputs import Inputs, as_texts, find_inputs
from ..indexing.sidecar import DamagedSidecar
from ..options import Options, make_options
from ..reading.contents import Contents
from ..reading.reader import Reader
from .shards import pieces_of, shards_of, small_at_once

if TYPE_CHECKING:
    from concurrent.futures import Executor

_Widths = dict[int, tuple[int, list[str]]]
"""For each width of matrices, their number and their first keys."""

_KEYS_NAMED = 5


class Problem(NamedTuple):
    """`kind` is ``damage``, ``duplicate``, ``missing``, ``nonfinite``, ``width`` or ``sidecar``."""

    kind: str
    key: str | None
    message: str

    def __str__(self) -> str:
        return printable(self.message)


def _is_finite(value: Any) -> bool:
    if isinstance(value, Example):
        return all(_is_finite(member.features) for member in value.values())
    if isinstance(value, Sparse):
        value = value.data
    return (
        not isinstance(value, np.ndarray | np.generic)
        or value.dtype.kind not in "fc"
        or bool(np.isfinite(np.asarray(value)).all())
    )


def _note_width(widths: _Widths, width: int, count: int, keys: list[str]) -> None:
    so_far, named = widths.get(width, (0, []))
    widths[width] = so_far + count, (named + keys)[:_KEYS_NAMED]


def _one_by_one(chunk: Contents, widths: _Widths) -> Iterator[Problem]:
    for key, row in zip(chunk, map(int, chunk.selection.rows), strict=True):
        try:
            table = chunk.index.whole()
            place = chunk.place(key, (table, row, table.entry(row)))
            if not all(map(_is_finite, pieces_of(place))):
                yield Problem("nonfinite", key, f"{place.source.path}: {key!r} holds NaN or infinity")
        except Error as error:
            yield Problem("missing" if isinstance(error, FileError) else "damage", key, str(error))
            continue
        if place.codec.ndim == 2 and place.height and not place.codec.widths_vary:
            _note_width(widths, place.width, 1, [key])


def _of_shard(shard: Contents) -> tuple[list[Problem], _Widths]:
    problems: list[Problem] = []
    widths: _Widths = {}
    for chunk in shard.chunks():
        batch = small_at_once(chunk)
        if batch is None or not _is_finite(batch[0]):
            problems += _one_by_one(chunk, widths)
        elif batch[0].ndim == 3:
            _note_width(widths, batch[0].shape[2], len(chunk), list(chunk))
    return problems, widths


def _sidecar_problems(inputs: Inputs, options: Options) -> Iterator[Problem]:
    table, state = find_sidecar(inputs, options)
    if table is not None:
        try:
            table.sidecar.check_all()
        except DamagedSidecar as damage:
            state = f"damaged: {table.sidecar.path} {damage}"
    if state.startswith("damaged"):
        yield Problem("sidecar", None, f"{state.removeprefix('damaged: ')}; it has been built again")


def _duplicates(contents: Contents) -> Iterator[Problem]:
    if contents.index.table.header["duplicates"]:
        for key, count in collections.Counter(contents).items():
            if count > 1:
                yield Problem("duplicate", key, f"{contents.anchor}: {key!r} occurs {count} times")


def _odd_widths(anchor: str, widths: _Widths) -> Iterator[Problem]:
    usual = max(widths, key=lambda width: widths[width][0], default=0)
    for width, (count, keys) in widths.items():
        if width != usual:
            named = ", ".join(map(repr, keys))
            message = f"{anchor}: {count} records have {width} columns ({named}), and {widths[usual][0]} have {usual}"
            yield Problem("width", keys[0], message)


def _once_per_file(problems: list[Problem]) -> list[Problem]:
    """A missing archive is one problem, not one for each of its keys."""
    counts = collections.Counter(problem.message for problem in problems)
    return [
        problem if count == 1 else problem._replace(message=f"{problem.message} ({count} keys are affected)")
        for problem in problems
        if (count := counts.pop(problem.message, 0))
    ]


def verify(source: Any, *, executor: Executor | None = None, **options: Any) -> list[Problem]:
    """Scan and read everything afresh, and list what is wrong. The list is empty if all is sound.

    `source` and `options` are as for `mmfeat.open`; the shards are read on `executor`.
    """
    texts, given = as_texts(source), make_options(**options)
    lenient = given._replace(
        salvage=True, duplicates="all" if given.duplicates == "error" else given.duplicates
    )
    problems: list[Problem] = []
    try:
        inputs = find_inputs(texts, given)
        problems += _sidecar_problems(inputs, lenient)
        index = Index(inputs, lenient, executor, rescan=True)
        index.check_options()
    except UsageError:
        raise
    except Error as error:
        return [
            *problems,
            Problem("missing" if isinstance(error, MissingFileError) else "damage", None, str(error)),
        ]
    contents = Contents(Reader(texts, index))
    problems += [Problem("damage", None, message) for message in index.damage()]
    problems += _duplicates(contents)
    widths: _Widths = {}
    for found, more in parallel.run(_of_shard, shards_of(contents), executor, "verifying"):
        problems += found
        for width, (count, keys) in more.items():
            _note_width(widths, width, count, keys)
    return [*_once_per_file(problems), *_odd_widths(inputs.anchor, widths)]
