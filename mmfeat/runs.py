"""Reading many small records of one codec at once, such as embeddings, with no Python object for each.

It gives up at anything unusual. The caller then reads the records one by one, which also says what is wrong.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from . import parallel
from .errors import Error
from .formats.listing import decode_key
from .formats.strings import Strings, windows
from .indexing.table import Rows, Table
from .locator import Locator
from .record import SMALL_RECORD, Record
from .storage.gather import gather

MIN_RECORDS = 16
"""Fewer records are quicker one by one."""


class FetchedRun(NamedTuple):
    """Records whose bytes have been read, and whose keys and headers have been checked."""

    first: Record
    entries: np.ndarray
    """Their resolved rows, except that `codec` is that of `first`."""
    buffer: bytearray
    positions: np.ndarray
    """Where each record is in the buffer. Its key lies before it, as in its file."""

    def values(self) -> np.ndarray:
        """A new array with one record in each row. The run must have been read `as_array`."""
        first = self.first
        return first.codec.decode_many(self.buffer, self.positions, first.length, first.cols)


def read_run(locator: Locator, rows: Rows, *, as_array: bool = False) -> FetchedRun | None:
    """The records of some rows, if they are small, of one codec, and each just after its own key.

    With `as_array` they must also be plain and of one shape.
    """
    table = locator.index.whole()
    if len(rows) < MIN_RECORDS or table.ranges is not None or locator.runs_commands:
        return None
    # Following a line only to find it large would make a batch wait for one more request.
    entry = table.entry(row := int(rows[0]))
    if (entry.nbytes if entry.codec else locator.last_judged_nbytes) > SMALL_RECORD:
        return None
    try:
        name = table.key_of(entry)
        first = locator.locate(table, row, entry, decode_key(name), name).stored
        if first.nbytes > SMALL_RECORD or not first.codec.header_decides or not first.stored_key:
            return None
        return _read(locator, table, rows, first, as_array) if table is locator.index.table else None
    except Error:
        return None


def _is_one_array(first: Record, entries: np.ndarray) -> bool:
    is_alike = (entries["rows"] == first.length) & (entries["cols"] == first.cols)
    return first.layout.stackable and bool(is_alike.all())


def _read(locator: Locator, table: Table, rows: Rows, first: Record, as_array: bool) -> FetchedRun | None:
    entries, head, is_resolved = table.entries(rows).copy(), first.codec.head, table.header.resolved
    offsets, distances = entries["offset"], entries["key_nbytes"].astype(np.int64) + 1
    if not is_resolved:  # Each is taken to be like the first, which its header must then bear out.
        entries["nbytes"], entries["rows"], entries["cols"] = first.nbytes, first.length, first.cols
        entries["key_distance"] = distances
    unusual = (entries["codec"] != entries["codec"][0]) | (entries["key_distance"] != distances)
    if (unusual | (offsets < distances) | (entries["nbytes"] > SMALL_RECORD)).any():
        return None
    if as_array and not _is_one_array(first, entries):
        return None
    starts = np.maximum(offsets - distances - 1, 0)
    buffer, found = gather(
        locator.archives.open,
        entries["file"],
        starts,
        offsets + entries["nbytes"],
        near=locator.near,
        threads=parallel.get_threads(),
        at_once=locator.is_remote,
    )
    positions = found + offsets - starts
    if table is not locator.index.table:
        return None
    if not Strings(buffer, positions - distances, distances - 1).same_as(table.key_strings(entries)):
        return None
    checksums = Strings(buffer, positions - distances, distances + head).checksums()
    if is_resolved:
        return (
            FetchedRun(first, entries, buffer, positions)
            if (checksums == entries["header_crc"]).all()
            else None
        )
    fronts = windows(buffer, positions - 1, 1 + head)
    if (fronts != fronts[0]).any() or not _are_whole_keys(
        locator, table, rows, entries, buffer, positions - distances
    ):
        return None
    entries["header_crc"] = checksums
    return FetchedRun(first, entries, buffer, positions)


def _are_whole_keys(
    locator: Locator,
    table: Table,
    rows: Rows,
    entries: np.ndarray,
    buffer: bytearray,
    key_positions: np.ndarray,
) -> bool:
    """Ask the judge about each key that could be the end of a longer one."""
    key_starts = entries["offset"] - entries["key_distance"]
    before = np.frombuffer(buffer, np.uint8)[key_positions - 1]
    in_doubt = np.frombuffer(locator.lines.is_key_byte, bool)[before] & (key_starts > 0)
    in_doubt[1:] &= (entries["file"][1:] != entries["file"][:-1]) | (
        key_starts[1:] != (entries["offset"] + entries["nbytes"])[:-1]
    )
    for row in map(int, np.asarray(rows)[in_doubt]):
        name = table.key(row)
        if not locator.locate(table, row, table.entry(row), decode_key(name), name).stored.stored_key:
            return False
    return True
