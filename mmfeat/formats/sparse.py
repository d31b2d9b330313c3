"""The value of a sparse matrix, a sparse vector or a posterior."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..errors import UsageError, require


class Sparse:
    """Compressed sparse rows: row i has `data[indptr[i]:indptr[i + 1]]` at the same span of `indices`.

    Within a row of a posterior, ids may be unsorted or repeated; repeats add up. A posterior stores no
    width, so its shape has one column more than its largest id. A sparse vector has one row and a 1-D shape.
    """

    __slots__ = ("data", "indices", "indptr", "shape")

    def __init__(
        self, indptr: np.ndarray, indices: np.ndarray, data: np.ndarray, shape: tuple[int, ...]
    ) -> None:
        self.indptr, self.indices, self.data, self.shape = indptr, indices, data, shape
        for array in indptr, indices, data:
            array.setflags(write=False)

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<Sparse {self.shape}, {len(self.data)} stored values>"

    def rows(self, start: int, stop: int) -> Any:
        """Rows `start` to `stop`: sparse again for a matrix, dense for part of a vector."""
        if stop - start == len(self):
            return self
        if len(self.shape) == 1:
            return self.toarray()[start:stop]
        low, high = self.indptr[start], self.indptr[stop]
        shape = (stop - start, self.shape[1])
        return Sparse(self.indptr[start : stop + 1] - low, self.indices[low:high], self.data[low:high], shape)

    def __getitem__(self, index: Any) -> Any:
        """NumPy indexing of the dense form."""
        return self.toarray()[index]

    def toarray(self, width: int | None = None) -> np.ndarray:
        """A new dense array, with `width` columns if more than `shape` has are wanted."""
        if width is None:
            width = self.shape[-1]
        if width < self.shape[-1]:
            raise UsageError(f"width={width} is less than this value's {self.shape[-1]} columns")
        dense = np.zeros((len(self.indptr) - 1, width), self.dtype)
        np.add.at(dense, (np.repeat(np.arange(len(dense)), np.diff(self.indptr)), self.indices), self.data)
        return dense.reshape(*self.shape[:-1], width)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.toarray(), dtype)

    def to_scipy(self) -> Any:
        """A `scipy.sparse.csr_array` with its own copy of the data."""
        arrays, shape = (self.data, self.indices, self.indptr), (len(self.indptr) - 1, self.shape[-1])
        return require("scipy.sparse", "test").csr_array(arrays, shape, copy=True)
