"""A progress bar that appears only on a terminal, and only once the work has proved long."""

from __future__ import annotations

import sys
import time
from typing import Any, Self

from .errors import printable

_DELAY = 0.5


class Progress:
    """A count of work done out of `total`. Use it in a `with` block, whose end removes the bar."""

    def __init__(self, label: str, total: int | None, unit: str) -> None:
        self._options = {"desc": printable(label), "total": total, "unit": unit}
        self._due = time.monotonic() + _DELAY
        self._bar: Any = None
        self._done = 0
        self.visible = bool(sys.stderr and sys.stderr.isatty())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def advance(self, amount: int = 1) -> None:
        self.reach(self._done + amount)

    def reach(self, done: int) -> None:
        self._done = done
        if self.visible and time.monotonic() > self._due:
            self._due = time.monotonic() + 0.1
            if self._bar is None:
                from tqdm import tqdm

                self._bar = tqdm(initial=done, unit_scale=True, leave=False, **self._options)
            self._bar.update(done - self._bar.n)
