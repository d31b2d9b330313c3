"""The decisions that need a clock. None changes a result, only how soon it comes."""

from __future__ import annotations

import resource
import time
from collections.abc import Callable

Clock = Callable[[], float]

PATIENCE = 100e-6
"""Work on cached bytes takes less than this, plus `PATIENCE_PER_BYTE` for each of them."""
PATIENCE_PER_BYTE = 1e-9
CACHED_READ = 6e-6
"""A page or two come from the page cache in less time than this, and from a disk in more."""

_TIGHT_AFTER = 16
_THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)


class Recheck:
    """Says when a mapped file must be looked at again before its map is used.

    That is every time, unless a loop has proved tight by so many checks in quick succession. It then goes
    unchecked for `interval` seconds at a time.
    """

    __slots__ = ("_checked_at", "_clock", "_interval", "_streak", "_valid_until")

    def __init__(self, interval: float, clock: Clock = time.monotonic) -> None:
        self._interval, self._clock = interval, clock
        self._checked_at = self._valid_until = float("-inf")
        self._streak = 0

    def is_due(self) -> bool:
        return self._clock() > self._valid_until

    def passed(self) -> None:
        """Note that a check has just succeeded."""
        now = self._clock()
        self._streak = self._streak + 1 if now - self._checked_at < 2 * self._interval else 0
        self._checked_at = now
        if self._streak > _TIGHT_AFTER:
            self._valid_until = now + self._interval


def _times_asleep() -> int:
    return resource.getrusage(_THIS_THREAD).ru_nvcsw


class WaitTimer:
    """Tells work that waited for storage from work that was merely long, or lost the processor."""

    __slots__ = ("_began", "_clock", "_sleeps")

    def __init__(self, clock: Clock = time.perf_counter) -> None:
        self._clock, self._began, self._sleeps = clock, clock(), _times_asleep()

    def start(self) -> None:
        self._began = self._clock()

    def is_late(self) -> bool:
        """Whether the work since `start` took long enough for `waited` to be worth asking."""
        return self._clock() - self._began >= PATIENCE

    def waited(self, nbytes: int) -> float:
        """The seconds since `start` if the work, on so many bytes, waited. Otherwise 0."""
        seconds = self._clock() - self._began
        if seconds < PATIENCE + nbytes * PATIENCE_PER_BYTE:
            return 0
        before, self._sleeps = self._sleeps, _times_asleep()
        return seconds if self._sleeps > before else 0
