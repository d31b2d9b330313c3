"""The records that the lines of a Lhotse manifest mean: windows on matrices that are stored in several ways."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from .errors import Damage, StaleIndexError
from .formats import lilcom
from .formats.codec import Layout
from .formats.listing import decode_key
from .formats.lists import split_range
from .formats.manifests import Storage, chunk_sizes
from .indexing.index import Index
from .indexing.scp import Judge, Located
from .indexing.table import Entry, Table
from .record import Readable, Record
from .storage.source import Source
from .transforms.base import Transformed
from .transforms.ranges import Part, Range, with_range


def stale(path: str, key: str, offset: int, finding: object) -> StaleIndexError:
    return StaleIndexError(
        f"{path}: {key!r} at byte {offset} {finding}; the file is damaged, or was written again after its manifest"
    )


class Chunks(Transformed):
    """A record that is several lilcom streams. A read fetches only those that it needs, and stops at its last row."""

    def __init__(self, record: Record, sizes: Sequence[int]) -> None:
        super().__init__(record, record.shape, record.dtype)
        self._record, self._sizes = record, sizes
        self._offsets = list(itertools.accumulate(sizes, initial=record.offset))

    def compute(self, out: np.ndarray, start: int) -> None:
        source, step, stop = self._record.source, lilcom.CHUNK_ROWS, start + len(out)
        first, end = start // step, -(-stop // step)
        low, high = self._offsets[first], self._offsets[end]
        if high > source.size:
            raise stale(source.path, self.key, low, f"ends at byte {high}, but the file has {source.size}")
        beyond = min(source.size, high + len(lilcom.MAGIC))
        buffer, base = source.window(low, beyond)
        try:
            # A stream that is not decoded to its end must show by its neighbour that it has the stated size.
            ends_early = stop % step and stop < self.length
            if ends_early and not lilcom.MAGIC.startswith(buffer[high - base : beyond - base]):
                raise Damage("has a lilcom stream that does not end where its manifest says")
            data = np.frombuffer(buffer, np.uint8, high - low, low - base)
            shape = (self.length - first * step, *self.shape[1:])
            lilcom.decode_into(out, data, self._sizes[first:end], shape, step, start - first * step)
        except Damage as damage:
            raise stale(source.path, self.key, low, damage) from None


class _Lengthened(Transformed):
    """A record with its last row once more, as Lhotse gives a cut that rounding has left one row short."""

    def __init__(self, input: Readable) -> None:
        super().__init__(input, (input.length + 1, *input.shape[1:]), input.dtype)

    def compute(self, out: np.ndarray, start: int) -> None:
        rows = self.input.length
        if start < rows:
            self.input.fill(out[: rows - start], start)
        if start + len(out) > rows:
            self.input.fill(out[-1:], rows - 1)


def _window(record: Readable, key: str, bounds: Range) -> Readable:
    top, stop, rows = bounds.first_row, bounds.last_row + 1, record.length
    if not (record.is_array and record.shape) or stop > rows + (top < rows):
        finding = f"has the shape {record.shape}, and its cut needs rows {top} to {stop}"
        raise stale(record.stored.source.path, key, record.stored.offset, finding)
    if top or stop < rows or record.key != key:
        record = Part(record, range(top, min(stop, rows)))
        record.key = key
    return _Lengthened(record) if stop > rows else record


class Cuts:
    """Follows the rows of an index that have a note. `open_table` gives the lookup for a table that one names."""

    def __init__(self, index: Index, open_table: Callable[[str], Callable[[str], Readable]]) -> None:
        self._index, self._open_table = index, open_table
        self._judges: dict[int, Judge] = {}
        self._tables: dict[int, Callable[[str], Readable]] = {}

    def locate(
        self, table: Table, row: int, entry: Entry, key: str, source: Source, held: Source
    ) -> Readable:
        """`held` is the row's `source`, perhaps with some of its bytes read already."""
        storage, _, details = table.note(row).partition(b" ")
        record: Readable
        if storage == Storage.CHUNKS:
            record = self._chunks(self._record(table, entry, key, source, held), details)
        elif storage == Storage.FILE:
            record = self._record(table, entry, key, source, held)
            if ",".join(map(str, record.shape)).encode() != details:
                finding = f"has the shape {record.shape}, and its manifest gives ({decode_key(details)})"
                raise stale(source.path, key, 0, finding)
        elif storage == Storage.OFFSET:
            brackets, _, stored_key = details.partition(b" ")
            record = self._record(table, entry, key, source, held, stored_key)
            if brackets:
                record = with_range(record, self._bounds(brackets))
        elif storage == Storage.TABLE:
            if entry.file not in self._tables:
                self._tables[entry.file] = self._open_table(source.path)
            record = self._tables[entry.file](decode_key(details))
        else:
            raise self._forged()
        assert table.ranges is not None
        return _window(record, key, Range(*table.ranges[row].tolist()))

    def _record(
        self, table: Table, entry: Entry, key: str, source: Source, held: Source, name: bytes | None = None
    ) -> Record:
        if entry.codec:
            layout = Layout(table.codecs[entry.codec - 1], entry.nbytes, entry.rows, entry.cols)
            found = Located(entry.offset, layout, entry.header_crc, entry.key_distance)
        else:
            if (judge := self._judges.get(entry.file)) is None or judge.source is not source:
                judge = self._judges[entry.file] = Judge(source, self._index.options)
            found = judge.follow(held, name, entry.offset)
        offset, layout, header_crc, key_distance = found
        return Record(key, held, offset, *layout, header_crc, key_distance, b"", self._index.discard)

    def _chunks(self, record: Record, details: bytes) -> Chunks:
        try:
            _, sizes = chunk_sizes(b"0," + details)
        except Damage:
            raise self._forged() from None
        fits = len(sizes) == -(-record.rows // lilcom.CHUNK_ROWS) and sum(sizes) == record.nbytes
        if not (fits and isinstance(record.codec, lilcom.Lilcom)):
            raise self._forged()
        return Chunks(record, sizes)

    def _bounds(self, brackets: bytes) -> list[int]:
        try:
            return split_range(b"archive" + brackets)[1]
        except ValueError:
            raise self._forged() from None

    def _forged(self) -> StaleIndexError:
        self._index.discard()
        return StaleIndexError(f"{self._index.inputs.anchor}: its sidecar was wrong; open the store again")
