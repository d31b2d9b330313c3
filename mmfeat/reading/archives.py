"""The files behind a store: finding them, opening them when first needed, and remembering their versions."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any, cast

import numpy as np

from ..errors import FormatError, MissingFileError
from ..indexing.catalog import Index, own_index
from ..indexing.scanning import open_content
from ..indexing.table import COMMAND, DATA, TARGET, UNSEEN, File
from ..options import Options, absolute
from ..storage.gzip import Checkpoints, GzipSource
from ..storage.local import PreadSource, open_source
from ..storage.pipe import run_command
from ..storage.source import Source
from ..storage.version import Version, changed, confirm, version_of

MAX_OPEN = 16_384
# Each holds its checkpoints in memory.
_MAX_OPEN_GZIP = 512
_SMALL_GZIP = 1 << 20


def _tails(path: str) -> Iterator[str]:
    """The path's endings, longest first."""
    parts = [part for part in path.split("/") if part]
    return ("/".join(parts[at:]) for at in range(len(parts)) if ".." not in parts[at:])


def _under(root: str, name: str) -> str | None:
    return next((path for tail in _tails(name) if os.path.isfile(path := os.path.join(root, tail))), None)


def open_target(path: str, version: Version | None, options: Options) -> Any:
    """Open a file that a list names. A large gzip file keeps its checkpoints in a sidecar of its own."""

    def saved(version: Version) -> Checkpoints | None:
        index = own_index(path, version, options) if version.size > _SMALL_GZIP else None
        return None if index is None or index.damage() else index.file(0).gzip

    source = open_content(path, version, options, saved)
    if source.damage and not options.salvage:
        raise FormatError(source.damage)
    return source


class Archives:
    def __init__(self, index: Index, seen: tuple[np.ndarray, np.ndarray] | None = None) -> None:
        self.index = index
        self.sources: dict[int, Source] = {}
        # For each file that a list names: 1 once it has been read, then its version.
        self._seen = np.zeros((len(index.table.files), 5), np.int64)
        self._gzip_opened = 0
        self.opener = open_target
        if seen is not None:
            self.adopt(seen)

    def seen(self) -> tuple[np.ndarray, np.ndarray]:
        numbers = np.flatnonzero(self._seen[:, 0])
        return numbers, self._seen[numbers]

    def version(self, number: int) -> Version | None:
        known, *fields = self._seen[number].tolist()
        return Version(*fields) if known else None

    def path(self, number: int, file: File) -> str:
        inputs, options = self.index.inputs, self.index.options
        if number < len(inputs.names):
            return inputs.path(number)
        if file.role == COMMAND:
            return file.name
        listed_in = inputs.path(file.parent)
        folder = os.path.dirname(listed_in)
        if options.root:
            path = _under(options.root, file.name)
        else:
            candidates = (absolute(file.name, base) for base in (options.cwd, folder))
            path = next(filter(os.path.exists, candidates), None)
        if path is not None:
            return path
        if self._seen[number, 0]:
            raise changed(file.name)
        bases = (folder, os.path.dirname(folder), os.path.dirname(os.path.dirname(folder)), options.cwd)
        root = next((base for base in bases if _under(base, file.name)), None)
        where = (
            f"under root={options.root!r}"
            if options.root
            else "from the working directory or the list's folder"
        )
        remedy = (
            f"root={root!r} would find one of that name" if root else "if the corpus has moved, pass root="
        )
        raise MissingFileError(f"{listed_in}: it names {file.name}, which does not exist {where}; {remedy}")

    def open(self, number: int) -> Source:
        if (source := self.sources.get(number)) is not None:
            return source
        index = self.index
        file = index.file(number)
        if file.role == COMMAND:
            return run_command(file.name[:-1].rstrip(), index.options.cwd)
        path = self.path(number, file)
        if file.role == DATA and file.gzip is None:
            source = open_source(path, file.version, index.options.io)
        elif file.role == DATA:
            source = GzipSource(cast(PreadSource, open_source(path, file.version, "pread")), file.gzip)
        else:
            source = target = self.opener(path, self.version(number), index.options)
            self._note(number, file, target.version)
        self._gzip_opened += isinstance(source, GzipSource)
        if self._gzip_opened > _MAX_OPEN_GZIP:
            self._gzip_opened = 0
            self.sources.clear()
        if len(self.sources) >= MAX_OPEN:
            for old in list(self.sources)[: MAX_OPEN // 8]:
                with contextlib.suppress(KeyError):  # Another thread was first.
                    del self.sources[old]
        self.sources[number] = source
        return source

    def _note(self, number: int, file: File, version: Version) -> None:
        """Remember the version of a listed file, and drop any shapes that came from another."""
        if file.version != UNSEEN and not version.same_content(file.version):
            self.index.rebuild()
        self._seen[number] = 1, *version

    def confirm(self, numbers: Iterable[int]) -> None:
        """Make sure that the table's shapes are those of these files as they are, without mapping any."""
        for number in numbers:
            if number not in self.sources and not self._seen[number, 0]:
                file = self.index.file(number)
                if file.role == TARGET and file.version != UNSEEN:
                    path = self.path(number, file)
                    self._note(number, file, confirm(path, file.version) or version_of(path))

    def adopt(self, seen: tuple[np.ndarray, np.ndarray]) -> None:
        """Take on the versions that another process read, which must be the ones read here."""
        for number, (_, *fields) in zip(seen[0].tolist(), seen[1].tolist(), strict=True):
            if (version := self.version(number)) and not version.same_content(Version(*fields)):
                raise changed(self.index.file(number).name)
        self._seen[seen[0]] = seen[1]

    def files_as_seen(self) -> np.ndarray:
        """The table's files section, with the versions that were read."""
        files, (numbers, seen) = self.index.whole().files.copy(), self.seen()
        files[numbers, :4] = seen[:, 1:]
        return files
