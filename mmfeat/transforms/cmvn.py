"""Mean and variance normalisation by statistics that are global, or of each speaker or utterance."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import kernels
from ..errors import MissingKeyError, UsageError, option
from ..moments import Scaling, Stats
from ..outputs import read_array
from ..record import Readable
from .base import Transform, Transformed

_MAX_CACHED_BYTES = 32 << 20
# Narrow rows are normalised so many at a time, which makes the kernel's loop long enough for vectors.
_ROWS_AT_ONCE, _NARROW = 16, 256
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def _as_stats(given: Stats | np.ndarray) -> Stats:
    return given if isinstance(given, Stats) else Stats.from_cmvn(given)


def stored_stats(record: Readable) -> Stats:
    """The statistics in a record. Kaldi's are doubles, so text gives all its digits."""
    if not (record.stored.codec.is_text and record.is_array):
        return Stats.from_cmvn(record.read(0, record.length))
    sums = read_array(record, dtype=np.float64)
    return Stats.from_cmvn(sums, is_rounded=all(float(f"{value:.7g}") == value for value in sums.flat))


class _Normalized(Transformed):
    """A record with the coefficients for its columns."""

    def __init__(self, input: Readable, dtype: np.dtype, scaling: Scaling, *, is_one_row: bool) -> None:
        super().__init__(input, input.shape, dtype)
        self.input_dtype, self._scaling, self._is_one_row = dtype, scaling, is_one_row

    def compute(self, values: np.ndarray, first: int, start: int, stop: int) -> np.ndarray:
        if values.size:
            scaling = (
                (part[start:] for part in self._scaling) if self._is_one_row and start else self._scaling
            )
            kernels.load("moments").rescale(values.reshape(-1), *scaling)
        return values


class CMVN(Transform):
    """What `Store.normalized` applies. Columns are the last axis, or a wave's channels. A vector is one row."""

    def __init__(self, stats: Any, variance: bool, by: Mapping[str, str] | None) -> None:
        self._grouped = isinstance(stats, Mapping)
        if by is not None and not self._grouped:
            raise UsageError(f"these statistics are global, so {option('by')} has nothing to choose from")
        self._stats: Any = stats if self._grouped else _as_stats(stats)
        self._variance = variance
        self._by = getattr(stats, "by", None) if by is None else by
        self._scalings: dict[tuple[str | None, int], tuple[int, Scaling]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return CMVN, (self._stats, self._variance, self._by)

    def _group_of(self, key: str) -> str | None:
        if not self._grouped or self._by is None:
            return key if self._grouped else None
        if (speaker := self._by.get(key)) is None:
            raise MissingKeyError(f"{key!r} cannot be normalised: {option('by')} gives it no speaker")
        return str(speaker)

    def _stats_of(self, key: str, group: str | None) -> Stats:
        if not self._grouped:
            return self._stats
        if group not in self._stats:
            whose = (
                f"its speaker {group!r}"
                if self._by is not None
                else f"it; for speakers' statistics pass {option('by')}"
            )
            raise MissingKeyError(f"{key!r} cannot be normalised: there are no statistics for {whose}")
        if hasattr(self._stats, "record"):  # A store.
            return stored_stats(self._stats.record(group))
        return _as_stats(self._stats[group])

    def _scaling(self, key: str, dtype: np.dtype) -> tuple[int, Scaling]:
        """The number of columns, and their coefficients."""
        group = self._group_of(key)
        if (cached := self._scalings.get((group, dtype.itemsize))) is None:
            scaling = self._stats_of(key, group).scaling(self._variance, dtype)
            width = len(scaling.scale)
            scaling = Scaling(*(np.tile(part, _ROWS_AT_ONCE if width < _NARROW else 1) for part in scaling))
            if len(self._scalings) * len(scaling) * scaling.scale.nbytes > _MAX_CACHED_BYTES:
                self._scalings.clear()
            cached = self._scalings[group, dtype.itemsize] = width, scaling
        return cached

    def apply(self, record: Readable) -> Readable:
        stored, shape = record.dtype, record.shape
        if stored.kind not in "biuf":
            raise UsageError(f"{record.key!r} has the dtype {stored}, so it cannot be normalised")
        dtype = _FLOAT64 if stored.kind == "f" and stored.itemsize > 4 else _FLOAT32
        width, scaling = self._scaling(record.key, dtype)
        is_mono = len(shape) == 1 and record.stored.codec.is_audio
        if not shape or (shape[0] and (1 if is_mono else shape[-1]) != width):
            raise UsageError(
                f"{record.key!r} has the shape {shape}, but the statistics are of {width} columns"
            )
        return _Normalized(record, dtype, scaling, is_one_row=len(shape) == 1 and not is_mono)
