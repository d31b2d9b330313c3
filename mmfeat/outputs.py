"""The array that a read fills: its dtype, and whether the caller's `out=` fits."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from .errors import UsageError
from .record import Readable, Record

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


def output(
    shape: tuple[int, ...], stored: np.dtype, dtype: DTypeLike | None, out: np.ndarray | None
) -> np.ndarray:
    """The array to read `stored` values into: a new one, or the caller's `out` once it is seen to fit."""
    if out is None:
        return np.empty(shape, stored if dtype is None and stored.isnative else result_dtype(stored, dtype))
    if not isinstance(out, np.ndarray):
        raise UsageError(
            f"out= must be a NumPy array, not {type(out).__name__}; for a tensor pass tensor.numpy()"
        )
    if out.shape != shape:
        raise UsageError(f"out= has the shape {out.shape}, and {shape} is needed")
    if not (out.flags.writeable and out.flags.c_contiguous and out.flags.aligned):
        raise UsageError("out= must be writable, aligned and in C order")
    if result_dtype(stored, out.dtype if dtype is None else dtype) != out.dtype:
        raise UsageError(f"out= is {out.dtype}, but dtype={np.dtype(dtype)} was asked for")
    return out


def result_dtype(stored: np.dtype, asked: DTypeLike | None) -> np.dtype:
    """The dtype to read into. Reals may be rounded to fewer bits, but nothing may wrap or be cut off."""
    if asked is None:
        return stored.newbyteorder("=")
    try:
        dtype = np.dtype(asked)
    except TypeError as error:
        raise UsageError(f"dtype={asked!r} is not a NumPy dtype: {error}") from None
    if dtype.hasobject or not np.can_cast(stored, dtype, "same_kind" if dtype.kind in "fc" else "safe"):
        raise UsageError(f"{stored} values cannot be read as {dtype} without loss; convert them yourself")
    return dtype


def read_array(
    record: Readable,
    start: int | None = 0,
    stop: int | None = None,
    dtype: DTypeLike | None = None,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """A slice of rows as a dense array of the caller's own."""
    is_whole = dtype is None and out is None and stop is None and not start
    if is_whole and type(record) is Record and record.codec.is_native:
        return record.read(0, record.length, True)  # There is nothing to convert or to fit.
    if not record.is_array:
        raise UsageError(
            f"{record.key!r} is a {record.stored.codec.name} record, not an array; use store[key]"
        )
    if not (shape := record.shape):
        out = output((), record.dtype, dtype, out)
        record.fill(np.asarray(out).reshape(1), 0)
        return out
    if start or stop is not None:
        start, stop, _ = slice(start, stop).indices(shape[0])
        shape = (max(0, stop - start), *shape[1:])
    out = output(shape, record.dtype, dtype, out)
    record.fill(np.asarray(out), start or 0)
    return out
