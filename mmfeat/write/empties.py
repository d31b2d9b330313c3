"""Giving an empty list, which has no dtype and no rank, the kind of the record before it."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..errors import warn
from ..formats.codec import Codec

# A resumed text archive of one-frame alignments reads as scalars.
_EMPTY = {"ints": np.empty(0, np.int32), "int": np.empty(0, np.int32), "matrix": np.empty((0, 0), np.float32)}


class Empties:
    """Kaldi's programs abort at a record of another kind, even an empty one."""

    def __init__(self, path: str) -> None:
        self._path = path
        self.codec: Codec | None = None
        """That of the latest record. A writer calls `follow` when it changes."""
        self._guessed: str | None = None

    def typed(self, key: str, value: Any) -> Any:
        if not isinstance(value, list | tuple | range) or value:
            return value
        if self.codec is None:  # A record cannot wait for the next one, so it is real, as it is to NumPy.
            self._guessed = key
            return value
        return _EMPTY.get(self.codec.kind, value)

    def follow(self, codec: Codec) -> None:
        self.codec = codec
        if self._guessed is not None and codec.kind in _EMPTY:
            key, self._guessed = self._guessed, None
            instead = "np.empty((0, 0), 'float32')" if codec.kind == "matrix" else "np.empty(0, 'int32')"
            warn(
                f"{self._path}: {key!r} is an empty list that came first, so it was written as a vector of "
                f"reals; Kaldi may refuse that among these records, so write {instead} instead"
            )
