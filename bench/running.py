"""Running each row in a forked process, so that none inherits another's maps or heap, or can end the run."""

from __future__ import annotations

import gc
import multiprocessing
import time
import traceback
from multiprocessing.connection import Connection

import numpy as np

import mmfeat

from . import data, folders, results, timing
from .results import Outcome
from .rows import Row


def prepare() -> None:
    """Load the kernels, and bring the allocator to the state that it has in any training process."""
    with mmfeat.open(data.utterances("CM", 10) + ".scp") as store:
        store[data.key(0)]
        store.batch(list(store))
    # Once so large an array has been freed, glibc stops giving smaller ones back to the system.
    np.ones(30 << 20, np.uint8)
    gc.freeze()


def _measure(row: Row, effort: timing.Effort, threads: int, parent: Connection) -> None:
    timing.effort = effort
    # A row stands for a user's main process, but mmfeat takes any child for a worker and gives it one thread.
    mmfeat.set_threads(threads)
    try:
        parent.send(Outcome(row.measure()))
    except Exception as error:
        traceback.print_exc()
        parent.send(Outcome(None, " ".join(f"{type(error).__name__}: {error}".split())[:200]))


def run(row: Row, *, smoke: bool) -> Outcome:
    effort = timing.SMOKE if smoke else timing.THOROUGH if row.goal or row.lead else timing.BRIEF
    context, began = multiprocessing.get_context("fork"), time.perf_counter()
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_measure, args=(row, effort, mmfeat.get_threads(), sender))
    child.start()
    child.join()
    outcome = (
        receiver.recv() if receiver.poll() else Outcome(None, f"its process ended with {child.exitcode}")
    )
    folders.clear_outputs()
    outcome.machine, outcome.seconds = results.machine(), time.perf_counter() - began
    return outcome
