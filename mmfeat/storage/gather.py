"""Reading many small ranges of bytes, from any number of files, into one buffer."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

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


class _Requests(NamedTuple):
    """Reads into one buffer, in the order of their files. Each array has a value for each read."""

    open_file: Callable[[int], Source]
    files: np.ndarray
    offsets: np.ndarray
    sizes: np.ndarray
    buffer: bytearray
    positions: np.ndarray

    def file_bounds(self, start: int, stop: int) -> list[int]:
        """Where each file's reads begin among those, and where the last one's end."""
        files = self.files[start:stop]
        return [start, *(np.flatnonzero(files[1:] != files[:-1]) + start + 1).tolist(), stop]

    def read_file_by_file(self, start: int, stop: int, at_once: bool) -> None:
        def read(part: slice) -> None:
            source = self.open_file(int(self.files[part.start]))
            source.read_many(self.offsets[part], self.sizes[part], self.buffer, self.positions[part])

        for_each(
            read, itertools.starmap(slice, itertools.pairwise(self.file_bounds(start, stop))), at_once=at_once
        )

    def read_across_files(self, bounds: list[int], threads: int) -> bool:
        """Each thread reads in one call, with no Python for each file. False unless all files have descriptors."""
        numbers = self.files[bounds[:-1]].tolist()
        # The descriptors close as soon as these objects go.
        opened = list(filter(None, overlapped(lambda number: open_file_of(self.open_file(number)), numbers)))
        if len(opened) < len(numbers):
            return False
        fds = np.repeat([file.fd for file in opened], np.diff(bounds))
        out = np.frombuffer(self.buffer, np.uint8)

        def read(part: slice) -> None:
            done = read_until_wait(fds[part], self.offsets[part], self.sizes[part], out, self.positions[part])
            if part.start + done < part.stop:
                self.read_file_by_file(part.start + done, part.stop, at_once=True)

        in_parts(read, len(fds), threads)
        for_each(lambda number: self.open_file(number).check(), numbers)
        return True

    def read(self, threads: int, at_once: bool) -> None:
        count = len(self.files)
        bounds, threads = self.file_bounds(0, count), min(threads, count // _REQUESTS_PER_THREAD)
        if len(bounds) > 2 and count >= MANY_RANGES and not at_once:
            with pool.pinning(len(bounds) - 1) as has_room:
                if has_room and self.read_across_files(bounds, threads):
                    return
        in_parts(lambda part: self.read_file_by_file(part.start, part.stop, at_once), count, threads)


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
    _Requests(open_file, files, offsets, sizes, buffer, positions).read(threads, at_once)
    found = np.empty(len(order), np.int64)
    found[order] = starts + np.repeat(positions - offsets, np.append(firsts[1:], len(order)) - firsts)
    return buffer, found
