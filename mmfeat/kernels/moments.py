"""Kernels that gather and apply column statistics. Importing this module loads numba."""

from __future__ import annotations

from typing import Any

from .jit import compiled

_FLOATS = ("float32", "float64")
_SUMS = ", ".join(["float64[::1]"] * 3)


@compiled(*(f"void(Array({real}, 2, 'C', readonly=True, aligned=False), {_SUMS})" for real in _FLOATS))
def accumulate(values: Any, origin: Any, sums: Any, squares: Any) -> None:
    """Add up each column's distances from `origin`, and their squares."""
    rows, cols = values.shape
    # Four rows a pass, so that the sums are loaded and stored a quarter as often.
    for row in range(0, rows - 3, 4):
        first, second, third, fourth = values[row], values[row + 1], values[row + 2], values[row + 3]
        for col in range(cols):
            zero = origin[col]
            a, b, c, d = first[col] - zero, second[col] - zero, third[col] - zero, fourth[col] - zero
            sums[col] += (a + b) + (c + d)
            squares[col] += (a * a + b * b) + (c * c + d * d)
    for row in range(rows & -4, rows):
        for col in range(cols):
            a = values[row, col] - origin[col]
            sums[col] += a
            squares[col] += a * a


@compiled(*(f"void({', '.join([f'{real}[::1]'] * 4)})" for real in _FLOATS))
def rescale(values: Any, centre: Any, scale: Any, shift: Any) -> None:
    """Normalise flat rows in place. The coefficients may repeat for several rows, to make the loop long."""
    for start in range(0, len(values), len(centre)):
        part = values[start : start + len(centre)]
        for i in range(len(part)):
            part[i] = (part[i] - centre[i]) * scale[i] + shift[i]
