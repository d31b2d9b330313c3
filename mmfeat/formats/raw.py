"""Raw floats as Merlin and SPTK write them: little-endian values by row, one utterance a file.

A headerless file cannot be recognised, and float64 read as float32 looks valid, so the caller gives
`raw=(dtype, width)`. The optional header is i32 rows and i32 columns; the size then tells the dtype.
"""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from ..errors import Damage, FormatError, UsageError, either, option
from ..storage.source import Source
from .casting import exactly, numeric
from .codec import Encoded, Layout, array_layout
from .listing import Hints, Listing, single_record

OPTION = either("raw=(dtype, width)", "--raw DTYPE,WIDTH")
_HEADER = struct.Struct("<ii")


def _headed(head: bytes, size: int) -> Layout | None:
    rows, cols = _HEADER.unpack_from(head) if len(head) >= _HEADER.size else (0, 0)
    # Eight bytes of anything would pass for a header with no rows, but few with so small a width.
    is_plausible = cols > 0 and (rows > 0 or (rows == 0 and cols < 1 << 16))
    for itemsize in 4, 8:
        if is_plausible and size == _HEADER.size + rows * cols * itemsize:
            return array_layout("raw", f"<f{itemsize}", _HEADER.size, (rows, cols))
    return None


def sniff(head: bytes, size: int) -> bool:
    return _headed(head, size) is not None


def _parse(head: bytes, size: int, raw: tuple[str, int] | None) -> Layout:
    headed = _headed(head, size)
    if raw is None:
        if headed is None:
            raise Damage(f"has no header that fits its size; for a headerless file pass {OPTION}")
        return headed
    dtype, width = np.dtype(raw[0]), raw[1]
    # As floats, a header's two small integers would be subnormal, so the match is no accident.
    if headed is not None and dtype.kind == "f" and headed.rows:
        if (headed.codec.dtype, headed.cols) != (dtype, width):
            raise Damage(
                f"has a header that says {headed.codec.dtype} of width {headed.cols}; leave {option('raw')} out"
            )
        return headed
    rows, rest = divmod(size, width * dtype.itemsize)
    if rest:
        raise Damage(
            f"has {size} bytes, which is no whole number of rows of {width} {dtype.name}; "
            f"{option('raw')} is wrong or the file is truncated"
        )
    return array_layout("raw", dtype.str, 0, (rows, width))


def scan(source: Source, hints: Hints, listing: Listing) -> None:
    if source.damage:  # Only the size says how many rows there are.
        raise FormatError(source.damage)
    single_record(
        source, hints, listing, lambda: _parse(source.peek(0, _HEADER.size), source.size, hints.raw)
    )


def encode(value: object, meta: dict[str, Any], raw: tuple[str, int] | None = None) -> Encoded:
    """Headerless if `raw` gives the dtype and width, else with the header."""
    array = numeric(value)
    if raw is not None and raw[1] == 1 and array.ndim == 1:
        array = array[:, None]
    if array.ndim != 2 or not array.shape[1] or (raw is not None and array.shape[1] != raw[1]):
        raise UsageError(
            f"has the shape {array.shape}, and this raw file holds (rows, {raw[1] if raw else 'width'})"
        )
    array = exactly(array, raw[0] if raw else "<f8" if array.dtype.str[1:] == "f8" else "<f4")
    head = b"" if raw else _HEADER.pack(*array.shape)
    return array_layout("raw", array.dtype.str, len(head), array.shape), [head, array]
