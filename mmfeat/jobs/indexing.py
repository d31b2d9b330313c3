"""`mmfeat.index`, and exporting an scp."""

from __future__ import annotations

import functools
import itertools
import operator
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import UsageError, option
from ..formats.lists import location_of
from ..formats.names import CONTAINERS
from ..indexing.files import Role
from ..indexing.index import own_index
from ..indexing.renaming import Line, is_renaming
from ..opening import open_with
from ..options import Options, Path, make_options
from ..shapes import shapes_of_all
from ..store import Store
from ..urls import is_url, without_credentials

if TYPE_CHECKING:
    from concurrent.futures import Executor


def index(source: Any, *, scp: Path | None = None, executor: Executor | None = None, **options: Any) -> Store:
    """Build the sidecar, with every record's shape, unless it is already fresh. Gives the open store.

    Parameters
    ----------
    source, **options
        As for `mmfeat.open`.
    scp
        Where to export the scp that Kaldi would have written for these archives.
    executor
        Where to scan the files, if there are several.
    """
    return index_with(source, make_options(**options), executor, scp)


def index_with(
    source: Any, options: Options, executor: Executor | None = None, scp: Path | None = None
) -> Store:
    store = open_with(source, options, executor)
    if store.transforms:  # Segments are cut anew each time, so it is their recordings that have an index.
        if scp is not None:
            raise UsageError(f"{option('scp')} cannot go with {option('segments')}: segments have no offsets")
        index_with(source, options._replace(segments=None), executor)
    elif len(store) == len(store.index.table):  # Unless scp,p: has left lines out, which have no shapes.
        shapes_of_all(store.locator, executor)
    store.index.publish()
    if scp is not None:
        export_scp(store, scp)
    return store


def _targets(store: Store) -> Iterator[tuple[int, bytes, int]]:
    """Each record's file, key and offset. The offset is 0 if its line is to name the whole file."""
    table = store.index.whole()
    has_members = bool({*CONTAINERS} & {*table.header.formats})
    for rows in store.selection.chunks():
        entries = table.entries(rows)
        columns = (entries[name].tolist() for name in ("file", "offset", "key_distance"))
        for key, file, offset, distance in zip(table.packed_keys(rows).split(b"\0"), *columns, strict=False):
            if key.split() != [key]:
                raise UsageError(f"the key {key!r} holds whitespace, so no scp can name it")
            yield file, key, offset if distance and (distance == len(key) + 1 or not has_members) else 0


def _check_renaming(store: Store) -> None:
    """Refuse keys that a reader of the scp would take for a sign that it is stale."""
    index = store.index
    for number, targets in itertools.groupby(_targets(store), operator.itemgetter(0)):
        lines = [Line(key, offset, has_range=False) for _, key, offset in targets if offset]
        if lines and (file := index.file(number)).role == Role.DATA:
            path = index.inputs.path(number)
            archive = own_index(path, file.version, index.options).whole()
            if not is_renaming(lines, archive, is_newer=False, is_only_line=len(store) == 1):
                raise UsageError(
                    f"{path}: {option('keys', index.options.keys)} gives keys so unlike the stored ones that "
                    f"their scp would look stale; pass {option('renamed', True)}, both now and to read it"
                )


def _scp_lines(store: Store) -> Iterator[bytes]:
    index, table = store.index, store.index.whole()
    records_in = np.bincount(table.rows["file"])

    @functools.lru_cache(1)
    def location(number: int, keyed: bool) -> bytes:
        file = index.file(number)
        path = index.inputs.path(number) if file.role == Role.DATA else index.inputs.path(file.parent)
        if file.role != Role.DATA or file.gzip or not (keyed or records_in[number] == 1):
            raise UsageError(
                f"{path}: an scp can point only into plain Kaldi archives and at one-record files"
            )
        if is_url(path):
            return location_of(without_credentials(path))
        # As Kaldi does, repeat the path as it was typed.
        relative = not any(os.path.isabs(text.rpartition(":")[2]) for text in store.locator.texts)
        return location_of(path.removeprefix(os.path.join(index.options.cwd, "")) if relative else path)

    for file, key, offset in _targets(store):
        if offset:
            yield b"%s %s:%d\n" % (key, location(file, True), offset)
        else:
            yield b"%s %s\n" % (key, location(file, False))


def export_scp(store: Store, scp: Path) -> None:
    from ..write.destinations import as_location, check_scp
    from ..write.scp import write_scp

    location, inputs = as_location(scp), store.index.inputs
    archives = [inputs.path(number) for number in range(len(inputs.names))]
    check_scp(location, archives)
    if store.options.keys != "record" and not store.options.renamed:
        _check_renaming(store)
    write_scp(location, _scp_lines(store), archives)
