"""A store's record as the bytes of an archive's: copied if its encoding stays, else encoded again."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..errors import UsageError
from ..formats.codec import Record
from ..formats.kaldi import matrix, records
from ..formats.listing import decode_key
from ..reading.place import Place, read

_ENCODABLE_TEXT = ("text-matrix", "text-vector", "text-ints")
_MATRICES = ("FM", "DM", "CM", "CM2", "CM3")


def keeps_encoding(place: Any, compress: int | None, text: bool) -> bool:
    """Whether the stored bytes are what is wanted. `compress` is a method, 0 for none, or None for as it is."""
    codec = place.codec
    if type(place) is not Place or (place.height, place.width) != (place.rows, place.cols):
        return False
    if not records.is_native(codec):
        return False
    if not codec.head:
        return text or codec.name not in _ENCODABLE_TEXT
    # A wave in a file of its own may be of unknown length, and Kaldi misreads its own empty CM.
    if text or (codec.name == "wave" and not place.offset) or (codec.name in _MATRICES and not place.cols):
        return False
    if compress is None or codec.name not in _MATRICES:
        return True
    if not compress:
        return not isinstance(codec, matrix.Compressed)
    token, fixed = matrix.method_of(compress, place.rows)
    return fixed is None and token.strip().decode() == codec.name


def stored_bytes(place: Place) -> tuple[Record, list[Any]]:
    data = place.stored()
    if not place.codec.head and not data.endswith(b"\n"):
        data += b"\n"
    return Record(place.codec, len(data), place.rows, place.cols), [data]


def array_of(place: Any, dtype: Any = None) -> np.ndarray:
    """The record as an array to encode. `dtype` applies to reals."""
    return read(place, 0, None, dtype if place.dtype.kind == "f" else None, None)


def archive_record(
    place: Any, compress: int | None, text: bool, dtype: Any = None
) -> tuple[Record, list[Any]]:
    if (dtype is None or place.dtype == dtype or place.dtype.kind != "f") and keeps_encoding(
        place, compress, text
    ):
        return stored_bytes(place)
    array, meta = array_of(place, dtype), place.meta()
    try:
        if place.codec.name.endswith(("pairs", "posterior")):
            raise UsageError(f"is a {place.codec.name} record, which can only be copied as it is")
        return records.encode(array, meta, compress=compress, as_text=text)
    except UsageError as error:
        raise UsageError(f"{place.source.path}: {decode_key(place.key)!r} {error}") from None
