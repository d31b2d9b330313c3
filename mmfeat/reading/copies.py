"""Reading into an array of the caller's own: its dtype, and whether `out=` fits."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..errors import UsageError
from ..formats.listing import decode_key

# glibc gives freed arrays back to the kernel until it has seen a larger one freed, and faulting their pages
# in again doubles the time of a read. This one is never touched, so it takes no memory.
np.empty(30 << 20, np.uint8)


def output(shape: tuple[int, ...], stored: np.dtype, dtype: Any, out: Any) -> np.ndarray:
    """The array to read `stored` values into: a new one, or the caller's `out` once it is seen to fit."""
    if out is None:
        return np.empty(shape, _result_dtype(stored, dtype))
    if not isinstance(out, np.ndarray):
        raise UsageError(
            f"out= must be a NumPy array, not {type(out).__name__}; for a tensor pass tensor.numpy()"
        )
    if out.shape != shape:
        raise UsageError(f"out= has the shape {out.shape}, and {shape} is needed")
    if not (out.flags.writeable and out.flags.c_contiguous and out.flags.aligned):
        raise UsageError("out= must be writable, aligned and in C order")
    if _result_dtype(stored, out.dtype if dtype is None else dtype) != out.dtype:
        raise UsageError(f"out= is {out.dtype}, but dtype={np.dtype(dtype)} was asked for")
    return out


def _result_dtype(stored: np.dtype, asked: Any) -> np.dtype:
    """The dtype to read into. Reals may be rounded to fewer bits, but nothing may wrap or be cut off."""
    if asked is None:
        return stored if stored.isnative else stored.newbyteorder("=")
    try:
        dtype = np.dtype(asked)
    except TypeError as error:
        raise UsageError(f"dtype={asked!r} is not a NumPy dtype: {error}") from None
    if dtype.hasobject or not np.can_cast(stored, dtype, "same_kind" if dtype.kind in "fc" else "safe"):
        raise UsageError(f"{stored} values cannot be read as {dtype} without loss; convert them yourself")
    return dtype


def read(place: Any, start: int, stop: int | None, dtype: Any, out: np.ndarray | None) -> np.ndarray:
    codec = place.codec
    if not codec.is_array:
        raise UsageError(f"{decode_key(place.key)!r} is a {codec.name} record, not an array; use store[key]")
    start, stop, _ = slice(start, stop).indices(place.height)
    shape = codec.shape(max(0, stop - start), place.width)
    out = output(shape, place.dtype, dtype, out)
    place.fill(out if shape else out.reshape(1), start if shape else 0)
    return out


def read_whole(place: Any) -> np.ndarray:
    return read(place, 0, None, None, None)
