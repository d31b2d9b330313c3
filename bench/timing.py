"""Timing contenders in turn, once they are seen to agree."""

from __future__ import annotations

import functools
import gc
import itertools
import math
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from . import folders
from .rows import US, Result

Item = TypeVar("Item", bound=Hashable)
Opener = Callable[[], Callable[[Item], object]]
"""Opens a store anew, and gives the function that reads one item of it."""
Agreement = Callable[..., bool]

# A peer this much slower than the fastest one is not timed again.
_HOPELESS = 1.3
_RECORDS_COMPARED = 64
_TRIAL_SECONDS = 0.02
# The share of a table that a `KeptOpen` peer reads in a round, and the number of keys that is enough for any table.
_SHARE = 0.2
_ENOUGH_KEYS = 50_000
_LOOKS_AT_THE_CLOCK = 100


@dataclass(frozen=True)
class Effort:
    """How long a row may take. A contender gets `rounds` rounds, or as many as start within `seconds`."""

    rounds: int
    seconds: float
    longest_round: float
    """A pass that would take more seconds than this is cut short."""
    smoke: bool = False


THOROUGH = Effort(rounds=7, seconds=2.5, longest_round=2)
BRIEF = Effort(rounds=3, seconds=0.8, longest_round=1.5)
SMOKE = Effort(rounds=1, seconds=0, longest_round=0.02, smoke=True)
effort = THOROUGH


@dataclass(frozen=True)
class KeptOpen(Generic[Item]):
    """An `Opener` for a peer that maps nothing and keeps no records.

    A read costs it the same all through a pass. So it need not be opened again, and part of a pass gives its time.
    """

    read: Callable[[Item], object]

    def __call__(self) -> Callable[[Item], object]:
        return self.read


def close(ours: object, theirs: object, tolerance: float = 1e-4) -> bool:
    """Equal but for the low bits, in which the Python peers differ from Kaldi."""
    if isinstance(ours, tuple | list) and isinstance(theirs, tuple | list):
        return len(ours) == len(theirs) and all(
            close(one, other, tolerance) for one, other in zip(ours, theirs, strict=True)
        )
    if isinstance(ours, str | bytes | int | None):
        return bool(ours == theirs)
    one, other = np.asarray(ours), np.asarray(theirs)
    return one.shape == other.shape and np.allclose(one, other, 1e-4, tolerance)


def require_agreement(agreed: bool, peer: str) -> None:
    if not agreed:
        raise ValueError(f"{peer} and mmfeat give different results")


def seconds_of(job: Callable[[], object]) -> float:
    began = time.perf_counter()
    job()
    return time.perf_counter() - began


@functools.cache
def _ballast() -> np.ndarray:
    return np.ones(128 << 20, np.uint8)


def _settle() -> None:
    """Leave the next contender none of the last one's garbage, and none of its data in the CPU's caches."""
    gc.collect()
    _ballast().max()


def _contending(costs: Mapping[str, float], hopeless: float = _HOPELESS) -> list[str]:
    best = min(cost for name, cost in costs.items() if name != US)
    return [name for name, cost in costs.items() if name == US or cost <= hopeless * best]


def in_turn(measures: Mapping[str, Callable[[], float]], unit: str = "s", note: str = "") -> Result:
    """Take each contender's measure once a round, and keep ours and the best peer's."""
    taken: dict[str, list[float]] = {name: [] for name in measures}
    spent, running = dict.fromkeys(measures, 0.0), list(measures)
    for _ in range(effort.rounds):
        for name in running:
            _settle()
            began = time.perf_counter()
            taken[name].append(measures[name]())
            spent[name] += time.perf_counter() - began
        best_rounds = {name: min(values) for name, values in taken.items()}
        running = [name for name in _contending(best_rounds) if spent[name] < effort.seconds]
    medians = {name: statistics.median(values) for name, values in taken.items() if name != US}
    peer = min(medians, key=medians.__getitem__)
    del medians[peer]
    return Result(taken[US], taken[peer], peer, unit, note, others=medians)


def _seconds_each(read: Callable[[Item], object], items: Sequence[Item]) -> float:
    began = time.perf_counter()
    for item in items:
        read(item)
    return (time.perf_counter() - began) / len(items)


def _trial(read: Callable[[Item], object], items: Sequence[Item]) -> float:
    """A rough cost of an item, to tell which peers are far behind."""
    count = 1
    while (each := _seconds_each(read, items[-count:])) * count < _TRIAL_SECONDS and count < len(items):
        count = min(4 * count, len(items))
    # A second try, so that one hiccup cannot rule the fastest peer out.
    return min(each, _seconds_each(read, items[:count]))


def _rounds(opener: Opener[Item], items: Sequence[Item], per: int) -> Callable[[], float]:
    # A store pays once for each page of its index, and of its maps. Only a whole pass weighs that as an epoch does.
    kept_open = isinstance(opener, KeptOpen)
    count = math.ceil(min(_SHARE * len(items), _ENOUGH_KEYS / per)) if kept_open else len(items)
    starts, step = (
        itertools.cycle(range(0, len(items) - count + 1, count)),
        math.ceil(count / _LOOKS_AT_THE_CLOCK),
    )

    def measure() -> float:
        start, read, seconds, done = next(starts), opener(), 0.0, 0
        while done < count and seconds < effort.longest_round:
            part = items[start + done : start + min(done + step, count)]
            seconds += _seconds_each(read, part) * len(part)
            done += len(part)
        return seconds / done / per

    return measure


def first_pass(
    ours: Opener[Item],
    peers: Mapping[str, Opener[Item]],
    items: Sequence[Item],
    *,
    per: int = 1,
    agree: Agreement = close,
) -> Result:
    """Seconds a record, where an item is `per` records and no two items share one.

    Every round opens the store anew, before the clock starts, and reads no item twice.
    """
    if len(set(items)) != len(items):
        raise ValueError("a first pass may not read an item twice")
    read = ours()
    compared = items[: max(2, min(_RECORDS_COMPARED // per, len(items) // 20))]
    expected = {item: read(item) for item in compared}
    costs = {US: _trial(read, items)}
    for name, opener in peers.items():
        read = opener()
        require_agreement(all(agree(value, read(item)) for item, value in expected.items()), name)
        costs[name] = _trial(read, items)
    # LMDB refuses to open a file that the process still has open.
    del read, expected
    openers = {US: ours, **peers}
    return in_turn({name: _rounds(openers[name], items, per) for name in _contending(costs, 2)})


def later_pass(
    ours: Opener[Item], peers: Mapping[str, Opener[Item]], items: Sequence[Item], *, per: int = 1
) -> Result:
    """The same for stores that stay open, and have been read through once."""

    def kept(opener: Opener[Item]) -> Opener[Item]:
        read = opener()
        _seconds_each(read, items)
        return lambda: read

    return first_pass(kept(ours), {name: kept(opener) for name, opener in peers.items()}, items, per=per)


def whole_job(
    ours: Callable[[], object],
    peers: Mapping[str, Callable[[], object]],
    *,
    per: int = 1,
    agree: Agreement = close,
    reset: Callable[[], object] = lambda: None,
) -> Result:
    """Seconds for each of the `per` records of a job that opens its own files. `reset` comes before each run."""

    def measure(job: Callable[[], object]) -> float:
        # Replacing a file costs more than writing a new one, and its dirty pages would slow the next sync.
        folders.clear_outputs()
        reset()
        return seconds_of(job) / per

    reset()
    expected, costs = ours(), {}
    for name, peer in peers.items():
        reset()
        began = time.perf_counter()
        theirs = peer()
        costs[name] = time.perf_counter() - began
        require_agreement(agree(expected, theirs), name)
    jobs = {US: ours} | {name: peers[name] for name in _contending(costs, 2)}
    return in_turn({name: functools.partial(measure, job) for name, job in jobs.items()})
