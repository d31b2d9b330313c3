"""Normalising rows as they are read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import MissingKeyError, UsageError
from ..formats.listing import decode_key
from ..kernels.moments import rescale
from ..moments import Scaling, Stats
from .copies import read
from .place import Place

_MAX_CACHED_BYTES = 32 << 20
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def _as_stats(given: Any) -> Stats:
    return given if isinstance(given, Stats) else Stats.from_cmvn(given)


def _apply(scaling: Scaling, values: np.ndarray) -> None:
    if values.size:
        rescale(values.reshape(-1), *scaling)


class Normalizer:
    def __init__(self, stats: Any, variance: bool, by: Mapping[str, str] | None) -> None:
        self._grouped = isinstance(stats, Mapping)
        if by is not None and not self._grouped:
            raise UsageError("these statistics are global, so by= has nothing to choose from")
        self._stats: Any = stats if self._grouped else _as_stats(stats)
        self._variance = variance
        self._by = getattr(stats, "by", None) if by is None else by
        self._scalings: dict[tuple[Any, int], tuple[int, Scaling]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Normalizer, (self._stats, self._variance, self._by)

    def dtype(self, stored: np.dtype) -> np.dtype:
        if stored.kind not in "biuf":
            raise UsageError(f"records of dtype {stored} cannot be normalised")
        return _FLOAT64 if stored.kind == "f" and stored.itemsize > 4 else _FLOAT32

    def _stats_of(self, key: str, group: Any) -> Stats:
        if not self._grouped:
            return self._stats
        if group not in self._stats:
            whose = (
                f"its speaker {group!r}" if self._by is not None else "it; for speakers' statistics pass by="
            )
            raise MissingKeyError(f"{key!r} cannot be normalised: there are no statistics for {whose}")
        return _as_stats(self._stats[group])

    def scaling(self, key: str, shape: tuple[int, ...], dtype: np.dtype) -> Scaling:
        """The coefficients for a record. A vector is one row; otherwise columns are the last axis."""
        group = None
        if self._grouped:
            if self._by is not None and key not in self._by:
                raise MissingKeyError(f"{key!r} cannot be normalised: by= gives it no speaker")
            group = key if self._by is None else str(self._by[key])
        if (cached := self._scalings.get((group, dtype.itemsize))) is None:
            scaling = self._stats_of(key, group).scaling(self._variance, dtype)
            width = len(scaling.scale)
            scaling = Scaling(*(np.tile(part, 16 if width < 256 else 1) for part in scaling))
            if len(self._scalings) * 3 * scaling.scale.nbytes > _MAX_CACHED_BYTES:
                self._scalings.clear()
            cached = self._scalings[group, dtype.itemsize] = width, scaling
        if not shape or (shape[-1] != cached[0] and shape[0]):
            raise UsageError(f"{key!r} has the shape {shape}, but the statistics are of {cached[0]} columns")
        return cached[1]

    def wrap(self, place: Place) -> NormalizedPlace:
        dtype = self.dtype(place.dtype)
        return NormalizedPlace(place, dtype, self.scaling(decode_key(place.key), place.shape, dtype))

    def unscaled(self, place: Place) -> np.ndarray:
        return read(place, 0, None, self.dtype(place.dtype), None)

    def applied(self, key: str, values: np.ndarray) -> np.ndarray:
        """A whole record, which is the caller's own and may be overwritten."""
        dtype = self.dtype(values.dtype)
        values = values.astype(dtype, copy=False)
        _apply(self.scaling(key, values.shape, dtype), values)
        return values

    def apply_each(self, scalings: list[Scaling], data: np.ndarray, starts: Any, counts: np.ndarray) -> None:
        """Normalise a batch in place, leaving its padding as it is."""
        firsts = np.broadcast_to(starts if data.ndim == 2 else 0, len(data)).tolist()
        for scaling, values, first, count in zip(scalings, data, firsts, counts.tolist(), strict=True):
            _apply(Scaling(*(part[first:] for part in scaling)) if first else scaling, values[:count])


class NormalizedPlace:
    """Stands in for a `Place`."""

    def __init__(self, place: Place, dtype: np.dtype, scaling: Scaling) -> None:
        self._place, self.dtype, self._scaling = place, dtype, scaling

    def __getattr__(self, name: str) -> Any:
        return getattr(self._place, name)

    def fill(self, out: np.ndarray, start: int, left: int = 0) -> None:
        place, scaling = self._place, self._scaling
        values = out if out.dtype == self.dtype else np.empty(out.shape, self.dtype)
        place.fill(values, start, left)
        if out.ndim == 1:
            scaling = Scaling(*(part[start:] for part in scaling))
        elif out.shape[1] < place.width:
            scaling = Scaling(*(part[left : left + out.shape[1]] for part in scaling))
        _apply(scaling, values)
        if values is not out:
            np.copyto(out, values, "same_kind")

    def block(self, start: int, stop: int, left: int, right: int) -> np.ndarray:
        out = np.empty(self._place.codec.shape(stop - start, right - left), self.dtype)
        self.fill(out, start, left)
        return out

    def values(self, start: int, stop: int) -> np.ndarray:
        return self.block(start, stop, 0, self._place.width)

    def whole(self) -> np.ndarray:
        return self.values(0, self._place.height)
