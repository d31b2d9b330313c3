"""Sources over a regular file: through a map, or through `pread`."""

from __future__ import annotations

import collections
import mmap
import os
import weakref
from time import monotonic
from typing import Any

from ..errors import file_error, warn
from . import maps
from .source import PAGE, Source, Spans, Window, ranges_of
from .version import Version, changed, confirm, identify, open_file, stamp_of

# Touching a map of a truncated file kills the process, so a read stats the file first. Only a loop that
# has proved tight, by so many checks in quick succession, goes for a while between them: less than it
# takes to empty or rewrite a file of that size.
_MIN_RECHECK, _RECHECK_PER_BYTE, _MAX_RECHECK = 25e-6, 1e-12, 500e-6
_TIGHT_AFTER = 16
# Touching a page takes longer than this only if it had to come from the disk.
_SLOW_TOUCH = 25e-6
_ADVICE_SECONDS_PER_BYTE = 1e-10
# So many fast reads in a row end the announcements, which cost a warm read more than all else.
_PATIENCE = 64
# A pass in file order is left to the kernel's own read-ahead, whose large pages make it twice as fast.
_IN_ORDER_AFTER = 3
# The kernel cuts a longer announcement down to the device's request size.
_ADVICE_STEP = 1 << 20
# From this size on, letting other threads run is worth the slower call.
_LONG_ADVICE = 1 << 17
_MAX_PREAD = 1 << 30
MAX_DESCRIPTORS = 32
"""How many files, of all that are read without a map, the process keeps open."""


def came_from_disk(seconds: float, ranges: int, announced: int) -> bool:
    """Whether touching `ranges`, after announcing so many bytes, took too long for the page cache."""
    return seconds > _SLOW_TOUCH + ranges * 3e-6 + announced * _ADVICE_SECONDS_PER_BYTE


class _Descriptor:
    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __del__(self, close: Any = os.close) -> None:
        close(self.fd)


_holders: collections.deque[weakref.ref[PreadSource]] = collections.deque()


class PreadSource(Source):
    """Copies bytes out of the file, and checks afterwards that nothing changed under the read."""

    def __init__(self, path: str, version: Version) -> None:
        self.path = path
        self.version = version
        self.size = version.size
        self._file: _Descriptor | None = None

    def _open(self) -> _Descriptor:
        self._file = file = _Descriptor(open_file(self.path)[0])
        _holders.append(weakref.ref(self))
        if len(_holders) > MAX_DESCRIPTORS and (oldest := _holders.popleft()()) is not None:
            oldest._file = None  # It closes when no other thread is reading from it.
        return file

    def read(self, start: int, stop: int) -> bytes:
        try:
            file = self._file or self._open()
            fd = file.fd
            data = os.pread(fd, min(stop - start, _MAX_PREAD), start)
            if len(data) < stop - start:
                rest = range(start + len(data), stop, _MAX_PREAD)
                data = b"".join([data, *(os.pread(fd, min(stop - at, _MAX_PREAD), at) for at in rest)])
            status = os.fstat(fd)
        except OSError as error:
            self.refresh()
            raise file_error(self.path, error) from None
        if stamp_of(status) != self.version.stamp:
            self.refresh()
            if not os.path.samestat(status, os.stat(self.path)):  # The path leads to a copy now.
                self._file = None
                return self.read(start, stop)
        if len(data) != stop - start:
            raise changed(self.path)
        return data

    def announce(self, ranges: list[tuple[int, int]]) -> None:
        if hasattr(os, "posix_fadvise"):
            self.refresh()
            file = self._file or self._open()
            for start, stop in ranges:
                for at in range(start, stop, _ADVICE_STEP):
                    os.posix_fadvise(file.fd, at, min(stop - at, _ADVICE_STEP), os.POSIX_FADV_WILLNEED)

    def refresh(self) -> None:
        version = confirm(self.path, self.version)
        if version is None:
            raise changed(self.path)
        self.version = version


class MappedSource(Source):
    """Hands out the file's one map, having made sure that it is safe and quick to touch.

    A cold page fault reads far more than it needs, so while touches are slow every range is announced
    to the kernel first.
    """

    mapped = True

    def __init__(self, path: str, version: Version, fd: int, status: os.stat_result) -> None:
        self.path = path
        self.version = version
        self.size = version.size
        self.map = maps.map_file(fd, version.size, path)
        self.cold = _PATIENCE
        self._inode = status.st_ino
        self._ctime_ns = status.st_ctime_ns if version.stamp else 0
        self._checked_at = self._sound_until = self.due = 0.0
        self._tightness = 0
        self._recheck = min(_MIN_RECHECK + _RECHECK_PER_BYTE * self.size, _MAX_RECHECK)
        self._last_stop = self._streak = 0

    def refresh(self) -> None:
        now = monotonic()
        try:
            status = os.stat(self.path)
        except OSError:
            raise changed(self.path) from None
        # Once its path leads elsewhere we cannot watch the mapped file, so a replaced one is stale too.
        if status.st_ino != self._inode or status.st_size != self.size:
            raise changed(self.path)
        if status.st_ctime_ns != self._ctime_ns:
            version = confirm(self.path, self.version)
            if version is None:
                raise changed(self.path)
            self.version = version
            self._ctime_ns = status.st_ctime_ns if version.stamp else 0
        self._tightness = self._tightness + 1 if now - self._checked_at < 2 * self._recheck else 0
        self._checked_at = now
        if self._tightness > _TIGHT_AFTER:
            self._sound_until = now + self._recheck

    def read(self, start: int, stop: int) -> bytes:
        return self.window(start, stop)[0][start:stop]

    def ahead(self, start: int, nbytes: int) -> Window:
        if monotonic() > self._sound_until:
            self.refresh()
        return self.map, 0

    def window(self, start: int, stop: int, spans: Spans | None = None) -> Window:
        if stop > self.size:
            raise self.overrun(stop)
        began = monotonic()
        if began <= self.due:
            return self.map, 0
        if began > self._sound_until:
            self.refresh()
            began = monotonic()
        ranges, announced = self._announce_window(start, stop, spans) if self.cold else (0, 0)
        # The middle, because neighbouring records share the first and last pages.
        if spans is None:
            self.map[(start + stop - 1) >> 1]
        else:
            self.map[start + spans[1] + spans[3] * (spans[4] >> 1) + (spans[2] >> 1) - 1]
        if came_from_disk(monotonic() - began, ranges, announced):
            if not self.cold:
                self._announce_window(start, stop, spans)
            self.observe(True)
        elif self.cold:
            self.cold -= 1
        else:
            # A read that does meet the disk lasts past this, so the next one is timed.
            self.due = self._sound_until
        return self.map, 0

    def observe(self, slow: bool, reads: int = 1) -> None:
        self.cold = _PATIENCE if slow else max(0, self.cold - reads)
        self.due = 0.0

    def _announce_window(self, start: int, stop: int, spans: Spans | None) -> tuple[int, int]:
        """Gives how many ranges and bytes it announced."""
        # Following an scp's line looks at a record's header first, and so steps back a little.
        if abs(start - self._last_stop) < PAGE:
            self._streak += stop - start > PAGE or stop // PAGE > self._last_stop // PAGE
        else:
            self._streak = 0
        self._last_stop = stop
        if spans is None and self._streak > _IN_ORDER_AFTER:
            return 0, 0
        ranges = [(start, stop)] if spans is None else ranges_of(start, spans)
        self.announce(ranges)
        return len(ranges), sum(high - low for low, high in ranges)

    def announce(self, ranges: list[tuple[int, int]]) -> None:
        for start, stop in ranges:
            start &= -PAGE
            if 0 < stop - start < _LONG_ADVICE:
                self.map.madvise(mmap.MADV_WILLNEED, start, stop - start)
                continue
            for at in range(start, stop, _ADVICE_STEP):
                maps.advise(self.map.address + at, min(stop - at, _ADVICE_STEP), mmap.MADV_WILLNEED)


def open_source(path: str, expected: Version | None, io: str) -> MappedSource | PreadSource:
    """Open a file, which must be of the `expected` version if there is one."""
    fd, status = open_file(path)
    try:
        if expected is not None and stamp_of(status) == expected.stamp and status.st_size == expected.size:
            version = expected
        else:
            version = identify(fd, status)
            if expected is not None and not version.same_content(expected):
                raise changed(path)
        if io == "mmap" and version.size:
            if maps.can_map():
                return MappedSource(path, version, fd, status)
            warn(f"views of {maps.MAX_LIVE_MAPS} files are alive, so further files are copied, not mapped")
        return PreadSource(path, version)
    except OSError as error:
        raise file_error(path, error) from None
    finally:
        os.close(fd)
