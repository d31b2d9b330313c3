"""Transforms whose rows depend on their neighbours, as in Kaldi's ``feat/feature-functions.cc``."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .. import kernels
from ..record import Readable
from .base import Transform, Transformed, matrix_shape, real_dtype, whole_number


class _Window(NamedTuple):
    """The options of `SlidingCMN` that place a row's window."""

    window: int
    min_window: int
    center: bool


class SlidingCMN(Transform):
    """Subtract from each row the mean of a window of rows, as ``apply-cmvn-sliding`` does.

    Parameters
    ----------
    window
        The rows before this one to use, or with `center` the rows around it.
    min_window
        Without `center`, the first rows look ahead until their window has so many.
    variance
        Also divide by the window's deviation.
    """

    def __init__(
        self, window: int = 600, min_window: int = 100, center: bool = False, variance: bool = False
    ) -> None:
        self.window = _Window(
            whole_number("window", window, 1), whole_number("min_window", min_window, 1), bool(center)
        )
        self.variance = bool(variance)

    def apply(self, record: Readable) -> Readable:
        return _SlidingNormalized(record, self)


class _SlidingNormalized(Transformed):
    """A record under `SlidingCMN`."""

    def __init__(self, input: Readable, transform: SlidingCMN) -> None:
        super().__init__(input, matrix_shape(input, transform), real_dtype(input, transform))
        self._transform = transform

    def compute(self, out: np.ndarray, start: int) -> None:
        kernel, window, rows = kernels.load("context"), self._transform.window, self.length
        first, last = kernel.rows_needed(start, start + len(out), rows, *window)
        values, variance = self.input_rows(first, last, self.dtype), self._transform.variance
        if not kernel.sliding_cmn(values, first, start, rows, *window, variance, out):
            # Each row gets sums of its own, so that a bad value spoils only the windows that hold it.
            for row, one_row in enumerate(out[:, None], start):
                top, _ = kernel.rows_needed(row, row + 1, rows, *window)
                kernel.sliding_cmn(values[top - first :], top, row, rows, *window, variance, one_row)


def _with_context(input: Readable, first: int, last: int, dtype: np.dtype) -> np.ndarray:
    """Rows `first` to `last`, where those beyond an end of the record repeat the row at that end."""
    values = np.empty((last - first, input.shape[1]), dtype)
    top, bottom = max(0, -first), min(last, input.length) - first
    input.fill(values[top:bottom], first + top)
    if top:
        values[:top] = values[top]
    if bottom < len(values):
        values[bottom:] = values[bottom - 1]
    return values


class Deltas(Transform):
    """Put the deltas of orders 1 to `order` beside each row, as ``add-deltas`` does.

    Each order looks `window` rows further to both sides.
    """

    def __init__(self, order: int = 2, window: int = 2) -> None:
        order, window = whole_number("order", order, 0), whole_number("window", window, 1)
        steps = np.arange(-window, window + 1)
        self.context = order * window
        self.filters = np.zeros((order + 1, 2 * self.context + 1))
        """For each order, the weights of the rows around the present one."""
        self.filters[0, self.context] = 1
        for i in range(order):
            self.filters[i + 1] = np.convolve(self.filters[i], steps / (steps @ steps), "same")

    def apply(self, record: Readable) -> Readable:
        return _WithDeltas(record, self)


class _WithDeltas(Transformed):
    """A record under `Deltas`."""

    def __init__(self, input: Readable, transform: Deltas) -> None:
        rows, cols = matrix_shape(input, transform)
        super().__init__(input, (rows, cols * len(transform.filters)), real_dtype(input, transform))
        self._transform = transform

    def compute(self, out: np.ndarray, start: int) -> None:
        context = self._transform.context
        values = _with_context(self.input, start - context, start + len(out) + context, self.dtype)
        kernels.load("context").deltas(values, self._transform.filters, out)


class Splice(Transform):
    """Put the `left` rows before each row and the `right` rows after it side by side, as ``splice-feats`` does."""

    def __init__(self, left: int = 4, right: int = 4) -> None:
        self.left, self.right = whole_number("left", left, 0), whole_number("right", right, 0)

    def apply(self, record: Readable) -> Readable:
        return _Spliced(record, self)


class _Spliced(Transformed):
    """A record under `Splice`."""

    def __init__(self, input: Readable, transform: Splice) -> None:
        rows, cols = matrix_shape(input, transform)
        width = cols * (transform.left + 1 + transform.right)
        super().__init__(input, (rows, width), real_dtype(input, transform))
        self._transform = transform

    def compute(self, out: np.ndarray, start: int) -> None:
        first, last = start - self._transform.left, start + len(out) + self._transform.right
        values = _with_context(self.input, first, last, self.dtype)
        # In C order a spliced row is one run of values, and the next one starts an input row later.
        out[...] = np.ndarray(out.shape, self.dtype, values, 0, values.strides)
