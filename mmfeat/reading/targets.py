"""Following a line of an scp or list to its record, and making sure that it is the right one."""

from __future__ import annotations

import bisect
from zlib import crc32

import numpy as np

from ..errors import Damage, Error, FormatError, StaleIndexError, Truncated
from ..formats.codec import Codec, Record
from ..formats.kaldi import records
from ..formats.kaldi.kinds import Kinds, readings_of
from ..formats.listing import decode_key
from ..formats.lists import KEYLESS
from ..indexing.catalog import Index
from ..indexing.inputs import one_file
from ..indexing.scanning import scan_source
from ..indexing.table import DATA, UNSEEN, Entry, Table
from ..jit import Budget
from ..sources.base import Source
from ..sources.version import changed
from .archives import Archives

Found = tuple[int, Record, int, int]
"""A record's offset, description, check and lead."""

# Kaldi forgives a range that ends this many rows late, as rounded segment times do.
_ROW_TOLERANCE = 3
# An archive this small is simply indexed when in any doubt.
_SMALL_ARCHIVE = 16 << 20
_MAX_OWN_INDEXES = 1024
_GLANCE = 32
_budget = Budget(100_000)


def _renames(key: bytes, stored: bytes) -> bool:
    """Whether `key` is `stored` with something added, as sp0.9-utt1 is. utt10 is not utt1's."""
    at = -1
    while (at := key.find(stored, at + 1)) >= 0:
        front, back = key[:at][-1:] + stored[:1], stored[-1:] + key[at + len(stored) :][:1]
        if not any(len(joint) == 2 and joint.isdigit() for joint in (front, back)):
            return True
    return False


def check_range(bounds: list[int], record: Record) -> None:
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


class Targets:
    def __init__(self, archives: Archives) -> None:
        self._archives = archives
        self._index = archives.index
        self._options = archives.index.options
        self._own_indexes: dict[int, Index] = {}
        # The bytes that might be the front of a longer key rather than the end of the previous record.
        self._joins_key = np.zeros(256, np.uint8)
        self._joins_key[list(bytes.fromhex(self._index.table.header["key_bytes"]) + b"-_0123456789")] = 1
        self._joins = self._joins_key.tobytes()

    def resolve(self, table: Table, row: int, entry: Entry, source: Source) -> Found:
        key, offset = table.key_of(entry), entry[1]
        try:
            if offset in (KEYLESS, 0):
                found = self._whole_file(source, key)
            else:
                found = self._keyed(table, row, entry, source, key)
            if table.ranges is not None:
                check_range(table.ranges[row].tolist(), found[1])
        except Damage as damage:
            raise damage.at(source.path, max(offset, 0), decode_key(key)) from None
        return found

    def _whole_file(self, source: Source, key: bytes) -> Found:
        options = self._options._replace(format=self._options.kind, salvage=False)
        scan = scan_source(source, UNSEEN, None, options)
        rows, keys, _ = scan.listing.finish()
        # A lone record under another key is fine in an npz or a command's output, but not in an archive.
        misnamed = scan.format == "ark" and not scan.listing.uses_stem and keys[:-1] != key
        if scan.role != DATA or len(rows) != 1 or (misnamed and not source.path.endswith("|")):
            raise FormatError(
                f"{source.path}: {decode_key(key)!r} names this whole file, which holds {len(rows)} keyed "
                "records; its line lacks an offset or is cut short"
            )
        _, offset, nbytes, height, width, _, number, check, lead, _ = rows[0].item()
        return offset, Record(list(scan.listing.codecs)[number - 1], nbytes, height, width), check, lead

    def _keyed(self, table: Table, row: int, entry: Entry, source: Source, key: bytes) -> Found:
        offset, lead = entry[1], len(key) + 1
        if offset > source.size:
            raise self._stale(entry, source, key, f"the file has only {source.size} bytes")
        start = max(0, offset - lead - 1)
        buffer, base = source.window(start, min(source.size, offset + _GLANCE))
        before = buffer[start - base : offset - base]
        if self._options.renamed:
            lead = 0
        elif not (before[-lead:-1] == key and before[-1] in b" \t") or (
            offset > lead and self._joins[before[0]] and not self._starts_key(table, row, entry, source, key)
        ):
            return self._from_own_index(table, row, entry, source, key)
        parsed = records.parse_at(source, offset, self._options.kind)
        if type(parsed) is dict or self._options.kind:
            readings, kinds = readings_of(parsed), Kinds(self._options.kind)
            if len(readings) > 1 and not self._options.kind and lead:
                return self._from_own_index(table, row, entry, source, key)
            kinds.admit(readings)
            parsed = readings[kinds.choose(readings)]
        head = parsed.codec.head
        if offset + parsed.nbytes > source.size:
            raise Truncated(parsed.nbytes, source.size - offset)
        if lead and (not parsed.codec.ndim or (not head and offset + parsed.nbytes == source.size)):
            # A cut record can pass for a scalar or a last line; the archive's other records tell.
            return self._from_own_index(table, row, entry, source, key)
        if head > _GLANCE:
            buffer, base = source.window(start, offset + head)
        return offset, parsed, crc32(buffer[offset - lead - base : offset + head - base]), lead

    def _starts_key(self, table: Table, row: int, entry: Entry, source: Source, key: bytes) -> bool:
        """Whether the key found before the offset is all of the stored key: 1 is also the end of 11."""
        if not table.sidecar.trusted:
            table = self._index.whole()
        start = entry[1] - len(key) - 1
        if row and (previous := table.entry(row - 1))[5] == entry[5] and 0 < previous[1] < start:
            source.window(previous[1], min(source.size, previous[1] + _GLANCE))
            try:
                readings = readings_of(records.parse_at(source, previous[1], self._options.kind))
                if previous[1] + next(iter(readings.values())).nbytes == start:
                    return True
            except Damage:
                return False
        if source.size < _SMALL_ARCHIVE or entry[5] in self._own_indexes:
            return False
        before = source.read(max(0, start - 64), start)
        longer = (before[-count:] + key for count in range(1, len(before) + 1))
        version, listed = (
            self._archives.version(entry[5]),
            self._index.file(self._index.file(entry[5]).parent).version,
        )
        return (
            version is not None and version.mtime_ns <= listed.mtime_ns and not any(map(table.find, longer))
        )

    def _own_index(self, number: int, source: Source) -> Index:
        if (index := self._own_indexes.get(number)) is None:
            options = self._options._replace(
                format=self._options.kind,
                raw=None,
                column=None,
                keys="record",
                salvage=True,
                duplicates="all",
            )
            index = Index(one_file(source.path), options)
            version = self._archives.version(number)
            if version is None or not index.file(0).version.same_content(version):
                raise changed(source.path)
            if len(self._own_indexes) >= _MAX_OWN_INDEXES:
                self._own_indexes.clear()
            self._own_indexes[number] = index
        return index

    def _from_own_index(self, table: Table, row: int, entry: Entry, source: Source, key: bytes) -> Found:
        """Ask the archive's own index which record lies at the offset, and whether this key may mean it."""
        offset = entry[1]
        index = self._own_index(entry[5], source)
        own = index.whole()
        elsewhere = own.find(key)
        if elsewhere and elsewhere[1][1] == offset:
            stored = elsewhere[1]
        else:
            at = bisect.bisect_left(own.rows["offset"], offset)
            if at == len(own) and (damage := index.damage()):
                raise FormatError(f"{damage[0]}; so {decode_key(key)!r} at byte {offset} cannot be read")
            if at == len(own) or (stored := own.entry(at))[1] != offset:
                raise self._stale(entry, source, key, "no record starts there")
            name = own.key_of(stored)
            ranged = table.ranges is not None and table.ranges[row].max() >= 0
            if name != key and (elsewhere or not (ranged or _renames(key, name))):
                raise self._stale(entry, source, key, f"the record there is {decode_key(name)!r}")
        return offset, Record(own.codecs[stored[6]], *stored[2:5]), stored[7], stored[8]

    def _stale(self, entry: Entry, source: Source, key: bytes, finding: str) -> Error:
        scp = self._index.inputs.path(self._index.file(entry[5]).parent)
        return StaleIndexError(
            f"{scp}: it puts {decode_key(key)!r} at byte {entry[1]} of {source.path}, but {finding}; the archive "
            "was cut or rewritten, so make the scp again (mmfeat index ARCHIVE --scp OUT), or pass "
            "renamed=True if the scp renames keys on purpose"
        )

    def resolve_many(
        self, table: Table, rows: np.ndarray, entries: np.ndarray, codecs: dict[Codec, int]
    ) -> None:
        """Fill in the `entries` of some `rows` that are not yet resolved, file by file and in file order."""
        todo = np.flatnonzero(entries["codec"] == 0)
        todo = todo[np.lexsort((entries["offset"][todo], entries["file"][todo]))]
        for group in np.split(todo, np.flatnonzero(np.diff(entries["file"][todo])) + 1) if len(todo) else ():
            source = self._archives.open(int(entries["file"][group[0]]))
            if getattr(source, "cold", False) and len(group) > 1:
                offsets = entries["offset"][group]
                offsets = offsets[(offsets > 0) & (offsets < source.size)].tolist()
                source.announce([(max(0, at - _GLANCE), min(source.size, at + _GLANCE)) for at in offsets])
            self._resolve_each(table, rows, entries, codecs, source, group[:2])
            if _budget.spend(len(group)) and len(group) > 8:
                group = self._copy_alike(table, entries, codecs, source, group)
            else:
                group = group[2:]
            self._resolve_each(table, rows, entries, codecs, source, group)

    def _resolve_each(
        self,
        table: Table,
        rows: np.ndarray,
        entries: np.ndarray,
        codecs: dict[Codec, int],
        source: Source,
        group: np.ndarray,
    ) -> None:
        resolved = []
        for row, entry in zip(rows[group].tolist(), entries[group].tolist(), strict=True):
            offset, (codec, *sizes), check, lead = self.resolve(table, row, entry, source)
            number = codecs.setdefault(codec, len(codecs) + 1)
            resolved.append((entry[0], offset, *sizes, entry[5], number, check, lead, entry[9]))
        entries[group] = np.array(resolved, entries.dtype)

    def _copy_alike(
        self, table: Table, entries: np.ndarray, codecs: dict[Codec, int], source: Source, group: np.ndarray
    ) -> np.ndarray:
        """Resolve the records that have the first one's header, as embeddings do. Gives the others."""
        model, second, rest = entries[group[0]], entries[group[1]], group[2:]
        codec = list(codecs)[model["codec"] - 1]
        if (
            not (source.mapped and codec.header_decides and model["nbytes"] == second["nbytes"])
            or table.ranges is not None
        ):
            return rest
        from ..indexing.lookup_kernels import match_headers

        offsets, key_nbytes = entries["offset"][rest], entries["key_nbytes"][rest].astype(np.int64)
        inside = (offsets > key_nbytes + 1) & (offsets <= source.size - model["nbytes"])
        tried, offsets, key_nbytes = rest[inside], offsets[inside], key_nbytes[inside]
        header = np.frombuffer(source.read(model["offset"], model["offset"] + codec.head), np.uint8)
        adjacent = np.diff(offsets, prepend=second["offset"]) == model["nbytes"] + key_nbytes + 1
        checks = adjacent.astype(np.int64)
        addresses = offsets + source.map.address  # type: ignore[attr-defined]
        match_headers(
            addresses, table.keys, entries["key_start"][tried], key_nbytes, header, self._joins_key, checks
        )
        # Being adjacent proves a key's start only if the record before it is as long as the model.
        alike = (checks >= 0) & ~(adjacent & np.concatenate(([False], checks[:-1] < 0)))
        for field in "nbytes", "rows", "cols", "codec":
            entries[field][tried[alike]] = model[field]
        entries["check"][tried[alike]], entries["lead"][tried[alike]] = checks[alike], key_nbytes[alike] + 1
        return rest[entries["codec"][rest] == 0]
