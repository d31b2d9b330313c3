"""Column statistics, and the forms in which Kaldi and speech synthesis store them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .errors import UsageError

_FLOOR = 1e-20


class Scaling(NamedTuple):
    """Normalising is `(x - centre) * scale + shift`, one rounding an operation."""

    centre: np.ndarray
    scale: np.ndarray
    shift: np.ndarray


class Stats:
    """The `count` of rows, and each column's `mean`, `var` and `std` (divisor n), in float64.

    Adding two gives the statistics of all their rows.
    """

    def __init__(self, count: float, mean: Any, var: Any, cmvn: np.ndarray | None = None) -> None:
        self.count = count
        self.mean, self.var = np.array(mean, np.float64), np.array(var, np.float64)
        self._cmvn = cmvn

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(self.var)

    def __repr__(self) -> str:
        return f"<mmfeat.Stats of {self.count:,} rows and {len(self.mean)} columns>"

    def __add__(self, other: Stats) -> Stats:
        if not (self.count and other.count):
            return self if self.count else other
        if self.mean.shape != other.mean.shape:
            raise UsageError(
                f"statistics of {len(self.mean)} and of {len(other.mean)} columns cannot be added"
            )
        share, gap = other.count / (self.count + other.count), other.mean - self.mean
        var = self.var + share * (other.var - self.var) + share * (1 - share) * gap * gap
        return Stats(self.count + other.count, self.mean + share * gap, var)

    def pinned(self, columns: Iterable[int]) -> Stats:
        """A copy that leaves these columns as they are, such as a voiced flag."""
        columns = list(columns)
        if not all(-len(self.mean) <= column < len(self.mean) for column in columns):
            raise UsageError(f"cannot pin columns {columns} of statistics that have {len(self.mean)}")
        pinned = Stats(self.count, self.mean, self.var)
        pinned.mean[columns], pinned.var[columns] = 0, 1
        return pinned

    @classmethod
    def from_cmvn(cls, matrix: Any, *, is_rounded: bool = False) -> Stats:
        """From Kaldi's 2 x (D + 1) matrix. Normalising with the result gives `apply-cmvn`'s very bits.

        `is_rounded` says that float64 sums have only seven good digits, as in the text that Kaldi writes.
        """
        cmvn = np.array(matrix)
        if cmvn.dtype.kind not in "fiu" or cmvn.ndim != 2 or len(cmvn) not in (1, 2) or cmvn.shape[1] < 2:
            raise UsageError(
                f"CMVN statistics are a 2 x (D + 1) matrix, not {cmvn.dtype} of shape {cmvn.shape}"
            )
        noise = 2.0**-20 if is_rounded or cmvn.itemsize < 8 else 2.0**-44
        cmvn = cmvn.astype(np.float64)
        count = float(cmvn[0, -1])
        if not count >= 1:
            raise UsageError(
                f"the CMVN statistics count {count} frames, and at least one is needed; "
                "a mean and a variance are given as Stats(count, mean, var)"
            )
        mean = cmvn[0, :-1] / count
        var = cmvn[1, :-1] / count - mean * mean if len(cmvn) == 2 else np.full_like(mean, np.nan)
        # What a constant column leaves here is rounding: of the sums, or of Kaldi's float32 squares.
        tolerance = np.maximum(noise * mean * mean, _FLOOR)
        with np.errstate(over="ignore"):
            rounding = mean.astype(np.float32) ** 2 - mean * mean
        var[(var <= tolerance) | (abs(var - rounding) <= tolerance)] = 0
        return cls(int(count) if count.is_integer() else count, mean, var, cmvn)

    def to_cmvn(self) -> np.ndarray:
        """As Kaldi's 2 x (D + 1) float64 matrix of sums, sums of squares and the count."""
        if self._cmvn is not None:
            return self._cmvn.copy()
        return self.count * np.array([[*self.mean, 1], [*(self.var + self.mean**2), 0]])

    @classmethod
    def from_tts(cls, arrays: Mapping[str, Any], column: str) -> Stats:
        """From `mean_<column>` and `stddev_<column>` of an npz, which stores no count."""
        for name in f"mean_{column}", f"stddev_{column}":
            if name not in arrays:
                raise UsageError(f"the statistics have no {name}, only {', '.join(arrays)}")
        std = np.array(arrays[f"stddev_{column}"], np.float64)
        return cls(1, arrays[f"mean_{column}"], np.where(std < 2 * _FLOOR, 0, std * std))

    def to_tts(self, column: str) -> dict[str, np.ndarray]:
        """The two arrays for such an npz. A constant column gets a deviation of 1, so it is only centred."""
        return {f"mean_{column}": self.mean, f"stddev_{column}": np.where(self.var > 0, self.std, 1)}

    def denormalize(self, values: Any, *, variance: bool) -> np.ndarray:
        """Undo `Store.normalized` with the same `variance`, as a model's output needs. Gives a new array."""
        array = np.asarray(values)
        # A wave of one channel has no axis of columns.
        if array.shape[-1:] != self.mean.shape and not (array.ndim == 1 and len(self.mean) == 1):
            raise UsageError(
                f"the values have the shape {array.shape}, and the statistics {len(self.mean)} columns"
            )
        centre, scale, _ = self.scaling(variance, np.dtype(np.float64))
        return (array / scale + centre).astype(np.float64 if array.dtype == np.float64 else np.float32)

    def scaling(self, variance: bool, dtype: np.dtype) -> Scaling:
        if (
            not self.count
            or not np.isfinite(self.mean).all()
            or (variance and not np.isfinite(self.var).all())
        ):
            raise UsageError("the statistics count no rows, hold NaN or infinity, or lack the variances")
        scale = 1 / np.sqrt(np.where(self.var > 0, self.var, 1)) if variance else np.ones_like(self.mean)
        if self._cmvn is None or dtype != np.float32:
            # Subtracting first keeps the digits of values far from zero.
            centre = self.mean.astype(dtype)
            shift = (centre - self.mean) * scale
        else:
            centre = np.zeros_like(self.mean)
            shift = (
                -(self.mean * scale) if variance else float(np.float32(-1 / self.count)) * self._cmvn[0, :-1]
            )
        return Scaling(*(np.asarray(part, dtype) for part in (centre, scale, shift)))


class GroupedStats(dict[str, Stats]):
    """`Stats` for each speaker. It remembers `by`, so that `Store.normalized` need not be told again."""

    by: Mapping[str, str] | None = None
