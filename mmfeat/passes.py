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
from .storage.gather import first_of_each_request
from .storage.overlap import for_each, overlapped
from .storage.source import NOTHING, Window

Result = TypeVar("Result")

# Records that start no further apart than this many times a source's `near` are read together, in stretches
# that still fit in the processor's cache. A larger record is better read straight into its array.
_NEIGHBOURS, _STRETCH = 2, 32
# A pass through a file that is not cached waits for each request, so it makes larger ones.
_COLD_STEP, _COLD_STRETCH = 1 << 19, 1 << 20
# What to expect of a record whose size is not known, and how far in to look whether it is cached.
_USUAL_SIZE = 1 << 18
_INSIDE = 1 << 15


class _Chunk(NamedTuple):
    """Some rows of a table. A stretch is a slice of them whose records lie together in one file."""

    table: Table
    rows: Sequence[int]
    entries: list[Entry]
    columns: np.ndarray
    """The same entries as an array."""

    @classmethod
    def of(cls, table: Table, rows: Rows) -> _Chunk:
        columns = table.entries(rows)
        return cls(
            table, rows if isinstance(rows, range) else rows.tolist(), list(each_entry(columns)), columns
        )

    def stretches(self, max_step: int, block: int) -> Iterator[slice]:
        """A stretch goes on while the next record starts at most `max_step` later, in the same `block` of the file."""
        offsets = self.columns["offset"]
        firsts = first_of_each_request(offsets, offsets, max_step, block, self.columns["file"]).tolist()
        return map(slice, firsts, [*firsts[1:], len(offsets)])

    def extent(self, stretch: slice) -> range:
        """The bytes that reading a stretch will ask for, as far as can be told."""
        first, last = self.entries[stretch.start], self.entries[stretch.stop - 1]
        nbytes = self.table.likely_size(self.rows[stretch.stop - 1], last)
        if last.codec:
            return range(max(0, first.offset - first.key_distance - 1), last.offset + nbytes)
        start = max(0, first.offset - first.key_nbytes - 1 - BEFORE_KEY)
        return range(start, last.offset + max(nbytes or _USUAL_SIZE, AFTER_OFFSET))


def fetch_ahead(locator: Locator, rows: np.ndarray) -> None:
    """Start the requests that reading those rows will make, in any order, and do not wait."""
    table = locator.index.whole()
    rows = rows[np.lexsort((table.rows["offset"][rows], table.rows["file"][rows]))]
    chunk, archives = _Chunk.of(table, rows), locator.archives
    by_file: dict[int, list[range]] = {}
    for stretch in chunk.stretches(_NEIGHBOURS * locator.near, _STRETCH * locator.near):
        by_file.setdefault(chunk.entries[stretch.start].file, []).append(chunk.extent(stretch))

    def open_and_fetch(file: int) -> None:
        with contextlib.suppress(Error):  # Each record will meet the error itself, and name its key.
            source = archives.open(file)
            for extent in by_file[file]:
                source.prefetch(extent.start, extent.stop)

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
    will_be_read: bool = False,
) -> Iterator[Result]:
    """`read(record)` for a few thousand rows. If a row fails, `on_error(row, key, error)` may give its result.

    `will_be_read` is for a `read` that begins by copying the record's values, as `Locator.locate` explains.
    """
    if not len(rows):
        return iter(())
    table = locator.index.whole()
    chunk, packed, locate = _Chunk.of(table, rows), table.packed_keys(rows), locator.locate
    numbers, entries = chunk.rows, chunk.entries
    keys, names = decode_key(packed).split("\0"), packed.split(b"\0")

    def result_at(at: int, held: Window = NOTHING) -> Result:
        try:
            return read(
                locate(table, numbers[at], entries[at], keys[at], names[at], held, will_be_read=will_be_read)
            )
        except Error as error:
            if on_error is None:
                raise
            return on_error(numbers[at], keys[at], error)

    def each_result(stretch: slice, held: Window) -> Iterator[Result]:
        # Not `map`, which a `StopIteration` from a user's function would end in silence.
        return (result_at(at, held) for at in range(stretch.start, stretch.stop))

    def fetch(stretch: slice) -> Iterable[Result]:
        if stretch.stop - stretch.start == 1:
            return (result_at(stretch.start),)
        extent, last = chunk.extent(stretch), entries[stretch.stop - 1]
        if last.offset < 0:  # These lines all name one whole file.
            return each_result(stretch, NOTHING)
        try:
            source = locator.archives.open(last.file)
            stop = min(extent.stop, last.offset + max_step, source.size)
            start = min(extent.start, stop)
            held = source.read(start, stop), start
        except Error:  # Each record will meet the error itself, and name its key.
            held = NOTHING
        # They are decoded only as the caller comes to them, while their output is still in the processor's cache.
        return each_result(stretch, held)

    if locator.runs_commands:  # They run one at a time, and only when their turn has come.
        return each_result(slice(0, len(rows)), NOTHING)
    is_cold_pass = wants_values and isinstance(rows, range) and len(rows) > 1 and is_cold(locator, rows)
    near = locator.near
    max_step, block = (_COLD_STEP, _COLD_STRETCH) if is_cold_pass else (_NEIGHBOURS * near, _STRETCH * near)
    fetched = overlapped(
        fetch,
        chunk.stretches(max_step, block),
        at_once=locator.is_remote or is_cold_pass,
        nbytes=lambda stretch: len(chunk.extent(stretch)),
    )
    return itertools.chain.from_iterable(fetched)
