"""Keeping many requests in flight where storage is slow, at no cost where it is not.

The threads are our own because those of `concurrent.futures` refuse work once the main thread has ended.
"""

from __future__ import annotations

import atexit
import collections
import contextlib
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable
from typing import Generic, TypeVar

from ..errors import Error
from .timing import WaitTimer

Task = TypeVar("Task")
Result = TypeVar("Result")

MAX_THREADS = 64
MAX_BYTES_IN_FLIGHT = 64 << 20
# One task's wait says little about the rest, so this many are always allowed.
_LEAST_DEPTH = 20
_IDLE_SECONDS = 2
# How long running tasks are waited for when their results are dropped, and when Python exits.
_SECONDS_ON_CLOSE, _SECONDS_ON_EXIT = 2, 10
# The caller takes this much more of a part than the other threads, which must first wake up.
_HEAD_START = 0.25


class _Job(Generic[Task, Result]):
    """A call that is made once, by whichever thread comes to it first. So nobody waits for a free thread."""

    def __init__(self, function: Callable[[Task], Result], task: Task) -> None:
        self._function, self._task = function, task
        self._workers = _workers
        self._claimed, self._running = threading.Lock(), threading.Lock()
        self._running.acquire()
        self._error: BaseException | None = None

    def run(self) -> None:
        if self._claimed.acquire(blocking=False):
            try:
                self._result = self._function(self._task)
            except BaseException as error:
                self._error = error
            finally:
                self._running.release()

    def _is_orphaned(self) -> bool:
        """Whether its thread is gone for good: left behind by a fork, or stopped by Python's exit."""
        return self._workers is not _workers or sys.is_finalizing()

    def result(self) -> Result:
        if self._is_orphaned():
            return self._function(self._task)
        self.run()
        with self._running:
            if self._error is not None:
                raise self._error
            return self._result

    def cancel(self, deadline: float | None = None) -> None:
        """Make sure that the call is not running, and never will. Past the `deadline` it is left to end by itself."""
        if self._is_orphaned() or self._claimed.acquire(blocking=False):
            return
        if self._running.acquire(timeout=-1 if deadline is None else max(0, deadline - time.monotonic())):
            self._running.release()

    def abandon(self) -> None:
        """Spare the call if it has not begun, without waiting for it if it has."""
        if self._claimed.acquire(blocking=False):
            self._error = Error("the request was given up")
            self._running.release()


class _Workers:
    """Threads that start as they are needed, and end when they have been idle for a while."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads = self._unfinished = 0
        self._is_closed = False

    def submit(self, job: Callable[[], None]) -> None:
        if self._is_closed:
            return
        with self._lock:
            if self._threads <= self._unfinished and self._threads < MAX_THREADS:
                # Under a limit on threads, or while Python shuts down, callers run their own jobs.
                with contextlib.suppress(RuntimeError):
                    threading.Thread(target=self._work, name="mmfeat", daemon=True).start()
                    self._threads += 1
            if self._threads:
                self._unfinished += 1
                self._jobs.put(job)

    def close(self) -> None:
        """Leave new jobs to their callers, and let the running ones end.

        Python's exit stops a daemon thread wherever it is. Inside PyTorch or other C++, that aborts the process.
        """
        self._is_closed, deadline = True, time.monotonic() + _SECONDS_ON_EXIT
        while self._unfinished and time.monotonic() < deadline:
            time.sleep(0.001)

    def _run(self, job: Callable[[], None]) -> None:
        if not self._is_closed:
            job()

    def _work(self) -> None:
        while True:
            try:
                self._run(self._jobs.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                with self._lock:
                    if self._threads > self._unfinished:
                        self._threads -= 1
                        return
            else:
                with self._lock:
                    self._unfinished -= 1


_workers = _Workers()


def _forget_workers() -> None:
    global _workers
    _workers = _Workers()


os.register_at_fork(after_in_child=_forget_workers)
atexit.register(lambda: _workers.close())


def in_background(function: Callable[[Task], Result], task: Task) -> _Job[Task, Result]:
    """Start a call whose result may or may not be asked for later."""
    _workers.submit((job := _Job(function, task)).run)
    return job


def overlapped(
    function: Callable[[Task], Result],
    tasks: Iterable[Task],
    *,
    at_once: bool = False,
    nbytes: Callable[[Task], int] | None = None,
    depth: int = MAX_THREADS,
    work: float = 0,
) -> Generator[Result, None, None]:
    """`map(function, tasks)`, on this thread until a task has waited for storage, and then on many.

    Results and errors come in the tasks' order. When the iteration ends or raises, no task is still running.
    If it is closed early, running tasks get a moment to end.

    Parameters
    ----------
    at_once
        Use threads from the start, since every task is known to wait or to be long.
    nbytes
        How many bytes a task reads, to bound those in flight.
    depth
        The most tasks in flight.
    work
        The seconds that the interpreter spends on a task. Once enough threads run to fill a task's wait with
        the others' work, more would only queue for the interpreter.
    """
    remaining = iter(tasks)
    if not at_once or depth == 1:
        timer = WaitTimer()
        for task in remaining:
            timer.start()
            result = function(task)
            waited = timer.is_late() and timer.waited(nbytes(task) if nbytes else 0)
            yield result
            if waited and depth > 1:
                depth = min(depth, max(_LEAST_DEPTH, int(waited / work))) if work else depth
                break
        else:
            return
    jobs: collections.deque[tuple[_Job[Task, Result], int]] = collections.deque()
    in_flight, deadline = 0, None
    try:
        for task in remaining:
            size = nbytes(task) if nbytes else 0
            while jobs and (len(jobs) >= depth or in_flight + size > MAX_BYTES_IN_FLIGHT):
                yield jobs[0][0].result()
                in_flight -= jobs.popleft()[1]
            jobs.append((job := _Job(function, task), size))
            in_flight += size
            _workers.submit(job.run)
        while jobs:
            yield jobs[0][0].result()
            jobs.popleft()
    except GeneratorExit:
        # The garbage collector may close this inside one of its own tasks, or under a lock that they need.
        deadline = time.monotonic() + _SECONDS_ON_CLOSE
        raise
    finally:
        for job, _ in reversed(jobs):
            job.cancel(deadline)


def for_each(
    function: Callable[[Task], object],
    tasks: Iterable[Task],
    *,
    at_once: bool = False,
    nbytes: Callable[[Task], int] | None = None,
) -> None:
    """Run `overlapped` to its end, for calls whose results are not wanted."""
    collections.deque(overlapped(function, tasks, at_once=at_once, nbytes=nbytes), maxlen=0)


def in_parts(function: Callable[[slice], Result], count: int, parts: int) -> list[Result]:
    """Cut `count` items into so many slices, and call the function on all of them at once."""
    if parts <= 1:
        return [function(slice(0, count))]
    bounds = [0, *(int(count * (i + _HEAD_START) / (parts + _HEAD_START)) for i in range(1, parts)), count]
    first, *others = map(slice, bounds, bounds[1:])
    jobs: list[_Job[slice, Result]] = []
    try:
        jobs.extend(in_background(function, part) for part in others)
        return [function(first), *(job.result() for job in jobs)]
    finally:
        for job in reversed(jobs):
            job.cancel()
