"""Storage with latency: a mount at 2 ms a request, and S3 at 20 ms."""

from __future__ import annotations

import io
import os
import shlex
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import kaldi_native_io
import kaldiio.matio
import numpy as np

import mmfeat

from .. import data, folders, pages, peers, races, timing
from ..folders import SCRATCH, output
from ..latency import servers
from ..peers import NATIVE, VECTOR
from ..processes import python, run
from ..rows import US, Group, Result
from ..timing import Agreement, KeptOpen, close, first_pass, in_turn, require_agreement, seconds_of

GROUP = Group(
    "Slow storage",
    "A simulated mount at 2 ms a request with nothing cached, and S3 at 20 ms. The corpus is 2,500 CM utterances "
    "in 100 archives. Times are for one record, or for a whole command.",
)
add = GROUP.add
_MOUNT_DELAY, _S3_DELAY = 0.002, 0.020
_SERVED, _MOUNT = SCRATCH / "served", SCRATCH / "mount"
_SCP = str(_MOUNT / "feats.scp")
_EMBEDDING_BATCHES = 8
Prepared = Callable[[], Callable[[], object]]
"""Does what is not timed, and gives the job that is."""


def corpus() -> str:
    return data.archives(100, 25)


def mounted() -> AbstractContextManager[None]:
    return servers.mounted(_SERVED, _MOUNT, _MOUNT_DELAY)


def serve(stem: str) -> list[str]:
    """Make a corpus, with no sidecars, all that the mount shows. Gives its archives' paths there."""
    shutil.rmtree(_SERVED, ignore_errors=True)
    _SERVED.mkdir()
    archives = sorted(Path(stem).glob("*.ark")) or [Path(stem + ".ark")]
    pages.cache(*archives)
    for archive in archives:
        (_SERVED / archive.name).symlink_to(archive)
    lines = Path(stem + ".scp").read_text().replace(f" {archives[0].parent}/", f" {_MOUNT}/")
    (_SERVED / "feats.scp").write_text(lines)
    # The mount is read-only, so new sidecars go to the user's cache. This one is emptied before each round.
    os.environ["XDG_CACHE_HOME"] = output("cache")
    return [str(_MOUNT / archive.name) for archive in archives]


def on_new_mounts(jobs: Mapping[str, Prepared], per: int = 1, agree: Agreement = close) -> Result:
    """A run is too long to make twice, so its result is compared with ours just after it is timed."""
    results: dict[str, object] = {}

    def measure(name: str) -> float:
        folders.clear_outputs()
        with mounted():
            job = jobs[name]()
            seconds = seconds_of(lambda: results.update({name: job()}))
        require_agreement(name == US or agree(results[US], results[name]), name)
        return seconds / per

    return in_turn({name: partial(measure, name) for name in jobs})


def last_of(read: Callable[[Sequence[str]], object], batches: Sequence[Sequence[str]]) -> object:
    for batch in batches[:-1]:
        read(batch)
    return read(batches[-1])


def utterance_batches(indexed: bool) -> Result:
    """A whole epoch, opening included, since a peer's read-ahead pays off only as the epoch goes on."""
    serve(corpus())
    lengths = races.lengths_of(corpus() + ".scp")
    batches = data.grouped(data.shuffled(lengths), 32)[: 2 if timing.effort.smoke else None]
    if indexed:
        # Through the served folder, so that the sidecar is on the mount too.
        with mounted():
            mmfeat.index(_SERVED / "feats.scp").close()

    def ours() -> object:
        with mmfeat.open(_SCP) as store:
            return last_of(partial(races.our_batch, store), batches)

    def theirs(name: str) -> object:
        return last_of(partial(peers.padded, peers.openers()[name](_SCP), lengths=lengths), batches)

    # The other two peers make the same requests as kaldiio. An epoch is long, so the first row picks for the second.
    winner = SCRATCH / "fastest-on-the-mount"
    names = [winner.read_text()] if winner.exists() else [NATIVE, "kaldiio"]
    jobs = {name: partial(partial, theirs, name) for name in names}
    result = on_new_mounts({US: lambda: ours, **jobs}, per=32 * len(batches))
    winner.write_text(result.peer)
    return result


def embedding_batches() -> Result:
    """The start of an epoch over 500,000 keys. Opening is not timed, as it is little in a whole one."""
    serve(data.embeddings())
    keys = data.shuffled(map(data.key, range(data.EMBEDDINGS)))
    batches = data.grouped(keys, 256)[: 1 if timing.effort.smoke else _EMBEDDING_BATCHES]

    def ours() -> Callable[[], object]:
        return partial(last_of, partial(races.our_batch, mmfeat.open(_SCP)), batches)

    def theirs(name: str) -> Callable[[], object]:
        return partial(last_of, partial(peers.stacked, peers.openers(VECTOR)[name](_SCP)), batches)

    jobs = {name: partial(theirs, name) for name in (NATIVE, "kaldiio")}
    return on_new_mounts({US: ours, **jobs}, per=256 * len(batches))


def in_order() -> Result:
    serve(corpus())
    theirs = partial(kaldi_native_io.SequentialFloatMatrixReader, f"scp:{_SCP}")
    jobs = {US: lambda: peers.drain(mmfeat.stream(_SCP)), NATIVE: lambda: peers.drain(theirs())}
    return on_new_mounts({name: partial(partial, job) for name, job in jobs.items()}, per=2500)


def commands(
    ours: Callable[[], object], peer: str, theirs: Callable[[], object], agree: Agreement = close
) -> Result:
    return on_new_mounts({US: lambda: ours, peer: lambda: theirs}, agree=agree)


def mmfeat_command(*arguments: str) -> Callable[[], bytes]:
    return partial(python, "-m", "mmfeat", *arguments)


def through_cat(archives: Sequence[str]) -> str:
    """How Kaldi reads several archives that have no scp."""
    return f"ark:cat {shlex.join(archives)} |"


def index_of_many() -> Result:
    archives = serve(corpus())
    theirs = partial(run, "feat-to-len", through_cat(archives), "ark,t:-")
    # The command prints nothing to compare, but `ls` builds the same index and shows it.
    listed = mmfeat_command("ls", corpus(), "--lengths", "--index-dir", output("index"))()
    ours = mmfeat_command("index", *archives)
    return commands(ours, "feat-to-len", theirs, lambda _, lengths: listed.split() == lengths.split())


def index_of_one() -> Result:
    (archive,) = serve(data.utterances("CM", 2570))
    theirs = partial(run, "sh", "-c", f"cat {shlex.quote(archive)} > /dev/null")
    # `cat` gives nothing to compare.
    return commands(mmfeat_command("index", archive), "`cat`", theirs, lambda *_: True)


def statistics() -> Result:
    def matrix_from(command: Callable[[], object]) -> np.ndarray:
        command()
        return kaldiio.load_mat(output("cmvn.mat"))

    serve(corpus())
    ours = mmfeat_command("stats", _SCP, "-o", output("cmvn.mat"))
    theirs = partial(run, "compute-cmvn-stats", f"scp:{_SCP}", output("cmvn.mat"))
    return commands(partial(matrix_from, ours), "compute-cmvn-stats", partial(matrix_from, theirs))


def verifying() -> Result:
    serve(corpus())
    theirs = partial(run, "copy-feats", f"scp:{_SCP}", "ark:/dev/null")
    # Each gives only its exit status.
    return commands(mmfeat_command("verify", _SCP), "copy-feats", theirs, lambda *_: True)


def s3_batches() -> Result:
    stem = corpus()
    with mmfeat.index(stem + ".scp") as store:
        places = {key: store.info(key) for key in store}
    lengths = {key: place.shape[0] for key, place in places.items()}
    os.environ["XDG_CACHE_HOME"] = output("cache")
    with servers.minio(Path(output("minio"))) as port, servers.delayed(port, _S3_DELAY) as slow_port:
        import s3fs

        near, far = servers.storage_options(port), servers.storage_options(slow_port)
        uploader, bucket = s3fs.S3FileSystem(**near), s3fs.S3FileSystem(**far)
        uploader.mkdir("corpus")
        uploader.put([str(path) for path in Path(stem).glob("*.ark")], "corpus/")
        uploader.pipe_file(
            "corpus/feats.scp", Path(stem + ".scp").read_text().replace(f" {stem}/", " ").encode()
        )
        mmfeat.index("s3://corpus/feats.scp", storage_options=near).close()

        def fetch(key: str) -> np.ndarray:
            place = places[key]
            stored = bucket.cat_file(
                f"corpus/{Path(place.path).name}", start=place.offset, end=place.offset + place.nbytes
            )
            return kaldiio.matio.read_kaldi(io.BytesIO(stored))

        def theirs(keys: Sequence[str]) -> np.ndarray:
            return peers.padded({key: fetch(key) for key in keys}, keys, lengths)

        return first_pass(
            lambda: partial(races.our_batch, mmfeat.open("s3://corpus/feats.scp", storage_options=far)),
            {"s3fs, one request at a time": KeptOpen(theirs)},
            data.grouped(data.shuffled(lengths), 32),
            per=32,
        )


add("Shuffled batches of 32 CM utterances, never indexed", partial(utterance_batches, False), 8, 25)
add(
    "Shuffled batches of 32 CM utterances, indexed",
    partial(utterance_batches, True),
    10,
    30,
    lead="Batches of 32 CM utterances, at 2 ms a request",
    headline=True,
)
add("Batches of 256 embeddings, never indexed", embedding_batches, 20, 60)
add("`mmfeat index` of the 100 archives", index_of_many, 5, 12)
add("`mmfeat index` of one 185 MB archive", index_of_one, 0.7, 2)
add("`mmfeat stats`", statistics, 3, 8)
add("`mmfeat verify`", verifying)
add("`stream` of the scp", in_order)
add(
    "S3: batches of 32 CM utterances, indexed",
    s3_batches,
    10,
    30,
    lead="Batches of 32 CM utterances, from S3 at 20 ms",
    headline=True,
)
