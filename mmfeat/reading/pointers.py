"""Following a file and an offset to a record, and making sure that it is the one the key means."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from typing import Any
from zlib import crc32

from ..errors import Damage, FormatError, StaleIndexError, Truncated
from ..formats.codec import Layout
from ..formats.kaldi import matrix, records
from ..formats.kaldi.kinds import Kinds, readings_of
from ..formats.listing import decode_key
from ..indexing.catalog import Index, own_index
from ..indexing.scanning import scan_source
from ..indexing.table import DATA, UNSEEN, Table
from ..options import Options
from ..storage.source import Source

Found = tuple[int, Layout, int, int]
"""A record's offset, description, check and lead."""

GLANCE = 32
"""More than the header of any matrix or vector."""
# An archive this small is simply indexed when in any doubt.
SMALL_ARCHIVE = 16 << 20
# Kaldi forgives a range that ends this many rows late, as rounded segment times do.
_ROW_TOLERANCE = 3
_MAX_OWN_INDEXES = 1024
_BY_START = {matrix.MARKER + token: codec for token, codec in matrix.MARKED.items()}


def _renames(key: bytes, stored: bytes) -> bool:
    """Whether `key` is `stored` with something added, as sp0.9-utt1 is. utt10 is not utt1's."""
    at = -1
    while (at := key.find(stored, at + 1)) >= 0:
        front, back = key[:at][-1:] + stored[:1], stored[-1:] + key[at + len(stored) :][:1]
        if not any(len(joint) == 2 and joint.isdigit() for joint in (front, back)):
            return True
    return False


def _names_another(key: bytes, table: Table) -> bool:
    """Whether the start or the end of `key`, as in rec1-0001, is itself a key of the archive."""
    cuts = [at for at, byte in enumerate(key) if byte in b"-_.:/#"]
    return any(table.find(key[:at]) or table.find(key[at + 1 :]) for at in cuts)


def _check_range(bounds: list[int], record: Layout) -> None:
    first, last, left, right = bounds
    codec = record.codec
    if max(bounds) < 0:
        return
    if not (codec.is_array and codec.ndim and (left < 0 or codec.ndim == 2)):
        raise Damage(
            f"is a {codec.name} record of shape {record.shape}, which cannot take its scp line's range"
        )
    if first > record.rows or last >= record.rows + _ROW_TOLERANCE or right >= record.cols:
        ranges = ",".join(f"{low}:{high}" if low >= 0 else ":" for low, high in (bounds[:2], bounds[2:]))
        raise Damage(
            f"has the shape {record.shape}, so its scp line's range [{ranges}] is too long (ends are inclusive)"
        )


class Follower:
    """`joins` has a flag for each byte that could be part of a key rather than the end of a record."""

    def __init__(self, options: Options, joins: bytes) -> None:
        self._options, self._kind, self._joins = options, options.kind, joins
        self._is_special = options.renamed or options.kind is not None
        self._own_indexes: dict[tuple[Any, ...], Index] = {}

    def glance(self, source: Source, key: bytes | None, offset: int) -> tuple[Layout, int, int] | None:
        """The usual case, quickly: a matrix or vector just after its own key. Gives it, its check and lead."""
        lead = len(key) + 1 if key else 0
        if not lead < offset <= source.size - GLANCE or self._is_special:
            return None
        buffer, base = source.window(offset - lead - 1, offset + GLANCE)
        front = buffer[offset - lead - 1 - base : offset + GLANCE - base]
        if key and (front[1:lead] != key or front[lead] != 32 or self._joins[front[0]]):
            return None
        if (codec := _BY_START.get(front[lead + 1 : lead + 6])) is None:
            return None
        try:
            record = matrix.parse(codec, front, lead + 1, len(front))
        except Damage:
            return None
        return (
            (record, crc32(front[1 : lead + 1 + codec.head]), lead)
            if offset + record[1] <= source.size
            else None
        )

    def follow(
        self,
        source: Source,
        key: bytes | None,
        offset: int,
        bounds: list[int] | None,
        starts_key: Callable[[], bool],
    ) -> Found:
        """The record at `offset`, or the whole file's if that is not positive. With no key, none is checked.

        `starts_key` is asked whether a key found before the offset is all of the stored one, when the
        byte before it leaves that in doubt: 1 is also the end of 11.
        """
        if bounds is None and (plain := self.glance(source, key, offset)):
            return offset, *plain
        try:
            if offset > 0:
                found = self._keyed(
                    source, None if self._options.renamed else key, offset, bounds, starts_key
                )
            else:
                found = self._whole_file(source, key)
            if bounds is not None:
                _check_range(bounds, found[1])
        except Damage as damage:
            raise damage.at(source.path, max(offset, 0), decode_key(key) if key else None) from None
        return found

    def _whole_file(self, source: Source, key: bytes | None) -> Found:
        scan = scan_source(source, UNSEEN, None, self._options._replace(format=self._kind, salvage=False))
        rows, keys, _ = scan.listing.finish()
        # A lone record under another key is fine in an npz or a command's output, but not in an archive.
        misnamed = key and scan.format == "ark" and not scan.listing.uses_stem and keys[:-1] != key
        if scan.role != DATA or len(rows) != 1 or (misnamed and not source.path.endswith("|")):
            whose = f" for {decode_key(key)!r}" if key else ""
            raise FormatError(
                f"{source.path}: the location{whose} names this whole file, which holds {len(rows)} keyed "
                "records; it lacks an offset or is cut short"
            )
        _, offset, nbytes, height, width, _, number, check, lead, _ = rows[0].item()
        return offset, Layout(list(scan.listing.codecs)[number - 1], nbytes, height, width), check, lead

    def _keyed(
        self, source: Source, key: bytes | None, offset: int, bounds: Any, starts_key: Callable[[], bool]
    ) -> Found:
        size, lead = source.size, len(key) + 1 if key else 0
        if offset > size:
            raise _stale(source, key, offset, f"the file has only {size} bytes")
        start = offset - lead - 1 if offset > lead else 0
        buffer, base = source.window(start, offset + GLANCE if offset + GLANCE < size else size)
        before = buffer[start - base : offset - base]
        if key:
            if before[-lead:-1] != key or before[-1] not in b" \t":
                return self._from_own_index(source, key, offset, bounds)
            if offset > lead and self._joins[before[0]] and not starts_key():
                return self._from_own_index(source, key, offset, bounds)
        elif buffer[offset - base : offset - base + 1] != b"\0":
            _check_text_start(source, offset, before)
        record = records.parse_at(source, offset, self._kind)
        if type(record) is dict or self._kind:
            readings, kinds = readings_of(record), Kinds(self._kind)
            if len(readings) > 1 and not self._kind and (key or self._options.renamed):
                return self._from_own_index(source, key, offset, bounds)
            kinds.admit(readings)
            record = readings[kinds.choose(readings)]
        codec, nbytes = record.codec, record.nbytes
        if offset + nbytes > size:
            raise Truncated(nbytes, size - offset)
        if key and (not codec.ndim or (not codec.head and offset + nbytes == size)):
            # A cut record can pass for a scalar or a last line; the archive's other records tell.
            return self._from_own_index(source, key, offset, bounds)
        if codec.head > GLANCE:
            buffer, base = source.window(start, offset + codec.head)
        return offset, record, crc32(buffer[offset - lead - base : offset + codec.head - base]), lead

    def _own_index(self, source: Any) -> Index:
        name = source.path, source.version.size, source.version.mtime_ns, source.version.digest
        if (index := self._own_indexes.get(name)) is None:
            index = own_index(source.path, source.version, self._options)
            if len(self._own_indexes) >= _MAX_OWN_INDEXES:
                self._own_indexes.clear()
            self._own_indexes[name] = index
        return index

    def _from_own_index(
        self, source: Source, key: bytes | None, offset: int, bounds: list[int] | None
    ) -> Found:
        """Ask the archive's own index which record lies at the offset, and whether this key may mean it."""
        index = self._own_index(source)
        own = index.whole()
        elsewhere = own.find(key) if key else None
        if elsewhere and elsewhere[1][1] == offset:
            stored = elsewhere[1]
        else:
            at = bisect.bisect_left(own.rows["offset"], offset)
            if at == len(own) and (damage := index.damage()):
                raise FormatError(f"{damage[0]}; so {_subject(key)} at byte {offset} cannot be read")
            if at == len(own) or (stored := own.entry(at))[1] != offset:
                raise _stale(source, key, offset, "no record starts there")
            name = own.key_of(stored)
            is_part = bounds is not None and max(bounds) >= 0
            if (
                key
                and name != key
                and (elsewhere or not (_renames(key, name) or (is_part and not _names_another(key, own))))
            ):
                raise _stale(source, key, offset, f"the record there is {decode_key(name)!r}")
        return offset, Layout(own.codecs[stored[6]], *stored[2:5]), stored[7], stored[8]


def _check_text_start(source: Source, offset: int, before: bytes) -> None:
    """With no key to check, the middle of a binary record must not pass for a line of text."""
    if not before.isspace() and not source.peek(offset, 4).startswith((b"RIF", b" [", b"NPY", b"AUDI")):
        raise _stale(source, None, offset, "no record starts there")


def _subject(key: bytes | None) -> str:
    return repr(decode_key(key)) if key else "a record"


def _stale(source: Source, key: bytes | None, offset: int, finding: str) -> StaleIndexError:
    return StaleIndexError(
        f"{source.path}: {_subject(key)} should be at byte {offset}, but "
        f"{finding}; the archive was cut or rewritten, so make the scp again (mmfeat index ARCHIVE --scp OUT), "
        "or pass renamed=True if the scp renames keys on purpose"
    )
