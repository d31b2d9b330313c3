"""Make the data, check that the contenders agree, time them in turn, and print the table."""

from __future__ import annotations

import argparse
import re
import shutil
import sys
from pathlib import Path

from . import docs, folders, report, results, running
from .groups import GROUPS
from .results import Outcome
from .rows import Row


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("--only", metavar="REGEX", type=re.compile, help="the rows whose 'GROUP: NAME' matches")
    add("--floors", action="store_true", help="only the rows that have a floor")
    add("--list", action="store_true", help="name the rows, and run nothing")
    add("--saved", action="store_true", help="print the saved results, and run nothing")
    add(
        "--update-docs",
        action="store_true",
        help="rewrite the docs from the saved results, after running the rows of --only",
    )
    add("--smoke", action="store_true", help="one short round, to see that rows work; nothing is saved")
    add(
        "--results",
        metavar="FILE",
        type=Path,
        default=folders.DATA / "results.json",
        help="where results are saved (default: results.json beside the data)",
    )
    return parser


def _chosen(only: re.Pattern[str] | None, floors: bool) -> list[Row]:
    return [
        row
        for group in GROUPS
        for row in group.rows
        if (only.search(row.title) if only else not group.on_request) and (row.floor or not floors)
    ]


def _print(row: Row, outcome: Outcome, earlier: list[Row]) -> None:
    if not earlier or earlier[-1].group != row.group:
        print(f"\n### {row.group}\n\n{report.heading(*report.COLUMNS, 'Floor', 'Goal')}")
    print(report.judged(row, outcome), flush=True)


def _sum_up(rows: list[Row], outcomes: dict[str, Outcome], smoke: bool) -> bool:
    """Print what went wrong, and tell whether all is well."""
    measured = [(row, result) for row in rows if (result := outcomes[row.title].result)]
    failed = [row.title for row in rows if outcomes[row.title].result is None]
    missed = [row.title for row, result in measured if not row.holds(result) and not smoke]
    slower = [row.title for row, result in measured if result.ratio < 1 and not smoke]
    for heading, titles in ("Behind a peer", slower), ("Floors missed", missed), ("Failed", failed):
        if titles:
            print(f"\n{heading}:", *titles, sep="\n- ")
    minutes = sum(outcomes[row.title].seconds for row in rows) / 60
    verdict = "A smoke run's figures mean nothing." if smoke else f"{len(missed)} missed a floor."
    print(f"\n{len(rows)} rows in {minutes:.1f} minutes. {len(failed)} failed. {verdict}")
    return not failed and not missed


def _show(rows: list[Row], outcomes: dict[str, Outcome]) -> bool:
    saved = [row for row in rows if row.title in outcomes]
    for number, row in enumerate(saved):
        _print(row, outcomes[row.title], saved[:number])
    return _sum_up(saved, outcomes, smoke=False)


def _run(rows: list[Row], saved: Path, smoke: bool) -> bool:
    print(results.machine(), flush=True)
    outcomes = {}
    with folders.scratch():
        running.prepare()
        for number, row in enumerate(rows):
            outcomes[row.title] = running.run(row, smoke=smoke)
            if not smoke:
                results.save(saved, row.title, outcomes[row.title])
            _print(row, outcomes[row.title], rows[:number])
    return _sum_up(rows, outcomes, smoke)


def _update_docs(outcomes: dict[str, Outcome]) -> bool:
    if unmeasured := docs.update([group for group in GROUPS if not group.on_request], outcomes):
        print("\nThe docs give these as not measured:", *unmeasured, sep="\n- ")
    return not unmeasured


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    rows, is_well = _chosen(args.only, args.floors), True
    if not rows:
        parser.error("no row matches; --list names them")
    if args.list:
        print(*(row.title for row in rows), sep="\n")
    elif args.saved:
        is_well = _show(rows, results.load(args.results))
    elif args.only or args.floors or not args.update_docs:
        if not shutil.which("copy-feats"):
            parser.error("Kaldi's programs must be on the PATH; bench/README.md says how to install them")
        is_well = _run(rows, args.results, args.smoke)
    if args.update_docs:
        if not args.results.exists():
            parser.error(f"{args.results} does not exist; run the benchmark first")
        is_well &= _update_docs(results.load(args.results))
    return 0 if is_well else 1


sys.exit(main())
