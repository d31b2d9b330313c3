"""Every other way to read and write Kaldi's files."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import kaldi_native_io
import numpy as np

import mmfeat

from .. import data, pages, peers, races
from ..data import embeddings, utterances
from ..peers import INTEGERS, MATRIX, NATIVE, VECTOR
from ..races import CROP_ROWS, Crop, anew, by_key, each_peer, get, in_order, shuffled_keys, writing
from ..rows import Group, Result
from ..timing import first_pass, whole_job

GROUP = Group("Other interfaces", "First passes from the page cache. Times are for one record.")
add = GROUP.add


def read_crop(store: mmfeat.Store, crop: Crop) -> object:
    key, start = crop
    return store.read(key, start, start + CROP_ROWS)


def lazy_crop(store: mmfeat.Store, crop: Crop) -> object:
    key, start = crop
    return store.lazy(key)[start : start + CROP_ROWS]


def stream_of_scp(ark: str) -> peers.Records:
    return mmfeat.stream(ark.removesuffix(".ark") + ".scp")


def add_passes(name: str, stem: Callable[[], str], kind: str, views: str = "") -> None:
    add(f"`items()`, {name}{views}", lambda: in_order(stem(), races.items, kind))
    add(f"`stream` of an ark, {name}", lambda: in_order(stem(), mmfeat.stream, kind))
    add(f"`stream` of an scp, {name}", lambda: in_order(stem(), stream_of_scp, kind))


def piped() -> Result:
    command = f"cat '{data.cached(utterances('CM'))}.ark' |"
    theirs = {NATIVE: lambda: peers.drain(peers.passes()[NATIVE](command))}
    return whole_job(lambda: peers.drain(mmfeat.stream(f"ark:{command}")), theirs, per=data.UTTERANCES)


def posteriors() -> Result:
    def agree(ours: mmfeat.Sparse, theirs: list[list[tuple[int, float]]]) -> bool:
        return ours.indices.tolist() == [pdf for frame in theirs for pdf, _ in frame]

    scp = data.indexed(data.posteriors())
    table = kaldi_native_io.RandomAccessPosteriorReader(f"scp:{scp}")
    return first_pass(anew(scp, get), each_peer({NATIVE: table}, get), shuffled_keys(scp), agree=agree)


def never_indexed() -> str:
    """An scp that has been opened, but whose shapes `mmfeat index` has not filled in."""
    stem = data.cached(embeddings())
    data.forget_sidecars(stem + ".scp", stem + ".ark")
    mmfeat.open(stem + ".scp").close()
    pages.cache(*data.sidecars(stem + ".scp"))
    return stem + ".scp"


def never_indexed_embedding() -> Result:
    scp = never_indexed()
    return first_pass(anew(scp, get), each_peer(peers.tables(scp, VECTOR), get), shuffled_keys(scp))


def normalised(stem: str, kind: str = MATRIX) -> Result:
    scp = data.indexed(stem)
    stats = mmfeat.stats(scp)
    mean, scale = stats.mean.astype(np.float32), (1 / stats.std).astype(np.float32)

    def theirs(table: peers.Table, key: str) -> np.ndarray:
        centred = table[key] - mean
        centred *= scale
        return centred

    return first_pass(
        lambda: partial(get, mmfeat.open(scp).normalized(stats, variance=True)),
        each_peer(peers.tables(scp, kind), theirs),
        shuffled_keys(scp),
    )


def joined() -> Result:
    feats, ali = data.indexed(utterances("CM")), data.indexed(data.alignments())
    alignments = peers.openers(INTEGERS)[NATIVE](ali)

    def ours() -> Callable[[str], object]:
        both = mmfeat.join(feats=feats, ali=ali)
        return lambda key: list(both[key].values())

    theirs = each_peer(peers.tables(feats), lambda table, key: [table[key], alignments[key]])
    return first_pass(ours, theirs, shuffled_keys(feats))


def speakers() -> Result:
    path, key = data.speakers(1_000_000) + ".txt", data.key(5)
    pages.cache(path)

    def theirs() -> str:
        with open(path) as file:
            return dict(map(str.split, file))[key]

    return whole_job(
        lambda: mmfeat.open(path)[key], {"a Python dict": theirs}, reset=lambda: data.forget_sidecars(path)
    )


add("`read`, CM", lambda: by_key(utterances("CM"), MATRIX, mmfeat.Store.read))
add("`read`, FM", lambda: by_key(utterances("FM"), MATRIX, mmfeat.Store.read))
add("`read`, embedding", lambda: by_key(embeddings(), VECTOR, mmfeat.Store.read))
add("`read` of 200 rows, FM", lambda: races.crops(utterances("FM"), read_crop))
add("`lazy(key)[a:a+200]`, CM", lambda: races.crops(utterances("CM"), lazy_crop))
add("`batch` of 32 FM utterances", lambda: races.padded_batches(utterances("FM")))
add('`io="mmap"`, CM utterance', lambda: by_key(utterances("CM"), io="mmap"))
add('`io="pread"`, FM utterance', lambda: by_key(utterances("FM"), io="pread"))
add("Alignment by key", lambda: by_key(data.alignments(), INTEGERS))
add("Posterior by key", posteriors)
add_passes("CM", partial(utterances, "CM", 1000), MATRIX)
add_passes("FM", partial(utterances, "FM"), MATRIX, ", the views alone")
add_passes("embeddings", partial(embeddings, 100_000), VECTOR, ", the views alone")
add("`stream` from a pipe, CM", piped)
add(
    "Text alignments in order",
    lambda: in_order(data.alignments("t"), races.items, INTEGERS, but=["kaldi-python-io", "omniio"]),
)
add("Embedding from an scp that was never indexed", never_indexed_embedding)
add("`batch` of 1,024 from such an scp", lambda: races.embedding_batches(never_indexed(), 1024))
add("Normalised CM utterance", lambda: normalised(utterances("CM")))
add("Normalised FM utterance", lambda: normalised(utterances("FM")))
add("Normalised embedding", lambda: normalised(embeddings(100_000), VECTOR))
add("Joined CM utterance and alignment", joined)
add("First open of a whole `utt2spk` of a million lines", speakers)
add("`Writer`, FM", lambda: writing(utterances("FM", 500), MATRIX))
add("`Writer`, CM2", lambda: writing(utterances("FM", 500), MATRIX, compress=3))
add("`Writer`, embeddings one at a time", lambda: writing(embeddings(100_000), VECTOR))
add("`Writer`, alignments", lambda: writing(data.alignments(), INTEGERS))
add("`Writer`, text matrices", lambda: writing(utterances("text", 10), MATRIX, text=True))
