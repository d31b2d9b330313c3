"""The kernel that looks up many keys at once."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import njit
from numpy import int64, uint8, uint16, uint32

from .jit import BYTES, compiled
from .vectors import peek, prefetch

# A row of the table starts with its key's position, and ends with its key's size.
_ROW_SIZE, _KEY_NBYTES = 56, 54


def _crc_tables() -> np.ndarray:
    """Row k holds the CRC-32 remainder of each byte followed by k zero bytes."""
    remainders, tables = np.arange(256, dtype=np.int64), []
    for _ in range(4):
        for _ in range(8):
            remainders = remainders >> 1 ^ (remainders & 1) * 0xEDB88320
        tables.append(remainders)
    return np.array(tables, np.uint32)


_CRC = _crc_tables()


@njit(inline="always")
def _crc32(address: int, nbytes: int) -> int:
    """What zlib.crc32 gives, four bytes a step."""
    crc, stop = 0xFFFFFFFF, address + nbytes
    while address + 4 <= stop:
        crc ^= int64(peek(address, uint32))
        crc = int64(
            _CRC[3, crc & 255] ^ _CRC[2, crc >> 8 & 255] ^ _CRC[1, crc >> 16 & 255] ^ _CRC[0, crc >> 24]
        )
        address += 4
    for at in range(address, stop):
        crc = crc >> 8 ^ int64(_CRC[0, (crc ^ int64(peek(at, uint8))) & 255])
    return crc ^ 0xFFFFFFFF


@njit(inline="always")
def _same(left: int, right: int, nbytes: int) -> bool:
    words = nbytes & -8
    differing = 0
    for i in range(0, words, 8):
        differing |= peek(left + i, int64) ^ peek(right + i, int64)
    for i in range(words, nbytes):
        differing |= int64(peek(left + i, uint8) ^ peek(right + i, uint8))
    return differing == 0


@compiled(f"boolean({BYTES}, Array(uint32, 1, 'C', readonly=True), int64, {BYTES}, {BYTES}, int64[::1])")
def find_many(wanted: Any, slots: Any, shift: int, rows: Any, keys: Any, out: Any) -> bool:
    """Fill `out` with the rows of the NUL-ended keys in `wanted`, -1 if missing. False if they miscount.

    The table must have been validated. It goes in passes, each asking for the memory of the next, so that
    the cache misses overlap.
    """
    count = len(out)
    starts, homes = np.zeros(count + 2, int64), np.empty(count, int64)
    found = 0
    for at in range(len(wanted)):
        starts[found + 1] = at + 1
        found += wanted[at] == 0
        if found > count:
            return False
    text, table, stored = int64(wanted.ctypes.data), int64(rows.ctypes.data), int64(keys.ctypes.data)
    for i in range(count):
        homes[i] = _crc32(text + starts[i], starts[i + 1] - starts[i] - 1) >> shift
        prefetch(int64(slots.ctypes.data) + 4 * homes[i])
    for i in range(count):
        prefetch(table + _ROW_SIZE * (int64(slots[homes[i]]) - 1))
        prefetch(table + _ROW_SIZE * int64(slots[homes[i]]) - 1)
    for i in range(count):
        if slots[homes[i]]:
            prefetch(stored + peek(table + _ROW_SIZE * (int64(slots[homes[i]]) - 1), int64))
    for i in range(count):
        slot, nbytes = homes[i], starts[i + 1] - starts[i] - 1
        while slots[slot]:
            row = table + _ROW_SIZE * (int64(slots[slot]) - 1)
            if peek(row + _KEY_NBYTES, uint16) == nbytes and _same(
                stored + peek(row, int64), text + starts[i], nbytes
            ):
                break
            slot += 1
        out[i] = int64(slots[slot]) - 1
    return found == count
