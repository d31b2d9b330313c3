"""The results as Markdown tables and as a chart."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import re
import statistics
from pathlib import Path

from .harness import Job

HEADER = "| Job | mmfeat | Fastest peer | Ratio (range) | Floor | Goal |\n|---|---|---|---|---|---|"
_HEADLINE = r"`, CM utterance|`batch`|Cold|DataLoader|Open an indexed|Write CM"
_PACKAGES = ("numpy", "numba", "kaldi_native_io", "kaldiio", "omniio", "kaldi-python-io", "torch", "lhotse")


def _amount(value: float, unit: str) -> str:
    scales = {"s": ((1, "s"), (1e-3, "ms"), (1e-6, "µs")), "B": ((1e6, "MB"), (1e3, "kB"))}[unit]
    scale, name = next((pair for pair in scales if value >= pair[0]), scales[-1])
    return f"{_round(value / scale)} {name}"


def _round(value: float) -> str:
    return f"{value:,.0f}" if value >= 20 else f"{value:.1f}" if value >= 2 else f"{value:.2f}"


def row(job: Job) -> str:
    result = job.result
    assert result is not None
    ours, theirs = (
        _amount(statistics.median(values), result.unit) for values in (result.ours, result.theirs)
    )
    spread = " ({} to {})".format(*map(_round, result.spread)) * (len(result.ours) > 1)
    floor, goal = (
        f"{bound:,.4g}×".replace("0.6667", "0.67") if bound else "" for bound in (job.floor, job.goal)
    )
    name = f"{job.name} ({result.note})" if result.note else job.name
    cells = (
        name,
        ours,
        f"{theirs}, {result.peer}",
        f"**{_round(result.ratio)}×**{spread}",
        floor + " missed" * (not job.holds),
        goal,
    )
    return f"| {' | '.join(cells)} |"


def machine() -> str:
    cpu = re.search(
        r"cpu family\s*: (\d+).*?model name\s*: (.*?)\n", Path("/proc/cpuinfo").read_text(), re.DOTALL
    )
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _PACKAGES)
    processor = f"{cpu[2]} (family {cpu[1]})" if cpu else platform.machine()
    return f"Measured on {os.cpu_count()} cores of {processor}, with Python {platform.python_version()}, {versions}."


def _replace(page: Path, name: str, parts: list[str]) -> None:
    """Replace what stands between two of the page's markers."""
    start, end = f"<!-- {name} -->", f"<!-- end of {name} -->"
    before, _, rest = page.read_text().partition(start)
    page.write_text("\n\n".join([before + start, *parts, end + rest.partition(end)[2]]))


def update_page(page: Path, jobs: list[Job]) -> None:
    """Rewrite the tables of the groups that were run."""
    old = page.read_text().partition("<!-- results -->")[2].partition("<!-- end of results -->")[0]
    tables = {table.partition("\n")[0]: table.strip() for table in old.split("### ")[1:]}
    for group in dict.fromkeys(job.group for job in jobs):
        tables[group] = "\n".join([f"{group}\n", HEADER, *(row(job) for job in jobs if job.group == group)])
    _replace(page, "results", [machine(), *(f"### {table}" for table in tables.values())])


def update_headline(page: Path, jobs: list[Job]) -> None:
    chosen = [job for job in jobs if job.group == "Targets" and re.search(_HEADLINE, job.name)]
    rows = [
        f"| {job.name.removesuffix(', each')} | {_round(job.result.ratio)}× |" for job in chosen if job.result
    ]
    _replace(page, "headline", ["\n".join(["| Job | Faster by |", "|---|---|", *rows])])


def draw(path: Path, jobs: list[Job]) -> None:
    from matplotlib.figure import Figure

    jobs = [job for job in jobs if job.group == "Targets" and job.floor][::-1]
    ratios, places = [job.result.ratio for job in jobs if job.result], range(len(jobs))
    figure = Figure(figsize=(9, 0.3 * len(jobs) + 1), layout="constrained")
    axes = figure.subplots()
    axes.barh(places, [ratio - 1 for ratio in ratios], left=1, color="#4878a8")
    axes.scatter(
        [job.floor for job in jobs], places, marker="|", s=140, color="black", label="floor", zorder=3
    )
    for place, ratio in zip(places, ratios, strict=True):
        axes.annotate(
            f"{_round(ratio)}×", (max(ratio, 1), place), (4, 0), textcoords="offset points", va="center"
        )
    axes.set_yticks(places, [job.name.replace("`", "") for job in jobs])
    axes.set(
        xscale="log",
        xlabel="times better than the fastest peer",
        xlim=(0.5, 3 * max(ratios)),
        ylim=(-0.7, len(jobs) - 0.3),
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=100)
