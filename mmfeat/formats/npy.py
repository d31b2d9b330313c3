"""NumPy's npy files (``numpy/lib/_format_impl.py``).

``93 NUMPY``, two version bytes, a header length (u16 in version 1, else u32), a Python dict literal with
``descr``, ``fortran_order`` and ``shape``, then the values. Object arrays hold a pickle and are refused.
"""

from __future__ import annotations

import functools
import io
import re
from typing import Any

import numpy as np

from ..errors import Damage, UsageError
from ..storage.source import Buffer, Source
from .codec import ColumnMajor, Dense, Encoded, Layout, array_layout, need
from .listing import Hints, Listing, single_record

MAGIC = b"\x93NUMPY"
MAX_HEADER = 1 << 16
# NumPy's own spelling of a plain dtype, which spares most files the much slower literal_eval.
_PLAIN = re.compile(
    rb"\{'descr': '([<>|][biufc]\d\d?)', 'fortran_order': (False|True), 'shape': \(([\d, ]{0,600})\), \} *\n"
)


def sniff(head: bytes, size: int) -> bool:
    return head.startswith(MAGIC)


@functools.lru_cache(maxsize=4096)
def _read_header(text: bytes, major: int) -> tuple[str, bool, tuple[int, ...]]:
    try:
        if plain := _PLAIN.fullmatch(text):
            shape = tuple(map(int, plain[3].replace(b",", b" ").split()))
            return np.dtype(plain[1].decode()).str, plain[2] == b"True", shape
        import ast

        # Python 2 wrote long integers as 3L.
        literal = re.sub(r"(?<=\d)L(?=[,)])", "", text.decode("utf-8" if major > 2 else "latin-1"))
        fields = ast.literal_eval(literal)
        dtype, shape = np.lib.format.descr_to_dtype(fields["descr"]), fields["shape"]
        sound = type(shape) is tuple and all(type(size) is int for size in shape)
        if not sound or type(fields["fortran_order"]) is not bool or dtype.subdtype:
            raise ValueError
    except Exception:  # literal_eval and dtype() raise nearly anything on damaged text.
        raise Damage(f"has a damaged npy header: {text[:80]!r}") from None
    if dtype.hasobject:
        raise Damage("is an object array, stored as a pickle, which mmfeat never loads")
    if not dtype.itemsize:
        raise Damage(f"has the dtype {dtype.str}, whose items are empty")
    return repr(fields["descr"]) if dtype.names else dtype.str, fields["fortran_order"], shape


def parse(buffer: Buffer, pos: int, end: int, *, name: str = "npy", prefix: int = 0) -> Layout:
    """Read the header of the array that starts `prefix` bytes after `pos`."""
    need(pos, prefix + 10, end)
    at = pos + prefix
    major = buffer[at + 6]
    if buffer[at : at + 6] != MAGIC or major not in (1, 2, 3):
        raise Damage(f"is not an npy array of version 1 to 3: it starts {buffer[at : at + 8]!r}")
    text_start = 10 if major == 1 else 12
    length = int.from_bytes(buffer[at + 8 : at + text_start], "little")
    if length > MAX_HEADER:
        raise Damage(f"has an npy header of {length} bytes, and the limit is {MAX_HEADER}")
    head = prefix + text_start + length
    need(pos, head, end)
    dtype, fortran, shape = _read_header(bytes(buffer[at + text_start : pos + head]), major)
    return array_layout(name, dtype, head, shape, ColumnMajor if fortran and len(shape) > 1 else Dense)


def scan(source: Source, hints: Hints, listing: Listing) -> None:
    def describe() -> Layout:
        buffer, base = source.ahead(0, MAX_HEADER + 12)
        return parse(buffer, -base, len(buffer))

    single_record(source, hints, listing, describe)


def encode(value: object, meta: dict[str, Any]) -> Encoded:
    array = np.asarray(value, order="C")
    if array.dtype.hasobject:
        raise UsageError("is an object array, which could only be stored as a pickle")
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(array))
    head = header.getvalue()
    return parse(head, 0, len(head)), [head, array.reshape(-1).view(np.uint8)]
