"""The range of an scp line, such as ``[10:19]`` or ``[10:19,0:12]``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from ..errors import Damage
from ..formats.listing import EXACT
from ..record import Readable, Record, Value, frozen
from ..storage.maps import sliced
from .base import Transformed

# Kaldi forgives a range that ends this many rows late, as rounded segment times do.
_ROW_TOLERANCE = 3

Number = TypeVar("Number", int, np.ndarray)


class Range(NamedTuple):
    """Both ends are included, and an open one is -1."""

    first_row: int
    last_row: int
    first_col: int
    last_col: int

    def __str__(self) -> str:
        axes = (self.first_row, self.last_row), (self.first_col, self.last_col)
        return "[{}]".format(",".join(f"{low}:{high}" if low >= 0 else ":" for low, high in axes))


def extent(first: Number, last: Number, size: Number) -> tuple[Number, Number]:
    """The start and the size of a range along one axis, for numbers and for arrays of them alike."""
    start = first + (first < 0)
    return start, size + (last >= 0) * (last < size) * (last + 1 - size) - start


class Part(Transformed):
    """Some rows and columns of a record. It computes nothing, so a view stays a view."""

    def __init__(self, input: Readable, rows: range, cols: slice | int | None = None) -> None:
        """`cols` is a slice of the columns, one column that loses its axis, or None for all."""
        inner = input.shape[1:]
        if cols is not None:
            inner = (cols.stop - cols.start,) if isinstance(cols, slice) else ()
        super().__init__(input, (len(rows), *inner), input.dtype)
        self._top, self._cols = rows.start, cols

    @property
    def is_audio(self) -> bool:
        return self.input.is_audio

    def read(self, start: int, stop: int, copy: bool = False) -> Value:
        values = self.input.read(self._top + start, self._top + stop, copy)
        if self._cols is None:
            return values
        values = sliced(values, (slice(None), self._cols))
        return np.ascontiguousarray(values) if copy else frozen(values)

    def fill(self, out: np.ndarray, start: int) -> None:
        if self._cols is None:
            self.input.fill(out, self._top + start)
        else:
            np.copyto(out, self.read(start, start + len(out), True), "same_kind")


def with_range(record: Record, bounds: Sequence[int]) -> Readable:
    """The part of a record that a range means. Raises `FormatError` if it does not fit."""
    if max(bounds) < 0:
        return record
    wanted, shape = Range(*bounds), record.shape
    if not (record.is_array and shape and (wanted.first_col < 0 or len(shape) == 2)):
        fault = f"is a {record.codec.name} record of shape {shape}, which cannot take its scp line's range"
    elif (
        wanted.first_row > record.length
        or wanted.last_row >= record.length + _ROW_TOLERANCE * (wanted.last_col != EXACT)
        or wanted.last_col >= record.cols
    ):
        fault = f"has the shape {shape}, so its scp line's range {wanted} is too long (ends are inclusive)"
    else:
        top, height = extent(wanted.first_row, wanted.last_row, record.length)
        left, width = extent(wanted.first_col, wanted.last_col, record.cols)
        cols = slice(left, left + width) if width < record.cols else None
        return Part(record, range(top, top + height), cols)
    raise Damage(fault).at(record.source.path, record.offset, record.key)
