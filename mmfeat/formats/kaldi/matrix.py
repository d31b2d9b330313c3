"""Kaldi's matrices and vectors, plain and compressed (``matrix/kaldi-matrix.cc``, ``compressed-matrix.cc``).

    FM, DM     token, 04 + i32 rows, 04 + i32 cols, values by row
    FV, DV     token, 04 + i32 size, values
    CM         token, f32 min, f32 range, i32 rows, i32 cols, four u16 quantiles a column, u8 codes by column
    CM2, CM3   token, the same 16 bytes, u16 or u8 codes by row

All little-endian; a token ends with a space. In an archive the marker ``\\0B`` comes first; inside a
neural-network example it does not.
"""

from __future__ import annotations

import functools
import struct
from typing import Any

import numpy as np

from ... import kernels
from ...errors import Damage, UsageError
from ...storage.source import Buffer, Spans
from ..codec import MAX_EMPTY_EXTENT, Codec, Dense, Encoded, Layout, need

MARKER = b"\0B"
_MATRIX_SIZES = struct.Struct("<BiBi")
_VECTOR_SIZE = struct.Struct("<Bi")
_COMPRESSED_HEADER = struct.Struct("<ffii")
_new = tuple.__new__  # A named tuple's own constructor takes as long as the rest of `parse`.
_FLOAT32, _BYTE = np.dtype(np.float32), np.dtype(np.uint8)


class Plain(Dense, family="kaldi"):
    """FM, DM, FV and DV."""

    fits_archive = True

    def __init__(self, name: str, dtype: str, head: int, ndim: int, inner: tuple[int, ...]) -> None:
        super().__init__(name, dtype, head, ndim, inner)
        self.kind = "matrix" if ndim == 2 else "vector"


class Compressed(Codec, family="compressed"):
    """CM, CM2 and CM3."""

    kind = "matrix"
    fits_archive = True
    by_columns = True
    header_decides = True

    def __init__(self, name: str, dtype: str, head: int, ndim: int, inner: tuple[int, ...]) -> None:
        super().__init__(name, dtype, head, ndim, inner)
        self.form = int(name[2:] or 1)
        self.code_size = 2 if self.form == 2 else 1
        self.has_column_runs = self.form == 1
        self.column_head = 8 if self.form == 1 else 0

    def size(self, rows: Any, cols: Any) -> Any:
        return self.head + cols * (self.column_head + rows * self.code_size)

    def spans(self, nbytes: int, rows: int, cols: int, start: int, stop: int) -> Spans | None:
        if self.form == 1:
            codes = self.head + 8 * cols
            return codes, codes + start, stop - start, rows, cols
        pitch = cols * self.code_size
        return self.head, self.head + start * pitch, (stop - start) * pitch, 0, 1

    def decode(
        self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int, start: int, stop: int
    ) -> Any:
        out = np.empty((stop - start, cols), _FLOAT32)
        self.decode_block(buffer, pos, nbytes, rows, cols, start, 0, out)
        return out

    def decode_block(
        self,
        buffer: Buffer,
        pos: int,
        nbytes: int,
        rows: int,
        cols: int,
        start: int,
        left: int,
        out: np.ndarray,
    ) -> None:
        values = out if out.dtype is _FLOAT32 and out.flags.carray else np.empty(out.shape, _FLOAT32)
        data, header = np.frombuffer(buffer, _BYTE), pos + self.head - 16
        if not kernels.load("decode").decode(self.form, data, header, rows, cols, start, left, values):
            raise Damage("does not have the size that its index gives")
        if values is not out:
            np.copyto(out, values, "same_kind")

    def fits(self, nbytes: np.ndarray, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        return self.size(1.0 * rows, cols) <= nbytes

    def is_possible(self) -> bool:
        return self in MARKED.values()


def _codecs(marker: int) -> dict[bytes, Any]:
    """By the first three bytes of the token."""
    return {
        b"FM ": Plain.of("FM", "<f4", marker + 13, 2),
        b"DM ": Plain.of("DM", "<f8", marker + 13, 2),
        b"FV ": Plain.of("FV", "<f4", marker + 8, 1),
        b"DV ": Plain.of("DV", "<f8", marker + 8, 1),
        b"CM ": Compressed.of("CM", "<f4", marker + 19, 2),
        b"CM2": Compressed.of("CM2", "<f4", marker + 20, 2),
        b"CM3": Compressed.of("CM3", "<f4", marker + 20, 2),
    }


MARKED, BARE = _codecs(len(MARKER)), _codecs(0)


def parse(codec: Any, buffer: Buffer, pos: int, end: int) -> Layout:
    """Read the header of a record whose token gave `codec`. The values may lie beyond `end`."""
    head = codec.head
    if pos + head > end:
        need(pos, head, end)
    if type(codec) is Compressed:
        _, _, rows, cols = _COMPRESSED_HEADER.unpack_from(buffer, pos + head - 16)
        sound, nbytes = buffer[pos + head - 17] == 32, codec.size(rows, cols)
        # Kaldi writes four bytes more for an empty matrix than it reads.
        if not cols and buffer[pos + head : min(end, pos + head + 4)] == b"\0\0\0\0":
            nbytes += 4
    elif codec.ndim == 2:
        row_tag, rows, col_tag, cols = _MATRIX_SIZES.unpack_from(buffer, pos + head - 10)
        sound, nbytes = row_tag == col_tag == 4, head + rows * cols * codec.item_nbytes
    else:
        tag, rows = _VECTOR_SIZE.unpack_from(buffer, pos + head - 5)
        sound, cols, nbytes = tag == 4, 1, head + rows * codec.item_nbytes
    if not sound or (
        (rows <= 0 or cols <= 0) and not 0 <= min(rows, cols) <= max(rows, cols) <= MAX_EMPTY_EXTENT
    ):
        raise Damage(f"has a damaged {codec.name} header (it gives {rows} rows and {cols} columns)")
    return _new(Layout, (codec, nbytes, rows, cols))


@functools.lru_cache(maxsize=4096)
def _plain_header(shape: tuple[int, ...], itemsize: int) -> tuple[Layout, bytes]:
    token = (b"D" if itemsize == 8 else b"F") + (b"M " if len(shape) == 2 else b"V ")
    # Kaldi built with assertions aborts on 0 x C and R x 0.
    shape = shape if all(shape) else (0,) * len(shape)
    header = MARKER + token + b"".join(_VECTOR_SIZE.pack(4, size) for size in shape)
    return parse(MARKED[token], header, 0, len(header)), header


def encode_plain(values: np.ndarray) -> Encoded:
    """A float32 or float64 matrix or vector: its layout, and the pieces of its bytes."""
    layout, header = _plain_header(values.shape, values.itemsize)
    return layout, [header, np.ascontiguousarray(values, layout.codec.dtype)]


# Kaldi's methods: the token, and the fixed minimum and range if the data do not set them.
METHODS: dict[int, tuple[bytes, tuple[float, float] | None]] = {
    1: (b"CM ", None),
    2: (b"CM ", None),
    3: (b"CM2", None),
    4: (b"CM2", (-32768.0, 65535.0)),
    5: (b"CM3", None),
    6: (b"CM3", (0.0, 255.0)),
    7: (b"CM3", (0.0, 1.0)),
}


def method_of(method: int, rows: int) -> tuple[bytes, tuple[float, float] | None]:
    return METHODS[3 if method == 1 and rows <= 8 else method]


def encode_compressed(values: np.ndarray, method: int) -> Encoded:
    """A matrix under one of Kaldi's seven methods, with the bytes that Kaldi would write."""
    encode_kernels = kernels.load("encode")
    with np.errstate(over="ignore"):
        values = np.require(values, _FLOAT32, ["C", "A"])
    if not values.size:
        return encode_plain(values)  # Kaldi cannot read its own empty compressed matrix back.
    rows, cols = values.shape
    token, fixed = method_of(method, rows)
    low, span, finite = encode_kernels.value_range(values)
    if not finite or not (fixed or 0 < span < np.inf):
        raise UsageError("holds NaN, infinity or a spread beyond float32, which compression cannot store")
    low, span = fixed or (low, span)
    codec = MARKED[token]
    payload = np.empty(codec.size(rows, cols) - codec.head, np.uint8)
    encode_kernels.encode(codec.form, values, low, span, payload)
    header = MARKER + token.ljust(codec.head - 18) + _COMPRESSED_HEADER.pack(low, span, rows, cols)
    return Layout(codec, codec.head + payload.size, rows, cols), [header, payload]
