"""Keeping an index true: using a fresh sidecar, building a missing one, and mending a damaged one."""

from __future__ import annotations

import contextlib
import functools
import os
import zlib
from collections.abc import Iterable
from time import monotonic
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from .. import parallel
from ..errors import CommandError, FormatError, StaleIndexError, UsageError, warn
from ..formats.listing import Listing, decode_key
from ..formats.strings import checksums
from ..options import Options
from ..storage.version import Version, changed, confirm
from . import sidecar as sidecars
from .inputs import IN_FOLDER, Inputs, one_file
from .merging import merge
from .ordering import key_order
from .scanning import Scan, hints_for, scan_file
from .sidecar import DamagedSidecar
from .table import DATA, LIST, File, Table

if TYPE_CHECKING:
    from concurrent.futures import Executor

_RECHECK = 500e-6
# Smaller files are scanned faster than their own sidecars are found.
_REUSE_FROM = 1 << 20
# New stamps are saved once comparing digests costs more than this many bytes, or their like in opens.
_RESTAMP_FROM = 4 << 20
_BYTES_PER_OPEN = 1 << 16


def _shaping(inputs: Inputs, options: Options) -> list[Any]:
    """The options that every sidecar depends on. `salvage` and `duplicates` count only if they were used."""
    hows = zlib.crc32("".join(how[0] if how else "-" for how in inputs.hows).encode())
    kind = hints_for(inputs.anchor, options).kind
    return [
        options.format,
        kind,
        options.raw and list(options.raw),
        options.column,
        options.keys,
        options.renamed,
        hows,
    ]


def _input_rows(table: Table) -> np.ndarray:
    nbytes = table.header["inputs"] * table.files.strides[0]
    return np.frombuffer(table.sidecar.read("files", 0, nbytes), np.int64).reshape(-1, table.files.shape[1])


def _stamps_if_fresh(table: Table, inputs: Inputs, options: Options) -> tuple[list[int], int] | None:
    """The inputs' present stamps and what checking them cost, or None if the table is stale."""
    header = table.header
    if (
        header["shaping"] != _shaping(inputs, options)
        or header["inputs"] != len(inputs.names)
        or header["stem"] not in (None, hints_for(inputs.anchor, options).stem)
        or header["duplicates"] not in (None, options.duplicates)
        or (header["damage"] and not options.salvage)
    ):
        return None
    files = _input_rows(table)
    names = table.sidecar.read("names", 0, int(files[-1, 6] + files[-1, 7]))
    if decode_key(names).split("\0") != inputs.names:
        return None
    stamps, cost = [], 0
    for number, (*fields, role) in enumerate(files[:, :5].tolist()):
        known = Version(*fields)
        if (version := confirm(inputs.path(number), known, whole=role == LIST)) is None:
            return None
        if version.stamp != known.stamp:
            cost += version.size if role == LIST else _BYTES_PER_OPEN
        stamps.append(version.stamp)
    return stamps, cost


def find_sidecar(inputs: Inputs, options: Options) -> tuple[Table | None, str]:
    """The fresh table if there is one, and a word on the sidecar's state."""
    state = "missing"
    for path in sidecars.places(inputs.sidecar, options.index_dir):
        try:
            if (sidecar := sidecars.load(path, options.io)) is None:
                continue
            table = Table(sidecar)
            if (fresh := _stamps_if_fresh(table, inputs, options)) is None:
                state = "stale"
                continue
            if fresh[1] > _RESTAMP_FROM and os.access(os.path.dirname(path), os.W_OK):
                sidecar.check_all()
                files = table.files.copy()
                files[: len(inputs.names), 2] = fresh[0]
                table = _save(inputs, options, table.header, table.sections() | {"files": files})
            return table, "fresh"
        except sidecars.OtherVersion:
            state = "stale"
        except DamagedSidecar as damage:
            state = f"damaged: {path} {damage}"
    return None, state


def _save(inputs: Inputs, options: Options, header: dict[str, Any], sections: dict[str, Any]) -> Table:
    # Keys name speakers, so a sidecar is no more readable than its data.
    data = [inputs.path(number) for number in range(len(inputs.names))]
    pieces = sidecars.serialise(header, sections)
    return Table(sidecars.save(pieces, inputs.sidecar, options.index_dir, data, options.io))


def save_scans(inputs: Inputs, options: Options, scans: Iterable[Scan]) -> Table:
    header, sections = merge(inputs, scans, options)
    return _save(inputs, options, header | {"shaping": _shaping(inputs, options)}, sections)


def _scan_from_sidecar(path: str, how: str | None, options: Options) -> Scan | None:
    """What a file's own sidecar says, as after `mmfeat index` ran on each archive of a corpus."""
    try:
        if options.keys != "record" or os.stat(path).st_size < _REUSE_FROM:
            return None
        table, _ = find_sidecar(one_file(path, None if how == IN_FOLDER else how), options)
        if table is None or table.header["damage"] or table.header["duplicates"]:
            return None
        table.sidecar.check_all()
    except (OSError, DamagedSidecar):
        return None
    # Whether a folder takes a text file is for the scan to say.
    if (file := table.file(0)).role != DATA or (
        how == IN_FOLDER and not any(codec.head for codec in table.codecs[1:])
    ):
        return None
    listing, keys = Listing(), table.keys.tobytes()
    for codec in table.codecs[1:]:
        listing.number(codec)
    listing.add_run(table.rows.copy(), keys, checksums(keys.split(b"\0")[:-1]))
    return Scan(DATA, file.version, listing, table.header["formats"][0], file.gzip)


def _scan_one_of_many(options: Options, task: tuple[str, str | None]) -> Scan:
    return _scan_from_sidecar(*task, options) or scan_file(*task, options)


def _build(inputs: Inputs, options: Options, executor: Executor | None = None) -> Table:
    if inputs.names == [""]:
        return save_scans(inputs, options, [scan_file(inputs.anchor, inputs.hows[0], options)])
    tasks = [(inputs.path(number), how) for number, how in enumerate(inputs.hows)]
    scans = parallel.run(functools.partial(_scan_one_of_many, options), tasks, executor, "indexing")
    return save_scans(inputs, options, scans)


def _identity(table: Table) -> int:
    """A digest of the inputs' content. Tables of one identity number their rows and files alike."""
    return zlib.crc32(_input_rows(table)[:, (0, 1, 3, 7)].tobytes())


class Index:
    """The present table of some inputs. It is swapped for a sound or a fuller one, never for other data."""

    def __init__(
        self, inputs: Inputs, options: Options, executor: Executor | None = None, *, rescan: bool = False
    ) -> None:
        self.inputs, self.options = inputs, options
        table, self.found = find_sidecar(inputs, options)
        # A list's digest covers all of it, so only data can differ from what a fresh sidecar says.
        if rescan and table is not None and (_input_rows(table)[:, 4] == DATA).any():
            table = None
        self.table = _build(inputs, options, executor) if table is None else table
        self.identity = _identity(self.table)
        self._lookups = 0

    def check_options(self) -> None:
        header, inputs = self.table.header, self.inputs
        if header["command"] and not self.options.allow_pipes:
            number, line = header["command"]
            raise CommandError(
                f"{inputs.path(number)}: line {line} is a shell command, which is not run from a file; "
                "if you trust the file, pass allow_pipes=True or set MMFEAT_ALLOW_PIPES=1"
            )
        if self.options.column and "lst" not in header["formats"]:
            raise UsageError(f"{inputs.anchor}: column= is for .lst lists, and this is none")

    def report(self) -> None:
        """Raise or warn about what the scan noted, as if it had just been made."""
        self.check_options()
        header, inputs = self.table.header, self.inputs
        if damage := self.damage():
            more = f" ({len(damage) - 1} more files are damaged)" * (len(damage) > 1)
            warn(f"only the records before the damage are kept: {damage[0]}{more}")
        if header["skipped"] and self.found != "fresh":
            names = ", ".join(inputs.names[number] for number in header["skipped"][:5])
            warn(f"{inputs.anchor}: files that hold no features were left out, such as {names}")

    def damage(self) -> list[str]:
        return [self.inputs.path(number) + cause for number, cause in self.table.header["damage"]]

    def rebuild(self) -> Table:
        table = _build(self.inputs, self.options)
        if _identity(table) != self.identity:
            raise self.stale()
        self.table = table
        return table

    def stale(self) -> StaleIndexError:
        return StaleIndexError(
            f"{self.inputs.anchor}: changed since the store was opened; open the store again"
        )

    def discard(self) -> None:
        """Remove a sidecar that has proved wrong, so that the next open scans again."""
        if path := self.table.sidecar.path:
            with contextlib.suppress(OSError):
                os.unlink(path)

    def amend(self, header: dict[str, Any], sections: dict[str, Any]) -> Table:
        table = self.whole()
        self.table = table = _save(
            self.inputs, self.options, table.header | header, table.sections() | sections
        )
        return table

    def whole(self) -> Table:
        """The table, every byte of it sound."""
        table = self.table
        if monotonic() > table.due:
            try:
                table.sidecar.check_unchanged()
                table.sidecar.check_all()
            except DamagedSidecar as damage:
                self.found = f"damaged: {table.sidecar.path} {damage}"
                table = self.rebuild()
            table.due = monotonic() + _RECHECK if table.sidecar.mapped else float("inf")
        return table

    def for_key(self, key: bytes) -> Table:
        """The table, sound at least where `key` leads. Checks all of it once that is the cheaper way."""
        table = self.table
        self._lookups += 1
        if not table.sidecar.trusted and 4 * self._lookups < table.sidecar.blocks:
            with contextlib.suppress(DamagedSidecar):
                table.sidecar.check_unchanged()
                table.check_lookup(key)
                return table
        return self.whole()

    def file(self, number: int) -> File:
        try:
            return self.table.file(number)
        except DamagedSidecar:
            return self.whole().file(number)

    def ordered(self) -> tuple[Table, np.ndarray]:
        """The table and its rows in key order, which is worked out when first needed."""
        table = self.whole()
        if table.order is None:
            table = self.amend({}, {"order": key_order(table)})
        return table, cast(np.ndarray, table.order)


def own_index(path: str, version: Version, options: Options) -> Index:
    """The index of a file that a list points into, with every record that can be read."""
    lenient = options._replace(
        format=options.kind, column=None, keys="record", salvage=True, duplicates="all"
    )
    index = Index(one_file(path), lenient._replace(renamed=False))
    if (file := index.file(0)).role != DATA:
        raise FormatError(
            f"{path}: a list points into this file, which is itself a list and holds no records"
        )
    if not file.version.same_content(version):
        raise changed(path)
    return index
