"""Batches of records of like length."""

from __future__ import annotations

import collections
import ctypes
import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ..errors import UsageError
from . import trainers

# A batch knows so many of those after it, which is enough for a loader with as many workers to read ahead.
_FORESEEN = 16
# Further draws of a record are numbered apart from so many further passes of its epoch.
_MAX_PASSES = 1 << 16
# With fewer records, a pass's order takes too little memory to matter.
_TRIM_FROM = 1 << 16


class Position(int):
    """A position that knows its epoch."""

    epoch = _draws = 0

    def draw(self) -> Positions:
        """A batch of just this position. Each is cropped anew, for a subclass that wants several views."""
        earlier, self._draws = self._draws, self._draws + 1
        return Positions([int(self)], trainers.with_repeats(self.epoch, earlier * _MAX_PASSES))


class Positions(list[int]):
    """A batch of positions that knows its epoch, so that workers which outlive an epoch crop anew."""

    def __init__(self, positions: Iterable[int], epoch: int, following: Sequence[bytes] = ()) -> None:
        """`following` has this rank's next batches, each as uint32, since bytes are quick to pickle."""
        super().__init__(positions)
        self.epoch, self._following = epoch, following

    def later(self, steps: int) -> Positions | None:
        if steps > len(self._following):
            return None
        return Positions(np.frombuffer(self._following[steps - 1], np.uint32).tolist(), self.epoch)

    def is_same(self, other: Positions) -> bool:
        return self.epoch == other.epoch and self == other

    def each(self) -> Iterator[Position]:
        for position in map(Position, self):
            position.epoch = self.epoch
            yield position


class BucketSampler(torch.utils.data.Sampler):
    """Batches of records of like length, for a `DataLoader`'s `batch_sampler`.

    The batches depend only on the arguments and the epoch, which each pass advances. Every rank gets
    the same number of them, and every record is in exactly one.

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
        By default those of `torch.distributed`, if it is initialised by the time of a pass.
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
        self._rank, self._world_size = rank, world_size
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
        self._is_spent = False
        """Whether the next pass moves on to the next epoch."""
        self._choice: object | None = None
        """Stands for the call of `set_epoch` that is in force."""
        self._repeats: int | None = None
        """If a trainer chose the epoch, the passes since then. They must not run into its next one."""
        # Lengths within about 2% share a bucket, so that batches differ from one epoch to the next.
        self._buckets = np.ceil(np.log(np.maximum(lengths, 1)) / math.log(1.02)).astype(np.int16)
        ceilings = np.zeros(self._buckets.max(initial=0) + 1, np.int64)
        np.maximum.at(ceilings, self._buckets, lengths)
        self._bounds = self._cut(np.repeat(ceilings, np.bincount(self._buckets, minlength=1))[::-1])
        self._steps()

    # A trainer may start its processes after the sampler has been made, so these are looked up at each use.

    @property
    def rank(self) -> int:
        if self._rank is not None:
            return self._rank
        return torch.distributed.get_rank() if _is_distributed() else 0

    @property
    def world_size(self) -> int:
        if self._world_size is not None:
            return self._world_size
        return torch.distributed.get_world_size() if _is_distributed() else 1

    @property
    def sampler(self) -> BucketSampler:
        """Lightning and Accelerate look for `set_epoch` on a batch sampler's `sampler`."""
        return self

    def set_epoch(self, epoch: int, start: int | None = None) -> None:
        """Choose the next pass's epoch. To resume, `start` is how many of its batches this rank has trained on."""
        if start is not None and start < 0:
            raise UsageError(f"start={start} cannot be negative")
        caller = sys._getframe(1)
        if self._repeats is not None and epoch == self.epoch and trainers.counts_passes(caller):
            return
        self._repeats = 0 if trainers.is_trainer(caller) else None
        if start is None:  # A trainer that states the epoch again must not undo a resumption.
            start = self._start if epoch == self.epoch and not self._is_spent else 0
        self.epoch, self._start, self._is_spent, self._choice = epoch, start, False, object()

    def _cut(self, lengths: np.ndarray) -> np.ndarray:
        """Cut records, longest first, into batches: the first record of each, and its end."""
        bounds, at = [], 0
        while at < len(lengths):
            size = min(self.max_frames // max(1, int(lengths[at])), self.max_size or len(lengths))
            bounds.append((at, at := min(len(lengths), at + size)))
        return np.array(bounds, np.int64).reshape(-1, 2)

    def _steps(self) -> np.ndarray:
        """The bounds by step and rank. Ranks take neighbouring batches, so that none waits long for another."""
        bounds, ranks = self._bounds, self.world_size
        while len(bounds) % ranks:
            largest = int((bounds[:, 1] - bounds[:, 0]).argmax())
            low, high = bounds[largest]
            if high - low < 2:
                raise UsageError(
                    f"{len(bounds)} batches of one record cannot be shared evenly by {ranks} ranks"
                )
            halves = [(low, (low + high) // 2), ((low + high) // 2, high)]
            bounds = np.concatenate([bounds[:largest], halves, bounds[largest + 1 :]])
        return bounds.reshape(-1, ranks, 2)

    def __len__(self) -> int:
        steps = self._steps()
        count = max(0, len(steps) - self._start)
        return count * steps.shape[1] if trainers.shares_out_batches(sys._getframe(1)) else count

    def __iter__(self) -> Iterator[list[int]]:
        if len(self._buckets) >= _TRIM_FROM:
            _release_free_memory()
        caller = sys._getframe(1)
        if self._choice is None and (epoch := trainers.lightnings_epoch(caller)) is not None:
            self.set_epoch(epoch)
        return self._batches(
            for_all_ranks=trainers.shares_out_batches(caller), is_loader=trainers.is_loader(caller)
        )

    def _batches(self, *, for_all_ranks: bool, is_loader: bool) -> Iterator[Positions]:
        # A generator, so that none of this exists yet when the loader forks its workers, and so that an
        # iterator which the loader makes and drops is no pass.
        epoch, start = self._begin_pass(is_loader)
        choice, chosen_epoch, count = self._choice, self.epoch, len(self._buckets)
        random = np.random.default_rng([self.seed % 2**64, epoch])
        order = random.permutation(count) if self.shuffle else np.arange(count)
        order = order[np.argsort(-self._buckets[order], kind="stable")].astype(np.uint32)
        steps = (random.permutation(self._steps()) if self.shuffle else self._steps())[start:]
        ranks = range(steps.shape[1]) if for_all_ranks else [self.rank]
        by_step = zip(*(_with_following(order, steps[:, rank], epoch) for rank in ranks), strict=True)
        for batches in itertools.islice(by_step, max(0, len(steps) - 1)):
            yield from batches
        # A chosen epoch lasts until a loader has come to its last step, so that a look at it spoils no resumption.
        is_still_chosen = self._choice is choice or (self._repeats is not None and self.epoch == chosen_epoch)
        if is_loader and is_still_chosen:
            self._is_spent, self._start = True, 0
        yield from next(by_step, ())

    def _begin_pass(self, is_loader: bool) -> tuple[int, int]:
        """The pass's epoch, and its first step."""
        if self._is_spent and self._repeats is not None:
            self._repeats, self._start = self._repeats + 1, 0
        elif self._is_spent:
            self.epoch, self._start, self._choice = self.epoch + 1, 0, None
        # A resumption lasts to the end of its pass.
        self._is_spent = self._choice is None or (self._repeats is not None and is_loader and not self._start)
        return trainers.with_repeats(self.epoch, self._repeats or 0), self._start


def _with_following(order: np.ndarray, bounds: np.ndarray, epoch: int) -> Iterator[Positions]:
    packed = (order[low:high].tobytes() for low, high in bounds)
    window = collections.deque(itertools.islice(packed, _FORESEEN))
    while window:
        window.extend(itertools.islice(packed, 1))
        yield Positions(np.frombuffer(window.popleft(), np.uint32).tolist(), epoch, tuple(window))


def _release_free_memory() -> None:
    """The loader is about to fork. Each freed page that this process used again would be left to the workers."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
