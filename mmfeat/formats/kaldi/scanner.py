"""The one walk through an archive, for files and streams alike."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from ...errors import Damage, FormatError, Truncated
from ...storage.source import Source
from .. import foreign
from ..codec import Codec, Layout
from ..listing import BOM, KEY, MAX_KEY, TORN, decode_key, is_torn
from . import records, runs
from .kinds import WORD_KINDS, Kinds, Readings, readings_of

_KEY_AND_SPACE = re.compile(rb"\s*(?:%s\s*)?(%s)?([ \t]|(?=\r?\n))?" % (BOM, KEY))
# A run is tried after so many records of one codec. One that ends at once is not tried again for a while.
_STREAK = 16
_PAUSE = 500


class Parsed(NamedTuple):
    """One record that the parser has looked at."""

    key: bytes
    offset: int
    key_distance: int
    """How far before the offset the key starts."""
    layout: Layout
    """What it most likely is, given the records so far."""
    readings: Readings | None
    """All that it could be, if its bytes leave any doubt."""


class Scanner:
    """Yields an archive's records in order: one `Parsed` at a time, and a `Run` where many are alike.

    With `salvage`, a record that runs into a stretch of zeros is damage. A stream cannot take a record
    back, so for a `stream` no run follows a record of doubtful kind, and none waits for more bytes.
    """

    def __init__(self, source: Source, kinds: Kinds, *, salvage: bool, stream: bool) -> None:
        self.pos = 0
        """Where the next record's key starts. A caller that reads a record by itself moves it on."""
        self._source, self._kinds, self._salvage, self._stream = source, kinds, salvage, stream
        self._seen_binary = False
        self._admitted: Codec | None = None

    def __iter__(self) -> Iterator[Parsed | runs.Run]:
        finder, codec, streak = runs.RunFinder(), None, 0
        while parsed := self._next_record():
            yield parsed
            layout = parsed.layout
            codec, streak = layout.codec, streak + 1 if layout.codec is codec else 0
            if streak < _STREAK or not runs.can_run(codec) or (self._stream and parsed.readings):
                continue
            wanted = runs.BYTES if layout.nbytes < runs.SMALL and not self._stream else 0
            buffer, base = self._source.ahead(self.pos, wanted)
            if len(buffer) - (self.pos - base) < runs.WORTHWHILE * layout.nbytes and not self._stream:
                streak = -_PAUSE
                continue
            run = finder.find(buffer, base, self.pos - base, layout)
            if len(run) < runs.WORTHWHILE:
                streak = -_PAUSE
            if len(run) and self._salvage and is_torn(self._source, run.end):
                run = run.without_last()
            if len(run):
                self.pos = run.end
                yield run

    def _error(self, damage: Damage, offset: int, key: bytes | None, is_text: bool) -> FormatError:
        source, line = self._source, None
        if is_text and not source.is_pipe:
            pieces = (source.read(at, min(offset, at + runs.BYTES)) for at in range(0, offset, runs.BYTES))
            line = 1 + sum(piece.count(b"\n") for piece in pieces)
        return damage.at(source.path, offset, None if key is None else decode_key(key), line)

    def _next_key(self) -> tuple[bytes, int, int] | None:
        """The next key, the record's offset, and how far before that the key starts."""
        source, wanted = self._source, self._source.first_read
        while True:
            buffer, base = source.ahead(self.pos, wanted)
            found = _KEY_AND_SPACE.match(buffer, self.pos - base)
            assert found is not None  # Every part of the pattern is optional.
            key, separator = found.groups()
            start, stop = found.start(1), found.end()
            if key and (separator or (separator is not None and not self._seen_binary)):
                return key, base + stop, stop - start
            at_end = stop + (buffer[stop : stop + 1] == b"\r") >= len(buffer)
            if at_end and base + len(buffer) < source.size:
                wanted = base + len(buffer) - self.pos + (1 if key else 1 + stop - self.pos + base)
                continue
            if at_end and not key:
                return None
            if at_end and self._kinds.given in WORD_KINDS:
                return key, base + stop, stop - start
            first = start if key else stop
            damage: Damage = Truncated()
            if key and len(key) == MAX_KEY:
                damage = Damage(f"has a key longer than the limit of {MAX_KEY} bytes")
            elif not at_end:
                seen = buffer[first : stop + 8][-40:]
                damage = Damage(
                    f"does not start with a key and a space but with {seen!r}; the file is damaged"
                )
            raise self._error(damage, base + first, None, not self._seen_binary)

    def _next_record(self) -> Parsed | None:
        is_first = not self.pos
        if (found := self._next_key()) is None:
            return None
        key, offset, key_distance = found
        source, kinds = self._source, self._kinds
        try:
            parsed = records.parse_at(source, offset, kinds.hint(), keep=key_distance)
            readings = parsed if isinstance(parsed, dict) else None
            layout = next(iter(parsed.values())) if isinstance(parsed, dict) else parsed
            self.pos = offset + layout.nbytes
            self._check_whole(offset, layout, is_first)
            if is_first and readings and "token" in readings and not kinds.given:
                self._refuse_other_text(offset - key_distance)
            if readings or layout.codec is not self._admitted:
                self._admit(readings_of(parsed), layout)
                self._admitted = None if readings else layout.codec
        except Damage as damage:
            is_text = not self._seen_binary and b"\0" < source.peek(offset, 1) < b"\x80"
            raise self._error(damage, offset, key, is_text) from None
        return Parsed(
            key, offset, key_distance, readings[kinds.choose(readings)] if readings else layout, readings
        )

    def _check_whole(self, offset: int, layout: Layout, is_first: bool) -> None:
        source, kinds = self._source, self._kinds
        if not source.holds(self.pos):
            raise Truncated(layout.nbytes, source.size - offset)
        if not layout.codec.is_text:
            self._seen_binary = True
            if self._salvage and is_torn(source, self.pos):
                raise Damage(TORN)
            # Where gzip says that bytes are missing, a lone list of numbers may be part of another.
            if is_first and source.damage and self.pos == source.size and layout.codec.head < 8:
                raise Truncated
        elif self.pos == source.size and not (line := source.peek(offset, layout.nbytes)).endswith(
            (b"\n", b"]")
        ):
            may_be_empty = kinds.given in WORD_KINDS or kinds.viable == {"token"}
            if self._seen_binary or source.damage or not (line.strip() or may_be_empty):
                raise Truncated

    def _refuse_other_text(self, start: int) -> None:
        """Judge a file that starts with a line of words. A pipe waits for more only if that line is one word."""
        line = self._source.peek(start, self.pos - start)
        is_one_word = len(line.split()) == 1
        foreign.refuse_other_text(self._source.path, self._source.peek(start, 4096) if is_one_word else line)

    def _admit(self, readings: Readings, layout: Layout) -> None:
        kinds, source, codec = self._kinds, self._source, layout.codec
        viable = kinds.viable or set()
        if viable and not codec.is_text and not viable & readings.keys() and not source.holds(self.pos + 1):
            # Cut in the right place, a list of numbers looks like a scalar, and a posterior like a list.
            if codec.kind == "int" or (codec.kind == "ints" and "posterior" in viable):
                raise Truncated
        if viable and "token" in readings and "token" not in viable and not kinds.given:
            # Among arrays, a line such as "progress 100" is stray output. Kaldi ends its own with a space.
            readings.pop("vector", None)
            ends_with_space = source.peek(self.pos - 3, 3).strip(b"\r\n").endswith(b" ")
            if "int" in readings and "ints" not in viable and not ends_with_space:
                del readings["ints"]
        kinds.admit(readings)
