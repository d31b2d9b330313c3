"""The main jobs, from a warm page cache."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial

import numpy as np

import mmfeat

from .. import data, peers, races, rivals
from ..data import EMBEDDINGS, embeddings, utterances
from ..folders import output
from ..peers import INTEGERS, MATRIX, NATIVE, VECTOR
from ..processes import run
from ..rows import Group, Result
from ..timing import first_pass, require_agreement, whole_job

GROUP = Group("Warm cache", "First passes over indexed files in the page cache. Times are for one record.")
add = GROUP.add


def cm_utterance() -> Result:
    scp = utterances("CM") + ".scp"
    with mmfeat.open(scp) as store:
        kaldi = peers.openers()[NATIVE](scp)
        require_agreement(
            all(store[key].tobytes() == kaldi[key].tobytes() for key in store.shard(0, 30)), NATIVE
        )
    return races.by_key(utterances("CM"))


def read_against_preadv() -> Result:
    stem = utterances("FM")
    scp = data.indexed(stem)
    lengths, header_size = races.lengths_of(scp), 15
    places = {
        key: ((lengths[key], 80), int(location.rpartition(":")[2]) + header_size)
        for key, location in data.locations(stem).items()
    }
    with open(stem + ".ark", "rb") as file:
        descriptor = file.fileno()

        def preadv(key: str) -> np.ndarray:
            shape, offset = places[key]
            out = np.empty(shape, np.float32)
            os.preadv(descriptor, [out], offset)
            return out

        theirs = {"a bare `preadv`": lambda: preadv}
        return first_pass(lambda: mmfeat.open(scp).read, theirs, data.shuffled(lengths))


def statistics() -> Result:
    scp = data.indexed(utterances("CM"))

    def theirs() -> np.ndarray:
        run("compute-cmvn-stats", f"scp:{scp}", output("cmvn.mat"))
        return peers.KALDIIOS["kaldiio"].load_mat(output("cmvn.mat"))

    return whole_job(lambda: mmfeat.stats(scp).to_cmvn(), {"compute-cmvn-stats": theirs}, per=data.UTTERANCES)


def on_one_thread(measure: Callable[[], Result]) -> Result:
    mmfeat.set_threads(1)
    return measure()


def batches_against_lmdb() -> Result:
    lmdb, scp = rivals.opener("LMDB", utterances("FM")), data.indexed(utterances("FM"))
    lengths = races.lengths_of(scp)
    theirs = {"LMDB": lambda: partial(lmdb().padded, lengths=lengths)}
    return first_pass(
        races.anew(scp, races.our_batch), theirs, data.grouped(data.shuffled(lengths), 32), per=32
    )


add(
    "`store[key]`, CM utterance",
    cm_utterance,
    7.5,
    16,
    lead="Read a compressed (CM) utterance",
    headline=True,
)
add(
    "200-row crop of a CM utterance",
    lambda: races.crops(utterances("CM")),
    12,
    30,
    lead="Read 200 frames of it",
    headline=True,
)
add("200 rows of a 60,000-row CM record", lambda: races.crops(utterances("CM", 250, 80, 60_000)), 200, 600)
add("`store[key]`, CM2 utterance", lambda: races.by_key(utterances("CM2")), 1.1, 2)
add("`store[key]`, FM utterance, the view alone", lambda: races.by_key(utterances("FM")), 4, 12)
add("`read` of an FM utterance, against `preadv`", read_against_preadv, 0.85, 1)
add("`store[key]`, one embedding of 500,000", lambda: races.by_key(embeddings(), VECTOR), 1.3, 3)
add(
    "`batch` of 1,024 embeddings",
    lambda: races.embedding_batches(data.indexed(embeddings()), 1024),
    5,
    15,
    lead="Batches of 1,024 embeddings",
    headline=True,
)
add(
    "`batch` of 1,024 embeddings from 80 archives",
    lambda: races.embedding_batches(data.indexed(data.embeddings_in_archives(80)), 1024),
)
add(
    "`batch` of 32 CM utterances",
    lambda: races.padded_batches(utterances("CM")),
    8,
    20,
    lead="Batches of 32 CM utterances",
    headline=True,
)
add(
    "`batch` of 1,024 embeddings, on one thread as in a loader's worker",
    partial(on_one_thread, lambda: races.embedding_batches(data.indexed(embeddings()), 1024)),
)
add(
    "`batch` of 32 CM utterances, on one thread",
    partial(on_one_thread, lambda: races.padded_batches(utterances("CM"))),
)
add(
    "`batch` of 32 FM utterances, against LMDB",
    batches_against_lmdb,
    1,
    2,
    lead="Batches of 32 uncompressed (FM) utterances",
    headline=True,
)
add("`batch` of one embedding", lambda: races.embedding_batches(data.indexed(embeddings()), 1), 0.5, 1)
add(
    "Open an indexed scp of 500,000 keys and read one, as a first call",
    lambda: races.opening(embeddings(), EMBEDDINGS, indexed=True),
    100,
    500,
    lead="Open 500,000 indexed keys and read one",
)
add(
    "Open it with no sidecar and read one, as a first call",
    lambda: races.opening(embeddings(), EMBEDDINGS, indexed=False),
    0.7,
    2,
)
add(
    "Index an ark of embeddings, as a first call",
    lambda: races.indexing(embeddings(), "copy-vector", first_call=True),
    2,
    8,
)
add("Index an ark of CM utterances", lambda: races.indexing(utterances("CM"), "feat-to-len"), 20, 100)
add("Alignments in order", lambda: races.in_order(data.alignments(), races.items, INTEGERS), 4, 10)
add(
    "Text matrices in order",
    lambda: races.in_order(utterances("text", 40), races.items, but=["kaldi-python-io"]),
    2,
    8,
)
add("Mean and variance of CM utterances", statistics, 3, 8)
add(
    "Write CM, with Kaldi's bytes",
    lambda: races.writing(utterances("FM", 500), MATRIX, compress=2),
    3,
    8,
    lead="Write CM utterances",
)
add(
    "`write_many` of embeddings, 1,000 a call",
    lambda: races.writing(embeddings(200_000), VECTOR, at_once=1000),
    3,
    10,
)
