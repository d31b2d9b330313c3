"""The main jobs again, on inputs that are much smaller or larger."""

from __future__ import annotations

from functools import partial

from .. import data, races
from ..data import embeddings, utterances
from ..peers import VECTOR
from ..rows import Group, Result

GROUP = Group("Other shapes and sizes", "First passes from the page cache. Times are for one record.")
add = GROUP.add
MANY_KEYS = 5_000_000


def many_vectors() -> str:
    return embeddings(MANY_KEYS, 4)


def tiny(codec: str) -> str:
    return utterances(codec, 50_000, 40, 5)


def add_width(cols: int, count: int) -> None:
    stem = partial(utterances, "CM", count, cols)
    add(f"CM utterance of {cols:,} columns", lambda: races.by_key(stem()))
    add(f"200-row crop of {cols:,} columns", lambda: races.crops(stem()))
    add(f"`batch` of 32 CM utterances of {cols:,} columns", lambda: races.padded_batches(stem(), cols))


def from_many_archives() -> Result:
    # kaldi-python-io keeps every file open, and so runs out of descriptors.
    return races.by_key(data.archives(5000, 2, 40, 300), but=["kaldi-python-io"])


add_width(13, 3000)
add_width(1024, 256)
add("CM record of 5 rows", lambda: races.by_key(tiny("CM")))
add("FM record of 5 rows, the view alone", lambda: races.by_key(tiny("FM")))
add("CM record of 60,000 rows", lambda: races.by_key(utterances("CM", 250, 80, 60_000)))
add("CM utterance from one of 5,000 archives", from_many_archives)
add("`batch` of 8 embeddings", lambda: races.embedding_batches(data.indexed(embeddings()), 8))
add(
    "Open an indexed scp of 10 keys and read one, as a first call",
    lambda: races.opening(embeddings(10), 10, indexed=True),
)
add(
    "Open 5 million keys with no sidecar and read one, as a first call",
    lambda: races.opening(many_vectors(), MANY_KEYS, indexed=False, but=["kaldiio"]),
    0.7,
)
add(
    "Open 5 million indexed keys and read one, as a first call",
    lambda: races.opening(many_vectors(), MANY_KEYS, indexed=True, but=["kaldiio"]),
)
add(
    "One vector of 5 million", lambda: races.by_key(many_vectors(), VECTOR, but=["omniio", "kaldi-python-io"])
)
add("Index an ark of 5-row CM records", lambda: races.indexing(tiny("CM"), "feat-to-len"))
add("Index an ark of alignments", lambda: races.indexing(data.alignments(), "copy-int-vector"))
