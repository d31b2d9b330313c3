"""Merging the scans of many files into the header and the sections of one sidecar."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ..errors import DuplicateKeyError, FormatError, option
from ..formats import lists, members
from ..formats.listing import ROW, Chunk, Listing, decode_key, encode_key, place_keys, placed_rows
from ..formats.names import split_name
from ..options import Options
from ..urls import without_credentials
from .files import File, Role, pack_files
from .header import Header
from .inputs import Inputs
from .scanning import Scan
from .sidecar import Chunked, Section, Sections
from .table import hash_slots


def _renamer(name: str, path: str, scan: Scan, keys: str, ending: bytes) -> Callable[[bytes], bytes] | None:
    """`ending` is the column that members still have in their keys."""
    ending = b"" if scan.listing.passed_over is None else ending
    if keys == "record" or scan.role != Role.DATA:
        return (lambda key: key.removesuffix(ending)) if ending else None
    stem = encode_key(split_name(path)[0])
    folder = encode_key(os.path.join(os.path.dirname(name), "")) if keys == "path" else b""
    if scan.listing.uses_stem:
        return lambda key: folder + key
    return lambda key: folder + stem + (b"/" + key.removesuffix(ending) if scan.listing.count > 1 else b"")


def _repeats(chunks: list[Chunk], suspects: np.ndarray) -> list[list[int]]:
    """The groups of rows that have the same key, among those that share a hash."""
    groups: dict[bytes, list[int]] = {}
    first = 0
    for chunk in chunks if len(suspects) else ():
        low, high = np.searchsorted(suspects, np.array([first, first + len(chunk.rows)], suspects.dtype))
        if low < high:
            sizes = chunk.rows["key_nbytes"]
            ends = np.cumsum(sizes.astype(np.int64) + 1) - 1
            for row in suspects[low:high].tolist():
                end = ends[row - first]
                groups.setdefault(chunk.keys[end - sizes[row - first] : end], []).append(row)
        first += len(chunk.rows)
    return [group for group in groups.values() if len(group) > 1]


def _duplicate_error(
    inputs: Inputs, files: list[File], rows: np.ndarray, keys: bytes, groups: list[list[int]]
) -> FormatError:
    def owner(row: int) -> int:
        number = int(rows["file"][row])
        return number if files[number].role == Role.DATA else files[number].parent

    def place(row: int) -> str:
        if files[owner(row)].role == Role.DATA:
            return f"{inputs.path(owner(row))} at byte {rows['offset'][row]}"
        first = next(earlier for earlier in range(row, -2, -1) if earlier < 0 or owner(earlier) != owner(row))
        return f"{inputs.path(owner(row))} as entry {row - first}"

    first, second = groups[0][:2]
    key = decode_key(keys[rows["key_start"][first] :][: rows["key_nbytes"][first]])
    by_file = ""
    if owner(first) != owner(second):
        by_file = f", or {option('keys', 'stem')} or {option('keys', 'path')} to key records by their file"
    more = f" ({len(groups) - 1} more keys repeat)" * (len(groups) > 1)
    return DuplicateKeyError(
        f"the key {key!r} is in {place(first)} and again in {place(second)}{more}; "
        f"pass {option('duplicates', 'first')} or {option('duplicates', 'last')} to keep one{by_file}"
    )


def _not_strays(files: list[File], skipped: Iterable[int]) -> list[int]:
    """A skipped file that is named like the data around it, as feats.2 is like feats.1, is damaged data."""

    def suffix(file: File) -> str:
        return re.sub(r"\d+", "0", split_name(file.name)[1])

    taken = {suffix(file) for file in files if file.role != Role.SKIPPED} if skipped else set()
    return [number for number in skipped if not taken or suffix(files[number]) in taken - {"", ".txt"}]


def _keep_rows(rows: np.ndarray, keys: bytes, keep: np.ndarray) -> tuple[np.ndarray, bytes]:
    kept = rows[keep]
    place_keys(kept)
    return kept, np.frombuffer(keys, np.uint8)[np.repeat(keep, rows["key_nbytes"] + 1)].tobytes()


def merge(inputs: Inputs, scans: Sequence[Scan], options: Options) -> tuple[Header, Sections]:
    """The header and the sections of the sidecar for these scans."""
    listing, files, ranged = Listing(), [], {}
    targets: list[File] = []
    notes: list[bytes] = []
    damage: list[tuple[int, str]] = []
    format_names: dict[str, None] = {}
    command = duplicates = stem = None
    skipped: dict[int, str] = {}
    # What salvage leaves of a damaged file may well lack the column.
    containers = [
        scan.listing
        for scan in scans
        if scan.listing.passed_over is not None and (scan.listing.count or not scan.problem)
    ]
    ending = members.settle_column(inputs.anchor, containers, options.column)
    for number, scan in enumerate(scans):
        name, path = inputs.names[number], inputs.path(number)
        files.append(File(without_credentials(name), scan.role, scan.version, gzip=scan.gzip))
        if scan.role == Role.SKIPPED:
            skipped[number] = scan.problem or ""
            continue
        if scan.problem:
            damage.append((number, scan.problem.removeprefix(path)))
        if scan.format:
            format_names[scan.format] = None
        if not name and (scan.listing.uses_stem or options.keys != "record"):
            stem = split_name(path)[0]
        if (parsed := scan.parsed) is None:
            rename = _renamer(inputs.plain_name(number), path, scan, options.keys, ending)
            listing.absorb(scan.listing, number, rename)
            continue
        if parsed.ranges is not None:
            ranged[listing.count] = parsed.ranges
        if parsed.notes:
            notes += [b""] * (listing.count - len(notes)) + parsed.notes
        if parsed.command_line and not command:
            command = number, parsed.command_line
        listing.absorb(scan.listing, len(inputs.names) + len(targets))
        for location in parsed.locations:
            is_command = parsed.command_line and location.endswith(b"|")
            role = Role.COMMAND if is_command else Role.TARGET
            targets.append(File(decode_key(location), role, parent=number))
    for number in _not_strays(files, skipped):
        if not options.salvage:
            raise FormatError(skipped[number])
        damage.append((number, skipped.pop(number).removeprefix(inputs.path(number))))
    files += targets
    chunks, count = listing.chunks(), listing.count
    ranges = lists.joined_ranges(ranged, count)
    notes += [b""] * (count - len(notes) if notes else 0)
    slots, suspects = hash_slots(np.concatenate([chunk.hashes for chunk in chunks]))
    if groups := _repeats(chunks, suspects):
        rows, keys, hashes = listing.finish()
        chunks = [Chunk(rows, keys, hashes)]
        if options.duplicates == "error":
            raise _duplicate_error(inputs, files, rows, keys, groups)
        duplicates = options.duplicates
    if groups and options.duplicates != "all":
        dropped = slice(1, None) if options.duplicates == "first" else slice(-1)
        keep = np.ones(len(rows), bool)
        keep[[row for group in groups for row in group[dropped]]] = False
        chunks = [Chunk(*_keep_rows(rows, keys, keep), hashes[keep])]
        notes = list(itertools.compress(notes, keep))
        slots, ranges = hash_slots(hashes[keep])[0], None if ranges is None else ranges[keep]
    header = Header(
        codecs=tuple(codec.spec for codec in listing.codecs),
        inputs=len(inputs.names),
        resolved=not targets or all(chunk.rows["codec"].all() for chunk in chunks),
        stem=stem,
        duplicates=duplicates,
        damage=tuple(damage),
        skipped=tuple(skipped)[:100],
        command=command,
        formats=tuple(format_names),
        key_bytes=_alphabet(chunks) if targets else "",
    )
    sections: dict[str, Section] = {
        "rows": Chunked(ROW.itemsize * sum(len(chunk.rows) for chunk in chunks), lambda: placed_rows(chunks)),
        "keys": Chunked(sum(len(chunk.keys) for chunk in chunks), lambda: (chunk.keys for chunk in chunks)),
        "slots": slots,
        **pack_files(files),
    }
    if notes:
        sections |= {"notes": b"".join(notes), "note_starts": np.cumsum([0, *map(len, notes)], dtype="<i8")}
    return header, sections if ranges is None else sections | {"ranges": ranges}


def _alphabet(chunks: list[Chunk]) -> str:
    """The bytes that occur in keys, in hex."""
    seen = {0, *chunks[0].keys[:4096]}
    for chunk in chunks:
        if others := chunk.keys.translate(None, bytes(seen)):
            seen.update(np.unique(np.frombuffer(others, np.uint8)).tolist())
    return bytes(sorted(seen - {0})).hex()
