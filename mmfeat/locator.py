"""From a row of the table to its record. A store shares one locator with all its subsets."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from .caching import cached_property
from .errors import FormatError, StaleIndexError
from .formats.listing import encode_key
from .indexing.archives import Archives, Moment
from .indexing.index import Index
from .indexing.inputs import as_texts, find_inputs, one_file
from .indexing.pointer import Pointer, check_inputs
from .indexing.table import Entry, Rows, Table
from .kernels.jit import undisturbed
from .options import Options, Path
from .record import Readable, Record
from .storage.source import NOTHING, REMOTE_NEAR, Source, Window
from .transforms.ranges import with_range

if TYPE_CHECKING:
    from concurrent.futures import Executor

    # These load formats that an indexed store has no use for.
    from .cuts import Cuts
    from .indexing.scp import Judge, Lines

_MAX_REOPENED = 8


class Recipe(NamedTuple):
    """How to open the same data, as it was at the same moment, in another process."""

    pointer: Pointer
    has_shapes: bool
    moment: Moment

    def reopen(self) -> Locator:
        locator = _reopened(self.pointer, self.has_shapes, self.moment.opened_ns)
        check_inputs(locator.index)
        locator.archives.join(self.moment)
        return locator


@functools.lru_cache(_MAX_REOPENED)
def _reopened(pointer: Pointer, has_shapes: bool, opened_ns: int) -> Locator:
    """The shards of one store that come to one process share its table and its open files."""
    return Locator(pointer.texts(), pointer.follow(), opened_ns)


class Locator:
    """An index with its files, and a judge for each file that a list points into."""

    def __init__(self, texts: tuple[str, ...], index: Index, opened_ns: int | None = None) -> None:
        self.output_index_dir = index.options.index_dir
        """For the sidecars of files made from this store, which must outlast a temporary one."""
        self.texts, self.index = texts, index
        self.archives = Archives(index, opened_ns)
        self.runs_commands = index.table.header.command is not None
        self._sources, self._discard_index = self.archives.sources, index.discard
        self._has_stored_keys = index.options.keys == "record"
        self._judges: dict[int, Judge] = {}
        self.last_judged_nbytes = 0
        """A hint of how large the records of unresolved lines are."""

    @classmethod
    def open(
        cls, source: Path | Iterable[Path], options: Options, executor: Executor | None = None
    ) -> Locator:
        """Find the files and their index, and warn of whatever that had to leave out."""
        texts = as_texts(source)
        index = Index(find_inputs(texts, options), options, executor)
        index.report()
        return cls(texts, index)

    @property
    def is_remote(self) -> bool:
        """Whether the data is known to be far away, so that requests should overlap from the first one on."""
        return self.archives.is_remote

    @property
    def near(self) -> int:
        return REMOTE_NEAR if self.archives.is_remote else Source.near

    @cached_property
    def _pointer(self) -> Pointer:
        return Pointer.to(self.index, self.texts)

    def recipe(self, rows: Rows | None = None) -> Recipe:
        """For those rows, or for all."""
        return Recipe(self._pointer, self.index.table.header.resolved, self.archives.moment(rows))

    @cached_property
    def lines(self) -> Lines:
        with undisturbed():
            from .indexing.scp import Lines

        return Lines(self.archives)

    @cached_property
    def _cuts(self) -> Cuts:
        with undisturbed():
            from .cuts import Cuts

        return Cuts(self.index, self._open_table)

    def _open_table(self, path: str) -> Callable[[str], Readable]:
        """The lookup of a table that a manifest names, which is held to this store's moment."""
        options = self.index.options._replace(format=None, column=None, keys="record", thorough=False)
        index = Index(one_file(path), options)
        index.report()
        if index.table.note_starts is not None:
            raise FormatError(f"{path}: a manifest names this file as its storage, but it is a manifest too")
        locator = Locator((path,), index, self.archives.moment().opened_ns)

        def find(key: str) -> Readable:
            table, name = index.whole(), encode_key(key)
            if (found := table.find(name)) is None:
                raise StaleIndexError(
                    f"{path}: it has no key {key!r}, which {self.index.inputs.anchor} names"
                )
            return locator.locate(table, *found, key, name, NOTHING, True)

        return find

    def _new_judge(self, file: int, source: Source, is_cut: bool) -> Judge:
        judge = self.lines.judge(source, file, is_cut=is_cut)
        if file in self._sources:  # A command's output is new each time.
            self._judges[file] = judge
        return judge

    def locate(
        self,
        table: Table,
        row: int,
        entry: Entry,
        key: str,
        name: bytes,
        held: Window = NOTHING,
        keep: bool = False,
        will_be_read: bool = False,
    ) -> Readable:
        """The record of a row. `name` is its key as bytes, and `held` some bytes of its file that have been read.

        A record to `keep` holds no bytes, so that each later read of it sees the file as it is then. Of one that
        `will_be_read`, the caller believes nothing until it has read the values.
        """
        _, offset, nbytes, rows, cols, file, number, crc, distance, _ = entry
        source = self._sources.get(file) or self.archives.open(file)
        if table is not self.index.table:  # Opening a file has shown the saved shapes to be out of date.
            table = self.index.whole()
            return self.locate(table, row, table.entry(row), key, name, held, keep)
        cut = None
        if table.note_starts is not None and (cut := self._cuts.at(table, row, key)):
            if cut.is_in_table:
                return self._cuts.from_table(cut, source.path)
            name = cut.stored_key
        if number:
            codec, name = table.codecs[number - 1], name if self._has_stored_keys else b""
            record = Record(
                key, source, offset, codec, nbytes, rows, cols, held, distance, name, self._discard_index, crc
            )
        else:
            judge = self._judges.get(file) or self._new_judge(file, source, cut is not None)
            # Behind a URL, one request had better bring both the header and the values.
            ahead = table.likely_size(row, entry) if source.is_remote else 0
            ahead = ahead if ahead <= REMOTE_NEAR else 0
            # A range is held against the record's shape before any value is read.
            will_be_read = will_be_read and table.ranges is None
            record = judge.follow(key, name, offset, held, row, ahead, will_be_read)
            self.last_judged_nbytes = record.nbytes
        if keep:
            record.let_go()
        if table.ranges is None:
            return record
        return (
            with_range(record, table.ranges[row].tolist()) if cut is None else self._cuts.window(cut, record)
        )
