"""Writing saved results into the README and the performance page."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from .folders import REPOSITORY
from .report import COLUMNS, cells, heading, line, rounded
from .results import Outcome
from .rows import Group, Result, Row

_PAGE = REPOSITORY / "docs" / "performance.md"
_CHART = "performance.png"
_HEADLINE_NOTE = (
    "Each figure is a first pass over speech-like data, against the fastest peer for that job. "
    "The files are in the page cache, except where a latency is given, and that latency is simulated."
)
_AHEAD, _BEHIND = "#4878a8", "#c0504d"


class Measured(NamedTuple):
    """A row that has a result."""

    row: Row
    result: Result


def _replace(page: Path, name: str, parts: Iterable[str]) -> None:
    """Replace what stands between two of the page's markers."""
    start, end = f"<!-- {name} -->", f"<!-- end of {name} -->"
    text = page.read_text()
    page.write_text("\n\n".join([text[: text.index(start)] + start, *parts, text[text.index(end) :]]))


def _table(columns: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join([heading(*columns), *map(line, lines)])


def _section(group: Group, results: Mapping[str, Result]) -> str:
    lines = (
        cells(row.name, results[row.title]) if row.title in results else [row.name, "", "", "not measured"]
        for row in group.rows
    )
    return f"### {group.name}\n\n{group.about}\n\n{_table(COLUMNS, lines)}"


def _losses(measured: Sequence[Measured]) -> str:
    # A ratio that is printed as 1.00 is no loss.
    losses = sorted(
        (each for each in measured if round(each.result.ratio, 2) < 1), key=lambda each: each.result.ratio
    )
    lines = ([row.group, row.name, result.peer, f"{rounded(result.ratio)}×"] for row, result in losses)
    return (
        _table(("Table", "Job", "Faster peer", "Ratio"), lines) if losses else "No peer is ahead in any row."
    )


def _draw(path: Path, leading: Sequence[Measured]) -> None:
    from matplotlib.figure import Figure

    ratios, places = [result.ratio for _, result in leading], range(len(leading))
    figure = Figure(figsize=(9, 0.34 * len(leading) + 0.9), layout="constrained")
    axes = figure.subplots()
    colours = [_AHEAD if ratio >= 1 else _BEHIND for ratio in ratios]
    axes.barh(places, [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.axvline(1, color="black", linewidth=0.8)
    for place, ratio in zip(places, ratios, strict=True):
        axes.annotate(
            f"{rounded(ratio)}×", (max(ratio, 1), place), (4, 0), textcoords="offset points", va="center"
        )
    axes.set_yticks(places, [row.lead.replace("`", "") for row, _ in leading])
    axes.set(
        xscale="log",
        xlabel="mmfeat's speed, as a multiple of the fastest peer's",
        xlim=(0.8 * min(1, *ratios), 2 * max(1, *ratios)),
        ylim=(len(leading) - 0.4, -0.6),
    )
    axes.xaxis.set_major_formatter("{x:,g}×")
    axes.tick_params(which="minor", labelbottom=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)


def update(groups: Sequence[Group], outcomes: Mapping[str, Outcome]) -> list[str]:
    """Rewrite every figure. Gives the titles of the rows that have none."""
    rows = [row for group in groups for row in group.rows]
    results = {title: outcome.result for title, outcome in outcomes.items() if outcome.result}
    measured = [Measured(row, results[row.title]) for row in rows if row.title in results]
    if leading := [each for each in measured if each.row.lead]:
        _draw(_PAGE.with_name(_CHART), leading)
        table = _table(COLUMNS, (cells(row.lead, result) for row, result in leading))
        _replace(_PAGE, "leading", [table, f"![The same ratios, as a chart]({_CHART})"])
        headline = (
            [row.lead, f"{rounded(result.ratio)}×", result.peer] for row, result in leading if row.headline
        )
        _replace(
            REPOSITORY / "README.md",
            "headline",
            [_table(("Job", "Speed", "Against"), headline), _HEADLINE_NOTE],
        )
    _replace(_PAGE, "machine", dict.fromkeys(outcomes[row.title].machine for row, _ in measured))
    _replace(_PAGE, "losses", [_losses(measured)])
    _replace(_PAGE, "results", (_section(group, results) for group in groups))
    return [row.title for row in rows if row.title not in results]
