"""Stepping over many like records at once, which matters when each is small.

Nothing here decides what a record is. A run repeats what the parser said of an earlier record with the same
header, and simply ends at anything else, for the parser to look at.
"""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

import numpy as np

from ...errors import Damage
from ...storage.source import Buffer
from ..codec import Codec, Layout
from ..listing import KEY, ROW, Listing
from ..strings import Strings, windows
from . import matrix, text

BYTES = 1 << 20
"""How much a buffer should hold for a run of small records."""
WORTHWHILE = 8
"""A shorter run costs more than it saves."""
SMALL = 1 << 14
_MAX_RECORDS = 1 << 14
_MAX_SHAPES = 1 << 16
# A byte order mark is no part of a key, so such a key is left to the parser.
_KEY = rb"((?!\xef\xbb\xbf)%s) " % KEY
_LINES: dict[Codec, bytes] = {
    text.TOKEN: rb"(?!\s*\[\s)%s\n" % text.LINE,
    text.INT: rb"(?:0|[1-9]\d{0,8})[ \r]*\n",
    text.REAL_SCALAR: rb"(?:0|[1-9]\d{0,8})(?:\.\d+)?[ \r]*\n",
}
MATRICES = frozenset(matrix.MARKED.values())


class Run(NamedTuple):
    """Records of one codec that follow one another from `start`, each after its key and one space."""

    buffer: Buffer
    start: int
    key_sizes: np.ndarray
    records: Layout | list[Layout]
    """One for all, or one each."""
    sizes: np.ndarray | None = None
    """The size of each, if the one record does not give it."""

    def columns(self) -> tuple[Codec, Any, Any, Any]:
        """The codec, and the size, rows and columns as numbers or sequences."""
        if isinstance(self.records, Layout):
            codec, nbytes, rows, cols = self.records
            return codec, nbytes if self.sizes is None else self.sizes, rows, cols
        codecs, *others = zip(*self.records, strict=True)
        sizes, heights, widths = np.array(others, np.int64)
        return codecs[0], sizes, heights, widths

    def key_starts(self, nbytes: Any) -> np.ndarray:
        steps = self.key_sizes + 1 + nbytes
        return self.start + np.cumsum(steps) - steps


def can_run(codec: Codec) -> bool:
    return codec in MATRICES or codec in _LINES


def _sizes(keys: list[bytes]) -> np.ndarray:
    return np.fromiter(map(len, keys), np.int64, len(keys))


def _of_lines(buffer: Buffer, start: int, stop: int, last: Layout) -> Run:
    line = _KEY + _LINES[last.codec]
    other = re.compile(rb"\n(?!%s)" % line).search(buffer, start, stop)
    end = other.end() if other and re.compile(line).match(buffer, start, stop) else start
    data = np.frombuffer(buffer, np.uint8, end - start, start)
    gaps = np.flatnonzero(data <= 32)
    newlines = np.flatnonzero(data[gaps] == 10)
    ends = gaps[newlines]
    key_ends = gaps[np.append(0, newlines + 1)[:-1]]
    return Run(buffer, start, key_ends - np.append(0, ends + 1)[:-1], last, ends - key_ends)


def _free_bytes(codec: Codec) -> slice:
    """The part of a header that says nothing of the shape: a compressed matrix's minimum and range."""
    return slice(codec.head - 16, codec.head - 8) if isinstance(codec, matrix.Compressed) else slice(0, 0)


def _evenly_spaced(buffer: Buffer, start: int, stop: int, record: Layout, header: bytes) -> Run:
    """The records of one shape whose keys are as long as the first's, and ASCII. NumPy checks them together."""
    size = buffer.find(b" ", start, min(stop, start + 256)) - start
    pitch, free = size + 1 + record.nbytes, _free_bytes(record.codec)
    count = (stop - start) // pitch if size > 0 else 0
    if count:
        least = np.frombuffer(bytearray(b"!" * size + b" " + header), np.uint8)
        spread = np.zeros_like(least)
        spread[:size], spread[size + 1 :][free] = ord("~") - ord("!"), 255
        # A short look first, so that keys of many lengths cost little.
        for tried in sorted({min(count, 64), count}):
            fronts = windows(buffer, start + pitch * np.arange(tried), len(least))
            wrong = (fronts - least > spread).ravel()
            if wrong[first := wrong.argmax()]:
                count = int(first) // len(least)
                break
    return Run(buffer, start, np.full(count, size), record)


def _of_one_shape(buffer: Buffer, start: int, stop: int, record: Layout, header: bytes) -> Run:
    even = _evenly_spaced(buffer, start, stop, record, header)
    if len(even.key_sizes) >= 64:
        return even
    free = _free_bytes(record.codec)
    before, after = re.escape(header[: free.start]), re.escape(header[free.stop :])
    parts = _KEY, before, free.stop - free.start, after, record.nbytes - len(header)
    # The second branch swallows the rest at the first mismatch, and shows as an empty key.
    keys = re.compile(rb"%s%s.{%d}%s.{%d}|.+" % parts, re.DOTALL).findall(buffer, start, stop)
    return Run(buffer, start, _sizes(keys if all(keys[-1:]) else keys[:-1]), record)


@functools.cache
def front_pattern(codec: Codec) -> re.Pattern[bytes]:
    """Captures a key, and the part of the header that gives the shape."""
    token = re.escape(matrix.MARKER + codec.name.encode() + b" ")
    sizes = rb".{8}(.{8})" if isinstance(codec, matrix.Compressed) else rb"(.{%d})" % (codec.head - 5)
    return re.compile(_KEY + token + sizes, re.DOTALL)


def _of_any_shape(buffer: Buffer, start: int, limit: int, codec: Codec, shapes: dict[bytes, Layout]) -> Run:
    keys, records = [], []
    match, head, pos, end = front_pattern(codec).match, codec.head, start, len(buffer)
    for _ in range(limit):
        if not (found := match(buffer, pos)):
            break
        key, sizes = found.groups()
        offset = found.end() - head
        if (record := shapes.get(sizes)) is None:
            try:
                record = shapes[sizes] = matrix.parse(codec, buffer, offset, end)
            except Damage:
                break
        pos = offset + record[1]
        if pos > end or not record[3]:  # An empty matrix may or may not have four bytes more.
            break
        keys.append(key)
        records.append(record)
    return Run(buffer, start, _sizes(keys), records)


class Runner:
    def __init__(self) -> None:
        self._shapes: dict[Codec, dict[bytes, Layout]] = {}
        self._model: tuple[Layout, bytes] | None = None

    def run(self, buffer: Buffer, start: int, last: Layout) -> Run:
        """The records from `start` that have the codec of the `last` one before it."""
        codec = last.codec
        if codec in _LINES:
            return _of_lines(buffer, start, min(len(buffer), start + BYTES), last)
        if self._model is not None and self._model[0] == last:
            stop = min(len(buffer), start + min(16 * BYTES, _MAX_RECORDS * (last.nbytes + 16)))
            if len((run := _of_one_shape(buffer, start, stop, *self._model)).key_sizes) >= WORTHWHILE:
                return run
        shapes = self._shapes.setdefault(codec, {})
        if len(shapes) > _MAX_SHAPES:
            shapes.clear()
        # Only a short look at first: if all are alike, as embeddings are, there are the faster ways above.
        is_small = last.nbytes < SMALL
        limit = 64 if is_small and len(shapes) < 2 else max(64, min(_MAX_RECORDS, 64 * BYTES // last.nbytes))
        run = _of_any_shape(buffer, start, limit, codec, shapes)
        self._model = None
        if is_small and len(run.key_sizes) >= WORTHWHILE and run.records.count(last) == len(run.records):
            offset = start + int(run.key_sizes[0]) + 1
            self._model = last, buffer[offset : offset + codec.head]
        return run


def list_run(run: Run, base: int, listing: Listing) -> int:
    """Add a run, whose buffer starts at the offset `base`, to the listing. Gives the offset after it."""
    codec, nbytes, heights, widths = run.columns()
    starts, key_distances = run.key_starts(nbytes), run.key_sizes + 1
    rows = np.zeros(len(starts), ROW)
    rows["offset"], rows["nbytes"] = base + starts + key_distances, nbytes
    rows["rows"], rows["cols"] = heights, widths
    rows["codec"], rows["key_distance"], rows["key_nbytes"] = (
        listing.number(codec),
        key_distances,
        run.key_sizes,
    )
    rows["header_crc"] = Strings(run.buffer, starts, key_distances + codec.head).checksums()
    keys = Strings(run.buffer, starts, run.key_sizes)
    listing.add_run(rows, keys.packed(), keys.checksums())
    return int(rows["offset"][-1] + rows["nbytes"][-1])
