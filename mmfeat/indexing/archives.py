"""The files behind a store: opening each when it is first needed, and holding all of them to one moment."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ..errors import Error, FormatError, MissingFileError
from ..formats.listing import decode_key
from ..options import Options
from ..storage.gzip import Checkpoints, GzipSource
from ..storage.overlap import for_each, overlapped
from ..storage.pipe import run_command
from ..storage.source import Source
from ..storage.version import UNSEEN, Version, changed
from ..urls import is_url
from .content import open_content
from .files import VERSION_FIELDS, File, Role
from .index import Index, forbidden_command, own_index
from .paths import Paths
from .table import Rows

_SMALL_GZIP = 1 << 20
# Looking at more files than this would make `open` slow, so their times are judged when they are first read.
_MAX_LOOKED_AT_ON_OPEN = 1024
_SEEN = np.dtype([(name, "i8") for name in ("state", "inflated_size", *VERSION_FIELDS)])
_UNKNOWN, _LOOKED_AT, _READ = range(3)


class Moment(NamedTuple):
    """When a store was opened, and the versions that it has seen since of the files that its lists name."""

    opened_ns: int
    files: np.ndarray
    versions: np.ndarray


def open_target(path: str, known: Version | None, options: Options, plain: Version | None = None) -> Source:
    """Open a file that a list names. A large gzip file keeps its checkpoints in a sidecar of its own."""

    def saved(version: Version) -> Checkpoints | None:
        index = own_index(path, version, options) if version.size > _SMALL_GZIP else None
        return None if index is None or index.damage() else index.file(0).gzip

    source = open_content(path, known, options, saved, plain=plain)
    if source.damage and not options.salvage:
        raise FormatError(source.damage)
    return source


class Archives:
    """The sources of an index's files, by number. Each is of the version that it had when the store was opened."""

    def __init__(self, index: Index, opened_ns: int | None = None) -> None:
        self.index = index
        self.sources: dict[int, Source] = {}
        self._seen = np.zeros(len(index.table.files), _SEEN)
        self._paths = Paths(index.options, lambda: _target_names(index))
        self.is_remote = is_url(index.options.root or index.inputs.anchor)
        """Whether files are known to be behind URLs. Those of a local list show that as they are opened."""
        self._opened_ns = time.time_ns() if opened_ns is None else opened_ns
        if opened_ns is None and len(self.targets) <= _MAX_LOOKED_AT_ON_OPEN:
            self._survey(self.targets)
            for_each(self._look_at, self.targets, at_once=self.is_remote)

    @property
    def targets(self) -> range:
        """The numbers of the files that lists name."""
        return range(len(self.index.inputs.names), len(self._seen))

    def moment(self, rows: Rows | None = None) -> Moment:
        """With `rows`, only of their files."""
        files = np.flatnonzero(self._seen["state"])
        if rows is not None and len(files):
            chosen = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
            files = np.intersect1d(files, self.index.whole().rows["file"][chosen])
        return Moment(self._opened_ns, files, self._seen[files])

    def join(self, moment: Moment) -> None:
        """Hold files to the versions that the process which opened the store has seen."""
        is_news = self._seen["state"][moment.files] < moment.versions["state"]
        self._seen[moment.files[is_news]] = moment.versions[is_news]

    def _survey(self, numbers: Iterable[int]) -> None:
        """Have the versions of those files at hand, if they are remote and a few listings can tell them."""
        if not (self.is_remote or self.index.options.allow_remote):
            return
        files = {number: self.index.file(number) for number in numbers}
        self._paths.survey(file.name for file in files.values())

        def path_of(number: int) -> str:
            with contextlib.suppress(Error):
                return self._path(number, files[number])
            return ""

        self._paths.storages.survey(overlapped(path_of, files))

    def _look_at(self, number: int) -> None:
        # A missing file is an error only for whoever reads it.
        with contextlib.suppress(Error):
            if (file := self.index.file(number)).role == Role.TARGET:
                path = self._path(number, file)
                if (seen := self._paths.storages.of(path).look(path)) is not None:
                    self._seen[number] = _LOOKED_AT, -1, *seen
                    self.is_remote |= is_url(path)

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
        source = (self._open_target if file.role == Role.TARGET else self._open_input)(number, file, path)
        self.is_remote |= source.is_remote
        return self.sources.setdefault(number, source)

    def _as_seen(self, number: int) -> tuple[int, Version]:
        state, _, *fields = self._seen[number].item()
        return state, Version(*fields)

    def _open_target(self, number: int, file: File, path: str) -> Source:
        options = self.index.options
        state, seen = self._as_seen(number)
        try:
            if is_url(path):
                source = self._open_object(file, path, None if state == _UNKNOWN else seen)
            else:
                plain = file.version if file.gzip is None else None
                source = open_target(path, seen if state == _READ else file.version, options, plain)
        except MissingFileError:
            if state != _UNKNOWN:
                raise changed(path, exists=False) from None
            raise
        self._note(number, file, path, source.version, source.size if isinstance(source, GzipSource) else -1)
        return source

    def _open_object(self, file: File, url: str, seen: Version | None) -> Source:
        options = self.index.options
        # The sidecar knows that this version is not gzip, so the object needs no request until it is read.
        if seen is not None and seen.same_content(file.version) and file.gzip is None:
            return options.storage(url).reopen(url, seen, options.io)
        # Where each file is one record, the request that opens it may as well bring all of it.
        if len(self.targets) == len(self.index.table):
            return open_target(url, seen or file.version, options)
        source = open_target(url, None, options)
        source.release()
        return source

    def _open_input(self, number: int, file: File, path: str) -> Source:
        index = self.index
        io = index.options.io if file.gzip is None else "pread"
        source = index.options.storage(path).reopen(path, file.version, io)
        return source if file.gzip is None else GzipSource(source, lambda: index.file(number).gzip)

    def _note(self, number: int, file: File, path: str, version: Version, inflated_size: int) -> None:
        """Hold a listed file's version against the store's moment, and against the one that its shapes are of."""
        state, seen = self._as_seen(number)
        has_saved_version = version.same_content(file.version)
        if state == _READ or (state == _LOOKED_AT and is_url(path)):
            is_same = version.same_content(seen)
        elif state == _LOOKED_AT:
            # Only a saved digest tells a rewrite that kept the size and the time from a mere chmod.
            is_other = not has_saved_version and version.looks_like(file.version)
            is_same = version.looks_like(seen) and not (
                is_other and self._was_touched_since_opening(path, version)
            )
        else:
            is_same = has_saved_version or not self._was_touched_since_opening(path, version)
        if not is_same:
            raise changed(path)
        if file.version != UNSEEN and not has_saved_version:
            self.index.drop_shapes()
        self._seen[number] = _READ, inflated_size, *version

    def _was_touched_since_opening(self, path: str, version: Version) -> bool:
        # A time in the future only shows that the server's clock is ahead.
        return self._opened_ns < self.index.options.storage(path).touched_ns(path, version) <= time.time_ns()

    def confirm_shapes(self, numbers: Iterable[int]) -> None:
        """Make sure that any saved shapes are those of these files as they are, without keeping one open."""

        def confirm_one(number: int) -> None:
            file = self.index.file(number)
            if file.role == Role.TARGET and file.version != UNSEEN:
                path = self._path(number, file)
                storage = self._paths.storages.of(path)
                version = storage.confirm(path, file.version) or storage.version(path)
                self._note(number, file, path, version, -1 if file.gzip is None else file.gzip.size)

        states = self._seen["state"]
        unread = [number for number in numbers if number in self.targets and states[number] != _READ]
        self._survey(unread)
        for_each(confirm_one, unread)

    def adopt(self, moment: Moment) -> None:
        """Take on the versions that another process read, which must be the ones seen here."""
        versions = zip(moment.files.tolist(), moment.versions.tolist(), strict=True)
        for number, (state, inflated_size, *version) in versions:
            if state == _READ:
                file = self.index.file(number)
                self._note(number, file, self._path(number, file), Version(*version), inflated_size)

    def files_as_read(self) -> np.ndarray:
        """The table's `files` section, with the versions that were read."""
        files, was_read = self.index.whole().files.copy(), self._seen["state"] == _READ
        for name in ("inflated_size", *VERSION_FIELDS):
            files[name][was_read] = self._seen[name][was_read]
        return files

    def release(self) -> None:
        for source in list(self.sources.values()):
            source.release()


def _target_names(index: Index) -> list[str]:
    table = index.table
    names = decode_key(table.sidecar.array("names", np.uint8).tobytes()).split("\0")
    return names[table.header.inputs : -1]
