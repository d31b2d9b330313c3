"""tar files (POSIX ustar and pax, and GNU's), as WebDataset, WeNet, NeMo and Lhotse Shar write them.

A member is a header of 512 bytes and its data, padded to 512. The header has the name at 0, the size at 124 (octal,
or base 256 if the top bit is set), a checksum at 148, the type at 156, ``ustar`` at 257 and a prefix of the name at
345. A member of type ``x`` (pax records) or ``L`` (a long name) describes the one after it. A block of zeros ends the
file, and another tar file may follow. Links, devices and sparse members are refused.
"""

from __future__ import annotations

import functools
import re
from zlib import adler32

from ..errors import Damage, Truncated, TruncatedError
from ..storage.member import MemberSource
from ..storage.source import Source
from .listing import Hints, Listing, decode_key
from .members import Formats, Members, add_member, check_name, member_path

BLOCK = 512
MAX_EXTENSION = 1 << 20

_FILES, _EXTENSIONS, _LONG_NAME, _FOLDER = b"0\x007", b"xXL", ord("L"), ord("5")
_SLASH = ord("/")
_IGNORED = b"gKVD"
_WITHOUT_DATA = b"123456"
_SPARSE = "a sparse file"
_REFUSED = {ord("1"): "a hard link", ord("2"): "a symbolic link", ord("S"): _SPARSE}
_ZEROS = bytes(BLOCK)
_ADLER_MODULUS = 65521
_SUM_OF_BLANK_FIELD = 8 * ord(" ")
_PAX_RECORD = re.compile(rb"(\d{1,8}) ([^=]+)=")
_PAX_THAT_MATTERS = re.compile(rb" (?:path=|size=|GNU\.sparse\.)")


def _number(field: bytes) -> int:
    """Negative if the field is no number."""
    try:
        return int(field.partition(b"\0")[0], 8)
    except ValueError:
        if field[0] == 0x80:
            return int.from_bytes(field[1:])
        return -1 if field.partition(b"\0")[0].strip() else 0


def _size(header: bytes) -> int:
    """The size that a header states, once its checksum is seen to hold."""
    field = header[148:156]
    size, stated = _number(header[124:136]), _number(field)
    # The low half of Adler-32 is the sum of the bytes, many times sooner than `sum` gives it.
    excess = (adler32(header, 0) & 0xFFFF) - sum(field) + _SUM_OF_BLANK_FIELD - stated
    if excess % _ADLER_MODULUS:  # Some old programs add the bytes as signed numbers.
        excess -= 256 * sum(byte > 127 for byte in header)
    if size < 0 or stated <= 0 or excess % _ADLER_MODULUS:
        raise Damage("has a tar header that fails its checksum; the file is damaged")
    return size


# WebDataset puts nearly the same pax header before every member.
_size_of_extension = functools.lru_cache(maxsize=16)(_size)


def sniff(head: bytes, size: int) -> bool:
    return head[257:263] in (b"ustar\0", b"ustar ") and b"\0" in head[100:257]


def _pax_records(data: bytes) -> dict[bytes, bytes]:
    records, at = {}, 0
    while at < len(data) and data[at]:
        found = _PAX_RECORD.match(data, at)
        if not found or not found.end() < (end := at + int(found[1])) <= len(data):
            raise Damage("has a malformed pax header; the file is damaged")
        records[found[2]], at = data[found.end() : end - 1], end
    if not re.fullmatch(rb"\d{1,18}", records.get(b"size", b"0")):
        raise Damage("has a pax header with an impossible size; the file is damaged")
    return records


def _after_zeros(source: Source, pos: int) -> int:
    """Where the next tar file starts, as after `cat a.tar b.tar`, or the source's size."""
    while pos < source.size:
        data = source.peek(pos, 32 * BLOCK)
        if rest := data.lstrip(b"\0"):
            return pos + (len(data) - len(rest)) // BLOCK * BLOCK
        pos += len(data)
    return pos


def scan(formats: Formats, source: Source, hints: Hints, listing: Listing) -> None:
    members = Members(formats, source, hints, listing)
    extension: dict[bytes, bytes] = {}
    pos = name_at = 0
    buffer, base = source.ahead(0, BLOCK)

    def content() -> Source:
        is_sparse = extension and any(field.startswith(b"GNU.sparse.") for field in extension)
        if is_sparse or kind not in _FILES:
            what = _SPARSE if is_sparse else _REFUSED.get(kind, "a device or the like")
            remedy = "without --sparse" if what == _SPARSE else "with --dereference --hard-dereference"
            raise Damage(f"is {what}, which mmfeat does not read; make the tar file {remedy}")
        return MemberSource(source, member_path(source, name, pos), start, size)

    while True:
        if not base <= pos <= base + len(buffer) - BLOCK:
            buffer, base = source.ahead(pos if pos < source.size else source.size, BLOCK)
        header, name = buffer[pos - base : pos - base + BLOCK], b""
        if len(header) < BLOCK:
            raise TruncatedError(
                f"{source.path}: it ends at byte {source.size}, without the zeros that end a tar file; "
                "the file looks truncated"
            )
        if header == _ZEROS:
            end, pos = pos, _after_zeros(source, pos)
            if pos >= source.size:
                return
            if pos - end >= 2 * BLOCK:
                continue
            pos = end
        try:
            kind, start = header[156], pos + BLOCK
            is_extension = kind in _EXTENSIONS
            size = _size_of_extension(header) if is_extension else _size(header)
            if is_extension:
                if size > MAX_EXTENSION:
                    raise Damage(f"has an extended header of {size} bytes, and the limit is {MAX_EXTENSION}")
                data = buffer[start - base : start - base + size]
                if len(data) < size and len(data := source.peek(start, size)) < size:
                    raise Truncated(size, len(data))
                if kind == _LONG_NAME:
                    extension[b"path"], name_at = data.partition(b"\0")[0], pos
                elif _PAX_THAT_MATTERS.search(data):
                    name_at = name_at if extension else pos
                    extension |= _pax_records(data)
            elif kind not in _IGNORED:
                name = header[:100].partition(b"\0")[0]
                if header[345] and header[257:263] == b"ustar\0":
                    name = header[345:500].partition(b"\0")[0] + b"/" + name
                if extension:
                    name = extension.get(b"GNU.sparse.name") or extension.get(b"path") or name
                    size = int(extension.get(b"size", size))
                size = 0 if kind in _WITHOUT_DATA else size
                check_name(name)
                if start + size > source.size:
                    raise Truncated(size, source.size - start)
                if kind != _FOLDER and name[-1] != _SLASH and (key := members.key_of(name, content)):
                    layout = members.layout(name, content, "npy")
                    add_member(listing, source, key, name_at if extension else pos, start, layout)
                extension.clear()
        except Damage as damage:
            raise damage.at(source.path, pos, decode_key(name[:200]) or None) from None
        pos = start + size + -size % BLOCK
