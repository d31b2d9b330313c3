"""NumPy's npz files: a zip with one ``<key>.npy`` member an array. They are read as any zip is, and written here."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Sequence
from typing import IO

from ..storage.source import Source
from .codec import Layout
from .zip import IS_UTF8, LOCAL, LOCAL_MAGIC, NPY_NAME, STORED, local_members, spelling

_CENTRAL = struct.Struct("<4s6H3I5H2I")
_ZIP64_TAG, _ZIP64_VERSION, _IN_ZIP64 = 1, 45, 0xFFFFFFFF
_ON_UNIX, _FIRST_DAY = 3 << 8, 0x21
_WRITTEN = _ZIP64_VERSION, IS_UTF8, STORED, 0, _FIRST_DAY
"""The version, flags, method, time and date of a member that we write."""


def sniff(head: bytes, size: int) -> bool:
    """Whether it is a zip that is empty, or whose first member is an npy file."""
    if not head.startswith(LOCAL_MAGIC) or len(head) < LOCAL.size:
        return head.startswith(b"PK\5\6")
    *_, name_nbytes, _ = LOCAL.unpack_from(head)
    return head[: LOCAL.size + name_nbytes].endswith(b".npy")


def frame(key: bytes, layout: Layout, pieces: Sequence[bytes]) -> tuple[bytes, Layout]:
    """The header that makes an encoded npy array a stored member, and the member's layout.

    zipfile is not used, since its way to spell a name differs between Pythons.
    """
    name, crc = key + b".npy", zlib.crc32(pieces[1], zlib.crc32(pieces[0]))
    sizes = struct.pack("<HHQQ", _ZIP64_TAG, 16, layout.nbytes, layout.nbytes)
    local = LOCAL.pack(LOCAL_MAGIC, *_WRITTEN, crc, _IN_ZIP64, _IN_ZIP64, len(name), len(sizes))
    _, _, *form = layout.codec.spec
    return local + name + sizes, layout._replace(codec=layout.codec.of(NPY_NAME, *form))  # type: ignore[arg-type]


def write_directory(source: Source, file: IO[bytes]) -> None:
    """End a run of framed members, which `source` reads and `file` appends to, so that it is a zip."""
    start, entries = source.size, []
    for member in local_members(source):
        name = spelling(member)
        sizes = struct.pack(
            "<HHQQQ", _ZIP64_TAG, 24, member.file_size, member.compress_size, member.header_offset
        )
        storage = _ZIP64_VERSION, member.flag_bits, member.compress_type, 0, _FIRST_DAY
        fields = member.CRC, _IN_ZIP64, _IN_ZIP64, len(name), len(sizes), 0, 0, 0, 0o600 << 16, _IN_ZIP64
        entries.append(_CENTRAL.pack(b"PK\1\2", _ON_UNIX | _ZIP64_VERSION, *storage, *fields) + name + sizes)
    count, nbytes = len(entries), sum(map(len, entries))
    if entries:
        versions = _ZIP64_VERSION, _ZIP64_VERSION
        entries.append(struct.pack("<4sQHH8xQQQQ", b"PK\6\6", 44, *versions, count, count, nbytes, start))
        entries.append(struct.pack("<4s4xQI", b"PK\6\7", start + nbytes, 1))
    count, nbytes, start = min(count, 0xFFFF), min(nbytes, _IN_ZIP64), min(start, _IN_ZIP64)
    file.write(b"".join(entries) + struct.pack("<4s4xHHII2x", b"PK\5\6", count, count, nbytes, start))
