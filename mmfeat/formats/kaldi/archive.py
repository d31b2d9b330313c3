"""Kaldi archives and tables (``util/kaldi-table-inl.h``): a key, a space and a record, to the end of the file.

There is no header, count or length, and text and binary records may alternate. A keyless file is one
record with no key; it takes the file's stem. `scan` lists a file's records and `each_arriving` hands on a
stream's, both as the `Scanner` finds them.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from ...errors import Damage, FormatError, Truncated, option
from ...storage.pipe import PipeSource
from ...storage.source import Buffer, Source
from .. import audio, foreign
from ..codec import Codec, Layout
from ..listing import BOM, KEY, Hints, Listing, decode_key
from . import matrix, records, runs, text
from .kinds import WORD_KINDS, Kinds, readings_of
from .scanner import Parsed, Scanner

_KEYLESS = re.compile(rb"""\0B|(?:%s)?\s*\[(?:\]|\s(?!\s*[{"]))|<(?!html)\w+>\s+<""" % BOM)
_BINARY = re.compile(
    rb"\s*%s[ \t](?:\0B|RIF[FX]|NPY[\1-\10]|AUDIO[\1-\10]|PKL\x80|%s)" % (KEY, foreign.FST_MAGIC)
)
_KEY_AND_SPACE = re.compile(runs.KEY_AND_SPACE)
_BRACKETED = re.compile(rb"\s*%s\s+\[\s" % KEY)
_TEXT = re.compile(rb"[^\0-\x08\x0e-\x1f\xff]*")
_MAX_HELD = 1024
# Plain records of these sizes go from a pipe straight into their arrays. A larger size may be damage.
_LEAST_TAKEN, _MOST_TAKEN = 1 << 15, 1 << 28


def sniff_binary(head: bytes, size: int) -> bool:
    return bool(_BINARY.match(head) or _KEYLESS.match(head))


def sniff_arrays(head: bytes, size: int) -> bool:
    return sniff_binary(head, size) or bool(_BRACKETED.match(head.removeprefix(BOM)))


def sniff_text(head: bytes, size: int) -> bool:
    # A crash may leave zeros after the last line.
    return bool(_TEXT.fullmatch(head.rstrip(b"\0") if b"\n" in head else head) or _BRACKETED.match(head))


def _is_keyless(source: Source, hints: Hints) -> bool:
    # The first byte comes first, so that a pipe of keyed records does not wait for more.
    if hints.kind in WORD_KINDS or source.peek(0, 1) not in b"\0 \t\r\n[Rf\xef<":
        return False
    head = source.peek(0, 64)
    return audio.sniff(head, 0) or (bool(_KEYLESS.match(head)) and not _BINARY.match(head))


def _scan_keyless(source: Source, hints: Hints, listing: Listing) -> None:
    if audio.sniff(source.peek(0, 64), 0):
        return audio.scan(source, hints, listing)
    listing.uses_stem = True
    offset = len(BOM) if source.peek(0, 3) == BOM else 0
    kinds = Kinds(hints.kind)
    try:
        if source.peek(0, 1) == b"<":
            raise Damage("is a Kaldi model, which mmfeat does not read")
        readings = readings_of(records.parse_at(source, offset, hints.kind, alone=True))
        kinds.admit(readings)
        layout = readings[kinds.choose(readings)]
        # Kaldi ignores what follows. Unless the caller vouches for the format, it could be a record lost.
        if not hints.is_named and source.peek(offset + layout.nbytes, 4096).strip():
            raise Damage(f"is followed by more data at byte {offset + layout.nbytes}, but has no key")
        if layout.codec.kind in ("int", "real") and not hints.kind:
            raise Damage(
                "is one bare number, as a cut vector would be; if it is whole, "
                f"pass {option('format', 'int')} or {option('format', 'real')}"
            )
        return listing.add_from(source, hints.stem, offset, layout)
    except Damage as damage:
        raise damage.at(source.path, offset, hints.stem) from None


def _list_records(source: Source, kinds: Kinds, salvage: bool, listing: Listing) -> bool:
    """False if a later record showed that earlier ones were listed as the wrong kind."""
    guessed: set[str] = set()
    for found in Scanner(source, kinds, salvage=salvage, stream=False):
        if isinstance(found, runs.Run):
            found.add_to(listing)
            continue
        key, offset, key_distance, layout, readings = found
        if readings:
            guessed.add(layout.codec.kind)
        if guessed and not guessed <= (kinds.viable or set()):
            return False
        header_crc = zlib.crc32(source.peek(offset - key_distance, key_distance + layout.codec.head))
        listing.add(key, offset, layout, header_crc, key_distance)
    return True


def scan(source: Source, hints: Hints, listing: Listing) -> None:
    if _is_keyless(source, hints):
        return _scan_keyless(source, hints, listing)
    kinds = Kinds(hints.kind, is_inferred=hints.kind_is_inferred)
    try:
        while not _list_records(source, kinds, hints.salvage, listing):
            listing.clear()
    finally:  # The records before any damage may be salvaged.
        if text.REAL_SCALAR in listing.codecs and not hints.kind:
            listing.replace_codec(text.REAL_SCALAR, text.scalar_codec(text.last_words(source)))
    return None


class Arrived(NamedTuple):
    """A record of a stream. `base` is the offset of `buffer`. A buffer that is writable is this record's alone."""

    key: str
    offset: int
    layout: Layout
    buffer: Buffer
    base: int


_new = tuple.__new__  # A named tuple's own constructor takes as long as parsing a header.


def _take_large(scanner: Scanner, source: PipeSource, codec: Codec) -> Iterator[Arrived]:
    """The large plain records that come next, each in a buffer of its own with its values aligned."""
    padding, (buffer, base) = -codec.head % 64, source.ahead(scanner.pos, 0)
    while found := _KEY_AND_SPACE.match(buffer, scanner.pos - base):
        key, offset = decode_key(found[1]), base + found.end()
        try:
            layout = records.parse(buffer, offset - base, len(buffer), False, None, False)
        except Damage:  # The scanner reads on if the header is not all here, and reports what is wrong.
            return
        if isinstance(layout, dict) or layout.codec is not codec:
            return
        if not _LEAST_TAKEN <= layout.nbytes <= _MOST_TAKEN:
            return
        own, (buffer, base) = source.take(offset, layout.nbytes, padding)
        if own is None:
            raise Truncated(layout.nbytes, source.size - offset).at(source.path, offset, key)
        scanner.pos = offset + layout.nbytes
        yield _new(Arrived, (key, offset, layout, own.data, offset - padding))


def _release(
    held: list[tuple[Parsed, bytes]], kinds: Kinds, scalars: dict[Codec, Codec]
) -> Iterator[Arrived]:
    """Settle the kind of the records that were held back. `scalars` keeps how reals in text are read."""
    layouts = [
        parsed.readings[kinds.commit(parsed.readings)] if parsed.readings else parsed.layout
        for parsed, _ in held
    ]
    if held and not scalars and layouts[0].codec is text.REAL_SCALAR:
        scalars[text.REAL_SCALAR] = text.scalar_codec({data.strip() for _, data in held})
    for (parsed, data), layout in zip(held, layouts, strict=True):
        codec = scalars.get(layout.codec, layout.codec)
        yield Arrived(
            decode_key(parsed.key), parsed.offset, layout._replace(codec=codec), data, parsed.offset
        )
    held.clear()


def each_arriving(source: Source, hints: Hints) -> Iterator[Arrived | runs.Run]:
    """An archive's records as they arrive, with no index.

    Records of doubtful kind are held back until later ones settle it, or a thousand have not.
    """
    if _is_keyless(source, hints):
        size = 1 << 16
        while source.holds(size):  # Only its end tells a pipe's size.
            size *= 2
        _scan_keyless(source, hints, listing := Listing())
        offset, layout = listing.first()
        yield Arrived(hints.stem, offset, layout, source.peek(offset, layout.nbytes), offset)
        return
    kinds = Kinds(hints.kind)
    scanner = Scanner(source, kinds, salvage=hints.salvage, stream=True)
    pipe = source if isinstance(source, PipeSource) and source.can_take and not hints.salvage else None
    held: list[tuple[Parsed, bytes]] = []
    scalars: dict[Codec, Codec] = {text.REAL_SCALAR: text.REAL_SCALAR} if hints.kind else {}
    try:
        for found in scanner:
            if isinstance(found, runs.Run):
                yield found
                continue
            key, offset, _, layout, readings = found
            buffer, base = source.ahead(offset, layout.nbytes)
            if held or readings:
                held.append((found, buffer[offset - base : offset - base + layout.nbytes]))
                if len(held) >= _MAX_HELD or not readings or kinds.settled(readings):
                    yield from _release(held, kinds, scalars)
                continue
            yield Arrived(decode_key(key), offset, layout, buffer, base)
            if pipe and layout.nbytes >= _LEAST_TAKEN and isinstance(layout.codec, matrix.Plain | audio.Wave):
                yield from _take_large(scanner, pipe, layout.codec)
    except FormatError:
        # What would have settled them is lost, and in binary a wrong guess is another value: 0 or an empty list.
        if hints.salvage or all(parsed.layout.codec.is_text for parsed, _ in held):
            yield from _release(held, kinds, scalars)
        raise
    yield from _release(held, kinds, scalars)
