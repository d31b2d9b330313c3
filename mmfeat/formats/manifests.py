"""Lhotse's cut and feature manifests (version 1.33): a JSON object a line, usually gzipped.

A cut has ``id``, ``start``, ``duration`` and ``features``, and is a window on that stored matrix. A line of a feature
manifest is the last object alone, keyed by its ``recording_id``. ``storage_type`` says where the matrix is:

    lilcom_chunky                storage_path is an .lca file, and storage_key is OFFSET,SIZE,SIZE,... in bytes
    lilcom_files, numpy_files    storage_path is a folder, and storage_key a file in it
    kaldiio, mmfeat              storage_path is a table or a.ark:123, and storage_key the key

Cuts that are computed rather than stored (``MixedCut``, ``PaddingCut``) are refused. What a row of the index cannot
hold goes into the row's note: its `Storage`, a space, and the details.
"""

from __future__ import annotations

import enum
import json
import math
import re
import zlib
from typing import Any, NamedTuple

from ..errors import Damage, FormatError
from ..storage.source import Source
from . import lilcom
from .codec import Layout
from .listing import BOM, EXACT, MAX_KEY, encode_key
from .lists import KEYLESS, MAX_LOCATION, ListBuilder, ParsedList, split_range, text_lines

MAX_LINE = 1 << 24

_FIELD_OF_LHOTSE = re.compile(rb'"(?:storage_type|supervisions|tracks)"\s*:|"type"\s*:\s*"\w*Cut"')
_CHUNKS = re.compile(rb"\d{1,17}(?:,\d{1,10})+")
_LOCATION = re.compile(rb"(.+):(\d{1,17})", re.DOTALL)
_MAX_ROWS = 1 << 40
# Lhotse lets a cut start this many seconds before its features.
_EARLY_START = 1e-3
_STREAM_CRC = zlib.crc32(lilcom.MAGIC)


class Storage(bytes, enum.Enum):
    """The first word of a row's note."""

    CHUNKS = b"chunks"
    """The details are the sizes of the cut's lilcom streams."""
    FILE = b"file"
    """The details are the shape that the manifest gives."""
    OFFSET = b"offset"
    """The details are the location's range, a space, and the key that the archive should have there."""
    TABLE = b"table"
    """The details are the key to look up."""


class _Stored(NamedTuple):
    """Where a cut's matrix is. `skipped` is how many of its first rows the layout leaves out."""

    path: bytes
    storage: Storage
    details: bytes
    offset: int = KEYLESS
    layout: Layout | None = None
    skipped: int = 0


def sniff(head: bytes, suffix: str) -> bool:
    is_object = head.removeprefix(BOM).lstrip().startswith(b"{")
    return suffix == ".jsonl" or (is_object and bool(_FIELD_OF_LHOTSE.search(head)))


def _field(fields: dict[str, Any], name: str, *kinds: type) -> Any:
    if type(value := fields.get(name)) not in kinds:
        raise Damage(f"has no {name}" if value is None else f"has the impossible {name} {value!r:.60}")
    return value


def _text(fields: dict[str, Any], name: str, limit: int) -> bytes:
    text = encode_key(_field(fields, name, str))
    if not 0 < len(text) <= limit or b"\0" in text:
        raise Damage(f"has a {name} that is empty, holds a NUL or is longer than the limit of {limit} bytes")
    return text


def chunk_sizes(storage_key: bytes) -> tuple[int, list[int]]:
    """The offset and the sizes in a key of `lilcom_chunky`."""
    if not _CHUNKS.fullmatch(storage_key):
        raise Damage(f"has the storage_key {storage_key[:60]!r}, which is not like 0,20417,9310")
    offset, *sizes = map(int, storage_key.split(b","))
    return offset, sizes


def _chunks(path: bytes, key: bytes, shape: tuple[int, int], start: int, stop: int) -> _Stored:
    """Only the chunks that rows `start` to `stop` lie in, so that many cuts of a long recording stay small."""
    (offset, sizes), (rows, cols), step = chunk_sizes(key), shape, lilcom.CHUNK_ROWS
    if len(sizes) != -(-rows // step) or min(sizes) <= len(lilcom.MAGIC):
        raise Damage(f"has {rows} frames, which its storage_key's {len(sizes)} chunks of {step} cannot be")
    first = min(start, rows - 1) // step
    end = max(first + 1, -(-min(stop, rows) // step))
    needed = sizes[first:end]
    layout = lilcom.layout_of((min(rows, end * step) - first * step, cols), sum(needed), "lilcom_chunky")
    details = ",".join(map(str, needed)).encode()
    return _Stored(path, Storage.CHUNKS, details, offset + sum(sizes[:first]), layout, first * step)


def _in_kaldi_table(location: bytes, key: bytes, storage_type: str) -> _Stored:
    path = split_range(location)[0] if location.endswith(b"]") else location
    details = b"%s %s" % (re.sub(rb"\s", b"", location[len(path) :]), key)
    if found := _LOCATION.fullmatch(path):
        return _Stored(found[1], Storage.OFFSET, details, int(found[2]))
    if location.endswith(b".scp") or (storage_type == "mmfeat" and not location.endswith((b"]", b"|"))):
        return _Stored(location, Storage.TABLE, key)
    return _Stored(path, Storage.OFFSET, details)


def _stored(features: dict[str, Any], shape: tuple[int, int], start: int, stop: int) -> _Stored:
    storage_type = _field(features, "storage_type", str)
    if storage_type not in ("lilcom_chunky", "lilcom_files", "numpy_files", "kaldiio", "mmfeat"):
        remedy = (
            "open the tar files of the features instead"
            if storage_type.startswith("shar")
            else "lilcom_chunky, lilcom_files, numpy_files and kaldiio are read"
        )
        raise Damage(f"has the storage_type {storage_type[:60]!r}; {remedy}")
    path, key = _text(features, "storage_path", MAX_LOCATION), _text(features, "storage_key", MAX_LINE)
    if storage_type == "lilcom_chunky":
        return _chunks(path, key, shape, start, stop)
    key = _text(features, "storage_key", MAX_KEY)
    if storage_type.endswith("_files"):
        return _Stored(b"%s/%s" % (path.rstrip(b"/"), key.lstrip(b"/")), Storage.FILE, b"%d,%d" % shape)
    return _in_kaldi_table(path, key, storage_type)


def _window(cut: dict[str, Any], features: dict[str, Any], rows: int) -> tuple[int, int]:
    """A cut's first row and its number of rows, by Lhotse's own rounding."""
    rate = _field(features, "sampling_rate", int, float)
    hop = round(_field(features, "frame_shift", int, float) * rate)
    start, origin = _field(cut, "start", int, float), _field(features, "start", int, float)
    duration = _field(cut, "duration", int, float)
    if hop <= 0 or rate <= 0 or duration < 0:
        raise Damage("has an impossible frame_shift, sampling_rate or duration")

    def frames(seconds: float) -> int:
        return (round(seconds * rate) + hop // 2) // hop

    top, height = 0 if math.isclose(start, origin) else max(0, frames(start - origin)), frames(duration)
    if start < origin - _EARLY_START or top + (height > 0) > rows:
        raise Damage(
            f"starts at {start:g} s, outside the {rows} frames that its features have from {origin:g} s"
        )
    # Lhotse repeats the last row if just one is lacking, and otherwise gives what there is.
    return top, height if top + height <= rows + 1 else rows - top


def _features_of(line: dict[str, Any]) -> dict[str, Any]:
    if "storage_type" in line:
        return line
    kind = line.get("type")
    if kind in ("MixedCut", "PaddingCut"):
        raise Damage(
            f"is a {kind}, which is computed rather than stored; load it in Lhotse, with mmfeat.lhotse"
        )
    if kind not in ("MonoCut", "MultiCut", "Cut"):
        raise Damage("is JSON, but neither a cut nor the features of a Lhotse manifest")
    if line.get("features") is None:
        raise Damage("is a cut with no features; compute and store them first")
    return _field(line, "features", dict)


def _parsed(text: bytes) -> dict[str, Any]:
    try:
        line = json.loads(text.decode("utf-8", "surrogateescape"))
    except json.JSONDecodeError as error:
        raise Damage(f"is not JSON, or is cut short: {error.msg}, at column {error.colno}") from None
    except RecursionError:
        raise Damage("is JSON that is nested too deeply") from None
    if type(line) is not dict:
        raise Damage("is JSON, but not an object")
    return line


def frame_shifts(source: Source) -> dict[str, float]:
    """The frame shift that each key of a sound manifest states."""
    shifts = {}
    for _, text in text_lines(source, MAX_LINE):
        features = _features_of(line := _parsed(text))
        if isinstance(shift := features.get("frame_shift"), int | float):
            shifts[line["recording_id" if features is line else "id"]] = shift
    return shifts


def parse(source: Source) -> ParsedList:
    builder, notes, command_line = ListBuilder(), [], None
    for number, text in text_lines(source, MAX_LINE):
        line = {}
        try:
            features = _features_of(line := _parsed(text))
            key = _text(line, "recording_id" if features is line else "id", MAX_KEY)
            shape = _field(features, "num_frames", int), _field(features, "num_features", int)
            if not 0 <= min(shape) <= max(shape) < _MAX_ROWS:
                raise Damage(f"has features of the impossible shape {shape}")
            top, height = (0, shape[0]) if features is line else _window(line, features, shape[0])
            stored = _stored(features, shape, top, top + height)
        except (Damage, ValueError, OverflowError) as fault:
            cause = fault if isinstance(fault, Damage) else f"has an impossible value ({fault})"
            name = f" ({line['id']!r:.80})" if "id" in line else ""
            raise FormatError(f"{source.path}: line {number}{name} {cause}") from None
        if stored.path.endswith(b"|"):
            command_line = command_line or number
        top -= stored.skipped
        builder.add(
            key, stored.path, (top, top + height - 1, -1, EXACT), stored.offset, stored.layout, _STREAM_CRC
        )
        notes.append(b"%s %s" % (stored.storage.value, stored.details))
    return builder.finish()._replace(command_line=command_line, notes=notes)
