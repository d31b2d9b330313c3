"""A NumPy index into a record, narrowed to the rows and columns that it touches."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from ..errors import UsageError
from ..formats.kaldi.matrix import Compressed
from ..formats.listing import decode_key
from ..storage.maps import sliced
from .place import frozen

_ALL = slice(None)
# Rows further apart than this are read one by one.
_FAR_APART = 1 << 16


def _narrow(index: Any, size: int, axis: int) -> tuple[int, int, Any] | None:
    """The span of an axis that `index` touches, and the index into that span. None if it cannot be told."""
    if type(index) is slice:
        start, stop, step = index.indices(size)
        if step == 1:
            return start, max(start, stop), _ALL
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


def _scattered(place: Any, start: int, stop: int, rest: Any) -> tuple[np.ndarray, Any] | None:
    """A few rows from far apart, read one by one, and the index into them."""
    rows: Any
    if isinstance(rest, np.ndarray):
        rows, rest = np.unique(rest, return_inverse=True)
    elif rest.step:
        rows, rest = range(0, stop - start, abs(rest.step)), slice(None, None, 1 if rest.step > 0 else -1)
    else:
        return None
    if place.nbytes * (stop - start) < _FAR_APART * len(rows) * place.rows:
        return None
    return np.concatenate(
        [place.values(start + int(row), start + int(row) + 1) for row in rows], dtype=place.dtype
    ), rest


def select(place: Any, index: tuple[Any, ...]) -> Any:
    """`value[index]`, touching only the rows and, where that saves work, the columns that it needs."""
    codec = place.codec
    if not index:
        return frozen(place.whole())
    if not codec.by_rows:
        raise UsageError(f"{decode_key(place.key)!r} is a {codec.name} record, which has no rows to slice")
    rows = _narrow(index[0], place.height, 0) if codec.ndim else None
    if rows is None:
        return frozen(sliced(place.whole(), index))
    start, stop, first = rows
    if first is _ALL and len(index) == 1:
        return frozen(place.values(start, stop))
    if not codec.is_array:
        return place.values(start, stop)[first if len(index) == 1 else index]
    viewed = codec.is_view and place.source.mapped and type(first) is slice
    if (
        not viewed
        and type(first) is not int
        and codec.spans(0, 1, 1, 0, 1)
        and (few := _scattered(place, *rows))
    ):
        return frozen(few[0][few[1], *index[1:]])
    if isinstance(codec, Compressed) and len(index) == 2 and (cols := _narrow(index[1], place.width, 1)):
        return frozen(place.block(start, stop, *cols[:2])[first, cols[2]])
    return frozen(sliced(place.values(start, stop), (first, *index[1:])))
