"""The kernel that copies many plain records into a batch. Importing this module loads numba."""

from __future__ import annotations

from typing import Any

from ..kernels.jit import INTS, compiled
from ..kernels.vectors import CACHE_LINE, copy_bytes, prefetch

_LOOK_AHEAD = 4


@compiled(f"boolean(int64, int64, {', '.join([INTS] * 8)}, int64)")
def copy_many(
    head: int,
    cell: int,
    addresses: Any,
    nbytes: Any,
    rows: Any,
    cols: Any,
    starts: Any,
    counts: Any,
    lefts: Any,
    outs: Any,
    width: int,
) -> bool:
    """Copy `Blocks`, whose cells have `cell` bytes. False if a record is smaller than its shape says."""
    for i in range(len(addresses)):
        if head + rows[i] * cols[i] * cell > nbytes[i]:
            return False
        if i + _LOOK_AHEAD < len(addresses):
            for line in range(0, min(nbytes[i + _LOOK_AHEAD], 1024), CACHE_LINE):
                prefetch(addresses[i + _LOOK_AHEAD] + line)
        first = addresses[i] + head + (starts[i] * cols[i] + lefts[i]) * cell
        if width == cols[i]:
            copy_bytes(outs[i], first, counts[i] * width * cell)
        else:
            for row in range(counts[i]):
                copy_bytes(outs[i] + row * width * cell, first + row * cols[i] * cell, width * cell)
    return True
