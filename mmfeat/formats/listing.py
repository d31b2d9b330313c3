"""What a scan finds: one fixed-size row a record, and the keys packed together."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..errors import Damage, FormatError, Truncated
from ..storage.source import Source
from .codec import Codec, Layout
from .packed import PackedRows
from .strings import checksums

BOM = b"\xef\xbb\xbf"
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
        # CRC-32 of the bytes from `key_distance` before the offset to the end of the header.
        ("header_crc", "<u4"),
        ("key_distance", "<u2"),
        ("key_nbytes", "<u2"),
    ]
)
EXACT = -2
"""In place of a range's last column, it says that just these rows are meant, as by a Lhotse cut or an HTK script."""
_FLUSH = 1 << 14
_FEW_ROWS = 256
PACK_FROM = 1 << 20
"""Beyond so many rows, memory matters more than the time that packing them takes."""
TORN = "runs into a stretch of zeros, as a crash leaves; the file is damaged"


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
    salvage: bool = False
    is_named: bool = False
    """Whether the caller named the format, which is then read as leniently as Kaldi reads it."""
    kind_is_inferred: bool = False
    """Whether `kind` comes from the store's other files."""
    column: str | None = None


_new = tuple.__new__  # A named tuple's own constructor would take longer than the rest of `add`.


class _Pending(NamedTuple):
    """The arguments of a call of `Listing.add`."""

    key: bytes
    offset: int
    layout: Layout
    header_crc: int
    key_distance: int
    file: int


class Chunk(NamedTuple):
    """Some rows, their keys with a NUL after each, and the keys' checksums."""

    rows: np.ndarray | PackedRows
    keys: bytes
    hashes: np.ndarray

    def unpacked(self) -> np.ndarray:
        return self.rows.unpacked() if isinstance(self.rows, PackedRows) else self.rows

    def packed(self) -> Chunk:
        is_worth_it = isinstance(self.rows, np.ndarray) and len(self.rows) > _FEW_ROWS
        return self._replace(rows=PackedRows(self.unpacked())) if is_worth_it else self


class Listing:
    """Grows a record or a run of records at a time. Python objects last only until the next flush."""

    def __init__(self, progress: Callable[[int], None] | None = None) -> None:
        self.uses_stem = False
        self.progress = progress
        self.passed_over: list[bytes] | None = None
        """If the file's members have columns, the names of the first few that were not wanted."""
        self.refusal: str | None = None
        """Why one of those could not have been read."""
        self.clear()

    def clear(self) -> None:
        self.count = 0
        self.codecs: dict[Codec, int] = {}
        self._pending: list[_Pending] = []
        self._chunks: list[Chunk] = []

    def number(self, codec: Codec) -> int:
        return self.codecs.setdefault(codec, len(self.codecs) + 1)

    def replace_codec(self, old: Codec, new: Codec) -> None:
        """Read the records of one codec by another, which has the same header and shape."""
        self._flush()
        self.codecs = {new if codec is old else codec: number for codec, number in self.codecs.items()}

    def first(self) -> tuple[int, Layout]:
        """The offset and the layout of a record that was the only one added."""
        return self._pending[0].offset, self._pending[0].layout

    def keys(self) -> list[bytes]:
        self._flush()
        return [key for _, keys, _ in self._chunks for key in keys.split(b"\0")[:-1]]

    def add(
        self, key: bytes, offset: int, layout: Layout, header_crc: int, key_distance: int = 0, file: int = 0
    ) -> None:
        if layout.codec not in self.codecs:
            self.number(layout.codec)
        self._pending.append(_new(_Pending, (key, offset, layout, header_crc, key_distance, file)))
        self.count += 1
        if self.progress is not None:
            self.progress(offset)
        if len(self._pending) >= _FLUSH:
            self._flush()

    def add_from(self, source: Source, key: str, offset: int, layout: Layout) -> None:
        """Add a record that is not preceded by its key, once it is seen to fit in the file."""
        if not source.holds(offset + layout.nbytes):
            raise Truncated(layout.nbytes, source.size - offset)
        self.add(encode_key(key), offset, layout, zlib.crc32(source.peek(offset, layout.codec.head)))

    def add_run(self, rows: np.ndarray, keys: bytes, hashes: np.ndarray) -> None:
        """Add many rows. Each of `keys` ends with a NUL, and `hashes` are their checksums."""
        self._flush()
        self.count += len(rows)
        self._append(Chunk(rows, keys, hashes))
        if self.progress is not None and len(rows):
            self.progress(int(rows["offset"][-1]))

    def absorb(self, other: Listing, file: int, rename: Callable[[bytes], bytes] | None = None) -> None:
        """Take over the rows of another listing, whose files are numbered from `file` here."""
        numbers = [0, *map(self.number, other.codecs)]
        other._chunks.reverse()
        while other._chunks:
            chunk = other._chunks.pop()
            rows, keys, hashes = chunk.unpacked(), chunk.keys, chunk.hashes
            if numbers != list(range(len(numbers))):
                rows["codec"] = np.array(numbers)[rows["codec"]]
            if file:
                rows["file"] += file
            if rename is not None:
                names = list(map(rename, keys.split(b"\0")[:-1]))
                rows["key_nbytes"] = list(map(len, names))
                keys, hashes = b"\0".join([*names, b""]), checksums(names)
            self.add_run(rows, keys, hashes)
        for key, offset, layout, header_crc, key_distance, _ in other._pending:
            self.add(key if rename is None else rename(key), offset, layout, header_crc, key_distance, file)

    def _append(self, chunk: Chunk) -> None:
        self._chunks.append(chunk.packed() if self.count > PACK_FROM else chunk)

    def pack(self) -> None:
        """Make the rows small, since many other listings will be kept beside this one."""
        self._chunks = [chunk.packed() for chunk in self._chunks]

    def _flush(self) -> None:
        if not self._pending:
            return
        keys, offsets, layouts, header_crcs, key_distances, files = zip(*self._pending, strict=True)
        rows = np.zeros(len(keys), ROW)
        codecs, rows["nbytes"], rows["rows"], rows["cols"] = zip(*layouts, strict=True)
        rows["offset"], rows["file"], rows["header_crc"] = offsets, files, header_crcs
        rows["key_distance"], rows["key_nbytes"] = key_distances, list(map(len, keys))
        rows["codec"] = [self.codecs[codec] for codec in codecs]
        self._append(Chunk(rows, b"\0".join([*keys, b""]), checksums(keys)))
        self._pending = []

    def chunks(self) -> list[Chunk]:
        self._flush()
        return self._chunks or [Chunk(np.empty(0, ROW), b"", checksums([]))]

    def finish(self) -> tuple[np.ndarray, bytes, np.ndarray]:
        """The rows, the keys and the keys' checksums."""
        chunks, self._chunks = self.chunks(), []
        rows = list(placed_rows(chunks))
        # As bytes: NumPy would copy structured arrays field by field.
        table = np.concatenate([each.view(np.uint8) for each in rows]).view(ROW) if rows[1:] else rows[0]
        keys = b"".join(chunk.keys for chunk in chunks)
        return table, keys, np.concatenate([chunk.hashes for chunk in chunks])


def placed_rows(chunks: list[Chunk]) -> Iterator[np.ndarray]:
    """Each chunk's rows, as they are once all the chunks' keys are joined."""
    start = 0
    for chunk in chunks:
        place_keys(rows := chunk.unpacked(), start)
        start += len(chunk.keys)
        yield rows


def place_keys(rows: np.ndarray, start: int = 0) -> None:
    """Set each row's `key_start` for keys packed in row order."""
    sizes = rows["key_nbytes"].astype(np.int64) + 1
    rows["key_start"] = np.cumsum(sizes) - sizes + start


def is_torn(source: Source, stop: int) -> bool:
    """Whether zeros follow the record that ends at `stop`, and may have begun inside it."""
    return source.peek(stop - 1, 2) == b"\0\0"


def single_record(source: Source, hints: Hints, listing: Listing, describe: Callable[[], Layout]) -> None:
    """Scan a file that is one record, keyed by the file's stem."""
    listing.uses_stem = True
    try:
        layout = describe()
        listing.add_from(source, hints.stem, 0, layout)
    except Damage as damage:
        raise damage.at(source.path, 0, hints.stem) from None
    if surplus := source.size - layout.nbytes:
        raise FormatError(
            f"{source.path}: {hints.stem!r} ends at byte {layout.nbytes}, but {surplus} more bytes follow; "
            "the file is damaged, or is several files joined"
        )
