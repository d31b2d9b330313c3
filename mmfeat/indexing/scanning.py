"""Scanning one file, and merging the scans of many into the sections of a sidecar."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from .. import formats
from ..errors import DuplicateKeyError, FormatError
from ..formats import lists
from ..formats.kaldi import archive
from ..formats.kaldi.kinds import kind_by_name
from ..formats.listing import Hints, Listing, decode_key, encode_key
from ..options import Options
from ..progress import Progress
from ..sources import gzipped
from ..sources.base import Buffered, Source
from ..sources.files import PreadSource, open_source
from ..sources.gzipped import Checkpoints, GzipSource
from ..sources.version import Version, version_of
from .inputs import IN_FOLDER, Inputs
from .table import COMMAND, DATA, LIST, SKIPPED, TARGET, File, hash_slots, keep_rows, pack_files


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
    return Hints(formats.split_name(path)[0], kind, options.raw)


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


def _renamer(name: str, path: str, scan: Scan, keys: str) -> Callable[[bytes], bytes] | None:
    if keys == "record" or scan.role != DATA:
        return None
    stem = encode_key(formats.split_name(path)[0])
    folder = encode_key(os.path.join(os.path.dirname(name), "")) if keys == "path" else b""
    if scan.listing.uses_stem:
        return lambda key: folder + key
    return lambda key: folder + stem + (b"/" + key if scan.listing.count > 1 else b"")


def _repeats(rows: np.ndarray, keys: bytes, suspects: np.ndarray) -> list[list[int]]:
    """The groups of rows that have the same key, among those that share a hash."""
    groups: dict[bytes, list[int]] = {}
    for row, start, nbytes in zip(
        *(
            column.tolist()
            for column in (suspects, rows["key_start"][suspects], rows["key_nbytes"][suspects])
        ),
        strict=True,
    ):
        groups.setdefault(keys[start : start + nbytes], []).append(row)
    return [group for group in groups.values() if len(group) > 1]


def _duplicate_error(
    inputs: Inputs, files: list[File], rows: np.ndarray, keys: bytes, groups: list[list[int]]
) -> FormatError:
    def owner(row: int) -> int:
        number = int(rows["file"][row])
        return number if files[number].role == DATA else files[number].parent

    def place(row: int) -> str:
        if files[owner(row)].role == DATA:
            return f"{inputs.path(owner(row))} at byte {rows['offset'][row]}"
        first = next(earlier for earlier in range(row, -2, -1) if earlier < 0 or owner(earlier) != owner(row))
        return f"{inputs.path(owner(row))} as entry {row - first}"

    first, second = groups[0][:2]
    key = decode_key(keys[rows["key_start"][first] :][: rows["key_nbytes"][first]])
    by_file = ", or keys='stem' or keys='path' to key records by their file" * (owner(first) != owner(second))
    more = f" ({len(groups) - 1} more keys repeat)" * (len(groups) > 1)
    return DuplicateKeyError(
        f"the key {key!r} is in {place(first)} and again in {place(second)}{more}; "
        f"pass duplicates='first' or 'last' to keep one{by_file}"
    )


def _not_strays(files: list[File], skipped: Iterable[int]) -> list[int]:
    """A skipped file that is named like the data around it, as feats.2 is like feats.1, is damaged data."""

    def suffix(file: File) -> str:
        return re.sub(r"\d+", "0", formats.split_name(file.name)[1])

    taken = {suffix(file) for file in files if file.role != SKIPPED} if skipped else set()
    return [number for number in skipped if not taken or suffix(files[number]) in taken - {"", ".txt"}]


def merge(inputs: Inputs, scans: Iterable[Scan], options: Options) -> tuple[dict[str, Any], dict[str, Any]]:
    """The header and the sections of the sidecar for these scans."""
    listing, files, ranged = Listing(), [], {}
    targets: list[File] = []
    header: dict[str, Any] = {"damage": [], "command": None, "formats": [], "duplicates": None, "stem": None}
    skipped: dict[int, str] = {}
    for number, scan in enumerate(scans):
        name, path = inputs.names[number], inputs.path(number)
        files.append(File(name, scan.role, scan.version, gzip=scan.gzip))
        if scan.role == SKIPPED:
            skipped[number] = scan.problem or ""
            continue
        if scan.problem:
            header["damage"].append([number, scan.problem.removeprefix(path)])
        if scan.format and scan.format not in header["formats"]:
            header["formats"].append(scan.format)
        if not name and (scan.listing.uses_stem or options.keys != "record"):
            header["stem"] = formats.split_name(path)[0]
        if (located := scan.located) is None:
            listing.absorb(scan.listing, number, _renamer(name, path, scan, options.keys))
            continue
        if located.ranges is not None:
            ranged[listing.count] = located.ranges
        if located.command_line and not header["command"]:
            header["command"] = [number, located.command_line]
        listing.absorb(scan.listing, len(inputs.names) + len(targets))
        for location in located.locations:
            is_command = scan.format == "scp" and location.endswith(b"|")
            targets.append(File(decode_key(location), COMMAND if is_command else TARGET, parent=number))
    for number in _not_strays(files, skipped):
        if not options.salvage:
            raise FormatError(skipped[number])
        header["damage"].append([number, skipped.pop(number).removeprefix(inputs.path(number))])
    files += targets
    rows, keys, hashes = listing.finish()
    ranges = np.full((len(rows), 4), -1) if ranged else None
    for row, bounds in ranged.items():
        ranges[row : row + len(bounds)] = bounds  # type: ignore[index]
    slots, suspects = hash_slots(hashes)
    if groups := _repeats(rows, keys, suspects):
        if options.duplicates == "error":
            raise _duplicate_error(inputs, files, rows, keys, groups)
        header["duplicates"] = options.duplicates
    if groups and options.duplicates != "all":
        keep = np.ones(len(rows), bool)
        keep[
            [row for group in groups for row in (group[1:] if options.duplicates == "first" else group[:-1])]
        ] = False
        rows, keys = keep_rows(rows, keys, keep)
        slots, ranges = hash_slots(hashes[keep])[0], None if ranges is None else ranges[keep]
    header |= {
        "codecs": [codec.spec for codec in listing.codecs],
        "inputs": len(inputs.names),
        "skipped": list(skipped)[:100],
        "resolved": not targets,
        "key_bytes": _alphabet(keys) if targets else "",
    }
    sections = {"rows": rows, "keys": keys, "slots": slots, **pack_files(files)}
    return header, sections if ranges is None else sections | {"ranges": ranges}


def _alphabet(keys: bytes) -> str:
    """The bytes that occur in keys, in hex."""
    seen = bytes(set(keys[:4096]))
    return bytes(
        sorted({*seen, *np.unique(np.frombuffer(keys.translate(None, seen), np.uint8)).tolist()} - {0})
    ).hex()
