"""The peers, at their best settings."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import kaldi_native_io
import kaldi_python_io
import kaldiio
import numpy as np
from omniio import kaldi as omniio

KALDIIOS = {"kaldiio": kaldiio, "omniio": omniio}


def openers(kind: str = "FloatMatrix", descriptors: int = 64) -> dict[str, Callable[[str], Any]]:
    """Functions from an scp's path to something that gives a record by key."""
    native = getattr(kaldi_native_io, f"RandomAccess{kind}Reader")
    found = {
        name: functools.partial(peer.load_scp, max_cache_fd=descriptors) for name, peer in KALDIIOS.items()
    }
    script = kaldi_python_io.AlignScriptReader if kind == "Int32Vector" else kaldi_python_io.ScriptReader
    return {"kaldi_native_io": lambda scp: native(f"scp:{scp}"), **found, "kaldi-python-io": script}


def tables(scp: str, kind: str = "FloatMatrix", but: tuple[str, ...] = (), **options: Any) -> dict[str, Any]:
    return {name: opener(scp) for name, opener in openers(kind, **options).items() if name not in but}


def passes(kind: str = "FloatMatrix", but: tuple[str, ...] = ()) -> dict[str, Callable[[str], Any]]:
    """Functions from an archive's path to an iterator over its keys and values."""
    native = getattr(kaldi_native_io, f"Sequential{kind}Reader")
    reader = kaldi_python_io.AlignArchiveReader if kind == "Int32Vector" else kaldi_python_io.ArchiveReader
    found = {name: peer.load_ark for name, peer in KALDIIOS.items()}
    every = {"kaldi_native_io": lambda ark: native(f"ark:{ark}"), **found, "kaldi-python-io": reader}
    return {name: start for name, start in every.items() if name not in but}


def each(tables: dict[str, Any], call: Callable[[Any, Any], Any]) -> dict[str, Callable[[Any], Any]]:
    return {name: functools.partial(call, table) for name, table in tables.items()}


def drain(items: Any) -> tuple[int, Any]:
    """Go through a pass, and give its length and its first value."""
    count, first = 0, None
    for _, value in items:
        if not count:
            first = value if isinstance(value, tuple) else np.array(value)
        count += 1
    return count, first


def padded(table: Any, keys: list[str]) -> np.ndarray:
    # kaldi_native_io reuses its buffer, so what is kept must be copied.
    reuses = type(table).__module__.startswith("kaldi_native_io")
    values = [table[key].copy() if reuses else table[key] for key in keys]
    out = np.zeros((len(keys), max(map(len, values)), values[0].shape[1]), np.float32)
    for row, value in zip(out, values, strict=True):
        row[: len(value)] = value
    return out


def stacked(table: Any, keys: list[str], size: int = 192) -> np.ndarray:
    out = np.empty((len(keys), size), np.float32)
    for i, key in enumerate(keys):
        out[i] = table[key]
    return out
