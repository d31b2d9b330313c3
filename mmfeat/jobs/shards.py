"""Cutting a store, and a large record, into the parts that a job works on."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..errors import Error
from ..formats.kaldi.runs import MATRICES
from ..reading.batches import Request
from ..reading.contents import Contents

_RECORDS_PER_SHARD = 256
_MAX_SHARDS = 256
_PIECE_BYTES = 1 << 24


def shards_of(contents: Contents) -> list[Contents]:
    """The parts depend on the store alone, so the result is the same on any executor."""
    count = min(_MAX_SHARDS, -(-len(contents) // _RECORDS_PER_SHARD))
    return [contents.shard(i, count) for i in range(count)]


def small_at_once(chunk: Contents) -> tuple[np.ndarray, np.ndarray] | None:
    """A batch of the chunk, padded with 0, if it holds small matrices or vectors, none empty or faulty.

    Otherwise they are for the caller to read one by one, which also says what is wrong with which.
    """
    try:
        if (described := chunk.describe_if_small()) is None:
            return None
        _, rows, entries, codecs = described
        used = {codecs[number] for number in np.unique(entries["codec"]).tolist()}
        cells = len(rows) * int(entries["rows"].max()) * int(entries["cols"].max())
        if not used <= MATRICES or len({codec.ndim for codec in used}) > 1 or cells > _PIECE_BYTES:
            return None
        data, lengths = chunk.batch(rows, Request())
    except Error:
        return None
    return (data, lengths) if lengths.all() else None


def pieces_of(place: Any) -> Iterator[Any]:
    """A record's values, in ranges of rows if it is large and they can be read apart."""
    if place.nbytes <= _PIECE_BYTES or not place.codec.spans(place.nbytes, place.rows, place.cols, 0, 1):
        yield place.whole()
        return
    step = max(1, place.rows * _PIECE_BYTES // place.nbytes)
    for start in range(0, place.height, step):
        yield place.values(start, min(place.height, start + step))
