"""Kernels that decode CM, CM2 and CM3 with Kaldi's order of operations, and so to its very bits.

Importing this module loads numba. `header` is the address of a record's 16-byte header.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import carray, njit
from numpy import float32, float64, int32, uint8, uint16

from ...jit import BYTES, INTS, compiled
from ...simd import CACHE_LINE, LANES, convert, load_across, peek, pointer, prefetch, store, where

HEADER = 16
QUANTILE_STEP = float32(1 / 65535)
# Rows decoded across all columns before moving on, so that the output in the making stays in cache.
_BAND = 256


@njit(inline="always")
def _values(codes: Any, p0: Any, p1: Any, p2: Any, p3: Any) -> Any:
    """One row of 16 columns: each code interpolates between two of its column's four quantiles."""
    code = convert(codes & 255, float32)
    middle, upper = code > 64, code > 192
    base = where(upper, p2, where(middle, p1, p0))
    rise = where(upper, p3 - p2, where(middle, p2 - p1, p1 - p0))
    run = where(upper, code - 192, where(middle, code - 64, code))
    step = where(
        upper, convert(1 / 63, float64), where(middle, convert(1 / 128, float64), convert(1 / 64, float64))
    )
    return convert(convert(base, float64) + convert(rise * run, float64) * step, float32)


@njit(nogil=True)
def _by_column(
    header: int, rows: int, cols: int, start: int, stop: int, left: int, right: int, out: int
) -> None:
    low = peek(header, float32)
    step = peek(header + 4, float32) * QUANTILE_STEP
    codes = header + HEADER + 8 * cols
    pitch = 4 * (right - left)
    for band in range(start, stop, _BAND):
        band_stop = min(band + _BAND, stop)
        for col in range(left, right, LANES):
            width = min(LANES, right - col)
            q0, q1, q2, q3 = load_across(header + HEADER + 8 * col, 8, width, uint16)
            p0 = convert(q0, float32) * step + low
            p1 = convert(q1, float32) * step + low
            p2 = convert(q2, float32) * step + low
            p3 = convert(q3, float32) * step + low
            column = codes + col * rows
            target = out + 4 * (col - left) - start * pitch
            # The next tile's codes lie in 16 short runs, which the processor does not foresee.
            upcoming = (
                column + LANES * rows + band if col + LANES < right else codes + left * rows + band_stop
            )
            for row in range(band, band_stop, 16):
                for line in range(0, _BAND, CACHE_LINE):
                    prefetch(upcoming + (row - band) // 16 * rows + line)
                # The last 16 codes of a column are loaded from further back, never past its end.
                first = min(row, band_stop - 16)
                words = load_across(column + first, rows, width, int32)
                if first == row:
                    at = target + row * pitch
                    for word in words:
                        for shift in range(0, 32, 8):
                            store(at, _values(word >> shift, p0, p1, p2, p3), width)
                            at += pitch
                else:
                    for i in range(row - first, 16):
                        values = _values(words[i >> 2] >> 8 * (i & 3), p0, p1, p2, p3)
                        store(target + (first + i) * pitch, values, width)


@njit(inline="always")
def _by_row(
    header: int, cols: int, start: int, stop: int, left: int, right: int, out: int, code: Any, size: int
) -> None:
    low = peek(header, float32)
    step = float32(float64(peek(header + 4, float32)) * (1.0 / ((1 << 8 * size) - 1)))
    runs, length = (1, (stop - start) * cols) if right - left == cols else (stop - start, right - left)
    for run in range(runs):
        codes = header + HEADER + size * ((start + run) * cols + left)
        values = carray(pointer(out + 4 * run * length, float32), length)
        for i in range(length):
            values[i] = low + float32(peek(codes + size * i, code)) * step


@njit(nogil=True)
def _block(
    form: int, header: int, rows: int, cols: int, start: int, stop: int, left: int, right: int, out: int
) -> None:
    if form == 1:
        _by_column(header, rows, cols, start, stop, left, right, out)
    elif form == 2:
        _by_row(header, cols, start, stop, left, right, out, uint16, 2)
    else:
        _by_row(header, cols, start, stop, left, right, out, uint8, 1)


@compiled(f"void(int64, {BYTES}, int64, int64, int64, int64, int64, float32[:, ::1])")
def decode(form: int, data: Any, pos: int, rows: int, cols: int, start: int, left: int, out: Any) -> None:
    """Fill `out` with the block from (`start`, `left`) of the record whose header is at `data[pos]`."""
    header, target = np.int64(data.ctypes.data) + pos, np.int64(out.ctypes.data)
    _block(form, header, rows, cols, start, start + out.shape[0], left, left + out.shape[1], target)


@compiled(f"void(int64, {INTS}, {INTS}, {INTS}, {INTS}, {INTS}, {INTS}, {INTS}, int64)")
def decode_many(
    form: int, headers: Any, rows: Any, cols: Any, starts: Any, counts: Any, lefts: Any, outs: Any, width: int
) -> None:
    for i in range(len(headers)):
        start, left = starts[i], lefts[i]
        _block(form, headers[i], rows[i], cols[i], start, start + counts[i], left, left + width, outs[i])
