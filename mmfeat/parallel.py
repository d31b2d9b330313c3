"""Running a function over many tasks: on the caller's executor, or on our few threads."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from .errors import UsageError
from .progress import Progress

if TYPE_CHECKING:
    from concurrent.futures import Executor, ThreadPoolExecutor

T = TypeVar("T")

MAX_THREADS = 64
_DEFAULT_THREADS = 4
_MAX_SUBMITTED = 1024

_threads: int | None = None
_pool: ThreadPoolExecutor | None = None


def _run_all(function: Callable[[Any], T], tasks: Sequence[Any]) -> list[T]:
    return [function(task) for task in tasks]


def run(function: Callable[[Any], T], tasks: Sequence[Any], executor: Executor | None, label: str) -> Any:
    """Yield `function(task)` in the tasks' order, so that a merge gives the same result anywhere."""
    with Progress(label, len(tasks), " parts") as progress:
        progress.visible &= len(tasks) > 1
        if executor is None:
            for task in tasks:
                yield function(task)
                progress.advance()
            return
        size = -(-len(tasks) // _MAX_SUBMITTED) or 1
        futures = [
            executor.submit(_run_all, function, tasks[at : at + size]) for at in range(0, len(tasks), size)
        ]
        futures.reverse()
        try:
            while futures:
                results = futures.pop().result()
                yield from results
                progress.advance(len(results))
        finally:
            for future in futures:
                future.cancel()


def set_threads(count: int | None) -> None:
    """Set how many threads one `batch` may use.

    None restores the default: `MMFEAT_THREADS`, or else up to four. A loader's worker always uses one.
    """
    global _threads
    if count is not None and not (isinstance(count, int) and 1 <= count <= MAX_THREADS):
        raise UsageError(f"the number of threads must be from 1 to {MAX_THREADS}, not {count!r}")
    _threads = count


def get_threads() -> int:
    """How many threads one `batch` may use in this process."""
    loaders = sys.modules.get("torch.utils.data")
    if loaders is not None and loaders.get_worker_info() is not None:
        return 1
    if _threads is not None:
        return _threads
    if given := os.environ.get("MMFEAT_THREADS"):
        if not (given.isdecimal() and 1 <= int(given) <= MAX_THREADS):
            raise UsageError(f"MMFEAT_THREADS must be from 1 to {MAX_THREADS}, not {given!r}")
        return int(given)
    processes = sys.modules.get("multiprocessing")
    if processes is not None and processes.parent_process() is not None:
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(_DEFAULT_THREADS, cores)


def on_threads(function: Callable[[Any], None], tasks: Sequence[Any]) -> None:
    """Run every task at once, the first on this thread, and wait for all before raising."""
    global _pool
    if len(tasks) == 1:
        return function(tasks[0])
    from concurrent.futures import ThreadPoolExecutor, wait

    pool = _pool = _pool or ThreadPoolExecutor(MAX_THREADS, "mmfeat")  # It starts threads as they are needed.
    futures = [pool.submit(function, task) for task in tasks[1:]]
    try:
        function(tasks[0])
    finally:
        wait(futures)
    for future in futures:
        future.result()
    return None


def _forget_pool() -> None:
    global _pool
    _pool = None  # Threads do not survive a fork.


os.register_at_fork(after_in_child=_forget_pool)
