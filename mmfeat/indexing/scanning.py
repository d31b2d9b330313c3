"""Scanning one file: opening it, recognising its format, and listing its records."""

from __future__ import annotations

from typing import NamedTuple

from ..errors import FormatError, MissingExtraError, TruncatedError, marked, option, suggesting_salvage
from ..formats import lists
from ..formats.kaldi import archive
from ..formats.listing import Hints, Listing
from ..formats.names import split_name
from ..formats.table import FORMATS, HEAD, LISTS, by_suffix, recognise
from ..options import Options
from ..progress import Progress
from ..storage.buffered import Buffered
from ..storage.gzip import Checkpoints, GzipSource
from ..storage.source import Source
from ..storage.storages import LOCAL
from ..storage.version import Version
from ..urls import is_url, name_of
from .content import hints_for, open_content
from .files import Role
from .inputs import IN_FOLDER


class Scan(NamedTuple):
    """What one file holds."""

    role: Role
    version: Version
    listing: Listing
    format: str | None = None
    gzip: Checkpoints | None = None
    parsed: lists.ParsedList | None = None
    problem: str | None = None
    """The damage that ended a salvaged scan, or why a file in a folder was skipped."""


def _format_of(source: Source, declared: str | None, hints: Hints, options: Options) -> str:
    if declared and declared != IN_FOLDER:
        return declared.removesuffix(",p")
    if options.format and not options.kind:
        return options.format
    name = recognise(source, hints)
    # Any text is a table of tokens, so in a folder text must say more for itself.
    unclaimed = name == "ark" and not (options.kind or by_suffix(source.path) or source.path.endswith(".gz"))
    suffix = split_name(source.path)[1]
    # A manifest or a script beside its data only repeats it.
    notes = (name, suffix) == ("raw", ".txt") or name == "lhotse" or (name == "script" and suffix != ".scp")
    if declared == IN_FOLDER and (notes or (unclaimed and not archive.sniff_arrays(source.peek(0, HEAD), 0))):
        raise FormatError(f"{source.path}: the file is text, but holds no arrays")
    return name


def scan_source(source: Source, version: Version, declared: str | None, options: Options) -> Scan:
    try:
        return _scan(source, version, declared, options)
    finally:  # If the file has changed meanwhile, then that is the cause of any error too.
        source.check()


def _scan(source: Source, version: Version, declared: str | None, options: Options) -> Scan:
    path, damage = source.path, source.damage
    gzip = source.checkpoints() if isinstance(source, GzipSource) else None
    if damage and not options.salvage:
        raise FormatError(f"{damage} ({option('salvage', True)} keeps the records before that)")
    source = Buffered(source, checks_afterwards=True)
    hints = hints_for(path, options)
    try:
        name = _format_of(source, declared, hints, options)
    except FormatError as error:
        if declared != IN_FOLDER and not options.salvage:
            raise
        role = Role.SKIPPED if declared == IN_FOLDER else Role.DATA
        return Scan(role, version, Listing(), problem=damage or marked(error))
    if name in LISTS:
        if damage:
            raise FormatError(damage)
        # Any line of a list may matter, so its digest covers all of it.
        whole = version if is_url(path) else LOCAL.version(path, whole=True)
        parsed = LISTS[name](source, options.column)
        return Scan(Role.LIST, whole, parsed.listing, name, parsed=parsed)
    with Progress(name_of(path), source.size, "B") as progress:
        listing = Listing(progress.reach if progress.visible else None)
        try:
            FORMATS[name].scan(source, hints, listing)
        except FormatError as error:
            if not options.salvage:
                raise
            damage = damage or marked(error)
        listing.progress = None
    if declared == IN_FOLDER and listing.passed_over and not (listing.count or options.column or damage):
        problem = listing.refusal or f"{path}: no member is an array; name others with {option('column')}"
        return Scan(Role.SKIPPED, version, Listing(), problem=problem)
    return Scan(Role.DATA, version, listing, name, gzip, problem=damage)


def scan_file(path: str, declared: str | None, options: Options) -> Scan:
    source = open_content(path, None, options._replace(io="pread"))
    try:
        scan = scan_source(source, source.version, declared, options)
    except TruncatedError as error:
        raise suggesting_salvage(error) from None
    except MissingExtraError as error:
        raise MissingExtraError(f"{path}: {error}") from None
    source.release()
    return scan
