"""Stepping over many like records at once, which matters when each is small.

Nothing here decides what a record is. A run repeats what the parser said of an earlier record with the same
header, and simply ends at anything else, for the parser to look at.
"""

from __future__ import annotations

import functools
import itertools
import re
import zlib
from typing import NamedTuple

import numpy as np

from ...errors import Damage
from ...sources.base import Buffer
from ..codec import Codec, Record
from ..listing import KEY, ROW, Listing, checksums
from . import matrix, text

BYTES = 1 << 22
"""How far one run should reach."""
_MAX_IDENTICAL = 1 << 15
# A byte order mark is no part of a key, so such a key is left to the parser.
_KEY = rb"((?!\xef\xbb\xbf)%s) " % KEY
_LINES = {
    text.TOKEN: rb"(?!\s*\[\s)%s\n" % text.LINE,
    text.INT: rb"(?:0|[1-9]\d{0,8})[ \r]*\n",
    text.REAL_SCALAR: rb"(?:0|[1-9]\d{0,8})(?:\.\d+)?[ \r]*\n",
}
_MATRICES = frozenset(matrix.MARKED.values())


class Run(NamedTuple):
    """Records that follow one another, each after its key and one space."""

    keys: list[bytes]
    records: Record | list[Record]
    """One for all, or one each."""
    headers: bytes | list[bytes]
    sizes: list[int] | None = None
    """The size of each, if the one record does not give it."""


def can_run(codec: Codec) -> bool:
    return codec in _MATRICES or codec in _LINES


def _adjacent(pattern: bytes, buffer: Buffer, start: int, stop: int) -> list:
    # The second branch swallows the rest at the first mismatch, and shows as an empty match.
    found = re.compile(pattern + rb"|.+", re.DOTALL).findall(buffer, start, stop)
    if found and not any(found[-1]):
        found.pop()
    return found


@functools.cache
def _header_pattern(codec: Codec) -> re.Pattern[bytes]:
    """Captures a key, a header, and the part of the header that gives the shape."""
    token = re.escape(matrix.MARKER + codec.name.encode() + b" ")
    sizes = rb".{8}(.{8})" if isinstance(codec, matrix.Compressed) else rb"(.{%d})" % (codec.head - 5)
    return re.compile(rb"%s(%s%s)" % (_KEY, token, sizes), re.DOTALL)


def _of_any_shape(buffer: Buffer, pos: int, stop: int, codec: Codec, shapes: dict[bytes, Record]) -> Run:
    keys, records, headers = [], [], []
    match, head, end = _header_pattern(codec).match, codec.head, len(buffer)
    while found := match(buffer, pos, stop):
        key, header, sizes = found.groups()
        offset = found.end() - head
        if (record := shapes.get(sizes)) is None:
            try:
                record = shapes[sizes] = matrix.parse(codec, buffer, offset, end)
            except Damage:
                break
        pos = offset + record[1]
        if pos > end or not record[3]:  # An empty matrix may or may not have four bytes more.
            break
        keys.append(key)
        records.append(record)
        headers.append(header)
    return Run(keys, records, headers)


class Runner:
    def __init__(self) -> None:
        self._shapes: dict[Codec, dict[bytes, Record]] = {}
        self._identical: tuple[Record, bytes] | None = None

    def run(self, buffer: Buffer, start: int, last: Record) -> Run:
        """The records from `start` that have the codec of the `last` one before it."""
        codec, stop = last.codec, min(len(buffer), start + BYTES)
        if codec in _LINES:
            pairs = _adjacent(rb"%s(%s)" % (_KEY, _LINES[codec]), buffer, start, stop)
            return Run([pair[0] for pair in pairs], last, b"", [len(pair[1]) for pair in pairs])
        if self._identical is not None and self._identical[0] == last:
            header = self._identical[1]
            pattern = rb"%s%s.{%d}" % (_KEY, re.escape(header), last.nbytes - len(header))
            if len(keys := _adjacent(pattern, buffer, start, stop)) > 8:
                return Run(keys, last, header)
        shapes = self._shapes.setdefault(codec, {})
        if len(shapes) > 1 << 16:
            shapes.clear()
        # Only a short look at first: if all are alike, as embeddings are, there is the faster way above.
        look = start + 64 * last.nbytes if self._identical is None and len(shapes) < 2 else stop
        run = _of_any_shape(buffer, start, min(stop, look), codec, shapes)
        alike = len(run.keys) > 8 and last.nbytes < _MAX_IDENTICAL and len(set(run.headers)) == 1
        self._identical = (run.records[0], run.headers[0]) if alike else None  # type: ignore[assignment]
        return run


def _extended(crcs: np.ndarray, suffix: bytes) -> np.ndarray:
    """`zlib.crc32(suffix, crc)` for each. That is affine in the bits of `crc`, so 33 calls determine it."""
    base = zlib.crc32(suffix)
    result = np.full(len(crcs), base, np.uint32)
    for shift in range(0, 32, 8):
        table = np.zeros(1, np.uint32)
        for bit in range(shift, shift + 8):
            table = np.concatenate((table, table ^ np.uint32(zlib.crc32(suffix, 1 << bit) ^ base)))
        result ^= table.take(crcs >> shift & 255)
    return result


def list_run(run: Run, pos: int, listing: Listing) -> int:
    """Add a run that starts at `pos` to the listing, and give the position after it."""
    packed, hashes = b"\0".join([*run.keys, b""]), checksums(run.keys)
    rows = np.zeros(len(run.keys), ROW)
    leads = np.diff(np.flatnonzero(np.frombuffer(packed, np.uint8) == 0), prepend=-1)
    if isinstance(run.records, Record):
        codec, sizes, rows["rows"], rows["cols"] = run.records
    else:
        codecs, sizes, rows["rows"], rows["cols"] = zip(*run.records, strict=True)  # type: ignore[assignment]
        codec = codecs[0]
    rows["nbytes"] = run.sizes or sizes
    ends = pos + np.cumsum(leads + rows["nbytes"])
    rows["offset"], rows["codec"] = ends - rows["nbytes"], listing.number(codec)
    rows["lead"], rows["key_nbytes"] = leads, leads - 1
    if isinstance(run.headers, bytes):
        rows["check"] = _extended(hashes, b" " + run.headers)
    else:
        rows["check"] = checksums(run.headers, map(zlib.crc32, itertools.repeat(b" "), hashes.tolist()))
    listing.add_run(rows, packed, hashes)
    return int(ends[-1])
