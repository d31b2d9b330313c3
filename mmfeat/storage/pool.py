"""The one pool of open files. Whatever holds a descriptor, a map or gzip checkpoints enters it."""

from __future__ import annotations

import collections
import contextlib
import os
import resource
import weakref
from collections.abc import Iterator
from typing import Protocol

MAX_OPEN = 4096
_SHARE_OF_LIMIT = 4


class Holder(Protocol):
    """Something that can let go of its resources at any moment, and get them again when it needs them."""

    def release(self) -> None: ...


_holders: collections.deque[weakref.ref[Holder]] = collections.deque()
_pinned: dict[object, int] = {}
os.register_at_fork(after_in_child=_pinned.clear)


def capacity() -> int:
    """A quarter of the process's limit on descriptors, which leaves the rest to the program."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MAX_OPEN if limit == resource.RLIM_INFINITY else max(1, min(MAX_OPEN, limit // _SHARE_OF_LIMIT))


def admit(holder: Holder) -> None:
    """Note that the holder has opened something, and release those that did so longest ago."""
    _holders.append(weakref.ref(holder))
    room = capacity()
    with contextlib.suppress(IndexError):  # Another thread has just made room.
        while len(_holders) > room:
            if (oldest := _holders.popleft()()) is not None:
                oldest.release()


@contextlib.contextmanager
def pinning(count: int) -> Iterator[bool]:
    """Whether the caller may keep so many descriptors open for now, although the pool may let go of them.

    All callers together may keep as many as the pool itself does.
    """
    caller = object()
    try:
        _pinned[caller] = count
        if not (has_room := sum(_pinned.copy().values()) <= capacity()):
            _pinned[caller] = 0
        yield has_room
    finally:
        _pinned.pop(caller, None)
