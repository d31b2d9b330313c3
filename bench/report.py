"""Results as Markdown tables."""

from __future__ import annotations

import statistics
from collections.abc import Iterable

from .results import Outcome
from .rows import Result, Row

COLUMNS = ("Job", "mmfeat", "Fastest peer", "Ratio (range)")
_SCALES = {
    "s": {"s": 1, "ms": 1e-3, "µs": 1e-6},
    "B": {"MB": 1e6, "kB": 1e3, "B": 1},
}


def rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 20 else f"{value:.1f}" if value >= 2 else f"{value:.2f}"


def amount(values: list[float], unit: str) -> str:
    value, scales = statistics.median(values), _SCALES[unit]
    name = next((name for name, scale in scales.items() if value >= scale), list(scales)[-1])
    return f"{rounded(value / scales[name])} {name}"


def line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def heading(*columns: str) -> str:
    return f"{line(columns)}\n|{'---|' * len(columns)}"


def cells(name: str, result: Result) -> list[str]:
    """One for each of `COLUMNS`."""
    least, greatest = map(rounded, result.spread)
    return [
        f"{name} ({result.note})" if result.note else name,
        amount(result.ours, result.unit),
        f"{amount(result.theirs, result.unit)}, {result.peer}",
        f"**{rounded(result.ratio)}×**" + (f" ({least} to {greatest})" if least != greatest else ""),
    ]


def judged(row: Row, outcome: Outcome) -> str:
    """A line with `COLUMNS`, the floor and the goal."""
    floor, goal = (f"{round(bound, 2):,g}×" if bound else "" for bound in (row.floor, row.goal))
    if outcome.result is None:
        return line([row.name, "", "", f"**failed**: {outcome.error}", floor, goal])
    if not row.holds(outcome.result):
        floor = f"{floor} **missed** {outcome.result.broken}".strip()
    return line([*cells(row.name, outcome.result), floor, goal])
