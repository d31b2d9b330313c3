"""Which rows of a table a store holds, and in what order."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from .reader import CHUNK


class Selection:
    """A range or an array of distinct rows."""

    def __init__(self, rows: range | np.ndarray) -> None:
        self.rows = rows

    def __reduce__(self) -> tuple[Any, ...]:
        return Selection, (self.rows,)

    def __len__(self) -> int:
        return len(self.rows)

    @functools.cached_property
    def _sorted(self) -> np.ndarray:
        return np.sort(self.rows)

    @functools.cached_property
    def _flags(self) -> tuple[int, bytes]:
        """The lowest row, and a bit for each row from there on."""
        low = int(self._sorted[0]) if len(self) else 0
        flags = np.zeros(int(self._sorted[-1]) + 1 - low if len(self) else 0, bool)
        flags[self._sorted - low] = True
        return low, np.packbits(flags, bitorder="little").tobytes()

    def __contains__(self, row: int) -> bool:
        if isinstance(self.rows, range):
            return row in self.rows
        low, flags = self._flags
        return 0 <= row - low < 8 * len(flags) and bool(flags[row - low >> 3] >> (row - low & 7) & 1)

    def holds(self, rows: np.ndarray) -> np.ndarray:
        if isinstance(self.rows, range):
            return (rows >= self.rows.start) & (rows < self.rows.stop)
        if not len(self):
            return np.zeros(len(rows), bool)
        return self._sorted.take(self._sorted.searchsorted(rows), mode="clip") == rows

    def array(self) -> np.ndarray:
        rows = self.rows
        return np.arange(rows.start, rows.stop) if isinstance(rows, range) else rows

    def take(self, positions: np.ndarray) -> np.ndarray:
        return positions + self.rows.start if isinstance(self.rows, range) else self.rows[positions]

    def chunks(self) -> Iterator[range | np.ndarray]:
        return (self.rows[at : at + CHUNK] for at in range(0, len(self), CHUNK))
