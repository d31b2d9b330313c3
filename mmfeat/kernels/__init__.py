"""All of numba: the compiled loops, their vectors, and every raw address.

Importing a module of compiled kernels loads numba, which takes up to half a second. So other packages get
such a module from `load` at the moment when they need it, and never import it themselves.
"""

from __future__ import annotations

import functools
import importlib
from types import ModuleType

from .jit import undisturbed


@functools.cache
def load(name: str) -> ModuleType:
    """The module of this package that has that name, such as ``decode``."""
    with undisturbed():
        return importlib.import_module(f".{name}", __name__)
