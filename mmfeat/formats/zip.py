"""zip files, such as fairseq's and NumPy's npz.

Stored members are read where they lie, and the scan checks their checksums. A deflated member is inflated alone,
and checked each time; its record starts at its local header. Encrypted members and other methods of compression
are refused. In an npz, or any zip of nothing but npy files, a key is the whole name before ``.npy``.
"""

from __future__ import annotations

import functools
import stat
import struct
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..errors import Damage, FileError, FormatError, Truncated, TruncatedError
from ..storage.member import DeflatedSource, MemberSource, inflate
from ..storage.source import Buffer, Cursor, Source, Spans
from .codec import Codec, Layout, codec_from
from .listing import Hints, Listing, decode_key, encode_key
from .members import NAMES, Formats, Members, add_member, check_name, member_path, npy_layout

if TYPE_CHECKING:
    from zipfile import ZipInfo

LOCAL = struct.Struct("<4sHHHHHIIIHH")
LOCAL_MAGIC = b"PK\x03\x04"
STORED, _DEFLATED = 0, 8
_IS_ENCRYPTED, _HAS_DESCRIPTOR, IS_UTF8 = 1, 8, 0x800
NPY_NAME = "npz"
"""The codec's name for an npy file in a zip."""
# No deflate stream expands more than this, so a larger claim is refused before it is believed.
_MAX_RATIO = 1032
_UNIX = 3
_STEP = 1 << 22
# A deflated member's checked header is rounded up to this, so that names of many sizes share a codec.
_HEAD_STEP = 64


def sniff(head: bytes, size: int) -> bool:
    return head.startswith(LOCAL_MAGIC)


class Deflated(Codec, family="deflated"):
    """A deflated member. In a sidecar, its name is the family, header size and name of its content's codec."""

    def __init__(self, name: str, dtype: str, head: int, ndim: int, inner: tuple[int, ...]) -> None:
        super().__init__(name, dtype, head, ndim, inner)
        family, content_head, content_name = name.split(" ", 2)
        self.content: Codec = codec_from(family, content_name, dtype, int(content_head), ndim, inner)
        self.name = f"{content_name}-deflated"
        for shared in "by_rows", "is_array", "is_audio", "widths_vary", "has_meta":
            setattr(self, shared, getattr(self.content, shared))

    @classmethod
    def around(cls, content: Codec, head: int) -> Deflated:
        family, name, dtype, content_head, ndim, inner = content.spec
        return cls.of(f"{family} {content_head} {name}", dtype, head, ndim, inner)

    def _inflated(self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int) -> bytes:
        _, _, flags, _, _, _, expected, _, _, name_nbytes, extra_nbytes = LOCAL.unpack_from(buffer, pos)
        if flags & _HAS_DESCRIPTOR:
            (expected,) = struct.unpack_from("<I", buffer, pos + nbytes - 4)
        packed = buffer[pos + LOCAL.size + name_nbytes + extra_nbytes : pos + nbytes]
        data = inflate(zlib.decompressobj(-zlib.MAX_WBITS), packed, _MAX_RATIO * nbytes)
        if zlib.crc32(data) != expected:
            raise Damage("fails its zip checksum; the file is damaged")
        if not self.content.fits(len(data), rows, cols):  # type: ignore[arg-type]
            raise Damage("inflates to fewer bytes than its shape needs; the file is damaged")
        return data

    def decode(
        self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int, start: int, stop: int
    ) -> Any:
        data = self._inflated(buffer, pos, nbytes, rows, cols)
        return self.content.decode(data, 0, len(data), rows, cols, start, stop)

    def meta_spans(self, nbytes: int, rows: int, cols: int) -> Spans | None:
        return None

    def meta(self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int) -> dict[str, Any]:
        data = self._inflated(buffer, pos, nbytes, rows, cols)
        return self.content.meta(data, 0, len(data), rows, cols)

    def fits(self, nbytes: Any, rows: Any, cols: Any) -> Any:
        return (nbytes >= self.head) & self.content.fits(1.0 * _MAX_RATIO * nbytes, rows, cols)

    def is_possible(self) -> bool:
        is_nested = isinstance(self.content, Deflated) or self.content.head < 0
        has_header = super().is_possible() and self.head >= LOCAL.size
        return has_header and not is_nested and self.content.is_possible()


def _encoding(flags: int) -> str:
    return "utf-8" if flags & IS_UTF8 else "cp437"


def spelling(member: ZipInfo) -> bytes:
    """A member's name as its headers have it."""
    return member.orig_filename.encode(_encoding(member.flag_bits), "surrogateescape")


def _name(member: ZipInfo) -> bytes:
    # Unix programs write a name's bytes as they are, and seldom set the flag. NumPy always sets it.
    return spelling(member) if member.create_system == _UNIX else encode_key(member.orig_filename)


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


def _data_start(source: Source, member: ZipInfo) -> int:
    """Where a member's data starts, once its own header is seen to agree with the directory."""
    offset, name = member.header_offset, spelling(member)
    local = source.peek(offset, LOCAL.size + len(name)) if offset >= 0 else b""
    if len(local) < LOCAL.size or not local.startswith(LOCAL_MAGIC):
        raise Damage("has no zip header where the directory puts it; the file is damaged")
    *_, name_nbytes, extra_nbytes = LOCAL.unpack_from(local)
    if local[LOCAL.size :] != name or name_nbytes != len(name):
        raise Damage("has another name in the zip directory than in its own header; the file is damaged")
    start = offset + LOCAL.size + name_nbytes + extra_nbytes
    if start + member.compress_size > source.size:
        raise Truncated(start - offset + member.compress_size, source.size - offset)
    return start


def _content(source: Source, member: ZipInfo, start: int) -> Source:
    if member.flag_bits & _IS_ENCRYPTED or member.compress_type not in (STORED, _DEFLATED):
        raise Damage("is encrypted, or compressed by a method other than deflate")
    if stat.S_ISLNK(member.external_attr >> 16):
        raise Damage("is a symbolic link, which mmfeat does not read")
    path = member_path(source, _name(member), member.header_offset)
    stored = MemberSource(source, path, start, member.compress_size)
    if member.compress_type == STORED:
        return stored
    if member.file_size > _MAX_RATIO * member.compress_size:
        raise Damage(f"claims {member.file_size} bytes, which its zip entry cannot hold; the file is damaged")
    return DeflatedSource(stored, member.file_size)


def _add(listing: Listing, source: Source, key: bytes, member: ZipInfo, start: int, layout: Layout) -> None:
    offset, stop = member.header_offset, start + member.compress_size
    if member.compress_type == STORED:
        crc = 0
        for at in range(start, stop, _STEP):
            crc = zlib.crc32(source.read(at, min(stop, at + _STEP)), crc)
        if crc != member.CRC:
            raise Damage("fails its zip checksum; the file is damaged")
        return add_member(listing, source, key, offset, start, layout)
    if member.flag_bits & _HAS_DESCRIPTOR:  # The checksum follows the data, perhaps after a signature.
        stop += 8 if source.peek(stop, 4) == b"PK\x07\x08" else 4
    named = LOCAL.size + len(spelling(member))
    head = min(named + -named % _HEAD_STEP, stop - offset)
    deflated = Layout(Deflated.around(layout.codec, head), stop - offset, layout.rows, layout.cols)
    return listing.add_from(source, decode_key(key), offset, deflated)


def scan(formats: Formats, source: Source, hints: Hints, listing: Listing) -> None:
    import zipfile

    broken = None
    try:
        entries = zipfile.ZipFile(Cursor(source)).infolist()
    except FileError:
        raise
    except (zipfile.BadZipFile, ValueError, NotImplementedError, OverflowError, OSError) as error:
        entries = list(local_members(source))
        broken = f"{source.path}: the zip directory is lost or damaged ({error}); the file looks truncated"
    is_npz = not hints.column and (
        source.path.lower().removesuffix(".gz").endswith(".npz")
        or all(entry.orig_filename.endswith((".npy", "/")) for entry in entries)
    )
    members = None if is_npz else Members(formats, source, hints, listing)
    for entry in entries:
        name = encode_key(entry.orig_filename) if is_npz else _name(entry)
        key = name.removesuffix(b".npy") if is_npz else name
        try:
            check_name(key)
            start = _data_start(source, entry)
            content = functools.partial(_content, source, entry, start)
            if name.endswith(b"/"):
                continue
            if members is None:
                _add(listing, source, key, entry, start, npy_layout(content(), NPY_NAME))
            elif wanted := members.key_of(name, content):
                layout = members.layout(name, content, NPY_NAME)
                if hints.column == NAMES:
                    add_member(listing, source, wanted, entry.header_offset, start, layout)
                else:
                    _add(listing, source, wanted, entry, start, layout)
        except Damage as damage:
            raise damage.at(source.path, entry.header_offset, decode_key(key[:200])) from None
    if broken:
        raise TruncatedError(broken)
    # zipfile drops entries without a word when a length in the directory is damaged.
    tail = source.peek(max(0, source.size - 22), 22)
    if tail.startswith(b"PK\x05\x06") and int.from_bytes(tail[10:12], "little") not in (len(entries), 0xFFFF):
        raise FormatError(
            f"{source.path}: the zip directory lists fewer members than it counts; it is damaged"
        )
