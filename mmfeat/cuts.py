"""The records that the lines of a Lhotse manifest mean: windows on matrices that are stored in several ways."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .errors import Damage, StaleIndexError
from .formats import lilcom
from .formats.listing import decode_key
from .formats.lists import split_range
from .formats.manifests import Storage, chunk_sizes
from .indexing.index import Index
from .indexing.table import Table
from .record import Readable, Record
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
        buffer, base = source.window_from(self._record.held, low, beyond)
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


class Cut(NamedTuple):
    """A line of a manifest: how its matrix is stored, and which rows of that it means."""

    key: str
    storage: bytes
    details: bytes
    bounds: Range

    @property
    def is_in_table(self) -> bool:
        return self.storage == Storage.TABLE

    @property
    def stored_key(self) -> bytes:
        """The key before the matrix in its archive, if the manifest says."""
        return self.details.partition(b" ")[2] if self.storage == Storage.OFFSET else b""


def _rows_of(cut: Cut, record: Readable) -> Readable:
    top, stop, rows = cut.bounds.first_row, cut.bounds.last_row + 1, record.length
    if not (record.is_array and record.shape) or stop > rows + (top < rows):
        finding = f"has the shape {record.shape}, and its cut needs rows {top} to {stop}"
        raise stale(record.stored.source.path, cut.key, record.stored.offset, finding)
    if top or stop < rows or record.key != cut.key:
        record = Part(record, range(top, min(stop, rows)))
        record.key = cut.key
    return _Lengthened(record) if stop > rows else record


class Cuts:
    """Gives the cuts of one index their rows. `open_table` gives the lookup for a table that one names."""

    def __init__(self, index: Index, open_table: Callable[[str], Callable[[str], Readable]]) -> None:
        self._index, self._open_table = index, functools.cache(open_table)

    def at(self, table: Table, row: int, key: str) -> Cut | None:
        """None if the row is not from a manifest."""
        if table.ranges is None or not (note := table.note(row)):
            return None
        storage, _, details = note.partition(b" ")
        return Cut(key, storage, details, Range(*table.ranges[row].tolist()))

    def from_table(self, cut: Cut, path: str) -> Readable:
        """A cut whose matrix is found by its key in another table."""
        return _rows_of(cut, self._open_table(path)(decode_key(cut.details)))

    def window(self, cut: Cut, stored: Record) -> Readable:
        """Any other cut, of the record that its row leads to."""
        record: Readable = stored
        if cut.storage == Storage.CHUNKS:
            record = self._chunks(stored, cut.details)
        elif cut.storage == Storage.FILE:
            if ",".join(map(str, record.shape)).encode() != cut.details:
                finding = f"has the shape {record.shape}, and its manifest gives ({decode_key(cut.details)})"
                raise stale(stored.source.path, cut.key, 0, finding)
        elif cut.storage != Storage.OFFSET:
            raise self._forged()
        elif brackets := cut.details.partition(b" ")[0]:
            record = with_range(stored, self._bounds(brackets))
        return _rows_of(cut, record)

    def _chunks(self, record: Record, details: bytes) -> Chunks:
        try:
            _, sizes = chunk_sizes(b"0," + details)
        except Damage:
            raise self._forged() from None
        fits = len(sizes) == -(-record.length // lilcom.CHUNK_ROWS) and sum(sizes) == record.nbytes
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
