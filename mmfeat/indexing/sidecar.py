"""The sidecar as a file: a header, sections that are mapped rather than parsed, and their checksums.

``docs/sidecar.md`` specifies the layout. A sidecar travels with its corpus, so nothing in it is trusted.
"""

from __future__ import annotations

import functools
import json
import os
import re
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..errors import Error
from ..storage import whole
from ..storage.source import Buffer, bytes_of
from ..storage.storages import LOCAL
from ..storage.whole import WholeFile
from ..urls import is_url, name_of, without_user
from .header import Header

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

MAGIC = b"MMFEATIX"
VERSION = 2
SUFFIX = ".mmidx"
BLOCK = 1 << 14
_PREAMBLE = struct.Struct("<8sIII")
_ALIGNMENT = 64


class Chunked(NamedTuple):
    """A section that is made a part at a time, whenever it is needed, and so is never in memory as a whole."""

    nbytes: int
    parts: Callable[[], Iterable[np.ndarray | bytes]]


Section = np.ndarray | bytes | bytearray | Chunked
Sections = Mapping[str, Section]


class DamagedSidecar(Exception):
    """It never reaches a caller: the sidecar is built again."""


class OtherVersion(DamagedSidecar):
    """The sidecar has another layout, which is no fault."""


def _padding(nbytes: int) -> bytes:
    return bytes(-nbytes % _ALIGNMENT)


def _block_checksums(pieces: Iterable[memoryview]) -> Iterator[int]:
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


def _parts_of(section: Section) -> Iterator[memoryview]:
    for part in section.parts() if isinstance(section, Chunked) else [section]:
        yield memoryview(part) if isinstance(part, bytes) else bytes_of(part)


class Pieces:
    """The bytes of a new sidecar, a piece at a time."""

    def __init__(self, header: Header, sections: Sections) -> None:
        self._sections, extents, size = sections, {}, 0
        for name, section in sections.items():
            nbytes = section.nbytes if isinstance(section, Chunked | np.ndarray) else len(section)
            extents[name] = size, nbytes
            size += nbytes + len(_padding(nbytes))
        self._extents = extents
        # A small body is put together once, rather than for each pass over it.
        self._joined = b"".join(self._parts()) if size < whole.MAP_FROM else None
        self._checksums = np.fromiter(_block_checksums(self._body()), "<u4").tobytes()
        text = json.dumps(header._replace(sections=extents, body=size)._asdict()).encode()
        text += b" " * len(_padding(_PREAMBLE.size + len(text)))
        self._front = _PREAMBLE.pack(MAGIC, VERSION, len(text), zlib.crc32(text)) + text
        self.nbytes = len(self._front) + size + len(self._checksums)
        self.digest = zlib.crc32(self._checksums, zlib.crc32(self._front))
        """What `Sidecar.digest` will give."""

    def _body(self) -> Iterable[memoryview]:
        return self._parts() if self._joined is None else [memoryview(self._joined)]

    def _parts(self) -> Iterator[memoryview]:
        for name, section in self._sections.items():
            yield from _parts_of(section)
            yield memoryview(_padding(self._extents[name][1]))

    def __iter__(self) -> Iterator[bytes | memoryview]:
        yield self._front
        yield from self._body()
        yield self._checksums


class Sidecar:
    """A sidecar's bytes. Only the header is checked at first, so opening costs the same at any size."""

    def __init__(self, buffer: Buffer, path: str | None = None, file: WholeFile | None = None) -> None:
        """`file` is the one that the buffer maps, if it is a map."""
        self.buffer, self.path, self._file = buffer, path, file
        magic, version, length, checksum = _PREAMBLE.unpack(buffer[: _PREAMBLE.size].ljust(_PREAMBLE.size))
        if magic == MAGIC and version != VERSION:
            raise OtherVersion(f"is of version {version}")
        self._body = _PREAMBLE.size + length
        text = buffer[_PREAMBLE.size : self._body]
        try:
            if magic != MAGIC or zlib.crc32(text) != checksum:
                raise ValueError
            self.header = Header.from_json(text)
        except (ValueError, TypeError, RecursionError):
            raise DamagedSidecar("has a damaged header") from None
        self._end = self._body + self.header.body
        self.blocks = -(-self.header.body // BLOCK)
        if len(buffer) != self._end + 4 * self.blocks:
            raise DamagedSidecar("is not as long as its header says")
        self._unchecked = True
        self._checked_blocks: set[int] = set()

    @property
    def is_mapped(self) -> bool:
        return self._file is not None

    def digest(self) -> int:
        """A checksum of all of it, by which its companions name it."""
        return zlib.crc32(self.buffer[self._end :], zlib.crc32(self.buffer[: self._body]))

    def _extent(self, section: str) -> tuple[int, int]:
        if section not in self.header.sections:
            raise DamagedSidecar(f"has no {section} section")
        offset, nbytes = self.header.sections[section]
        return self._body + offset, nbytes

    def start(self, section: str) -> int:
        return self._extent(section)[0]

    def size(self, section: str) -> int:
        return self._extent(section)[1]

    def array(self, section: str, dtype: DTypeLike) -> np.ndarray:
        """The section as it lies, unchecked."""
        start, nbytes = self._extent(section)
        count, rest = divmod(nbytes, np.dtype(dtype).itemsize)
        if rest or start % _ALIGNMENT:
            raise DamagedSidecar(f"has a {section} section of an impossible size")
        return np.frombuffer(self.buffer, dtype, count, start)

    def read(self, section: str, offset: int, nbytes: int) -> bytes:
        """Some of a section's bytes, once their checksums hold."""
        start, size = self._extent(section)
        if not 0 <= offset <= offset + nbytes <= size:
            raise DamagedSidecar(f"points outside its {section} section")
        start += offset
        if self._unchecked:
            blocks = range((start - self._body) // BLOCK, -((self._body - start - nbytes) // BLOCK))
            if not self._checked_blocks.issuperset(blocks):
                self._check(blocks)
                self._checked_blocks.update(blocks)
        return self.buffer[start : start + nbytes]

    def _check(self, blocks: range) -> None:
        data = memoryview(self.buffer)[self._body : self._end]
        for block in blocks:
            (expected,) = struct.unpack_from("<I", self.buffer, self._end + 4 * block)
            if zlib.crc32(data[block * BLOCK : (block + 1) * BLOCK]) != expected:
                raise DamagedSidecar(f"fails its checksum at byte {self._body + block * BLOCK}")

    def check_all(self) -> None:
        if self._unchecked:
            self._check(range(self.blocks))
            self._unchecked = False

    def drop_pages(self) -> None:
        if self._file is not None:
            self._file.drop_pages()

    def check_unchanged(self) -> None:
        if self._file is not None and not self._file.is_intact():
            raise DamagedSidecar("was overwritten while open")


def load(path: str, *, may_map: bool) -> Sidecar | None:
    """The sidecar at `path`, or None if there is none to read. Raises `DamagedSidecar`."""
    try:
        file = WholeFile(path, may_map=may_map)
    except OSError:
        return None
    if file.is_mapped:
        return Sidecar(file.buffer, path, file)
    sidecar = Sidecar(file.buffer, path)
    sidecar.check_all()
    return sidecar


def companion_name(name: str, tag: str) -> str:
    """``feats.scp.TAG.mmidx`` for ``feats.scp.mmidx``."""
    return f"{name.removesuffix(SUFFIX)}.{tag}{SUFFIX}"


@functools.lru_cache(256)
def _elsewhere(folder: str, name: str) -> str:
    """One folder serves every corpus, so the file's name carries a digest of the whole path."""
    import hashlib

    digest = hashlib.blake2b(os.fsencode(without_user(name)), digest_size=8).hexdigest()
    stem = name_of(name).removesuffix(SUFFIX)
    return os.path.join(folder, f"{stem.lstrip('.')[:50]}.{digest}{SUFFIX}")


def places(name: str, index_dir: str | None, *, to_write: bool = False) -> Iterator[str]:
    """Where on this machine a sidecar may be, best first. `name` is its path beside the data."""
    if index_dir:
        yield _elsewhere(index_dir, name)
    if not (index_dir and to_write) and not is_url(name):
        yield name
    import platformdirs

    yield _elsewhere(platformdirs.user_cache_dir("mmfeat"), name)


def _is_in_shar(path: str) -> bool:
    """Lhotse takes every file in a Shar folder for a shard, even a hidden one, and would fail on a sidecar."""
    folder, name = os.path.split(path)
    shard = re.fullmatch(r"[^.]+(\.\d{6,})\.(?:tar|jsonl)(?:\.gz)?", name)
    return bool(shard and any(LOCAL.exists(f"{folder}/cuts{shard[1]}.jsonl{gz}") for gz in (".gz", "")))


def save(
    pieces: Iterable[bytes | memoryview],
    name: str,
    index_dir: str | None,
    data: list[str],
    keep: Callable[[str], bool],
) -> str:
    """Write to the first place that takes it, and give that path. Raises the first place's error if none does.

    A sidecar that is there already stays if `keep` says so of its path. On NFS, replacing a file kills the
    readers on other hosts that have mapped it. Keys name speakers, so it is no more readable than the `data`.
    """
    failures: list[Exception] = []
    for path in places(name, index_dir, to_write=True):
        if path == name and _is_in_shar(data[0]):
            continue
        try:
            if path != name:
                whole.make_folder_for(path)
            exists = LOCAL.exists(path)
            if not (exists and keep(path)):
                whole.write(path, pieces, data, if_absent=not exists)
            return path
        except (OSError, Error) as error:
            failures.append(error)
    raise failures[0]
