"""What a scan finds: one fixed-size row a record, and the keys packed together."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..errors import Damage, FormatError, Truncated
from ..storage.source import Source
from .codec import Codec, Layout
from .strings import checksums

MAX_KEY = 4096
KEY = rb"[!-~\x80-\xfe]{1,%d}" % MAX_KEY
"""The keys that a Kaldi table can have."""

ROW = np.dtype(
    [
        ("key_start", "<i8"),
        ("offset", "<i8"),
        ("nbytes", "<i8"),
        ("rows", "<i8"),
        ("cols", "<i8"),
        ("file", "<u4"),
        ("codec", "<u4"),  # Counted from 1; 0 while the record has not been looked at.
        (
            "header_crc",
            "<u4",
        ),  # CRC-32 of the bytes from `key_distance` before the offset to the end of the header.
        ("key_distance", "<u2"),
        ("key_nbytes", "<u2"),
    ]
)
_FLUSH = 1 << 14


def encode_key(key: str) -> bytes:
    return key.encode("utf-8", "surrogateescape")


def decode_key(key: bytes) -> str:
    return key.decode("utf-8", "surrogateescape")


class Hints(NamedTuple):
    """What a scanner cannot learn from the bytes."""

    stem: str
    """The key of a record that has none of its own."""
    kind: str | None = None
    raw: tuple[str, int] | None = None


class Listing:
    """Grows a record or a run of records at a time. Python objects last only until the next flush."""

    def __init__(self, progress: Callable[[int], None] | None = None) -> None:
        self.codecs: dict[Codec, int] = {}
        self.uses_stem = False
        self.progress = progress
        self.clear()

    def clear(self) -> None:
        self.count = 0
        self._pending_keys: list[bytes] = []
        self._pending_rows: list[tuple[int, ...]] = []
        self._chunks: list[tuple[np.ndarray, bytes, np.ndarray]] = []

    def number(self, codec: Codec) -> int:
        return self.codecs.setdefault(codec, len(self.codecs) + 1)

    def add(
        self, key: bytes, offset: int, record: Layout, header_crc: int, key_distance: int = 0, file: int = 0
    ) -> None:
        codec, nbytes, rows, cols = record
        self._pending_keys.append(key)
        self._pending_rows.append(
            (0, offset, nbytes, rows, cols, file, self.number(codec), header_crc, key_distance, len(key))
        )
        self.count += 1
        if self.progress is not None:
            self.progress(offset)
        if len(self._pending_keys) >= _FLUSH:
            self._flush()

    def add_from(self, source: Source, key: str, offset: int, record: Layout) -> None:
        """Add a record that is not preceded by its key, once it is seen to fit in the file."""
        if not source.holds(offset + record.nbytes):
            raise Truncated(record.nbytes, source.size - offset)
        self.add(encode_key(key), offset, record, zlib.crc32(source.peek(offset, record.codec.head)))

    def add_run(self, rows: np.ndarray, keys: bytes, hashes: np.ndarray) -> None:
        """Add many rows. Each of `keys` ends with a NUL, and `hashes` are their checksums."""
        self._flush()
        self._chunks.append((rows, keys, hashes))
        self.count += len(rows)
        if self.progress is not None and len(rows):
            self.progress(int(rows["offset"][-1]))

    def absorb(self, other: Listing, file: int, rename: Callable[[bytes], bytes] | None = None) -> None:
        """Take over the rows of another listing, whose files are numbered from `file` here."""
        codecs, numbers = list(other.codecs), [0, *map(self.number, other.codecs)]
        for rows, keys, hashes in other._chunks:
            if numbers != list(range(len(numbers))):
                rows["codec"] = np.array(numbers)[rows["codec"]]
            if file:
                rows["file"] += file
            if rename is not None:
                names = list(map(rename, keys.split(b"\0")[:-1]))
                rows["key_nbytes"] = list(map(len, names))
                keys, hashes = b"\0".join([*names, b""]), checksums(names)
            self.add_run(rows, keys, hashes)
        for key, row in zip(other._pending_keys, other._pending_rows, strict=True):
            record = Layout(codecs[row[6] - 1], *row[2:5])
            self.add(key if rename is None else rename(key), row[1], record, row[7], row[8], file)

    def _flush(self) -> None:
        if keys := self._pending_keys:
            self._chunks.append(
                (np.array(self._pending_rows, ROW), b"\0".join([*keys, b""]), checksums(keys))
            )
            self._pending_keys, self._pending_rows = [], []

    def finish(self) -> tuple[np.ndarray, bytes, np.ndarray]:
        """The rows, the keys and the keys' checksums."""
        self._flush()
        rows, keys, hashes = zip(*self._chunks or [(np.empty(0, ROW), b"", checksums([]))], strict=True)
        self._chunks, start = [], 0
        for chunk, packed in zip(rows, keys, strict=True):
            place_keys(chunk, start)
            start += len(packed)
        # As bytes: NumPy would copy structured arrays field by field.
        table = np.concatenate([chunk.view(np.uint8) for chunk in rows]).view(ROW)
        return table, b"".join(keys), np.concatenate(hashes)


def place_keys(rows: np.ndarray, start: int = 0) -> None:
    """Set each row's `key_start` for keys packed in row order."""
    sizes = rows["key_nbytes"].astype(np.int64) + 1
    rows["key_start"] = np.cumsum(sizes) - sizes + start


def single_record(source: Source, hints: Hints, listing: Listing, describe: Callable[[], Layout]) -> None:
    """Scan a file that is one record, keyed by the file's stem."""
    listing.uses_stem = True
    try:
        record = describe()
        listing.add_from(source, hints.stem, 0, record)
    except Damage as damage:
        raise damage.at(source.path, 0, hints.stem) from None
    if surplus := source.size - record.nbytes:
        raise FormatError(
            f"{source.path}: {hints.stem!r} ends at byte {record.nbytes}, but {surplus} more bytes follow; "
            "the file is damaged, or is several files joined"
        )
