"""Scanning one file: opening it, recognising its format, and listing its records."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import formats
from ..errors import FormatError
from ..formats import lists
from ..formats.kaldi import archive
from ..formats.kaldi.kinds import kind_by_name
from ..formats.listing import Hints, Listing
from ..options import Options
from ..progress import Progress
from ..storage import gzip as gzipped
from ..storage.gzip import Checkpoints, GzipSource
from ..storage.local import PreadSource, open_source
from ..storage.source import Buffered, Source
from ..storage.version import Version, version_of
from .inputs import IN_FOLDER
from .table import DATA, LIST, SKIPPED


class Scan(NamedTuple):
    """What one file holds."""

    role: int
    version: Version
    listing: Listing
    format: str | None = None
    gzip: Checkpoints | None = None
    located: lists.Located | None = None
    problem: str | None = None
    """The damage that ended a salvaged scan, or why a file in a folder was skipped."""


def open_content(
    path: str,
    version: Version | None,
    options: Options,
    saved: Callable[[Version], Checkpoints | None] | None = None,
) -> Any:
    """A source of the file's content, inflated if it is gzip. `saved` gives checkpoints made earlier."""
    source = open_source(path, version, options.io)
    named_gzip = path.lower().endswith(".gz")
    # Among many raw files, some begin with any three given bytes.
    if named_gzip or options.raw is None:
        start = source.read(0, min(3, source.size))
        if start == gzipped.MAGIC or (named_gzip and len(start) < 3):
            return GzipSource(PreadSource(path, source.version), saved and saved(source.version))
    return source


def hints_for(path: str, options: Options) -> Hints:
    kind = options.kind or (None if options.format else kind_by_name(os.path.basename(path)))
    return Hints(formats.split_name(path)[0], kind, options.raw, options.salvage, bool(options.format))


def _format_of(source: Source, how: str | None, hints: Hints, options: Options) -> str:
    if how in ("ark", "scp"):
        return how
    if options.format and not options.kind:
        return options.format
    name = formats.recognise(source, hints)
    # Any text is a table of tokens, so in a folder text must say more for itself.
    unclaimed = name == "ark" and not (
        options.kind or formats.by_suffix(source.path) or source.path.endswith(".gz")
    )
    notes = name == "raw" and formats.split_name(source.path)[1] == ".txt"
    if how == IN_FOLDER and (
        notes or (unclaimed and not archive.sniff_arrays(source.peek(0, formats.HEAD), 0))
    ):
        raise FormatError(f"{source.path}: the file is text, but holds no arrays")
    return name


def scan_source(source: Source, version: Version, how: str | None, options: Options) -> Scan:
    path, damage = source.path, source.damage
    gzip = source.checkpoints if isinstance(source, GzipSource) else None
    if damage and not options.salvage:
        raise FormatError(f"{damage} (salvage=True keeps the records before that)")
    source = source if source.mapped else Buffered(source)
    hints = hints_for(path, options)
    try:
        name = _format_of(source, how, hints, options)
    except FormatError as error:
        if how != IN_FOLDER and not options.salvage:
            raise
        return Scan(
            SKIPPED if how == IN_FOLDER else DATA, version, Listing(), problem=damage or error.args[0]
        )
    if name in formats.LISTS:
        if damage:
            raise FormatError(damage)
        # Any line of a list may matter, so its digest covers all of it.
        whole = version_of(path, whole=True)
        located = lists.parse(source, (options.column or "inputs") if name == "lst" else None)
        return Scan(LIST, whole, located.listing, name, located=located)
    with Progress(os.path.basename(path), source.size, "B") as progress:
        listing = Listing(progress.reach if progress.visible else None)
        try:
            formats.FORMATS[name].scan(source, hints, listing)
        except FormatError as error:
            if not options.salvage:
                raise
            damage = damage or error.args[0]
        listing.progress = None
    return Scan(DATA, version, listing, name, gzip, problem=damage)


def scan_file(path: str, how: str | None, options: Options) -> Scan:
    source = open_content(path, None, options)
    scan = scan_source(source, source.version, how, options)
    source.refresh()
    return scan
