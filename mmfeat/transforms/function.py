"""A user's plain function as a transform."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

import numpy as np

from ..errors import UsageError
from ..record import Readable, Value, whole_copy
from .base import Computed, Records, Transform


def _has_rows(record: Readable) -> bool:
    return record.is_array and bool(record.shape)


class Function(Transform):
    """Calls `function(key, value)` with a whole record. An array must keep its number of rows."""

    def __init__(self, function: Callable[[str, Value], Value]) -> None:
        self._function = function
        # Records may be read on threads that the user never asked for, so calls take turns. Each process
        # has a lock of its own, since a fork may copy one that is held.
        self._locks: dict[int, threading.RLock] = {}

    @property
    def name(self) -> str:
        return getattr(self._function, "__name__", type(self._function).__name__)

    def __reduce__(self) -> tuple[object, ...]:
        return Function, (self._function,)

    def lengths(self, input: Records) -> np.ndarray:
        if len(input) and not _has_rows(input.record(input.key_at(0))):
            return self._lengths_one_by_one(input)
        return input.lengths

    def apply(self, record: Readable) -> Readable:
        value = whole_copy(record)
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            try:
                returned = self._function(record.key, value)
            except StopIteration as error:  # The caller's loop would take it for the end of the data.
                raise UsageError(f"{self.name} raised StopIteration for {record.key!r}") from error
            try:  # A copy, since the function may use its result's memory again.
                result = np.asarray(returned).copy()
            except (ValueError, TypeError, RuntimeError) as error:
                raise UsageError(f"{self.name} gave no array for {record.key!r}: {error}") from None
        if isinstance(returned, list | tuple) and not result.size:
            # NumPy makes an empty list float64, which would turn the labels beside it into reals.
            result = result.astype(record.dtype if record.is_array else np.int64)
        if result.dtype.kind not in "biufc":
            raise UsageError(
                f"{self.name} gave {type(returned).__name__} for {record.key!r}, and must give an array of numbers"
            )
        if _has_rows(record) and result.shape[:1] != (record.length,):
            raise UsageError(
                f"{self.name} gave the shape {result.shape} for {record.key!r}, which has {record.length} rows; "
                "a function must keep the rows, and Select and Subsample can drop some"
            )
        return Computed(record, result)
