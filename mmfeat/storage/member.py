"""The members of tar and zip files as sources, so that a format reads one as it reads a file."""

from __future__ import annotations

import zlib

from ..errors import Damage
from .source import Source, Window

_FIRST_STEP, _LARGEST_STEP = 1 << 10, 1 << 22


class MemberSource(Source):
    """A stretch of another source."""

    def __init__(self, parent: Source, path: str, start: int, size: int) -> None:
        self.path, self.size = path, size
        self._parent, self._start = parent, start

    def read(self, start: int, stop: int) -> bytes:
        if stop > self.size:
            raise self.overrun(stop)
        return self._parent.read(self._start + start, self._start + stop)

    def ahead(self, start: int, nbytes: int) -> Window:
        # The parent's window would run on into the next member, and parsers take its end for the file's.
        return self.peek(start, nbytes), start

    def peek(self, start: int, nbytes: int) -> bytes:
        if start + nbytes > self.size:
            nbytes = max(0, self.size - start)
        return self._parent.peek(self._start + start, nbytes)


class DeflatedSource(Source):
    """The inflated bytes of a deflate stream, for one thread. It inflates little more than it is asked for."""

    def __init__(self, deflated: Source, size: int) -> None:
        self.path, self.size = deflated.path, size
        self._deflated, self._taken = deflated, 0
        self._inflater, self._data = zlib.decompressobj(-zlib.MAX_WBITS), bytearray()

    def read(self, start: int, stop: int) -> bytes:
        if stop > self.size:
            raise self.overrun(stop)
        inflater = self._inflater
        while (lacking := stop - len(self._data)) > 0:
            if not (piece := inflater.unconsumed_tail):
                piece = self._deflated.peek(self._taken, min(max(lacking, _FIRST_STEP), _LARGEST_STEP))
                self._taken += len(piece)
            more = inflate(inflater, piece, lacking)
            if not more and (inflater.eof or not piece):
                raise Damage("inflates to fewer bytes than its zip entry gives; the file is damaged")
            self._data += more
        return bytes(self._data[start:stop])


def inflate(inflater: zlib._Decompress, data: bytes, limit: int) -> bytes:
    try:
        return inflater.decompress(data, limit)
    except zlib.error as error:
        raise Damage(f"cannot be inflated ({error}); the file is damaged") from None
