"""Compiling kernels with numba, which is imported only when the work is worth its half second."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

Kernel = Callable[..., Any]

BYTES = "Array(uint8, 1, 'C', readonly=True)"
INTS = "Array(int64, 1, 'A', readonly=True)"


def compiled(*signatures: str, **options: Any) -> Callable[[Kernel], Kernel]:
    """Compile now, through numba's disk cache where there can be one."""

    def decorate(function: Kernel) -> Kernel:
        import numba

        settings = {"nogil": True, "error_model": "numpy", **options}
        try:
            return numba.njit(list(signatures), cache=True, **settings)(function)
        except Exception:  # No writable folder, a full disk or a damaged cache; a true fault recurs below.
            return numba.njit(list(signatures), **settings)(function)

    return decorate


class Budget:
    """Counts interpreted work until it has cost about as much as loading a kernel would."""

    def __init__(self, limit: int) -> None:
        self._left = limit

    def spend(self, work: int) -> bool:
        """Add `work`, and say whether it is time to compile."""
        # Most of the price is numba's own start, which someone may have paid already.
        self._left -= work * 30 if "numba" in sys.modules else work
        return self._left < 0


class Dual:
    """A self-contained loop that runs interpreted on little input, and compiled from then on."""

    def __init__(self, function: Kernel, signature: str, limit: int) -> None:
        self._function = function
        self._signature = signature
        self._budget = Budget(limit)
        self._compiled: Kernel | None = None

    def __call__(self, work: int, *args: Any) -> Any:
        if self._compiled is None:
            if not self._budget.spend(work):
                return self.interpret(*args)
            self._compiled = compiled(self._signature)(self._function)
        return self._compiled(*args)

    def interpret(self, *args: Any) -> Any:
        # A memoryview yields Python numbers, which are faster than NumPy's and do not wrap at 8 bits.
        return self._function(*[arg.data if isinstance(arg, np.ndarray) else arg for arg in args])


def dual(signature: str, *, limit: int) -> Callable[[Kernel], Dual]:
    """Make a `Dual`. Callers pass the amount of work first, in the units of `limit`."""
    return lambda function: Dual(function, signature, limit)
