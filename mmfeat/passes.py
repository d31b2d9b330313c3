"""Reading many records in order: neighbours share a request, and requests overlap where storage is slow."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from .errors import Error
from .formats.listing import decode_key
from .indexing.table import AFTER_OFFSET, BEFORE_KEY, Entry, Rows, Table, each_entry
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

_new = tuple.__new__


class _Stretch(NamedTuple):
    """Rows that lie together in one file: the first and the end among the rows given, and their bytes."""

    first: int
    end: int
    file: int
    start: int
    stop: int
    last_offset: int


def _stretches(
    table: Table, rows: Sequence[int], entries: Sequence[Entry], max_step: int, block: int
) -> Iterator[_Stretch]:
    """A stretch goes on while the next record starts at most `max_step` later, in the same `block` of the file."""
    firsts = [
        at
        for at, (before, entry) in enumerate(itertools.pairwise(entries), 1)
        if not 0 <= entry.offset - before.offset <= max_step
        or entry.offset // block != before.offset // block
        or entry.file != before.file
        or before.offset < 0
    ]
    for first, end in itertools.pairwise([0, *firsts, len(entries)]):
        head, last = entries[first], entries[end - 1]
        nbytes = table.likely_size(rows[end - 1], last)
        if last.codec:
            start = head.offset - head.key_distance
        else:  # Take in all that the judge of a line will read.
            start, nbytes = (
                head.offset - head.key_nbytes - 1 - BEFORE_KEY,
                max(nbytes or _USUAL_SIZE, AFTER_OFFSET),
            )
        yield _new(
            _Stretch, (first, end, head.file, start if start > 0 else 0, last.offset + nbytes, last.offset)
        )


def fetch_ahead(locator: Locator, rows: np.ndarray) -> None:
    """Start the requests that reading those rows will make, in any order, and do not wait."""
    table = locator.index.whole()
    rows = rows[np.lexsort((table.rows["offset"][rows], table.rows["file"][rows]))]
    entries, archives, near = list(each_entry(table.entries(rows))), locator.archives, locator.near
    stretches = _stretches(table, rows.tolist(), entries, _NEIGHBOURS * near, _STRETCH * near)
    by_file: dict[int, list[_Stretch]] = {}

    def open_and_fetch(file: int) -> None:
        with contextlib.suppress(Error):  # Each record will meet the error itself, and name its key.
            source = archives.open(file)
            for stretch in by_file[file]:
                source.prefetch(stretch.start, stretch.stop)

    for stretch in stretches:
        by_file.setdefault(stretch.file, []).append(stretch)
    for file in by_file.keys() & archives.sources.keys():
        open_and_fetch(file)
    for_each(open_and_fetch, by_file.keys() - archives.sources.keys(), at_once=True)


def is_cold(locator: Locator, rows: Rows) -> bool:
    """Whether reading those rows may wait for a disk or a mount. Asking costs no wait, as a first read would."""
    if locator.runs_commands or locator.is_remote:
        return False
    table, archives = locator.index.whole(), locator.archives
    entry = table.entry(int(rows[0]))
    if archives.sources and entry.file not in archives.sources:  # Opening its file would wait.
        entry = next(
            (each for each in each_entry(table.entries(rows)) if each.file in archives.sources), entry
        )
    # Its first page is shared with a neighbour, and may have been read for its header.
    inside = max(0, entry.offset) + (entry.nbytes // 2 if entry.codec else _INSIDE)
    try:
        source = archives.open(entry.file)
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
    entries, packed, locate = list(each_entry(table.entries(rows))), table.packed_keys(rows), locator.locate
    numbers = rows if isinstance(rows, range) else rows.tolist()
    lines = list(zip(numbers, entries, decode_key(packed).split("\0"), packed.split(b"\0"), strict=False))

    def each_result(first: int, end: int, held: Source | None) -> Iterator[Result]:
        for row, entry, key, name in lines[first:end]:
            try:
                result = read(locate(table, row, entry, key, name, held))
            except Error as error:
                if on_error is None:
                    raise
                result = on_error(row, key, error)
            yield result

    def fetch(stretch: _Stretch) -> Iterable[Result]:
        first, end, file, start, stop, last_offset = stretch
        if end - first == 1:
            return list(each_result(first, end, None))
        try:
            source = locator.archives.open(file)
            stop = min(stop, last_offset + max_step, source.size)
            held = HeldSource(source, min(start, stop), stop)
        except Error:  # Each record will meet the error itself, and name its key.
            held = None
        # They are decoded only as the caller comes to them, while their output is still in the processor's cache.
        return each_result(first, end, held)

    if locator.runs_commands:  # They run one at a time, and only when their turn has come.
        return each_result(0, len(lines), None)
    is_cold_pass = wants_values and isinstance(rows, range) and len(rows) > 1 and is_cold(locator, rows)
    near = locator.near
    max_step, block = (_COLD_STEP, _COLD_STRETCH) if is_cold_pass else (_NEIGHBOURS * near, _STRETCH * near)
    fetched = overlapped(
        fetch,
        _stretches(table, numbers, entries, max_step, block),
        at_once=locator.is_remote or is_cold_pass,
        nbytes=lambda stretch: stretch.stop - stretch.start,
    )
    return itertools.chain.from_iterable(fetched)
