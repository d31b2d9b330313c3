"""Kaldi's bytewise order of keys."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..kernels.jit import BYTES, dual
from .table import Table


@dual(f"uint32[::1]({BYTES}, int64[::1], uint32[::1], uint32[::1])", interpret_below=8_000)
def _merge_sort(keys: Any, starts: Any, order: Any, spare: Any) -> Any:
    """Sort `order` by the NUL-ended keys at `starts`. The result is in whichever array is returned."""
    count, width = len(order), 1
    while width < count:
        for low in range(0, count, 2 * width):
            middle, high = min(low + width, count), min(low + 2 * width, count)
            # Tables are mostly sorted already, so first see whether the two runs merely join.
            left, right, at, joined = middle - 1, middle, low, middle == high
            probing = not joined
            while not joined and left < middle and right < high:
                a, b = starts[order[left]], starts[order[right]]
                while keys[a] == keys[b] and keys[a]:
                    a += 1
                    b += 1
                if probing:
                    left, probing, joined = low, False, keys[a] <= keys[b]
                    continue
                if keys[a] <= keys[b]:
                    spare[at] = order[left]
                    left += 1
                else:
                    spare[at] = order[right]
                    right += 1
                at += 1
            if joined:
                spare[low:high] = order[low:high]
            else:
                spare[at : at + middle - left] = order[left:middle]
                spare[at + middle - left : high] = order[right:high]
        order, spare = spare, order
        width *= 2
    return order


def key_order(table: Table) -> np.ndarray:
    order = np.arange(len(table), dtype=np.uint32)
    starts = table.rows["key_start"].copy()
    return np.asarray(_merge_sort(len(table), table.keys, starts, order, order.copy()))
