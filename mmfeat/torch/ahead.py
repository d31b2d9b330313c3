"""Reading a loader's next batch while it uses this one, where storage is slow."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from ..storage.overlap import in_background
from ..storage.timing import WaitTimer
from .collating import Batch
from .sampler import Positions

# A batch that waits less than this gains less than a thread costs.
_SLOW_SECONDS = 2e-3


def is_slow(waiting: float, working: float) -> bool:
    """A long batch of cached records also waits now and then, for the GIL or a core, but for less than it works."""
    return waiting > max(_SLOW_SECONDS, working)


class _Pending(NamedTuple):
    """A batch that is being read."""

    positions: Positions
    result: Callable[[], Batch]


class ReadAhead:
    """Holds at most one batch."""

    def __init__(self) -> None:
        self._pending: _Pending | None = None
        self._is_slow = False

    def __reduce__(self) -> tuple[object, ...]:
        return ReadAhead, ()

    def read(self, read: Callable[[Positions], Batch], positions: Positions) -> Batch:
        pending, self._pending = self._pending, None
        worker = torch.utils.data.get_worker_info()
        # Workers take the batches in turn.
        if self._is_slow and (upcoming := positions.later(worker.num_workers if worker else 1)):
            job = in_background(functools.partial(self._timed, read), upcoming)
            self._pending = _Pending(upcoming, job.result)
        if pending and pending.positions.is_same(positions):
            return pending.result()
        return self._timed(read, positions)

    def _timed(self, read: Callable[[Positions], Batch], positions: Positions) -> Batch:
        timer, began = WaitTimer(), time.thread_time()
        result = read(positions)
        working = time.thread_time() - began
        self._is_slow = is_slow(timer.waited(0) - working, working)
        return result
