"""A store's record as the bytes of an archive's: copied if its encoding stays, else encoded again."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..arriving import Arriving
from ..errors import UsageError, marked
from ..formats.codec import Codec, Encoded, Layout
from ..formats.kaldi import matrix, records
from ..formats.listing import encode_key
from ..formats.strings import Strings
from ..outputs import read_array
from ..record import Readable, Record
from ..runs import read_run
from ..store import Store

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


def keeps_encoding(record: Record, compress: int | None, text: bool) -> bool:
    """Whether the stored bytes are what is wanted. `compress` is a method, 0 for none, or None for as it is."""
    codec = record.codec
    if not codec.fits_archive:
        return False
    if codec.is_text:
        return text or codec.kind not in ("matrix", "vector", "ints")
    # A wave in a file of its own may be of unknown length, and Kaldi misreads its own empty CM.
    is_whole_file = not record.offset or record.key_distance > len(encode_key(record.key)) + 1
    if text or (codec.is_audio and is_whole_file) or (codec.kind == "matrix" and not record.cols):
        return False
    if compress is None or codec.kind != "matrix":
        return True
    if not compress:
        return not isinstance(codec, matrix.Compressed)
    token, fixed = matrix.method_of(compress, record.length)
    return fixed is None and matrix.MARKED[token] is codec


def array_of(record: Readable, dtype: DTypeLike | None = None) -> np.ndarray:
    """The record as an array to encode. `dtype` applies to reals."""
    return read_array(record, dtype=dtype if record.dtype.kind == "f" else None)


def archive_record(
    record: Readable, compress: int | None, text: bool, dtype: DTypeLike | None = None
) -> Encoded:
    stored = record.stored
    keeps_dtype = dtype is None or record.dtype == dtype or record.dtype.kind != "f"
    if record is stored and keeps_dtype and keeps_encoding(stored, compress, text):
        data = stored.stored_bytes()
        if stored.codec.is_text and not data.endswith(b"\n"):
            data += b"\n"
        return Layout(stored.codec, len(data), stored.length, stored.cols), [data]
    array, meta = array_of(record, dtype), record.meta()
    try:
        if stored.codec.kind in ("pairs", "real-pairs", "posterior"):
            raise UsageError(f"is a {stored.codec.name} record, which can only be copied as it is")
        return records.encode(array, meta, compress=compress, as_text=text)
    except UsageError as error:
        raise UsageError(f"{stored.source.path}: {record.key!r} {marked(error)}") from None


class StoredRun(NamedTuple):
    """Records of one codec as they lie in an archive, each after its key."""

    keys: bytes
    """Each ends with a NUL."""
    hashes: np.ndarray
    entries: np.ndarray
    codec: Codec
    data: bytes


def _stored_run(chunk: Store) -> StoredRun | None:
    """All of a chunk at once, if its records are small matrices or vectors of one codec."""
    run = read_run(chunk.locator, chunk.selection.rows)
    if run is None or run.first.codec.kind not in ("matrix", "vector") or not run.entries["cols"].all():
        return None
    distances = run.entries["key_distance"].astype(np.int64)
    starts, stops = run.positions - distances, run.positions + run.entries["nbytes"]
    gaps = np.flatnonzero(starts[1:] != stops[:-1])
    spans = map(slice, starts[np.append(0, gaps + 1)].tolist(), stops[np.append(gaps, -1)].tolist())
    keys = Strings(run.buffer, starts, distances - 1)
    data = b"".join(map(memoryview(run.buffer).__getitem__, spans))
    return StoredRun(keys.packed(), keys.checksums(), run.entries, run.first.codec, data)


def archive_records(
    store: Store | Arriving, compress: int | None, text: bool, dtype: DTypeLike | None = None
) -> Iterator[StoredRun | tuple[str, Layout, list[Any]]]:
    """Every record for an archive: its key and `archive_record`, or many small ones together."""

    def encoded(record: Readable) -> tuple[str, Layout, list[Any]]:
        return record.key, *archive_record(record, compress, text, dtype)

    if isinstance(store, Arriving):
        yield from store.read_each(encoded)
        return
    unchanged = compress is None and not text and dtype is None and not store.transforms
    for chunk in store.chunks():
        if unchanged and (run := _stored_run(chunk)) is not None:
            yield run
        else:
            yield from chunk.read_each(encoded)
