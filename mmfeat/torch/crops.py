"""Which stores of a join are cropped together, and where the crops start."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from ..errors import UsageError
from .fields import Arrays
from .trainers import is_in_accelerates_pass, with_repeats

# Tools round the end of an utterance in different ways.
_FORGIVEN_ROWS = 2
_USUAL_PERIODS = range(1, 11)
_MAX_REMEMBERED_DRAWS = 1 << 14


def _may_be_frames(member: Arrays, lengths: np.ndarray) -> bool:
    """Whether its rows may follow time, as those of a store of these `lengths` do. One of a fixed size may not."""
    own = member.lengths
    if np.ptp(own) or np.array_equal(own, lengths):
        return True
    # Where all records are equally long, a fixed size says nothing, unless it fits no usual period.
    fits = (abs(lengths[0] / period - own[0]) <= 1 for period in _USUAL_PERIODS)
    return not np.ptp(lengths) and not member.is_embedding() and own[0] > _FORGIVEN_ROWS and any(fits)


def in_step(
    arrays: Mapping[str, Arrays], crop: Sequence[str] | None, periods: Mapping[str, int]
) -> list[str]:
    """The stores to crop, with the one that sets the rate first."""
    for name in (*(crop or ()), *periods):
        if name not in arrays or not arrays[name].has_rows:
            raise UsageError(f"{name} has no rows, so it cannot be cropped or have a period")
    names = list(crop or (name for name, each in arrays.items() if each.has_rows))
    at_full_rate = [name for name in names if periods.get(name, 1) == 1]
    if not at_full_rate:
        if periods:
            raise UsageError(
                "periods= counts the rows of the first store, which must be cropped and have no period"
            )
        return []
    model = next((name for name in at_full_rate if not arrays[name].is_embedding()), at_full_rate[0])
    if not crop:
        lengths = arrays[model].lengths
        names = [name for name in names if _may_be_frames(arrays[name], lengths)]
    return list(dict.fromkeys([model, *names, *periods]))


def check_lengths(model: Arrays, other: Arrays, period: int, *, is_stated: bool) -> None:
    """Where the caller has stated that two stores belong together, their ends may differ a little."""
    rows, found, slack = model.lengths, other.lengths, _FORGIVEN_ROWS * is_stated
    misfits = np.flatnonzero((found < rows // period - slack) | (found > -(-rows // period) + slack))
    if len(misfits):
        at = int(misfits[0])
        raise UsageError(
            f"{model.key_at(at)!r} has {rows[at]} rows in {model.name} but {found[at]} in {other.name}, which does "
            f"not fit a period of {period} ({len(misfits)} records do not); give its rate with periods=, "
            "or leave it out of the stores that crop= names"
        )


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function: well-spread bits from a counter, with no generator to carry around."""
    values = (values ^ values >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> 27) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> 31


def _bits(values: np.ndarray, *salts: int) -> np.ndarray:
    """64 random bits for each value, which depend on it and on the salts alone."""
    return _mix(_mix(values.astype(np.uint64)) ^ np.uint64(hash(salts) % 2**64))


class Draws:
    """The random bits behind the crops. Each draw gets new ones, from whatever is known about it."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        # The epoch, how often it has been set, and whether unasked. Shared, to reach persistent workers.
        self._state = torch.zeros(3, dtype=torch.int64).share_memory_()
        self._is_accelerates_copy = False
        self._times_set = 0
        self._passes: dict[int, int] = {}
        self._repeats: dict[int, int] = {}

    def __getstate__(self) -> dict[str, object]:
        """A spawned worker has a stack of its own, so it is told whose worker it is."""
        return vars(self) | {"_is_accelerates_copy": is_in_accelerates_pass()}

    def set_epoch(self, epoch: int, *, is_unasked: bool) -> None:
        """A trainer that states an epoch again, unasked, does not mean to repeat its crops."""
        earlier = self._passes.get(epoch, 0) if is_unasked else 0
        self._passes = {epoch: earlier + is_unasked}
        self._state[0] = with_repeats(epoch, earlier)
        self._state[1] += 1
        self._state[2] = is_unasked

    def bits(self, positions: np.ndarray, samplers_epoch: int | None) -> np.ndarray:
        if samplers_epoch is not None:  # `BucketSampler` gives each record once an epoch.
            return _bits(positions, self._seed, samplers_epoch)
        slots = np.arange(len(positions))
        epoch, times_set, is_unasked = self._state.tolist()
        # Nobody would advance Accelerate's epoch for the passes of another loader.
        is_left_over = is_unasked and not (self._is_accelerates_copy or is_in_accelerates_pass())
        # PyTorch seeds each worker anew on each pass, from the generator of the main process.
        if is_left_over or not times_set:
            return _bits(positions * len(positions) + slots, self._seed, int(torch.randint(1 << 62, ())))
        if times_set != self._times_set or len(self._repeats) > _MAX_REMEMBERED_DRAWS:
            self._times_set, self._repeats = times_set, {}
        # A record that is drawn again is in other company, or else the whole batch has been seen before.
        batch = hash(tuple(positions.tolist()))
        repeats = self._repeats[batch] = self._repeats.get(batch, -1) + 1
        worker = torch.utils.data.get_worker_info()
        return _bits(slots, self._seed, epoch, batch, repeats, worker.id if repeats and worker else 0)


class Crops:
    """Crops of `frames` rows that start on a row of every store in step."""

    def __init__(self, frames: int, periods: Mapping[str, int], arrays: Mapping[str, Arrays]) -> None:
        self.frames, self.periods = frames, periods
        self._step = math.lcm(*periods.values())
        covered = np.minimum.reduce([arrays[name].lengths * period for name, period in periods.items()])
        # In shared memory, so that no worker has a copy.
        self._covered = torch.from_numpy(covered).share_memory_()

    def rows(self, name: str) -> int:
        return -(-self.frames // self.periods[name])

    def starts(self, positions: np.ndarray, bits: np.ndarray) -> np.ndarray:
        choices = np.maximum(self._covered.numpy()[positions] - self.frames, 0) // self._step + 1
        return (bits % choices.astype(np.uint64)).astype(np.int64) * self._step

    def repeat(self, name: str, values: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Fill the short crops of a batch with their own rows, in step with the other stores. Says which they are."""
        period, covered = self.periods[name], self._covered.numpy()[positions]
        is_short = (covered > 0) & (covered < self.frames)
        for i in np.flatnonzero(is_short).tolist():
            values[i] = values[i, np.arange(0, self.frames, period) % covered[i] // period]
        return is_short
