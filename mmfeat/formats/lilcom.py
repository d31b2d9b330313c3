"""lilcom streams (version 1.8): lossily compressed float32 arrays, as Lhotse stores features.

The bytes ``4C 00``, then a stream of integers, lowest bit first. Five bits give the first width; 31 is followed by
one more bit, which is added. Each integer starts with the next one's width (``0`` the same, ``10`` one less, ``11``
one more). Its top bit is stored only if a neighbour is wider, and is otherwise set. At width 0, k zero bits, a one and
k bits x stand for 2^k + x zeros, after which the width is 1. Odd codes are the negative numbers.

The integers are the rank, the tick power, each axis's size and its coefficient times 256, and a code for each value.
A value is its earlier neighbour on each axis times that axis's coefficient, plus its code times 2^tick, in float32.
So decoding can stop early but cannot start late. Lhotse's ``.lca`` files are streams of 500 rows with no keys.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from .. import kernels
from ..errors import Damage, FormatError
from ..storage.source import Buffer, Source
from .codec import Codec, Layout
from .listing import Hints, Listing, single_record

MAGIC = b"L\0"
CHUNK_ROWS = 500
MAX_HEADER = 160
# A run of zeros lets a few bytes claim any shape.
_FREE_VALUES, _MAX_VALUES_PER_BYTE = 1 << 24, 1024


def shape_of(data: bytes) -> tuple[int, ...] | None:
    """The shape of the stream that starts with these bytes, or None if none does."""
    if not data.startswith(MAGIC):
        return None
    kernel = kernels.load("lilcom")
    header = np.zeros(kernel.HEADER_FIELDS, np.int64)
    if not kernel.read_header(np.frombuffer(data, np.uint8), header):
        return None
    shape = tuple(header[2 : 2 + 2 * header[0] : 2].tolist())
    return shape if min(shape) >= 0 else None


def decode_into(
    out: np.ndarray,
    data: np.ndarray,
    sizes: Sequence[int],
    shape: tuple[int, ...],
    chunk_rows: int,
    start: int,
) -> None:
    """Fill a float32 array in C order with the rows from `start`, which lies in the first of the streams in `data`."""
    if not out.size:
        return
    kernel = kernels.load("lilcom")
    skip = start * (out.size // len(out))
    verdict, at = kernel.decode(data, np.array(sizes), np.array(shape), chunk_rows, skip, out.reshape(-1))
    if verdict == kernel.NO_STREAM:
        raise Damage("has no lilcom stream where one should start")
    if verdict == kernel.OTHER_SHAPE:
        found = shape_of(data[at : at + MAX_HEADER].tobytes())
        raise Damage(f"has a lilcom stream of the shape {found}, which is not the one expected")
    if verdict == kernel.DAMAGED:
        raise Damage("has a lilcom stream that is cut or damaged: its values do not end where its bytes do")


class Lilcom(Codec, family="lilcom"):
    """One lilcom stream."""

    def decode(
        self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int, start: int, stop: int
    ) -> np.ndarray:
        out = np.empty(self.shape(stop - start, cols), np.float32)
        data = np.frombuffer(buffer, np.uint8, nbytes, pos)
        decode_into(out, data, [nbytes], self.shape(rows, cols), rows, start)
        return out

    def fits(self, nbytes: np.ndarray, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        most = _FREE_VALUES + 1.0 * _MAX_VALUES_PER_BYTE * nbytes
        inner = math.prod(float(size or 1) for size in self.inner)
        return (nbytes >= self.head) & (inner * (rows + (rows == 0)) * (cols + (cols == 0)) <= most)

    def is_possible(self) -> bool:
        return super().is_possible() and self.ndim > 0 and self.dtype == np.float32


def layout_of(shape: tuple[int, ...], nbytes: int, name: str = "lilcom") -> Layout:
    layout = Layout(Lilcom.of(name, "<f4", len(MAGIC), len(shape), shape[2:]), nbytes, *shape[:2])
    if not layout.codec.fits(nbytes, layout.rows, layout.cols):  # type: ignore[arg-type]
        raise Damage(
            f"claims the shape {shape} in {nbytes} bytes of lilcom, and the limit is "
            f"{_FREE_VALUES} values and {_MAX_VALUES_PER_BYTE} more for each byte"
        )
    return layout


def sniff(head: bytes, size: int) -> bool:
    return shape_of(head[:MAX_HEADER]) is not None


def scan(source: Source, hints: Hints, listing: Listing) -> None:
    if source.path.lower().endswith(".lca"):
        raise FormatError(
            f"{source.path}: a chunky lilcom file has no keys; open its Lhotse manifest instead"
        )

    def describe() -> Layout:
        if (shape := shape_of(source.peek(0, MAX_HEADER))) is None:
            raise Damage("has no lilcom header; the file is damaged or truncated")
        return layout_of(shape, source.size)

    single_record(source, hints, listing, describe)
