"""Reading for a scan, which goes forward through a file and looks at a few bytes of each record."""

from __future__ import annotations

from collections.abc import Generator

from .overlap import overlapped
from .source import PAGE, Cursor, Source, Window
from .timing import WaitTimer

_PIECE = 1 << 20
_PIECES_IN_FLIGHT, _PIECES_AT_ONCE = 16, 4
# Where a request waits, it is quicker to read through a record than to skip it, up to as many bytes as
# this rate brings in that time.
_BYTES_PER_SECOND = 500e6


class Buffered(Source):
    """Many small looks share one read.

    Over cached bytes it hops from header to header, and reads more at a time while the looks follow one another.
    Once a read has waited, it reads everything in large pieces, many at once, unless the hops are longer still.
    A caller that `checks_afterwards` spares each hop a look at the file's version.
    """

    def __init__(self, source: Source, *, checks_afterwards: bool = False) -> None:
        self.path, self.size = source.path, source.size
        self.damage, self.version = source.damage, source.version
        self._source = source
        self._read = source.read_unchecked if checks_afterwards else source.read
        self._buffer, self._base = b"", 0
        self._step = PAGE
        self._timer = WaitTimer()
        self._longest_hop_to_read = 0.0
        self._pieces: Generator[bytes, None, None] | None = None

    def read(self, start: int, stop: int) -> bytes:
        if self._base <= start and stop <= self._base + len(self._buffer):
            return self._buffer[start - self._base : stop - self._base]
        return self._source.read(start, stop)

    def peek(self, start: int, nbytes: int) -> bytes:
        at = start - self._base
        if 0 <= at <= len(self._buffer) - nbytes:  # Nearly always, in a scan.
            return self._buffer[at : at + nbytes]
        return super().peek(start, nbytes)

    def check(self) -> None:
        self._source.check()

    def ahead(self, start: int, nbytes: int) -> Window:
        end, stop = self._base + len(self._buffer), start + nbytes
        if start < self._base or (stop > end and end < self.size):
            stop = stop if stop < self.size else self.size
            if self._longest_hop_to_read and self._base <= start < end + self._longest_hop_to_read:
                self._read_on(start, stop)
            else:
                self._hop(start, stop, is_near=self._base <= start <= end + PAGE)
        return self._buffer, self._base

    def _hop(self, start: int, stop: int, *, is_near: bool) -> None:
        self._pieces = None
        self._step = more = min(2 * self._step, _PIECE // 4) if is_near else PAGE
        if stop - start > 4 * more:
            more = max(more, min(stop - start, _PIECE) // 4)
        stop = stop + more if stop + more < self.size else self.size
        self._timer.start()
        self._buffer, self._base = self._read(start, stop), start
        self._longest_hop_to_read = self._timer.waited(stop - start) * _BYTES_PER_SECOND
        if self._source.is_remote:
            self._longest_hop_to_read = max(self._longest_hop_to_read, _PIECE)

    def _read_on(self, start: int, stop: int) -> None:
        source, end = self._source, self._base + len(self._buffer)
        if self._pieces is None:
            end = max(start, end)
            # The kernel overlaps the requests of one read of a few pieces, more cheaply than threads do.
            is_short = source.size - end <= _PIECES_AT_ONCE * _PIECE and not source.is_remote
            step = _PIECES_AT_ONCE * _PIECE if is_short else _PIECE
            self._pieces = overlapped(
                lambda at: source.read(at, min(source.size, at + step)),
                range(end, source.size, step),
                at_once=not is_short,
                depth=_PIECES_IN_FLIGHT,
            )
        kept = [memoryview(self._buffer)[start - self._base :]] if start < end else []
        while end < stop:
            piece = next(self._pieces)
            if end + len(piece) > start:
                kept.append(memoryview(piece))
            end += len(piece)
        # Most looks lie within one piece, which then needs no copy.
        self._buffer = piece if len(kept) == 1 else b"".join(kept)
        self._base = end - len(self._buffer)


class ReadAhead(Buffered):
    """For a reader that goes from the start to the end, a little at a time."""

    def read(self, start: int, stop: int) -> bytes:
        if stop > self.size:
            raise self.overrun(stop)
        return self.peek(start, stop - start)


def in_order(source: Source) -> Cursor:
    """A source as a file object that will be read through once."""
    return Cursor(ReadAhead(source) if source.is_remote else source)
