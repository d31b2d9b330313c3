"""Make the data, check that the contenders agree, time them in turn, and print the table."""

from __future__ import annotations

import argparse
import re
import shutil
import sys
from pathlib import Path

from . import folders, report, results, running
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


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    rows, done = _chosen(args.only, args.floors), []
    if not rows:
        parser.error("no row matches; --list names them")
    if args.list:
        print(*(row.title for row in rows), sep="\n")
        return 0
    outcomes = results.load(args.results)
    if args.saved:
        for row in rows:
            if row.title in outcomes:
                _print(row, outcomes[row.title], done)
                done.append(row)
    else:
        if not shutil.which("copy-feats"):
            parser.error("Kaldi's programs must be on the PATH; bench/README.md says how to install them")
        print(results.machine(), flush=True)
        with folders.scratch():
            running.prepare()
            for row in rows:
                outcomes[row.title] = running.run(row, smoke=args.smoke)
                if not args.smoke:
                    results.save(args.results, row.title, outcomes[row.title])
                _print(row, outcomes[row.title], done)
                done.append(row)
    return 0 if _sum_up(done, outcomes, args.smoke) else 1


sys.exit(main())
