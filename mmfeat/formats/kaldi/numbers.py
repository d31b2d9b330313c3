"""Numbers written as text, rounded straight to float32 as Kaldi rounds them."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from ...errors import Damage, option
from ...kernels.jit import BYTES, dual

REAL = rb"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|(?i:inf(?:inity)?|nan|1\.\#(?:INF|QNAN|IND)0*))"
_REAL = re.compile(REAL)
_WORD = re.compile(rb"[^ \t\r\n;]+")
_POWERS = tuple(10.0**power for power in range(64))
_FINISHED, _WRONG_COUNT = -1, -2
# Added to the text. It ends every loop over digits, so none need look for the end.
_END = b"\n"
_POSITIVE = (1 << 62) - 1


@dual(f"UniTuple(int64, 2)({BYTES}, int64, int64, int64, boolean, float64[::1])", interpret_below=64)
def _read_numbers(data: Any, at: int, done: int, cols: int, whole: bool, out: Any) -> tuple[int, int]:
    """Read numbers into `out[done:]`; each line that has any must have `cols`.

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
                return _WRONG_COUNT, line_start
            line_start = done
            at += 1
            if at > end:
                return (_FINISHED if done == len(out) else _WRONG_COUNT), done
            continue
        if done == len(out) or done == line_start + cols:
            return _WRONG_COUNT, line_start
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


def _careful_real(word: bytes) -> float:
    if b"#" in word:  # As Microsoft's C library prints them.
        word = word[: word.index(b"1")] + (b"inf" if b"INF" in word.upper() else b"nan")
    double = float(word)
    with np.errstate(over="ignore"):
        single = np.float32(double)
        other = np.nextafter(single, np.float32(np.inf if double > float(single) else -np.inf))
    if np.isfinite(single) and (float(single) + float(other)) / 2 == double:
        from decimal import Decimal

        if order := Decimal(word.decode()).compare(Decimal(double)):
            return float(max(single, other) if order > 0 else min(single, other))
    return float(single)


def read_numbers(text: bytes, rows: int, cols: int, dtype: np.dtype, first_row: int = 0) -> np.ndarray:
    """`rows` lines of `cols` numbers, as a flat float32 or int32 array."""
    if rows * cols > len(text):
        raise Damage(f"has rows of different lengths; the first has {cols} numbers")
    whole = dtype.kind == "i"
    out, data = np.empty(rows * cols), np.frombuffer(text + _END, np.uint8)
    at = done = 0
    while cols:
        at, done = _read_numbers(len(text), data, at, done, cols, whole, out)
        if at == _FINISHED:
            break
        if at == _WRONG_COUNT:
            raise Damage(
                f"does not have {cols} numbers in row {first_row + done // cols}, as it has in the first"
            )
        word = _WORD.match(text, at)[0]  # type: ignore[index]
        if not _REAL.fullmatch(word) or (whole and not word.lstrip(b"+-").isdigit()):
            expected = "an integer" if whole else "a number"
            raise Damage(f"has {word[:40]!r} in row {first_row + done // cols}, which is not {expected}")
        out[done] = float(word) if whole else _careful_real(word)
        at, done = at + len(word), done + 1
    if whole and len(out) and not -(2**31) <= out.min() <= out.max() < 2**31:
        raise Damage(
            f"has an integer that does not fit in 32 bits; {option('format', 'token')} reads it as text"
        )
    return out.astype(dtype)
