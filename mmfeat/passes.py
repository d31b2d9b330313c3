"""Reading many records in order: neighbours share a request, and requests overlap where storage is slow."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from .errors import Error
from .formats.listing import decode_key
from .indexing.table import Rows, each_entry
from .locator import Locator
from .record import Readable
from .storage.overlap import for_each, overlapped
from .storage.source import HeldSource, Source

Result = TypeVar("Result")

# Records that start no further apart than this many times a source's `near` are read together, in stretches
# that still fit in the processor's cache. A larger record is better read straight into its array.
_NEIGHBOURS, _STRETCH = 2, 32
# A pass through a file that is not cached waits for each request, so it makes larger ones.
_COLD_STEP, _COLD_STRETCH = 1 << 19, 1 << 20
# What to expect of a record whose size is not known, and how far in to look whether it is cached.
_USUAL_SIZE = 1 << 18
_INSIDE = 1 << 15
# The judge of a line reads a little before the key.
_MARGIN = 128


def _stretches(entries: np.ndarray, max_step: int, block: int) -> list[tuple[int, int, int]]:
    """Cut entries into stretches that lie together in one file: their first, their end, and their bytes."""
    if min(known_sizes := entries["nbytes"].tolist()) > max_step:  # Then none lie together.
        return [(i, i + 1, nbytes) for i, nbytes in enumerate(known_sizes)]
    offsets, files = entries["offset"], entries["file"]
    steps = np.diff(offsets)
    follows = (files[1:] == files[:-1]) & (steps >= 0) & (offsets[:-1] >= 0)
    sizes = np.where(entries["codec"] > 0, entries["nbytes"], _USUAL_SIZE)
    sizes[:-1] = np.where(follows & (entries["codec"][:-1] == 0), steps, sizes[:-1])
    blocks = offsets // block
    joins = follows & (steps <= max_step) & (blocks[1:] == blocks[:-1])
    firsts = np.append(0, np.flatnonzero(~joins) + 1)
    ends = np.append(firsts[1:], len(entries))
    last_sizes = np.where(ends - firsts > 1, np.minimum(sizes[ends - 1], max_step), sizes[ends - 1])
    nbytes = offsets[ends - 1] - offsets[firsts] + last_sizes
    return list(zip(firsts.tolist(), ends.tolist(), nbytes.tolist(), strict=True))


def fetch_ahead(locator: Locator, rows: np.ndarray) -> None:
    """Start the requests that reading those rows will make, in any order, and do not wait."""
    table, near = locator.index.whole(), locator.near
    rows = rows[np.lexsort((table.rows["offset"][rows], table.rows["file"][rows]))]
    entries, following = table.entries(rows), table.entries(np.minimum(rows + 1, len(table) - 1))
    files, offsets = entries["file"], np.maximum(entries["offset"], 0)
    # A record whose size is not known ends before the next line's.
    steps = np.where(following["file"] == files, following["offset"] - offsets, 0)
    sizes = np.where(entries["codec"] > 0, entries["nbytes"], np.where(steps > 0, steps, _USUAL_SIZE))
    starts = np.maximum(offsets - entries["key_nbytes"] - entries["key_distance"] - _MARGIN, 0)
    stops = offsets + sizes + np.where(entries["codec"] > 0, 0, near // 64)
    blocks = offsets // (_STRETCH * near)
    joins = (np.diff(files) == 0) & (np.diff(blocks) == 0) & (starts[1:] - stops[:-1] <= _NEIGHBOURS * near)
    firsts = np.append(0, np.flatnonzero(~joins) + 1)
    sources = locator.archives.sources
    with contextlib.suppress(Error):  # Each record will meet the error itself, and name its key.
        for_each(locator.archives.open, set(files.tolist()) - sources.keys(), at_once=True)
    # A stretch of lines is read on past its last one, whose size is a guess.
    stops[1:][joins & (entries["codec"][1:] == 0)] += _USUAL_SIZE
    ends = np.maximum.reduceat(stops, firsts)
    for file, start, stop in zip(files[firsts].tolist(), starts[firsts].tolist(), ends.tolist(), strict=True):
        if file in sources:
            sources[file].prefetch(start, stop)


def is_cold(locator: Locator, row: int) -> bool:
    """Whether reading that row may wait for a disk or a mount. Asking costs no wait, as a first read would."""
    if locator.runs_commands or locator.is_remote:
        return False
    entry = locator.index.whole().entry(row)
    # Its first page is shared with a neighbour, and may have been read for its header.
    inside = max(0, entry.offset) + (entry.nbytes // 2 if entry.codec else _INSIDE)
    try:
        source = locator.archives.open(entry.file)
        return source.is_worth_prefetching(min(inside, source.size - 1))
    except Error:  # Each record will meet the error itself, and name its key.
        return False


def read_in_order(
    locator: Locator,
    rows: Rows,
    read: Callable[[Readable], Result],
    on_error: Callable[[int, str, Error], Result] | None = None,
    *,
    wants_values: bool = False,
) -> Iterator[Result]:
    """`read(record)` for a few thousand rows. If a row fails, `on_error(row, key, error)` may give its result."""
    if not len(rows):
        return iter(())
    table = locator.index.whole()
    entries, packed, locate = table.entries(rows), table.packed_keys(rows), locator.locate
    numbers = rows if isinstance(rows, range) else rows.tolist()
    lines = list(
        zip(numbers, each_entry(entries), decode_key(packed).split("\0"), packed.split(b"\0"), strict=False)
    )

    def each_result(first: int, end: int, held: Source | None) -> Iterator[Result]:
        for row, entry, key, name in lines[first:end]:
            try:
                result = read(locate(table, row, entry, key, name, held))
            except Error as error:
                if on_error is None:
                    raise
                result = on_error(row, key, error)
            yield result

    def fetch(stretch: tuple[int, int, int]) -> Iterable[Result]:
        first, end, nbytes = stretch
        if end - first == 1:
            return list(each_result(first, end, None))
        _, entry, _, name = lines[first]
        try:
            source = locator.archives.open(entry.file)
            stop = min(source.size, entry.offset + nbytes)
            held = HeldSource(
                source, max(0, min(stop, entry.offset) - max(len(name) + 2, entry.key_distance)), stop
            )
        except Error:  # Each record will meet the error itself, and name its key.
            held = None
        # They are decoded only as the caller comes to them, while their output is still in the processor's cache.
        return each_result(first, end, held)

    if locator.runs_commands:  # They run one at a time, and only when their turn has come.
        return each_result(0, len(lines), None)
    is_cold_pass = wants_values and isinstance(rows, range) and len(rows) > 1 and is_cold(locator, rows[0])
    if is_cold_pass:
        stretches = _stretches(entries, _COLD_STEP, _COLD_STRETCH)
    else:
        stretches = _stretches(entries, _NEIGHBOURS * locator.near, _STRETCH * locator.near)
    fetched = overlapped(
        fetch, stretches, at_once=locator.is_remote or is_cold_pass, nbytes=lambda each: each[2]
    )
    return itertools.chain.from_iterable(fetched)
