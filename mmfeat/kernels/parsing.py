"""The loops that parse Kaldi's records of varying length.

Each is a `Dual`, which loads numba only when it meets a large input, so this module may be imported directly.
"""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from .jit import BYTES, dual

Items: TypeAlias = np.ndarray
"""A flat array. An interpreted loop gets a memoryview of it."""

CUT, DAMAGED = -1, -2
"""In place of a position: the bytes end early, or they are not what the record needs."""
FINISHED, WRONG_COUNT = -1, -2
"""In place of a position in text: all numbers are read, or a line has too few or too many."""

_POWERS = tuple(10.0**power for power in range(64))
_POSITIVE = (1 << 62) - 1


@dual(f"UniTuple(int64, 2)({BYTES}, int64, int64, int64, boolean, float64[::1])", interpret_below=64)
def read_numbers(data: Items, at: int, done: int, cols: int, whole: bool, out: Items) -> tuple[int, int]:
    """Read numbers into `out[done:]`; each line that has any must have `cols`. `data` must end with a newline.

    Gives the position of the first word that needs more care, or a negative status, and the count so far.
    """
    end = len(data) - 1
    line_start = done - done % cols
    if done and line_start == done:
        line_start -= cols  # We resume just after a number, so its line is still open.
    while True:
        # The mask tells the compiler that no index is negative.
        char = data[at & _POSITIVE]
        if char == 32 or char == 9 or char == 13:
            at += 1
            continue
        if char == 10 or char == 59:
            if done != line_start and done != line_start + cols:
                return WRONG_COUNT, line_start
            line_start = done
            at += 1
            if at > end:
                return (FINISHED if done == len(out) else WRONG_COUNT), done
            continue
        if done == len(out) or done == line_start + cols:
            return WRONG_COUNT, line_start
        word = at
        at += char == 45
        mantissa = power = 0
        first, after = at, data[at & _POSITIVE]
        while 48 <= after <= 57 and at - first < 18:
            mantissa = mantissa * 10 + (after - 48)
            at += 1
            after = data[at & _POSITIVE]
        digits = at - first
        if after == 46 and not whole:
            first = at = at + 1
            after = data[at & _POSITIVE]
            while 48 <= after <= 57:
                if mantissa < 10**17:  # Later digits matter only at a tie, which is handed back below.
                    mantissa = mantissa * 10 + (after - 48)
                    power -= 1
                at += 1
                after = data[at & _POSITIVE]
            digits += at - first
        if after | 32 == 101 and not whole and (data[at + 1] == 43 or data[at + 1] == 45):
            sign, exponent = 44 - data[at + 1], 0
            first = at = at + 2
            while 48 <= data[at] <= 57 and at - first < 4:
                exponent = exponent * 10 + (data[at] - 48)
                at += 1
            digits *= at > first
            power += sign * exponent
            after = data[at]
        ended = after == 32 or after == 10 or after == 13 or after == 9 or after == 59
        if not digits or not ended or not -37 <= power <= 20:
            return word, done
        value = mantissa / _POWERS[-power] if power < 0 else mantissa * _POWERS[power]
        # Rounding twice goes wrong only next to a tie between two float32 values.
        if not whole and np.float32(value * (1 - 1e-15)) != np.float32(value * (1 + 1e-15)):
            return word, done
        out[done] = -value if char == 45 else value
        done += 1


@dual("boolean(int32[::1], int64, int64[::1])", interpret_below=32)
def find_lists(ints: Items, step: int, heads: Items) -> bool:
    """Note where each counted list of items of `step` numbers starts. True if the last ends with `ints`."""
    at = 1
    for i in range(len(heads)):
        if at >= len(ints) or ints[at] < 0:
            return False
        heads[i] = at
        at += 1 + step * ints[at]
    return at == len(ints)


@dual(f"int64({BYTES}, int64, int64, int64, int32[::1])", interpret_below=8)
def read_indexes(data: Items, at: int, end: int, count: int, out: Items) -> int:
    """Step over `count` indexes and give their end. Fills `out` unless it is empty."""
    n = t = x = 0
    for i in range(count):
        if at >= end:
            return CUT
        step = data[at]
        at += 1
        if step == 127:
            if at + 15 > end:
                return CUT
            for _ in range(3):
                if data[at] != 4:
                    return DAMAGED
                value = data[at + 1] + 256 * (data[at + 2] + 256 * (data[at + 3] + 256 * data[at + 4]))
                n, t, x = t, x, value - (1 << 32) if value >= 1 << 31 else value
                at += 5
        else:
            t += step - 256 if step > 127 else step
            if 124 < step < 132 or not -(1 << 31) <= t < 1 << 31:
                return DAMAGED
        if len(out):
            out[3 * i], out[3 * i + 1], out[3 * i + 2] = n, t, x
    return at


@dual(f"UniTuple(int64, 3)({BYTES}, int64, int64, int64, int64[::1], int64[::1])", interpret_below=8)
def walk_sparse_rows(
    data: Items, at: int, end: int, rows: int, indptr: Items, places: Items
) -> tuple[int, int, int]:
    """Step over `rows` vectors: their end, width and item count. Fills the arrays unless they are empty."""
    width = total = 0
    for row in range(rows):
        if at + 13 > end:
            return CUT, 0, 0
        dim = data[at + 4] + 256 * (data[at + 5] + 256 * (data[at + 6] + 256 * data[at + 7]))
        count = data[at + 9] + 256 * (data[at + 10] + 256 * (data[at + 11] + 256 * data[at + 12]))
        tagged = data[at] == 83 and data[at + 1] == 86 and data[at + 3] == 4 and data[at + 8] == 4
        if not tagged or count > dim or dim >= 1 << 31 or (row and dim != width):
            return DAMAGED, 0, 0
        width = dim
        at += 13
        for _ in range(count):
            if at + 10 > end:
                return CUT, 0, 0
            if data[at] != 4 or (data[at + 5] != 4 and data[at + 5] != 8):
                return DAMAGED, 0, 0
            if total < len(places):
                places[total] = at + 1
            total += 1
            at += 6 + data[at + 5]
        if len(indptr):
            indptr[row + 1] = total
    return (at if at <= end else CUT), width, total
