"""The members of a join, as a dataset reads them: by position, with no Python object for each record."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..batch import Request, check_pad
from ..errors import UsageError
from ..formats.listing import decode_key, encode_key
from ..joining import Column
from ..outputs import result_dtype
from ..record import whole_copy
from ..store import Store

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

IGNORED_LABEL = -100
"""The class that `cross_entropy` skips."""


class Arrays:
    """A member whose values become a tensor."""

    def __init__(self, name: str, keys: Store, ndim: int, dtype: np.dtype, *, is_audio: bool = False) -> None:
        self.name, self.key_at, self.has_rows = name, keys.key_at, ndim > 0
        self._is_real, self._ndim = dtype.kind == "f", ndim
        self.is_label = ndim < 2 and dtype.kind in "iu" and np.can_cast(dtype, np.int64) and not is_audio
        self._is_audio = is_audio

    @property
    def lengths(self) -> np.ndarray:
        raise NotImplementedError

    def is_embedding(self) -> bool:
        return self._ndim == 1 and self._is_real and not self._is_audio and not np.ptp(self.lengths)

    def dtype(self, of_reals: DTypeLike | None) -> DTypeLike | None:
        """What to read the values as. PyTorch's losses want their classes in int64."""
        return np.int64 if self.is_label else of_reals if self._is_real else None

    def batch(self, positions: np.ndarray, request: Request) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError


class _StoredArrays(Arrays):
    """The arrays of a store."""

    def __init__(self, name: str, store: Store) -> None:
        # An empty record need not have the others' dtype.
        model = next((record for record in map(store.record, store) if record.length), None)
        model = model or store.record(store.key_at(0))
        super().__init__(name, store, len(model.shape), model.dtype, is_audio=model.is_audio)
        self._store = store

    @property
    def lengths(self) -> np.ndarray:
        return self._store.lengths

    def batch(self, positions: np.ndarray, request: Request) -> tuple[np.ndarray, np.ndarray]:
        return self._store.batch_of_rows(self._store.selection.take(positions), request)


class _PackedArrays(Arrays):
    """The values of a mapping, end to end. A forked worker would copy every page of objects that it touched."""

    def __init__(self, name: str, keys: Store, arrays: Sequence[np.ndarray]) -> None:
        model = next((array for array in arrays if array.size), arrays[0])
        for position, array in enumerate(arrays):
            if array.size and (array.ndim, array.shape[1:]) != (model.ndim, model.shape[1:]):
                raise UsageError(
                    f"{keys.key_at(position)!r} has the shape {array.shape} in {name}, and others have "
                    f"{model.shape}; only the first dimension may differ"
                )
        # An empty list is float64 to NumPy, which must not make labels real.
        kept = [np.atleast_1d(array) for array in arrays if array.size or array is model]
        lengths = [len(array) if array.ndim and array.size else array.size for array in arrays]
        self._rows, self._bounds = np.concatenate(kept), np.cumsum([0, *lengths])
        super().__init__(name, keys, model.ndim, self._rows.dtype)

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self._bounds)

    def batch(self, positions: np.ndarray, request: Request) -> tuple[np.ndarray, np.ndarray]:
        dtype = result_dtype(self._rows.dtype, request.dtype)
        if not self.has_rows:
            return self._rows[positions].astype(dtype), np.ones(len(positions), np.int64)
        check_pad(request.pad, dtype)
        firsts = self._bounds[positions] + (0 if request.starts is None else np.asarray(request.starts))
        counts = self._bounds[positions + 1] - firsts
        frames = counts.max() if request.frames is None else request.frames
        out = np.full((len(positions), frames, *self._rows.shape[1:]), request.pad, dtype)
        is_filled = np.arange(frames) < counts[:, None]
        out[is_filled] = self._rows[(firsts[:, None] + np.arange(frames))[is_filled]]
        return out, np.minimum(counts, frames)


class Objects:
    """A member whose values stay in a list, such as text."""

    def __init__(self, member: Store | Column) -> None:
        self._member = member

    def batch(self, positions: np.ndarray, keys: list[str]) -> list[Any]:
        if isinstance(store := self._member, Store):
            return list(store.with_rows(store.selection.take(positions)).read_each(whole_copy))
        return [store.mapping[key] for key in keys]


class _PackedStrings(Objects):
    """The strings of a mapping, end to end."""

    def __init__(self, strings: Sequence[str]) -> None:
        encoded = list(map(encode_key, strings))
        self._text, self._bounds = b"".join(encoded), np.cumsum([0, *map(len, encoded)])

    def batch(self, positions: np.ndarray, keys: list[str]) -> list[Any]:
        spans = map(slice, self._bounds[positions].tolist(), self._bounds[positions + 1].tolist())
        return [decode_key(self._text[span]) for span in spans]


def _as_numbers(values: Sequence[Any]) -> list[np.ndarray] | None:
    try:
        arrays = list(map(np.asarray, values))
    except ValueError:  # Lists of lists that differ in length.
        return None
    return arrays if all(array.dtype.kind in "biufc" for array in arrays) else None


def field_of(name: str, member: Store | Column, keys: Store) -> Arrays | Objects:
    if not len(member):
        return Objects(member)
    if isinstance(member, Store):
        member.check()
        return _StoredArrays(name, member) if member.record(member.key_at(0)).is_array else Objects(member)
    values = [member.mapping[key] for key in keys]
    if all(isinstance(value, str) for value in values):
        return _PackedStrings(values)
    return Objects(member) if (arrays := _as_numbers(values)) is None else _PackedArrays(name, keys, arrays)
