"""Cutting a store into the parts that a job works on."""

from __future__ import annotations

from ..reading.store import Store

_RECORDS_PER_SHARD = 256
_MAX_SHARDS = 256


def shards_of(store: Store) -> list[Store]:
    """The parts depend on the store alone, so the result is the same on any executor."""
    count = min(_MAX_SHARDS, -(-len(store) // _RECORDS_PER_SHARD))
    return [store.shard(i, count) for i in range(count)]
