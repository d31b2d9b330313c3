"""An archive's records in order and with no index, as they come through a pipe."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from ...errors import Damage, FormatError, Truncated
from ...storage.pipe import PipeSource
from ...storage.source import Buffer, Source
from ..codec import Codec, Layout
from ..listing import Hints, decode_key
from ..strings import Strings
from . import matrix, records, runs
from .archive import Walk, is_keyless, keyless_record
from .cells import Readings
from .kinds import Kinds, readings_of

Arrival = tuple[str, int, Layout, Buffer, int]
"""A key, an offset and a record, with a buffer and the record's position in it."""
_MAX_HELD = 1024
# Plain records of these sizes are read straight into their arrays. A larger size may be damage.
_LEAST_TAKEN, _MOST_TAKEN = 1 << 15, 1 << 28


def _each_of_run(walk: Walk, run: runs.Run, base: int) -> Iterator[Arrival]:
    source, buffer = walk.source, run.buffer
    starts = run.key_starts(run.columns()[1])
    keys = decode_key(Strings(buffer, starts, run.key_sizes).packed()).split("\0")
    records: Any = itertools.repeat(run.records) if isinstance(run.records, Layout) else run.records
    for key, pos, record in zip(keys, (starts + run.key_sizes + 1).tolist(), records, strict=False):
        offset = base + pos
        if source.mapped:  # The caller may take its time, and the file may change meanwhile.
            source.window(offset, offset + record[1])
        yield key, offset, record, buffer, pos
    walk.pos = offset + record[1]


def _each_large(walk: Walk, source: PipeSource, codec: Codec) -> Iterator[Arrival]:
    """The large plain records that come next, each in a buffer of its own with its values aligned."""
    match, head = runs.front_pattern(codec).match, codec.head
    padding, (buffer, base) = -head % 64, source.ahead(walk.pos, 0)
    while found := match(buffer, walk.pos - base):
        key, offset = decode_key(found[1]), base + found.end() - head
        try:
            record = matrix.parse(codec, buffer, offset - base, len(buffer))
            if not _LEAST_TAKEN <= (nbytes := record[1]) <= _MOST_TAKEN:
                return
            own, (buffer, base) = source.take(offset, nbytes, padding)
            if own is None:
                raise Truncated(nbytes, source.size - offset)
        except Damage as damage:
            raise damage.at(source.path, offset, key) from None
        walk.pos = offset + nbytes
        yield key, offset, record, own, padding


def _more_like(walk: Walk, last: Layout) -> Iterator[Arrival]:
    source = walk.source
    if last.nbytes >= _LEAST_TAKEN and last.codec.is_plain and last.codec in runs.MATRICES:
        if isinstance(source, PipeSource) and source.can_take:
            return _each_large(walk, source, last.codec)
    found = walk.run(last, 0)
    return iter(()) if found is None else _each_of_run(walk, *found)


def read_in_order(source: Source, hints: Hints) -> Iterator[Arrival]:
    """For a pipe: the records as they arrive.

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

    def release() -> Iterator[Arrival]:
        for name, offset, readings, data in held:
            yield name, offset, readings[kinds.commit(readings)], data, 0
        held.clear()

    try:
        for key, offset, _, parsed in iter(walk.step, None):
            buffer, base = source.window(offset, walk.pos)
            if not held and not isinstance(parsed, dict):
                yield decode_key(key), offset, parsed, buffer, offset - base
                yield from _more_like(walk, parsed)
                continue
            held.append(
                (decode_key(key), offset, readings_of(parsed), buffer[offset - base : walk.pos - base])
            )
            if len(held) >= _MAX_HELD or kinds.settled(held[-1][2]):
                yield from release()
    except FormatError:
        yield from release()
        raise
    yield from release()
