"""The latest outcome of each row, kept as JSON beside the data."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import json
import os
import platform
import re
from pathlib import Path

from .rows import Result

_PACKAGES = (
    *(
        "numpy",
        "numba",
        "kaldi_native_io",
        "kaldiio",
        "omniio",
        "kaldi-python-io",
        "torch",
        "lhotse",
        "lilcom",
    ),
    *("wids", "lmdb", "pyarrow", "h5py", "pylance", "s3fs"),
)


@dataclasses.dataclass
class Outcome:
    """What came of running a row: a result, or else an error."""

    result: Result | None
    error: str = ""
    machine: str = ""
    seconds: float = 0
    """How long the row took, with everything around the timing."""


def machine() -> str:
    cpu = re.search(
        r"cpu family\s*: (\d+).*?model name\s*: (.*?)\n", Path("/proc/cpuinfo").read_text(), re.DOTALL
    )
    processor = f"{cpu[2]} (family {cpu[1]})" if cpu else platform.machine()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    kernel = platform.release().partition("-")[0]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in _PACKAGES)
    return (
        f"Measured on {os.cpu_count()} cores of {processor} with {memory:.0f} GiB of memory, on Linux {kernel}, "
        f"with Python {platform.python_version()}, {versions}."
    )


def load(path: Path) -> dict[str, Outcome]:
    """By the title of the row."""
    saved = json.loads(path.read_text()) if path.exists() else {}
    return {
        title: Outcome(**fields | {"result": fields["result"] and Result(**fields["result"])})
        for title, fields in saved.items()
    }


def save(path: Path, title: str, outcome: Outcome) -> None:
    """Replace one row's outcome, and keep the others."""
    outcomes = load(path) | {title: outcome}
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_text(
        json.dumps({name: dataclasses.asdict(each) for name, each in outcomes.items()}, indent=1)
    )
    partial.replace(path)
