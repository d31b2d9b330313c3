"""Mean and variance normalisation by statistics that are global, or of each speaker or utterance."""

from __future__ import annotations

import numpy as np

from .. import kernels
from ..errors import MissingKeyError, UsageError
from ..moments import Scaling, Stats
from ..record import Readable
from .base import Computed, OpensTables, Records, Transform, Transformed, is_store, real_dtype
from .statistics import as_stats, load, stored_stats
from .tables import PerKey, TableOrPath, as_table

_MAX_CACHED_BYTES = 32 << 20
# Narrow rows are normalised so many at a time, which makes the kernel's loop long enough for vectors.
_ROWS_AT_ONCE, _NARROW = 16, 256


class _Normalized(Transformed):
    """A record with the coefficients for its columns."""

    def __init__(self, input: Readable, dtype: np.dtype, scaling: Scaling, *, is_one_row: bool) -> None:
        super().__init__(input, input.shape, dtype)
        self._scaling, self._is_one_row = scaling, is_one_row

    def compute(self, out: np.ndarray, start: int) -> None:
        self.input.fill(out, start)
        scaling = (part[start:] for part in self._scaling) if self._is_one_row and start else self._scaling
        kernels.load("moments").rescale(out.reshape(-1), *scaling)


class CMVN(Transform):
    """What `Store.normalized` applies. Columns are the last axis, or a wave's channels. A vector is one row."""

    def __init__(self, stats: PerKey, variance: bool) -> None:
        self._stats, self._variance = stats, variance
        self._scalings: dict[tuple[str | None, int], tuple[int, Scaling]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return CMVN, (self._stats, self._variance)

    def tables(self) -> tuple[object, ...]:
        return self._stats.tables()

    def check(self, input: Records) -> None:
        try:
            self._stats.check(input)
        except MissingKeyError:  # Empty records need no statistics. Finding them may take a pass.
            self._stats.check(input.subset(input.lengths > 0))

    def _stats_of(self, key: str, group: str | None) -> Stats:
        if group is None or not is_store(table := self._stats.values):
            return as_stats(self._stats.value(key, group))
        self._stats.require(key, group)
        return stored_stats(table.record(group))

    def _scaling(self, key: str, dtype: np.dtype) -> tuple[int, Scaling]:
        """The number of columns, and their coefficients."""
        group = self._stats.group_of(key)
        if (cached := self._scalings.get((group, dtype.itemsize))) is None:
            scaling = self._stats_of(key, group).scaling(self._variance, dtype)
            width = len(scaling.scale)
            scaling = Scaling(*(np.tile(part, _ROWS_AT_ONCE if width < _NARROW else 1) for part in scaling))
            if len(self._scalings) * len(scaling) * scaling.scale.nbytes > _MAX_CACHED_BYTES:
                self._scalings.clear()
            cached = self._scalings[group, dtype.itemsize] = width, scaling
        return cached

    def apply(self, record: Readable) -> Readable:
        shape, dtype = record.shape, real_dtype(record, self)
        if not record.length:  # If all of its speaker's records are empty, there are no statistics.
            return Computed(record, np.empty(shape, dtype))
        width, scaling = self._scaling(record.key, dtype)
        is_mono = len(shape) == 1 and record.is_audio
        if not shape or (1 if is_mono else shape[-1]) != width:
            raise UsageError(
                f"{record.key!r} has the shape {shape}, but the statistics are of {width} columns"
            )
        return _Normalized(record, dtype, scaling, is_one_row=len(shape) == 1 and not is_mono)


def normalizer(given: object, variance: bool, by: TableOrPath | None, input: OpensTables) -> CMVN:
    """The transform for the arguments of `Store.normalized`."""
    stats = load(given, input.options, input.open_table).stats
    by = getattr(stats, "by", None) if by is None else by
    speakers = None if by is None else as_table(by, input, "token")
    return CMVN(PerKey(stats, speakers, "statistics"), variance)
