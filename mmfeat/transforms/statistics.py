"""Statistics in whatever form they were saved.

======================================  ==============================================================
Kaldi's matrix, or a table of them      sums and the count, over sums of squares and 0
WeNet's ``global_cmvn``                 JSON with ``mean_stat``, ``var_stat`` and ``frame_num``
ESPnet's ``feats_stats.npz``            ``sum``, ``sum_square`` and ``count``
ParallelWaveGAN's ``stats.npy``         the means over the deviations
FunASR's ``am.mvn``                     nnet1 text: ``<AddShift>`` is added, then ``<Rescale>`` multiplied
Speech synthesis recipes' npz           ``mean_COLUMN`` and ``stddev_COLUMN``
======================================  ==============================================================
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..errors import FormatError, UsageError, marked
from ..moments import Stats
from ..options import Options, Path, absolute
from ..outputs import read_array
from ..record import Readable
from ..urls import without_query
from .base import is_store

_HEAD, _MAX_TEXT_BYTES = 256, 16 << 20
_TEXT_FORM = re.compile(r"\s*(\{|<Nnet>|<Splice>|<AddShift>)")
_SUMS = (("mean_stat", "var_stat", "frame_num"), ("sum", "sum_square", "count"))


class Saved(NamedTuple):
    """Statistics that are global, or a table of them."""

    stats: Stats | Mapping[str, Any]
    scales: bool
    """Whether the toolkit that saves this form also normalises the variance by default."""


def as_stats(given: Stats | np.ndarray) -> Stats:
    return given if isinstance(given, Stats) else Stats.from_cmvn(given)


def stored_stats(record: Readable) -> Stats:
    """The statistics in a record. Kaldi's are doubles, so text gives all its digits."""
    if not (record is record.stored and record.stored.codec.is_text and record.is_array):
        return Stats.from_cmvn(record.read(0, record.length))
    sums = read_array(record, dtype=np.float64)
    return Stats.from_cmvn(sums, is_rounded=all(float(f"{value:.7g}") == value for value in sums.flat))


def _vectors(first: object, second: object) -> np.ndarray:
    try:
        pair = np.array([first, second], np.float64)
        if pair.ndim == 2 and pair.size and np.isfinite(pair).all():
            return pair
    except (TypeError, ValueError):
        pass
    raise UsageError("the statistics are not two vectors of finite numbers of one length")


def _from_fields(fields: Mapping[str, Any], column: str) -> Stats | None:
    for sums, squares, count in _SUMS:
        if all(name in fields for name in (sums, squares, count)):
            counts = np.ravel(fields[count])
            if len(counts) != 1 or counts.dtype.kind not in "iuf":
                raise UsageError(f"the statistics' {count} is not a number")
            return Stats.from_cmvn(np.column_stack([_vectors(fields[sums], fields[squares]), [counts[0], 0]]))
    has_columns = any(f"stddev_{name}" in fields for name in (column, "inputs", "labels"))
    return Stats.from_tts(fields, column) if has_columns else None


def _from_nnet(text: str) -> Stats:
    found = [re.findall(rf"<{name}>[^\[\]]*\[([^\[\]]*)\]", text) for name in ("AddShift", "Rescale")]
    if [len(each) for each in found] != [1, 1] or text.index("<AddShift>") > text.index("<Rescale>"):
        raise UsageError("the statistics are not one <AddShift> and then one <Rescale>, each with its vector")
    shift, scale = _vectors(*(each[0].split() for each in found))
    if not (scale > 0).all():
        raise UsageError("the statistics have a <Rescale> that is not positive")
    return Stats(1, -shift, scale**-2)


def _from_json(text: str) -> Stats:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"it is not valid JSON: {error}") from None
    if (stats := _from_fields(fields, "inputs")) is None:
        raise UsageError("statistics in JSON need mean_stat, var_stat and frame_num")
    return stats


def _from_text(path: str, options: Options) -> Stats | None:
    """None if the path is not of a file in either text form."""
    if not (storage := options.storage(path)).is_file(path):
        return None
    source = storage.open(path, None, "pread")

    def text(nbytes: int) -> str:
        return source.read(0, min(source.size, nbytes)).decode("utf-8-sig", "replace")

    if not (form := _TEXT_FORM.match(text(_HEAD))):
        return None
    return (_from_json if form[1] == "{" else _from_nnet)(text(_MAX_TEXT_BYTES))


def _from_table(table: Mapping[str, Any], column: str) -> Saved:
    if is_store(table) and (only := table.only_record()) is not None:
        # Kaldi's matrix has a 0 where the other form has its last deviation.
        if only.stored.codec.name == "npy" and only.shape[:-1] == (2,) and only.read(1, 2)[0, -1:].any():
            mean, deviation = _vectors(*only.read(0, 2))
            return Saved(Stats(1, mean, deviation**2), True)
        return Saved(stored_stats(only), False)
    stats = _from_fields(table, column)
    return Saved(table, False) if stats is None else Saved(stats, True)


def load(given: Any, options: Options, open_table: Callable[[Path], Any]) -> Saved:
    """From `Stats`, a Kaldi matrix, a mapping, a store or a path.

    `options` are those of the features: they say how to reach a URL, and which of a recipe's columns is meant.
    """
    column = options.column or "inputs"
    if not isinstance(given, str | os.PathLike):
        return _from_table(given, column) if isinstance(given, Mapping) else Saved(as_stats(given), False)
    try:
        if (stats := _from_text(absolute(given, os.getcwd()), options)) is not None:
            return Saved(stats, True)
        if not len(table := open_table(given)):
            raise UsageError("it holds no statistics")
        return _from_table(table, column)
    except UsageError as error:
        raise FormatError(f"{without_query(os.fspath(given))}: {marked(error)}") from None
