"""What every source offers, and the one over bytes already in memory."""

from __future__ import annotations

import io
import mmap
from typing import Any, TypeAlias

from ..errors import FormatError

Buffer: TypeAlias = Any  # bytes or a map: sliced to bytes, searched, and viewed by NumPy.
Window: TypeAlias = tuple[Buffer, int]
"""A buffer and the file offset of its first byte."""
Spans: TypeAlias = tuple[int, int, int, int, int]
"""Part of a record: its first `head` bytes, then `count` runs of `length` bytes, `stride` apart, from
`first`. In order `(head, first, length, stride, count)`, counted from the start of the window."""

PAGE = mmap.PAGESIZE
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if hasattr(mmap, "MAP_POPULATE") else 0)


def ranges_of(start: int, spans: Spans) -> list[tuple[int, int]]:
    """The byte ranges of `spans`, joining those that would share a page anyway."""
    head, first, length, stride, count = spans
    if stride - length < PAGE:
        length, count = stride * (count - 1) + length, 1
    runs = [(start + first + i * stride, start + first + i * stride + length) for i in range(count)]
    if first - head < PAGE:
        return [(start, max(start + head, runs[0][1])), *runs[1:]]
    return [(start, start + head), *runs]


class Source:
    """Bytes by offset. A subclass gives `read`, and overrides the rest where it can do better."""

    path: str
    size: int
    mapped = False
    is_pipe = False
    due = 0.0
    """Until this time on the monotonic clock, a mapped source's `map` may be used without `window`."""
    first_read = PAGE
    """How many bytes a parser should ask for before it knows how many it needs."""
    damage: str | None = None
    """Why the bytes end early, if they do."""

    def read(self, start: int, stop: int) -> bytes:
        raise NotImplementedError

    def window(self, start: int, stop: int, spans: Spans | None = None) -> Window:
        """A buffer that holds bytes `start` to `stop`; with `spans`, perhaps only those parts of them."""
        if stop > self.size:
            raise self.overrun(stop)
        if spans is None:
            return self.read(start, stop), start
        # Only the pages filled in here are ever backed by memory, however large the record.
        large = stop - start > 1 << 20
        flags = mmap.MAP_PRIVATE | _NO_RESERVE
        sparse: Buffer = mmap.mmap(-1, stop - start, flags) if large else bytearray(stop - start)
        for low, high in ranges_of(start, spans):
            sparse[low - start : high - start] = self.read(low, high)
        return sparse, start

    def ahead(self, start: int, nbytes: int) -> Window:
        """For scanning: a window from `start`, of at least `nbytes` unless the source ends first."""
        return self.window(start, min(self.size, start + nbytes))

    def peek(self, start: int, nbytes: int) -> bytes:
        """The `nbytes` from `start`, or as many as there are."""
        buffer, base = self.ahead(min(start, self.size), nbytes)
        return buffer[start - base : start - base + nbytes]

    def holds(self, stop: int) -> bool:
        return stop <= self.size

    def announce(self, ranges: list[tuple[int, int]]) -> None:
        """Say which bytes will be wanted soon."""

    def refresh(self) -> None:
        """Raise `StaleIndexError` if the file is no longer the one that was opened."""

    def overrun(self, stop: int) -> FormatError:
        return FormatError(f"{self.path}: a record would end at byte {stop}, but the file has {self.size}")


class Buffered(Source):
    """For a scan of a source that is not mapped: many small looks share one read."""

    def __init__(self, source: Source) -> None:
        self.path, self.size, self.damage = source.path, source.size, source.damage
        self._source = source
        self._window: Window = (b"", 0)

    def read(self, start: int, stop: int) -> bytes:
        return self._source.read(start, stop)

    def ahead(self, start: int, nbytes: int) -> Window:
        buffer, base = self._window
        if start < base or min(self.size, start + nbytes) > base + len(buffer):
            self._window = self._source.ahead(start, max(2 * nbytes, 1 << 16))
        return self._window


class MemorySource(Source):
    def __init__(self, path: str, data: bytes) -> None:
        self.path = path
        self.size = len(data)
        self._data = data

    def read(self, start: int, stop: int) -> bytes:
        return self._data[start:stop]

    def window(self, start: int, stop: int, spans: Spans | None = None) -> Window:
        if stop > self.size:
            raise self.overrun(stop)
        return self._data, 0


class Cursor(io.RawIOBase):
    """A source as a file object, for libraries that want one."""

    mode = "rb"

    def __init__(self, source: Source) -> None:
        self._source = source
        self._pos = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        pos = offset + (0, self._pos, self._source.size)[whence]
        if pos < 0:
            raise OSError("cannot seek before the start")
        self._pos = pos
        return pos

    def read(self, size: int = -1) -> bytes:
        start = min(self._pos, self._source.size)
        self._pos = self._source.size if size < 0 else min(start + size, self._source.size)
        return self._source.read(start, self._pos) if start < self._pos else b""
