"""The rows of the table, and what measuring one gives."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field

US = "mmfeat"


@dataclass
class Result:
    """Our measurements and the best peer's, one for each round. Less is better."""

    ours: list[float]
    theirs: list[float]
    peer: str
    unit: str = "s"
    note: str = ""
    broken: str = ""
    """A condition, other than the floor, that did not hold."""
    others: dict[str, float] = field(default_factory=dict)
    """The medians of the peers that were beaten by the best one."""

    @property
    def ratio(self) -> float:
        return statistics.median(self.theirs) / statistics.median(self.ours)

    @property
    def spread(self) -> tuple[float, float]:
        """The least and greatest ratio of a round. Whoever had fewer rounds has them used again."""
        pairs = zip(itertools.cycle(self.ours), itertools.cycle(self.theirs))
        rounds = max(len(self.ours), len(self.theirs))
        ratios = [theirs / ours for ours, theirs in itertools.islice(pairs, rounds)]
        return min(ratios), max(ratios)


@dataclass
class Row:
    """A job, how to measure it, and the ratio that it must reach (`floor`) and should (`goal`)."""

    group: str
    name: str
    measure: Callable[[], Result]
    floor: float | None = None
    goal: float | None = None
    lead: str = ""
    """Its name in the leading table of the performance page, if it is there."""
    headline: bool = False
    """Whether the README has it too."""

    @property
    def title(self) -> str:
        return f"{self.group}: {self.name}"

    def holds(self, result: Result) -> bool:
        return not result.broken and result.ratio >= (self.floor or 0)


@dataclass
class Group:
    """One table."""

    name: str
    about: str
    on_request: bool = False
    """If so, it is run only when `--only` picks it, and the docs leave it out."""
    rows: list[Row] = field(default_factory=list)

    def add(
        self,
        name: str,
        measure: Callable[[], Result],
        floor: float | None = None,
        goal: float | None = None,
        *,
        lead: str = "",
        headline: bool = False,
    ) -> None:
        self.rows.append(Row(self.name, name, measure, floor, goal, lead, headline))
