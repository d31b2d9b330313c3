"""Kaldi's sparse vectors and matrices (``matrix/sparse-matrix.cc``).

    SV   token, INT dim, INT m, m times (INT index, REAL value)
    SM   token, INT rows, that many SV

INT is ``04`` + i32. REAL is ``04`` + f32 or ``08`` + f64.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...errors import Damage, Truncated
from ...kernels import parsing
from ...storage.source import Buffer
from ..codec import Codec, Layout, need
from ..sparse import Sparse
from .tagged import INT

_NOWHERE = np.empty(0, np.int64)


def _checked_walk(buffer: Buffer, at: int, end: int, rows: int, *arrays: np.ndarray) -> tuple[int, int, int]:
    stop, width, count = parsing.walk_sparse_rows(
        min(rows, end - at), np.frombuffer(buffer, np.uint8), at, end, rows, *arrays
    )
    if stop == parsing.CUT:
        raise Truncated
    if stop == parsing.DAMAGED:
        raise Damage("has a damaged sparse row, or rows of different widths")
    return stop, width, count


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
