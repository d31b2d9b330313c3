"""PyTorch's DataLoader, and the memory that a reader keeps."""

from __future__ import annotations

import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

import mmfeat

from .. import data, peers, races, timing
from ..data import EMBEDDINGS, embeddings, utterances
from ..processes import FirstCall
from ..races import CROP_ROWS
from ..rows import US, Group, Result
from ..timing import close, in_turn, require_agreement
from .shapes import many_vectors

GROUP = Group("Loaders and memory", "A round is the first epoch of new workers. Times are for one record.")
add = GROUP.add
_BATCH_SIZE = 128
# Growth over two more epochs that still counts as flat: a fifth of a byte for each key visited.
_FLAT_BYTES = 2_000_000
_PAGE = 4096


class PeerCrops:
    """The dataset of random crops that a user of a peer writes."""

    def __init__(self, opener: Callable[[str], peers.Table], scp: str) -> None:
        self._open = partial(opener, scp)
        self._table: peers.Table | None = None
        self._keys = list(data.locations(scp.removesuffix(".scp")))
        self._random = np.random.default_rng(0)

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, position: int) -> np.ndarray:
        # It is opened in the worker, so that no two share a file position.
        if self._table is None:
            self._table = self._open()
        value = self._table[self._keys[position]]
        start = self._random.integers(len(value) - CROP_ROWS + 1)
        return value[start : start + CROP_ROWS].copy()


class PeerLengths:
    """A dataset that reads each record through kaldiio, and keeps none."""

    def __init__(self, scp: str) -> None:
        self._table = peers.KALDIIOS["kaldiio"].load_scp(scp, max_cache_fd=peers.OPEN_FILES)
        self._keys = list(self._table)

    def __getitems__(self, positions: Sequence[int]) -> list[int]:
        return [len(self._table[self._keys[position]]) for position in positions]


def seconds_a_record(loader: Iterable[object]) -> float:
    """From the first batch to the last, since a real epoch is too long for starting the workers to matter."""
    arrivals = [time.perf_counter() for _ in loader]
    return (arrivals[-1] - arrivals[0]) / (len(arrivals) - 1) / _BATCH_SIZE


def crops(workers: int, count: int) -> Result:
    from torch.utils.data import DataLoader

    from mmfeat.torch import Dataset, collate

    scp = data.indexed(utterances("CM", count))
    loader = partial(DataLoader, batch_size=_BATCH_SIZE, shuffle=True, num_workers=workers, drop_last=True)
    opener = peers.openers()[peers.NATIVE]

    def ours() -> DataLoader:
        return loader(Dataset(mmfeat.open(scp), frames=CROP_ROWS), collate_fn=collate)

    batch, table = next(iter(ours())), opener(scp)
    for key, start, crop in zip(batch["keys"], batch["starts"].tolist(), batch["data"].numpy(), strict=True):
        require_agreement(close(crop, races.their_crop(table, (key, start))), peers.NATIVE)
    return in_turn(
        {
            US: lambda: seconds_a_record(ours()),
            peers.NATIVE: lambda: seconds_a_record(loader(PeerCrops(opener, scp))),
        }
    )


def unshared_bytes() -> int:
    """What a forked worker has written to. The pages that it has not touched are still its parent's."""
    mappings = [
        dict(line.split()[:2] for line in section.splitlines()[1:] if line.endswith("kB"))
        for section in Path("/proc/self/smaps").read_text().split("VmFlags")
    ]
    return 1024 * sum(min(int(each["Private_Dirty:"]), int(each["Anonymous:"])) for each in mappings if each)


def memory_after_epochs(scp: str, name: str) -> list[int]:
    from torch.utils.data import DataLoader

    from mmfeat.torch import BucketSampler, Dataset

    store, step = mmfeat.open(scp), 0
    sampler = BucketSampler(store.lengths, 4096 * int(store.lengths.max()))
    if name == US:
        dataset, epochs = Dataset(store), 4
    else:
        # A whole epoch would take the peer a minute, and could only add to its memory.
        dataset, epochs, sampler = (
            PeerLengths(scp),
            1,
            [list(batch) for batch in itertools.islice(sampler, 50)],
        )
    steps = len(sampler)

    def measure(_batch: object) -> int | None:
        nonlocal step
        step += 1
        return unshared_bytes() if step % steps == 0 else None

    worker = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=measure, **worker)
    return [list(loader)[-1] for _ in range(epochs)]


def worker_memory() -> Result:
    scp = data.indexed(embeddings(100_000) if timing.effort.smoke else many_vectors())
    # New processes, since free heap that a parent reuses after the fork would count as the worker's.
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        ours, theirs = pool.map(partial(memory_after_epochs, scp), [US, "kaldiio"])
    note = f"after epochs 1 to 4: {', '.join(f'{size / 1e6:.1f}' for size in ours)} MB"
    # The second epoch adds a megabyte or two, once.
    broken = "(it grows from epoch to epoch)" if ours[-1] - ours[1] >= _FLAT_BYTES else ""
    return Result(ours[-1:], theirs, "kaldiio", "B", note, broken)


def private_memory() -> Result:
    scp, sizes, values = data.indexed(embeddings()), {}, {}
    for name, (module, table) in races.TABLES_IN_NEW_PROCESS.items():
        call = FirstCall(
            f"import {module}",
            f"table = {table.format(scp=scp)}\n"
            f"for n in range({EMBEDDINGS}): value = table[f'spk{{n // 100:06}}-utt{{n:08}}']",
        )
        sizes[name], values[name] = max(call.private_bytes, _PAGE), call.value
        require_agreement(close(values[US], call.value), name)
    ours, peer = sizes.pop(US), min(sizes, key=sizes.__getitem__)
    return Result([ours], [sizes[peer]], peer, "B")


add(
    "`DataLoader` with 2 workers, 200-row CM crops",
    partial(crops, 2, 12_000),
    4,
    lead="`DataLoader` with 2 workers, CM crops",
    headline=True,
)
add("`DataLoader` with no workers, 200-row CM crops", partial(crops, 0, data.UTTERANCES))
add("A worker's own memory, 5 million keys", worker_memory, 1)
add("Private memory after reading each of 500,000 embeddings", private_memory, 10, 100)
