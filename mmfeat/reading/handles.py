"""A record that has not been read: an array-like to slice, and a description."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..formats.listing import decode_key
from .copies import read_whole
from .slicing import select


class _Handle:
    def __init__(self, place: Any) -> None:
        self._place = place

    @property
    def key(self) -> str:
        return decode_key(self._place.key)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._place.shape

    @property
    def dtype(self) -> np.dtype:
        return self._place.dtype


class Info(_Handle):
    """What `Store.info` gives."""

    @property
    def codec(self) -> str:
        """The record's encoding, such as ``FM``, ``CM2`` or ``npz``."""
        return self._place.codec.name

    @property
    def path(self) -> str:
        return self._place.source.path

    @property
    def offset(self) -> int:
        """Where the record's header starts, as in an scp. Inside gzip it counts inflated bytes."""
        return self._place.offset

    @property
    def nbytes(self) -> int:
        """The stored size, from `offset` on."""
        return self._place.nbytes

    @property
    def meta(self) -> dict[str, Any]:
        """A wave's `rate`, an FEC file's `rates`, an HTK file's `period` and `kind`. Read on access."""
        return self._place.meta()

    def __repr__(self) -> str:
        fields = ("key", "shape", "dtype", "codec", "path", "offset", "nbytes")
        return f"Info({', '.join(f'{name}={getattr(self, name)!r}' for name in fields)})"


class LazyArray(_Handle):
    """Indexing it reads only what the index needs. It pickles as its store and key."""

    def __init__(self, place: Any, store: Any) -> None:
        super().__init__(place)
        self._store = store

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self._store).lazy, (self._store, self.key)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self._place.height

    def __getitem__(self, index: Any) -> Any:
        return select(self._place, index if type(index) is tuple else (index,))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy:
            return np.asarray(read_whole(self._place), dtype)
        return np.asarray(select(self._place, ()), dtype)

    def __repr__(self) -> str:
        return f"<LazyArray {self.key!r}: {self.shape} {self.dtype}>"
