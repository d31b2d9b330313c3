"""Batches of records of like length."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ..errors import UsageError
from .dataset import Positions


class BucketSampler(torch.utils.data.Sampler):
    """Batches of records of like length, for a `DataLoader`'s `batch_sampler`.

    The batches depend only on the arguments and the epoch. Every rank gets the same number of them, and
    every record is in exactly one.

    Parameters
    ----------
    lengths
        The rows of each record, as `store.lengths` gives them.
    max_frames
        The most that a batch may hold once padded: its size times its longest record.
    max_size
        The most records in a batch.
    frames
        The dataset's crop, if it has one; every record then counts as that long.
    rank, world_size
        By default those of `torch.distributed`, if it is initialised.
    """

    def __init__(
        self,
        lengths: Any,
        max_frames: int,
        *,
        max_size: int | None = None,
        frames: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self.rank = rank if rank is not None else torch.distributed.get_rank() if distributed else 0
        self.world_size = (
            world_size if world_size is not None else torch.distributed.get_world_size() if distributed else 1
        )
        lengths = np.asarray(lengths) if frames is None else np.full(len(lengths), frames)
        if not 0 <= self.rank < self.world_size or max_frames < 1 or (max_size is not None and max_size < 1):
            raise UsageError("rank must be from 0 to world_size - 1, and max_frames and max_size positive")
        if (longest := int(lengths.max(initial=0))) > max_frames:
            raise UsageError(
                f"the record at position {lengths.argmax()} has {longest} rows, more than "
                f"max_frames={max_frames}; raise it, crop, or leave such records out with subset"
            )
        self.max_frames, self.max_size, self.shuffle, self.seed = max_frames, max_size, shuffle, seed
        self.epoch = self._start = 0
        # Lengths within about 2% share a bucket, so that batches differ from one epoch to the next.
        self._buckets = np.ceil(np.log(np.maximum(lengths, 1)) / math.log(1.02)).astype(np.int16)
        ceilings = np.zeros(self._buckets.max(initial=0) + 1, np.int64)
        np.maximum.at(ceilings, self._buckets, lengths)
        bounds = self._cut(np.repeat(ceilings, np.bincount(self._buckets, minlength=1))[::-1])
        # Ranks take neighbouring batches at each step, so that none waits long for another.
        self._bounds = np.array(bounds, np.int64).reshape(-1, self.world_size, 2)[:, self.rank]

    def set_epoch(self, epoch: int, start: int = 0) -> None:
        """Choose the epoch. To resume, `start` is how many of its batches this rank has trained on."""
        if start < 0:
            raise UsageError(f"start={start} cannot be negative")
        self.epoch, self._start = epoch, start

    def _cut(self, lengths: np.ndarray) -> list[tuple[int, int]]:
        """Cut records, longest first, into batches, as many as the ranks can share evenly."""
        bounds, at = [], 0
        while at < len(lengths):
            size = min(self.max_frames // max(1, int(lengths[at])), self.max_size or len(lengths))
            bounds.append((at, at := min(len(lengths), at + size)))
        while len(bounds) % self.world_size:
            largest = max(range(len(bounds)), key=lambda i: bounds[i][1] - bounds[i][0])
            low, high = bounds[largest]
            if high - low < 2:
                raise UsageError(
                    f"{len(lengths)} batches of one record cannot be shared evenly by {self.world_size} ranks"
                )
            bounds[largest : largest + 1] = (low, (low + high) // 2), ((low + high) // 2, high)
        return bounds

    def __len__(self) -> int:
        return max(0, len(self._bounds) - self._start)

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, so that none of this exists yet when the loader forks its workers.
        epoch, count = self.epoch, len(self._buckets)
        random = np.random.default_rng([self.seed % 2**64, epoch])
        order = random.permutation(count) if self.shuffle else np.arange(count)
        order = order[np.argsort(-self._buckets[order], kind="stable")]
        bounds = random.permutation(self._bounds) if self.shuffle else self._bounds
        for low, high in bounds[self._start :]:
            positions = Positions(order[low:high].tolist())
            positions.epoch = epoch
            yield positions
