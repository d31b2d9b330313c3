"""A lazy, memory-mapped, random-access store for feature files."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .errors import (
    CommandError,
    DuplicateKeyError,
    Error,
    FileError,
    FormatError,
    MissingExtraError,
    MissingFileError,
    MissingKeyError,
    MmfeatWarning,
    StaleIndexError,
    UsageError,
)
from .handles import Info, LazyArray
from .kernels.jit import undisturbed
from .opening import open
from .parallel import get_threads, set_threads
from .store import Store

if TYPE_CHECKING:
    from .formats.kaldi.examples import Example
    from .formats.sparse import Sparse
    from .jobs.converting import convert
    from .jobs.indexing import index
    from .jobs.statistics import load_stats, stats
    from .jobs.verifying import Problem, verify
    from .joining import Join, join, open_joined
    from .moments import Stats
    from .streaming import stream
    from .write.writer import Writer

__version__ = "0.1.0"

# Loaded on first use, so that a program that only reads starts quickly.
_LAZY = {
    "Example": "formats.kaldi.examples",
    "Join": "joining",
    "Problem": "jobs.verifying",
    "Sparse": "formats.sparse",
    "Stats": "moments",
    "Writer": "write.writer",
    "convert": "jobs.converting",
    "index": "jobs.indexing",
    "join": "joining",
    "load_stats": "jobs.statistics",
    "open_joined": "joining",
    "stats": "jobs.statistics",
    "stream": "streaming",
    "verify": "jobs.verifying",
}

__all__ = [
    "CommandError",
    "DuplicateKeyError",
    "Error",
    "Example",
    "FileError",
    "FormatError",
    "Info",
    "Join",
    "LazyArray",
    "MissingExtraError",
    "MissingFileError",
    "MissingKeyError",
    "MmfeatWarning",
    "Problem",
    "Sparse",
    "StaleIndexError",
    "Stats",
    "Store",
    "UsageError",
    "Writer",
    "convert",
    "get_threads",
    "index",
    "join",
    "load_stats",
    "open",
    "open_joined",
    "set_threads",
    "stats",
    "stream",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'mmfeat' has no attribute {name!r}")
    with undisturbed():
        value = globals()[name] = getattr(importlib.import_module(f".{_LAZY[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
