"""The table of records over a sidecar's bytes: from a key to its row, with no Python object per key."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from typing import NamedTuple
from zlib import crc32

import numpy as np

from .. import kernels
from ..errors import FormatError
from ..formats.codec import Codec, codec_from
from ..formats.kaldi import matrix  # noqa: F401  # The usual codecs; see `_codec`.
from ..formats.listing import EXACT, ROW, Listing, decode_key
from ..formats.strings import Strings
from ..kernels.jit import undisturbed
from ..storage.timing import Recheck
from .files import FILE, check_files
from .header import CodecSpec
from .sidecar import DamagedSidecar, Sections, Sidecar

MAX_RECORDS = (1 << 31) - 1
BEFORE_KEY, AFTER_OFFSET = 72, 1536
"""The read that follows an unresolved line takes in so many bytes, which spares a small record a second one."""
Rows = range | np.ndarray
"""Numbers of rows of a table."""

_ROW = struct.Struct("<5q3I2H")
_ROW_SIZE, _unpack_row = _ROW.size, _ROW.unpack_from
_RECHECK = 500e-6
MANY_KEYS = 64
"""Fewer keys than this are not worth loading numba for."""
_VALIDATED_AT_ONCE = 1 << 13
_HASHED_AT_ONCE = 1 << 16
_LARGEST = 1 << 60
# A line that is further from the next is more likely of a subset than of so large a record.
_LONGEST_STEP = 1 << 20


class Entry(NamedTuple):
    """A row of the table. `ROW` has the same fields, and explains them."""

    key_start: int
    offset: int
    nbytes: int
    rows: int
    cols: int
    file: int
    codec: int
    header_crc: int
    key_distance: int
    key_nbytes: int


_new = tuple.__new__  # A named tuple's own constructor would take as long as the rest of a lookup.


def each_entry(entries: np.ndarray) -> Iterator[Entry]:
    return map(_new, [Entry] * len(entries), _ROW.iter_unpack(entries.tobytes()))


def slot_shift(count: int) -> int:
    return 32 - min(32, (3 * count).bit_length())


def hash_slots(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An open-addressed table of row + 1, and the rows that share their hash with another."""
    count = len(hashes)
    if count > MAX_RECORDS:
        raise FormatError(f"there are {count} records, and one store holds {MAX_RECORDS}; open fewer files")
    shift = slot_shift(count)
    blocks = [slice(at, min(count, at + _HASHED_AT_ONCE)) for at in range(0, count, _HASHED_AT_ONCE)]
    ordered = np.empty(count, "<u8")
    pairs = ordered.view([("row", "<u4"), ("hash", "<u4")])
    pairs["hash"] = hashes
    for block in blocks:
        pairs["row"][block] = np.arange(block.start, block.stop)
    ordered.sort()
    # Pages that are never written take no memory, so there is room for the longest possible overflow.
    slots, last, suspects = np.zeros((1 << 32 - shift) + count + 1, "<u4"), -1, [np.empty(0, "<u4")]
    for block in blocks:
        # In hash order, linear probing puts a key in its home slot or just after the key before it.
        steps = np.arange(block.stop - block.start)
        places = np.maximum((pairs["hash"][block].astype(np.int64) >> shift) - steps, last + 1)
        places = np.maximum.accumulate(places) + steps
        slots[places], last = pairs["row"][block] + 1, int(places[-1])
        near = pairs[block.start : block.stop + 1]
        same = np.flatnonzero(near["hash"][1:] == near["hash"][:-1])
        suspects += [near["row"][same], near["row"][same + 1]]
    shared = np.concatenate(suspects)
    return slots[: max(1 << 32 - shift, last + 1) + 1], np.unique(shared) if len(shared) else shared


def _codec(spec: CodecSpec) -> Codec:
    if spec[0] not in Codec.classes:
        with undisturbed():
            from ..formats import table  # noqa: F401  # Loading a format registers its codecs.
    try:
        codec: Codec = codec_from(*spec)
        if codec.is_possible():
            return codec
    except Exception:  # A dtype's description can be wrong in a dozen ways.
        pass
    raise DamagedSidecar(f"has the impossible codec {spec}")


class Table:
    """It never changes. Its sidecar may be damaged or forged, so `Index` has it checked before it is read."""

    def __init__(self, sidecar: Sidecar, *, is_sound: bool = False) -> None:
        self.sidecar, self.header, self.is_sound = sidecar, sidecar.header, is_sound
        self.codecs = [_codec(spec) for spec in self.header.codecs]
        """An entry's `codec` counts into these from 1."""
        self.rows = sidecar.array("rows", ROW)
        self.keys = sidecar.array("keys", np.uint8)
        self.slots = sidecar.array("slots", np.uint32)
        self.files = sidecar.array("files", FILE)
        self.ranges = sidecar.array("ranges", "4<i8") if "ranges" in self.header.sections else None
        """Each row's first and last row and first and last column; -1 where open."""
        self.note_starts = sidecar.array("note_starts", "<i8") if "notes" in self.header.sections else None
        """Where each row's note starts, and where the last ends. Only the lines of manifests have notes."""
        self.recheck = Recheck(_RECHECK if sidecar.is_mapped else math.inf)
        self._shift = slot_shift(len(self.rows))
        self._buffer, self._slots = sidecar.buffer, self.slots.data
        self._rows_at, self._keys_at = sidecar.start("rows"), sidecar.start("keys")
        ranges_fit = self.ranges is None or len(self.ranges) == len(self.rows)
        if self.note_starts is not None:
            ranges_fit &= self.ranges is not None and len(self.note_starts) == len(self.rows) + 1
        slots_fit = len(self.slots) > 1 << 32 - self._shift
        if not (slots_fit and ranges_fit and 0 < self.header.inputs <= len(self.files)):
            raise DamagedSidecar("has sections whose sizes do not agree")

    def __len__(self) -> int:
        return len(self.rows)

    def sections(self) -> Sections:
        return {name: self.sidecar.array(name, np.uint8) for name in self.header.sections}

    def input_files(self) -> np.ndarray:
        return np.frombuffer(self.sidecar.read("files", 0, self.header.inputs * FILE.itemsize), FILE)

    def check_all(self) -> None:
        """Raise `DamagedSidecar` unless every checksum holds, and every field lies in its range."""
        if self.is_sound:
            return
        self.sidecar.check_all()
        check_files(self.sidecar)
        for start in range(0, len(self), _VALIDATED_AT_ONCE):
            self._validate(slice(max(0, start - 1), start + _VALIDATED_AT_ONCE))
        if self.slots[-1] or self.slots.max() > len(self):
            raise DamagedSidecar("has an impossible hash table")
        self.is_sound = True

    def check_lookup(self, key: bytes) -> None:
        """Check just the bytes that `find(key)` and a read of that record will use."""
        read, slot = self.sidecar.read, crc32(key) >> self._shift
        while number := int.from_bytes(read("slots", 4 * slot, 4), "little"):
            entry = Entry._make(_ROW.unpack(read("rows", (number - 1) * _ROW_SIZE, _ROW_SIZE)))
            if read("keys", entry.key_start, entry.key_nbytes) == key:
                if self.ranges is not None:
                    read("ranges", self.ranges.strides[0] * (number - 1), self.ranges.strides[0])
                if self.note_starts is not None:
                    start, stop = struct.unpack("<2q", read("note_starts", 8 * (number - 1), 16))
                    read("notes", start, stop - start)
                self._validate(slice(number - 1, number))
                return
            slot += 1

    def _validate(self, part: slice) -> None:
        entries = self.rows[part]
        key_starts, offsets, nbytes, rows, cols, files, codecs, _, distances, key_sizes = (
            entries[name].astype(np.int64) for name in Entry._fields
        )
        key_ends = key_starts + key_sizes
        # A negative number has its top bit set, so one comparison bounds all of these on both sides.
        sound = ((key_starts | offsets + 1 | nbytes | rows | cols).view(np.uint64) < _LARGEST) & (
            (key_ends < len(self.keys)) & (files < len(self.files)) & (distances <= np.maximum(offsets, 0))
        )
        sound[1:] &= key_starts[1:] == key_ends[:-1] + 1
        # Only a list's line may be unresolved.
        sound &= (codecs <= len(self.codecs)) & ((codecs > 0) | (files >= self.header.inputs))
        for number in np.flatnonzero(np.bincount(codecs[sound])).tolist():
            if number:
                fits = self.codecs[number - 1].fits(nbytes, rows, cols) & (offsets >= 0)
                sound &= (codecs != number) | fits
            elif self.header.resolved:
                sound &= codecs > 0
        if self.ranges is not None:
            first_rows, last_rows, _, last_cols = (ranges := self.ranges[part]).T
            sound &= ((ranges >= (-1, -1, -1, EXACT)) & (ranges < _LARGEST)).all(1)
            is_exact = last_cols == EXACT
            sound &= ~is_exact | (first_rows >= 0) & (last_rows >= first_rows - 1)
            if self.note_starts is not None:
                starts, stops = self.note_starts[:-1][part], self.note_starts[1:][part]
                sound &= (starts >= 0) & (starts <= stops) & (stops <= self.header.sections["notes"][1])
                sound &= is_exact | (starts == stops)
        if sound.all():
            keys = self.keys[key_starts[0] : key_ends[-1] + 1]
            if len(keys) - np.count_nonzero(keys) == len(entries) and not self.keys[key_ends].any():
                return
        raise DamagedSidecar(f"has an impossible entry at or after row {part.start + int(sound.argmin())}")

    def find(self, key: bytes) -> tuple[int, Entry] | None:
        """The key's row and its entry."""
        buffer, slot = self._buffer, crc32(key) >> self._shift
        while number := self._slots[slot]:
            row = number - 1
            entry: Entry = _new(Entry, _unpack_row(buffer, self._rows_at + row * _ROW_SIZE))
            start = self._keys_at + entry.key_start
            if buffer[start : start + entry.key_nbytes] == key:
                return row, entry
            slot += 1
        return None

    def find_many(self, keys: bytes, count: int, many: int = MANY_KEYS) -> np.ndarray | None:
        """The rows of `count` keys that each end with a NUL; -1 where missing. None if there are more NULs."""
        if count < many:
            rows = [found[0] if (found := self.find(key)) else -1 for key in keys.split(b"\0")[:-1]]
            return np.array(rows, np.int64) if len(rows) == count else None
        out, wanted = np.empty(count, np.int64), np.frombuffer(keys, np.uint8)
        table = self.slots, self._shift, self.rows.view(np.uint8), self.keys
        return out if kernels.load("lookup").find_many(wanted, *table, out) else None

    def entry(self, row: int) -> Entry:
        return _new(Entry, _unpack_row(self._buffer, self._rows_at + row * _ROW_SIZE))

    def likely_size(self, row: int, entry: Entry) -> int:
        """The record's size. An unresolved line's ends before the next line's, if that is near; otherwise 0."""
        if entry.codec or row + 1 == len(self.rows):
            return entry.nbytes
        following = self.entry(row + 1)
        step = following.offset - entry.offset
        return step if following.file == entry.file and 0 < step <= _LONGEST_STEP else 0

    def entries(self, rows: Rows) -> np.ndarray:
        return self.rows[rows.start : rows.stop] if isinstance(rows, range) else self.rows.take(rows)

    def note(self, row: int) -> bytes:
        if self.note_starts is None:
            return b""
        at = self.sidecar.start("notes")
        return self._buffer[at + self.note_starts.item(row) : at + self.note_starts.item(row + 1)]

    def key_of(self, entry: Entry) -> bytes:
        start = self._keys_at + entry.key_start
        return self._buffer[start : start + entry.key_nbytes]

    def key(self, row: int) -> bytes:
        return self.key_of(self.entry(row))

    def listing(self) -> Listing:
        """The records of one file, as its scan listed them."""
        listing = Listing()
        for codec in self.codecs:
            listing.number(codec)
        listing.add_run(self.rows.copy(), self.keys.tobytes(), self.key_strings(self.rows).checksums())
        return listing

    def key_strings(self, entries: np.ndarray) -> Strings:
        starts = entries["key_start"] + self._keys_at
        return Strings(self._buffer, starts, entries["key_nbytes"].astype(np.int64))

    def packed_keys(self, rows: Rows) -> bytes:
        """The keys of some rows, each ending with a NUL."""
        if not isinstance(rows, range) or not rows:
            return self.key_strings(self.entries(rows)).packed()
        first, last = self.entry(rows[0]), self.entry(rows[-1])
        return self.keys[first.key_start : last.key_start + last.key_nbytes + 1].tobytes()

    def names(self, rows: Rows) -> list[str]:
        return decode_key(self.packed_keys(rows)).split("\0")[:-1]
