"""Timing contenders in turn, once they are seen to agree."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

US = "mmfeat"
ROUNDS = 9
_SECONDS_PER_ROUND = 0.08
_WARM_UP = 1.5
# A peer this much slower than the fastest in the first round is not timed again.
_HOPELESS = 2.0


@dataclass
class Result:
    """One row of the table. `ours` and `theirs` hold a measurement for each round."""

    ours: list[float]
    theirs: list[float]
    peer: str
    unit: str = "s"
    note: str = ""
    holds: bool = True
    """False if a condition other than the ratio failed."""

    @property
    def ratio(self) -> float:
        return statistics.median(self.theirs) / statistics.median(self.ours)

    @property
    def spread(self) -> tuple[float, float]:
        ratios = [theirs / ours for ours, theirs in zip(self.ours, self.theirs, strict=True)]
        return min(ratios), max(ratios)


@dataclass
class Job:
    group: str
    name: str
    run: Callable[[], Result]
    floor: float | None = None
    goal: float | None = None
    result: Result | None = field(default=None, repr=False)

    @property
    def holds(self) -> bool:
        return self.result is not None and self.result.holds and self.result.ratio >= (self.floor or 0)


JOBS: list[Job] = []


def job(group: str, name: str, floor: float | None = None, goal: float | None = None) -> Callable[..., Any]:
    def register(run: Callable[[], Result]) -> Callable[[], Result]:
        JOBS.append(Job(group, name, run, floor, goal))
        return run

    return register


def close(ours: Any, theirs: Any) -> bool:
    """Equal but for the low bits, in which the Python peers differ from Kaldi."""
    if isinstance(ours, tuple | list):
        return len(ours) == len(theirs) and all(map(close, ours, theirs))
    if isinstance(ours, str | bytes | None):
        return ours == theirs
    return np.shape(ours) == np.shape(theirs) and np.allclose(ours, theirs, 1e-4, 1e-4)


def in_turn(measures: dict[str, Callable[[], float]], rounds: int = ROUNDS, **about: Any) -> Result:
    """Take each contender's measure once a round, and keep ours and the best peer's."""
    taken: dict[str, list[float]] = {name: [] for name in measures}
    for _ in range(rounds):
        for name in taken:
            taken[name].append(measures[name]())
        best = min(values[0] for name, values in taken.items() if name != US)
        taken = {
            name: values for name, values in taken.items() if name == US or values[0] <= _HOPELESS * best
        }
    ours = taken.pop(US)
    peer = min(taken, key=lambda name: statistics.median(taken[name]))
    return Result(ours, taken[peer], peer, **about)


def mean_time(call: Callable[[Any], Any], items: Sequence[Any]) -> float:
    began = time.perf_counter()
    for item in items:
        call(item)
    return (time.perf_counter() - began) / len(items)


def _timer(call: Callable[[Any], Any], items: Sequence[Any], per: float) -> Callable[[], float]:
    """Seconds a unit of work. Rounds go on through the items, so that none is still in the CPU's cache."""
    began, warmed = time.perf_counter(), 0
    while warmed < len(items) and time.perf_counter() - began < _WARM_UP:
        call(items[warmed])
        warmed += 1
    each, at = (time.perf_counter() - began) / warmed, 0

    def measure() -> float:
        nonlocal each, at
        # From the latest rate: the warm-up's includes page faults and loading kernels.
        count = max(1, int(_SECONDS_PER_ROUND / each))
        each = mean_time(call, [items[(at + i) % warmed] for i in range(count)])
        at += count
        return each / per

    return measure


def race(
    ours: Callable[[Any], Any],
    peers: dict[str, Callable[[Any], Any]],
    items: Sequence[Any] = (None,),
    *,
    per: float = 1,
    agree: Callable[[Any, Any], bool] = close,
    rounds: int = ROUNDS,
) -> Result:
    """Time `call(item)` for every contender. `per` is how many units of work one call does."""
    # Copied at once, in case a contender reuses its buffer.
    results = [np.array(each) if isinstance(each, np.ndarray) else each for each in map(ours, items[:3])]
    took = {}
    for name, peer in peers.items():
        took[name] = 0.0
        for item, result in zip(items, results, strict=False):
            began = time.perf_counter()
            theirs = peer(item)
            took[name] += time.perf_counter() - began
            if not agree(result, theirs):
                raise AssertionError(f"{name} gives another result for {item!r}")
    # A long job has just been timed well enough to tell which peers are far behind.
    close_peers = {
        name: peers[name] for name in took if took[name] < max(0.3, _HOPELESS * min(took.values()))
    }
    return in_turn(
        {name: _timer(call, items, per) for name, call in ({US: ours} | close_peers).items()}, rounds
    )
