"""Reading by row number: what a store and all its subsets share."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .. import parallel
from ..errors import Error, StaleIndexError
from ..formats.codec import Codec
from ..formats.listing import decode_key, encode_key
from ..indexing.catalog import Index
from ..indexing.inputs import find_inputs
from ..indexing.table import Entry, Table
from ..options import Options
from ..storage.source import PAGE
from .archives import Archives
from .budget import Budget
from .place import Place, clip
from .targets import Targets

if TYPE_CHECKING:
    from concurrent.futures import Executor

CHUNK = 4096
"""Rows handled at a time wherever each becomes a Python object."""
batch_budget = Budget(100_000)
"""Records looked up or decoded together before doing so in kernels pays."""

_RESOLVED_AT_ONCE = 1 << 16


class Recipe(NamedTuple):
    """How to open the same data again in another process."""

    texts: tuple[str, ...]
    options: Options
    identity: int
    seen: tuple[np.ndarray, np.ndarray]

    def reopen(self) -> Reader:
        index = Index(find_inputs(self.texts, self.options), self.options)
        if index.identity != self.identity:
            raise index.stale()
        return Reader(self.texts, index, self.seen)


class Described(NamedTuple):
    """Resolved entries of some rows. Their `codec` field counts into `codecs`."""

    table: Table
    rows: np.ndarray
    entries: np.ndarray
    codecs: list[Any]

    def extents(self) -> tuple[np.ndarray, ...]:
        """The top, height, left and width that each key means of its record."""
        rows, cols = self.entries["rows"], self.entries["cols"]
        if self.table.ranges is None:
            zeros = np.zeros(len(rows), np.int64)
            return zeros, rows, zeros, cols
        return clip(self.table.ranges[self.rows].T, rows, cols)


def _numbers(table: Table) -> dict[Codec, int]:
    return {codec: number for number, codec in enumerate(table.codecs) if number}


def _resolve_here(reader: Reader, rows: np.ndarray) -> Any:
    return *reader.describe(rows)[2:], None


def _resolve_elsewhere(recipe: Recipe, rows: np.ndarray) -> Any:
    reader = recipe.reopen()
    return *reader.describe(rows)[2:], reader.archives.seen()


class Reader:
    def __init__(self, texts: tuple[str, ...], index: Index, seen: Any = None) -> None:
        self.texts = texts
        self.index = index
        self.archives = Archives(index, seen)
        self.sources = self.archives.sources
        self._confirmed = False

    @functools.cached_property
    def targets(self) -> Targets:
        return Targets(self.archives)

    def recipe(self) -> Recipe:
        return Recipe(self.texts, self.index.options, self.index.identity, self.archives.seen())

    def place(self, table: Table, row: int, entry: Entry, codec: Codec | None = None) -> Place:
        """Locate a row's record. `codec` goes with an entry that `describe` resolved."""
        source = self.sources.get(entry[5]) or self.archives.open(entry[5])
        # Opening the file may have shown the table stale.
        if codec is None and table.sidecar is not self.index.table.sidecar:
            table = self.index.whole()
            entry = table.entry(row)
        key = table.key_of(entry)
        if entry[6]:
            _, offset, nbytes, rows, cols, _, number, check, lead, _ = entry
            codec = codec or table.codecs[number]
        else:
            offset, (codec, nbytes, rows, cols), check, lead = self.targets.resolve(table, row, entry, source)
        place = Place(source, key, offset, codec, nbytes, rows, cols, check, lead, self._mismatch)
        if table.ranges is not None:
            place.restrict(table.ranges[row].tolist())
        return place

    def _mismatch(self, place: Place) -> Error:
        place.source.refresh()
        self.index.discard()
        return StaleIndexError(
            f"{place.source.path}: {decode_key(place.key)!r} is no longer at byte {place.offset}; the file "
            "was rewritten with the same size and time, so open the store again"
        )

    def find_packed(self, keys: bytes, count: int) -> np.ndarray | None:
        """The rows of `count` NUL-ended keys, -1 where missing. None if a key holds a NUL itself."""
        table = self.index.whole()
        if not batch_budget.spend(count):
            rows = [found[0] if (found := table.find(key)) else -1 for key in keys.split(b"\0")[:-1]]
            return np.array(rows, np.int64) if len(rows) == count else None
        from ..indexing.lookup_kernels import find_many

        out, wanted = np.empty(count, np.int64), np.frombuffer(keys, np.uint8)
        return out if find_many(wanted, table.slots, table.shift, table.row_bytes, table.keys, out) else None

    def find_many(self, keys: Sequence[Any]) -> np.ndarray:
        try:
            rows = self.find_packed(encode_key("\0".join(keys)) + b"\0" * bool(len(keys)), len(keys))
        except (TypeError, UnicodeError):
            rows = None
        if rows is not None:
            return rows
        if len(keys) == 1:  # Something that cannot be a key at all.
            return np.array([-1])
        return np.concatenate([self.find_many([key]) for key in keys])

    def describe(self, rows: np.ndarray) -> Described:
        """The entries of some rows, reading the headers of any that a list left unresolved."""
        table = self.index.whole()
        entries = table.rows.take(rows)
        if table.header["inputs"] == len(table.files):
            return Described(table, rows, entries, table.codecs)
        if len(table.codecs) > 1 and not self._confirmed:
            self.archives.confirm(set(entries["file"].tolist()))
            if table is not self.index.table:
                return self.describe(rows)
        if table.header["resolved"]:
            return Described(table, rows, entries, table.codecs)
        codecs = _numbers(table)
        self.targets.resolve_many(table, rows, entries, codecs)
        return Described(table, rows, entries, [None, *codecs])

    def resolve_ahead(self, table: Table, rows: np.ndarray, entries: np.ndarray) -> tuple[Table, np.ndarray]:
        """For a pass over many small records: their resolved entries, and a table that has their codecs.

        Otherwise, and if any is faulty, the arguments come back, and each record is resolved in its turn.
        """
        spacing = abs(int(entries["offset"][-1] - entries["offset"][0])) // len(entries)
        if table.header["command"] or not 0 < spacing < PAGE:
            return table, entries
        try:
            described = self.describe(rows)
        except Error:
            return table, entries
        extended = copy.copy(described.table)
        extended.codecs = described.codecs
        return extended, described.entries

    def resolved(self, executor: Executor | None = None) -> Described:
        """Every row's entry. Shapes that had to be read are saved in the sidecar."""
        if not self._confirmed:
            self.archives.confirm(range(len(self.index.inputs.names), len(self.index.whole().files)))
            self._confirmed = True
        table = self.index.whole()
        everything: Any = slice(None)
        if table.header["resolved"]:
            return Described(table, everything, table.rows, table.codecs)
        entries, codecs = table.rows.copy(), _numbers(table)
        order = np.lexsort((entries["offset"], entries["file"]))
        tasks = np.array_split(
            order, max(-(-len(order) // _RESOLVED_AT_ONCE), min(len(table.files) - 1, 256), 1)
        )
        if executor is None:
            function = functools.partial(_resolve_here, self)
        else:
            function = functools.partial(_resolve_elsewhere, self.recipe())
        results = parallel.run(function, tasks, executor, "reading shapes")
        for rows, (found, numbered, seen) in zip(tasks, results, strict=True):
            numbers = [0, *(codecs.setdefault(codec, len(codecs) + 1) for codec in numbered[1:])]
            found["codec"] = np.array(numbers)[found["codec"]]
            entries[rows] = found
            if seen is not None:
                self.archives.adopt(seen)
        # A command's output may differ from one run to the next.
        if not table.header["command"]:
            header = {"resolved": True, "codecs": [codec.spec for codec in codecs]}
            table = self.index.amend(header, {"rows": entries, "files": self.archives.files_as_seen()})
            entries = table.rows
        return Described(table, everything, entries, [None, *codecs])
