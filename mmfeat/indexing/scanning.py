"""Scanning one file: opening it, recognising its format, and listing its records."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from .. import formats
from ..errors import FormatError, TruncatedError, marked, option, suggesting_salvage
from ..formats import lists
from ..formats.kaldi import archive
from ..formats.kaldi.kinds import kind_by_name
from ..formats.listing import Hints, Listing
from ..options import Options
from ..progress import Progress
from ..storage import gzip as gzipped
from ..storage.buffered import Buffered
from ..storage.gzip import Checkpoints, GzipSource
from ..storage.source import Source
from ..storage.storages import LOCAL
from ..storage.version import Version
from ..urls import is_url, name_of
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


def open_content(
    path: str,
    known: Version | None,
    options: Options,
    saved: Callable[[Version], Checkpoints | None] | None = None,
    *,
    plain: Version | None = None,
) -> Source:
    """A source of the file's content, inflated if it is gzip.

    `saved` gives checkpoints made earlier, and `plain` is a version that is known not to be gzip.
    """
    source = options.storage(path).open(path, known, options.io)
    if plain is not None and source.version.same_content(plain):
        return source
    named_gzip = name_of(path).lower().endswith(".gz")
    # Among many raw files, some begin with any three given bytes.
    if named_gzip or options.raw is None:
        start = source.read(0, min(3, source.size))
        if start == gzipped.MAGIC or (named_gzip and len(start) < 3):
            return GzipSource(source, lambda: saved(source.version) if saved else None)
    return source


def hints_for(path: str, options: Options) -> Hints:
    kind = options.kind or (None if options.format else kind_by_name(name_of(path)))
    stem = formats.split_name(path)[0]
    return Hints(stem, kind, options.raw, options.salvage, bool(options.format), column=options.column)


def _format_of(source: Source, declared: str | None, hints: Hints, options: Options) -> str:
    if declared and declared != IN_FOLDER:
        return declared.removesuffix(",p")
    if options.format and not options.kind:
        return options.format
    name = formats.recognise(source, hints)
    # Any text is a table of tokens, so in a folder text must say more for itself.
    unclaimed = name == "ark" and not (
        options.kind or formats.by_suffix(source.path) or source.path.endswith(".gz")
    )
    suffix = formats.split_name(source.path)[1]
    # A manifest or a script beside its data only repeats it.
    notes = (name, suffix) == ("raw", ".txt") or name == "lhotse" or (name == "script" and suffix != ".scp")
    if declared == IN_FOLDER and (
        notes or (unclaimed and not archive.sniff_arrays(source.peek(0, formats.HEAD), 0))
    ):
        raise FormatError(f"{source.path}: the file is text, but holds no arrays")
    return name


def scan_source(source: Source, version: Version, declared: str | None, options: Options) -> Scan:
    path, damage = source.path, source.damage
    gzip = source.checkpoints() if isinstance(source, GzipSource) else None
    if damage and not options.salvage:
        raise FormatError(f"{damage} ({option('salvage', True)} keeps the records before that)")
    source = Buffered(source)
    hints = hints_for(path, options)
    try:
        name = _format_of(source, declared, hints, options)
    except FormatError as error:
        if declared != IN_FOLDER and not options.salvage:
            raise
        role = Role.SKIPPED if declared == IN_FOLDER else Role.DATA
        return Scan(role, version, Listing(), problem=damage or marked(error))
    if name in formats.LISTS:
        if damage:
            raise FormatError(damage)
        # Any line of a list may matter, so its digest covers all of it.
        whole = version if is_url(path) else LOCAL.version(path, whole=True)
        parsed = formats.LISTS[name](source, options.column)
        return Scan(Role.LIST, whole, parsed.listing, name, parsed=parsed)
    with Progress(name_of(path), source.size, "B") as progress:
        listing = Listing(progress.reach if progress.visible else None)
        try:
            formats.FORMATS[name].scan(source, hints, listing)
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
    source.check()
    source.release()
    return scan
