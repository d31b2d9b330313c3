"""Kernels for the transforms whose rows depend on their neighbours. Importing this module loads numba."""

from __future__ import annotations

import numpy as np

from .jit import compiled

_FLOATS = ("float32", "float64")
_WINDOW = "int64, int64, int64, boolean"
_VARIANCE_FLOOR = 1e-10
# So many values of one order of deltas are summed at a time, which stay in the processor's first cache.
_BLOCK = 2048


@compiled(f"UniTuple(int64, 2)(int64, {_WINDOW})")
def _window_of(row: int, rows: int, window: int, min_window: int, center: bool) -> tuple[int, int]:
    if center:
        first = max(0, row - window // 2)
        last = first + window
    else:
        first, last = max(0, row - window), max(row + 1, min_window)
    if last > rows:
        return max(0, first - (last - rows)), rows
    return first, last


@compiled(f"UniTuple(int64, 2)(int64, int64, {_WINDOW})")
def rows_needed(
    start: int, stop: int, rows: int, window: int, min_window: int, center: bool
) -> tuple[int, int]:
    """The rows that the windows of rows `start` to `stop` cover. Neither end of a window ever moves back."""
    first, _ = _window_of(start, rows, window, min_window, center)
    _, last = _window_of(stop - 1, rows, window, min_window, center)
    return first, last


@compiled(*(f"boolean({real}[:, ::1], int64, int64, {_WINDOW}, boolean, {real}[:, ::1])" for real in _FLOATS))
def sliding_cmn(
    values: np.ndarray,
    first: int,
    start: int,
    rows: int,
    window: int,
    min_window: int,
    center: bool,
    variance: bool,
    out: np.ndarray,
) -> bool:
    """Fill `out` with the normalised rows from `start` on. `values` has the `rows_needed`, from `first` on.

    False if it met NaN or infinity, from which its running sums never recover.
    """
    cols = values.shape[1]
    sums, squares = np.zeros(cols), np.zeros(cols)
    low = high = 0
    for at in range(len(out)):
        window_start, window_stop = _window_of(start + at, rows, window, min_window, center)
        while low < window_start - first:
            for col in range(cols):
                sums[col] -= values[low, col]
            if variance:
                for col in range(cols):
                    squares[col] -= np.float64(values[low, col]) ** 2
            low += 1
        while high < window_stop - first:
            for col in range(cols):
                sums[col] += values[high, col]
            if variance:
                for col in range(cols):
                    squares[col] += np.float64(values[high, col]) ** 2
            high += 1
        row, share = start + at - first, 1.0 / (high - low)
        if not variance:
            for col in range(cols):
                out[at, col] = values[row, col] - share * sums[col]
        elif high - low == 1:
            out[at] = 0
        else:
            for col in range(cols):
                mean = share * sums[col]
                spread = max(share * squares[col] - mean * mean, _VARIANCE_FLOOR)
                out[at, col] = (values[row, col] - mean) / np.sqrt(spread)
    return bool(np.isfinite(sums.sum() + squares.sum()))


@compiled(
    *(f"void({real}[:, ::1], Array(float64, 2, 'C', readonly=True), {real}[:, ::1])" for real in _FLOATS)
)
def deltas(values: np.ndarray, filters: np.ndarray, out: np.ndarray) -> None:
    """Put each filter's output side by side. `values` has half a filter's rows more than `out` at each end."""
    cols, flat, weights = values.shape[1], values.ravel(), filters.astype(values.dtype)
    step = max(1, _BLOCK // cols)
    sums = np.empty(step * cols, values.dtype)
    for top in range(0, len(out), step):
        rows = min(step, len(out) - top)
        for order in range(len(weights)):
            sums[:] = 0
            # A block is taken as one long row, so that the loop uses vectors however few columns there are.
            for tap in range(weights.shape[1]):
                weight = weights[order, tap]
                if weight != 0:
                    shifted = flat[(top + tap) * cols : (top + tap + rows) * cols]
                    for i in range(len(shifted)):
                        sums[i] += weight * shifted[i]
            for row in range(rows):
                source = sums[row * cols : (row + 1) * cols]
                target = out[top + row][order * cols : (order + 1) * cols]
                for col in range(cols):
                    target[col] = source[col]
