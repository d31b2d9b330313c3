"""The readers of Kaldi's files, at their best settings."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

import kaldi_native_io
import kaldi_python_io
import kaldiio
import numpy as np
from omniio import kaldi as omniio

NATIVE = "kaldi_native_io"
KALDIIOS = {"kaldiio": kaldiio, "omniio": omniio}
MATRIX, VECTOR, INTEGERS = "FloatMatrix", "FloatVector", "Int32Vector"
OPEN_FILES = 512
Records = Iterable[tuple[str, object]]


class Table(Protocol):
    """Gives a record by key. That of kaldi_native_io is valid only until the next."""

    def __getitem__(self, key: str, /) -> np.ndarray: ...


def openers(kind: str = MATRIX) -> dict[str, Callable[[str], Table]]:
    """Functions from an scp's path to its table."""
    native = getattr(kaldi_native_io, f"RandomAccess{kind}Reader")
    return {
        NATIVE: lambda scp: native(f"scp:{scp}"),
        **{
            name: functools.partial(peer.load_scp, max_cache_fd=OPEN_FILES) for name, peer in KALDIIOS.items()
        },
        "kaldi-python-io": kaldi_python_io.AlignScriptReader
        if kind == INTEGERS
        else kaldi_python_io.ScriptReader,
    }


def tables(scp: str, kind: str = MATRIX, but: Sequence[str] = ()) -> dict[str, Table]:
    return {name: opener(scp) for name, opener in openers(kind).items() if name not in but}


def passes(kind: str = MATRIX, but: Sequence[str] = ()) -> dict[str, Callable[[str], Records]]:
    """Functions from an archive's path to its keys and values."""
    native = getattr(kaldi_native_io, f"Sequential{kind}Reader")
    every = {
        NATIVE: lambda ark: native(f"ark:{ark}"),
        **{name: peer.load_ark for name, peer in KALDIIOS.items()},
        "kaldi-python-io": kaldi_python_io.AlignArchiveReader
        if kind == INTEGERS
        else kaldi_python_io.ArchiveReader,
    }
    return {name: start for name, start in every.items() if name not in but}


def drain(records: Records) -> tuple[int, object]:
    """Go through a pass, and give its length and its first value."""
    count, first = 0, None
    for _, value in records:
        if not count:
            first = value if isinstance(value, tuple) else np.array(value)
        count += 1
    return count, first


def padded(table: Table, keys: Sequence[str], lengths: Mapping[str, int], cols: int = 80) -> np.ndarray:
    """A batch with one copy of each record, as a peer can make it if it also has `utt2num_frames`."""
    out = np.empty((len(keys), max(lengths[key] for key in keys), cols), np.float32)
    for row, key in zip(out, keys, strict=True):
        row[: lengths[key]] = table[key]
        row[lengths[key] :] = 0
    return out


def stacked(table: Table, keys: Sequence[str], size: int = 192) -> np.ndarray:
    out = np.empty((len(keys), size), np.float32)
    for i, key in enumerate(keys):
        out[i] = table[key]
    return out
