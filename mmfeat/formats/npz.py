"""NumPy's npz files: a zip with one ``<key>.npy`` member an array.

A record starts at its member's local header. Stored members are viewed where they lie, and their checksums
are checked by the scan. A deflated member is inflated alone, and checked each time. Encrypted members and
other methods of compression are refused.
"""

from __future__ import annotations

import math
import struct
import zlib
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING, Any

from ..errors import Damage, FormatError, Truncated, TruncatedError
from ..storage.source import Buffer, Cursor, Source
from . import npy
from .codec import Codec, Encoded, Layout
from .listing import MAX_KEY, Hints, Listing

if TYPE_CHECKING:
    from zipfile import ZipInfo

LOCAL = struct.Struct("<4sHHHHHIIIHH")
LOCAL_MAGIC = b"PK\x03\x04"
_STORED, _DEFLATED = 0, 8
_HAS_DESCRIPTOR, _IS_UTF8 = 8, 0x800
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_ZIP64_TAG, _ZIP64_VERSION, _IN_ZIP64 = 1, 45, 0xFFFFFFFF
_ON_UNIX, _FIRST_DAY = 3 << 8, 0x21
_WRITTEN = _ZIP64_VERSION, _IS_UTF8, _STORED, 0, _FIRST_DAY
"""The version, flags, method, time and date of a member that we write."""
_MAX_NAME = MAX_KEY // 4
# No deflate stream expands more than this, so a larger claim is refused before it is believed.
_MAX_RATIO = 1032
_STEP = 1 << 22


def sniff(head: bytes, size: int) -> bool:
    return head.startswith((LOCAL_MAGIC, b"PK\x05\x06"))


def _inflate(data: bytes, limit: int) -> bytes:
    try:
        return zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, limit)
    except zlib.error as error:
        raise Damage(f"cannot be inflated ({error}); the file is damaged") from None


class Deflated(Codec, family="deflated"):
    """An npy file that is a deflated member of a zip."""

    def decode(
        self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int, start: int, stop: int
    ) -> Any:
        _, _, flags, _, _, _, expected, *_ = LOCAL.unpack_from(buffer, pos)
        if flags & _HAS_DESCRIPTOR:
            (expected,) = struct.unpack_from("<I", buffer, pos + nbytes - 4)
        packed = buffer[pos + self.head : pos + nbytes]
        data = _inflate(packed, self.dtype.itemsize * math.prod(self.shape(rows, cols)) + npy.MAX_HEADER + 12)
        if zlib.crc32(data) != expected:
            raise Damage("fails its zip checksum; the file is damaged")
        layout = npy.parse(data, 0, len(data))
        if layout.nbytes != len(data) or (layout.rows, layout.cols) != (rows, cols):
            raise Damage("does not have the size that its npy header gives")
        return layout.codec.decode(data, 0, len(data), rows, cols, start, stop)


def _member(source: Source, offset: int, method: int, packed: int, size: int, crc: int) -> Layout:
    local = source.peek(offset, LOCAL.size)
    if len(local) < LOCAL.size or not local.startswith(LOCAL_MAGIC):
        raise Damage("has no zip header where the directory puts it; the file is damaged")
    _, _, flags, *_, name_nbytes, extra_nbytes = LOCAL.unpack(local)
    head = LOCAL.size + name_nbytes + extra_nbytes
    start, stop = offset + head, offset + head + packed
    if stop > source.size:
        raise Truncated(head + packed, source.size - offset)
    if flags & 1 or method not in (_STORED, _DEFLATED):
        raise Damage("is encrypted, or compressed by a method other than deflate")
    if method == _STORED:
        buffer, base = source.ahead(offset, head + min(packed, npy.MAX_HEADER + 12))
        layout = npy.parse(buffer, offset - base, min(len(buffer), stop - base), name="npz", prefix=head)
        found = 0
        for at in range(start, stop, _STEP):
            found = zlib.crc32(source.read(at, min(stop, at + _STEP)), found)
        if found != crc or layout.nbytes != head + packed:
            raise Damage("fails its zip checksum or size; the file is damaged")
        return layout
    header = _inflate(source.peek(start, min(packed, 512)), 512)
    try:
        inner = npy.parse(header, 0, len(header))
    except Truncated:
        header = _inflate(source.peek(start, min(packed, 2 * npy.MAX_HEADER)), npy.MAX_HEADER + 12)
        inner = npy.parse(header, 0, len(header))
    if inner.nbytes != size or size > _MAX_RATIO * packed:
        raise Damage(f"claims {inner.nbytes} bytes, which its zip entry cannot hold; the file is damaged")
    if flags & _HAS_DESCRIPTOR:  # The checksum follows the data, perhaps after a signature.
        packed += 8 if source.peek(stop, 4) == b"PK\x07\x08" else 4
    _, _, dtype, _, ndim, rest = inner.codec.spec
    return Layout(Deflated.of("npz-deflated", dtype, head, ndim, rest), head + packed, inner.rows, inner.cols)


def _encoding(flags: int) -> str:
    return "utf-8" if flags & _IS_UTF8 else "cp437"


def local_members(source: Source) -> Iterator[ZipInfo]:
    """The members of a zip whose directory is lost, for as long as their own headers give their sizes."""
    import zipfile

    offset = 0
    while len(local := source.peek(offset, LOCAL.size)) == LOCAL.size and local.startswith(LOCAL_MAGIC):
        _, _, flags, method, _, _, crc, packed, size, name_nbytes, extra_nbytes = LOCAL.unpack(local)
        tail = source.peek(offset + LOCAL.size, name_nbytes + extra_nbytes)
        if tail[name_nbytes : name_nbytes + 4] == b"\x01\0\x10\0" and len(tail) >= name_nbytes + 20:
            size, packed = struct.unpack_from("<QQ", tail, name_nbytes + 4)
        if not packed or flags & _HAS_DESCRIPTOR or len(tail) < name_nbytes + extra_nbytes:
            return
        member = zipfile.ZipInfo(tail[:name_nbytes].decode(_encoding(flags), "surrogateescape"))
        member.header_offset, member.compress_type, member.CRC = offset, method, crc
        member.compress_size, member.file_size, member.flag_bits = packed, size, flags
        yield member
        offset += LOCAL.size + len(tail) + packed


def frame(key: str, layout: Layout, pieces: list[Any]) -> Encoded:
    """An encoded npy array as a stored member. zipfile's way to spell a name differs between Pythons."""
    name, crc = key.encode() + b".npy", zlib.crc32(pieces[1], zlib.crc32(pieces[0]))
    sizes = struct.pack("<HHQQ", _ZIP64_TAG, 16, layout.nbytes, layout.nbytes)
    local = (
        LOCAL.pack(LOCAL_MAGIC, *_WRITTEN, crc, _IN_ZIP64, _IN_ZIP64, len(name), len(sizes)) + name + sizes
    )
    head = local + pieces[0]
    return npy.parse(head, 0, len(head), name="npz", prefix=len(local)), [head, pieces[1]]


def write_directory(source: Source, file: IO[bytes]) -> None:
    """End a run of framed members, which `source` reads and `file` appends to, so that it is a zip."""
    start, entries = source.size, []
    for member in local_members(source):
        name = member.orig_filename.encode(_encoding(member.flag_bits), "surrogateescape")
        sizes = struct.pack(
            "<HHQQQ", _ZIP64_TAG, 24, member.file_size, member.compress_size, member.header_offset
        )
        how = _ZIP64_VERSION, member.flag_bits, member.compress_type, 0, _FIRST_DAY
        fields = member.CRC, _IN_ZIP64, _IN_ZIP64, len(name), len(sizes), 0, 0, 0, 0o600 << 16, _IN_ZIP64
        entries.append(_CENTRAL.pack(b"PK\1\2", _ON_UNIX | _ZIP64_VERSION, *how, *fields) + name + sizes)
    count, nbytes = len(entries), sum(map(len, entries))
    if entries:
        versions = _ZIP64_VERSION, _ZIP64_VERSION
        entries.append(struct.pack("<4sQHH8xQQQQ", b"PK\6\6", 44, *versions, count, count, nbytes, start))
        entries.append(struct.pack("<4s4xQI", b"PK\6\7", start + nbytes, 1))
    count, nbytes, start = min(count, 0xFFFF), min(nbytes, _IN_ZIP64), min(start, _IN_ZIP64)
    file.write(b"".join(entries) + struct.pack("<4s4xHHII2x", b"PK\5\6", count, count, nbytes, start))


def scan(source: Source, hints: Hints, listing: Listing) -> None:
    import zipfile

    broken = None
    try:
        members: Any = zipfile.ZipFile(Cursor(source)).infolist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OverflowError, OSError) as error:
        members = local_members(source)
        broken = f"{source.path}: the zip directory is lost or damaged ({error}); the file looks truncated"
    for member in members:
        name, offset = member.orig_filename, member.header_offset
        key = name.removesuffix(".npy")
        try:
            if offset < 0 or "\0" in name or not 0 < len(key) <= _MAX_NAME:
                raise Damage("has a damaged entry in the zip directory")
            spelled = name.encode(_encoding(member.flag_bits), "surrogateescape")
            if source.peek(offset + LOCAL.size, len(spelled)) != spelled:
                raise Damage(
                    "has another name in the zip directory than in its own header; the file is damaged"
                )
            if not name.endswith("/"):
                sizes = member.compress_size, member.file_size, member.CRC
                listing.add_from(source, key, offset, _member(source, offset, member.compress_type, *sizes))
        except Damage as damage:
            raise damage.at(source.path, offset, key) from None
    if broken:
        raise TruncatedError(broken)
    # zipfile drops entries without a word when a length in the directory is damaged.
    tail = source.peek(max(0, source.size - 22), 22)
    if tail.startswith(b"PK\x05\x06") and int.from_bytes(tail[10:12], "little") not in (len(members), 0xFFFF):
        raise FormatError(
            f"{source.path}: the zip directory lists fewer members than it counts; it is damaged"
        )
