"""The shapes of many records: from the table where it has them, and otherwise from the records' headers."""

from __future__ import annotations

import contextlib
import operator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from . import parallel
from .errors import Error
from .formats.codec import Codec
from .formats.listing import EXACT
from .indexing.archives import Moment
from .indexing.table import Table
from .locator import Locator, Recipe
from .passes import read_in_order
from .runs import read_run
from .selection import CHUNK, Selection
from .transforms.ranges import extent

if TYPE_CHECKING:
    from concurrent.futures import Executor

# A subset with this share of a list's lines reads the shapes of all, since those can be saved for next time.
_RESOLVE_ALL_FROM = 0.5
_ROWS_PER_TASK, _MAX_TASKS = 1 << 16, 256
_RESOLVED_FIELDS = ["offset", "nbytes", "rows", "cols", "header_crc", "key_distance"]
_RECORD_FIELDS = ["codec", "offset", "nbytes", "length", "cols", "checksum", "key_distance"]
_stored_fields = operator.attrgetter(*(f"stored.{name}" for name in _RECORD_FIELDS))


class Shapes(NamedTuple):
    """The resolved entries of some rows."""

    entries: np.ndarray
    codecs: list[Codec]
    """An entry's `codec` counts into these from 1."""
    ranges: np.ndarray | None = None

    def lengths(self) -> np.ndarray:
        """The rows that each key means of its record."""
        rows = self.entries["rows"]
        if (ranges := self.ranges) is None:
            return rows
        first, last, _, last_col = ranges.T
        return np.where(last_col == EXACT, last + 1 - first, extent(first, last, rows)[1])

    def widths(self) -> np.ndarray:
        cols = self.entries["cols"]
        return cols if self.ranges is None else extent(self.ranges[:, 2], self.ranges[:, 3], cols)[1]

    def take(self, rows: np.ndarray) -> Shapes:
        ranges = None if self.ranges is None else self.ranges[rows]
        return Shapes(self.entries.take(rows), self.codecs, ranges)


def stated_lengths(table: Table, selection: Selection) -> np.ndarray | None:
    """The lengths of some rows, if manifests give them all, so that no file need be opened."""
    if table.note_starts is None or table.ranges is None:
        return None
    rows = selection.array()
    stated = Shapes(table.rows, table.codecs, table.ranges).take(rows)
    return stated.lengths() if (table.ranges[rows, 3] == EXACT).all() else None


def _read_headers(locator: Locator, rows: np.ndarray) -> Shapes:
    table = locator.index.whole()
    numbers: dict[Codec, int] = {}
    entries = table.rows.take(rows)
    order = np.lexsort((entries["offset"], entries["file"]))

    def number(codec: Codec) -> int:
        return numbers.setdefault(codec, len(numbers) + 1)

    for at in range(0, len(order), CHUNK):
        chunk = order[at : at + CHUNK]
        if run := read_run(locator, rows[chunk]):
            resolved = run.entries
            resolved["codec"] = number(run.first.codec)
        else:
            resolved = entries[chunk]
            codecs, *columns = zip(*read_in_order(locator, rows[chunk], _stored_fields), strict=True)
            resolved["codec"] = list(map(number, codecs))
            for name, column in zip(_RESOLVED_FIELDS, columns, strict=True):
                resolved[name] = column
        entries[chunk] = resolved
    return Shapes(entries, list(numbers), None if table.ranges is None else table.ranges[rows])


class _Task(NamedTuple):
    """Some rows whose headers are to be read, here or in another process."""

    where: Locator | Recipe
    rows: np.ndarray


def _read_headers_at(task: _Task) -> tuple[Shapes, Moment | None]:
    where, rows = task.where, task.rows.astype(np.int64)
    if isinstance(where, Locator):
        return _read_headers(where, rows), None
    locator = where.reopen()
    locator.index.drop_shapes()
    return _read_headers(locator, rows), locator.archives.moment(rows)


def read_all_headers(locator: Locator, executor: Executor | None = None) -> Shapes:
    table, archives = locator.index.whole(), locator.archives
    # Sorted first, so that the sort's arrays are gone before the copy is made.
    order = np.lexsort((table.rows["offset"], table.rows["file"])).astype(np.uint32)
    entries = table.rows.copy()
    numbers: dict[Codec, int] = {}
    parts = max(
        1, -(-len(table) // _ROWS_PER_TASK), min(len(archives.targets), _MAX_TASKS) if executor else 1
    )
    tasks = [
        _Task(locator if executor is None else locator.recipe(rows), rows)
        for rows in np.array_split(order, parts)
    ]
    results = parallel.run(_read_headers_at, tasks, executor, "reading shapes")
    for task, (found, moment) in zip(tasks, results, strict=True):
        renumbered = [0, *(numbers.setdefault(codec, len(numbers) + 1) for codec in found.codecs)]
        found.entries["codec"] = np.array(renumbered)[found.entries["codec"]]
        entries[task.rows] = found.entries
        if moment is not None:
            archives.adopt(moment)
    return Shapes(entries, list(numbers), table.ranges)


def shapes_of_all(locator: Locator, executor: Executor | None = None) -> Shapes:
    """Every row's shape. Those that had to be read are saved beside the sidecar."""
    index, archives = locator.index, locator.archives
    if index.table.header.resolved:
        archives.confirm_shapes(archives.targets)
    if not (table := index.whole()).header.resolved:
        shapes = read_all_headers(locator, executor)
        # A command's output may differ from one run to the next, and salvaged audio must not pass for whole.
        may_be_cut = index.options.salvage and any(codec.is_audio for codec in shapes.codecs)
        if locator.runs_commands or may_be_cut:
            return shapes
        table = index.save_shapes(*index.with_shapes(shapes.entries, shapes.codecs, archives.files_as_read()))
    return Shapes(table.rows, table.codecs, table.ranges)


def shapes_of(locator: Locator, rows: np.ndarray) -> Shapes:
    """The shapes of some rows, for which only their own files need to exist."""
    index = locator.index
    if index.table.header.resolved:
        locator.archives.confirm_shapes(np.unique(index.whole().rows["file"][rows]).tolist())
    if (table := index.whole()).header.resolved:
        return Shapes(table.rows, table.codecs, table.ranges).take(rows)
    if len(rows) >= _RESOLVE_ALL_FROM * len(table) and not locator.runs_commands:
        with contextlib.suppress(Error):
            return shapes_of_all(locator).take(rows)
    return _read_headers(locator, rows)
