"""Kaldi archives and tables (``util/kaldi-table-inl.h``): a key, a space and a record, to the end of the file.

There is no header, count or length, and text and binary records may alternate. A keyless file is one
record with no key; it takes the file's stem.
"""

from __future__ import annotations

import re
import zlib
from typing import Any

from ...errors import Damage, FormatError, Truncated, option
from ...storage.source import Source
from ..codec import Codec, Layout
from ..listing import KEY, MAX_KEY, Hints, Listing, decode_key
from . import records, runs
from .cells import Readings
from .kinds import Kinds, readings_of

BOM = b"\xef\xbb\xbf"
_ENTRY = re.compile(rb"\s*(?:%s\s*)?(%s)?([ \t]|(?=\r?\n))?" % (BOM, KEY))
_KEYLESS = re.compile(rb"\0B|(?:%s)?\s*\[[\s\]]|%s|fLaC[\0\x80]|<\w+>\s+<" % (BOM, records.WAVE))
_BINARY = re.compile(
    rb"\s*%s[ \t](?:\0B|RIF[FX]|NPY[\1-\10]|AUDIO[\1-\10]|PKL\x80|%s)" % (KEY, records.FST_MAGIC)
)
_BRACKETED = re.compile(rb"\s*%s\s+\[\s" % KEY)
_TEXT = re.compile(rb"[^\0-\x08\x0e-\x1f\xff]*")

# A run is tried after so many records of one codec. One that ends at once is not tried again for a while.
_STREAK = 16
_PAUSE = 500


def sniff_binary(head: bytes, size: int) -> bool:
    return bool(_BINARY.match(head) or _KEYLESS.match(head))


def sniff_arrays(head: bytes, size: int) -> bool:
    return sniff_binary(head, size) or bool(_BRACKETED.match(head.removeprefix(BOM)))


def sniff_text(head: bytes, size: int) -> bool:
    # A crash may leave zeros after the last line.
    return bool(_TEXT.fullmatch(head.rstrip(b"\0") if b"\n" in head else head) or _BRACKETED.match(head))


def is_keyless(source: Source) -> bool:
    head = source.peek(0, 64)
    return bool(_KEYLESS.match(head)) and not _BINARY.match(head)


def _fit(source: Source, offset: int, record: Layout) -> None:
    if not source.holds(offset + record.nbytes):
        raise Truncated(record.nbytes, source.size - offset)


def _locate(source: Source, damage: Damage, offset: int, key: bytes | None, is_text: bool) -> FormatError:
    line = None
    if is_text and not source.is_pipe:
        line = 1 + sum(
            source.read(at, min(offset, at + runs.BYTES)).count(b"\n") for at in range(0, offset, runs.BYTES)
        )
    return damage.at(source.path, offset, None if key is None else decode_key(key), line)


class Walk:
    """Steps from record to record, and keeps what the records so far imply for the next."""

    def __init__(self, source: Source, kinds: Kinds) -> None:
        self.source = source
        self.kinds = kinds
        self.pos = 0
        self._seen_binary = False
        self._last_codec: Codec | None = None
        self._runner, self._streak = runs.Runner(), 0
        self._streak_codec: Codec | None = None

    def _key(self) -> tuple[bytes, int, int] | None:
        """The next key, the record's offset, and how far before that the key starts."""
        source, wanted = self.source, self.source.first_read
        while True:
            buffer, base = source.ahead(self.pos, wanted)
            found: Any = _ENTRY.match(buffer, self.pos - base)  # It matches anything.
            key, separator = found.groups()
            start, stop = found.span(1)[0], found.end()
            if key and (separator or (separator is not None and not self._seen_binary)):
                return key, base + stop, stop - start
            at_end = stop + (buffer[stop : stop + 1] == b"\r") >= len(buffer)
            if at_end and base + len(buffer) < source.size:
                wanted = base + len(buffer) - self.pos + (1 if key else 1 + stop - self.pos + base)
            elif not key and at_end:
                return None
            elif at_end and self.kinds.given in records.WORD_KINDS:
                return key, base + stop, stop - start
            else:
                damage: Damage = Truncated()
                if key and len(key) == MAX_KEY:
                    damage = Damage(f"has a key longer than the limit of {MAX_KEY} bytes")
                elif not at_end:
                    seen = buffer[start if key else stop : stop + 8][-40:]
                    damage = Damage(
                        f"does not start with a key and a space but with {seen!r}; the file is damaged"
                    )
                raise _locate(source, damage, base + (start if key else stop), None, not self._seen_binary)

    def step(self) -> tuple[bytes, int, int, Layout | Readings] | None:
        """The next key, offset, key_distance and record (or its readings, if it has several); None at the end."""
        if (entry := self._key()) is None:
            return None
        key, offset, key_distance = entry
        source = self.source
        try:
            parsed = records.parse_at(source, offset, self.kinds.hint(), keep=key_distance)
            record = next(iter(parsed.values())) if isinstance(parsed, dict) else parsed
            self.pos = offset + record.nbytes
            _fit(source, offset, record)
            if record.codec.head:
                self._seen_binary = True
                # Where gzip says that bytes are missing, a lone list of numbers may be part of another.
                if (
                    source.damage
                    and self.pos == source.size
                    and offset == key_distance
                    and record.codec.head < 8
                ):
                    raise Truncated
            elif self.pos == source.size:
                self._check_last_line(offset)
            if parsed is not record or record.codec is not self._last_codec:
                self._admit(parsed, record)
                self._last_codec = record.codec if parsed is record else None
        except Damage as damage:
            is_text = not self._seen_binary and b"\0" < source.peek(offset, 1) < b"\x80"
            raise _locate(source, damage, offset, key, is_text) from None
        return key, offset, key_distance, parsed

    def run(self, last: Layout, wanted: int) -> tuple[runs.Run, int] | None:
        """The records like `last` that lie from `pos` on, and their buffer's offset. Moves nothing."""
        self._streak = self._streak + 1 if last.codec is self._streak_codec else 0
        self._streak_codec = last.codec
        if self._streak < _STREAK or not runs.can_run(last.codec):
            return None
        buffer, base = self.source.ahead(self.pos, wanted)
        run = self._runner.run(buffer, self.pos - base, last)
        if len(run.key_sizes) < runs.WORTHWHILE:
            self._streak = -_PAUSE
        return (run, base) if len(run.key_sizes) else None

    def _admit(self, parsed: Layout | Readings, record: Layout) -> None:
        kinds, source, readings = self.kinds, self.source, readings_of(parsed)
        viable = kinds.viable or set()
        if viable and record.codec.head and not viable & readings.keys() and not source.holds(self.pos + 1):
            # Cut in the right place, a list of numbers looks like a scalar, and a posterior like a list.
            if record.codec.kind == "int" or (record.codec.kind == "ints" and "posterior" in viable):
                raise Truncated
        if viable and "token" in readings and "token" not in viable and not kinds.given:
            # Among arrays, a line such as "progress 100" is stray output. Kaldi ends its own with a space.
            readings.pop("vector", None)
            if (
                "int" in readings
                and "ints" not in viable
                and not source.peek(self.pos - 3, 3).strip(b"\r\n").endswith(b" ")
            ):
                del readings["ints"]
        kinds.admit(readings)

    def _check_last_line(self, offset: int) -> None:
        line = self.source.peek(offset, self.pos - offset)
        if line.endswith((b"\n", b"]")):
            return
        may_be_empty = self.kinds.given in records.WORD_KINDS or self.kinds.viable == {"token"}
        if self._seen_binary or self.source.damage or not (line.strip() or may_be_empty):
            raise Truncated


def keyless_record(source: Source, kind: str | None, key: str) -> tuple[int, Layout]:
    """The offset and the record of a file that has no key."""
    offset = len(BOM) if source.peek(0, 3) == BOM else 0
    kinds = Kinds(kind)
    try:
        if source.peek(0, 1) == b"<":
            raise Damage("is a Kaldi model, which mmfeat does not read")
        readings = readings_of(records.parse_at(source, offset, kind, alone=True))
        kinds.admit(readings)
        record = readings[kinds.choose(readings)]
        _fit(source, offset, record)
        # Audio files carry tags after their samples; anything else there would be a record lost.
        if not record.codec.is_audio and source.peek(offset + record.nbytes, 4096).strip():
            raise Damage(f"is followed by more data at byte {offset + record.nbytes}, but has no key")
        if record.codec.kind in ("int", "real") and not kind:
            raise Damage(
                "is one bare number, as a cut vector would be; if it is whole, "
                f"pass {option('format', 'int')} or {option('format', 'real')}"
            )
    except Damage as damage:
        raise damage.at(source.path, offset, key) from None
    return offset, record


def _list_records(source: Source, kinds: Kinds, listing: Listing) -> bool:
    """False if a later record showed that earlier ones were listed as the wrong kind."""
    walk, guessed = Walk(source, kinds), set()
    while entry := walk.step():
        key, offset, key_distance, record = entry
        if isinstance(record, dict):
            kind = kinds.choose(record)
            guessed.add(kind)
            record = record[kind]
        if guessed and not guessed <= (kinds.viable or set()):
            return False
        listing.add(
            key,
            offset,
            record,
            zlib.crc32(source.peek(offset - key_distance, key_distance + record.codec.head)),
            key_distance,
        )
        if found := walk.run(record, runs.BYTES if record.nbytes < runs.SMALL else 0):
            walk.pos = runs.list_run(*found, listing)
    return True


def scan(source: Source, hints: Hints, listing: Listing) -> None:
    if hints.kind not in records.WORD_KINDS and is_keyless(source):
        listing.uses_stem = True
        listing.add_from(source, hints.stem, *keyless_record(source, hints.kind, hints.stem))
        return
    kinds = Kinds(hints.kind)
    while not _list_records(source, kinds, listing):
        listing.clear()
