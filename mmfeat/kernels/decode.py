"""Kernels that decode CM, CM2 and CM3 with Kaldi's order of operations, and so to its very bits.

Importing this module loads numba. `header` is the address of a record's 16-byte header.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import carray, njit
from numpy import float32, float64, int32, uint8, uint16

from .jit import BYTES, compiled
from .vectors import (
    CACHE_LINE,
    LANES,
    convert,
    load,
    load_across,
    multiply_add,
    peek,
    pointer,
    prefetch,
    store,
    where,
)

HEADER = 16
QUANTILE_STEP = float32(1 / 65535)
# Rows decoded across all columns before moving on, so that the output in the making stays in cache.
_BAND = 256
_AHEAD = 4096
# A buffer up to this size has just been read, so it is in the processor's cache. A map or a larger one is not.
_NEAR_BUFFER = 1 << 19


@njit(inline="always")
def _values(codes: Any, p0: Any, p1: Any, p2: Any, p3: Any) -> Any:
    """One row of 16 columns: each code interpolates between two of its column's four quantiles."""
    code = convert(codes & 255, float32)
    middle = code > 64
    # Kaldi finishes in float64. Dividing by 64 or 128 is exact there, so one fused rounding equals it.
    rise = where(middle, p2 - p1, p1 - p0) * where(middle, code - 64, code)
    step = where(middle, convert(1 / 128, float32), convert(1 / 64, float32))
    lower = multiply_add(rise, step, where(middle, p1, p0))
    upper = convert(p2, float64) + convert((p3 - p2) * (code - 192), float64) * (1 / 63)
    return where(code > 192, convert(upper, float32), lower)


@njit(inline="always")
def _prefetch_columns(first: int, stride: int, count: int, length: int) -> None:
    # Line by line across the columns, in the order in which they are needed.
    for line in range(0, min(length, 1024), CACHE_LINE):
        for col in range(count):
            prefetch(first + col * stride + line)


@njit(nogil=True)
def _by_column(
    header: int, rows: int, cols: int, start: int, stop: int, left: int, right: int, out: int, is_far: bool
) -> None:
    low = peek(header, float32)
    step = peek(header + 4, float32) * QUANTILE_STEP
    codes = header + HEADER + 8 * cols
    pitch = 4 * (right - left)
    if is_far:
        for line in range(header + HEADER + 8 * left, header + HEADER + 8 * right, CACHE_LINE):
            prefetch(line)
        _prefetch_columns(
            codes + left * rows + start, rows, min(LANES, right - left), min(_BAND, stop - start)
        )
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
            # The next tile's codes lie in 16 short runs, which the processor does not foresee. They are
            # asked for a few lines at a time, so that the requests never queue.
            next_col, next_band = (col + LANES, band) if col + LANES < right else (left, band_stop)
            runs, length = min(LANES, right - next_col), min(_BAND, stop - next_band)
            run, ahead = codes + next_col * rows + next_band, 0
            for row in range(band, band_stop, 16):
                for _ in range(6 if is_far and runs > 0 and length > 0 else 0):
                    prefetch(run + min(ahead, length - 1))
                    ahead += CACHE_LINE
                    if ahead >= length + CACHE_LINE - 1:
                        run, ahead, runs = run + rows * (runs > 1), 0, runs - 1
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
        target = out + 4 * run * length
        for line in range(0, min(_AHEAD, size * length), CACHE_LINE):
            prefetch(codes + line)
        # Singly up to a cache line's start, since a store across two lines costs double; then by vectors.
        first = min(length, (-target & CACHE_LINE - 1) >> 2)
        last = length - (length - first) % LANES
        for i in range(first, last, LANES):
            prefetch(codes + size * i + _AHEAD)
            store(target + 4 * i, convert(load(codes + size * i, code), float32) * step + low, LANES)
        values = carray(pointer(target, float32), length)
        for i in range(first + length - last):
            at = i if i < first else last + i - first
            values[at] = low + float32(peek(codes + size * at, code)) * step


@compiled(f"boolean(int64, {BYTES}, int64, int64, int64, int64, int64, float32[:, ::1])")
def decode(form: int, data: Any, pos: int, rows: int, cols: int, start: int, left: int, out: Any) -> bool:
    """Fill `out` with the block from (`start`, `left`) of the record whose header is at `data[pos]`.

    False if the block lies outside the record, or the record outside `data`.
    """
    height, width = out.shape
    if not (height and width):
        return True
    if not (0 < rows <= len(data) and 0 < cols <= len(data)):  # Or the sums below could wrap.
        return False
    if not (0 <= start <= rows - height and 0 <= left <= cols - width):
        return False
    column_nbytes = rows + 8 if form == 1 else 2 * rows if form == 2 else rows
    if not (0 <= pos <= len(data) and column_nbytes <= (len(data) - pos - HEADER) // cols):
        return False
    header, target = np.int64(data.ctypes.data) + pos, np.int64(out.ctypes.data)
    stop, right = start + height, left + width
    if form == 1:
        _by_column(header, rows, cols, start, stop, left, right, target, len(data) > _NEAR_BUFFER)
    elif form == 2:
        _by_row(header, cols, start, stop, left, right, target, uint16, 2)
    else:
        _by_row(header, cols, start, stop, left, right, target, uint8, 1)
    return True
