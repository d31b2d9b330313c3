"""The store: an index, a selection of its rows, and a chain of transforms, as a read-only mapping."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, Sequence, ValuesView
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

import numpy as np

from .batch import Request, batch_of_run, fill_batch
from .caching import cached_property
from .errors import Error, MissingKeyError, UsageError, printable
from .formats.kaldi.matrix import Compressed
from .formats.listing import decode_key, encode_key
from .handles import Info, LazyArray
from .indexing.index import Index
from .indexing.table import MANY_KEYS, Rows
from .locator import Locator, Recipe
from .options import Options, Path
from .outputs import read_array
from .passes import fetch_ahead, is_cold, read_in_order
from .record import Readable, Value, frozen
from .runs import MIN_RECORDS, read_run
from .selection import Selection
from .shapes import Shapes, shapes_of, shapes_of_all, stated_lengths
from .slicing import select
from .storage.source import NOTHING
from .transforms.base import Transform, is_store
from .transforms.function import Function
from .transforms.tables import TableOrPath
from .urls import without_credentials

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

Result = TypeVar("Result")

# Beyond this many keys, a missing key's error does not sort them all to name its neighbours.
_MAX_SORTED_FOR_HINT = 2000


class Store(Mapping[str, Value]):
    """Random access by key to the records of some files. Make one with `mmfeat.open`.

    `store[key]` is read-only, and an `np.memmap` view wherever the bytes allow one. `store[key, rows, cols]`
    takes any NumPy index, and touches only those rows. A store is safe to share between threads, and
    pickles as paths and options.
    """

    def __init__(
        self,
        locator: Locator | Recipe,
        subset: Selection | None = None,
        transforms: tuple[Transform, ...] = (),
    ) -> None:
        self._locator = locator if isinstance(locator, Locator) else None
        self._recipe = locator if isinstance(locator, Recipe) else None
        self._subset = subset
        self.transforms = transforms

    def __reduce__(self) -> tuple[object, ...]:
        # The files are opened on first use: an error while unpickling would hang a process pool.
        recipe = self._recipe or self.locator.recipe(None if self._subset is None else self._subset.rows)
        return Store, (recipe, self._subset, self.transforms)

    def __deepcopy__(self, memo: object) -> Store:
        # Nothing in a store changes, so a copy shares its files. That also keeps a temporary file alive.
        return Store(self._recipe or self.locator, self._subset, self.transforms)

    def close(self) -> None:
        """Let go of the files. Views, subsets and lazy arrays that were handed out stay valid."""
        self.release()
        self._locator = self._recipe = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        if self._locator is None and self._recipe is None:
            return "<mmfeat.Store, closed>"
        table, (first, *others) = self.index.table, self.locator.texts
        name = f"{first!r} and {len(others)} more" if others else repr(first)
        facts = (
            f"{len(self):,} records" + (f" of {len(table):,}" if len(self) < len(table) else ""),
            "/".join(dict.fromkeys(codec.name for codec in table.codecs)),
            *(transform.name for transform in self.transforms),
        )
        return printable(f"<mmfeat.Store {without_credentials(name)}: {', '.join(filter(None, facts))}>")

    # Keys.

    def __len__(self) -> int:
        return len(self.selection)

    def __iter__(self) -> Iterator[str]:
        names = (self.index.whole().names(rows) for rows in self.selection.chunks())
        return itertools.chain.from_iterable(names)

    def __contains__(self, key: object) -> bool:
        index = self.index
        try:
            name = encode_key(key)  # type: ignore[arg-type]
        except (AttributeError, UnicodeError):
            return False
        found = index.for_key(name).find(name)
        return found is not None and (self._subset is None or found[0] in self._subset)

    def key_at(self, position: int) -> str:
        """The key at a position in iteration order; negative positions count from the end."""
        if not -len(self) <= operator.index(position) < len(self):
            raise IndexError(f"position {position} is outside a store of {len(self)} records")
        return decode_key(self.index.whole().key(int(self.selection.rows[position])))

    # Reading one record.

    def __getitem__(self, key: Any) -> Value:
        if type(key) is tuple and key:
            return select(self.record(key[0]), key[1:])
        record = self.record(key)
        return record.read(0, record.length)

    def get(self, key: Any, default: Any = None) -> Value:
        return self[key] if key in self else default  # noqa: SIM401

    def lazy(self, key: str) -> LazyArray:
        """An array-like with `shape`, `dtype` and `len`, which reads only what it is indexed with."""
        return LazyArray(self.record(key, keep=True), self.lazy)

    def info(self, key: str) -> Info:
        """A record's `shape`, `dtype`, `codec`, `path`, `offset`, `nbytes` and `meta`. Reads no values."""
        return Info(self.record(key, keep=True))

    def read(
        self,
        key: str,
        start: int = 0,
        stop: int | None = None,
        dtype: DTypeLike | None = None,
        out: np.ndarray | None = None,
    ) -> np.ndarray:
        """Rows `start` to `stop` as an array of your own: writable, aligned, native and in C order.

        The bounds are those of a slice. `out` must have exactly the result's shape.
        """
        return read_array(self.record(key), start, stop, dtype, out)

    # Reading many.

    def items(self) -> ItemsView[str, Value]:
        return _Items(self)

    def values(self) -> ValuesView[Value]:
        return _Values(self)

    @cached_property
    def lengths(self) -> np.ndarray:
        """Every record's `shape[0]` in iteration order (1 for a scalar or token), as a read-only array.

        An scp that `mmfeat index` has not seen reads each record's header, once, and saves the shapes.
        """
        if not self.transforms:
            stated = stated_lengths(self.index.whole(), self.selection)
            return frozen(np.array(self.shapes().lengths()) if stated is None else stated)
        return frozen(self.transforms[-1].lengths(self._before(-1)))

    def batch(
        self,
        keys: Iterable[str],
        starts: ArrayLike | None = None,
        frames: int | None = None,
        pad: float = 0,
        dtype: DTypeLike | None = None,
        out: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Decode records into one writable array of shape (keys, frames, ...), and give the rows each filled.

        Parameters
        ----------
        starts
            The first row to read: one number, or one for each key.
        frames
            The rows to read of each. By default all of them, padded to the longest or to the end of `out`.
        pad
            What fills the rows after a record's end.
        out
            An array to decode into, such as a pinned buffer. It is untouched if the arguments are refused.
        """
        listed, request = _listed(keys), Request(starts, frames, pad, dtype, out)
        if len(listed) == 1:
            return fill_batch(self.locator, [self.record(listed[0])], request)
        # Decoding loads numba anyway, and then the kernel is the quicker lookup for fewer keys too.
        is_compressed = any(isinstance(codec, Compressed) for codec in self.index.table.codecs)
        return self.batch_of_rows(self.rows_of(listed, MIN_RECORDS if is_compressed else MANY_KEYS), request)

    def prefetch(self, keys: Iterable[str]) -> None:
        """Start fetching these records, and return without waiting for their values."""
        rows = self.rows_of(keys)
        if self.runs_commands or not len(rows):
            return
        if self.index.table.note_starts is None or self.locator.is_remote:
            fetch_ahead(self.locator, rows)
        else:  # A manifest's line may name a key of another table, so its row does not say where the bytes are.
            for record in self._before(0).records_at(rows):
                record.stored.prefetch(0, record.stored.length)
        for step, transform in enumerate(self.transforms):
            transform.prefetch(self.with_rows(rows)._before(step))

    # Other stores over the same files.

    def subset(self, keys: Iterable[str] | ArrayLike) -> Store:
        """The store of these keys, in this order; a set's are in the store's order. A repeated key counts once.

        A boolean for each record, such as `store.lengths >= 200`, keeps those where it is true.
        """
        if (mask := as_mask(keys, len(self))) is not None:
            kept = self.with_rows(self.selection.take(np.flatnonzero(mask)))
            if "lengths" in self.__dict__:  # They may have taken a pass over other tables.
                kept.__dict__["lengths"] = frozen(self.lengths[mask])
            return kept
        rows = self.rows_of(cast("Iterable[str]", keys))
        if isinstance(keys, set | frozenset):  # Its order differs between processes, and so would shards.
            in_order = self.selection.array()
            return self.with_rows(in_order[np.isin(in_order, rows)])
        return self.with_rows(rows[np.sort(np.unique(rows, return_index=True)[1])])

    def shard(self, i: int, n: int) -> Store:
        """Part `i` of `n` contiguous parts, whose sizes differ by at most one."""
        if not 0 <= operator.index(i) < operator.index(n):
            raise UsageError(f"there is no shard {i} of {n}; shards count from 0")
        return self.with_rows(self.selection.rows[len(self) * i // n : len(self) * (i + 1) // n])

    def prefix(self, prefix: str) -> Store:
        """The store of the keys that start with `prefix`, in Kaldi's bytewise order."""
        start = _bound(prefix)
        return self._between(start, start, len(start))

    def irange(self, lo: str | None = None, hi: str | None = None) -> Store:
        """The store of the keys from `lo` to `hi`, both included, in Kaldi's bytewise order."""
        low, high = (None if bound is None else _bound(bound) for bound in (lo, hi))
        return self._between(low, high, None)

    def map(self, *transforms: Transform | Callable[[str, Value], Value]) -> Store:
        """This store with the transforms applied, in this order, as records are read.

        A plain function is called with a key and that whole record, writable. It must keep the number of rows.
        """
        store = self
        for given in transforms:
            if isinstance(given, type) or not (isinstance(given, Transform) or callable(given)):
                raise UsageError(f"map takes transforms, such as Deltas(), and functions, not {given!r}")
            transform = given.bind(store) if isinstance(given, Transform) else Function(given)
            store = Store(self.locator, self._subset, (*store.transforms, transform))
        return store

    def normalized(self, stats: Any, *, variance: bool, by: TableOrPath | None = None) -> Store:
        """This store with each column's mean removed and, with `variance`, scaled to unit variance.

        Parameters
        ----------
        stats
            What `mmfeat.stats` gives; or a Kaldi CMVN matrix; or a mapping of either, keyed by speaker or by
            utterance; or a file that `mmfeat.load_stats` reads, such as a ``cmvn.scp``.
        by
            Each key's speaker: a store, a mapping or the path of a ``utt2spk``.
        """
        from .transforms.cmvn import normalizer

        return self.map(normalizer(stats, variance, by, self))

    # The rest is for the jobs and the fronts, and is not part of the public interface.

    @property
    def options(self) -> Options:
        return self.index.options

    @property
    def locator(self) -> Locator:
        if self._locator is None:
            if (recipe := self._recipe) is not None:
                self._locator, self._recipe = recipe.reopen(), None
            elif self._locator is None:  # Unless another thread has just opened it.
                raise UsageError("the store is closed")
        return self._locator

    @property
    def index(self) -> Index:
        return self.locator.index

    @property
    def selection(self) -> Selection:
        return Selection(range(len(self.index.table))) if self._subset is None else self._subset

    @property
    def name(self) -> str:
        return without_credentials(self.index.inputs.anchor)

    @property
    def runs_commands(self) -> bool:
        return self.locator.runs_commands

    def open_table(self, path: Path, format: str | None = None) -> Store:
        """Open a side table, such as a utt2spk."""
        return Store(Locator.open(path, self.options.for_table(format)))

    def release(self) -> None:
        """Let go of the open files, also those that the transforms read. A later read opens them again."""
        if self._locator is not None:
            self._locator.archives.release()
        for transform in self.transforms:
            for table in filter(is_store, transform.tables()):
                table.release()

    def only_record(self) -> Readable | None:
        """The record of a file that holds one and no key, such as ``final.mat``."""
        is_keyless = len(self) == 1 and self.index.table.header.stem is not None
        return self.record(self.key_at(0)) if is_keyless else None

    def _before(self, step: int) -> Store:
        return Store(self.locator, self._subset, self.transforms[:step])

    def check(self) -> None:
        """Raise now what the transforms would raise for some key later, as far as their tables can tell."""
        for step, transform in enumerate(self.transforms):
            transform.check(self._before(step))
        if self.transforms:
            self.lengths  # noqa: B018

    def with_rows(self, rows: Rows) -> Store:
        return Store(self.locator, Selection(rows), self.transforms)

    def without_selection(self) -> Store:
        return Store(self.locator, None, self.transforms)

    def chunks(self) -> Iterator[Store]:
        return map(self.with_rows, self.selection.chunks())

    def shapes(self) -> Shapes:
        """The stored shapes, before any transform."""
        if self._subset is None:
            return shapes_of_all(self.locator)
        return shapes_of(self.locator, self._subset.array())

    def _transformed(self, record: Readable) -> Readable:
        for transform in self.transforms:
            record = transform.apply(record)
        return record

    def record(self, key: str, keep: bool = False) -> Readable:
        """The key's record, located and not yet read. `keep` is for one that may be read much later."""
        locator = self._locator or self.locator
        try:
            name = key.encode("utf-8", "surrogateescape")
        except (AttributeError, UnicodeError):
            raise self.missing([key]) from None
        table = locator.index.table
        if table.recheck.is_due():
            table = locator.index.for_key(name)
        row, entry = table.find(name) or (0, None)
        if entry is None or (self._subset is not None and row not in self._subset):
            raise self.missing([key])
        record = locator.locate(table, row, entry, key, name, NOTHING, keep)
        return self._transformed(record) if self.transforms else record

    def rows_of(self, keys: Iterable[str], many: int = MANY_KEYS) -> np.ndarray:
        listed = _listed(keys)
        try:
            rows = self.index.whole().find_many(encode_key("\0".join([*listed, ""])), len(listed), many)
        except (TypeError, UnicodeError):
            rows = None
        if rows is None or not (rows >= 0 if self._subset is None else self._subset.holds(rows)).all():
            raise self.missing([key for key in listed if key not in self])
        return rows

    def records_at(self, rows: np.ndarray) -> list[Readable]:
        return list(read_in_order(self.locator, rows, self._transformed))

    def batch_of_rows(self, rows: np.ndarray, request: Request) -> tuple[np.ndarray, np.ndarray]:
        if not len(rows):
            raise UsageError("a batch needs at least one key")
        if not self.transforms and (batch := batch_of_run(self.locator, rows, request)) is not None:
            return batch
        wants_whole_records = request.frames is None and request.starts is None
        if wants_whole_records and not self.transforms and self.index.table.ranges is None:
            if is_cold(self.locator, rows):
                fetch_ahead(self.locator, rows)
        return fill_batch(self.locator, self.records_at(rows), request)

    def read_each(
        self,
        read: Callable[[Readable], Result],
        on_error: Callable[[int, str, Error], Result] | None = None,
        *,
        will_be_read: bool = False,
    ) -> Iterator[Result]:
        """`read(record)` for every record in order. Where storage is slow, it is called ahead, on threads."""
        transformed = (lambda record: read(self._transformed(record))) if self.transforms else read
        chunks = (
            read_in_order(
                self.locator, rows, transformed, on_error, wants_values=True, will_be_read=will_be_read
            )
            for rows in self.selection.chunks()
        )
        return itertools.chain.from_iterable(chunks)

    def copies(self, copy: Callable[[Readable], Value]) -> Iterator[tuple[str, Value]]:
        """Each key with `copy(record)`, which for a plain array must be that array, as the caller's own."""
        for chunk in self.chunks():
            run = None if self.transforms else read_run(self.locator, chunk.selection.rows, as_array=True)
            if run is not None:
                yield from zip(chunk, map(np.array, run.values()), strict=True)
            else:
                yield from zip(chunk, chunk.read_each(copy, will_be_read=not self.transforms), strict=True)

    def missing(self, keys: Sequence[object], *, always_suggest: bool = False) -> MissingKeyError:
        key = keys[0]
        message = f"{self.name}: no record has the key {key!r}"
        if not isinstance(key, str):
            message += "; keys are strings, and key_at(i) gives the one at a position"
        elif always_suggest or len(self.index.table) <= _MAX_SORTED_FOR_HINT:
            table, order = self.index.whole(), self.index.order()
            name = key.encode("utf-8", "replace")
            at = bisect.bisect_left(order, name, key=lambda row: table.key(int(row)))
            rows = order[max(0, at - 2) : at + 2].astype(np.int64)
            if nearest := table.names(rows[self.selection.holds(rows)]):
                message += f"; the nearest are {', '.join(map(repr, nearest))}"
        if keys[1:]:
            message += f" ({len(keys) - 1} more keys are missing too)"
        return MissingKeyError(message)

    def _between(self, low: bytes | None, high: bytes | None, nbytes: int | None) -> Store:
        """The keys whose first `nbytes` lie from `low` to `high`, in key order."""
        table, order = self.index.whole(), self.index.order()

        def key(row: np.integer) -> bytes:
            return table.key(int(row))[:nbytes]

        start = 0 if low is None else bisect.bisect_left(order, low, key=key)
        stop = len(order) if high is None else bisect.bisect_right(order, high, key=key)
        rows = order[start:stop].astype(np.int64)
        return self.with_rows(rows[self.selection.holds(rows)])


def _listed(keys: Iterable[str]) -> Sequence[str]:
    if isinstance(keys, str | bytes):
        raise UsageError(f"expected a list of keys, not the single key {keys!r}")
    return keys if isinstance(keys, list | tuple) else list(keys)


def _bound(text: str) -> bytes:
    if not isinstance(text, str):
        raise UsageError(f"keys are strings, and {text!r} is not one")
    return encode_key(text)


def as_mask(given: object, size: int) -> np.ndarray | None:
    """`given` as an array, if it is booleans rather than keys."""
    is_listed = isinstance(given, list | tuple) and given and isinstance(given[0], bool | np.bool_)
    if not (is_listed or hasattr(given, "__array__")) or (mask := np.asarray(given)).dtype != bool:
        return None
    if mask.shape != (size,):
        raise UsageError(f"the mask has the shape {mask.shape}, and there are {size} records to choose from")
    return mask


def _whole(record: Readable) -> Value:
    return record.read(0, record.length)


class _Items(ItemsView[str, Value]):
    """Iterates in one pass, without looking any key up."""

    _mapping: Store

    def __iter__(self) -> Iterator[tuple[str, Value]]:
        return zip(self._mapping, self._mapping.read_each(_whole), strict=True)


class _Values(ValuesView[Value]):
    """Iterates in one pass, without looking any key up."""

    _mapping: Store

    def __iter__(self) -> Iterator[Value]:
        return self._mapping.read_each(_whole)
