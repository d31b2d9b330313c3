"""Bytes of remote objects that were fetched before they were wanted, within one budget for the process."""

from __future__ import annotations

import bisect
import collections
import os
import threading
from collections.abc import Callable, Hashable
from typing import NamedTuple

MAX_BYTES = 128 << 20
# What a piece is taken to cost beside its bytes.
_OVERHEAD = 2048


class Piece(NamedTuple):
    """A stretch of one object."""

    start: int
    stop: int
    data: Callable[[], bytes]
    """Waits for the bytes, if they are still on their way."""
    cancel: Callable[[], None] | None = None


def _start(piece: Piece) -> int:
    return piece.start


class Pieces:
    """The oldest pieces make room for new ones."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_owner: dict[Hashable, list[Piece]] = {}
        self._by_age: collections.OrderedDict[tuple[Hashable, Piece], None] = collections.OrderedDict()
        self._nbytes = 0

    def find(self, owner: Hashable, start: int, stop: int) -> Piece | None:
        with self._lock:
            pieces = self._by_owner.get(owner, [])
            at = bisect.bisect_right(pieces, start, key=_start)
            # Neighbours overlap a little, so the piece before the nearest may be the one.
            return next((piece for piece in pieces[max(0, at - 2) : at] if stop <= piece.stop), None)

    def add(self, owner: Hashable, piece: Piece) -> None:
        dropped = []
        with self._lock:
            bisect.insort(self._by_owner.setdefault(owner, []), piece, key=_start)
            self._by_age[owner, piece] = None
            self._nbytes += piece.stop - piece.start + _OVERHEAD
            while self._nbytes > MAX_BYTES:
                owner, oldest = next(iter(self._by_age))
                self._remove(owner, oldest)
                dropped.append(oldest)
        for oldest in dropped:
            if oldest.cancel is not None:
                oldest.cancel()

    def forget(self, owner: Hashable) -> None:
        with self._lock:
            for piece in list(self._by_owner.get(owner, [])):
                self._remove(owner, piece)

    def _remove(self, owner: Hashable, piece: Piece) -> None:
        del self._by_age[owner, piece]
        self._nbytes -= piece.stop - piece.start + _OVERHEAD
        self._by_owner[owner].remove(piece)
        if not self._by_owner[owner]:
            del self._by_owner[owner]


pieces = Pieces()


def _start_afresh() -> None:
    global pieces
    pieces = Pieces()


os.register_at_fork(after_in_child=_start_afresh)
