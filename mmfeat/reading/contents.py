"""What a store holds: some rows of a reader, in an order, perhaps normalised.

`Store` is the public face of this. The jobs and the fronts work on it directly.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from time import monotonic
from typing import TYPE_CHECKING, Any
from zlib import crc32

import numpy as np

from ..errors import Damage, MissingKeyError, UsageError
from ..formats.kaldi.runs import SMALL
from ..formats.listing import decode_key
from ..indexing.catalog import Index
from ..indexing.table import ENTRY, Entry, Table
from ..storage.maps import view
from . import batches
from .place import MAX_ANNOUNCED_VIEW, frozen
from .reader import Described, Reader, Recipe
from .selection import Selection

if TYPE_CHECKING:
    from .normalizing import Normalizer

Found = tuple[Table, int, Entry]
"""A table, a row's number, and its entry there."""
Own = Callable[[Any], Any]
"""Makes the caller's own value of a `Place`."""

# A subset smaller than this share of an scp reads its own shapes rather than everyone's.
_RESOLVE_ALL_FROM = 0.5
# Beyond this many keys, a missing key's error does not sort them all to name its neighbours.
_MAX_SORTED_FOR_HINT = 2000


class Contents:
    def __init__(
        self, reader: Reader | Recipe, subset: Selection | None = None, normalizer: Normalizer | None = None
    ) -> None:
        self._opened = reader if isinstance(reader, Reader) else None
        self._recipe = reader if isinstance(reader, Recipe) else None
        self._subset = subset
        self.normalizer = normalizer

    def __reduce__(self) -> tuple[Any, ...]:
        # The files are opened on first use: an error while unpickling would hang a process pool.
        return Contents, (self._recipe or self.reader.recipe(), self._subset, self.normalizer)

    @property
    def reader(self) -> Reader:
        if self._opened is None:
            if (recipe := self._recipe) is not None:
                self._opened, self._recipe = recipe.reopen(), None
            elif self._opened is None:  # Unless another thread has just opened it.
                raise UsageError("the store is closed")
        return self._opened

    @property
    def index(self) -> Index:
        return self.reader.index

    @property
    def anchor(self) -> str:
        """The file or folder that messages name."""
        return self.index.inputs.anchor

    @property
    def selection(self) -> Selection:
        return Selection(range(len(self.index.table))) if self._subset is None else self._subset

    @property
    def closed(self) -> bool:
        return self._opened is None and self._recipe is None

    def close(self) -> None:
        if self._opened is not None:
            self._opened.sources.clear()
        self._opened = self._recipe = None

    def __len__(self) -> int:
        return len(self.selection)

    def __iter__(self) -> Iterator[str]:
        for rows in self.selection.chunks():
            yield from self.index.whole().names(rows)

    def key_at(self, position: int) -> str:
        return decode_key(self.index.whole().key(int(self.selection.rows[position])))

    def __contains__(self, key: object) -> bool:
        return self.find(key) is not None

    def find(self, key: Any) -> Found | None:
        try:
            name = key.encode("utf-8", "surrogateescape")
        except (AttributeError, UnicodeError):
            return None
        index = (self._opened or self.reader).index
        table = index.table
        if monotonic() > table.due:
            table = index.for_key(name)
        found = table.find(name)
        if found is None or (self._subset is not None and found[0] not in self._subset):
            return None
        return table, found[0], found[1]

    def rows_of(self, keys: Iterable[str]) -> np.ndarray:
        if isinstance(keys, str | bytes):
            raise UsageError(f"expected a list of keys, not the single key {keys!r}")
        listed = keys if isinstance(keys, list | tuple) else list(keys)
        rows = self.reader.find_many(listed)
        held = rows >= 0 if self._subset is None else self._subset.holds(rows)
        if np.count_nonzero(held) < len(held):
            raise self.missing([listed[i] for i in np.flatnonzero(~held).tolist()])
        return rows

    def missing(self, keys: Sequence[Any]) -> MissingKeyError:
        table, key = self.index.table, keys[0]
        message = f"{self.anchor}: no record has the key {key!r}"
        if not isinstance(key, str):
            message += "; keys are strings, and key_at(i) gives the one at a position"
        elif table.order is not None or len(table) <= _MAX_SORTED_FOR_HINT:
            message += self._neighbours(key)
        if keys[1:]:
            message += f" ({len(keys) - 1} more keys are missing too)"
        return MissingKeyError(message)

    def _neighbours(self, key: str) -> str:
        """The keys on either side of a missing one, as the end of a message."""
        table, order = self.index.ordered()
        at = bisect.bisect_left(order, key.encode("utf-8", "replace"), key=lambda row: table.key(int(row)))
        rows = order[max(0, at - 2) : at + 2].astype(np.int64)
        names = table.names(rows[self.selection.holds(rows)])
        return f"; the nearest are {', '.join(map(repr, names))}" if names else ""

    def place(self, key: Any, found: Found | None = None) -> Any:
        """The key's `Place`, or its `NormalizedPlace`."""
        if found is None and (found := self.find(key)) is None:
            raise self.missing([key])
        place = (self._opened or self.reader).place(*found)
        return place if self.normalizer is None else self.normalizer.wrap(place)

    def value(self, key: Any, own: Own | None = None, found: Found | None = None) -> Any:
        """A whole record, read-only. With `own`, a writable array of a bare one, and what `own` makes of any other.

        The usual case goes without `find` and a `Place`, whose calls would double the time of a small read.
        """
        reader, now = self._opened, monotonic()
        if reader is None:
            return self._through_place(key, own, found)
        if self.normalizer is not None:
            stored = Contents(reader, self._subset).value(key, self.normalizer.unscaled, found)
            values = self.normalizer.applied(key, stored)
            return frozen(values) if own is None else values
        table = reader.index.table
        if found is not None:
            table, row, entry = found
        elif now <= table.due and type(key) is str and key.isascii() and (hit := table.find(key.encode())):
            row, entry = hit
            if self._subset is not None and row not in self._subset:
                raise self.missing([key])
        elif (found := self.find(key)) is not None:
            table, row, entry = found
        else:
            raise self.missing([key])
        _, offset, nbytes, rows, cols, file, number, check, lead, _ = entry
        source: Any = reader.sources.get(file)
        codec = None
        if source is not None and table.ranges is None:
            if number:
                codec = table.codecs[number]
            elif plain := reader.targets.follower.glance(source, table.key_of(entry), offset):
                (codec, nbytes, rows, cols), check, lead = plain
        if codec is not None and nbytes <= MAX_ANNOUNCED_VIEW and (own is None or codec.is_bare):
            if now <= source.due:
                buffer, pos = source.map, offset
            else:
                buffer, base = source.window(offset - lead, offset + nbytes)
                pos = offset - base
            start = pos + codec.head
            if crc32(buffer[pos - lead : start]) == check:
                if rank := codec.plain_rank:
                    shape = (rows, cols) if rank == 2 else rows
                    if own is None:
                        return view(buffer, start, shape, codec.dtype, None)
                    return np.ndarray(shape, codec.dtype, buffer, start).copy()
                try:
                    values = codec.decode(buffer, pos, nbytes, rows, cols, 0, rows)
                except Damage as damage:
                    raise reader.place(table, row, entry).blame(damage) from None
                return frozen(values) if own is None else values
        return self._through_place(key, own, (table, row, entry))

    def _through_place(self, key: Any, own: Own | None, found: Found | None) -> Any:
        place = self.place(key, found)
        return frozen(place.whole()) if own is None else own(place)

    def _in_order(self, read: Callable[[str, Any, Found], Any], own: Any) -> Iterator[tuple[str, Any]]:
        """Each key with `read(key, own, found)`, without looking any key up."""
        reader, index = self.reader, self.index
        for rows in self.selection.chunks():
            table = index.whole()
            entries = table.entries(rows)
            if not table.header["resolved"]:
                table, entries = reader.resolve_ahead(table, np.asarray(rows), entries)
            present, numbers = index.table, rows if isinstance(rows, range) else rows.tolist()
            unpacked = ENTRY.iter_unpack(entries.tobytes())
            for key, row, entry in zip(table.names(rows), numbers, unpacked, strict=True):
                if (index.table is present and monotonic() <= present.due) or index.whole() is present:
                    yield key, read(key, own, (table, row, entry))
                else:
                    yield key, read(key, own, (index.table, row, index.table.entry(row)))

    def items(self, own: Own | None = None) -> Iterator[tuple[str, Any]]:
        return self._in_order(self.value, own)

    def places(self) -> Iterator[tuple[str, Any]]:
        return self._in_order(lambda key, _, found: self.place(key, found), None)

    def describe(self) -> Described:
        """The resolved entries of these rows."""
        reader, subset = self.reader, self._subset
        if subset is None:
            return reader.resolved()
        if len(subset) < _RESOLVE_ALL_FROM * len(reader.index.table):
            return reader.describe(subset.array())
        table, _, entries, codecs = reader.resolved()
        return Described(table, subset.array(), entries.take(subset.array()), codecs)

    def describe_if_small(self) -> Described | None:
        """For taking a chunk at once: its entries, unless it starts with a large record or commands may run."""
        if self.index.table.header["command"] or self.place(self.key_at(0)).nbytes >= SMALL:
            return None
        return self.reader.describe(self.selection.array())

    def lengths(self) -> np.ndarray:
        return self.describe().extents()[1]

    def batch(self, rows: np.ndarray, request: batches.Request) -> tuple[np.ndarray, np.ndarray]:
        return batches.read_batch(self.reader, rows, self.normalizer, request)

    def with_rows(self, rows: range | np.ndarray) -> Contents:
        return Contents(self.reader, Selection(rows), self.normalizer)

    def with_normalizer(self, normalizer: Normalizer) -> Contents:
        return Contents(self.reader, self._subset, normalizer)

    def subset(self, keys: Iterable[str]) -> Contents:
        rows = self.rows_of(keys)
        return self.with_rows(rows[np.sort(np.unique(rows, return_index=True)[1])])

    def chunks(self) -> Iterator[Contents]:
        return map(self.with_rows, self.selection.chunks())

    def shard(self, i: int, n: int) -> Contents:
        return self.with_rows(self.selection.rows[len(self) * i // n : len(self) * (i + 1) // n])

    def between(self, low: bytes | None, high: bytes | None, nbytes: int | None) -> Contents:
        """The keys whose first `nbytes` lie from `low` to `high`, in key order."""
        table, order = self.index.ordered()

        def key(row: Any) -> bytes:
            return table.key(int(row))[:nbytes]

        start = 0 if low is None else bisect.bisect_left(order, low, key=key)
        stop = len(order) if high is None else bisect.bisect_right(order, high, key=key)
        rows = order[start:stop].astype(np.int64)
        return self.with_rows(rows[self.selection.holds(rows)])
