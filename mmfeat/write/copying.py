"""A store's record as the bytes of an archive's: copied if its encoding stays, else encoded again."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..errors import UsageError
from ..formats.codec import Codec, Layout
from ..formats.kaldi import matrix, records, runs
from ..formats.listing import decode_key
from ..formats.strings import Strings
from ..reading.contents import Contents
from ..reading.copies import read
from ..reading.place import Place

_MIN_RUN = 64


def keeps_encoding(place: Any, compress: int | None, text: bool) -> bool:
    """Whether the stored bytes are what is wanted. `compress` is a method, 0 for none, or None for as it is."""
    codec = place.codec
    if type(place) is not Place or (place.height, place.width) != (place.rows, place.cols):
        return False
    if not codec.fits_archive:
        return False
    if codec.is_text:
        return text or codec.kind not in ("matrix", "vector", "ints")
    # A wave in a file of its own may be of unknown length, and Kaldi misreads its own empty CM.
    if text or (codec.is_audio and not place.offset) or (codec.kind == "matrix" and not place.cols):
        return False
    if compress is None or codec.kind != "matrix":
        return True
    if not compress:
        return not isinstance(codec, matrix.Compressed)
    token, fixed = matrix.method_of(compress, place.rows)
    return fixed is None and matrix.MARKED[token] is codec


def stored_bytes(place: Place) -> tuple[Layout, list[Any]]:
    data = place.stored()
    if not place.codec.head and not data.endswith(b"\n"):
        data += b"\n"
    return Layout(place.codec, len(data), place.rows, place.cols), [data]


def array_of(place: Any, dtype: Any = None) -> np.ndarray:
    """The record as an array to encode. `dtype` applies to reals."""
    return read(place, 0, None, dtype if place.dtype.kind == "f" else None, None)


def archive_record(
    place: Any, compress: int | None, text: bool, dtype: Any = None
) -> tuple[Layout, list[Any]]:
    if (dtype is None or place.dtype == dtype or place.dtype.kind != "f") and keeps_encoding(
        place, compress, text
    ):
        return stored_bytes(place)
    array, meta = array_of(place, dtype), place.meta()
    try:
        if place.codec.kind in ("pairs", "real-pairs", "posterior"):
            raise UsageError(f"is a {place.codec.name} record, which can only be copied as it is")
        return records.encode(array, meta, compress=compress, as_text=text)
    except UsageError as error:
        raise UsageError(f"{place.source.path}: {decode_key(place.key)!r} {error}") from None


class StoredRun(NamedTuple):
    """Records of one codec as they lie in an archive, each after its key."""

    keys: bytes
    """Each ends with a NUL."""
    hashes: np.ndarray
    entries: np.ndarray
    codec: Codec
    data: bytes


def _stored_run(chunk: Contents) -> StoredRun | None:
    """All of a chunk at once, if its records are small, alike, and stored under their own keys in one file."""
    if len(chunk) < _MIN_RUN or chunk.index.table.ranges is not None:
        return None
    if (described := chunk.describe_if_small()) is None:
        return None
    table, _, entries, codecs = described
    leads, codec = entries["key_distance"].astype(np.int64), codecs[entries["codec"][0]]
    alike = all((entries[field] == entries[field][0]).all() for field in ("file", "codec"))
    keyed = (leads == entries["key_nbytes"] + 1).all()
    small = entries["nbytes"].mean() < 4 * runs.SMALL
    source = chunk.reader.archives.open(int(entries["file"][0]))
    if not (alike and keyed and small and source.mapped and codec in runs.MATRICES and entries["cols"].all()):
        return None
    starts, stops = entries["offset"] - leads, entries["offset"] + entries["nbytes"]
    gaps = np.flatnonzero(starts[1:] != stops[:-1])
    spans = map(slice, starts[np.append(0, gaps + 1)].tolist(), stops[np.append(gaps, -1)].tolist())
    data = b"".join(map(source.ahead(0, 0)[0].__getitem__, spans))
    if len(data) != (sizes := stops - starts).sum():
        return None
    places, keys = np.cumsum(sizes) - sizes, table.packed_keys(chunk.selection.rows)
    stored_keys = Strings(data, places, leads - 1)
    sound = (Strings(data, places, leads + codec.head).checksums() == entries["header_crc"]).all()
    if not sound or stored_keys.packed() != keys:
        return None
    return StoredRun(keys, stored_keys.checksums(), entries, codec, data)


def archive_records(
    contents: Contents, compress: int | None, text: bool, dtype: Any = None
) -> Iterator[StoredRun | tuple[str, Layout, list[Any]]]:
    """Every record for an archive: its key and `archive_record`, or many small ones together."""
    unchanged = compress is None and not text and dtype is None and contents.normalizer is None
    for chunk in contents.chunks():
        if unchanged and (run := _stored_run(chunk)) is not None:
            yield run
            continue
        for key, place in chunk.places():
            yield key, *archive_record(place, compress, text, dtype)
