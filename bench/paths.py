"""Every other way in, and inputs of other sizes. Rows below 1× are listed at the end."""

from __future__ import annotations

import functools
import sys
from pathlib import Path
from typing import Any

import kaldi_native_io
import numpy as np

import mmfeat
import mmfeat.kaldiio as drop_in

from . import data, peers, targets
from .harness import Result, close, job, race
from .targets import arrays_of, batches, by_key, cold, crops, in_order, indexing, iterate, opening, writing

partial = functools.partial
shape = partial(job, "Other shapes and sizes")
interface = partial(job, "Other interfaces")
front = partial(job, "The kaldiio drop-in")
command = partial(job, "Commands, as whole processes")

for cols, count in (13, 3000), (40, 3000), (257, 1000), (1024, 250):
    stem = partial(data.matrices, "CM", count, cols)
    shape(f"CM utterance of {cols:,} columns")(lambda stem=stem: by_key(stem()))
    shape(f"CM crop of {cols:,} columns")(lambda stem=stem: crops(stem()))
    shape(f"`batch` of 32 CM utterances of {cols:,} columns, each")(lambda stem=stem: batches(stem(), 32))
for codec in "CM", "CM2", "FM":
    shape(f"{codec} record of 5 rows")(lambda codec=codec: by_key(data.matrices(codec, 50_000, 40, 5)))
shape("CM record of 500,000 rows")(lambda: by_key(data.matrices("CM", 3, 40, 500_000)))
shape("200 rows of a 500,000-row FM record")(lambda: crops(data.matrices("FM", 3, 40, 500_000)))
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


@interface("Normalised CM utterance")
def normalised() -> Result:
    stem = data.matrices("CM")
    stats = mmfeat.stats(stem + ".scp")
    store = mmfeat.open(stem + ".scp").normalized(stats, variance=True)
    mean, scale = stats.mean.astype("f4"), (1 / stats.std).astype("f4")
    return through(stem, lambda _, key: store[key], lambda table, key: (table[key] - mean) * scale)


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
            for key, at in locations(data.matrices("CM")).items()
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


def locations(stem: str) -> dict[str, str]:
    return dict(line.split() for line in Path(stem + ".scp").read_text().splitlines())


def drop_in_race(call: Any, items: Any = (None,), **options: Any) -> Result:
    """`call(module)` gives the function to time."""
    return race(
        call(drop_in), {name: call(module) for name, module in peers.KALDIIOS.items()}, items, **options
    )


def save_all(module: Any, values: dict[str, Any], options: dict[str, Any], _: None) -> int:
    """Over an existing file, so that the time is the library's and not the file system's."""
    Path(data.path("saved.ark")).touch()
    with open(data.path("saved.ark"), "r+b") as file:
        module.save_ark(file, values, **options)
        return len(values) if options.get("text") else file.tell()


for name, stem, options in (
    ("CM", partial(data.matrices, "CM", 500), {"compression_method": 2}),
    ("CM2", partial(data.matrices, "CM2", 500), {"compression_method": 3}),
    ("FM", partial(data.matrices, "FM", 500), {}),
    ("embeddings", partial(data.embeddings, 100_000), {}),
    ("alignments", data.alignments, {}),
    ("waves", data.waves, {}),
    ("text", partial(data.matrices, "text", 10), {"text": True}),
):
    floor = 5 if name == "CM" else 1

    @front(f"`load_mat`, {name}", floor)
    def load_mat(stem: Any = stem) -> Result:
        return drop_in_race(
            lambda module: partial(module.load_mat, fd_dict={}), data.shuffled(locations(stem()).values())
        )

    @front(f"`load_scp(...)[key]`, {name}", floor)
    def load_scp(stem: Any = stem) -> Result:
        data.forget_sidecar(scp := stem() + ".scp")
        return drop_in_race(
            lambda module: module.load_scp(scp, max_cache_fd=64).__getitem__, data.shuffled(locations(stem()))
        )

    for function, suffix in ("load_scp_sequential", ".scp"), ("load_ark", ".ark"):

        @front(f"`{function}`, {name}, each", floor)
        def load_all(stem: Any = stem, function: str = function, suffix: str = suffix) -> Result:
            path, count = stem() + suffix, len(locations(stem()))
            return drop_in_race(
                lambda module: lambda _: peers.drain(getattr(module, function)(path)), per=count, rounds=3
            )

    @front(f"`save_ark`, {name}, each", floor)
    def save_ark(stem: Any = stem, options: dict[str, Any] = options) -> Result:
        values = dict(drop_in.load_ark(stem() + ".ark"))
        return drop_in_race(
            lambda module: partial(save_all, module, values, options), per=len(values), rounds=3
        )


def processes(ours: str, theirs: str, stem: Any, agree: Any = close) -> Result:
    """In both lines, {} is the data's stem and @ the folder for output."""
    mmfeat.index(stem() + ".scp")

    def start(*front: str, line: str) -> Any:
        return lambda _: data.run(*front, *line.replace("{}", stem()).replace("@", data.path("out")).split())

    return race(
        start(sys.executable, "-m", "mmfeat", line=ours),
        {theirs.split()[0]: start(line=theirs)},
        agree=agree,
        rounds=3,
    )


def same_output(*_: Any) -> bool:
    return Path(data.path("out.ark")).read_bytes() == Path(data.path("out.kaldi")).read_bytes()


def same_words(ours: bytes, theirs: bytes) -> bool:
    return ours.split() == theirs.split()


def counts_alike(ours: bytes, theirs: bytes) -> bool:
    return f"{sum(map(int, theirs.split()[1::2])):,}".encode() in ours


CM, FM = partial(data.matrices, "CM", 12_000), partial(data.matrices, "FM")
for name, arguments in {
    "`ls --lengths`, 12,000 CM utterances": (
        "ls {}.scp --lengths",
        "feat-to-len scp:{}.scp ark,t:-",
        CM,
        same_words,
    ),
    "`info`, the same": ("info {}.scp", "feat-to-len scp:{}.scp ark,t:-", CM, counts_alike),
    "`stats`, the same": ("stats {}.scp -o @.mat --overwrite", "compute-cmvn-stats scp:{}.scp @.kaldi", CM),
    "`verify`, the same": ("verify {}.scp", "copy-feats scp:{}.scp ark:/dev/null", CM),
    "`convert --compress 2`, 3,000 FM utterances": (
        "convert {}.scp @.ark --compress 2 --overwrite",
        "copy-feats --compress --compression-method=2 scp:{}.scp ark:@.kaldi",
        FM,
        same_output,
    ),
    "`convert`, 500,000 embeddings": (
        "convert {}.scp @.ark --overwrite",
        "copy-vector scp:{}.scp ark:@.kaldi",
        data.embeddings,
        same_output,
    ),
    "`cat`, 500,000 embeddings": ("cat {}.scp", "copy-vector scp:{}.scp ark:-", data.embeddings),
}.items():
    command(name)(partial(processes, *arguments))
command("`cat`, 10 CM utterances")(
    partial(
        processes, "cat {}.scp --compress 0", "copy-feats scp:{}.scp ark:-", partial(data.matrices, "CM", 10)
    )
)
