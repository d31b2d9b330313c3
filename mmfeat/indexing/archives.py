"""The files behind a store: opening each when it is first needed, and holding all of them to one moment."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ..errors import Error, FormatError, MissingFileError, file_error
from ..formats.listing import decode_key
from ..options import Options
from ..storage.gzip import Checkpoints, GzipSource
from ..storage.local import open_local
from ..storage.overlap import overlapped
from ..storage.pipe import run_command
from ..storage.source import Source
from ..storage.version import UNSEEN, Version, changed, confirm, version_of
from .files import VERSION_FIELDS, File, Role
from .index import Index, forbidden_command, own_index
from .paths import Paths
from .scanning import open_content

_SMALL_GZIP = 1 << 20
# Looking at more files than this would make `open` slow, so their times are judged when they are first read.
_MAX_LOOKED_AT_ON_OPEN = 1024
_SEEN = np.dtype([("state", "i8"), *((name, "i8") for name in VERSION_FIELDS)])
_UNKNOWN, _LOOKED_AT, _READ = range(3)


class Moment(NamedTuple):
    """When a store was opened, and the versions that it has seen since of the files that its lists name."""

    opened_ns: int
    files: np.ndarray
    versions: np.ndarray


def open_target(path: str, known: Version | None, options: Options) -> Source:
    """Open a file that a list names. A large gzip file keeps its checkpoints in a sidecar of its own."""

    def saved(version: Version) -> Checkpoints | None:
        index = own_index(path, version, options) if version.size > _SMALL_GZIP else None
        return None if index is None or index.damage() else index.file(0).gzip

    source = open_content(path, known, options, saved)
    if source.damage and not options.salvage:
        raise FormatError(source.damage)
    return source


class Archives:
    """The sources of an index's files, by number. Each is of the version that it had when the store was opened."""

    def __init__(self, index: Index, moment: Moment | None = None) -> None:
        self.index = index
        self.sources: dict[int, Source] = {}
        self._seen = np.zeros(len(index.table.files), _SEEN)
        self._paths = Paths(index.options, lambda: _target_names(index))
        self._opened_ns = time.time_ns() if moment is None else moment.opened_ns
        if moment is not None:
            self._seen[moment.files] = moment.versions
        elif len(self.targets) <= _MAX_LOOKED_AT_ON_OPEN:
            for _ in overlapped(self._look_at, self.targets):
                pass

    @property
    def targets(self) -> range:
        """The numbers of the files that lists name."""
        return range(len(self.index.inputs.names), len(self._seen))

    def moment(self) -> Moment:
        files = np.flatnonzero(self._seen["state"])
        return Moment(self._opened_ns, files, self._seen[files])

    def _look_at(self, number: int) -> None:
        # A missing file is an error only for whoever reads it.
        with contextlib.suppress(Error, OSError):
            if (file := self.index.file(number)).role == Role.TARGET:
                status = os.stat(self._path(number, file))
                self._seen[number] = _LOOKED_AT, status.st_size, status.st_mtime_ns, 0, 0

    def _path(self, number: int, file: File) -> str:
        inputs = self.index.inputs
        if file.role != Role.TARGET:
            return inputs.path(number)
        try:
            return self._paths.find(file.name, inputs.path(file.parent))
        except MissingFileError:
            if self._seen["state"][number]:
                raise changed(file.name) from None
            raise

    def open(self, number: int) -> Source:
        if (source := self.sources.get(number)) is not None:
            return source
        index, options = self.index, self.index.options
        file = index.file(number)
        if file.role == Role.COMMAND:
            if not options.allow_pipes:
                raise forbidden_command(f"{index.inputs.path(file.parent)}: {file.name!r}")
            return run_command(file.name[:-1].rstrip(), options.cwd)
        path = self._path(number, file)
        if file.role == Role.TARGET:
            state, *seen = self._seen[number].item()
            source = open_target(path, Version(*seen) if state == _READ else file.version, options)
            self._note(number, file, path, source.version)
        else:
            source = self._open_input(number, file, path)
        return self.sources.setdefault(number, source)

    def _open_input(self, number: int, file: File, path: str) -> Source:
        index = self.index
        try:
            source = open_local(path, file.version, index.options.io if file.gzip is None else "pread")
        except MissingFileError:
            raise changed(path) from None
        if not source.version.same_content(file.version):
            raise changed(path)
        return source if file.gzip is None else GzipSource(source, lambda: index.file(number).gzip)

    def _note(self, number: int, file: File, path: str, version: Version) -> None:
        """Hold a listed file's version against the store's moment, and against the one that its shapes are of."""
        state, *fields = self._seen[number].item()
        seen, has_saved_version = Version(*fields), version.same_content(file.version)
        if state == _READ:
            is_same = version.same_content(seen)
        elif state == _LOOKED_AT:
            is_same = (version.size, version.mtime_ns) == (seen.size, seen.mtime_ns)
        else:
            is_same = has_saved_version or not self._was_touched_since_opening(path)
        if not is_same:
            raise changed(path)
        if file.version != UNSEEN and not has_saved_version:
            self.index.drop_shapes()
        self._seen[number] = _READ, *version

    def _was_touched_since_opening(self, path: str) -> bool:
        try:
            # A time in the future only shows that the server's clock is ahead.
            return self._opened_ns < os.stat(path).st_ctime_ns <= time.time_ns()
        except OSError as error:
            raise file_error(path, error) from None

    def confirm_shapes(self, numbers: Iterable[int]) -> None:
        """Make sure that any saved shapes are those of these files as they are, without keeping one open."""

        def confirm_one(number: int) -> None:
            file = self.index.file(number)
            if file.role == Role.TARGET and file.version != UNSEEN:
                path = self._path(number, file)
                self._note(number, file, path, confirm(path, file.version) or version_of(path))

        states = self._seen["state"]
        unread = [number for number in numbers if number in self.targets and states[number] != _READ]
        for _ in overlapped(confirm_one, unread):
            pass

    def adopt(self, moment: Moment) -> None:
        """Take on the versions that another process read, which must be the ones seen here."""
        for number, (state, *version) in zip(moment.files.tolist(), moment.versions.tolist(), strict=True):
            if state == _READ:
                file = self.index.file(number)
                self._note(number, file, self._path(number, file), Version(*version))

    def files_as_read(self) -> np.ndarray:
        """The table's `files` section, with the versions that were read."""
        files, was_read = self.index.whole().files.copy(), self._seen["state"] == _READ
        for name in VERSION_FIELDS:
            files[name][was_read] = self._seen[name][was_read]
        return files

    def release(self) -> None:
        for source in list(self.sources.values()):
            source.release()


def _target_names(index: Index) -> list[str]:
    table = index.table
    names = decode_key(table.sidecar.array("names", np.uint8).tobytes()).split("\0")
    return names[table.header.inputs : -1]
