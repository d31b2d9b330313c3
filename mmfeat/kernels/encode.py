"""Kernels that compress a matrix to the bytes Kaldi would write. Importing this module loads numba."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import njit
from numpy import float32, float64, int16, int32, uint8, uint16

from .jit import compiled
from .vectors import LANES, load_across, store

_MATRIX = "Array(float32, 2, 'C', readonly=True)"
_QUANTILE_STEP = float32(1 / 65535)
_INFINITY_BITS = 0x7F800000


@compiled(f"Tuple((float32, float32, boolean))({_MATRIX})")
def value_range(values: Any) -> tuple[Any, Any, bool]:
    """Kaldi's `min` and `range`, and whether every value is finite."""
    flat = values.ravel()
    bits = flat.view(int32)
    # With the magnitude of negative floats flipped, integer order is float order, and it vectorises.
    least, most = int32(2**31 - 1), int32(-(2**31))
    for i in range(len(bits)):
        ordered = int32(bits[i] ^ (bits[i] >> 31 & 0x7FFFFFFF))
        least, most = min(least, ordered), max(most, ordered)
    ends = np.array([least ^ (least >> 31 & 0x7FFFFFFF), most ^ (most >> 31 & 0x7FFFFFFF)], int32)
    low, high = ends.view(float32)
    if low == 0:  # Kaldi keeps the sign of whichever zero comes first.
        for value in flat:
            if value == 0:
                low = value
                break
    if high == low:
        high = float32(float64(low) + (1.0 + abs(float64(low))))
    return low, high - low, most < _INFINITY_BITS and least > ~_INFINITY_BITS


@njit(inline="always")
def _quantise(value: Any, low: Any, span: Any, levels: Any) -> Any:
    share = (value - low) / span
    share = float32(1) if share > 1 else share
    share = float32(0) if share < 0 else share
    return int32(float64(share * levels) + 0.499)


@njit(inline="always")
def _ranked(codes: Any, rank: int) -> int:
    """The code that sorting would put at `rank`, found a bit at a time by counting.

    `codes` are shifted into int16. Counting compares 32 of them an instruction, which beats any sort.
    """
    found = 0
    for bit in range(15, -1, -1):
        trial = int16((found | 1 << bit) - 32768)
        below = 0
        for block in range(0, len(codes), 1 << 14):  # So that a 16-bit counter is enough.
            part, count = codes[block : block + (1 << 14)], int16(0)
            for i in range(len(part)):
                count = int16(count + (part[i] < trial))
            below += count
        if below <= rank:
            found |= 1 << bit
    return found


@njit(nogil=True, error_model="numpy")
def _column(values: Any, low: Any, span: Any, codes: Any, quantiles: Any, out: Any) -> None:
    rows = len(values)
    least, most = int32(65535), int32(0)
    for i in range(rows):
        code = _quantise(values[i], low, span, float32(65535))
        least, most = min(least, code), max(most, code)
        codes[i] = code - 32768
    if rows >= 5:
        second, third, last = _ranked(codes, rows // 4), _ranked(codes, 3 * (rows // 4)), most
    else:
        second = _ranked(codes, 1) if rows > 1 else 0
        third = _ranked(codes, 2) if rows > 2 else 0
        last = most if rows > 3 else 0
    quantiles[0] = min(least, 65532)
    quantiles[1] = min(max(second, quantiles[0] + 1), 65533)
    quantiles[2] = min(max(third, quantiles[1] + 1), 65534)
    quantiles[3] = max(last, quantiles[2] + 1)
    step = span * _QUANTILE_STEP
    p0, p1 = low + step * float32(quantiles[0]), low + step * float32(quantiles[1])
    p2, p3 = low + step * float32(quantiles[2]), low + step * float32(quantiles[3])
    for i in range(rows):
        value = values[i]
        lower, middle = value < p1, value < p2
        bottom = p0 if lower else p1 if middle else p2
        top = p1 if lower else p2 if middle else p3
        levels = float32(64) if lower else float32(128) if middle else float32(63)
        base = int32(0) if lower else int32(64) if middle else int32(192)
        level = (value - bottom) / (top - bottom) * levels
        # On x86, NaN and whatever overflows an int become the most negative one, which Kaldi clamps to 0.
        level = level if (level > 0) & (level < float32(2**31)) else float32(0)
        level = levels if level > levels else level
        out[i] = base + int32(float64(level) + 0.5)


@compiled(f"void(int64, {_MATRIX}, float32, float32, uint8[::1])")
def encode(form: int, values: Any, low: Any, span: Any, out: Any) -> None:
    """Fill `out` with what follows the 16-byte header."""
    rows, cols = values.shape
    flat = values.ravel()
    if form == 2:
        words = out.view(uint16)
        for i in range(len(flat)):
            words[i] = _quantise(flat[i], low, span, float32(65535))
    elif form == 3:
        for i in range(len(flat)):
            out[i] = uint8(_quantise(flat[i], low, span, float32(255)))
    else:
        quantiles, by_column = out[: 8 * cols].view(uint16), out[8 * cols :]
        # Padded with the highest code, which is never counted, so that counting has no scalar tail.
        codes = np.full(-(-rows // 128) * 128, 32767, int16)
        columns = np.empty((4, rows), float32)
        source, target = np.int64(values.ctypes.data), np.int64(columns.ctypes.data)
        for left in range(0, cols, 4):
            if left + 4 <= cols:
                for row in range(0, rows, LANES):
                    count, at = min(LANES, rows - row), target + 4 * row
                    for lanes in load_across(source + 4 * (row * cols + left), 4 * cols, count, float32):
                        store(at, lanes, count)
                        at += 4 * rows
            else:
                columns[: cols - left] = values[:, left:].T
            for col in range(left, min(cols, left + 4)):
                packed = by_column[col * rows : (col + 1) * rows]
                _column(columns[col - left], low, span, codes, quantiles[4 * col : 4 * col + 4], packed)
