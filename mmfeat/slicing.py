"""A NumPy index into a record, narrowed to the rows and columns that it touches."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from .errors import UsageError
from .record import Readable, Record, Value, frozen
from .storage.maps import sliced

_ALL = slice(None)
# Rows further apart than this are read one by one.
_FAR_APART = 1 << 16


def _narrow(index: Any, size: int, axis: int) -> tuple[int, int, Any] | None:
    """The span of an axis that `index` touches, and the index into that span. None if it cannot be told."""
    if type(index) is slice:
        start, stop, step = index.indices(size)
        if step == 1:
            return start, stop if stop > start else start, _ALL
        chosen = range(start, stop, step)
        if not chosen:
            return 0, 0, _ALL
        return min(start, chosen[-1]), max(start, chosen[-1]) + 1, slice(None, None, step)
    if isinstance(index, np.ndarray) and not index.ndim:
        index = index[()]
    rest: Any
    if isinstance(index, int | np.integer) and not isinstance(index, bool):
        low = high = operator.index(index)
        start, rest = low % (size or 1), 0
        stop = start + 1
    elif (
        isinstance(index, list | np.ndarray) and (array := np.asarray(index)).dtype.kind == "i" and array.size
    ):
        low, high = int(array.min()), int(array.max())
        array = array.astype(np.int64) % (size or 1)
        start, stop = int(array.min()), int(array.max()) + 1
        rest = array - start
    else:
        return None
    if low < -size or high >= size:
        raise IndexError(
            f"index {low if low < -size else high} is out of bounds for axis {axis} with size {size}"
        )
    return start, stop, rest


def _scattered(record: Readable, start: int, stop: int, rest: Any) -> tuple[np.ndarray, Any] | None:
    """A few rows from far apart, read one by one, and the index into them."""
    rows: Iterable[int]
    if isinstance(rest, np.ndarray):
        distinct, rest = np.unique(rest, return_inverse=True)
        rows = distinct.tolist()
    elif isinstance(rest, slice) and rest.step:
        rows, rest = range(0, stop - start, abs(rest.step)), slice(None, None, 1 if rest.step > 0 else -1)
    else:
        return None
    stored, firsts = record.stored, [start + row for row in rows]
    is_sparse = stored.nbytes * (stop - start) >= _FAR_APART * len(firsts) * stored.length
    if not (is_sparse and stored.codec.spans(stored.nbytes, stored.length, stored.cols, 0, 1)):
        return None
    return np.concatenate([record.read(row, row + 1, True) for row in firsts], dtype=record.dtype), rest


def select(record: Readable, index: tuple[Any, ...]) -> Value:
    """`value[index]`, touching only the rows and, where that saves work, the columns that it needs."""
    if not index:
        return record.read(0, record.length)
    stored = record.stored
    if not (stored.codec.by_rows or record.is_array):
        raise UsageError(f"{record.key!r} is a {stored.codec.name} record, which has no rows to slice")
    has_rows = stored.codec.ndim if record is stored else record.shape
    rows = _narrow(index[0], record.length, 0) if has_rows else None
    if rows is None:
        return frozen(sliced(record.read(0, record.length), index))
    start, stop, first = rows
    if first is _ALL and len(index) == 1:
        return record.read(start, stop)
    if not record.is_array:
        return record.read(start, stop)[first if len(index) == 1 else index]
    is_view = type(first) is slice and stored.codec.is_view and stored.source.map() is not None
    if not is_view and (few := _scattered(record, start, stop, first)):
        return frozen(few[0][few[1], *index[1:]])
    if type(record) is Record and record.codec.by_columns and len(index) == 2:
        if cols := _narrow(index[1], record.cols, 1):
            left, right, second = cols
            record.fill(block := np.empty((stop - start, right - left), record.dtype), start, left)
            return frozen(block[first, second])
    return frozen(sliced(record.read(start, stop), (first, *index[1:])))
