"""Kaldi's archives, read in place, against the stores that people convert them to."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import mmfeat

from .. import data, races, rivals
from ..data import embeddings, utterances
from ..races import CROP_ROWS, Crop
from ..rivals import RIVALS, Rival
from ..rows import Group, Result
from ..timing import Opener, close, first_pass, later_pass

GROUP = Group(
    "Rival stores",
    "The rivals hold the same values as plain float32, and everyone returns a new array. Times are for one record.",
)
add = GROUP.add
# CM keeps a byte of each value, so it differs by this much from the rivals' float32.
_CM_ERROR = 0.25


class Job(NamedTuple):
    """What to read from one corpus, and how each side reads an item of `per` records."""

    items: Sequence[object]
    ours: Callable[..., object]
    theirs: Callable[..., object]
    per: int = 1


def whole(scp: str) -> Job:
    return Job(races.shuffled_keys(scp), mmfeat.Store.read, lambda rival, key: rival.read(key))


def crops(scp: str) -> Job:
    def read(store: mmfeat.Store | Rival, crop: Crop) -> object:
        key, start = crop
        return store.read(key, start, start + CROP_ROWS)

    return Job(races.random_crops(races.lengths_of(scp)), read, read)


def padded_batches(scp: str) -> Job:
    lengths = races.lengths_of(scp)
    batches = data.grouped(data.shuffled(lengths), 32)
    return Job(batches, races.our_batch, lambda rival, keys: rival.padded(keys, lengths), 32)


def embedding_batches(scp: str) -> Job:
    batches = data.grouped(races.shuffled_keys(scp), 1024)
    return Job(batches, races.our_batch, lambda rival, keys: rival.stacked(keys), 1024)


def corpus(codec: str) -> str:
    return embeddings() if codec == "embeddings" else utterances(codec)


def against(names: Sequence[str], codec: str, plan: Callable[[str], Job], *, later: bool = False) -> Result:
    def their_opener(name: str) -> Opener[object]:
        open_rival = rivals.opener(name, corpus("FM" if codec == "CM" else codec))
        return lambda: partial(job.theirs, open_rival())

    scp = data.indexed(corpus(codec))
    job = plan(scp)
    theirs = {name: their_opener(name) for name in names}
    if later:
        return later_pass(races.anew(scp, job.ours, "mmap"), theirs, job.items, per=job.per)
    agree = partial(close, tolerance=_CM_ERROR if codec == "CM" else 0)
    return first_pass(races.anew(scp, job.ours), theirs, job.items, per=job.per, agree=agree)


def size_on_disk(name: str) -> Result:
    def ours(codec: str) -> int:
        scp = data.indexed(utterances(codec))
        return sum(map(os.path.getsize, [utterances(codec) + ".ark", scp, *data.sidecars(scp)]))

    theirs = os.path.getsize(rivals.path_of(name, utterances("FM")))
    return Result([ours("CM")], [theirs], name, "B", note=f"as FM, {ours('FM') / 1e6:,.0f} MB")


UTTERANCE_JOBS = {"utterance": whole, "200-row crop": crops, "batch of 32": padded_batches}
for name in RIVALS:
    for what, plan in UTTERANCE_JOBS.items():
        # The first table has LMDB's batches.
        if (name, plan) != ("LMDB", padded_batches):
            add(f"{name}: {what}, FM", partial(against, [name], "FM", plan))
    add(f"{name}: batch of 1,024 embeddings", partial(against, [name], "embeddings", embedding_batches))
    add(f"{name}: size on disk of 3,000 utterances, against CM", partial(size_on_disk, name))
for what, plan in UTTERANCE_JOBS.items():
    add(f"The fastest of the four: {what}, against CM", partial(against, list(RIVALS), "CM", plan))
for what, plan in UTTERANCE_JOBS.items():
    add(
        f'LMDB, later passes with `io="mmap"`: {what}, FM', partial(against, ["LMDB"], "FM", plan, later=True)
    )
add(
    'LMDB, later passes with `io="mmap"`: batch of 1,024 embeddings',
    partial(against, ["LMDB"], "embeddings", embedding_batches, later=True),
)
