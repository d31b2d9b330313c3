"""Reading many small ranges of bytes, from any number of files, into one buffer."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np

from .overlap import for_each, in_parts
from .source import Source

MARGIN = 128
"""The zeros before the first range, so that a window which ends in any range lies inside the buffer."""

# Ranges are merged only within blocks of this size, so that a long stretch is still several requests.
_LARGEST_REQUEST = 4 << 20
_REQUESTS_PER_THREAD = 256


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
    begins_request = np.ones(len(order), bool)
    begins_request[1:] = (
        (files[1:] != files[:-1])
        | (starts[1:] - stops[:-1] > near)
        | (starts[1:] // _LARGEST_REQUEST != starts[:-1] // _LARGEST_REQUEST)
    )
    firsts = np.flatnonzero(begins_request)
    files, offsets = files[firsts], starts[firsts]
    sizes = np.maximum.reduceat(stops, firsts) - offsets
    positions = np.cumsum(sizes) - sizes + MARGIN
    buffer = bytearray(int(positions[-1] + sizes[-1]))

    def read_of_one_file(bounds: tuple[int, int]) -> None:
        part = slice(*bounds)
        open_file(int(files[part.start])).read_many(offsets[part], sizes[part], buffer, positions[part])

    def read_part(part: slice) -> None:
        changes = np.flatnonzero(np.diff(files[part])) + part.start + 1
        bounds = itertools.pairwise([part.start, *changes.tolist(), part.stop])
        for_each(read_of_one_file, bounds, at_once=at_once)

    in_parts(read_part, len(firsts), min(threads, len(firsts) // _REQUESTS_PER_THREAD))
    found = np.empty(len(order), np.int64)
    found[order] = starts + (positions - offsets)[np.cumsum(begins_request) - 1]
    return buffer, found
