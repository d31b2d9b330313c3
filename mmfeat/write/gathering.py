"""Writing a rush of tiny records together, since a system call for each would take most of their time."""

from __future__ import annotations

import os
from time import monotonic
from typing import Any

import numpy as np

from ..errors import FileError
from ..formats.codec import Codec, Layout
from ..formats.kaldi import runs
from ..formats.listing import Listing
from .partial import PartialFile

# A rush is so many records with no pause between them. Any slower writer loses nothing if it is killed.
_RUSH, _PAUSE = 1000, 1e-3
_MAX_HELD = 1 << 20


class Gatherer:
    def __init__(self, partial: PartialFile, listing: Listing) -> None:
        self._partial, self._listing = partial, listing
        self._codec: Codec | None = None
        self._left = self._start = self._end = self._pid = 0
        self._due = 0.0
        self._held: list[tuple[bytes, int, Layout]] = []

    def hold(self, key: bytes, record: Layout, pieces: list[Any]) -> int | None:
        """Take an archive's record and give its offset; or flush, and leave it to the caller."""
        codec, nbytes, now = record[0], record[1], monotonic()
        if codec is not self._codec or nbytes >= runs.SMALL or now > self._due:
            self._codec, self._left = codec, _RUSH
        self._due = now + _PAUSE
        if self._left:
            self._left -= codec in runs.MATRICES
            self.flush()
            return None
        if self._end - self._start >= _MAX_HELD or not self._held:
            self.flush()
            self._start = self._end = self._partial.size
            self._pid, self._due = os.getpid(), monotonic() + _PAUSE
        offset = self._end + len(key) + 1
        # A copy, since the caller may reuse its array.
        self._held.append((b"".join((key, b" ", *pieces)), len(key), record))
        self._end = offset + nbytes
        return offset

    def flush(self) -> None:
        """If this fails, the records are still held."""
        if not self._held:
            return
        if os.getpid() != self._pid:
            raise FileError(f"{self._partial.path}: the process that forked this one is still writing it")
        entries, key_sizes, records = zip(*self._held, strict=True)
        data = b"".join(entries)
        if self._partial.size == self._start:  # Unless an interrupted flush got this far.
            self._partial.append([data], len(data))
        self._held = []
        alike = records.count(records[0]) == len(records)
        run = runs.Run(data, self._start, 0, np.array(key_sizes), records[0] if alike else list(records))
        run.add_to(self._listing)
