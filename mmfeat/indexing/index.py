"""Keeping a table true: using a fresh sidecar, building a missing one, and mending a damaged one."""

from __future__ import annotations

import contextlib
import zlib
from typing import TYPE_CHECKING

import numpy as np

from ..errors import CommandError, FormatError, StaleIndexError, UsageError, option, warn
from ..formats.codec import Codec
from ..formats.names import CONTAINERS
from ..kernels.jit import undisturbed
from ..options import Options
from ..storage import whole
from ..storage.version import Version, changed
from .catalog import Catalog
from .files import File, Role, read_file
from .header import Header
from .inputs import Inputs, one_file
from .ordering import key_order
from .sidecar import DamagedSidecar, Sections
from .table import Table

if TYPE_CHECKING:
    from concurrent.futures import Executor

# Checking what one lookup touches costs about as much as checking so many blocks of the whole.
_BLOCKS_PER_LOOKUP = 16
# Fewer keys are sorted faster than a file with their order is found.
_SAVE_ORDER_FROM = 8000


def _identity(table: Table) -> int:
    """A digest of the inputs' content. Tables of one identity number their rows and files alike."""
    files = table.input_files()
    return zlib.crc32(
        b"".join(files[name].tobytes() for name in ("size", "mtime_ns", "digest", "name_nbytes"))
    )


def forbidden_command(subject: str) -> CommandError:
    return CommandError(
        f"{subject} is a shell command, which is not run from a file; "
        f"if you trust the file, pass {option('allow_pipes', True)} or set MMFEAT_ALLOW_PIPES=1"
    )


class Index:
    """The table of some inputs. It may be swapped for a sound or a fuller one, but never for other data."""

    def __init__(
        self, inputs: Inputs, options: Options, executor: Executor | None = None, *, base: Table | None = None
    ) -> None:
        self.inputs, self.options = inputs, options
        self.catalog, self.sidecar_was = Catalog(inputs, options), "fresh"
        if base is None:
            self.sidecar_was, base, _ = self.catalog.find()
        if base is None:
            base = self._build(executor)
        self.base = self.table = base
        """`base` is what the scan found. For a list, `table` may also have the records' shapes."""
        self.identity = _identity(self.base)
        self._order: np.ndarray | None = None
        self._lookups = 0
        wants_shapes = not (base.header.resolved or options.thorough)
        if wants_shapes and (shapes := self.catalog.companion(base, "shapes")):
            with contextlib.suppress(DamagedSidecar):
                table = Table(shapes)
                has_same_sizes = len(table) == len(base) and len(table.files) == len(base.files)
                if has_same_sizes and _identity(table) == self.identity:
                    self.table = table

    def _build(self, executor: Executor | None = None) -> Table:
        with undisturbed():
            from .build import build  # It loads every format, which a fresh sidecar spares.

        return self.catalog.save(*build(self.inputs, self.options, executor))

    def check_options(self) -> None:
        header, inputs = self.base.header, self.inputs
        if header.command and not self.options.allow_pipes:
            file, line = header.command
            raise forbidden_command(f"{inputs.path(file)}: line {line}")
        if self.options.column and not {"lst", *CONTAINERS} & {*header.formats} and not header.damage:
            raise UsageError(
                f"{inputs.anchor}: {option('column')} is for .lst lists, tar files and zip files"
            )

    def report(self) -> None:
        """Raise or warn about what the scan noted, as if it had just been made."""
        self.check_options()
        header, inputs = self.base.header, self.inputs
        if damage := self.damage():
            more = f" ({len(damage) - 1} more files are damaged)" * (len(damage) > 1)
            warn(f"only the {len(self.base):,} records before the damage are kept: {damage[0]}{more}")
        if header.skipped and self.sidecar_was != "fresh":
            names = ", ".join(inputs.names[number] for number in header.skipped[:5])
            warn(f"{inputs.anchor}: files that hold no features were left out, such as {names}")

    def damage(self) -> list[str]:
        return [self.inputs.path(number) + cause for number, cause in self.base.header.damage]

    def stale(self) -> StaleIndexError:
        return StaleIndexError(
            f"{self.inputs.anchor}: changed since the store was opened; open the store again"
        )

    def _mend(self, table: Table) -> None:
        if table is not self.base:
            self.drop_shapes()
            return
        self.sidecar_was, table = "damaged", self._build()
        if _identity(table) != self.identity:
            raise self.stale()
        self.base = self.table = table

    def discard(self) -> None:
        """Remove sidecars that have proved wrong, so that the next open scans again."""
        for path in {self.table.sidecar.path, self.base.sidecar.path}:
            whole.remove(path or "")

    def whole(self) -> Table:
        """The table, every byte of it sound."""
        while (table := self.table).recheck.is_due():
            try:
                table.sidecar.check_unchanged()
                table.check_all()
            except DamagedSidecar:
                self._mend(table)
            else:
                table.recheck.passed()
                break
        return table

    def for_key(self, key: bytes) -> Table:
        """The table, sound at least where `key` leads. All of it is checked once that is the cheaper way."""
        table = self.table
        if not table.is_sound and (self._lookups + 1) * _BLOCKS_PER_LOOKUP < table.sidecar.blocks:
            self._lookups += 1
            with contextlib.suppress(DamagedSidecar):
                table.sidecar.check_unchanged()
                table.check_lookup(key)
                return table
        return self.whole()

    def file(self, number: int) -> File:
        while True:
            table = self.table
            try:
                table.sidecar.check_unchanged()
                return read_file(table.sidecar, number)
            except DamagedSidecar:
                self._mend(table)

    def drop_shapes(self) -> None:
        self.table = self.base

    def with_shapes(
        self, entries: np.ndarray, codecs: list[Codec], files: np.ndarray
    ) -> tuple[Header, Sections]:
        """The table's content with every row resolved, and the versions of the files that this was read from."""
        table = self.whole()
        header = table.header._replace(resolved=True, codecs=tuple(codec.spec for codec in codecs))
        return header, {**table.sections(), "rows": entries, "files": files}

    def save_shapes(self, header: Header, sections: Sections) -> Table:
        sidecar = self.catalog.save_companion(self.base, "shapes", header, sections)
        self.table = table = Table(sidecar, is_sound=True)
        return table

    def publish(self) -> None:
        """Put the sidecars of remote files beside them, where that is allowed, for other machines to use."""
        self.catalog.publish(self.base, None if self.table is self.base else self.table)

    def order(self) -> np.ndarray:
        """The rows in key order, which is worked out and saved when it is first needed."""
        table = self.whole()
        is_large = len(table) >= _SAVE_ORDER_FROM
        if self._order is None and is_large and (saved := self.catalog.companion(self.base, "order")):
            with contextlib.suppress(DamagedSidecar):
                order = saved.array("order", np.uint32)
                self._order = order if len(order) == len(table) > order.max(initial=0) else None
        if self._order is None:
            self._order = key_order(table)
            if is_large:
                self.catalog.save_companion(self.base, "order", Header(), {"order": self._order})
        return self._order


def own_index(path: str, version: Version, options: Options) -> Index:
    """The index of a file that a list points into, with every record that can be read."""
    lenient = options._replace(
        format=options.kind, column=None, keys="record", salvage=True, duplicates="all", renamed=False
    )
    index = Index(one_file(path), lenient)
    if (file := index.file(0)).role != Role.DATA:
        raise FormatError(
            f"{path}: a list points into this file, which is itself a list and holds no records"
        )
    if not file.version.same_content(version):
        raise changed(path)
    return index
