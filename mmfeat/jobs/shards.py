"""Cutting a store, and a large record, into the parts that a job works on."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ..record import Readable, Value
from ..runs import read_run
from ..store import Store

_RECORDS_PER_SHARD = 256
_MAX_SHARDS = 256
_PIECE_BYTES = 1 << 24


def shards_of(store: Store) -> list[Store]:
    """The parts depend on the store alone, so the result is the same on any executor."""
    count = min(_MAX_SHARDS, -(-len(store) // _RECORDS_PER_SHARD))
    return [store.shard(i, count) for i in range(count)]


def as_one_array(chunk: Store) -> np.ndarray | None:
    """All of a chunk's records, one in each row, if they are small vectors or matrices of reals, of one shape."""
    run = None if chunk.transforms else read_run(chunk.locator, chunk.selection.rows, as_array=True)
    if run is None or run.first.codec.kind not in ("matrix", "vector"):
        return None
    return run.values()


def pieces_of(record: Readable) -> Iterable[Value]:
    """A record's values: at once, or if it is large and its rows can be read apart, a piece at a time."""
    stored, length = record.stored, record.length
    if stored.nbytes <= _PIECE_BYTES or not stored.codec.spans(
        stored.nbytes, stored.length, stored.cols, 0, 1
    ):
        return [record.read(0, length, True)]
    step = max(1, stored.length * _PIECE_BYTES // stored.nbytes)
    return (record.read(start, min(length, start + step), True) for start in range(0, length, step))
