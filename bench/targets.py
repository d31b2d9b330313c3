"""The headline jobs, each with the floor that must hold and the goal."""

from __future__ import annotations

import functools
import gzip
import os
import sys
from pathlib import Path
from typing import Any

import kaldi_native_io
import kaldi_python_io
import numpy as np

import mmfeat

from . import data, peers, processes
from .harness import US, Result, close, in_turn, job, mean_time, race
from .processes import fresh

target = functools.partial(job, "Targets")
# Growth over two more epochs that still counts as flat: a fifth of a byte for each key visited.
_FLAT = 2_000_000


def by_key(stem: str, kind: str = "FloatMatrix", but: tuple[str, ...] = (), **options: Any) -> Result:
    store = mmfeat.index(stem + ".scp", **options)
    tables = peers.tables(stem + ".scp", kind, but)
    return race(
        lambda key: store[key], peers.each(tables, lambda table, key: table[key]), data.shuffled(store)
    )


def crops(stem: str, frames: int = 200) -> Result:
    store, random = mmfeat.index(stem + ".scp"), np.random.default_rng(0)
    keys = data.shuffled(store) * max(1, 1000 // len(store))
    starts = [int(random.integers(store.info(key).shape[0] - frames + 1)) for key in keys]
    items = [(key, slice(start, start + frames)) for key, start in zip(keys, starts, strict=True)]
    tables = peers.tables(stem + ".scp")
    return race(
        lambda item: store[item], peers.each(tables, lambda table, item: table[item[0]][item[1]]), items
    )


def batches(stem: str, size: int, kind: str = "FloatMatrix", store: Any = None) -> Result:
    store = mmfeat.index(stem + ".scp") if store is None else store
    keys = data.shuffled(store)
    groups = [keys[at : at + size] for at in range(0, len(keys) - size + 1, size)]
    collate = peers.padded if kind == "FloatMatrix" else peers.stacked
    return race(
        lambda group: store.batch(group)[0],
        peers.each(peers.tables(stem + ".scp", kind), collate),
        groups,
        per=size,
    )


def in_order(stem: str, ours: Any, kind: str = "FloatMatrix", but: tuple[str, ...] = ()) -> Result:
    ark = stem + ".ark"
    theirs = peers.each(peers.passes(kind, but), lambda start, _: peers.drain(start(ark)))
    return race(lambda _: peers.drain(ours(ark)), theirs, per=len(mmfeat.open(ark)), rounds=3)


def iterate(ark: str) -> Any:
    return mmfeat.open(ark).items()


@target("`store[key]`, CM utterance", 6, 12)
def cm() -> Result:
    stem = data.matrices("CM")
    store, kaldi = mmfeat.open(stem + ".scp"), peers.openers()["kaldi_native_io"](stem + ".scp")
    assert all(store[key].tobytes() == kaldi[key].tobytes() for key in store.shard(0, 30))
    return by_key(stem)


target("`store[key, a:a+200]`, CM utterance", 14, 30)(lambda: crops(data.matrices("CM")))
target("200 rows of a 60,000-row CM record", 500, 1500)(lambda: crops(data.matrices("CM", 10, 80, 60_000)))
target("`store[key]`, CM2 utterance", 1.5, 3)(lambda: by_key(data.matrices("CM2")))
target("`store[key]`, FM utterance, the view alone", 6, 15)(lambda: by_key(data.matrices("FM")))


def copy_into(buffer: np.ndarray, table: Any, key: str) -> np.ndarray:
    value = table[key]
    buffer[: len(value)] = value
    return buffer[: len(value)]


@target("The same, then copied into a buffer", 2)
def copied() -> Result:
    scp = data.matrices("FM") + ".scp"
    store, (ours, theirs) = mmfeat.index(scp), np.empty((2, 1600, 80), np.float32)
    contenders = peers.each(peers.tables(scp), functools.partial(copy_into, theirs))
    keys, views = data.shuffled(store), {key: np.asarray(value) for key, value in store.items()}
    result = race(functools.partial(copy_into, ours, store), contenders, keys)
    ceiling = race(functools.partial(copy_into, ours, views), {result.peer: contenders[result.peer]}, keys)
    result.note = f"the copy alone would be {ceiling.ratio:.1f}×"
    return result


target("`store[key]`, one embedding of 500,000", 2, 4)(lambda: by_key(data.embeddings(), "FloatVector"))
target("`batch` of 1,024 embeddings, each", 8, 30)(lambda: batches(data.embeddings(), 1024, "FloatVector"))
target("`batch` of 32 CM utterances, padded, each", 4, 10)(lambda: batches(data.matrices("CM"), 32))


def cold(codec: str, how: str, ours: str = US, count: int = 960, limit: float | None = None) -> Result:
    stem = data.matrices(codec)
    mmfeat.index(stem + ".scp").close()  # Pages that it has mapped could not be evicted.
    store, runs = mmfeat.open(stem + ".scp"), {}

    def measure(who: str) -> float:
        runs[who] = fresh(processes.cold, who, stem, how, count)
        return runs[who][0]

    names = {US: ours, "kaldi_native_io": "kaldi_native_io", "omniio": "omniio"}
    result = in_turn({name: functools.partial(measure, who) for name, who in names.items()}, rounds=5)
    assert close(runs[ours][2], runs[result.peer][2])
    keys = list(store)[:count] if how == "pass" else data.shuffled(store)[:count]
    wanted = count * 100 * 320 if how == "crop" else sum(store.info(key).nbytes for key in keys)
    result.note = (
        f"{runs[ours][1] / wanted:.2f}× the bytes wanted; the peer {runs[result.peer][1] / wanted:.2f}×"
    )
    result.holds = wanted <= runs[ours][1] <= (limit or np.inf) * wanted
    return result


target("Cold cache: shuffled batches of FM utterances, each", 1.5, 3)(lambda: cold("FM", "batch", limit=1.15))


def through_loader(workers: int, batch_size: int = 128) -> Result:
    scp = data.matrices("CM", 12_000) + ".scp"
    mmfeat.index(scp)

    def measure(who: str) -> float:
        seconds, shape = fresh(processes.loader, who, scp, workers, batch_size)
        assert shape == [batch_size, 200, 80]
        return seconds

    return in_turn({who: functools.partial(measure, who) for who in (US, "kaldi_native_io")}, rounds=3)


target("`DataLoader` with 2 workers, 200-frame CM crops, each", 5)(lambda: through_loader(2))


@target("A loader worker's own memory, 5 million keys")
def worker_memory() -> Result:
    scp = data.embeddings(5_000_000, 4) + ".scp"
    mmfeat.index(scp)
    ours, theirs = (
        fresh(processes.worker_memory, US, scp, 3),
        fresh(processes.worker_memory, "kaldiio", scp, 1),
    )
    note = f"after epochs 1 to 3: {', '.join(f'{size / 1e6:.1f}' for size in ours)} MB"
    return Result(ours[-1:], theirs, "kaldiio", "B", note, holds=ours[-1] - ours[0] < _FLAT)


def opening(count: int, size: int, first: bool) -> Result:
    scp, key = (
        (data.embeddings() if count == data.EMBEDDINGS else data.embeddings(count, size)) + ".scp",
        data.key(count // 2),
    )
    mmfeat.index(scp)

    def ours(_: None) -> Any:
        if first:
            data.forget_sidecar(scp)
        return mmfeat.open(scp)[key]

    def theirs(opener: Any, _: None) -> Any:
        table = opener(scp)
        return np.array(table[key])

    return race(
        ours, peers.each(peers.openers("FloatVector"), theirs), rounds=5 if count <= data.EMBEDDINGS else 1
    )


target("Open an indexed scp of 500,000 keys, read one", 100, 1000)(
    lambda: opening(data.EMBEDDINGS, 192, False)
)


@target("Private memory after visiting every key of it", 10, 100)
def memory() -> Result:
    scp = data.embeddings() + ".scp"
    mmfeat.index(scp)
    names = US, "kaldi_native_io", "kaldiio"
    measures = {who: functools.partial(fresh, processes.memory, who, scp, data.EMBEDDINGS) for who in names}
    return in_turn(measures, rounds=1, unit="B")


target("First open of that scp, writing the sidecar", 0.7, 2)(lambda: opening(data.EMBEDDINGS, 192, True))


def indexing(stem: str, program: str) -> Result:
    ark = stem + ".ark"
    count = len(mmfeat.open(ark))

    def ours(_: None) -> int:
        data.forget_sidecar(ark)
        return len(mmfeat.index(ark))

    def theirs(_: None) -> int:
        data.run(program, f"ark:{ark}", "ark:/dev/null")
        return count

    return race(ours, {program: theirs}, per=count, rounds=3)


target("Index an ark of CM utterances, each", 20, 100)(lambda: indexing(data.matrices("CM"), "feat-to-len"))
target("Index an ark of embeddings, each", 2, 8)(lambda: indexing(data.embeddings(), "copy-vector"))
target("Alignments in order, each", 4, 10)(lambda: in_order(data.alignments(), iterate, "Int32Vector"))
target("Text matrices, each", 2, 8)(
    lambda: in_order(data.matrices("text", 40), iterate, but=("kaldi-python-io",))
)


def writing(
    values: dict[str, np.ndarray], writer: Any, compress: int | None = None, text: bool = False
) -> Result:
    """We also sync to the disk and write a sidecar, which the peers do not."""

    def ours(_: None) -> str:
        with mmfeat.Writer(
            data.path("ours.ark"), scp=data.path("ours.scp"), compress=compress, text=text
        ) as out:
            for key, value in values.items():
                out[key] = value
        return data.path("ours.ark")

    def native(_: None) -> str:
        method = [kaldi_native_io.CompressionMethod(compress)] if compress else []
        with writer(f"ark,{'t,' * text}scp:{data.path('theirs.ark')},{data.path('theirs.scp')}") as out:
            for key, value in values.items():
                out.write(key, value, *method)
        return data.path("theirs.ark")

    def same_file(one: str, other: str) -> bool:
        if text:
            return close(list(mmfeat.open(one).values()), list(mmfeat.open(other).values()))
        return Path(one).read_bytes() == Path(other).read_bytes()

    return race(ours, {"kaldi_native_io": native}, per=len(values), agree=same_file, rounds=3)


def arrays_of(stem: str) -> dict[str, np.ndarray]:
    return dict(mmfeat.stream(stem + ".ark"))


@target("Write CM, the same bytes as Kaldi, each", 3, 8)
def write_cm() -> Result:
    return writing(arrays_of(data.matrices("FM", 500)), kaldi_native_io.CompressedMatrixWriter, 2)


@target("Mean and variance of CM utterances, each", 3, 8)
def statistics() -> Result:
    stem = data.matrices("CM")

    def theirs(_: None) -> np.ndarray:
        data.run("compute-cmvn-stats", f"scp:{stem}.scp", data.path("cmvn.mat"))
        return np.array(mmfeat.open(data.path("cmvn.mat"))["cmvn"])

    return race(
        lambda _: mmfeat.stats(stem + ".scp").to_cmvn(),
        {"compute-cmvn-stats": theirs},
        per=data.UTTERANCES,
        rounds=3,
    )


@target("nnet3 examples, all members decoded, each", 5, 20)
def examples() -> Result:
    ark = data.examples() + ".ark"

    def ours(_: None) -> list[Any]:
        decoded = [
            [(each.indexes, each.features) for each in example.values()] for _, example in iterate(ark)
        ]
        return [len(decoded), *decoded[-1][0], decoded[-1][1][1].indices]

    def theirs(_: None) -> list[Any]:
        decoded = [example for _, example in kaldi_python_io.Nnet3EgsReader(ark)]
        features, targets = decoded[-1]
        return [len(decoded), features["index"], features["matrix"], [row[0][0] for row in targets["matrix"]]]

    return race(ours, {"kaldi-python-io": theirs}, per=len(mmfeat.open(ark)), rounds=3)


@target("One image from a 400 MB `.ft.gz`", 100, 300)
def image() -> Result:
    path, size = data.images() + ".ft.gz", 2 * 96 * 96
    mmfeat.index(path)
    store, random = mmfeat.open(path), np.random.default_rng(0)
    # The peer's time grows with the position, so it gets the middle of each sixth of the file.
    few, many = (
        [int(21_700 * (part + 0.5) / 6) for part in range(6)],
        random.integers(21_700, size=300).tolist(),
    )

    def ours(number: int) -> np.ndarray:
        mmfeat.storage.gzip.forget_blocks()  # So that each read inflates.
        return store["images", number]

    def theirs(number: int) -> np.ndarray:
        with gzip.open(path) as file:
            file.seek(24 + number * size)
            return np.frombuffer(file.read(size), np.uint8).reshape(2, 96, 96)

    assert all(np.array_equal(ours(number), theirs(number)) for number in few)
    measures = {US: (ours, many), "gzip seek and read": (theirs, few)}
    return in_turn({name: functools.partial(mean_time, *work) for name, work in measures.items()}, rounds=2)


@target("Open a 30,000-packet FEC file, read one packet", 100, 1000)
def packet() -> Result:
    path = data.packets() + ".fec"

    def theirs(number: int) -> np.ndarray:
        with open(path, "rb") as file:
            _, _, count, size, _, subframes, features = np.frombuffer(file.read(14), "<i2").tolist()
            stored = [np.frombuffer(file.read(size), "<f4", offset=2) for _ in range(count)]
        return [packet.reshape(subframes, features)[::-1] for packet in stored][number]

    return race(
        lambda number: np.array(mmfeat.open(path)["packets", number]),
        {"reading every packet": theirs},
        range(7, 30_000, 97),
    )


@target("Start Python, import, open and read a record", 1 / 1.5)
def start_up() -> Result:
    scp = data.embeddings() + ".scp"
    mmfeat.index(scp)
    code = f"import mmfeat, sys; mmfeat.open({scp!r})[{data.key(7)!r}]; assert 'numba' not in sys.modules"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    python = functools.partial(data.run, sys.executable, "-c", env=environment)
    return race(lambda _: python(code), {"import numpy": lambda _: python("import numpy")}, rounds=15)
