"""Reading many ranges of bytes, from any number of files, into one buffer."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np

from . import pool
from .local import MANY_RANGES, open_file_of, read_until_wait
from .overlap import for_each, in_parts, overlapped
from .source import Source

MARGIN = 128
"""The zeros before the first range, so that a window which ends in any range lies inside the buffer."""

# Ranges are merged only within blocks of this size, so that a long stretch is still several requests.
_LARGEST_REQUEST = 4 << 20
_REQUESTS_PER_THREAD = 256


def first_of_each_request(
    starts: np.ndarray, stops: np.ndarray, near: int, block: int, files: np.ndarray | None
) -> np.ndarray:
    """A request goes on while the next range starts at most `near` after the last, in the same `block` of a file."""
    begins_request = np.ones(len(starts), bool)
    before, after, blocks = starts[:-1], starts[1:], starts // block
    begins_request[1:] = (after - stops[:-1] > near) | (after < before) | (blocks[1:] != blocks[:-1])
    if files is not None:
        begins_request[1:] |= files[1:] != files[:-1]
    return begins_request.nonzero()[0]


def merge_near(
    starts: np.ndarray, stops: np.ndarray, near: int, files: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The requests for some sorted ranges: the number of each request's first range, and the request's size."""
    firsts = first_of_each_request(starts, stops, near, _LARGEST_REQUEST, files)
    return firsts, np.maximum.reduceat(stops, firsts) - starts[firsts]


def gather(
    open_file: Callable[[int], Source],
    files: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    *,
    near: int,
    threads: int = 1,
    at_once: bool = False,
) -> tuple[bytearray, np.ndarray]:
    """A buffer with every range, and where each starts in it. Ranges up to `near` apart share a request."""
    order = starts.argsort()  # With the next line, several times faster than `lexsort`.
    order = order[files[order].argsort(kind="stable")]
    files, starts, stops = files[order], starts[order], stops[order]
    firsts, sizes = merge_near(starts, stops, near, files)
    files, offsets = files[firsts], starts[firsts]
    positions = np.cumsum(sizes) - sizes + MARGIN
    buffer = bytearray(int(positions[-1] + sizes[-1]))

    begins_file = (np.flatnonzero(files[1:] != files[:-1]) + 1).tolist()
    numbers, fds = files[[0, *begins_file]].tolist(), None
    # One call then reads from all the files. It holds no GIL, so threads do not take turns at it.
    if begins_file and len(files) >= MANY_RANGES and not at_once and len(numbers) <= pool.capacity():
        held = list(overlapped(lambda number: open_file_of(open_file(number)), numbers))
        if None not in held:
            fds = np.repeat([file.fd for file in held if file], np.diff([0, *begins_file, len(files)]))

    def read_of_one_file(bounds: tuple[int, int]) -> None:
        part = slice(*bounds)
        open_file(int(files[part.start])).read_many(offsets[part], sizes[part], buffer, positions[part])

    def read_part(part: slice) -> None:
        start, stop = part.start, part.stop
        if fds is not None:
            memory = np.frombuffer(buffer, np.uint8)
            start += read_until_wait(fds[part], offsets[part], sizes[part], memory, positions[part])
        if start < stop:
            bounds = itertools.pairwise([start, *(at for at in begins_file if start < at < stop), stop])
            for_each(read_of_one_file, bounds, at_once=at_once or fds is not None)

    in_parts(read_part, len(files), min(threads, len(files) // _REQUESTS_PER_THREAD))
    if fds is not None:
        for_each(lambda number: open_file(number).check(), numbers)
    found = np.empty(len(order), np.int64)
    found[order] = starts + np.repeat(positions - offsets, np.append(firsts[1:], len(order)) - firsts)
    return buffer, found
