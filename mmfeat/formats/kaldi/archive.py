"""Kaldi archives and tables (``util/kaldi-table-inl.h``): a key, a space and a record, to the end of the file.

There is no header, count or length, and text and binary records may alternate. A keyless file is one
record with no key; it takes the file's stem.
"""

from __future__ import annotations

import itertools
import re
import zlib
from collections.abc import Iterator

import numpy as np

from ...errors import Damage, FormatError, Truncated
from ...sources.base import Source
from ..codec import Codec, Record
from ..listing import MAX_KEY, ROW, Hints, Listing, checksums, decode_key
from . import records, text
from .cells import Readings
from .kinds import Kinds, readings_of

KEY = rb"[!-~\x80-\xfe]{1,%d}" % MAX_KEY
BOM = b"\xef\xbb\xbf"
_ENTRY = re.compile(rb"\s*(?:%s\s*)?(%s)?([ \t]|(?=\r?\n))?" % (BOM, KEY))
_KEYLESS = re.compile(rb"\0B|(?:%s)?\s*\[[\s\]]|%s|fLaC[\0\x80]|<\w+>\s+<" % (BOM, records.WAVE))
_BINARY = re.compile(
    rb"\s*%s[ \t](?:\0B|RIF[FX]|NPY[\1-\10]|AUDIO[\1-\10]|PKL\x80|%s)" % (KEY, records.FST_MAGIC)
)
_BRACKETED = re.compile(rb"\s*%s\s+\[\s" % KEY)
_TEXT = re.compile(rb"[^\0-\x08\x0e-\x1f\xff]*")

# After so many alike, records are matched a few megabytes at a time by one regular expression.
_STREAK = 32
_RUN_BYTES = 1 << 22
_MAX_RUN_RECORD = 1 << 15
_LINE_RUNS = {
    text.TOKEN: rb"(?!\s*\[\s)%s\n" % text.LINE,
    text.INT: rb"(?:0|[1-9]\d{0,8})[ \r]*\n",
    text.REAL_SCALAR: rb"(?:0|[1-9]\d{0,8})(?:\.\d+)?[ \r]*\n",
}


def sniff_binary(head: bytes, size: int) -> bool:
    return bool(_BINARY.match(head) or _KEYLESS.match(head))


def sniff_arrays(head: bytes, size: int) -> bool:
    return sniff_binary(head, size) or bool(_BRACKETED.match(head.removeprefix(BOM)))


def sniff_text(head: bytes, size: int) -> bool:
    return bool(_TEXT.fullmatch(head) or _BRACKETED.match(head))


def is_keyless(source: Source) -> bool:
    head = source.peek(0, 64)
    return bool(_KEYLESS.match(head)) and not _BINARY.match(head)


def _fit(source: Source, offset: int, record: Record) -> None:
    if not source.holds(offset + record.nbytes):
        raise Truncated(record.nbytes, source.size - offset)


def _locate(source: Source, damage: Damage, offset: int, key: bytes | None, is_text: bool) -> FormatError:
    line = None
    if is_text and source.mapped:
        line = 1 + sum(
            source.read(at, min(offset, at + _RUN_BYTES)).count(b"\n") for at in range(0, offset, _RUN_BYTES)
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

    def _key(self) -> tuple[bytes, int, int] | None:
        """The next key, the record's offset, and how far before that the key starts."""
        source, wanted = self.source, self.source.glance
        while True:
            buffer, base = source.ahead(self.pos, wanted)
            found = _ENTRY.match(buffer, self.pos - base)
            key, separator = found.groups()  # type: ignore[union-attr]
            start, stop = found.span(1)[0], found.end()  # type: ignore[union-attr]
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

    def step(self) -> tuple[bytes, int, int, Record | Readings] | None:
        """The next key, offset, lead and record (or its readings, if it has several); None at the end."""
        if (entry := self._key()) is None:
            return None
        key, offset, lead = entry
        source = self.source
        try:
            parsed = records.parse_at(source, offset, self.kinds.hint(), keep=lead)
            record = next(iter(parsed.values())) if isinstance(parsed, dict) else parsed
            self.pos = offset + record.nbytes
            _fit(source, offset, record)
            if record.codec.head:
                self._seen_binary = True
                # Where gzip says that bytes are missing, a lone list of numbers may be part of another.
                if source.damage and self.pos == source.size and offset == lead and record.codec.head < 8:
                    raise Truncated
            elif self.pos == source.size:
                self._check_last_line(offset)
            if parsed is not record or record.codec is not self._last_codec:
                self._admit(parsed, record)
                self._last_codec = record.codec if parsed is record else None
        except Damage as damage:
            is_text = not self._seen_binary and b"\0" < source.peek(offset, 1) < b"\x80"
            raise _locate(source, damage, offset, key, is_text) from None
        return key, offset, lead, parsed

    def _admit(self, parsed: Record | Readings, record: Record) -> None:
        try:
            self.kinds.admit(readings_of(parsed))
        except Damage:
            # A list that is cut just after its count looks like a scalar.
            if record.codec.name == "int" and not self.source.holds(self.pos + 1):
                raise Truncated from None
            raise

    def _check_last_line(self, offset: int) -> None:
        line = self.source.peek(offset, self.pos - offset)
        if line.endswith((b"\n", b"]")):
            return
        may_be_empty = self.kinds.given in records.WORD_KINDS or self.kinds.viable == {"token"}
        if self._seen_binary or self.source.damage or not (line.strip() or may_be_empty):
            raise Truncated


def keyless_record(source: Source, kind: str | None, key: str) -> tuple[int, Record]:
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
        if record.codec.name != "wave" and source.peek(offset + record.nbytes, 4096).strip():
            raise Damage(f"is followed by more data at byte {offset + record.nbytes}, but has no key")
        if record.codec.name in ("int", "real") and not kind:
            raise Damage(
                "is one bare number, as a cut vector would be; if it is whole, pass format='int' or 'real'"
            )
    except Damage as damage:
        raise damage.at(source.path, offset, key) from None
    return offset, record


def _run(source: Source, pos: int, record: Record, header: bytes, listing: Listing) -> int:
    """List the records from `pos` that are just like the last one, and give the position after them."""
    buffer, base = source.ahead(pos, _RUN_BYTES)
    limits = pos - base, min(len(buffer), pos - base + _RUN_BYTES)
    # The second branch swallows the rest at the first mismatch, so that matches are always adjacent.
    if header:
        pattern = rb"(%s) %s.{%d}|.+" % (KEY, re.escape(header), record.nbytes - len(header))
        keys, lines = re.compile(pattern, re.DOTALL).findall(buffer, *limits), None
    else:
        pattern = rb"(%s) (%s)|.+" % (KEY, _LINE_RUNS[record.codec])
        pairs = re.compile(pattern, re.DOTALL).findall(buffer, *limits)
        keys, lines = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    if keys and not keys[-1]:
        keys.pop()
    packed = b"\0".join([*keys, b""])
    if not keys or BOM in packed:
        return pos
    count = len(keys)
    rows = np.zeros(count, ROW)
    leads = np.diff(np.flatnonzero(np.frombuffer(packed, np.uint8) == 0), prepend=-1)
    sizes = record.nbytes if lines is None else np.fromiter(map(len, lines), np.int64, count)
    ends = pos + np.cumsum(leads + sizes)
    hashes = checksums(keys)
    rows["offset"], rows["nbytes"], rows["lead"], rows["key_nbytes"] = ends - sizes, sizes, leads, leads - 1
    rows["rows"], rows["cols"], rows["codec"] = record.rows, record.cols, listing.number(record.codec)
    rows["check"] = checksums([b" " + header] * count, hashes.tolist())
    listing.add_run(rows, packed, hashes)
    return int(ends[-1])


def _list_records(source: Source, kinds: Kinds, listing: Listing) -> bool:
    """False if a later record showed that earlier ones were listed as the wrong kind."""
    walk, guessed = Walk(source, kinds), set()
    last, streak = None, 0
    while entry := walk.step():
        key, offset, lead, record = entry
        if isinstance(record, dict):
            kind = kinds.choose(record)
            guessed.add(kind)
            record = record[kind]
        if guessed and not guessed <= (kinds.viable or set()):
            return False
        codec = record.codec
        prefix = source.peek(offset - lead, lead + codec.head)
        listing.add(key, offset, record, zlib.crc32(prefix), lead)
        header = prefix[lead:]
        streak = streak + 1 if (codec, header) == last else 0
        last = codec, header
        if (
            streak >= _STREAK
            and (codec in _LINE_RUNS or codec.header_decides)
            and record.nbytes < _MAX_RUN_RECORD
        ):
            before = listing.count
            walk.pos = _run(source, walk.pos, record, header, listing)
            if listing.count - before < _STREAK:
                streak = -30 * _STREAK
    return True


def scan(source: Source, hints: Hints, listing: Listing) -> None:
    if hints.kind not in records.WORD_KINDS and is_keyless(source):
        listing.uses_stem = True
        listing.add_from(source, hints.stem, *keyless_record(source, hints.kind, hints.stem))
        return
    kinds = Kinds(hints.kind)
    while not _list_records(source, kinds, listing):
        listing.clear()


_MAX_HELD = 1024


def read_in_order(source: Source, hints: Hints) -> Iterator[tuple[str, int, Record, bytes, int]]:
    """For a pipe: each key and offset with its record, and a buffer and the record's position in it.

    Records of doubtful kind are held back until later ones settle it, or a thousand have not.
    """
    if (
        source.peek(0, 1) in b"\0 \t\r\n[Rf\xef<"
        and hints.kind not in records.WORD_KINDS
        and is_keyless(source)
    ):
        offset, record = keyless_record(source, hints.kind, hints.stem)
        yield hints.stem, offset, record, source.peek(offset, record.nbytes), 0
        return
    walk = Walk(source, Kinds(hints.kind))
    kinds = walk.kinds
    held: list[tuple[str, int, Readings, bytes]] = []
    for entry in itertools.chain(iter(walk.step, None), [None]):
        if entry is not None:
            key, offset, _, parsed = entry
            buffer, base = source.window(offset, walk.pos)
            if not held and not isinstance(parsed, dict):
                yield decode_key(key), offset, parsed, buffer, offset - base
                continue
            held.append(
                (decode_key(key), offset, readings_of(parsed), buffer[offset - base : walk.pos - base])
            )
            if len(held) < _MAX_HELD and not kinds.settled(held[-1][2]):
                continue
        for name, offset, readings, data in held:
            yield name, offset, readings[kinds.commit(readings)], data, 0
        held.clear()
