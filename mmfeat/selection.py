"""Which rows of a table a store holds, and in what order."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from .caching import cached_property
from .indexing.table import Rows

CHUNK = 4096
"""Rows that are handled at a time wherever each becomes a Python object."""


class Selection:
    """A range or an array of distinct rows."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def __reduce__(self) -> tuple[object, ...]:
        return Selection, (self.rows,)

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def _bits(self) -> tuple[int, bytes]:
        """The lowest row, and a bit for each row from there on that says whether it is held."""
        rows = self.array()
        low, high = (int(rows.min()), int(rows.max())) if len(rows) else (0, 0)
        flags = np.zeros(high + 1 - low, bool)
        flags[rows - low] = True
        return low, np.packbits(flags, bitorder="little").tobytes()

    def __contains__(self, row: int) -> bool:
        if isinstance(self.rows, range):
            return row in self.rows
        low, bits = self._bits
        return 0 <= row - low < 8 * len(bits) and bool(bits[row - low >> 3] >> (row - low & 7) & 1)

    def holds(self, rows: np.ndarray) -> np.ndarray:
        if isinstance(self.rows, range):
            return (rows >= self.rows.start) & (rows < self.rows.stop)
        low, bits = self._bits
        at = rows - low
        held = np.frombuffer(bits, np.uint8).take(at >> 3, mode="clip") >> (at & 7) & 1
        return (at >= 0) & (at < 8 * len(bits)) & (held > 0)

    def array(self) -> np.ndarray:
        rows = self.rows
        return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows

    def take(self, positions: np.ndarray) -> np.ndarray:
        return positions + self.rows.start if isinstance(self.rows, range) else self.rows[positions]

    def chunks(self) -> Iterator[Rows]:
        return (self.rows[at : at + CHUNK] for at in range(0, len(self), CHUNK))
