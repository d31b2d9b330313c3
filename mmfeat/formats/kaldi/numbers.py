"""Numbers written as text, rounded straight to float32 as Kaldi rounds them, or whole as float64."""

from __future__ import annotations

import math
import re

import numpy as np

from ...errors import Damage, either, option
from ...kernels import parsing

REAL = rb"[-+]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|(?i:inf(?:inity)?|nan|1\.\#(?:INF|QNAN|IND)0*))"
_REAL = re.compile(REAL)
_WORD = re.compile(rb"[^ \t\r\n;]+")


def as_double(word: bytes) -> float:
    if b"#" in word:  # As Microsoft's C library prints them.
        word = word[: word.index(b"1")] + (b"inf" if b"INF" in word.upper() else b"nan")
    return float(word)


def _as_single(word: bytes) -> float:
    """The nearest float32. Rounding to float64 first could land on a tie that the digits do not."""
    double = as_double(word)
    with np.errstate(over="ignore"):
        single = np.float32(double)
        other = np.nextafter(single, np.float32(np.inf if double > float(single) else -np.inf))
    if np.isfinite(single) and (float(single) + float(other)) / 2 == double:
        from decimal import Decimal

        if order := Decimal(word.decode()).compare(Decimal(double)):
            return float(max(single, other) if order > 0 else min(single, other))
    return float(single)


def read_numbers(text: bytes, rows: int, cols: int, dtype: np.dtype, first_row: int = 0) -> np.ndarray:
    """`rows` lines of `cols` numbers, as a flat float32, float64 or int32 array."""
    if rows * cols > len(text):
        raise Damage(f"has rows of different lengths; the first has {cols} numbers")
    whole = dtype.kind == "i"
    out, data = np.empty(rows * cols), np.frombuffer(text + b"\n", np.uint8)
    at = done = 0
    while cols:
        at, done = parsing.read_numbers(len(text), data, at, done, cols, whole, out)
        if at == parsing.FINISHED:
            break
        if at == parsing.WRONG_COUNT:
            raise Damage(
                f"does not have {cols} numbers in row {first_row + done // cols}, as it has in the first"
            )
        word = _WORD.match(text, at)[0]  # type: ignore[index]
        if not _REAL.fullmatch(word) or (whole and not word.lstrip(b"+-").isdigit()):
            expected = "an integer" if whole else "a number"
            raise Damage(f"has {word[:40]!r} in row {first_row + done // cols}, which is not {expected}")
        out[done] = _as_single(word) if dtype == np.float32 else as_double(word)
        if math.isinf(out[done]) and not whole and b"inf" not in word.lower():
            remedy = either("read it with dtype='float64'", "convert it with --dtype float64")
            raise Damage(
                f"has {word[:40]!r} in row {first_row + done // cols}, which is too large for {dtype.name}"
                + (f"; {remedy}" if math.isfinite(as_double(word)) else "")
            )
        at, done = at + len(word), done + 1
    if whole and len(out) and not -(2**31) <= out.min() <= out.max() < 2**31:
        raise Damage(
            f"has an integer that does not fit in 32 bits; {option('format', 'token')} reads it as text"
        )
    if dtype == np.float64:  # The kernel has checked the words, but is exact only to float32.
        return np.fromiter(map(as_double, _WORD.findall(text)), dtype, len(out))
    return out.astype(dtype)
