"""The one place where records become the bytes of an output: for `Writer`, the drop-in and ``mmfeat cat``."""

from __future__ import annotations

import contextlib
import io
import math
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
_WRITE_BACK_STEP = 8 << 20


class Appender:
    """Adds to the end of a binary file, and counts the bytes.

    An unbuffered file gets one system call for each append, so a killed process loses nothing that returned.
    One that `will_be_synced` starts on its way to the disk as it grows, which leaves little to wait for at the end.
    """

    def __init__(self, file: IO[bytes], size: int = 0, *, will_be_synced: bool = False) -> None:
        self.file = file
        self.size = size
        self.is_torn = False
        self._write_back_at = (
            size + _WRITE_BACK_STEP if will_be_synced and hasattr(os, "posix_fadvise") else math.inf
        )
        self._is_raw = isinstance(file, io.FileIO)
        # Only our own files are known to have a large buffer, which joins the pieces itself.
        self._join_below = _JOIN_BELOW_IF_BUFFERED if isinstance(file, NewFile) else _JOIN_BELOW

    def append(self, pieces: Sequence[Piece], nbytes: int) -> None:
        """If this fails, `size` is as it was and the file `is_torn`: a part of the bytes may be in it."""
        if self.size >= self._write_back_at:
            self._start_write_back()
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

    def _start_write_back(self) -> None:
        # This advice starts to write dirty pages without waiting, and drops only those that are clean by then.
        start = int(self._write_back_at) - _WRITE_BACK_STEP
        with contextlib.suppress(OSError):  # The sync reports any trouble.
            os.posix_fadvise(self.file.fileno(), start, self.size - start, os.POSIX_FADV_DONTNEED)
        self._write_back_at = self.size + _WRITE_BACK_STEP

    def append_record(self, key: bytes, layout: Layout, pieces: Sequence[Piece]) -> int:
        """Add a record of a Kaldi archive after its key, and give the offset that an scp would state."""
        offset = self.size + len(key) + 1
        self.append((key + b" ", *pieces), len(key) + 1 + layout.nbytes)
        return offset
