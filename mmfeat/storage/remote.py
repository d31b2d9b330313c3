"""Objects behind URLs, where the number of requests is the cost."""

from __future__ import annotations

import contextlib
import fnmatch
import hashlib
import re
import zlib
from collections.abc import Callable, Iterable

import numpy as np

from ..errors import Error, FileError, MissingFileError
from ..urls import child_of, folder_of, is_web, name_of, origin_of, without_query
from . import ahead
from .clients import Reply, Status, client_of
from .gather import merge_near
from .overlap import for_each, in_background, overlapped
from .source import REMOTE_NEAR, Source
from .storage_options import StorageOptions
from .version import Version, changed

# The request that tells an object's version also brings its first bytes, by which its format is recognised.
_HEAD = 8 << 10
# An object that was this small when it was last seen comes whole with that request.
_SMALL_OBJECT = 1 << 20
_LARGEST_REQUEST = 32 << 20
# Pages of links can lead round in a circle.
_MAX_DEPTH = 32
_WILDCARD = re.compile(r"[*?\[]")


def _stamp(status: Status) -> int:
    """What every response must repeat: the ETag, or else the time. 0 if the server gives neither."""
    if not status.etag:
        return status.mtime_ns
    return int.from_bytes(hashlib.blake2b(status.etag.encode(errors="replace"), digest_size=7).digest())


def _version(status: Status, head: bytes = b"") -> Version:
    """A server's times are in whole seconds, so without an ETag the first bytes count too."""
    stamp = _stamp(status)
    return Version(status.size, status.mtime_ns, stamp, stamp if status.etag else zlib.crc32(head[:_HEAD]))


class RemoteSource(Source):
    """One version of an object. Each response shows which version it is of, so no request is only a check."""

    is_remote = True
    near = REMOTE_NEAR

    def __init__(self, url: str, version: Version, options: StorageOptions, head: bytes = b"") -> None:
        self.path, self.version, self.size, self._options = url, version, version.size, options
        self._owner = object()
        if head:
            ahead.pieces.add(self._owner, ahead.Piece(0, len(head), lambda: head))

    def _request(self, start: int, stop: int) -> bytes:
        try:
            data, status = client_of(self.path, self._options).get(self.path, start, stop)
        except MissingFileError:
            raise changed(self.path, exists=False) from None
        if (status.size, _stamp(status)) != (self.size, self.version.stamp):
            raise changed(self.path)
        if len(data) != stop - start:
            raise FileError(f"{self.path}: the server refuses to send bytes {start} to {stop}")
        return data

    def read(self, start: int, stop: int) -> bytes:
        if stop > self.size:
            raise self.overrun(stop)
        if start >= stop:
            return b""
        if (piece := ahead.pieces.find(self._owner, start, stop)) is not None:
            with contextlib.suppress(Error):  # What failed earlier may work now.
                return piece.data()[start - piece.start : stop - piece.start]
        return self._request(start, stop)

    def read_many(self, starts: np.ndarray, sizes: np.ndarray, out: bytearray, positions: np.ndarray) -> None:
        """Ranges that follow one another closely, as the columns of a crop do, share a request."""
        firsts, request_sizes = merge_near(starts, starts + sizes, self.near)
        ends = [*firsts[1:].tolist(), len(starts)]

        def read_together(request: int) -> None:
            ranges = range(firsts[request], ends[request])
            base = int(starts[ranges[0]])
            data = memoryview(self.read(base, base + int(request_sizes[request])))
            for i in ranges:
                out[positions[i] : positions[i] + sizes[i]] = data[starts[i] - base :][: sizes[i]]

        for_each(read_together, range(len(firsts)), at_once=len(firsts) > 1, nbytes=request_sizes.item)

    def prefetch(self, start: int, stop: int) -> None:
        stop = min(stop, self.size)
        if 0 < stop - start <= _LARGEST_REQUEST and not ahead.pieces.find(self._owner, start, stop):
            job = in_background(lambda bounds: self._request(*bounds), (start, stop))
            ahead.pieces.add(self._owner, ahead.Piece(start, stop, job.result, job.abandon))

    def release(self) -> None:
        ahead.pieces.forget(self._owner)


class RemoteStorage:
    """It remembers what servers have said of their objects, so one serves one moment, such as an `open`."""

    is_remote = True

    def __init__(self, options: StorageOptions) -> None:
        self._options = options
        self._versions: dict[str, Version | None] = {}
        self._folders: dict[str, dict[str, bool]] = {}

    def _start_of(self, url: str, nbytes: int) -> Reply:
        return client_of(url, self._options).get(url, 0, nbytes)

    def open(self, path: str, known: Version | None, io: str) -> Source:
        is_small = known is not None and _HEAD < known.size <= _SMALL_OBJECT
        head, status = self._start_of(path, _SMALL_OBJECT if is_small else _HEAD)
        return RemoteSource(path, _version(status, head), self._options, head)

    def reopen(self, path: str, version: Version, io: str) -> Source:
        return RemoteSource(path, version, self._options)

    def survey(self, urls: Iterable[str]) -> None:
        """Learn the versions of many objects from listings of their folders, where that can be done."""
        folders: dict[str, list[str]] = {}
        for url in urls:
            if url not in self._versions:
                folders.setdefault(folder_of(url), []).append(url)

        def list_one(urls: list[str]) -> None:
            with contextlib.suppress(FileError):  # One may be allowed to read objects but not to list them.
                for url, status in client_of(urls[0], self._options).statuses(urls).items():
                    if status is None or status.etag:
                        self._versions[url] = status and _version(status)

        for_each(list_one, folders.values(), at_once=len(folders) > 1)

    def version(self, path: str, *, whole: bool = False) -> Version:
        if (version := self._versions.get(path)) is None:
            head, status = self._start_of(path, _HEAD)
            version = self._versions[path] = _version(status, head)
        return version

    def look(self, path: str) -> Version | None:
        if path not in self._versions:
            try:
                self.version(path)
            except MissingFileError:
                self._versions[path] = None
        return self._versions[path]

    def confirm(self, path: str, version: Version, *, whole: bool = False) -> Version | None:
        current = self.look(path)
        return current if current and current.same_content(version) else None

    def touched_ns(self, path: str, version: Version) -> int:
        return version.mtime_ns

    def exists(self, path: str) -> bool:
        return self.is_file(path) or self.is_folder(path)

    def is_file(self, path: str) -> bool:
        # After other schemes, such as memory://, the first name may be a file's.
        is_host_or_bucket = path == origin_of(path) and path.startswith(("http", "s3"))
        is_name = not (path.endswith("/") or is_host_or_bucket or "*" in without_query(path))
        return is_name and self.look(path) is not None

    def is_folder(self, path: str) -> bool:
        if self._folders.get(folder_of(path), {}).get(name_of(path)) is False or "*" in path:
            return False
        return not self.is_file(path) and path == without_query(path) and bool(self._children(path))

    def is_same_file(self, path: str, other: str) -> bool:
        return path == other

    def _children(self, folder: str) -> dict[str, bool]:
        folder = folder.removesuffix("/")
        if folder not in self._folders:
            self._folders[folder] = client_of(folder + "/", self._options).children(folder + "/")
        return self._folders[folder]

    def _inside(self, folders: list[str], is_wanted: Callable[[str], bool]) -> dict[str, bool]:
        """The wanted children of all these folders, and whether each is a folder."""
        listings = overlapped(self._children, folders, at_once=len(folders) > 1)
        return {
            child_of(folder, name): is_folder
            for folder, children in zip(folders, listings, strict=True)
            for name, is_folder in children.items()
            if is_wanted(name)
        }

    def _below(self, folders: list[str], is_wanted: Callable[[str], bool]) -> dict[str, bool]:
        found: dict[str, bool] = {}
        for _ in range(_MAX_DEPTH):
            found |= (level := self._inside(folders, is_wanted))
            if not (folders := [url for url, is_folder in level.items() if is_folder]):
                return found
        raise FileError(f"{folders[0]}: folders lie more than {_MAX_DEPTH} deep here, as if in a circle")

    def walk(self, folder: str, is_wanted: Callable[[str], bool]) -> list[str]:
        files = (url for url, is_folder in self._below([folder], is_wanted).items() if not is_folder)
        return sorted(files, key=lambda url: url.split("/"))

    def glob(self, pattern: str, cwd: str) -> list[str]:
        origin = origin_of(pattern)
        parts = pattern[len(origin) :].strip("/").split("/")
        literal = next((at for at, part in enumerate(parts) if _WILDCARD.search(part)), len(parts))
        if literal == len(parts) or (is_web(pattern) and "?" in pattern):
            return []
        found = {"/".join([origin, *parts[:literal]]) + "/" * (not literal): True}
        for part in parts[literal:]:
            folders = [url for url, is_folder in found.items() if is_folder]
            if part == "**":
                found = dict.fromkeys(folders, True) | self._below(folders, lambda name: name[0] != ".")
            else:
                found = self._inside(folders, re.compile(r"(?!\.)" + fnmatch.translate(part)).match)  # type: ignore[arg-type]
        return [url + "/" * is_folder for url, is_folder in found.items()]

    def read(self, url: str) -> bytes:
        """All of an object."""
        source = self.open(url, None, "pread")
        starts = range(0, source.size, _LARGEST_REQUEST)

        def piece(at: int) -> bytes:
            return source.read(at, min(source.size, at + _LARGEST_REQUEST))

        try:
            return b"".join(overlapped(piece, starts, depth=8))
        finally:
            source.release()

    def write(self, url: str, data: bytes) -> None:
        client_of(url, self._options).put(url, data)
