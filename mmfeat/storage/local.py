"""Sources over a file of a mounted file system, which may be on this machine or across a network."""

from __future__ import annotations

import errno
import math
import os
import weakref
from collections.abc import Callable, Sequence
from os import fstat, pread, preadv
from time import perf_counter

import numpy as np

from .. import kernels
from ..errors import file_error
from . import maps, pool
from .overlap import MAX_THREADS, in_parts
from .source import PAGE, Source, Target, Window, bytes_of
from .timing import CACHED_READ, PATIENCE, PATIENCE_PER_BYTE, Recheck, WaitTimer
from .version import Version, changed, confirm, identify, open_file, stamp_of

# A tight loop over views checks its file every so often: less than it takes to empty or rewrite one of its size.
_MIN_RECHECK, _RECHECK_PER_BYTE, _MAX_RECHECK = 25e-6, 1e-12, 500e-6
# The kernel cuts a request to prefetch down to the device's own size, which may be as small as this.
_PREFETCH_STEP = 1 << 17
MANY_RANGES = 8
"""Fewer ranges than this are not worth loading numba for."""
_NO_WAIT = getattr(os, "RWF_NOWAIT", 0)


class OpenFile:
    """A descriptor, which closes when the last thread that uses it is done."""

    __slots__ = ("ctime_ns", "fd", "inode", "map")

    def __init__(self, fd: int, status: os.stat_result) -> None:
        self.fd, self.inode = fd, status.st_ino
        self.ctime_ns = status.st_ctime_ns
        """Any write, truncation, rename or deletion changes this. It is 0 if it cannot be relied on yet."""
        self.map: maps.FileMap | None = None

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self.fd)


def read_until_wait(
    fds: np.ndarray, starts: np.ndarray, sizes: np.ndarray, out: np.ndarray, positions: np.ndarray
) -> int:
    """Read ranges in turn until one has waited or failed, and give how many were read. Nothing is checked."""
    read_ranges, done, timer = kernels.load("reading").read_ranges, 0, WaitTimer()
    while done < len(starts):
        ranges = fds[done:], starts[done:], sizes[done:], out, positions[done:]
        done += (more := read_ranges(*ranges, PATIENCE, PATIENCE_PER_BYTE))
        # A read also takes long if the thread loses its core, and then more threads would only do harm.
        if not more or (done < len(starts) and timer.waited(0)):
            break
    return done


def open_file_of(source: Source) -> OpenFile | None:
    """The descriptor of a source that is always read by position, which a `MappedSource` is not."""
    return (source._file or source._reopen()) if type(source) is FileSource else None


class FileSource(Source):
    """Reads by position, and checks afterwards that the file did not change. Only views use its map."""

    def __init__(self, path: str, known: Version | None = None, *, may_map: bool = True) -> None:
        """Open the file as it is now. A `known` version spares working that out, if it still holds."""
        self.path, self._may_map = path, may_map
        self._can_tell_cached = bool(_NO_WAIT)
        file, self.version = self._open_as_it_is(known)
        self.size = self.version.size
        self._recheck = Recheck(min(_MIN_RECHECK + _RECHECK_PER_BYTE * self.size, _MAX_RECHECK))
        self._old_map: tuple[int, Callable[[], maps.FileMap | None]] = (-1, lambda: None)
        self._file: OpenFile | None = file
        pool.admit(self)

    def _open_as_it_is(self, known: Version | None) -> tuple[OpenFile, Version]:
        fd, status = open_file(self.path)
        file = OpenFile(fd, status)
        if known is None or (stamp_of(status), status.st_size) != (known.stamp, known.size):
            try:
                known = identify(fd, status)
            except OSError as error:
                raise file_error(self.path, error) from None
        if not known.stamp:
            file.ctime_ns = 0
        return file, known

    def _reopen(self) -> OpenFile:
        try:
            file, version = self._open_as_it_is(self.version)
        except FileNotFoundError:
            raise changed(self.path) from None
        if not version.same_content(self.version):
            raise changed(self.path)
        was_open, self._file, self.version = self._file is not None, file, version
        if not was_open:
            pool.admit(self)
        return file

    def release(self) -> None:
        self._file = None

    def check(self) -> None:
        file = self._file
        try:
            if file is not None and fstat(file.fd).st_ctime_ns == file.ctime_ns:
                return
        except OSError:
            pass
        self._reopen()

    def read(self, start: int, stop: int) -> bytes:
        if stop > self.size:
            raise self.overrun(stop)
        file = self._file or self._reopen()
        try:
            data = pread(file.fd, stop - start, start)
            if len(data) == stop - start and fstat(file.fd).st_ctime_ns == file.ctime_ns:
                return data
        except OSError:
            pass
        self._read_again(start, stop, [again := bytearray(stop - start)])
        return bytes(again)

    def read_unchecked(self, start: int, stop: int) -> bytes:
        try:
            if len(data := pread((self._file or self._reopen()).fd, stop - start, start)) == stop - start:
                return data
        except OSError:
            pass
        return self.read(start, stop)

    def read_into(self, start: int, stop: int, targets: Sequence[Target]) -> None:
        file = self._file or self._reopen()
        try:
            done = preadv(file.fd, targets, start)  # type: ignore[arg-type]
            if done == stop - start and fstat(file.fd).st_ctime_ns == file.ctime_ns:
                return
        except OSError:
            pass
        self._read_again(start, stop, targets)

    def _read_again(self, start: int, stop: int, targets: Sequence[Target]) -> None:
        """After a short read, an error or a sign of change. A new descriptor also mends NFS's stale ones."""
        if stop > self.size:
            raise self.overrun(stop)
        file = self._reopen()
        try:
            for part in map(bytes_of, targets):
                while len(part):
                    if not (done := preadv(file.fd, [part], start)):
                        raise changed(self.path)
                    start, part = start + done, part[done:]
        except OSError as error:
            if confirm(self.path, self.version) is None:
                raise changed(self.path) from None
            raise file_error(self.path, error) from None
        self.check()

    def read_many(self, starts: np.ndarray, sizes: np.ndarray, out: bytearray, positions: np.ndarray) -> None:
        if len(starts) < MANY_RANGES:
            return super().read_many(starts, sizes, out, positions)
        file, memory = self._file or self._reopen(), np.frombuffer(out, np.uint8)
        fds = np.full(len(starts), file.fd)
        if (done := read_until_wait(fds, starts, sizes, memory, positions)) < len(starts):
            starts, sizes, positions = starts[done:], sizes[done:], positions[done:]
            for start, stop in zip(starts.tolist(), (starts + sizes).tolist(), strict=True):
                self.prefetch(start, stop)

            def read_part(part: slice) -> None:
                ranges = fds[part], starts[part], sizes[part], memory, positions[part]
                if kernels.load("reading").read_ranges(*ranges, np.inf, 0) < len(starts[part]):
                    Source.read_many(self, starts[part], sizes[part], out, positions[part])

            in_parts(read_part, len(starts), min(len(starts), MAX_THREADS))
        return self.check()

    def map(self) -> maps.FileMap | None:
        if not self._may_map:
            return None
        if self._recheck.is_due():
            self.check()
            self._recheck.passed()
        file = self._file or self._reopen()
        if file.map is None:
            # Views may have kept the map of an earlier descriptor alive.
            inode, old_map = self._old_map
            mapped = old_map() if inode == file.inode else None
            file.map = mapped = mapped or maps.map_file(file.fd, self.size, self.path)
            if mapped is not None:
                self._old_map = file.inode, weakref.ref(mapped)
        return file.map

    def read_if_cached(self, start: int, stop: int, within: float = CACHED_READ) -> bytearray | None:
        if not self._can_tell_cached:
            return None
        file, data, began = self._file or self._reopen(), bytearray(stop - start), perf_counter()
        try:
            done = preadv(file.fd, [data], start, _NO_WAIT)
        except OSError as error:
            self._can_tell_cached = error.errno != errno.EOPNOTSUPP
            return None
        # Asking for a missing page starts to fetch it, and a fast disk may deliver it before the call returns.
        return data if done == len(data) and perf_counter() - began < within else None

    def _is_cached(self, offset: int) -> bool:
        return self.read_if_cached(offset, offset + 1) is not None

    def is_worth_prefetching(self, offset: int) -> bool:
        # A file system that cannot tell is most likely on a network. A Python that cannot ask says nothing.
        # The time does not count here, since the first call after a pause is often slow.
        return bool(_NO_WAIT) and self.read_if_cached(offset, offset + 1, math.inf) is None

    def prefetch(self, start: int, stop: int) -> None:
        # Asking for cached pages costs more than a whole view does. The middle one tells if they are cached,
        # since neighbouring records share the first and the last.
        if not self._is_cached((start + stop) // 2) and hasattr(os, "posix_fadvise"):
            file = self._file or self._reopen()
            for at in range(start, stop, _PREFETCH_STEP):
                os.posix_fadvise(file.fd, at, min(stop - at, _PREFETCH_STEP), os.POSIX_FADV_WILLNEED)


class MappedSource(FileSource):
    """For `io="mmap"`: cached bytes come from the map, which is quicker once its pages have been touched.

    Others are read by position, since a page fault reads far more than is needed.
    """

    def _cached_map(self, offset: int) -> maps.FileMap | None:
        return self.map() if self._is_cached(offset) or not self._can_tell_cached else None

    def window(self, start: int, stop: int) -> Window:
        mapped = self.map() if stop - start <= 2 * PAGE else self._cached_map((start + stop) // 2)
        return (self.read(start, stop), start) if mapped is None or stop > self.size else (mapped, 0)

    def read_into(self, start: int, stop: int, targets: Sequence[Target]) -> None:
        (Source if stop - start > 2 * PAGE else FileSource).read_into(self, start, stop, targets)

    def read_many(self, starts: np.ndarray, sizes: np.ndarray, out: bytearray, positions: np.ndarray) -> None:
        if len(starts) >= MANY_RANGES and (mapped := self._cached_map(int(starts[-1]))) is not None:
            data, memory = np.frombuffer(mapped, np.uint8), np.frombuffer(out, np.uint8)
            if kernels.load("reading").copy_ranges(data, starts, sizes, memory, positions):
                return
        super().read_many(starts, sizes, out, positions)


def open_local(path: str, known: Version | None, io: str) -> FileSource:
    """The source of a file as it is now, for the option `io`."""
    return MappedSource(path, known) if io == "mmap" else FileSource(path, known, may_map=io == "auto")
