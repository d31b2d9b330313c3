"""Where files are: on a mounted file system, or behind URLs. A storage lists, opens, and tells versions."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Protocol

from ..caching import cached_property
from ..errors import MissingFileError, file_error
from ..urls import is_url
from .local import open_local
from .source import Source
from .storage_options import StorageOptions
from .version import Version, changed, confirm, version_of

if TYPE_CHECKING:
    from .remote import RemoteStorage

# Any other error says nothing of whether the file is there.
_NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP, errno.EACCES)


class Storage(Protocol):
    """Paths are absolute, or URLs. Every failure is an `mmfeat.Error`."""

    is_remote: bool

    def open(self, path: str, known: Version | None, io: str) -> Source:
        """The file as it is now. It may still be the `known` version, which then saves work."""

    def reopen(self, path: str, version: Version, io: str) -> Source:
        """That version of the file. If it is gone, this or the first read raises `StaleIndexError`."""

    def version(self, path: str, *, whole: bool = False) -> Version:
        """With `whole`, a change to any byte shows."""

    def look(self, path: str) -> Version | None:
        """At least the size and the time, as cheaply as can be. None if there is no such file."""

    def confirm(self, path: str, version: Version, *, whole: bool = False) -> Version | None:
        """`version`, perhaps with a new stamp, if the file still has that content; otherwise None."""

    def touched_ns(self, path: str, version: Version) -> int:
        """When the file, which has just been opened as that version, took its place."""

    def exists(self, path: str) -> bool: ...
    def is_file(self, path: str) -> bool: ...
    def is_folder(self, path: str) -> bool: ...
    def is_same_file(self, path: str, other: str) -> bool: ...

    def walk(self, folder: str, is_wanted: Callable[[str], bool]) -> Iterable[str]:
        """The files at any depth, sorted. A file or folder whose name is not wanted is left out."""

    def glob(self, pattern: str, cwd: str) -> list[str]:
        """What matches, in any order."""


def _status(path: str, *, follow_links: bool = True) -> os.stat_result | None:
    try:
        return os.stat(path, follow_symlinks=follow_links)
    except OSError as error:
        if error.errno in _NOT_THERE:
            return None
        raise file_error(path, error) from None
    except ValueError:  # No name holds a NUL.
        return None


class LocalStorage:
    """The mounted file systems, which may be on this machine or across a network."""

    is_remote = False

    def open(self, path: str, known: Version | None, io: str) -> Source:
        return open_local(path, known, io)

    def reopen(self, path: str, version: Version, io: str) -> Source:
        try:
            source = open_local(path, version, io)
        except MissingFileError:
            raise changed(path) from None
        if not source.version.same_content(version):
            raise changed(path)
        return source

    def version(self, path: str, *, whole: bool = False) -> Version:
        return version_of(path, whole=whole)

    def look(self, path: str) -> Version | None:
        return (status := _status(path)) and Version(status.st_size, status.st_mtime_ns, 0, 0)

    def confirm(self, path: str, version: Version, *, whole: bool = False) -> Version | None:
        return confirm(path, version, whole=whole)

    def touched_ns(self, path: str, version: Version) -> int:
        if (status := _status(path)) is None:
            raise changed(path)
        return status.st_ctime_ns

    def exists(self, path: str) -> bool:
        """A link exists even if it leads nowhere."""
        return _status(path, follow_links=False) is not None

    def is_file(self, path: str) -> bool:
        return (status := _status(path)) is not None and stat.S_ISREG(status.st_mode)

    def is_folder(self, path: str) -> bool:
        return (status := _status(path)) is not None and stat.S_ISDIR(status.st_mode)

    def is_pipe(self, path: str) -> bool:
        """Whether it is a FIFO, a device or the like."""
        return (status := _status(path)) is not None and not (
            stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)
        )

    def is_same_file(self, path: str, other: str) -> bool:
        status, other_status = _status(path), _status(other)
        return status is not None and other_status is not None and os.path.samestat(status, other_status)

    def walk(
        self, folder: str, is_wanted: Callable[[str], bool], above: tuple[str, ...] = ()
    ) -> Iterator[str]:
        if (real := os.path.realpath(folder)) in above:
            return
        try:
            with os.scandir(folder) as entries:
                listed = sorted((entry.path, entry.is_dir()) for entry in entries if is_wanted(entry.name))
        except OSError as error:
            raise file_error(folder, error, "list") from None
        for path, is_folder in listed:
            if is_folder:
                yield from self.walk(path, is_wanted, (*above, real))
            else:
                yield path

    def glob(self, pattern: str, cwd: str) -> list[str]:
        import glob

        return glob.glob(pattern, root_dir=cwd, recursive=True)


LOCAL = LocalStorage()


class Storages:
    """The storage of each path. Keep one only as long as what servers have said may be believed."""

    def __init__(self, options: StorageOptions) -> None:
        self._options = options

    @cached_property
    def remote(self) -> RemoteStorage:
        from .remote import RemoteStorage

        return RemoteStorage(self._options)

    def of(self, path: str) -> Storage:
        return self.remote if is_url(path) else LOCAL

    def survey(self, paths: Iterable[str]) -> None:
        """Say which files are about to be asked after, since one request may answer for a thousand objects."""
        if urls := list(filter(is_url, paths)):
            self.remote.survey(urls)
