"""The names of ``kaldiio.matio``, with its functions for one key or one record of an open file."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator, Mapping
from typing import IO, Any

import numpy as np
from numpy.typing import ArrayLike

from ..errors import Damage, Truncated, UsageError
from ..formats.codec import Layout
from ..formats.kaldi import records
from ..formats.kaldi.matrix import MARKER
from ..formats.listing import decode_key
from .files import check_endian, open_like_kaldi
from .loading import load_ark, load_mat, load_scp, load_scp_sequential, load_wav_scp
from .saving import save_ark, save_mat
from .utils import LazyLoader, default_encoding, open_or_fd, seekable

__all__ = [
    "LazyLoader",
    "SegmentsExtractor",
    "default_encoding",
    "load_ark",
    "load_mat",
    "load_scp",
    "load_scp_sequential",
    "load_wav_scp",
    "open_like_kaldi",
    "open_or_fd",
    "read_ascii_mat",
    "read_int32vector",
    "read_kaldi",
    "read_matrix_or_vector",
    "read_token",
    "save_ark",
    "save_mat",
    "seekable",
    "write_array",
    "write_array_ascii",
]

Value = np.ndarray | tuple[int, np.ndarray]
"""An array, or a rate and samples."""

_INT_VECTOR = MARKER + b"\4"
_TEXT_START = re.compile(rb"[\s\[0-9+.-]")
# A damaged size must not make us ask for more memory than the file has bytes.
_MAX_READ = 1 << 26


class SegmentsExtractor(Mapping[str, Value]):
    """The `segments` of the recordings in an scp."""

    def __init__(self, fname: Any, segments: Any = None, separator: str | None = None) -> None:
        self._segments = load_scp(fname, separator=separator, segments=segments)

    def __getitem__(self, key: str) -> Value:
        return self._segments[key]

    def __contains__(self, key: object) -> bool:
        return key in self._segments

    def __iter__(self) -> Iterator[str]:
        return iter(self._segments)

    def __len__(self) -> int:
        return len(self._segments)

    def generator(self) -> Iterator[tuple[str, Value]]:
        return iter(self.items())


def read_token(fd: IO[bytes]) -> str | None:
    """The text before the next space, which is passed over, or None if there is none."""
    token = bytearray()
    while (byte := fd.read(1)) not in (b" ", b""):
        token += byte
    return decode_key(bytes(token)) or None


def _filled(fd: IO[bytes], start: bytes, nbytes: int) -> bytes:
    pieces, count = [start], len(start)
    while count < nbytes:
        pieces.append(fd.read(min(nbytes - count, _MAX_READ)))
        if not pieces[-1]:
            raise Truncated(nbytes, count)
        count += len(pieces[-1])
    return b"".join(pieces)


def _text_record(fd: IO[bytes], start: bytes) -> bytes:
    lines = [start if start == b"\n" else start + fd.readline()]
    while b"[" in lines[0] and b"]" not in lines[-1]:
        lines.append(fd.readline())
        if not lines[-1]:
            raise Truncated
    return b"".join(lines)


def _next_record(fd: IO[bytes]) -> bytes:
    """The bytes of the record at the file's position. No more is read, as a pipe could not give it back."""
    data = _filled(fd, b"", 1)
    if _TEXT_START.match(data):
        return _text_record(fd, data)
    data = _filled(fd, data, len(_INT_VECTOR))
    if data == _INT_VECTOR:
        data = _filled(fd, data, 7)
        return _filled(fd, data, 7 + 5 * int.from_bytes(data[3:], "little"))
    while True:
        try:
            layout = records.parse(data, 0, len(data), data.startswith(MARKER), None, False)
        except Truncated as cut:
            data = _filled(fd, data, max(cut.needed or 0, len(data) + 1))
        else:
            if not isinstance(layout, Layout):
                raise Damage("is not a matrix, a vector or audio")
            return _filled(fd, data, layout.nbytes)


def _read(fd: IO[bytes], endian: str, return_size: bool) -> Any:
    check_endian(endian)
    offset = fd.tell() if seekable(fd) else 0
    try:
        data = _next_record(fd)
    except Damage as damage:
        raise damage.at(str(getattr(fd, "name", "the open file")), offset) from None
    ((_, value),) = load_ark(io.BytesIO(b"record " + data))
    return (value, len(data)) if return_size else value


def read_kaldi(
    fd: IO[bytes], endian: str = "<", audio_loader: str = "soundfile", load_kwargs: Any = None
) -> Any:
    """The record at the file's position, of whatever kind."""
    if audio_loader != "soundfile" or load_kwargs:
        raise UsageError(
            "audio is read as soundfile reads it by default; there are no other loaders or options"
        )
    return _read(fd, endian, False)


def read_matrix_or_vector(fd: IO[bytes], endian: str = "<", return_size: bool = False) -> Any:
    """The record at the file's position, and with `return_size` also the number of its bytes."""
    return _read(fd, endian, return_size)


read_int32vector = read_matrix_or_vector


def read_ascii_mat(fd: IO[bytes], return_size: bool = False) -> Any:
    return _read(fd, "<", return_size)


def write_array(
    fd: IO[bytes], array: ArrayLike, endian: str = "<", compression_method: int | None = None
) -> int:
    """Write one record with no key, and give its size."""
    return save_mat(fd, array, endian, compression_method)


def write_array_ascii(fd: IO[bytes], array: ArrayLike, digit: str = ".12g") -> int:
    """Write a matrix or vector as text, with `digit` as each number's format, and give its size."""
    values = np.asarray(array)
    if values.ndim not in (1, 2):
        raise UsageError(f"the array has the shape {values.shape}, and an archive holds matrices and vectors")
    rows = ["".join(f"{number:{digit}} " for number in row) for row in np.atleast_2d(values).tolist()]
    before_row = "\n  " if values.ndim == 2 else " "
    text = f" [{''.join(before_row + row for row in rows)}]\n".encode()
    fd.write(text)
    return len(text)
