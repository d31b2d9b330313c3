"""A matrix times each row."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import UsageError
from ..outputs import read_array
from ..record import Readable
from .base import FLOAT64, Computed, Records, Transform, Transformed, is_store, real_dtype
from .tables import PerKey, TableOrPath, as_table

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class Affine(Transform):
    """Multiply each row by a matrix, as ``transform-feats`` does. A vector is one row, as in ``transform-vec``.

    Parameters
    ----------
    matrix
        An array or its file, such as ``final.mat``; or a store, mapping or path with one for each key or
        speaker. If it has one column more than a row, that column is added as an offset.
    by
        Each key's speaker: a store, a mapping or the path of a ``utt2spk``.
    """

    def __init__(self, matrix: ArrayLike | TableOrPath, by: TableOrPath | None = None) -> None:
        self._matrix: Any = matrix
        self._by = by

    def bind(self, input: Records) -> Transform:
        matrix = self._matrix
        if isinstance(matrix, str | os.PathLike):
            matrix = input.open_table(matrix)
        if is_store(matrix) and (only := matrix.only_record()) is not None:
            matrix = read_array(only)
        by = None if self._by is None else as_table(self._by, input, "token")
        matrices = matrix if isinstance(matrix, Mapping) else _as_matrix(matrix)
        return _BoundAffine(PerKey(matrices, by, "matrices"))


def _as_matrix(given: ArrayLike, key: str | None = None) -> np.ndarray:
    matrix = np.asarray(given)
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        whose = "" if key is None else f" for {key!r}"
        raise UsageError(
            f"Affine needs a matrix of numbers{whose}, not {matrix.dtype} of shape {matrix.shape}"
        )
    # How BLAS rounds depends on the number of rows. In float64 that no longer shows in a float32 result.
    return matrix.astype(FLOAT64, copy=False)


def _multiply(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    width = rows.shape[-1]
    product = rows @ matrix[:, :width].T
    if matrix.shape[1] > width:
        product += matrix[:, width]
    return product


class _BoundAffine(Transform):
    """`Affine`, with its files opened."""

    name = "Affine"

    def __init__(self, matrices: PerKey) -> None:
        self._matrices = matrices

    def tables(self) -> tuple[object, ...]:
        return self._matrices.tables()

    def check(self, input: Records) -> None:
        self._matrices.check(input)

    def lengths(self, input: Records) -> np.ndarray:
        has_vectors = len(input) and len(input.record(input.key_at(0)).shape) == 1
        return self._lengths_one_by_one(input) if has_vectors else input.lengths

    def apply(self, record: Readable) -> Readable:
        key, shape, dtype = record.key, record.shape, real_dtype(record, self)
        matrix = _as_matrix(self._matrices.value(key, self._matrices.group_of(key)), key)
        # Kaldi writes every empty matrix as 0 x 0.
        if shape != (0, 0) and not (len(shape) in (1, 2) and matrix.shape[1] - shape[-1] in (0, 1)):
            raise UsageError(
                f"{key!r} has the shape {shape}, which does not fit a matrix of shape {matrix.shape}"
            )
        if len(shape) == 1:
            return Computed(record, _multiply(record.read(0, record.length, True), matrix).astype(dtype))
        return _Multiplied(record, matrix, dtype)


class _Multiplied(Transformed):
    """A record under `Affine`."""

    def __init__(self, input: Readable, matrix: np.ndarray, dtype: np.dtype) -> None:
        super().__init__(input, (input.length, len(matrix)), dtype)
        self._matrix = matrix

    def compute(self, out: np.ndarray, start: int) -> None:
        out[...] = _multiply(self.input_rows(start, start + len(out), self.dtype), self._matrix)
