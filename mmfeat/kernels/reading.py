"""Kernels that fetch many ranges of bytes in one call, without the GIL."""

from __future__ import annotations

import time
from typing import Any

import numpy as np
from numba import types

from .jit import BYTES, INTS, compiled
from .vectors import copy_bytes, prefetch

_pread = types.ExternalFunction("pread", types.int64(types.int32, types.int64, types.int64, types.int64))
_clock_gettime = types.ExternalFunction("clock_gettime", types.int32(types.int32, types.int64))
_MONOTONIC = time.CLOCK_MONOTONIC


@compiled(f"int64({INTS}, {INTS}, {INTS}, uint8[::1], {INTS}, float64, float64)")
def read_ranges(
    fds: Any, starts: Any, sizes: Any, out: Any, positions: Any, patience: float, patience_per_byte: float
) -> int:
    """Read each range from its descriptor to its position in `out`, and give how many were read.

    It stops at a range that cannot be read, and after one that took longer than the patience, in seconds.
    """
    now, before = np.empty(2, np.int64), np.nan
    for i in range(len(starts)):
        _clock_gettime(_MONOTONIC, now.ctypes.data)
        seconds = now[0] + 1e-9 * now[1]
        if seconds - before > patience + patience_per_byte * sizes[i - 1]:
            return i
        before = seconds
        if not 0 <= positions[i] <= len(out) - sizes[i] or sizes[i] < 0:
            return i
        if _pread(fds[i], np.int64(out.ctypes.data) + positions[i], sizes[i], starts[i]) != sizes[i]:
            return i
    return len(starts)


@compiled(f"boolean({BYTES}, {INTS}, {INTS}, uint8[::1], {INTS})")
def copy_ranges(data: Any, starts: Any, sizes: Any, out: Any, positions: Any) -> bool:
    """Copy each range of `data` to its position in `out`. False if one lies outside either."""
    source, target = np.int64(data.ctypes.data), np.int64(out.ctypes.data)
    for i in range(len(starts)):
        size = sizes[i]
        if size < 0 or not (0 <= starts[i] <= len(data) - size and 0 <= positions[i] <= len(out) - size):
            return False
        prefetch(source + starts[min(i + 4, len(starts) - 1)])
        copy_bytes(target + positions[i], source + starts[i], size)
    return True
