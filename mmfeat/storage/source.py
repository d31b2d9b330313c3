"""What every source offers, and the sources over bytes that are already in memory."""

from __future__ import annotations

import io
import mmap
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from ..errors import FormatError
from .maps import Buffer, FileMap
from .overlap import for_each
from .version import UNSEEN

Window: TypeAlias = tuple[Buffer, int]
"""A buffer, and the offset in the file of its first byte."""
Target: TypeAlias = "bytearray | memoryview | np.ndarray"
"""Contiguous memory to read into."""
Spans: TypeAlias = tuple[int, int, int, int, int]
"""Part of a record, as `(head, first, length, stride, count)`: its first `head` bytes, and then `count` runs
of `length` bytes that start at `first` and lie `stride` apart."""

NOTHING: Window = (b"", 0)
PAGE = mmap.PAGESIZE
REMOTE_NEAR = 256 << 10
"""`Source.near` behind a URL."""


def bytes_of(target: Target) -> memoryview:
    return target.reshape(-1).view(np.uint8).data if isinstance(target, np.ndarray) else memoryview(target)


class Source:
    """The bytes of one version of one file, by offset. It has no cursor, so threads can share it.

    A subclass gives `read`, and overrides the rest where it can do better. Every read either gives exactly
    the bytes asked for, from this version of the file, or raises an `mmfeat.Error`.
    """

    path: str
    size: int
    version = UNSEEN
    is_pipe = False
    is_remote = False
    """Whether every request is known to wait, so that requests should overlap from the first one on."""
    near = 2 * PAGE
    """A gap up to this size costs less to read than another request does."""
    first_read = PAGE
    """How many bytes a parser should ask for before it knows how many it needs."""
    damage: str | None = None
    """Why the bytes end early, if they do."""

    def read(self, start: int, stop: int) -> bytes:
        raise NotImplementedError

    def read_unchecked(self, start: int, stop: int) -> bytes:
        """For a caller who makes many reads, and then calls `check` before it believes any of them."""
        return self.read(start, stop)

    def window(self, start: int, stop: int) -> Window:
        """A buffer that holds those bytes, and perhaps others. It saves a copy of bytes that are in memory."""
        return self.read(start, stop), start

    def window_from(self, held: Window, start: int, stop: int) -> Window:
        """`held` if it has those bytes, and otherwise a new window."""
        buffer, base = held
        return held if base <= start and stop <= base + len(buffer) else self.window(start, stop)

    def read_into(self, start: int, stop: int, targets: Sequence[Target]) -> None:
        """Fill the targets, one after another, with those bytes. Together they must have just that size."""
        buffer, base = self.window(start, stop)
        data = memoryview(buffer)[start - base :]
        for part in map(bytes_of, targets):
            part[:], data = data[: len(part)], data[len(part) :]

    def read_many(self, starts: np.ndarray, sizes: np.ndarray, out: bytearray, positions: np.ndarray) -> None:
        """Read each of some sorted ranges to its position in `out`, with many in flight if storage is slow."""
        memory = memoryview(out)

        def read_one(task: tuple[int, int, int]) -> None:
            start, size, position = task
            self.read_into(start, start + size, [memory[position : position + size]])

        tasks = zip(starts.tolist(), sizes.tolist(), positions.tolist(), strict=True)
        for_each(read_one, tasks, at_once=self.is_remote and len(starts) > 1)

    def map(self) -> FileMap | None:
        """The map of the whole file, which has just been seen to be unchanged. None if it cannot have one."""
        return None

    def read_if_cached(self, start: int, stop: int) -> bytearray | None:
        """Those bytes if they can be had with no wait. Unlike other reads, it does not check the file's version."""
        return None

    def is_worth_prefetching(self, offset: int) -> bool:
        """Whether reading that byte may wait for a disk or a mount, which can fetch many ranges unasked."""
        return False

    def prefetch(self, start: int, stop: int) -> None:
        """Start fetching bytes that will be wanted soon, if that is possible."""

    def check(self) -> None:
        """Raise `StaleIndexError` if the file is no longer the version that was opened."""

    def release(self) -> None:
        """Let go of descriptors, maps and the like. The next read gets them again."""

    def ahead(self, start: int, nbytes: int) -> Window:
        """For parsers: a window from `start`, of at least `nbytes` unless the source ends first."""
        return self.window(start, min(self.size, start + nbytes))

    def peek(self, start: int, nbytes: int) -> bytes:
        """The `nbytes` from `start`, or as many as there are."""
        buffer, base = self.ahead(start if start < self.size else self.size, nbytes)
        return buffer[start - base : start - base + nbytes]

    def holds(self, stop: int) -> bool:
        return stop <= self.size

    def overrun(self, stop: int) -> FormatError:
        return FormatError(f"{self.path}: a record would end at byte {stop}, but the file has {self.size}")


class MemorySource(Source):
    """Bytes that have no file, such as a command's output."""

    def __init__(self, path: str, data: bytes) -> None:
        self.path, self.size, self._data = path, len(data), data

    def read(self, start: int, stop: int) -> bytes:
        data, _ = self.window(start, stop)
        return data[start:stop]

    def window(self, start: int, stop: int) -> Window:
        if stop > self.size:
            raise self.overrun(stop)
        return self._data, 0


class Cursor(io.RawIOBase):
    """A source as a file object, for libraries and parsers that want one."""

    mode = "rb"

    def __init__(self, source: Source) -> None:
        self._source = source
        self._pos = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        pos = offset + (0, self._pos, self._source.size)[whence]
        if pos < 0:
            raise OSError("cannot seek before the start")
        self._pos = pos
        return pos

    def _advance(self, nbytes: int) -> tuple[int, int]:
        start = min(self._pos, self._source.size)
        self._pos = self._source.size if nbytes < 0 else min(start + nbytes, self._source.size)
        return start, self._pos

    def read(self, size: int = -1) -> bytes:
        start, stop = self._advance(size)
        return self._source.read(start, stop) if start < stop else b""

    def readinto(self, target: Any) -> int:
        start, stop = self._advance(len(target))
        if start < stop:
            self._source.read_into(start, stop, [memoryview(target)[: stop - start]])
        return stop - start
