"""Rows of a table in a fraction of their size, for the time between a scan and the writing of its sidecar."""

from __future__ import annotations

import numpy as np


class PackedRows:
    """Each field is kept as its distance from its least value, in as few bytes as that takes.

    Neighbouring records have most of their fields in common, and those then take no room at all.
    """

    def __init__(self, rows: np.ndarray) -> None:
        self._dtype, self._count = rows.dtype, len(rows)
        self._fields: dict[str, tuple[np.integer, np.ndarray | None]] = {}
        for name in rows.dtype.names or ():
            if name != "key_start" and len(rows):  # That one follows from the keys' sizes.
                values = rows[name].copy()
                values -= (least := values.min())
                spread = values.max()
                self._fields[name] = least, values.astype(np.min_scalar_type(spread)) if spread else None

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, name: str) -> np.ndarray:
        least, distances = self._fields[name]
        return np.full(self._count, least) if distances is None else distances.astype(least.dtype) + least

    def unpacked(self) -> np.ndarray:
        rows = np.zeros(self._count, self._dtype)
        for name, (least, distances) in self._fields.items():
            rows[name] = least if distances is None else self[name]
        return rows
