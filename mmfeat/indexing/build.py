"""Building a table: scanning each input, or taking what its own sidecar says, and merging the results."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING

from .. import parallel
from ..formats.kaldi.settling import settle_kinds
from ..formats.listing import PACK_FROM
from ..formats.names import CONTAINERS
from ..formats.table import by_suffix
from ..options import Options
from ..storage.buffered import Buffered
from ..storage.source import Source
from ..storage.storages import LOCAL
from ..storage.version import changed
from ..urls import is_url
from .catalog import Catalog
from .content import hints_for, open_content
from .files import Role, read_file
from .header import Header
from .inputs import IN_FOLDER, Inputs, one_file
from .merging import merge
from .scanning import Scan, scan_file
from .sidecar import SUFFIX, DamagedSidecar, Sections, places
from .table import Table

if TYPE_CHECKING:
    from concurrent.futures import Executor

# Smaller files are scanned faster than their own sidecars are found.
_REUSE_FROM = 1 << 20


def _may_have_sidecar(path: str, options: Options) -> bool:
    # Of a remote file, only a sidecar that is here already is worth a request.
    if is_url(path):
        return any(map(LOCAL.exists, places(path + SUFFIX, options.index_dir)))
    return (seen := LOCAL.look(path)) is not None and seen.size >= _REUSE_FROM


def _scan_from_sidecar(path: str, declared: str | None, options: Options) -> Scan | None:
    """What a file's own sidecar says, as after `mmfeat index` ran on each archive of a corpus."""
    try:
        if options.keys != "record" or not _may_have_sidecar(path, options):
            return None
        table = Catalog(one_file(path, None if declared == IN_FOLDER else declared), options).find().table
        if table is None or table.header.damage or table.header.duplicates or not table.header.formats:
            return None
        # Which column members have depends on all of a store's files.
        if table.header.formats[0] in CONTAINERS and by_suffix(path) != "npz":
            return None
        table.check_all()
        file = read_file(table.sidecar, 0)
    except (OSError, DamagedSidecar):
        return None
    # Whether a folder takes a text file is for the scan to say.
    if file.role != Role.DATA or (declared == IN_FOLDER and all(codec.is_text for codec in table.codecs)):
        return None
    return Scan(Role.DATA, file.version, table.listing(), table.header.formats[0], file.gzip)


def _scan(reuse: bool, task: tuple[str, str | None, Options]) -> Scan:
    return (reuse and _scan_from_sidecar(*task)) or scan_file(*task)


def _with_kinds_settled(inputs: Inputs, scans: list[Scan], options: Options) -> list[Scan]:
    def reopen(number: int) -> Source:
        path, version = inputs.path(number), scans[number].version
        source = open_content(path, version, options._replace(io="pread"))
        if not source.version.same_content(version):
            raise changed(path)
        return Buffered(source)

    guessed = {
        number: scan.listing
        for number, scan in enumerate(scans)
        if scan.format == "ark"
        and not (scan.listing.uses_stem or hints_for(inputs.path(number), options).kind)
    }
    for number, listing in settle_kinds(guessed, reopen).items():
        scans[number] = scans[number]._replace(listing=listing)
    return scans


def _gathered(scans: Iterable[Scan]) -> list[Scan]:
    gathered, count = [], 0
    for scan in scans:
        gathered.append(scan)
        if (count := count + scan.listing.count) > PACK_FROM:
            scan.listing.pack()
    return gathered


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
    scans = parallel.run(scan, tasks, None if is_alone else executor, "indexing", overlap=True)
    return merge(inputs, _with_kinds_settled(inputs, _gathered(scans), options), options)


def save_scans(inputs: Inputs, options: Options, scans: Iterable[Scan]) -> Table:
    """For a writer, which knows what a scan would find."""
    return Catalog(inputs, options).save(*merge(inputs, list(scans), options))
