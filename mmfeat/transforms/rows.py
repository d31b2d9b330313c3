"""Transforms that keep some of the rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..errors import MissingKeyError, UsageError
from ..record import Readable, Value, whole_copy
from .base import Records, Transform, Transformed, is_store, rows_shape, whole_number
from .tables import TableOrPath, as_table


class Select(Transform):
    """Keep the rows where the key's vector in `masks` is not 0, as ``select-voiced-frames`` does.

    `masks` is a store, a mapping or a path, such as ``vad.scp``. A record with no such row becomes empty.
    """

    def __init__(self, masks: TableOrPath) -> None:
        self._masks: Any = masks

    def bind(self, input: Records) -> Select:
        return Select(as_table(self._masks, input))

    def tables(self) -> tuple[object, ...]:
        return (self._masks,)

    def _mask(self, key: str, rows: int) -> np.ndarray:
        if is_store(masks := self._masks):  # By position: a view costs more than so few values.
            return _checked(key, whole_copy(masks.record(key)), rows)
        if key not in masks:
            raise MissingKeyError(f"{key!r} has no mask in the table of Select")
        return _checked(key, masks[key], rows)

    def apply(self, record: Readable) -> Readable:
        shape = rows_shape(record, self)
        # NumPy finds the true values of booleans many times faster than those of reals.
        return _Selected(record, shape, self._mask(record.key, shape[0]).astype(bool).nonzero()[0])

    def lengths(self, input: Records) -> np.ndarray:
        if is_store(masks := self._masks):  # In one pass, with many requests in flight.
            found = map(_checked, input, masks.subset(input).read_each(whole_copy), input.lengths)
        else:
            found = map(self._mask, input, input.lengths)
        return np.fromiter(map(np.count_nonzero, found), np.int64, len(input))


def _checked(key: str, given: Value, rows: int) -> np.ndarray:
    mask = np.asarray(given)
    if mask.shape != (rows,) or mask.dtype.kind not in "biuf":
        raise UsageError(
            f"{key!r} has {rows} rows, so Select needs a mask of {rows} numbers, "
            f"not {mask.dtype} of shape {mask.shape}"
        )
    return mask


class _Selected(Transformed):
    """A record under `Select`."""

    def __init__(self, input: Readable, shape: tuple[int, ...], kept: np.ndarray) -> None:
        dtype = input.dtype
        super().__init__(input, (len(kept), *shape[1:]), dtype if dtype.isnative else dtype.newbyteorder("="))
        self._kept = kept

    def compute(self, out: np.ndarray, start: int) -> None:
        kept = self._kept[start : start + len(out)]
        first = int(kept[0])
        # Only with "clip" does NumPy write straight into `out`.
        self.input_rows(first, int(kept[-1]) + 1, self.dtype).take(kept - first, 0, out, "clip")


class Subsample(Transform):
    """Keep every `n`th row from row `offset` on, as ``subsample-feats`` does."""

    def __init__(self, n: int, offset: int = 0) -> None:
        self.n, self.offset = whole_number("n", n, 1), whole_number("offset", offset, 0)

    def apply(self, record: Readable) -> Readable:
        return _Subsampled(record, self)

    def lengths(self, input: Records) -> np.ndarray:
        return np.maximum(input.lengths - self.offset + self.n - 1, 0) // self.n


class _Subsampled(Transformed):
    """A record under `Subsample`."""

    def __init__(self, input: Readable, transform: Subsample) -> None:
        shape = rows_shape(input, transform)
        self._kept = range(transform.offset, shape[0], transform.n)
        super().__init__(input, (len(self._kept), *shape[1:]), input.dtype.newbyteorder("="))

    def meta(self) -> dict[str, Any]:
        meta, step = super().meta(), self._kept.step
        if "period" in meta:
            meta["period"] *= step
        if rate := meta.get("rate"):
            meta["rate"] = rate / step if rate % step else rate // step
        meta.pop("rates", None)
        return meta

    def compute(self, out: np.ndarray, start: int) -> None:
        kept = self._kept[start : start + len(out)]
        out[...] = self.input_rows(kept[0], kept[-1] + 1, self.dtype)[:: kept.step]
