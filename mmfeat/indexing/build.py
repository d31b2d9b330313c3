"""Building a table: scanning each input, or taking what its own sidecar says, and merging the results."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from .. import parallel
from ..formats.listing import Listing
from ..options import Options
from .catalog import Catalog
from .files import Role, read_file
from .header import Header
from .inputs import IN_FOLDER, Inputs, one_file
from .merging import merge
from .scanning import Scan, scan_file
from .sidecar import DamagedSidecar, Sections
from .table import Table

if TYPE_CHECKING:
    from concurrent.futures import Executor

# Smaller files are scanned faster than their own sidecars are found.
_REUSE_FROM = 1 << 20


def _scan_from_sidecar(path: str, declared: str | None, options: Options) -> Scan | None:
    """What a file's own sidecar says, as after `mmfeat index` ran on each archive of a corpus."""
    try:
        if options.keys != "record" or os.stat(path).st_size < _REUSE_FROM:
            return None
        table = Catalog(one_file(path, None if declared == IN_FOLDER else declared), options).find().table
        if table is None or table.header.damage or table.header.duplicates or not table.header.formats:
            return None
        table.check_all()
        file = read_file(table.sidecar, 0)
    except (OSError, DamagedSidecar):
        return None
    # Whether a folder takes a text file is for the scan to say.
    if file.role != Role.DATA or (declared == IN_FOLDER and all(codec.is_text for codec in table.codecs)):
        return None
    listing = Listing()
    for codec in table.codecs:
        listing.number(codec)
    listing.add_run(table.rows.copy(), table.keys.tobytes(), table.key_strings(table.rows).checksums())
    return Scan(Role.DATA, file.version, listing, table.header.formats[0], file.gzip)


def _scan(reuse: bool, task: tuple[str, str | None, Options]) -> Scan:
    return (reuse and _scan_from_sidecar(*task)) or scan_file(*task)


def build(
    inputs: Inputs, options: Options, executor: Executor | None = None, *, reuse: bool = True
) -> tuple[Header, Sections]:
    """The content of the inputs' sidecar. With `reuse`, each of several files may have a sidecar of its own."""
    salvaging, is_alone = options._replace(salvage=True), inputs.names == [""]
    tasks = [
        (inputs.path(number), declared, salvaging if inputs.may_salvage(number, options) else options)
        for number, declared in enumerate(inputs.declared)
    ]
    scan = functools.partial(_scan, reuse and not is_alone)
    return merge(
        inputs, parallel.run(scan, tasks, None if is_alone else executor, "indexing", overlap=True), options
    )


def save_scans(inputs: Inputs, options: Options, scans: Iterable[Scan]) -> Table:
    """For a writer, which knows what a scan would find."""
    return Catalog(inputs, options).save(*merge(inputs, scans, options))
