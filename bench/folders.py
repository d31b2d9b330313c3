"""Where the data, and the files of one run, are kept."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
DATA = Path(os.environ.get("MMFEAT_BENCH_DATA", REPOSITORY / "bench" / "data")).resolve()
SCRATCH = DATA / f"run-{os.getpid()}"
_OUTPUTS = SCRATCH / "outputs"


@contextlib.contextmanager
def scratch() -> Iterator[None]:
    _OUTPUTS.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        shutil.rmtree(SCRATCH, ignore_errors=True)


def output(name: str) -> str:
    """A path that is free again before each timed run."""
    return str(_OUTPUTS / name)


def clear_outputs() -> None:
    shutil.rmtree(_OUTPUTS)
    _OUTPUTS.mkdir()
