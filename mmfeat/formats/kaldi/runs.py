"""Stepping over many like records at once, which matters when each is small.

Nothing here decides what a record is. A run repeats what the parser said of an earlier record with the same
header, and simply ends at anything else, for the parser to look at.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable

import numpy as np

from ...errors import Damage
from ...storage.source import Buffer
from ..codec import Codec, Layout
from ..listing import KEY, ROW, Listing, decode_key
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
KEY_AND_SPACE = rb"((?!\xef\xbb\xbf)%s) " % KEY
_LINES: dict[Codec, bytes] = {
    text.TOKEN: rb"(?!\s*\[\s)%s\n" % text.LINE,
    text.INT: rb"(?:0|[1-9]\d{0,8})[ \r]*\n",
    text.REAL_SCALAR: rb"(?:0|[1-9]\d{0,8})(?:\.\d+)?[ \r]*\n",
}
MATRICES = frozenset(matrix.MARKED.values())


class Run:
    """Records of one codec that follow one another in `buffer` from `start`, each after its key and one space.

    `layouts` is one for all, or a list with one each. For lines of text, `nbytes` gives each line's size.
    `base` is the buffer's offset in the file.
    """

    def __init__(
        self,
        buffer: Buffer,
        base: int,
        start: int,
        key_nbytes: np.ndarray,
        layouts: Layout | list[Layout],
        nbytes: np.ndarray | None = None,
    ) -> None:
        self.buffer, self.base, self.layouts = buffer, base, layouts
        self._start, self._key_nbytes = start, key_nbytes
        if nbytes is None:
            sizes = layouts.nbytes if isinstance(layouts, Layout) else [layout.nbytes for layout in layouts]
            nbytes = np.broadcast_to(np.array(sizes, np.int64), len(key_nbytes))
        self._nbytes = nbytes
        stops = start + np.cumsum(key_nbytes + 1 + nbytes)
        self.positions = stops - nbytes
        """Where each record is in the buffer."""
        self.end = base + int(stops[-1] if len(stops) else start)
        """The offset after the last record."""

    def __len__(self) -> int:
        return len(self._key_nbytes)

    def without_last(self) -> Run:
        layouts = self.layouts if isinstance(self.layouts, Layout) else self.layouts[:-1]
        return Run(self.buffer, self.base, self._start, self._key_nbytes[:-1], layouts, self._nbytes[:-1])

    def keys(self) -> Strings:
        return Strings(self.buffer, self.positions - self._key_nbytes - 1, self._key_nbytes)

    def names(self) -> list[str]:
        return decode_key(self.keys().packed()).split("\0")[:-1]

    def each(self) -> Iterable[tuple[str, int, Layout]]:
        """Each key, offset and layout. For binary records only, as lines of text differ in size."""
        layouts = itertools.repeat(self.layouts) if isinstance(self.layouts, Layout) else self.layouts
        return zip(self.names(), (self.base + self.positions).tolist(), layouts, strict=False)

    def stacked(self) -> np.ndarray | None:
        """All the records as one array, if they are plain and of one shape."""
        if not (isinstance(layout := self.layouts, Layout) and layout.stackable):
            return None
        return layout.codec.decode_many(self.buffer, self.positions, layout.rows, layout.cols)

    def add_to(self, listing: Listing) -> None:
        layouts = [self.layouts] if isinstance(self.layouts, Layout) else self.layouts
        codec, key_distances, keys = layouts[0].codec, self._key_nbytes + 1, self.keys()
        rows = np.zeros(len(self), ROW)
        rows["offset"], rows["nbytes"] = self.base + self.positions, self._nbytes
        rows["rows"], rows["cols"] = [layout.rows for layout in layouts], [layout.cols for layout in layouts]
        rows["codec"] = listing.number(codec)
        rows["key_distance"], rows["key_nbytes"] = key_distances, self._key_nbytes
        headers = Strings(self.buffer, self.positions - key_distances, key_distances + codec.head)
        rows["header_crc"] = headers.checksums()
        listing.add_run(rows, keys.packed(), keys.checksums())


def can_run(codec: Codec) -> bool:
    return codec in MATRICES or codec in _LINES


def _sizes(keys: list[bytes]) -> np.ndarray:
    return np.fromiter(map(len, keys), np.int64, len(keys))


def _of_lines(buffer: Buffer, start: int, stop: int, last: Layout) -> tuple[np.ndarray, np.ndarray]:
    """The sizes of the keys and of the records, for the lines that read as `last` did."""
    line = KEY_AND_SPACE + _LINES[last.codec]
    other = re.compile(rb"\n(?!%s)" % line).search(buffer, start, stop)
    end = other.end() if other and re.compile(line).match(buffer, start, stop) else start
    data = np.frombuffer(buffer, np.uint8, end - start, start)
    gaps = np.flatnonzero(data <= 32)
    newlines = np.flatnonzero(data[gaps] == 10)
    ends = gaps[newlines]
    key_ends = gaps[np.append(0, newlines + 1)[:-1]]
    return key_ends - np.append(0, ends + 1)[:-1], ends - key_ends


def _free_bytes(codec: Codec) -> slice:
    """The part of a header that says nothing of the shape: a compressed matrix's minimum and range."""
    return slice(codec.head - 16, codec.head - 8) if isinstance(codec, matrix.Compressed) else slice(0, 0)


def _evenly_spaced(buffer: Buffer, start: int, stop: int, layout: Layout, header: bytes) -> np.ndarray:
    """As `_of_one_shape`, while keys are ASCII and as long as the first, so that NumPy can check them together."""
    size = buffer.find(b" ", start, min(stop, start + 256)) - start
    pitch, free = size + 1 + layout.nbytes, _free_bytes(layout.codec)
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
    return np.full(count, size)


def _of_one_shape(buffer: Buffer, start: int, stop: int, layout: Layout, header: bytes) -> np.ndarray:
    """The sizes of the keys of the records that repeat this layout and header."""
    even = _evenly_spaced(buffer, start, stop, layout, header)
    if len(even) >= 64:
        return even
    free = _free_bytes(layout.codec)
    before, after = re.escape(header[: free.start]), re.escape(header[free.stop :])
    parts = KEY_AND_SPACE, before, free.stop - free.start, after, layout.nbytes - len(header)
    # The second branch swallows the rest at the first mismatch, and shows as an empty key.
    keys = re.compile(rb"%s%s.{%d}%s.{%d}|.+" % parts, re.DOTALL).findall(buffer, start, stop)
    return _sizes(keys if all(keys[-1:]) else keys[:-1])


@functools.cache
def _key_and_header(codec: Codec) -> re.Pattern[bytes]:
    """Captures a key, and the part of the header that gives the shape."""
    token = re.escape(matrix.MARKER + codec.name.encode() + b" ")
    sizes = rb".{8}(.{8})" if isinstance(codec, matrix.Compressed) else rb"(.{%d})" % (codec.head - 5)
    return re.compile(KEY_AND_SPACE + token + sizes, re.DOTALL)


def _of_any_shape(
    buffer: Buffer, start: int, limit: int, codec: Codec, shapes: dict[bytes, Layout]
) -> tuple[np.ndarray, list[Layout]]:
    """The sizes of the keys and the layouts of up to `limit` records. `shapes` remembers parsed headers."""
    keys, layouts = [], []
    match, head, pos, end = _key_and_header(codec).match, codec.head, start, len(buffer)
    for _ in range(limit):
        if not (found := match(buffer, pos)):
            break
        key, sizes = found.groups()
        offset = found.end() - head
        if (layout := shapes.get(sizes)) is None:
            try:
                layout = shapes[sizes] = matrix.parse(codec, buffer, offset, end)
            except Damage:
                break
        pos = offset + layout.nbytes
        if pos > end or not layout.cols:  # An empty matrix may or may not have four bytes more.
            break
        keys.append(key)
        layouts.append(layout)
    return _sizes(keys), layouts


class RunFinder:
    """Finds runs in one archive, and remembers which shapes it has met there."""

    def __init__(self) -> None:
        self._shapes: dict[Codec, dict[bytes, Layout]] = {}
        self._model: tuple[Layout, bytes] | None = None

    def find(self, buffer: Buffer, base: int, start: int, last: Layout) -> Run:
        """The records from `start` that have the codec of the `last` one before it."""
        codec = last.codec
        if codec in _LINES:
            key_nbytes, nbytes = _of_lines(buffer, start, min(len(buffer), start + BYTES), last)
            return Run(buffer, base, start, key_nbytes, last, nbytes)
        if self._model is not None and self._model[0] == last:
            stop = min(len(buffer), start + min(16 * BYTES, _MAX_RECORDS * (last.nbytes + 16)))
            if len(key_nbytes := _of_one_shape(buffer, start, stop, *self._model)) >= WORTHWHILE:
                return Run(buffer, base, start, key_nbytes, last)
        shapes = self._shapes.setdefault(codec, {})
        if len(shapes) > _MAX_SHAPES:
            shapes.clear()
        # Only a short look at first: if all are alike, as embeddings are, there are the faster ways above.
        is_small = last.nbytes < SMALL
        limit = 64 if is_small and len(shapes) < 2 else max(64, min(_MAX_RECORDS, 64 * BYTES // last.nbytes))
        key_nbytes, layouts = _of_any_shape(buffer, start, limit, codec, shapes)
        self._model = None
        if is_small and layouts.count(last) == len(layouts) >= WORTHWHILE:
            offset = start + int(key_nbytes[0]) + 1
            self._model = last, buffer[offset : offset + codec.head]
        return Run(buffer, base, start, key_nbytes, layouts)
