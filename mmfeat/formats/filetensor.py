"""filetensor: the matrices of pylearn, NORB, Lush and EBLearn (``pylearn2/datasets/filetensor.py``).

i32 magic, i32 rank, max(rank, 3) i32 dimensions, then the values by row, all in the writer's byte order.
Tensors may follow one another. Lush gives a scalar no dimensions, and an unsized tensor the rank -1.
Lush's text form is refused.
"""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from ..errors import Damage, Truncated, UsageError
from ..storage.source import Buffer, Source
from .casting import exactly, numeric
from .codec import MAX_RANK, Dense, Encoded, Layout, array_layout, need
from .listing import TORN, Hints, Listing, is_torn

_FAMILY = 0x1E3D4C00
_PACKED, _C_LONG = 0x52, 0x58
_DTYPES = {
    0x51: "f4",
    _PACKED: "i1",
    0x53: "f8",
    0x54: "i4",
    0x55: "u1",
    0x56: "i2",
    0x57: "i1",
    _C_LONG: "i8",
    0x59: "u4",
    0x5A: "u8",
    0x5B: "i8",
}
# pylearn and Lush read only these five. Any other dtype is written as the one that `_WRITTEN_AS` gives.
_CODES = {"f4": 0x51, "f8": 0x53, "i4": 0x54, "u1": 0x55, "i2": 0x56}
_WRITTEN_AS = {"b1": "u1", "i1": "i2", "u2": "i4", "u4": "i4", "i8": "i4", "u8": "i4", "f2": "f4"}


class Tensor(Dense, family="filetensor"):
    """One tensor. Those of a file are often a model's weights, each of its own shape."""

    widths_vary = True


class Sixteenths(Tensor, family="sixteenths"):
    """Lush's packed matrix: a signed byte counts sixteenths."""

    is_view = False

    def __init__(self, name: str, dtype: str, head: int, ndim: int, inner: tuple[int, ...]) -> None:
        super().__init__(name, dtype, head, ndim, inner)
        self._bytes = Dense.of(name, "i1", head, ndim, inner)
        self.item_nbytes = self._bytes.item_nbytes

    def decode(
        self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int, start: int, stop: int
    ) -> Any:
        return np.asarray(self._bytes.decode(buffer, pos, nbytes, rows, cols, start, stop) / np.float32(16))


def _byte_order(head: bytes) -> tuple[str, int] | None:
    for order, magic in ("<", head[:4][::-1]), (">", head[:4]):
        code = int.from_bytes(magic) - _FAMILY
        if code in _DTYPES:
            return order, code
    return None


def sniff(head: bytes, size: int) -> bool:
    return _byte_order(head) is not None


def _ends_well(source: Source, stop: int) -> bool:
    return stop == source.size or sniff(source.peek(stop, 4), 0)


def _parse(source: Source, offset: int) -> Layout:
    head = source.peek(offset, 8 + 4 * MAX_RANK)
    need(0, 8, len(head))
    if (found := _byte_order(head)) is None:
        raise Damage(f"does not start with a filetensor's magic number but with {head[:4]!r}")
    order, code = found
    (rank,) = struct.unpack_from(order + "i", head, 4)
    if not -1 <= rank <= MAX_RANK:
        raise Damage(f"has rank {rank}, and the limit is {MAX_RANK}")
    padded = rank > 0 or (rank == 0 and head[8:20] == struct.pack(order + "3i", 1, 1, 1))
    length = 8 + 4 * max(rank, 3) * padded
    need(0, length, len(head))
    shape = struct.unpack_from(f"{order}{rank}i", head, 8) if rank >= 0 else (0,)
    layout = array_layout("filetensor", order + _DTYPES[code], length, shape, Tensor)
    if code == _PACKED:
        return layout._replace(codec=Sixteenths.of("filetensor-packed", "<f4", length, len(shape), shape[2:]))
    if code == _C_LONG and not _ends_well(source, offset + layout.nbytes):
        narrow = array_layout("filetensor", order + "i4", length, shape, Tensor)
        return narrow if _ends_well(source, offset + narrow.nbytes) else layout
    if not padded and not _ends_well(source, offset + layout.nbytes) and len(head) < 20:
        raise Truncated
    return layout


def scan(source: Source, hints: Hints, listing: Listing) -> None:
    listing.uses_stem = True
    offset = 0
    while offset < source.size or not offset:
        key = f"{hints.stem}/{listing.count}" if offset else hints.stem
        try:
            layout = _parse(source, offset)
            if not offset and layout.nbytes < source.size:
                key += "/0"
            if hints.salvage and is_torn(source, offset + layout.nbytes):
                raise Damage(TORN)
            listing.add_from(source, key, offset, layout)
        except Damage as damage:
            raise damage.at(source.path, offset, key) from None
        offset += layout.nbytes


def encode(value: object, meta: dict[str, Any]) -> Encoded:
    array = numeric(value)
    dtype = _WRITTEN_AS.get(array.dtype.str[1:], array.dtype.str[1:])
    if dtype not in _CODES or array.ndim > MAX_RANK or max(array.shape, default=0) >= 1 << 31:
        raise UsageError(f"is {array.dtype} of shape {array.shape}, which a filetensor cannot hold")
    dims = array.shape + (1,) * (3 - array.ndim)
    head = struct.pack(f"<{2 + len(dims)}i", _FAMILY + _CODES[dtype], array.ndim, *dims)
    layout = array_layout("filetensor", "<" + dtype, len(head), array.shape, Tensor)
    return layout, [head, exactly(array, "<" + dtype)]
