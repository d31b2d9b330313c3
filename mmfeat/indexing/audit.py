"""Holding sidecars against a fresh scan. Reads check only what they touch, so this is the complete test."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from ..options import Options
from ..storage import whole
from . import sidecar as sidecars
from .build import build
from .catalog import Catalog
from .files import same_content
from .header import Header
from .index import Index
from .inputs import Inputs
from .ordering import key_order
from .sidecar import DamagedSidecar, Sections, Sidecar
from .table import Entry, Table

if TYPE_CHECKING:
    from concurrent.futures import Executor

# Stamps differ between copies of one corpus, and checkpoints between versions of the gzip library.
_FILE_FIELDS = ["size", "mtime_ns", "digest", "role", "parent", "name_start", "name_nbytes", "inflated_size"]
_HEADER_FIELDS = ["inputs", "resolved", "stem", "duplicates", "command", "formats", "key_bytes"]


def _in_memory(header: Header, sections: Sections) -> Table:
    return Table(Sidecar(b"".join(sidecars.Pieces(header, sections))), is_sound=True)


def _same_rows(table: Table, fresh: Table) -> bool:
    """Codecs are compared by what they are, since a writer may have numbered them otherwise."""
    numbers = {codec: number for number, codec in enumerate(fresh.codecs, 1)}
    renumbered = np.array([0, *(numbers.get(codec, -1) for codec in table.codecs)])
    columns = {name: table.rows[name] for name in Entry._fields} | {"codec": renumbered[table.rows["codec"]]}
    return all(np.array_equal(column, fresh.rows[name]) for name, column in columns.items())


def _check_against(table: Table, fresh: Table) -> None:
    table.check_all()
    sections, fresh_sections = table.sections(), fresh.sections()
    agrees = (
        sections.keys() == fresh_sections.keys()
        and all(getattr(table.header, name) == getattr(fresh.header, name) for name in _HEADER_FIELDS)
        and all(
            np.array_equal(table.sidecar.array(name, np.uint8), fresh.sidecar.array(name, np.uint8))
            for name in sections.keys() - {"rows", "files", "gzip"}
        )
        and np.array_equal(table.files[_FILE_FIELDS], fresh.files[_FILE_FIELDS])
        and _same_rows(table, fresh)
    )
    if not agrees:
        raise DamagedSidecar("does not agree with the files")


def _audited(path: str, check: Callable[[], object]) -> Iterator[str]:
    try:
        check()
    except sidecars.OtherVersion:
        pass
    except DamagedSidecar as damage:
        whole.remove(path)
        yield f"{path} {damage}; it has been discarded"


def audited_index(inputs: Inputs, options: Options, executor: Executor | None) -> tuple[Index, list[str]]:
    """An index that a fresh scan has borne out, and what was wrong with the sidecar."""
    catalog = Catalog(inputs, options)
    finding, (header, sections) = catalog.find(), build(inputs, options, executor, reuse=False)
    fresh = _in_memory(header, sections)
    faults = [f"{finding.damage}; it has been built again"] if finding.damage else []
    if (saved := finding.table) is not None:
        faults += _audited(saved.sidecar.path or "", functools.partial(_check_against, saved, fresh))
    if saved is None or faults:
        rebuilt = catalog.save(header, sections)
        saved = fresh if faults else rebuilt  # A wrong sidecar stays in a folder that cannot be written.
    return Index(inputs, options, base=saved), faults


def audit_companions(
    index: Index, read_shapes: Callable[[], tuple[Header, Sections] | None]
) -> Iterator[str]:
    """What is wrong with the saved order and shapes. `read_shapes` reads them afresh, if they can be."""

    def check(path: str, tag: str) -> None:
        sidecar = sidecars.load(path, may_map=True)
        if sidecar is None or sidecar.header.base != index.base.sidecar.digest():
            return
        sidecar.check_all()
        if tag == "order" and not np.array_equal(sidecar.array("order", np.uint32), key_order(index.base)):
            raise DamagedSidecar("does not agree with the keys")
        if tag == "shapes":
            (saved := Table(sidecar)).check_all()
            if (found := read_shapes()) is not None:
                fresh = _in_memory(*found)
                # Shapes of another version of an archive are merely out of date.
                if same_content(saved.files, fresh.files):
                    _check_against(saved, fresh)

    for tag in "order", "shapes":
        for path in index.catalog.companion_paths(index.base, tag):
            yield from _audited(path, functools.partial(check, path, tag))
