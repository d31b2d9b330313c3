"""The offset table over a sidecar's bytes: from a key to its row, with no Python object per key."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from ..errors import FormatError
from ..formats.codec import codec_from
from ..formats.listing import ROW, decode_key, place_keys
from ..storage.gzip import Checkpoints
from ..storage.version import Version
from .sidecar import Sidecar

Entry = tuple[int, ...]
"""A row of the table, with the fields of `ROW`."""
ENTRY = struct.Struct("<5q3I2H")
MAX_RECORDS = (1 << 31) - 1

# An input is named by the caller; the others are named by an input that is a list.
DATA, LIST, SKIPPED, TARGET, COMMAND = range(5)
UNSEEN = Version(-1, 0, 0, 0)
_FILE = struct.Struct("<11q")
FILE_FIELDS = _FILE.size // 8

_unpack_entry, _ENTRY_SIZE = ENTRY.unpack_from, ENTRY.size


class File(NamedTuple):
    name: str
    role: int
    version: Version = UNSEEN
    parent: int = 0
    """The list that names it."""
    gzip: Checkpoints | None = None


def pack_files(files: list[File]) -> dict[str, Any]:
    rows, names, points = [], bytearray(), bytearray()
    for file in files:
        name = file.name.encode("utf-8", "surrogateescape")
        size, checkpoints = file.gzip or (-1, b"")
        rows.append(
            _FILE.pack(
                *file.version,
                file.role,
                file.parent,
                len(names),
                len(name),
                size,
                len(points),
                len(checkpoints),
            )
        )
        names += name + b"\0"
        points += checkpoints
    return {"files": b"".join(rows), "names": names, "gzip": points}


def hash_slots(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An open-addressed table of row + 1, and the rows that share their hash with another."""
    count = len(hashes)
    if count > MAX_RECORDS:
        raise FormatError(f"there are {count} records, and one store holds {MAX_RECORDS}; open fewer files")
    shift = slot_shift(count)
    ordered = hashes.astype(np.uint64) << 32 | np.arange(count, dtype=np.uint64)
    ordered.sort()
    rows, ordered = ordered.astype(np.uint32), (ordered >> 32).view(np.int64)
    # In hash order, linear probing puts a key in its home slot or just after the key before it.
    steps = np.arange(count)
    places = np.maximum.accumulate((ordered >> shift) - steps) + steps
    slots = np.zeros(max(1 << 32 - shift, places.max(initial=0) + 1) + 1, "<u4")
    slots[places] = rows + 1
    same = np.flatnonzero(ordered[1:] == ordered[:-1])
    return slots, np.sort(rows[np.union1d(same, same + 1)] if len(same) else rows[:0])


def slot_shift(count: int) -> int:
    return 32 - min(32, (3 * count).bit_length())


def keep_rows(rows: np.ndarray, keys: bytes, keep: np.ndarray) -> tuple[np.ndarray, bytes]:
    kept = rows[keep]
    place_keys(kept)
    return kept, np.frombuffer(keys, np.uint8)[np.repeat(keep, rows["key_nbytes"] + 1)].tobytes()


def _finder(
    buffer: Any, slots: Any, shift: int, rows_at: int, keys_at: int
) -> Callable[[bytes], tuple[int, Entry] | None]:
    """The lookup of a key's row and entry, as a closure, which is quicker than attributes."""
    unpack, size, before_rows = ENTRY.unpack_from, ENTRY.size, rows_at - ENTRY.size

    def find(key: bytes) -> tuple[int, Entry] | None:
        slot = crc32(key) >> shift
        while number := slots[slot]:
            entry = unpack(buffer, before_rows + number * size)
            start = keys_at + entry[0]
            if buffer[start : start + entry[9]] == key:
                return number - 1, entry
            slot += 1
        return None

    return find


class Table:
    """Immutable. Whoever reads it first makes sure, through `Index`, that those bytes are sound."""

    def __init__(self, sidecar: Sidecar) -> None:
        self.sidecar = sidecar
        self.header = header = sidecar.header
        self.codecs: list[Any] = [
            None,
            *(codec_from(*spec[:-1], tuple(spec[-1])) for spec in header["codecs"]),
        ]
        self.rows = sidecar.array("rows", ROW)
        self.row_bytes = sidecar.array("rows", np.uint8)
        self.keys = sidecar.array("keys", np.uint8)
        self.slots = sidecar.array("slots", np.uint32)
        self.files = sidecar.array("files", np.int64).reshape(-1, FILE_FIELDS)
        sections = header["sections"]
        self.ranges = sidecar.array("ranges", np.int64).reshape(-1, 4) if "ranges" in sections else None
        self.order = sidecar.array("order", np.uint32) if "order" in sections else None
        self.shift = slot_shift(len(self.rows))
        self.due = 0.0
        """Until this time on the monotonic clock, the table may be read without asking `Index`."""
        self._buffer = sidecar.buffer
        self._rows_at, self._keys_at = sidecar.start("rows"), sidecar.start("keys")
        self.find = _finder(sidecar.buffer, self.slots.data, self.shift, self._rows_at, self._keys_at)

    def __len__(self) -> int:
        return len(self.rows)

    def sections(self) -> dict[str, Any]:
        return {name: self.sidecar.array(name, np.uint8) for name in self.header["sections"]}

    def check_lookup(self, key: bytes) -> None:
        """Check just the bytes that `find(key)` and a read of that record will use."""
        read, slot = self.sidecar.read, crc32(key) >> self.shift
        while number := int.from_bytes(read("slots", 4 * slot, 4), "little"):
            entry = ENTRY.unpack(read("rows", (number - 1) * _ENTRY_SIZE, _ENTRY_SIZE))
            if read("keys", entry[0], entry[9]) == key:
                if self.ranges is not None:
                    read("ranges", 32 * (number - 1), 32)
                return
            slot += 1

    def entry(self, row: int) -> Entry:
        return _unpack_entry(self._buffer, self._rows_at + row * _ENTRY_SIZE)

    def entries(self, rows: range | np.ndarray) -> np.ndarray:
        return self.rows[rows.start : rows.stop] if isinstance(rows, range) else self.rows.take(rows)

    def key_of(self, entry: Entry) -> bytes:
        start = self._keys_at + entry[0]
        return self._buffer[start : start + entry[9]]

    def key(self, row: int) -> bytes:
        return self.key_of(self.entry(row))

    def packed_keys(self, rows: range | np.ndarray) -> bytes:
        """The keys of some rows, each ending with a NUL."""
        if not len(rows):
            return b""
        if isinstance(rows, range):
            last = self.entry(rows[-1])
            return self.keys[self.entry(rows[0])[0] : last[0] + last[9] + 1].tobytes()
        starts, sizes = self.rows["key_start"][rows], self.rows["key_nbytes"][rows].astype(np.int64) + 1
        ends = np.cumsum(sizes)
        return self.keys[np.repeat(starts - (ends - sizes), sizes) + np.arange(ends[-1])].tobytes()

    def names(self, rows: range | np.ndarray) -> list[str]:
        return decode_key(self.packed_keys(rows)).split("\0")[:-1]

    def file(self, number: int) -> File:
        read: Callable[[str, int, int], bytes] = self.sidecar.read
        fields = _FILE.unpack(read("files", number * _FILE.size, _FILE.size))
        role, parent, name_start, name_nbytes, size, points_start, points_nbytes = fields[4:]
        gzip = Checkpoints(size, read("gzip", points_start, points_nbytes)) if size >= 0 else None
        return File(
            decode_key(read("names", name_start, name_nbytes)), role, Version(*fields[:4]), parent, gzip
        )
