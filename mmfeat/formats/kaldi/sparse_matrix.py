"""Kaldi's sparse vectors and matrices (``matrix/sparse-matrix.cc``).

    SV   token, INT dim, INT m, m times (INT index, REAL value)
    SM   token, INT rows, that many SV

INT is ``04`` + i32. REAL is ``04`` + f32 or ``08`` + f64.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...errors import Damage, Truncated
from ...kernels.jit import BYTES, dual
from ...storage.source import Buffer
from ..codec import Codec, Layout, need
from ..sparse import Sparse
from .cells import INT

_NOWHERE = np.empty(0, np.int64)
_CUT, _DAMAGED = -1, -2


@dual(f"UniTuple(int64, 3)({BYTES}, int64, int64, int64, int64[::1], int64[::1])", interpret_below=8)
def _walk(data: Any, at: int, end: int, rows: int, indptr: Any, places: Any) -> tuple[int, int, int]:
    """Step over `rows` vectors: their end, width and item count. Fills the arrays unless they are empty."""
    width = total = 0
    for row in range(rows):
        if at + 13 > end:
            return _CUT, 0, 0
        dim = data[at + 4] + 256 * (data[at + 5] + 256 * (data[at + 6] + 256 * data[at + 7]))
        count = data[at + 9] + 256 * (data[at + 10] + 256 * (data[at + 11] + 256 * data[at + 12]))
        tagged = data[at] == 83 and data[at + 1] == 86 and data[at + 3] == 4 and data[at + 8] == 4
        if not tagged or count > dim or dim >= 1 << 31 or (row and dim != width):
            return _DAMAGED, 0, 0
        width = dim
        at += 13
        for _ in range(count):
            if at + 10 > end:
                return _CUT, 0, 0
            if data[at] != 4 or (data[at + 5] != 4 and data[at + 5] != 8):
                return _DAMAGED, 0, 0
            if total < len(places):
                places[total] = at + 1
            total += 1
            at += 6 + data[at + 5]
        if len(indptr):
            indptr[row + 1] = total
    return (at if at <= end else _CUT), width, total


def _checked_walk(buffer: Buffer, at: int, end: int, rows: int, *arrays: np.ndarray) -> tuple[int, int, int]:
    result = _walk(min(rows, end - at), np.frombuffer(buffer, np.uint8), at, end, rows, *arrays)
    if result[0] == _CUT:
        raise Truncated
    if result[0] == _DAMAGED:
        raise Damage("has a damaged sparse row, or rows of different widths")
    return result


def _gather(buffer: Buffer, places: np.ndarray, dtype: str) -> np.ndarray:
    """The values that start at the byte positions `places`."""
    return np.ndarray(max(0, len(buffer) - int(dtype[2]) + 1), dtype, buffer, 0, 1)[places]


class SparseRows(Codec, family="sparse"):
    """SM and SV."""

    fits_archive = True

    def decode(
        self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int, start: int, stop: int
    ) -> Any:
        vectors, width = (rows, cols) if self.ndim == 2 else (1, rows)
        indptr, places = np.zeros(vectors + 1, np.int64), np.empty(nbytes // 10, np.int64)
        places = places[: _checked_walk(buffer, pos + self.head, pos + nbytes, vectors, indptr, places)[2]]
        indices, values = _gather(buffer, places, "<i4"), _gather(buffer, places + 5, "<f4")
        if nbytes > self.head + 13 * vectors + 10 * len(places):
            doubles = _gather(buffer, places + 4, "|u1") == 8
            values[doubles] = _gather(buffer, places[doubles] + 5, "<f8")
        if np.count_nonzero(indices.view(np.uint32) >= width):
            raise Damage(f"has an index outside its {width} columns")
        return Sparse(indptr, indices, values, self.shape(rows, cols)).rows(start, stop)


def parse(buffer: Buffer, pos: int, end: int, marker: int) -> Layout:
    """Read the SV or SM record at `pos`, whose token follows `marker` bytes."""
    if buffer[pos + marker + 1] == ord("V"):
        stop, width, _ = _checked_walk(buffer, pos + marker, end, 1, _NOWHERE, _NOWHERE)
        return Layout(SparseRows.of("SV", "<f4", marker, 1), stop - pos, width)
    need(pos, marker + 8, end)
    tag, rows = INT.unpack_from(buffer, pos + marker + 3)
    if tag != 4 or rows < 0:
        raise Damage(f"has a damaged SM header (it gives {rows} rows)")
    stop, width, _ = _checked_walk(buffer, pos + marker + 8, end, rows, _NOWHERE, _NOWHERE)
    return Layout(SparseRows.of("SM", "<f4", marker + 8, 2), stop - pos, rows, width)
