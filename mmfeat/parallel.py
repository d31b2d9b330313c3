"""Running a job's tasks on the caller's executor, and how many threads one batch may use."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

from .errors import Message, UsageError, kept_warnings, warn
from .progress import Progress
from .storage.overlap import MAX_THREADS, overlapped

if TYPE_CHECKING:
    from concurrent.futures import Executor

Task = TypeVar("Task")
Result = TypeVar("Result")

_DEFAULT_THREADS = 4
_MAX_SUBMITTED = 1024
# The seconds that the interpreter spends on indexing a small file, while threads compete for it.
_WORK = 1.5e-3

_threads: int | None = None


def _run_all(function: Callable[[Task], Result], tasks: Sequence[Task]) -> tuple[list[Result], list[str]]:
    """The results, and the warnings. If a task fails, they become notes of its error."""
    kept: list[str] = []
    token = kept_warnings.set(kept)
    try:
        return [function(task) for task in tasks], kept
    except Exception as error:
        for message in kept:
            error.add_note(f"Warning: {Message(message)}")
        raise
    finally:
        kept_warnings.reset(token)


def run(
    function: Callable[[Task], Result],
    tasks: Sequence[Task],
    executor: Executor | None,
    label: str,
    *,
    overlap: bool = False,
) -> Iterator[Result]:
    """Yield `function(task)` in the tasks' order, so that a merge gives the same result anywhere.

    With `overlap` and no executor, tasks that wait for storage run side by side on threads.
    """
    if executor is None and len(tasks) == 1:
        yield function(tasks[0])
        return
    with Progress(label, len(tasks), " parts") as progress:
        progress.visible &= len(tasks) > 1
        if executor is None:
            for result in overlapped(function, tasks, depth=MAX_THREADS if overlap else 1, work=_WORK):
                yield result
                progress.advance()
            return
        size = -(-len(tasks) // _MAX_SUBMITTED) or 1
        futures = [
            executor.submit(_run_all, function, tasks[at : at + size]) for at in range(0, len(tasks), size)
        ]
        futures.reverse()
        try:
            while futures:
                results, messages = futures.pop().result()
                for message in messages:
                    warn(message)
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
