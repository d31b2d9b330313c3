"""The table of formats, and recognising a file by its content.

A format is a module with `sniff(head, size)`, `scan(source, hints, listing)`, the codecs of its records and
perhaps `encode`. None of them opens or caches anything.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from ..errors import FormatError
from ..storage.source import Source
from . import audio, fec, filetensor, htk, lilcom, lists, manifests, members, npy, npz, raw, scripts, tar
from . import zip as zip_files
from .codec import Encoded
from .foreign import refuse_by_name as refuse_by_name
from .foreign import refuse_other_text
from .kaldi import archive, records
from .kaldi.kinds import WORD_KINDS
from .kaldi.numbers import REAL
from .listing import MAX_KEY, Hints, Listing
from .names import CONTAINERS, split_name

HEAD = MAX_KEY + 512
"""How much of a file `recognise` looks at."""
_MEMBER_HEAD = 512
_BRACKETED_WORD = re.compile(rb"\s*\[\s+(?!%s[\s\]]|[\s\]])" % REAL)


class Writing(NamedTuple):
    """How a format is written."""

    encode: Callable[..., Encoded]
    """Takes a value, its meta, and the format's own options."""
    meta_names: tuple[str, ...] = ()
    """What a writer may be given beside a value."""
    suffix: str = ""
    """Of its files in a folder; empty if it has no such use."""


class Format(NamedTuple):
    """All that is known of one format."""

    sniff: Callable[[bytes, int], bool]
    """Whether a file with these first bytes and this size is of the format."""
    scan: Callable[[Source, Hints, Listing], None]
    suffixes: tuple[str, ...]
    """Never trusted over the content: they choose the error for a damaged file, and a writer's format."""
    writing: Writing | None = None


def _scan_of_member(
    member: Source, name: str, hints: Hints
) -> Callable[[Source, Hints, Listing], None] | None:
    found, named = by_content(member.peek(0, _MEMBER_HEAD), member.size), by_suffix(name)
    if hints.raw is not None and found != named:
        found = "raw"
    if found == "ark" and not named and _BRACKETED_WORD.match(member.peek(0, _MEMBER_HEAD)):
        found = None  # A transcript may start with [ laughter ].
    found = found or named or ("raw" if hints.raw else None)
    return None if found is None or found in CONTAINERS else FORMATS[found].scan


def _container(scan: Callable[..., None]) -> Callable[[Source, Hints, Listing], None]:
    def scan_members(source: Source, hints: Hints, listing: Listing) -> None:
        scan(_OF_MEMBERS, source, hints, listing)

    return scan_members


# A tar file starts with a name, which may look like anything. Magic numbers come before formats known only by
# their size, except for lilcom's, which is too short to go by.
FORMATS = {
    "tar": Format(tar.sniff, _container(tar.scan), (".tar", ".tgz")),
    "filetensor": Format(
        filetensor.sniff, filetensor.scan, (".ft", ".lushbin"), Writing(filetensor.encode, suffix=".ft")
    ),
    "npy": Format(npy.sniff, npy.scan, (".npy",), Writing(npy.encode, suffix=".npy")),
    "npz": Format(npz.sniff, _container(zip_files.scan), (".npz",), Writing(npy.encode)),
    "zip": Format(zip_files.sniff, _container(zip_files.scan), (".zip",)),
    "audio": Format(audio.sniff, audio.scan, (".wav", ".flac", ".ogg", ".opus", ".mp3", ".sph", ".aiff")),
    "ark": Format(
        archive.sniff_binary,
        archive.scan,
        (".ark", ".egs", ".cegs"),
        Writing(records.encode, ("rate",), ".mat"),
    ),
    "fec": Format(fec.sniff, fec.scan, (".fec",), Writing(fec.encode, ("rates",), ".fec")),
    "htk": Format(htk.sniff, htk.scan, (".htk", ".mfc", ".mfcc", ".plp", ".fbk", ".fea")),
    "raw": Format(raw.sniff, raw.scan, (), Writing(raw.encode, suffix=".raw")),
    "lilcom": Format(lilcom.sniff, lilcom.scan, (".llc", ".lca")),
}
_OF_MEMBERS = members.Formats(
    tuple(suffix.encode() for name in FORMATS if name not in CONTAINERS for suffix in FORMATS[name].suffixes),
    _scan_of_member,
)
WRITABLE = {name: entry.writing for name, entry in FORMATS.items() if entry.writing}
LISTS: dict[str, Callable[[Source, str | None], lists.ParsedList]] = {
    "scp": lambda source, column: lists.parse(source, None),
    "lst": lambda source, column: lists.parse(source, column or "inputs"),
    "script": lambda source, column: scripts.parse(source),
    "lhotse": lambda source, column: manifests.parse(source),
}
"""The files that say where records are, and their parsers."""

_HTS_LABEL = re.compile(rb"\s*\d+\s+\d+\s+\S+\s")


def by_suffix(path: str) -> str | None:
    suffix = split_name(path)[1]
    return next((name for name, entry in FORMATS.items() if suffix in entry.suffixes), None)


def by_content(head: bytes, size: int) -> str | None:
    return next((name for name, entry in FORMATS.items() if entry.sniff(head, size)), None)


def recognise(source: Source, hints: Hints) -> str:
    """The name of the file's format, or one of `LISTS`."""
    head, suffix = source.peek(0, HEAD), split_name(source.path)[1]
    name = by_content(head, source.size)
    if hints.raw is not None and suffix not in (".scp", ".lst"):
        # Short magic numbers do turn up among the floats of 100,000 files, so the suffix must agree.
        return name if name == "npy" or (name and name == by_suffix(source.path)) else "raw"
    if name:
        return name
    refuse_by_name(source.path, head)
    if _HTS_LABEL.match(head) and suffix == ".lab":
        raise FormatError(f"{source.path}: the file is an HTS or HTK label in text, not features")
    if not hints.kind and manifests.sniff(head, suffix):
        return "lhotse"
    if hints.kind not in WORD_KINDS and suffix != ".lst" and scripts.sniff(head, source.path):
        return "script"
    if suffix in (".scp", ".lst") and not archive.sniff_arrays(head, source.size):
        return suffix[1:]
    name = by_suffix(source.path)
    if archive.sniff_text(head, source.size) and (name in (None, "ark") or len(head) > 16):
        if not hints.kind:
            refuse_other_text(source.path, head)
        return "scp" if hints.kind not in WORD_KINDS and lists.sniff_scp(head, source.path) else "ark"
    if name:
        return name
    raise FormatError(
        f"{source.path}: the format is unknown (the file starts {head[:12]!r}); it may be truncated, "
        f"or for headerless floats pass {raw.OPTION}"
    )
