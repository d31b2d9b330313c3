"""Make the data, check that the contenders agree, time them in turn, and print the table."""

from __future__ import annotations

import argparse
import gc
import importlib
import re
import shutil
import sys
from pathlib import Path

from . import report
from .harness import JOBS


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument(
        "--only", metavar="REGEX", default="", help="run the jobs whose group or name matches"
    )
    parser.add_argument("--update-docs", action="store_true", help="put the results in docs/performance.md")
    args = parser.parse_args()
    if not shutil.which("copy-feats"):
        parser.error("Kaldi's programs must be on the PATH; docs/performance.md says how to install them")
    for module in "targets", "paths", "drop_in", "commands":
        importlib.import_module(f".{module}", __package__)
    jobs, group = [job for job in JOBS if re.search(args.only, f"{job.group}: {job.name}")], None
    groups = {job.group for job in jobs}
    if args.update_docs and len(jobs) != sum(job.group in groups for job in JOBS):
        parser.error("--update-docs needs whole groups, as with --only ^Targets")
    print(report.machine())
    for job in jobs:
        if job.group != group:
            print(f"\n### {(group := job.group)}\n\n{report.HEADER}")
        job.result = job.run()
        print(report.row(job), flush=True)
        gc.collect()
    if args.update_docs:
        docs = Path(__file__).parent.parent / "docs"
        report.update_page(docs / "performance.md", jobs)
        if "Targets" in groups:
            report.update_headline(docs.parent / "README.md", jobs)
            report.draw(docs / "performance.png", jobs)
    if slower := [job.name for job in jobs if job.result and job.result.ratio < 1 and not job.floor]:
        print(f"\nSlower than a peer: {'; '.join(slower)}")
    missed = [job.name for job in jobs if not job.holds]
    print(f"\nFloors missed: {'; '.join(missed)}" if missed else "\nEvery floor holds.")
    return 1 if missed else 0


sys.exit(main())
