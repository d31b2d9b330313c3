"""What a transform is: its output's shape, which input rows some output rows need, and how to compute them."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

import numpy as np

from ..outputs import read_array
from ..record import Readable, Record, Value, frozen

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


class Transform:
    """A step between a store's records and its reader. It must be picklable, and safe to share between threads."""

    keeps_length: ClassVar[bool] = True
    """Whether a record has as many rows afterwards as before, so that `lengths` can come from the index."""

    def apply(self, record: Readable) -> Readable:
        """The transformed record, usually a `Transformed`. It checks what it can, and reads no values yet."""
        raise NotImplementedError


class Transformed:
    """One record under one transform. A subclass gives `compute`, and `needs` if a row depends on others."""

    is_array = True
    input_dtype: DTypeLike | None = None
    """The dtype in which `compute` wants its input, if not the input's own."""

    def __init__(self, input: Readable, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.input, self.key, self.shape, self.dtype = input, input.key, shape, dtype
        self.length = shape[0] if shape else 1

    @property
    def stored(self) -> Record:
        return self.input.stored

    def needs(self, start: int, stop: int) -> tuple[int, int]:
        """The range of input rows that those output rows are computed from."""
        return start, stop

    def compute(self, values: np.ndarray, first: int, start: int, stop: int) -> np.ndarray:
        """Output rows `start` to `stop`, in C order. `values` has the input rows from `first`, to overwrite at will."""
        raise NotImplementedError

    def read(self, start: int, stop: int, copy: bool = False) -> Value:
        first, last = self.needs(start, stop)
        result = self.compute(read_array(self.input, first, last, self.input_dtype), first, start, stop)
        return result if copy else frozen(result)

    def fill(self, out: np.ndarray, start: int) -> None:
        np.copyto(out, self.read(start, start + len(out), True), "same_kind")
