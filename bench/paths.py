"""Every other way in, and inputs of other sizes. Rows below 1× are listed at the end."""

from __future__ import annotations

import functools
from typing import Any

import kaldi_native_io
import numpy as np

import mmfeat

from . import data, peers, targets
from .harness import Result, job, race
from .targets import arrays_of, batches, by_key, cold, crops, in_order, indexing, iterate, opening, writing

partial = functools.partial
shape = partial(job, "Other shapes and sizes")
interface = partial(job, "Other interfaces")

for cols, count in (13, 3000), (40, 3000), (257, 1000), (1024, 250):
    stem = partial(data.matrices, "CM", count, cols)
    shape(f"CM utterance of {cols:,} columns")(lambda stem=stem: by_key(stem()))
    shape(f"CM crop of {cols:,} columns")(lambda stem=stem: crops(stem()))
    shape(f"`batch` of 32 CM utterances of {cols:,} columns, each")(lambda stem=stem: batches(stem(), 32))
for codec in "CM", "CM2", "FM":
    shape(f"{codec} record of 5 rows")(lambda codec=codec: by_key(data.matrices(codec, 50_000, 40, 5)))
shape("CM record of 500,000 rows")(lambda: by_key(data.matrices("CM", 3, 40, 500_000)))
shape("200 rows of a 500,000-row FM record")(lambda: crops(data.matrices("FM", 3, 40, 500_000)))
shape("200-row crop of an FM utterance")(lambda: crops(data.matrices("FM")))
shape("`batch` of 1 embedding")(lambda: batches(data.embeddings(), 1, "FloatVector"))
shape("`batch` of 8 embeddings, each")(lambda: batches(data.embeddings(), 8, "FloatVector"))
shape("`batch` of 32 FM utterances, each")(lambda: batches(data.matrices("FM"), 32))
shape("One embedding of 10")(lambda: by_key(data.embeddings(10), "FloatVector"))
shape("One vector of 10 million")(
    lambda: by_key(data.embeddings(10_000_000, 4), "FloatVector", ("omniio", "kaldi-python-io"))
)
shape("Open an indexed scp of 10 keys, read one")(lambda: opening(10, 192, False))
shape("Open an indexed scp of 5 million keys, read one")(lambda: opening(5_000_000, 4, False))
shape("First open of an scp of 5 million keys", floor=0.7)(lambda: opening(5_000_000, 4, True))
shape("Index an ark of 10 million vectors, each")(
    lambda: indexing(data.embeddings(10_000_000, 4), "copy-vector")
)
shape("Index an ark of 5-row CM records, each")(
    lambda: indexing(data.matrices("CM", 50_000, 40, 5), "feat-to-len")
)
shape("Index an ark of alignments, each")(lambda: indexing(data.alignments(), "copy-int-vector"))
shape("CM utterance from one of 5,000 archives")(
    lambda: by_key(data.many_archives(5000), but=("kaldi-python-io",))
)

interface("Cold: `store[key]`, FM, copied")(lambda: cold("FM", "key"))
interface("Cold: `store[key]`, CM")(lambda: cold("CM", "key"))
interface("Cold: 100-row crops of FM")(lambda: cold("FM", "crop"))
interface("Cold: FM in file order")(lambda: cold("FM", "pass"))
interface('Cold: batches of FM with `io="pread"`')(lambda: cold("FM", "batch", "pread"))
interface('`io="pread"`, CM utterance')(lambda: by_key(data.matrices("CM"), io="pread"))
interface('`io="pread"`, FM utterance')(lambda: by_key(data.matrices("FM"), io="pread"))
interface('`io="pread"`, embedding')(lambda: by_key(data.embeddings(), "FloatVector", io="pread"))
interface("Alignment by key")(lambda: by_key(data.alignments(), "Int32Vector"))
interface("`DataLoader` with no workers, CM crops, each")(lambda: targets.through_loader(0))


def through(stem: str, ours: Any, theirs: Any, kind: str = "FloatMatrix") -> Result:
    store = mmfeat.index(stem + ".scp")
    return race(
        partial(ours, store), peers.each(peers.tables(stem + ".scp", kind), theirs), data.shuffled(store)
    )


@interface("`lazy(key)[:200]`, CM")
def lazy() -> Result:
    return through(
        data.matrices("CM"), lambda store, key: store.lazy(key)[:200], lambda table, key: table[key][:200]
    )


for name, stem, kind in (
    ("CM", partial(data.matrices, "CM"), "FloatMatrix"),
    ("FM", partial(data.matrices, "FM"), "FloatMatrix"),
    ("embeddings", partial(data.embeddings, 100_000), "FloatVector"),
):
    interface(f"`read`, {name}")(
        lambda stem=stem, kind=kind: through(stem(), mmfeat.Store.read, lambda table, key: table[key], kind)
    )
    interface(f"`items()`, {name}, each")(lambda stem=stem, kind=kind: in_order(stem(), iterate, kind))
    interface(f"`stream`, {name}, each")(lambda stem=stem, kind=kind: in_order(stem(), mmfeat.stream, kind))
    interface(f"`stream` of an scp, {name}, each")(
        lambda stem=stem, kind=kind: in_order(stem(), lambda ark: mmfeat.stream(ark[:-3] + "scp"), kind)
    )


@interface("`stream` from a pipe, CM, each")
def piped() -> Result:
    ark = data.matrices("CM") + ".ark"
    theirs = {"kaldi_native_io": lambda _: peers.drain(peers.passes()["kaldi_native_io"](f"cat {ark} |"))}
    return race(
        lambda _: peers.drain(mmfeat.stream(f"ark:cat {ark} |")), theirs, per=data.UTTERANCES, rounds=3
    )


@interface("Text alignments in order, each")
def text_alignments() -> Result:
    return in_order(data.alignments("t"), iterate, "Int32Vector", ("kaldi-python-io", "omniio"))


@interface("Posterior by key")
def posterior() -> Result:
    scp = data.posteriors() + ".scp"
    store, table = mmfeat.index(scp), kaldi_native_io.RandomAccessPosteriorReader(f"scp:{scp}")

    def agree(ours: Any, theirs: Any) -> bool:
        return ours.indices.tolist() == [frame[0][0] for frame in theirs]

    return race(store.__getitem__, {"kaldi_native_io": table.__getitem__}, data.shuffled(store), agree=agree)


def unindexed(measure: Any) -> Result:
    """Through an scp that has been opened, but whose shapes `mmfeat index` has not filled in."""
    scp = data.embeddings() + ".scp"
    data.forget_sidecar(scp)
    return measure(mmfeat.open(scp), scp)


@interface("Embedding from an scp that was never indexed")
def unindexed_key() -> Result:
    def measure(store: mmfeat.Store, scp: str) -> Result:
        theirs = peers.each(peers.tables(scp, "FloatVector"), lambda table, key: table[key])
        return race(lambda key: store[key], theirs, data.shuffled(store))

    return unindexed(measure)


interface("`batch` of 1,024 from such an scp, each")(
    lambda: unindexed(lambda store, scp: batches(scp[:-4], 1024, "FloatVector", store))
)


def normalised(stem: str, kind: str = "FloatMatrix") -> Result:
    stats = mmfeat.stats(stem + ".scp")
    store = mmfeat.open(stem + ".scp").normalized(stats, variance=True)
    mean, scale = stats.mean.astype("f4"), (1 / stats.std).astype("f4")
    return through(stem, lambda _, key: store[key], lambda table, key: (table[key] - mean) * scale, kind)


interface("Normalised CM utterance")(lambda: normalised(data.matrices("CM")))
interface("Normalised FM utterance")(lambda: normalised(data.matrices("FM")))
interface("Normalised embedding")(lambda: normalised(data.embeddings(100_000), "FloatVector"))


@interface("Joined CM utterance and alignment")
def joined() -> Result:
    both = mmfeat.join(
        feats=mmfeat.index(data.matrices("CM") + ".scp"), ali=mmfeat.index(data.alignments() + ".scp")
    )
    ali = peers.openers("Int32Vector")["omniio"](data.alignments() + ".scp")
    return through(
        data.matrices("CM"),
        lambda _, key: list(both[key].values()),
        lambda table, key: [table[key], ali[key]],
    )


@interface("First open of a `utt2spk` of a million lines")
def speakers() -> Result:
    path, key = data.speakers(1_000_000) + ".txt", data.key(5)

    def ours(_: None) -> str:
        data.forget_sidecar(path)
        return mmfeat.open(path)[key]

    def theirs(_: None) -> str:
        with open(path) as file:
            return dict(line.split() for line in file)[key]

    return race(ours, {"a Python dict": theirs}, rounds=3)


for name, suffix in (
    ("npz member", ".npz"),
    ("Deflated npz member", "-deflated.npz"),
    ("npy file in a folder", ""),
):

    @interface(f"{name}, `read`")
    def numpy_files(suffix: str = suffix) -> Result:
        path = data.numpy_files() + suffix
        store, load = (
            mmfeat.open(path),
            np.load(path).__getitem__ if suffix else lambda key: np.load(f"{path}/{key}.npy"),
        )
        return race(store.read, {"np.load": load}, data.shuffled(store))


@interface("Lhotse: load a 2-second cut of CM")
def lhotse_cut() -> Result:
    import lhotse

    import mmfeat.lhotse

    def manifests(storage: str) -> dict[str, Any]:
        about = {"type": "fbank", "num_features": 80, "frame_shift": 0.01, "sampling_rate": 16000, "start": 0}
        about |= {"num_frames": 200, "duration": 2, "storage_type": storage}
        return {
            key: lhotse.Features(**about, storage_path=at, storage_key=key)
            for key, at in data.locations(data.matrices("CM")).items()
        }

    ours, theirs = manifests(mmfeat.lhotse.MmfeatReader.name), manifests("kaldiio")
    return race(
        lambda key: ours[key].load(0, 2),
        {"Lhotse's reader": lambda key: theirs[key].load(0, 2)},
        data.shuffled(ours),
    )


for name, stem, writer, options in (
    ("FM", partial(data.matrices, "FM", 500), kaldi_native_io.FloatMatrixWriter, {}),
    ("CM2", partial(data.matrices, "FM", 500), kaldi_native_io.CompressedMatrixWriter, {"compress": 3}),
    (
        "CM of 13 columns",
        partial(data.matrices, "CM", 3000, 13),
        kaldi_native_io.CompressedMatrixWriter,
        {"compress": 2},
    ),
    ("embeddings", partial(data.embeddings, 100_000), kaldi_native_io.FloatVectorWriter, {}),
    ("alignments", data.alignments, kaldi_native_io.Int32VectorWriter, {}),
    ("text matrices", partial(data.matrices, "text", 40), kaldi_native_io.FloatMatrixWriter, {"text": True}),
):
    interface(f"`Writer`, {name}, each")(
        lambda stem=stem, writer=writer, options=options: writing(arrays_of(stem()), writer, **options)
    )
