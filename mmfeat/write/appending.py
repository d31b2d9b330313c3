"""The one place where records become the bytes of an output: for `Writer`, the drop-in and ``mmfeat cat``."""

from __future__ import annotations

import io
import os
from collections.abc import Sequence
from typing import IO

import numpy as np

from ..atomic import NewFile
from ..formats.codec import Layout

Piece = bytes | bytearray | memoryview | np.ndarray
"""A part of a record's bytes. An array is contiguous."""

# One write of a copy that is still in the processor's cache is quicker than several.
_JOIN_BELOW = 1 << 20
_JOIN_BELOW_IF_BUFFERED = 1 << 14


class Appender:
    """Adds to the end of a binary file, and counts the bytes.

    An unbuffered file gets one system call for each append, so a killed process loses nothing that returned.
    """

    def __init__(self, file: IO[bytes], size: int = 0) -> None:
        self.file = file
        self.size = size
        self.is_torn = False
        self._is_raw = isinstance(file, io.FileIO)
        # Only our own files are known to have a large buffer, which joins the pieces itself.
        self._join_below = _JOIN_BELOW_IF_BUFFERED if isinstance(file, NewFile) else _JOIN_BELOW

    def append(self, pieces: Sequence[Piece], nbytes: int) -> None:
        """If this fails, `size` is as it was and the file `is_torn`: a part of the bytes may be in it."""
        self.is_torn = True
        if self._is_raw:
            done = os.writev(self.file.fileno(), pieces)  # type: ignore[arg-type]
            if done < nbytes:
                rest = memoryview(b"".join(pieces))[done:]  # type: ignore[arg-type]
                while rest:
                    rest = rest[os.write(self.file.fileno(), rest) :]
        elif nbytes < self._join_below:
            self.file.write(b"".join(pieces))  # type: ignore[arg-type]
        else:
            self.file.writelines(pieces)  # type: ignore[arg-type]
        self.size += nbytes
        self.is_torn = False

    def append_record(self, key: bytes, layout: Layout, pieces: Sequence[Piece]) -> int:
        """Add a record of a Kaldi archive after its key, and give the offset that an scp would state."""
        offset = self.size + len(key) + 1
        self.append((key + b" ", *pieces), len(key) + 1 + layout.nbytes)
        return offset
