"""Local files that are used as a whole, as sidecars are."""

from __future__ import annotations

import contextlib
import mmap
import os
from collections.abc import Iterable

from ..atomic import replacing
from ..errors import FileError
from ..urls import is_url
from . import maps
from .local import OpenFile
from .version import open_file

MAP_FROM = 1 << 20


class WholeFile:
    """All of a file's bytes: mapped if it is large and may be, and otherwise read. Raises `OSError`."""

    def __init__(self, path: str, *, may_map: bool) -> None:
        fd, status = open_file(path)
        file = OpenFile(fd, status)
        mapped = maps.map_file(fd, status.st_size, path) if may_map and status.st_size >= MAP_FROM else None
        self.buffer: maps.Buffer = mapped
        self.is_mapped = mapped is not None
        self._file, self._as_opened = file if self.is_mapped else None, (status.st_size, status.st_mtime_ns)
        if mapped is None:
            with open(fd, "rb", buffering=0, closefd=False) as stream:
                self.buffer = stream.readall()

    def drop_pages(self) -> None:
        """Leave the mapped pages to the page cache. They come back when they are touched."""
        if self.is_mapped:
            self.buffer.madvise(mmap.MADV_DONTNEED)

    def is_intact(self) -> bool:
        """`cp` overwrites a file under its map, and on NFS another host can take it away."""
        if self._file is None:
            return True
        with contextlib.suppress(OSError):
            status = os.fstat(self._file.fd)
            return (status.st_size, status.st_mtime_ns) == self._as_opened
        return False


def write(path: str, pieces: Iterable[bytes | memoryview], like: list[str], *, if_absent: bool) -> None:
    """The file is no more readable than those in `like`. Nobody can tell who may read a URL, so then it is private."""
    # An attempt would lock the folder for a round trip, and keep every other thread waiting.
    if not os.access(os.path.dirname(path), os.W_OK, effective_ids=True):
        raise FileError(f"{path}: cannot write it, since its folder is read-only")
    private = os.stat_result((0o600, 0, 0, 0, os.geteuid(), os.getegid(), 0, 0, 0, 0))
    with replacing(path, like=[private] if any(map(is_url, like)) else like, if_absent=if_absent) as file:
        file.writelines(pieces)


def make_folder_for(path: str) -> None:
    if not os.path.isdir(folder := os.path.dirname(path)):
        os.makedirs(folder, exist_ok=True)


def remove(path: str) -> None:
    """Remove a file if that can be done."""
    with contextlib.suppress(OSError):
        os.unlink(path)
