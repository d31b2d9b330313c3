"""What a transform is: its output's shape, which input rows some output rows need, and how to compute them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Protocol, TypeGuard, TypeVar

import numpy as np

from ..errors import Error, UsageError
from ..record import Readable, Record, Value, frozen

if TYPE_CHECKING:
    from ..options import Options, Path

Result = TypeVar("Result")

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


class Records(Protocol):
    """As much of a store as a transform needs."""

    @property
    def lengths(self) -> np.ndarray: ...
    @property
    def name(self) -> str: ...
    @property
    def options(self) -> Options: ...
    @property
    def runs_commands(self) -> bool: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[str]: ...
    def __contains__(self, key: object) -> bool: ...
    def __getitem__(self, key: str) -> Value: ...
    def get(self, key: str) -> Value: ...
    def key_at(self, position: int) -> str: ...
    def subset(self, keys: Iterable[str] | np.ndarray) -> Records: ...
    def without_selection(self) -> Records: ...
    def record(self, key: str, keep: bool = False) -> Readable: ...
    def read_each(
        self, read: Callable[[Readable], Result], on_error: Callable[[int, str, Error], Result] | None = None
    ) -> Iterator[Result]: ...
    def open_table(self, path: Path, format: str | None = None) -> Records: ...
    def only_record(self) -> Readable | None: ...
    def release(self) -> None: ...


class OpensTables(Protocol):
    """Features, in a store or from a pipe, whose options also serve for their side tables."""

    @property
    def options(self) -> Options: ...
    def open_table(self, path: Path, format: str | None = None) -> Records: ...


def is_store(table: object) -> TypeGuard[Records]:
    return hasattr(table, "read_each")


class Transform:
    """A step between a store's records and its reader. It must be picklable, and safe to share between threads.

    In each method, `input` is the store as it is before this step.
    """

    @property
    def name(self) -> str:
        """What messages call it."""
        return type(self).__name__

    def bind(self, input: Records) -> Transform:
        """The transform to use on this store, with the paths that it was given opened. `Store.map` calls it."""
        return self

    def apply(self, record: Readable) -> Readable:
        """The transformed record, usually a `Transformed`. It checks what it can, and reads as little as it can."""
        raise NotImplementedError

    def lengths(self, input: Records) -> np.ndarray:
        """The rows that each record has afterwards."""
        return input.lengths

    def check(self, input: Records) -> None:
        """Raise now what `apply` would raise later for some key, if that can be told without reading features."""

    def prefetch(self, input: Records) -> None:
        """Start fetching any large data that it will read for these records, besides the records themselves."""

    def tables(self) -> tuple[object, ...]:
        """What it reads besides its input. Closing the store lets go of the files of any stores among them."""
        return ()

    def _lengths_one_by_one(self, input: Records) -> np.ndarray:
        return np.fromiter(input.read_each(lambda record: self.apply(record).length), np.int64, len(input))


class Transformed:
    """One record under one transform. A subclass gives `compute`."""

    is_array = True

    def __init__(self, input: Readable, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.input, self.key, self.shape, self.dtype = input, input.key, shape, dtype
        self.length = shape[0] if shape else 1

    @property
    def stored(self) -> Record:
        return self.input.stored

    @property
    def is_audio(self) -> bool:
        return self.input.is_audio and self.shape[1:] == self.input.shape[1:]

    def meta(self) -> dict[str, Any]:
        meta = self.input.meta()
        if not self.is_audio:
            meta.pop("rate", None)
        if self.shape[1:] != self.input.shape[1:]:  # HTK's kind says what the columns are.
            meta.pop("kind", None)
        return meta

    def compute(self, out: np.ndarray, start: int) -> None:
        """Fill `out` with the rows from `start` on. It is in C order, of this record's dtype, and not empty."""
        raise NotImplementedError

    def input_rows(self, first: int, last: int, dtype: np.dtype) -> np.ndarray:
        """A new array with the input's rows from `first` to `last`."""
        values = np.empty((last - first, *self.input.shape[1:]), dtype)
        self.input.fill(values, first)
        return values

    def read(self, start: int, stop: int, copy: bool = False) -> Value:
        out = np.empty((stop - start, *self.shape[1:]), self.dtype)
        if out.size:
            self.compute(out, start)
        if not self.shape:
            out = out.reshape(())
        return out if copy else frozen(out)

    def fill(self, out: np.ndarray, start: int) -> None:
        if out.dtype != self.dtype:
            np.copyto(out, self.read(start, start + len(out), True), "same_kind")
        elif out.size:
            self.compute(out, start)


class Computed(Transformed):
    """A result that had to be computed whole."""

    def __init__(self, input: Readable, values: np.ndarray) -> None:
        super().__init__(input, values.shape, values.dtype.newbyteorder("="))
        self._rows = values.reshape(self.length, *values.shape[1:])

    def compute(self, out: np.ndarray, start: int) -> None:
        out[...] = self._rows[start : start + len(out)]


def real_dtype(record: Readable, transform: Transform) -> np.dtype:
    """The dtype to compute a record in: float32, unless it is stored in more bits."""
    dtype = record.dtype
    if dtype.kind == "f" and record.is_array:
        return FLOAT64 if dtype.itemsize > 4 else FLOAT32
    if dtype.kind not in "biu":
        raise UsageError(f"{record.key!r} has the dtype {dtype}, and {transform.name} needs numbers")
    return FLOAT32


def matrix_shape(record: Readable, transform: Transform) -> tuple[int, ...]:
    if len(shape := record.shape) != 2:
        raise UsageError(f"{record.key!r} has the shape {shape}, and {transform.name} needs a matrix")
    return shape


def rows_shape(record: Readable, transform: Transform) -> tuple[int, ...]:
    if not ((shape := record.shape) and record.is_array):
        raise UsageError(f"{record.key!r} is not an array with rows, which {transform.name} needs")
    return shape


def whole_number(name: str, value: int, least: int) -> int:
    try:
        if (number := operator.index(value)) >= least:
            return number
    except TypeError:
        pass
    raise UsageError(f"{name}={value!r} must be a whole number, at least {least}")
