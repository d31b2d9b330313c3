"""A record that has not been read: an array-like to slice, and a description."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .outputs import read_array
from .record import Readable, Value
from .slicing import select
from .urls import without_credentials


class _Handle:
    """What is known of a record without reading it."""

    def __init__(self, record: Readable) -> None:
        self._record = record

    @property
    def key(self) -> str:
        return self._record.key

    @property
    def shape(self) -> tuple[int, ...]:
        return self._record.shape

    @property
    def dtype(self) -> np.dtype:
        return self._record.dtype


class Info(_Handle):
    """What `Store.info` gives."""

    @property
    def codec(self) -> str:
        """The record's encoding, such as ``FM``, ``CM2`` or ``npz``."""
        return self._record.stored.codec.name

    @property
    def path(self) -> str:
        return without_credentials(self._record.stored.source.path)

    @property
    def offset(self) -> int:
        """Where the record's header starts, as in an scp. Inside gzip it counts inflated bytes."""
        return self._record.stored.offset

    @property
    def nbytes(self) -> int:
        """The stored size, from `offset` on."""
        return self._record.stored.nbytes

    @property
    def meta(self) -> dict[str, Any]:
        """A wave's `rate`, an FEC file's `rates`, an HTK file's `period` and `kind`. Read on access."""
        return self._record.meta()

    def __repr__(self) -> str:
        fields = ("key", "shape", "dtype", "codec", "path", "offset", "nbytes")
        return f"Info({', '.join(f'{name}={getattr(self, name)!r}' for name in fields)})"


class LazyArray(_Handle):
    """Indexing it reads only what the index needs. It pickles as its store and key."""

    def __init__(self, record: Readable, make: Callable[[str], LazyArray]) -> None:
        super().__init__(record)
        self._make = make

    def __reduce__(self) -> tuple[object, ...]:
        return self._make, (self.key,)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self._record.length

    def __getitem__(self, index: Any) -> Value:
        return select(self._record, index if type(index) is tuple else (index,))

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        if copy:
            return np.asarray(read_array(self._record), dtype)
        return np.asarray(select(self._record, ()), dtype)

    def __repr__(self) -> str:
        return f"<LazyArray {self.key!r}: {self.shape} {self.dtype}>"
