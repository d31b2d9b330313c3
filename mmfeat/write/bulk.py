"""Laying out many small arrays of one shape as an archive's bytes, with no Python call for each."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Sequence, ValuesView
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..formats.codec import Layout
from ..formats.kaldi import runs
from ..formats.listing import ROW
from ..formats.strings import Strings
from .copying import StoredRun
from .keys import key_sizes

_ARRAY_TYPES = {np.ndarray, np.memmap}
_BATCH_NBYTES = 1 << 22
_MAX_BATCH = 1 << 14


class Batch(NamedTuple):
    """Some of the records given to `write_many`: their places, and their packed keys."""

    chosen: slice
    keys: bytes


def as_sequence(arrays: Iterable[ArrayLike]) -> Sequence[ArrayLike] | np.ndarray:
    if hasattr(arrays, "__array__"):
        return np.asanyarray(arrays)
    if isinstance(arrays, Sequence | ValuesView):
        return list(arrays)
    return [copy.deepcopy(each) for each in arrays]  # A generator may fill one buffer again and again.


def batches(keys: bytes, first: ArrayLike) -> Iterator[Batch]:
    """Batches of a few megabytes, if the arrays are like the first."""
    step = max(1, min(_MAX_BATCH, _BATCH_NBYTES // max(1, getattr(first, "nbytes", 1))))
    starts = np.append(0, np.cumsum(key_sizes(keys) + 1))
    count = len(starts) - 1
    for start in range(0, count, step):
        stop = min(count, start + step)
        yield Batch(slice(start, stop), keys[starts[start] : starts[stop]])


def stacked(arrays: Sequence[ArrayLike] | np.ndarray) -> np.ndarray | None:
    """The arrays along a first axis, if they are small, real, and of one shape and dtype."""
    first = arrays[0]
    if not isinstance(first, np.ndarray) or type(first) not in _ARRAY_TYPES:
        return None
    if first.dtype.char not in "efd" or not 0 < first.nbytes < runs.SMALL:
        return None
    if isinstance(arrays, np.ndarray) and arrays.dtype == first.dtype:
        return arrays
    if not set(map(type, arrays)) <= _ARRAY_TYPES:
        return None
    if any(len(set(map(attrgetter(name), arrays))) > 1 for name in ("shape", "dtype")):
        return None
    return np.array(list(arrays))


def _slots(buffer: bytes | np.ndarray, width: int) -> np.ndarray:
    """A view whose item i is the `width` bytes from byte i."""
    return np.ndarray(len(buffer) - width + 1, f"V{width}", buffer, 0, (1,))


def as_run(keys: bytes, layout: Layout, header: bytes, block: np.ndarray) -> StoredRun:
    """Each packed key, a space, the header, and the key's item of `block`."""
    values = np.ascontiguousarray(block, layout.codec.dtype)
    sizes, nbytes = key_sizes(keys), values[0].nbytes
    key_starts = np.cumsum(sizes + 1) - (sizes + 1)
    starts = key_starts + np.arange(len(sizes)) * layout.nbytes
    data = np.empty(len(keys) + len(sizes) * layout.nbytes, np.uint8)
    for size in np.flatnonzero(np.bincount(sizes)).tolist():
        chosen = sizes == size
        _slots(data, size)[starts[chosen]] = _slots(keys, size)[key_starts[chosen]]
    _slots(data, 1 + len(header))[starts + sizes] = np.void(b" " + header)
    _slots(data, nbytes)[starts + sizes + 1 + len(header)] = values.reshape(-1).view(f"V{nbytes}")
    # A header's checksum covers its key, and these bytes hold both without the values between them.
    fronts = keys.replace(b"\0", b" " + header)
    front_starts = key_starts + np.arange(len(sizes)) * len(header)
    entries = np.zeros(len(sizes), ROW)
    entries["nbytes"], entries["rows"], entries["cols"] = layout.nbytes, layout.rows, layout.cols
    entries["key_nbytes"], entries["key_distance"] = sizes, sizes + 1
    entries["header_crc"] = Strings(fronts, front_starts, sizes + 1 + len(header)).checksums()
    hashes = Strings(keys, key_starts, sizes).checksums()
    return StoredRun(keys, hashes, entries, layout.codec, data.data)  # type: ignore[arg-type]
