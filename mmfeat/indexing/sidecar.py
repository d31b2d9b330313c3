"""The sidecar as a file: a header, sections that are mapped rather than parsed, and their checksums.

``docs/sidecar.md`` specifies the layout.
"""

from __future__ import annotations

import json
import os
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..atomic import replacing
from ..errors import Error, warn
from ..storage import maps
from ..storage.source import Buffer
from ..storage.version import open_file

MAGIC = b"MMFEATIX"
VERSION = 2
BLOCK = 1 << 14
_PREAMBLE = struct.Struct("<8sIII")
_ALIGNMENT = 64
_MAP_FROM = 1 << 20


class DamagedSidecar(Exception):
    """Never reaches a caller: the sidecar is built again."""


class OtherVersion(DamagedSidecar):
    pass


def _padding(nbytes: int) -> bytes:
    return bytes(-nbytes % _ALIGNMENT)


def _block_checksums(pieces: list[memoryview]) -> Iterator[int]:
    checksum = filled = 0
    for piece in pieces:
        while len(piece):
            part, piece = piece[: BLOCK - filled], piece[BLOCK - filled :]
            checksum, filled = zlib.crc32(part, checksum), filled + len(part)
            if filled == BLOCK:
                yield checksum
                checksum = filled = 0
    if filled:
        yield checksum


def serialise(header: dict[str, Any], sections: dict[str, Any]) -> list[Any]:
    """The pieces of a sidecar's bytes."""
    body, places, size = [], {}, 0
    for name, content in sections.items():
        data = (
            content.reshape(-1).view(np.uint8).data
            if isinstance(content, np.ndarray)
            else memoryview(content)
        )
        places[name] = size, len(data)
        body += [data, memoryview(_padding(len(data)))]
        size += len(data) + len(body[-1])
    checksums = np.fromiter(_block_checksums(body), "<u4").tobytes()
    text = json.dumps(header | {"sections": places, "body": size}).encode()
    text += b" " * len(_padding(_PREAMBLE.size + len(text)))
    return [_PREAMBLE.pack(MAGIC, VERSION, len(text), zlib.crc32(text)), text, *body, checksums]


class Sidecar:
    """A sidecar's bytes. Only the header is checked at first, so opening costs the same at any size."""

    def __init__(self, buffer: Buffer, path: str | None = None, status: os.stat_result | None = None) -> None:
        self.buffer, self.path, self._status = buffer, path, status
        magic, version, length, checksum = _PREAMBLE.unpack_from(
            buffer[: _PREAMBLE.size].ljust(_PREAMBLE.size)
        )
        self._body = _PREAMBLE.size + length
        text = buffer[_PREAMBLE.size : self._body]
        if magic == MAGIC and version != VERSION:
            raise OtherVersion(f"is of version {version}")
        if magic != MAGIC or zlib.crc32(text) != checksum or not text:
            raise DamagedSidecar("has a damaged header")
        self.header: dict[str, Any] = json.loads(text)
        self._end = self._body + self.header["body"]
        self.blocks = -(-self.header["body"] // BLOCK)
        if len(buffer) != self._end + 4 * self.blocks:
            raise DamagedSidecar("is not as long as its header says")
        self.trusted = False
        self._checked: set[int] = set()
        self.mapped = isinstance(buffer, maps.FileMap)

    def start(self, section: str) -> int:
        return self._body + self.header["sections"][section][0]

    def array(self, section: str, dtype: Any) -> np.ndarray:
        """The section as it lies, unchecked."""
        count = self.header["sections"][section][1] // np.dtype(dtype).itemsize
        return np.frombuffer(self.buffer, dtype, count, self.start(section))

    def read(self, section: str, offset: int, nbytes: int) -> bytes:
        start = self.start(section) + offset
        if not self.trusted:
            blocks = range((start - self._body) // BLOCK, -((self._body - start - nbytes) // BLOCK))
            if not self._checked.issuperset(blocks):
                self._check(blocks)
                self._checked.update(blocks)
        return self.buffer[start : start + nbytes]

    def _check(self, blocks: range) -> None:
        data = memoryview(self.buffer)[self._body : self._end]
        for block in blocks:
            (expected,) = struct.unpack_from("<I", self.buffer, self._end + 4 * block)
            if zlib.crc32(data[block * BLOCK : (block + 1) * BLOCK]) != expected:
                raise DamagedSidecar(f"fails its checksum at byte {self._body + block * BLOCK}")

    def check_all(self) -> None:
        if not self.trusted:
            self._check(range(self.blocks))
            self.trusted = True

    def check_unchanged(self) -> None:
        """We replace sidecars by renaming, but `cp` overwrites one in place, under its map."""
        if self.mapped and self.path and (old := self._status):
            try:
                new = os.stat(self.path)
            except OSError:
                return
            if new.st_ino == old.st_ino and (new.st_size, new.st_mtime_ns) != (old.st_size, old.st_mtime_ns):
                raise DamagedSidecar("was overwritten while open")


def load(path: str, io: str) -> Sidecar | None:
    """The sidecar at `path`, or None if there is none to read. Raises `DamagedSidecar`."""
    try:
        fd, status = open_file(path)
        with open(fd, "rb") as file:
            if io == "mmap" and status.st_size >= _MAP_FROM and maps.can_map():
                return Sidecar(maps.map_file(fd, status.st_size, path), path, status)
            sidecar = Sidecar(file.read(), path)
    except OSError:
        return None
    sidecar.check_all()
    return sidecar


def _elsewhere(folder: str, beside: str) -> str:
    """One folder serves every corpus, so the name carries a digest of the whole path."""
    import hashlib

    digest = hashlib.blake2b(os.fsencode(beside), digest_size=8).hexdigest()
    stem, suffix = os.path.splitext(os.path.basename(beside))
    return os.path.join(folder, f"{stem.lstrip('.')[:50]}.{digest}{suffix}")


def places(beside: str, index_dir: str | None, *, to_write: bool = False) -> Iterator[str]:
    """Where a sidecar may be, best first. With an `index_dir`, nothing is written beside the data."""
    if index_dir:
        yield _elsewhere(index_dir, beside)
    if not (index_dir and to_write):
        yield beside
    import platformdirs

    yield _elsewhere(platformdirs.user_cache_dir("mmfeat"), beside)


def save(pieces: list[Any], beside: str, index_dir: str | None, data: list[str], io: str) -> Sidecar:
    """Write to the first place that takes it, and give the sidecar back, mapped if it is large."""
    size, failure = sum(map(len, pieces)), None
    for path in places(beside, index_dir, to_write=True):
        try:
            if path != beside:
                os.makedirs(os.path.dirname(path), exist_ok=True)
            with replacing(path, like=data) as file:
                file.writelines(pieces)
                file.flush()
                # From our own descriptor: another builder may replace the name at any moment.
                if io == "mmap" and size >= _MAP_FROM and maps.can_map():
                    with open(file.name, "rb") as again:
                        sidecar = Sidecar(
                            maps.map_file(again.fileno(), size, path), path, os.fstat(again.fileno())
                        )
                else:
                    sidecar = Sidecar(b"".join(pieces), path)
            break
        except (OSError, Error) as error:
            failure = failure or error
    else:
        warn(f"no sidecar could be saved, so every open will scan again ({failure}); set MMFEAT_INDEX_DIR")
        sidecar = Sidecar(b"".join(pieces))
    sidecar.trusted = True
    return sidecar
