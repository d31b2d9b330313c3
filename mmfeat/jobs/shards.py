"""Cutting a store, and a large record, into the parts that a job works on."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..reading.contents import Contents

_RECORDS_PER_SHARD = 256
_MAX_SHARDS = 256
PIECE_BYTES = 1 << 24


def shards_of(contents: Contents) -> list[Contents]:
    """The parts depend on the store alone, so the result is the same on any executor."""
    count = min(_MAX_SHARDS, -(-len(contents) // _RECORDS_PER_SHARD))
    return [contents.shard(i, count) for i in range(count)]


def pieces_of(place: Any) -> Iterator[Any]:
    """A record's values, in ranges of rows if it is large and they can be read apart."""
    if place.nbytes <= PIECE_BYTES or not place.codec.spans(place.nbytes, place.rows, place.cols, 0, 1):
        yield place.whole()
        return
    step = max(1, place.rows * PIECE_BYTES // place.nbytes)
    for start in range(0, place.height, step):
        yield place.values(start, min(place.height, start + step))
