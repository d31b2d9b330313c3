"""Measurements that need a process of their own. `fresh(function, ...)` runs one there."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import mmfeat

from . import data, peers
from .harness import US


def fresh(function: Callable[..., Any], *args: Any) -> Any:
    command = sys.executable, "-m", __name__, function.__name__, json.dumps(args)
    return json.loads(data.run(*command, cwd=Path(__file__).parent.parent))


def _proc(file: str, name: str) -> int:
    return int(Path("/proc/self", file).read_text().split(f"\n{name}:")[1].split()[0])


def private_bytes() -> int:
    """What this process has written to, and so shares with no other. Mapped files are not part of it."""
    return 1024 * (_proc("smaps_rollup", "Anonymous"))


def unshared_bytes() -> int:
    """The same for a forked worker, whose untouched pages are still its parent's."""
    sections = Path("/proc/self/smaps").read_text().split("VmFlags")
    fields = [
        dict(line.split()[:2] for line in section.splitlines()[1:] if line.endswith("kB"))
        for section in sections
    ]
    return 1024 * sum(min(int(each["Private_Dirty:"]), int(each["Anonymous:"])) for each in fields if each)


def _table(who: str, scp: str, kind: str = "FloatMatrix") -> Any:
    return (
        mmfeat.open(scp, io="pread")
        if who == "pread"
        else (peers.openers(kind) | {US: mmfeat.open})[who](scp)
    )


def memory(who: str, scp: str, count: int) -> int:
    before = private_bytes()
    table = _table(who, scp, "FloatVector")
    for number in range(count):
        table[data.key(number)]
    return max(private_bytes() - before, 4096)


def cold(who: str, stem: str, how: str, count: int) -> tuple[float, int, float]:
    """Seconds a record, bytes fetched, and a sum to compare, with the archive out of the page cache."""
    table, ours = _table(who, stem + ".scp"), who in (US, "pread")
    keys = data.shuffled(map(data.key, range(data.UTTERANCES)))[:count]
    keys = sorted(map(data.key, range(count))) if how == "pass" else keys
    if ours:
        mmfeat.open(data.matrices("CM", 10) + ".ark").batch([data.key(0)] * 5)
    fd = os.open(stem + ".ark", os.O_RDONLY)
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    fetched, began, total = _proc("io", "read_bytes"), time.perf_counter(), 0.0
    if how == "batch":
        for at in range(0, count, 32):
            part = keys[at : at + 32]
            total += (table.batch(part)[0] if ours else peers.padded(table, part))[:, 0].sum()
    else:
        for key in keys:
            value = (table[key, 100:200] if ours else table[key][100:200]) if how == "crop" else table[key]
            total += (np.array(value) if ours else value)[0].sum()
    return (time.perf_counter() - began) / count, _proc("io", "read_bytes") - fetched, float(total)


class _PeerCrops:
    def __init__(self, who: str, scp: str) -> None:
        self._who, self._scp, self._table = who, scp, None
        self._keys = [line.split()[0] for line in Path(scp).read_text().splitlines()]
        self._random = np.random.default_rng(0)

    def __len__(self) -> int:
        return len(self._keys)

    def __getitem__(self, position: int) -> np.ndarray:
        if self._table is None:  # In the worker, so that no two share a file position.
            self._table = _table(self._who, self._scp)
        value = self._table[self._keys[position]]
        start = self._random.integers(len(value) - 199)
        return value[start : start + 200].copy()


def loader(who: str, scp: str, workers: int, batch_size: int) -> tuple[float, list[int]]:
    """Seconds a crop over the second to fourth epochs, and the shape of a batch."""
    import torch

    from mmfeat.torch import Dataset, collate

    options = {
        "batch_size": batch_size,
        "shuffle": True,
        "num_workers": workers,
        "persistent_workers": workers > 0,
    }
    if who == US:
        batches = torch.utils.data.DataLoader(
            Dataset(mmfeat.open(scp), frames=200), collate_fn=collate, **options
        )
    else:
        batches = torch.utils.data.DataLoader(_PeerCrops(who, scp), **options)
    shapes = [(batch["data"] if who == US else batch).shape for batch in batches]
    began = time.perf_counter()
    for _ in range(3):
        for _ in batches:
            pass
    return (time.perf_counter() - began) / 3 / len(batches.dataset), list(shapes[0])


def worker_memory(who: str, scp: str, epochs: int) -> list[int]:
    """A persistent worker's unshared memory after each epoch over every key."""
    import torch

    from mmfeat.torch import BucketSampler, Dataset

    store = mmfeat.open(scp)
    sampler, seen = BucketSampler(store.lengths, 4096 * int(store.lengths.max())), []
    steps = len(sampler)

    def measure(batch: Any) -> int | None:
        seen.append(None)
        return unshared_bytes() if len(seen) % steps == 0 else None

    dataset = Dataset(store)
    if who != US:
        keys, table = list(store), _table(who, scp, "FloatVector")
        dataset = type(
            "Peer", (), {"__getitems__": lambda _, positions: [len(table[keys[i]]) for i in positions]}
        )()
    options = {"num_workers": 1, "persistent_workers": True, "collate_fn": measure}
    batches, sizes = torch.utils.data.DataLoader(dataset, batch_sampler=sampler, **options), []
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        sizes.append(list(batches)[-1])
    return sizes


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
