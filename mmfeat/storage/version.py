"""Which version of a file was read, and whether the file is still that version."""

from __future__ import annotations

import errno
import os
import stat
import time
import zlib
from typing import NamedTuple

from ..errors import FileError, StaleIndexError, either, file_error
from ..urls import is_url

_SAMPLE = 4096
_READ_WHOLE_BELOW = 1 << 16
_CLOCK_TICK_NS = 20_000_000


class Version(NamedTuple):
    """Size and modification time decide. The rest catches a change that kept both.

    `stamp` mixes the inode number with its change time, which no program can set back. While it holds,
    nothing has touched the file. After a move, a copy or a chmod, `digest` is compared instead.
    A remote object's stamp and digest stand for its ETag.
    """

    size: int
    mtime_ns: int
    stamp: int
    digest: int

    def looks_like(self, other: Version) -> bool:
        return (self.size, self.mtime_ns) == (other.size, other.mtime_ns)

    def same_content(self, other: Version) -> bool:
        return self.looks_like(other) and self.digest == other.digest


UNSEEN = Version(-1, 0, 0, 0)
"""The version of a file that has not been looked at, or of bytes that have no file."""


def stamp_of(status: os.stat_result) -> int:
    return (status.st_ctime_ns ^ status.st_ino << 20) & (1 << 63) - 1


def current_stamp(path: str) -> int | None:
    try:
        return stamp_of(os.stat(path))
    except OSError:
        return None


def open_file(path: str) -> tuple[int, os.stat_result]:
    """Open a regular file for reading. A FIFO is refused rather than waited for."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        raise file_error(path, error) from None
    try:
        status = os.fstat(fd)
    except OSError as error:
        os.close(fd)
        raise file_error(path, error) from None
    if not stat.S_ISREG(status.st_mode):
        os.close(fd)
        remedy = either("read it with mmfeat.stream", "save it to a file first")
        hint = "a folder" if stat.S_ISDIR(status.st_mode) else f"a pipe or device; {remedy}"
        raise FileError(f"{path}: random access needs a regular file, and this is {hint}")
    return fd, status


def identify(fd: int, status: os.stat_result, *, whole: bool = False) -> Version:
    """The version of an open file. Its digest covers both ends and the middle, or with `whole` all of it."""
    size = status.st_size
    if whole or size <= _READ_WHOLE_BELOW:
        pieces = [(offset, min(size, 1 << 20)) for offset in range(0, size, 1 << 20)]
    else:
        pieces = [(0, _SAMPLE), (size // 2 & -_SAMPLE, _SAMPLE), (size - _SAMPLE, _SAMPLE)]
        if hasattr(os, "posix_fadvise"):  # Or the kernel reads far ahead of each sample.
            for offset, nbytes in pieces:
                os.posix_fadvise(fd, offset, nbytes, os.POSIX_FADV_WILLNEED)
    digest = 0
    for offset, nbytes in pieces:
        digest = zlib.crc32(os.pread(fd, nbytes, offset), digest)
    # A second write within the same tick of the file system's clock would leave the stamp as it is.
    tick = _CLOCK_TICK_NS if status.st_ctime_ns % 10**9 else 2 * 10**9
    settled = abs(time.time_ns() - status.st_ctime_ns) > tick
    return Version(size, status.st_mtime_ns, stamp_of(status) if settled else 0, digest)


def version_of(path: str, *, whole: bool = False) -> Version:
    fd, status = open_file(path)
    try:
        return identify(fd, status, whole=whole)
    except OSError as error:
        raise file_error(path, error) from None
    finally:
        os.close(fd)


def confirm(path: str, version: Version, *, whole: bool = False) -> Version | None:
    """`version`, with its stamp renewed if need be, if the file still has that content; otherwise None."""
    try:
        status = os.stat(path)
    except OSError as error:
        if error.errno == errno.EIO:  # That says nothing of the file.
            raise file_error(path, error) from None
        return None
    if status.st_size != version.size or status.st_mtime_ns != version.mtime_ns:
        return None
    if stamp_of(status) == version.stamp:
        return version
    current = version_of(path, whole=whole)
    return current if current.same_content(version) else None


def changed(path: str, *, exists: bool = True) -> StaleIndexError:
    what = "has changed" if exists and (is_url(path) or os.path.exists(path)) else "was deleted or moved"
    return StaleIndexError(f"{path}: the file {what} since it was opened; open it again")
