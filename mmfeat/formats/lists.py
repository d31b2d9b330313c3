"""Files that list where records are: Kaldi's scp (``util/kaldi-io.cc``) and Merlin-style ``.lst`` lists.

    scp   key location    the location is path, path:offset or `command |`, each perhaps with
                          [first:last] or [first:last,first:last], both ends included
    lst   id inputs_path [labels_path]

Lines are split with NumPy, a megabyte at a time, so that no Python object is made for most of them.
"""

from __future__ import annotations

import array
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..errors import FormatError, UsageError, option
from ..storage.source import Source
from ..urls import is_url
from .codec import Layout
from .listing import BOM, KEY, MAX_KEY, ROW, Listing
from .strings import Strings, checksums, windows

KEYLESS = -1
"""The offset of a line that names a whole file or a command."""
MAX_LOCATION = 1 << 16
COLUMNS = ("inputs", "labels")

_CHUNK = 1 << 20
_MAX_DIGITS = 18
_AXIS = rb"\s*(?:(\d{1,18})\s*:\s*(\d{1,18})|:)\s*"
_RANGED = re.compile(rb"([^\[]+?)\s*\[%s(?:,%s)?\]" % (_AXIS, _AXIS))
_SCP_LINE = re.compile(
    rb"\s*%s[ \t]+(?:(\S[^\0\n]*):\d+(?:\[[\d:, ]+\])?|[^\0\n]*\||(\S[^\0\n]*?))[ \t\r]*(?:\n|\Z)" % KEY
)


def sniff_scp(head: bytes, path: str) -> bool:
    """Whether the first line's value looks like a location rather than like words."""
    line = _SCP_LINE.match(head.removeprefix(BOM))
    if not line:
        return False
    named = os.fsdecode(line[1] or line[2] or b"")
    if not named or (line[1] and re.search(r"/|\.\w", named)):
        return True
    if is_url(path):  # Looking would take a request, and no table of words starts with such a name.
        return bool(re.search(r"\.(ark|mat|npy|wav|flac|htk|fec|ft)(\.gz)?\Z", named))
    return names_a_file(named, path)


def names_a_file(name: str, listed_in: str) -> bool:
    """Whether the name leads to a file, from the working directory or from the list's folder."""
    return any(os.path.isfile(os.path.join(folder, name)) for folder in ("", os.path.dirname(listed_in)))


class NoSuchColumn(FormatError):
    """No line of a list has the column, as a test list has no labels."""


class ParsedList(NamedTuple):
    """The lines of a list. A row's `file` counts into `locations`; a command keeps its closing `|`."""

    listing: Listing
    locations: list[bytes]
    ranges: np.ndarray | None
    """For each row, the first row, last row, first column and last column; -1 where open."""
    command_line: int | None
    notes: list[bytes] | None = None
    """For each row, what else a manifest says about where its record is."""


def split_range(location: bytes) -> tuple[bytes, list[int]]:
    """A location that ends with a bracket, as the rest and the four bounds. Raises ValueError."""
    found = _RANGED.fullmatch(location)
    bounds = [-1 if bound is None else int(bound) for bound in found.groups()[1:]] if found else []
    if not found or bounds[0] > bounds[1] or bounds[2] > bounds[3]:
        raise ValueError(
            f"has the range {os.fsdecode(location[location.find(b'[') :][:60])!r}; write [first:last] or "
            "[first:last,first:last], with both ends included and ':' for a whole axis"
        )
    return found[1], bounds


def location_of(path: str) -> bytes:
    """A path as an scp must spell it for Kaldi to take it as that path."""
    location = os.fsencode(path)
    if re.search(rb"[\0-\x1f]|[|\] ]\Z|:\d+\Z", location):
        raise UsageError(
            f"an scp cannot name {path!r}: a reader would take it for a command, a range or an offset"
        )
    return b"./" + location if location.startswith((b"|", b" ", b"-")) else location


class _Lines:
    """The whitespace-separated fields of a chunk of whole lines, as arrays of positions."""

    def __init__(self, path: str, text: bytes, line: int) -> None:
        self.path, self.text, self.line = path, text, line
        self.data = data = np.frombuffer(text, np.uint8)
        gaps = np.flatnonzero(data <= 32)
        chars = data[gaps]
        if len(odd := gaps[(chars != 32) & (chars - np.uint8(9) > 4)]):
            raise self.error(
                odd[0], f"holds the control character {text[odd[0] : odd[0] + 1]!r}; it is not text"
            )
        newline = chars == 10
        self.newlines = int(np.count_nonzero(newline))
        returns = gaps[chars == 13]
        if len(lone := returns[data[returns + 1] > 32]):
            raise self.error(lone[0], "ends with a bare carriage return; save the file with LF or CRLF")
        before = np.concatenate(([-1], gaps[:-1]))
        is_field = gaps - before > 1
        self.starts, self.stops = before[is_field] + 1, gaps[is_field]
        numbers = (np.cumsum(newline, dtype=np.int32) - newline)[is_field]
        self.first = np.flatnonzero(np.diff(numbers, prepend=-1))
        self.counts = np.diff(self.first, append=len(numbers))

    def number(self, pos: int) -> int:
        return self.line + self.text.count(b"\n", 0, pos)

    def error(self, pos: int, cause: str) -> FormatError:
        return FormatError(f"{self.path}: line {self.number(pos)} {cause}")

    def refuse(self, wrong: np.ndarray, cause: str) -> None:
        if wrong.any():
            field = self.first[wrong.argmax()]
            key = os.fsdecode(self.text[self.starts[field] : self.stops[field]][:80])
            raise self.error(self.starts[field], f"({key!r}) {cause}")

    def strings(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Those spans as an array of byte strings."""
        sizes = stops - starts
        width = int(sizes.max())
        if width * len(sizes) > 32 * _CHUNK:
            return np.array([self.text[low:high] for low, high in zip(starts, stops, strict=True)], object)
        grid = windows(self.text + bytes(width), starts, width)
        shortest = int(sizes.min())
        grid[:, shortest:] *= np.arange(shortest, width) < sizes[:, None]
        return grid.view(f"S{width}").ravel()


def _chunks(source: Source) -> Iterator[_Lines]:
    pos, line = 0, 1
    while pos < source.size:
        text = source.peek(pos, _CHUNK)
        if pos + len(text) < source.size:
            text = text[: text.rfind(b"\n") + 1]
            if not text:
                raise FormatError(
                    f"{source.path}: line {line} is longer than {_CHUNK} bytes; it is not a list"
                )
        pos += len(text)
        if not text.isascii():  # Joining files leaves their byte order marks in the middle.
            text = text.removeprefix(BOM).replace(b"\n" + BOM, b"\n")
        lines = _Lines(source.path, text if text.endswith(b"\n") else text + b"\n", line)
        line += lines.newlines
        if len(lines.first):
            yield lines


def _split_offsets(lines: _Lines, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each location's offset, and where its path stops."""
    offsets, colons = np.zeros(len(stops), np.int64), stops - 1
    reading = np.ones(len(stops), bool)
    for place in range(_MAX_DIGITS):
        digits = lines.data[colons] - np.uint8(48)
        reading &= digits < 10
        if not reading.any():
            break
        offsets += (digits * reading).astype(np.int64) * 10**place
        colons -= reading
    found = (lines.data[colons] == ord(":")) & (colons < stops - 1) & (colons > starts)
    return np.where(found, offsets, KEYLESS), np.where(found, colons, stops)


def parse(source: Source, column: str | None) -> ParsedList:
    """Read an scp, or with `column` that column of a .lst list."""
    if column and column not in COLUMNS:
        raise UsageError(
            f"{source.path}: {option('column', column)} is unknown; choose from {', '.join(COLUMNS)}"
        )
    listing = Listing()
    numbers: dict[bytes, int] = {}
    ranged: dict[int, np.ndarray] = {}
    command_line = None
    for lines in _chunks(source):
        first = lines.first
        field = 1 + (COLUMNS.index(column) if column else 0)
        if column and not listing.count and (lines.counts <= field).all():
            raise NoSuchColumn(f"{source.path}: the list has no {column} column")
        lines.refuse(lines.counts <= field, f"has no {column or 'location'} after its key")
        if column:
            lines.refuse(lines.counts > 3, "has more than three fields; paths in a .lst cannot hold spaces")
        starts = lines.starts[first + field]
        stops = lines.stops[first + (field if column else lines.counts - 1)]
        key_sizes = lines.stops[first] - lines.starts[first]
        lines.refuse(key_sizes > MAX_KEY, f"has a key longer than the limit of {MAX_KEY} bytes")
        lines.refuse(
            stops - starts > MAX_LOCATION, f"has a location longer than the limit of {MAX_LOCATION} bytes"
        )
        rows = np.zeros(len(first), ROW)
        rows["offset"] = KEYLESS
        if not column:
            if len(bracketed := np.flatnonzero(lines.data[stops - 1] == ord("]"))):
                ranged[listing.count] = _cut_ranges(lines, bracketed, starts, stops)
            if command_line is None and len(piped := stops[lines.data[stops - 1] == ord("|")]):
                command_line = lines.number(piped[0])
            rows["offset"], stops = _split_offsets(lines, starts, stops)
        # Neighbouring lines mostly name the same archive, so only the changes become Python objects.
        paths = lines.strings(starts, stops)
        changes = np.flatnonzero(np.concatenate(([True], paths[1:] != paths[:-1])))
        files = [numbers.setdefault(path, len(numbers)) for path in paths[changes].tolist()]
        rows["file"], rows["key_nbytes"] = np.repeat(files, np.diff(changes, append=len(paths))), key_sizes
        keys = Strings(lines.text, lines.starts[first], key_sizes)
        listing.add_run(rows, keys.packed(), keys.checksums())
    return ParsedList(listing, list(numbers), joined_ranges(ranged, listing.count), command_line)


def joined_ranges(parts: dict[int, np.ndarray], count: int) -> np.ndarray | None:
    """The ranges of `count` rows, from those of some stretches of them by their first row."""
    if not parts:
        return None
    ranges = np.full((count, 4), -1)
    for row, bounds in parts.items():
        ranges[row : row + len(bounds)] = bounds
    return ranges


def _cut_ranges(lines: _Lines, which: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """Take the ranges off those lines' locations, moving their `stops`, and give every line's bounds."""
    parts = []
    for start, stop in zip(starts[which].tolist(), stops[which].tolist(), strict=True):
        try:
            parts.append(split_range(lines.text[start:stop]))
        except ValueError as error:
            raise lines.error(start, str(error)) from None
    bounds = np.full((len(starts), 4), -1)
    bounds[which] = [part[1] for part in parts]
    stops[which] = starts[which] + [len(part[0]) for part in parts]
    return bounds


def text_lines(source: Source, limit: int) -> Iterator[tuple[int, bytes]]:
    """The number and the stripped text of each line that is not blank. `limit` is the longest, in bytes."""
    number, rest = 0, b""
    for pos in range(0, source.size, _CHUNK):
        lines = (rest + source.peek(pos, _CHUNK)).split(b"\n")
        rest = lines.pop() if pos + _CHUNK < source.size and len(lines[-1]) <= limit else b""
        for line in lines:
            number += 1
            if len(line) > limit:
                raise FormatError(f"{source.path}: line {number} is longer than the limit of {limit} bytes")
            if text := line.removeprefix(BOM).strip():
                if b"\r" in text:
                    raise FormatError(
                        f"{source.path}: line {number} ends with a bare carriage return; save the file with LF or CRLF"
                    )
                yield number, text


class ListBuilder:
    """Collects the lines of a list that is parsed a line at a time."""

    def __init__(self) -> None:
        self._listing = Listing()
        self._numbers: dict[bytes, int] = {}
        self._keys: list[bytes] = []
        self._fields, self._ranges = array.array("q"), array.array("q")

    def add(
        self,
        key: bytes,
        path: bytes,
        bounds: tuple[int, int, int, int],
        offset: int = KEYLESS,
        layout: Layout | None = None,
        header_crc: int = 0,
    ) -> None:
        """A line that says all about its record gives the `layout`, and the checksum that its header must have."""
        self._keys.append(key)
        self._ranges.extend(bounds)
        self._fields.extend((self._numbers.setdefault(path, len(self._numbers)), offset, len(key)))
        stated = (self._listing.number(layout.codec), *layout[1:], header_crc) if layout else [0] * 5
        self._fields.extend(stated)

    def finish(self) -> ParsedList:
        rows, ranges = np.zeros(len(self._keys), ROW), np.array(self._ranges).reshape(-1, 4)
        names = "file", "offset", "key_nbytes", "codec", "nbytes", "rows", "cols", "header_crc"
        for name, column in zip(names, np.array(self._fields).reshape(-1, len(names)).T, strict=True):
            rows[name] = column
        self._listing.add_run(rows, b"\0".join([*self._keys, b""]), checksums(self._keys))
        return ParsedList(self._listing, list(self._numbers), ranges if (ranges != -1).any() else None, None)
