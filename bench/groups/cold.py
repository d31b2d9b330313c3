"""Reads from the local disk, with the archive out of the page cache."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

import mmfeat

from .. import data, pages, peers, races
from ..races import CROP_ROWS
from ..rows import US, Group, Result
from ..timing import Item, close, in_turn, require_agreement, seconds_of

GROUP = Group("Cold local disk", "The archive is evicted before each round. Times are for one record.")
add = GROUP.add
_RECORDS = 960
# Our batches may fetch so many times the bytes that were asked for.
_MOST_FETCHED = 1.15


def from_disk(
    stem: str,
    items: Sequence[Item],
    ours: Callable[[mmfeat.Store, Item], object],
    theirs: Callable[[peers.Table, Item], object],
    wanted_bytes: int,
    most_fetched: float = np.inf,
) -> Result:
    scp, fetched = stem + ".scp", {}
    openers = {US: races.anew(scp, ours), **races.each_peer(peers.tables(scp), theirs)}
    for name, opener in openers.items():
        require_agreement(close(openers[US]()(items[0]), opener()(items[0])), name)

    def measure(name: str) -> float:
        def read_all() -> None:
            for item in items:
                read(item)

        read = openers[name]()
        pages.evict(stem + ".ark")
        before = pages.bytes_fetched()
        seconds = seconds_of(read_all)
        fetched[name] = (pages.bytes_fetched() - before) / wanted_bytes
        return seconds / _RECORDS

    result = in_turn({name: partial(measure, name) for name in openers})
    result.note = f"fetches {fetched[US]:.2f}× the bytes wanted; the peer {fetched[result.peer]:.2f}×"
    if fetched[US] < 0.99:
        raise RuntimeError("the archive stayed in the page cache")
    if fetched[US] > most_fetched:
        result.broken = f"(more than {most_fetched}× the bytes)"
    return result


def chosen(codec: str, shuffle: bool = True) -> tuple[str, list[str], int]:
    """A corpus, some of its keys, and the size of their records."""
    stem = data.utterances(codec)
    with mmfeat.index(stem + ".scp") as store:
        keys = (data.shuffled(store) if shuffle else list(store))[:_RECORDS]
        return stem, keys, sum(store.info(key).nbytes for key in keys)


def whole(codec: str, shuffle: bool = True) -> Result:
    stem, keys, size = chosen(codec, shuffle)
    return from_disk(stem, keys, mmfeat.Store.read, races.get, size)


def batches() -> Result:
    stem, keys, size = chosen("FM")
    theirs = partial(peers.padded, lengths=races.lengths_of(stem + ".scp"))
    return from_disk(stem, data.grouped(keys, 32), races.our_batch, theirs, size, _MOST_FETCHED)


def crops() -> Result:
    stem, _, _ = chosen("FM")
    items = races.random_crops(races.lengths_of(stem + ".scp"))[:_RECORDS]
    return from_disk(
        stem,
        items,
        lambda store, crop: np.array(races.our_crop(store, crop)),
        races.their_crop,
        _RECORDS * CROP_ROWS * 80 * 4,
    )


add("Shuffled batches of 32 FM utterances", batches, 1.5, 3)
add("`read`, shuffled FM", lambda: whole("FM"))
add("`read`, shuffled CM", lambda: whole("CM"))
add("`read`, FM in file order", lambda: whole("FM", shuffle=False))
add("200-row views of FM, then copied", crops)
