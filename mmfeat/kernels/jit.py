"""Compiling kernels with numba. This module does not import numba until a kernel is compiled."""

from __future__ import annotations

import concurrent.futures.thread  # noqa: F401  # numba may need it, and it cannot load once the main thread has ended.
import contextlib
import functools
import logging  # noqa: F401
import os
import signal
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

Kernel = Callable[..., Any]

BYTES = "Array(uint8, 1, 'C', readonly=True)"
INTS = "Array(int64, 1, 'A', readonly=True)"

_loading = threading.RLock()


def _unlock_in_child() -> None:
    _loading._at_fork_reinit()  # type: ignore[attr-defined]


# A child that was forked in the middle of loading would wait for ever for numba's and Python's locks.
# The hook registered last runs first, so `logging` is imported above. Otherwise a fork would hold logging's
# lock while it waits here for numba, whose import needs that lock.
os.register_at_fork(
    before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_unlock_in_child
)


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """Hold back forks and Ctrl-C until the block ends, since a half-imported module stays broken."""
    with _loading:
        handler = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(handler):
            yield
            return
        interrupts = []
        signal.signal(signal.SIGINT, lambda *interrupt: interrupts.append(interrupt))
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, handler)
    if interrupts:
        handler(*interrupts[0])


@functools.cache
def _vectors_digest() -> str:
    return f"{zlib.crc32(__loader__.get_data(os.path.join(os.path.dirname(__file__), 'vectors.py'))):08x}"  # type: ignore[name-defined]


def compiled(*signatures: str, **options: Any) -> Callable[[Kernel], Kernel]:
    """Compile now, through numba's disk cache where there can be one."""

    def decorate(function: Kernel) -> Kernel:
        import numba

        # numba's cache watches only the kernel's own file, but it is named after the function.
        function.__qualname__ += "_" + _vectors_digest()
        settings = {"nogil": True, "error_model": "numpy", **options}
        try:
            return numba.njit(list(signatures), cache=True, **settings)(function)
        except Exception:  # No writable folder, a full disk or a damaged cache; a true fault recurs below.
            return numba.njit(list(signatures), **settings)(function)

    return decorate


class Dual:
    """A self-contained loop that is interpreted for a tiny input, so that numba need not be loaded for it."""

    def __init__(self, function: Kernel, signature: str, interpret_below: int) -> None:
        self._function = function
        self._signature = signature
        self._interpret_below = interpret_below
        self._compiled: Kernel | None = None

    def __call__(self, work: int, *args: Any) -> Any:
        if work < self._interpret_below:
            return self.interpret(*args)
        if self._compiled is None:
            with undisturbed():
                self._compiled = self._compiled or compiled(self._signature)(self._function)
        return self._compiled(*args)

    def interpret(self, *args: Any) -> Any:
        # A memoryview yields Python numbers, which are faster than NumPy's and do not wrap at 8 bits.
        return self._function(*[arg.data if isinstance(arg, np.ndarray) else arg for arg in args])


def dual(signature: str, *, interpret_below: int) -> Callable[[Kernel], Dual]:
    """Make a `Dual`. Callers pass the size of their input first, in the units of `interpret_below`."""
    return lambda function: Dual(function, signature, interpret_below)
