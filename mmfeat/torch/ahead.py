"""Reading a loader's next batch while it uses this one, where storage is slow."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import torch

from ..storage.timing import WaitTimer
from .collating import Batch
from .sampler import Positions

# Quicker batches gain less than a thread costs.
_SLOW_SECONDS = 2e-3


class _Pending(NamedTuple):
    """A batch that is being read. A fork leaves its thread behind, so it is of use to one process only."""

    process: int
    positions: Positions
    result: Future[Batch]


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
            following = _Pending(os.getpid(), upcoming, Future())
            thread = threading.Thread(target=self._work, args=(read, following), name="mmfeat", daemon=True)
            with contextlib.suppress(RuntimeError):  # There may be a limit on threads.
                thread.start()
                self._pending = following
        if pending and pending.process == os.getpid() and pending.positions.is_same(positions):
            return pending.result.result()
        return self._timed(read, positions)

    def _timed(self, read: Callable[[Positions], Batch], positions: Positions) -> Batch:
        timer = WaitTimer()
        result = read(positions)
        nbytes = sum(each.nbytes for each in result.fields.values() if isinstance(each, torch.Tensor))
        self._is_slow = timer.waited(nbytes) > _SLOW_SECONDS
        return result

    def _work(self, read: Callable[[Positions], Batch], pending: _Pending) -> None:
        try:
            pending.result.set_result(self._timed(read, pending.positions))
        except BaseException as error:
            pending.result.set_exception(error)
