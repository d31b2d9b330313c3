"""Resolving the lines of an scp or list, one at a time or many at once."""

from __future__ import annotations

import numpy as np

from ..errors import Damage
from ..formats.codec import Codec
from ..formats.kaldi import records
from ..formats.kaldi.kinds import readings_of
from ..indexing.table import Entry, Table
from ..storage.source import Source
from .archives import Archives
from .budget import Budget
from .pointers import GLANCE, SMALL_ARCHIVE, Follower, Found

_budget = Budget(100_000)


class Targets:
    def __init__(self, archives: Archives) -> None:
        self._archives = archives
        self._index = index = archives.index
        self._joins_key = np.zeros(256, np.uint8)
        self._joins_key[list(bytes.fromhex(index.table.header["key_bytes"]) + b"-_0123456789")] = 1
        self.follower = Follower(index.options, self._joins_key.tobytes())

    def resolve(self, table: Table, row: int, entry: Entry, source: Source) -> Found:
        key = table.key_of(entry)
        bounds = None if table.ranges is None else table.ranges[row].tolist()
        return self.follower.follow(
            source, key, entry[1], bounds, lambda: self._starts_key(row, entry, source, key)
        )

    def _starts_key(self, row: int, entry: Entry, source: Source, key: bytes) -> bool:
        """Sure if the previous line's record ends where the key starts. Indexing a large archive is dear,
        so it is also believed if the archive is older than the scp and no longer key in the scp fits."""
        index = self._index
        table, start = index.whole(), entry[1] - len(key) - 1
        if row and (previous := table.entry(row - 1))[5] == entry[5] and 0 < previous[1] < start:
            source.window(previous[1], min(source.size, previous[1] + GLANCE))
            try:
                readings = readings_of(records.parse_at(source, previous[1], index.options.kind))
            except Damage:
                return False
            if previous[1] + next(iter(readings.values())).nbytes == start:
                return True
        version = self._archives.version(entry[5])
        if source.size < SMALL_ARCHIVE or version is None:
            return False
        if version.mtime_ns > index.file(index.file(entry[5]).parent).version.mtime_ns:
            return False
        before = source.read(max(0, start - 64), start)
        for count in range(1, len(before) + 1):
            if not self._joins_key[before[-count]]:
                break
            if table.find(before[-count:] + key):
                return False
        return True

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
                source.announce([(max(0, at - GLANCE), min(source.size, at + GLANCE)) for at in offsets])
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
        entries["header_crc"][tried[alike]], entries["key_distance"][tried[alike]] = (
            checks[alike],
            key_nbytes[alike] + 1,
        )
        return rest[entries["codec"][rest] == 0]
