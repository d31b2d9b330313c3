"""The store: a read-only mapping from key to record."""

from __future__ import annotations

import bisect
import functools
import operator
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, Sequence, ValuesView
from time import monotonic
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..errors import MissingKeyError, UsageError, printable
from ..formats.listing import decode_key, encode_key
from ..indexing.table import ENTRY, Entry, Table
from . import batches
from .handles import Info, LazyArray
from .place import frozen, read, select
from .reader import Described, Reader, Recipe
from .selection import Selection

if TYPE_CHECKING:
    from .normalizing import Normalizer

# A subset smaller than this share of an scp reads its own shapes rather than everyone's.
_RESOLVE_ALL_FROM = 0.5
# Beyond this many keys, a missing key's error does not sort them all to name its neighbours.
_MAX_SORTED_FOR_HINT = 2000


class Store(Mapping[str, Any]):
    """Random access by key to the records of some files. Make one with `mmfeat.open`.

    `store[key]` is read-only, and an `np.memmap` view wherever the bytes allow one. `store[key, rows, cols]`
    takes any NumPy index, and touches only those rows. A store is safe to share between threads, and
    pickles as paths and options.
    """

    def __init__(
        self,
        reader: Reader | Recipe,
        selection: Selection | None = None,
        normalizer: Normalizer | None = None,
    ) -> None:
        self._opened = reader if isinstance(reader, Reader) else None
        self._recipe = reader if isinstance(reader, Recipe) else None
        self._subset = selection
        self._normalizer = normalizer

    def __reduce__(self) -> tuple[Any, ...]:
        # The files are opened on first use: an error while unpickling would hang a process pool.
        return Store, (self._recipe or self._reader.recipe(), self._subset, self._normalizer)

    @property
    def _reader(self) -> Reader:
        if self._opened is None:
            if (recipe := self._recipe) is not None:
                self._opened, self._recipe = recipe.reopen(), None
            elif self._opened is None:
                raise UsageError("the store is closed")
        return self._opened

    @property
    def _selection(self) -> Selection:
        return Selection(range(len(self._reader.index.table))) if self._subset is None else self._subset

    def close(self) -> None:
        """Let go of the files. Views, subsets and lazy arrays that were handed out stay valid."""
        if self._opened is not None:
            self._opened.archives.sources.clear()
        self._opened = self._recipe = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        if self._opened is None and self._recipe is None:
            return "<mmfeat.Store, closed>"
        table, (first, *others) = self._reader.index.table, self._reader.texts
        facts = [f"{len(self):,} records" + (f" of {len(table):,}" if len(self) < len(table) else "")]
        facts += ["/".join(dict.fromkeys(codec.name for codec in table.codecs[1:]))] * (len(table.codecs) > 1)
        facts += ["normalised"] * (self._normalizer is not None)
        return printable(
            f"<mmfeat.Store {first!r}{f' and {len(others)} more' * bool(others)}: {', '.join(facts)}>"
        )

    def __len__(self) -> int:
        return len(self._selection)

    def _find(self, key: Any) -> tuple[Table, int, Entry] | None:
        try:
            name = key.encode("utf-8", "surrogateescape")
        except (AttributeError, UnicodeError):
            return None
        index = (self._opened or self._reader).index
        table = index.table
        if monotonic() > table.due:
            table = index.for_key(name)
        found = table.find(name)
        if found is None or (self._subset is not None and found[0] not in self._subset):
            return None
        return table, found[0], found[1]

    def __contains__(self, key: object) -> bool:
        return self._find(key) is not None

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def _missing(self, keys: Sequence[Any]) -> MissingKeyError:
        index, key = self._reader.index, keys[0]
        message = f"{index.inputs.anchor}: no record has the key {key!r}"
        if not isinstance(key, str):
            message += "; keys are strings, and key_at(i) gives the one at a position"
        elif index.table.order is not None or len(index.table) <= _MAX_SORTED_FOR_HINT:
            message += self._neighbours(key)
        return MissingKeyError(message + f" ({len(keys) - 1} more keys are missing too)" * (len(keys) > 1))

    def _neighbours(self, key: str) -> str:
        """The keys on either side of a missing one, as the end of a message."""
        table, order = self._reader.index.ordered()
        at = bisect.bisect_left(order, key.encode("utf-8", "replace"), key=lambda row: table.key(int(row)))
        rows = order[max(0, at - 2) : at + 2].astype(np.int64)
        names = table.names(rows[self._selection.holds(rows)])
        return f"; the nearest are {', '.join(map(repr, names))}" if names else ""

    def _place(self, key: Any) -> Any:
        if (found := self._find(key)) is None:
            raise self._missing([key])
        place = self._opened.place(*found)  # type: ignore[union-attr]
        return place if self._normalizer is None else self._normalizer.wrap(place)

    def __getitem__(self, key: Any) -> Any:
        reader = self._opened
        if type(key) is str and reader is not None and self._normalizer is None:
            # `_find` again, for the usual case only: its call would cost a tenth of a small read.
            table, now = reader.index.table, monotonic()
            if now <= table.due and key.isascii() and (found := table.find(key.encode())):
                if self._subset is None or found[0] in self._subset:
                    return reader.value(table, found[0], found[1], now, None)
        elif type(key) is tuple and key:
            return select(self._place(key[0]), key[1:])
        return frozen(self._place(key).whole())

    def __iter__(self) -> Iterator[str]:
        for rows in self._selection.chunks():
            yield from self._reader.index.whole().names(rows)

    def _entries(self) -> Iterator[tuple[Table, Iterable[tuple[str, int, Entry]]]]:
        """The keys, rows and entries, a chunk at a time."""
        for rows in self._selection.chunks():
            table = self._reader.index.whole()
            entries = table.rows[rows.start : rows.stop] if isinstance(rows, range) else table.rows.take(rows)
            if not table.header["resolved"]:
                table, entries = self._reader.resolve_ahead(table, np.asarray(rows), entries)
            numbers = rows if isinstance(rows, range) else rows.tolist()
            yield table, zip(table.names(rows), numbers, ENTRY.iter_unpack(entries.tobytes()), strict=True)

    def _each(self, own: Callable[[Any], Any] | None = None, whole: bool = True) -> Iterator[tuple[str, Any]]:
        """Each key with `Reader.value` of it, or else with its place, without looking any key up."""
        reader = self._reader
        index, value = reader.index, reader.value
        for table, chunk in self._entries():
            present = index.table
            for key, row, entry in chunk:
                current, now = table, monotonic()
                if (index.table is not present or now > present.due) and index.whole() is not present:
                    current, entry = index.table, index.table.entry(row)
                yield (
                    key,
                    value(current, row, entry, now, own) if whole else reader.place(current, row, entry),
                )

    def _places(self) -> Iterator[tuple[str, Any]]:
        normalizer, places = self._normalizer, self._each(whole=False)
        return places if normalizer is None else ((key, normalizer.wrap(place)) for key, place in places)

    def _items(self) -> Iterator[tuple[str, Any]]:
        if self._normalizer is None:
            return self._each()
        return ((key, frozen(place.whole())) for key, place in self._places())

    def _own(self, key: str, own: Callable[[Any], Any]) -> Any:
        if (found := self._find(key)) is None:
            raise self._missing([key])
        return self._reader.value(*found, monotonic(), own)

    def items(self) -> ItemsView[str, Any]:
        return _Items(self)

    def values(self) -> ValuesView[Any]:
        return _Values(self)

    def key_at(self, position: int) -> str:
        """The key at a position in iteration order; negative positions count from the end."""
        if not -len(self) <= operator.index(position) < len(self):
            raise IndexError(f"position {position} is outside a store of {len(self)} records")
        return decode_key(self._reader.index.whole().key(int(self._selection.rows[position])))

    def lazy(self, key: str) -> LazyArray:
        """An array-like with `shape`, `dtype` and `len`, which reads only what it is indexed with."""
        return LazyArray(self._place(key), self)

    def info(self, key: str) -> Info:
        """A record's `shape`, `dtype`, `codec`, `path`, `offset`, `nbytes` and `meta`. Reads no values."""
        return Info(self._place(key))

    def read(
        self,
        key: str,
        start: int = 0,
        stop: int | None = None,
        dtype: Any = None,
        out: np.ndarray | None = None,
    ) -> np.ndarray:
        """Rows `start` to `stop` as an array of your own: writable, aligned, native and in C order.

        The bounds are those of a slice. `out` must have exactly the result's shape.
        """
        return read(self._place(key), start, stop, dtype, out)

    def _describe(self) -> Described:
        """The resolved entries of this store's rows."""
        reader, subset = self._reader, self._subset
        if subset is None:
            return reader.resolved()
        if len(subset) < _RESOLVE_ALL_FROM * len(reader.index.table):
            return reader.describe(subset.array())
        table, _, entries, codecs = reader.resolved()
        return Described(table, subset.array(), entries.take(subset.array()), codecs)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """Every record's `shape[0]` in iteration order (1 for a scalar or token), as a read-only array.

        An scp that `mmfeat index` has not seen reads each record's header, once, and saves the shapes.
        """
        return frozen(np.array(self._describe().extents()[1]))

    def _rows_of(self, keys: Iterable[str]) -> np.ndarray:
        if isinstance(keys, str | bytes):
            raise UsageError(f"expected a list of keys, not the single key {keys!r}")
        listed = keys if isinstance(keys, list | tuple) else list(keys)
        rows = self._reader.find_many(listed)
        held = rows >= 0 if self._subset is None else self._subset.holds(rows)
        if np.count_nonzero(held) < len(held):
            raise self._missing([listed[i] for i in np.flatnonzero(~held).tolist()])
        return rows

    def batch(
        self,
        keys: Iterable[str],
        starts: Any = None,
        frames: int | None = None,
        pad: float = 0,
        dtype: Any = None,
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
        return self._batch_rows(self._rows_of(keys), starts, frames, pad, dtype, out)

    def _batch_rows(self, rows: np.ndarray, *arguments: Any) -> tuple[np.ndarray, np.ndarray]:
        return batches.read_batch(self._reader, rows, self._normalizer, *arguments)

    def prefetch(self, keys: Iterable[str]) -> None:
        """Have the kernel start reading these records, and return without waiting for their values."""
        batches.prefetch(self._reader, self._rows_of(keys))

    def _with_rows(self, rows: range | np.ndarray) -> Store:
        return Store(self._reader, Selection(rows), self._normalizer)

    def subset(self, keys: Iterable[str]) -> Store:
        """The store of these keys, in this order. A repeated key counts once."""
        rows = self._rows_of(keys)
        return self._with_rows(rows[np.sort(np.unique(rows, return_index=True)[1])])

    def shard(self, i: int, n: int) -> Store:
        """Part `i` of `n` contiguous parts, whose sizes differ by at most one."""
        if not 0 <= operator.index(i) < operator.index(n):
            raise UsageError(f"there is no shard {i} of {n}; shards count from 0")
        return self._with_rows(self._selection.rows[len(self) * i // n : len(self) * (i + 1) // n])

    def _between(self, low: bytes | None, high: bytes | None, nbytes: int | None) -> Store:
        """The keys whose first `nbytes` lie from `low` to `high`, in key order."""
        table, order = self._reader.index.ordered()

        def key(row: Any) -> bytes:
            return table.key(int(row))[:nbytes]

        start = 0 if low is None else bisect.bisect_left(order, low, key=key)
        stop = len(order) if high is None else bisect.bisect_right(order, high, key=key)
        rows = order[start:stop].astype(np.int64)
        return self._with_rows(rows[self._selection.holds(rows)])

    def prefix(self, prefix: str) -> Store:
        """The store of the keys that start with `prefix`, in Kaldi's bytewise order."""
        start = encode_key(prefix)
        return self._between(start, start, len(start))

    def irange(self, lo: str | None = None, hi: str | None = None) -> Store:
        """The store of the keys from `lo` to `hi`, both included, in Kaldi's bytewise order."""
        low, high = (None if bound is None else encode_key(bound) for bound in (lo, hi))
        return self._between(low, high, None)

    def normalized(self, stats: Any, *, variance: bool, by: Mapping[str, str] | None = None) -> Store:
        """This store with each column's mean removed and, with `variance`, scaled to unit variance.

        Parameters
        ----------
        stats
            What `mmfeat.stats` gives; or a Kaldi CMVN matrix; or a mapping of either, such as the store of
            a ``cmvn.scp``, keyed by speaker or by utterance.
        by
            Each key's speaker, such as the store of a ``utt2spk``.
        """
        from .normalizing import Normalizer

        if self._normalizer is not None:
            raise UsageError("this store is already normalised; normalise the plain one")
        return Store(self._reader, self._subset, Normalizer(stats, variance, by))


class _Items(ItemsView[str, Any]):
    _mapping: Store

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return self._mapping._items()


class _Values(ValuesView[Any]):
    _mapping: Store

    def __iter__(self) -> Iterator[Any]:
        return map(operator.itemgetter(1), self._mapping._items())
