"""HTK parameter files (``HTKLib/HParm.c``), big-endian as a rule, little-endian from Merlin.

i32 samples, i32 period in units of 100 ns, i16 bytes a sample, u16 kind, then the values by row.
With ``_C`` the first four samples' worth of bytes are two float32 rows A and B, and a value is
``(i16 + B) / A``. With ``_K`` a u16 checksum ends the file; the scan checks it.
"""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from ..errors import Damage, Truncated, option
from ..storage.source import Buffer, Source, Spans
from .codec import Codec, Dense, Layout, need
from .listing import Hints, Listing, single_record

_HEAD = 12
_KINDS = "WAVEFORM LPC LPREFC LPCEPSTRA LPDELCEP IREFC MFCC FBANK MELSPEC USER DISCRETE PLP".split()  # noqa: SIM905
_QUALIFIERS = "ENDACZK0VT"
_COMPRESSED, _CHECKSUM = 0x400, 0x1000
_CHECKSUM_MODULUS = 36897
_INTEGER_KINDS = ("WAVEFORM", "IREFC", "DISCRETE")
_STEP = 1 << 20


def _fields(head: bytes, order: str) -> tuple[int, int, int, int]:
    return struct.unpack_from(order + "iihH", head)


def _base_kind(kind: int) -> str:
    return _KINDS[kind & 0x3F] if kind & 0x3F < len(_KINDS) else "ANON"


class _Described(Codec):
    """Any record with an HTK header. Its dtype is that of the decoded values, so its name has the byte order."""

    def __init__(self, name: str, dtype: str, head: int, ndim: int, inner: tuple[int, ...]) -> None:
        super().__init__(name, dtype, head, ndim, inner)
        self.order = "<" if name.endswith("-le") else ">"

    def meta(self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int) -> dict[str, Any]:
        _, period, _, kind = _fields(buffer[pos : pos + _HEAD], self.order)
        qualifiers = [letter for bit, letter in enumerate(_QUALIFIERS) if kind & 0x40 << bit]
        return {"period": period, "kind": "_".join([_base_kind(kind), *qualifiers])}


class Plain(_Described, Dense, family="htk"):
    """Values that are viewed where they lie."""


class Scaled(_Described, family="htk-scaled"):
    """`_C`: two rows of scales, then sixteen-bit codes."""

    def _scales(self, cols: int) -> int:
        return 8 * cols

    def spans(self, nbytes: int, rows: int, cols: int, start: int, stop: int) -> Spans | None:
        codes = _HEAD + self._scales(cols)
        return codes, codes + 2 * start * cols, 2 * (stop - start) * cols, 0, 1

    def decode(
        self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int, start: int, stop: int
    ) -> Any:
        first = pos + _HEAD + self._scales(cols) + 2 * start * cols
        values = np.ndarray((stop - start, cols), self.order + "i2", buffer, first).astype(np.float32)
        scale: Any = np.float32(32767)
        with np.errstate(all="ignore"):
            if self._scales(cols):
                stored = np.ndarray((2, cols), self.order + "f4", buffer, pos + _HEAD)
                scale, shift = stored.astype(np.float32)
                values += shift
            values /= scale
        return values


class Reflection(Scaled, family="htk-irefc"):
    """IREFC: sixteen-bit codes with one fixed scale."""

    def _scales(self, cols: int) -> int:
        return 0


def _expected_size(head: bytes, order: str) -> int | None:
    samples, period, width, kind = _fields(head, order)
    if samples < 0 or period <= 0 or width <= 0 or width % 2 or kind & 0x3F >= len(_KINDS):
        return None
    return _HEAD + samples * width + (2 if kind & _CHECKSUM else 0)


def sniff(head: bytes, size: int) -> bool:
    return len(head) >= _HEAD and any(_expected_size(head, order) == size for order in "><")


def _check_sum(source: Source, order: str) -> None:
    total, stop = 0, source.size - 2
    for at in range(_HEAD, stop, _STEP):
        words = np.frombuffer(source.read(at, min(stop, at + _STEP)), order + "u2").astype(">u2")
        total = (total << 8 * words.nbytes | int.from_bytes(words.tobytes())) % _CHECKSUM_MODULUS
    if struct.unpack(order + "H", source.read(stop, source.size)) != (total,):
        raise Damage("fails its HTK checksum; the file is damaged")


def _as_kaldi_reads(head: bytes, size: int) -> Layout | None:
    """Kaldi looks only at the counts, and ignores what follows the values."""
    rows, _, width, kind = _fields(head, ">")
    holds_floats = not (width % 4 or kind & _COMPRESSED or _base_kind(kind) in _INTEGER_KINDS)
    if holds_floats and rows >= 0 and width > 0 and _HEAD + rows * width <= size:
        return Layout(Plain.of("htk", ">f4", _HEAD, 2), size, rows, width // 4)
    return None


def _parse(source: Source, is_named: bool) -> Layout:
    need(0, _HEAD, source.size)
    head = source.peek(0, _HEAD)
    sizes = {order: _expected_size(head, order) for order in "><"}
    order = next((order for order, size in sizes.items() if size == source.size), None)
    if order is None:
        if (lenient := _as_kaldi_reads(head, source.size)) and is_named:
            return lenient
        if (size := sizes[">"]) and size > source.size and _fields(head, ">")[1] <= 1_000_000:
            raise Truncated(size, source.size)
        remedy = f"; {option('format', 'htk')} reads it as Kaldi would" if lenient else ""
        raise Damage(f"has no HTK header that fits its size (Sphinx's .mfc files are not read){remedy}")
    rows, _, width, kind = _fields(head, order)
    if kind & _CHECKSUM:
        _check_sum(source, order)
    base, suffix = _KINDS[kind & 0x3F], "-le" * (order == "<")
    if base == "IREFC":
        return Layout(Reflection.of("htk-irefc" + suffix, "<f4", _HEAD, 2), source.size, rows, width // 2)
    if base in ("WAVEFORM", "DISCRETE"):
        return Layout(Plain.of("htk" + suffix, order + "i2", _HEAD, 2), source.size, rows, width // 2)
    if rows < 4 if kind & _COMPRESSED else width % 4:
        raise Damage(f"has an HTK header that cannot be right: {rows} samples of {width} bytes")
    if kind & _COMPRESSED:
        codec = Scaled.of("htk-compressed" + suffix, "<f4", _HEAD, 2)
        return Layout(codec, source.size, rows - 4, width // 2)
    return Layout(Plain.of("htk" + suffix, order + "f4", _HEAD, 2), source.size, rows, width // 4)


def scan(source: Source, hints: Hints, listing: Listing) -> None:
    single_record(source, hints, listing, lambda: _parse(source, hints.is_named))
