"""One record of an archive: telling from its first bytes what it is, and choosing how to write a value.

Besides Kaldi's own records, kaldiio writes ``NPY`` and ``AUDIO``: the tag, a byte k, a k-byte length, and a
whole npy or audio file. Its ``PKL`` records, lattices, FSTs, models and rarer objects are refused by name.
"""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from ...errors import Damage, Truncated, UsageError
from ...storage.source import NOTHING, Buffer, Source, Window
from .. import audio, npy
from ..casting import exactly, numeric
from ..codec import ColumnMajor, Dense, Encoded, Layout, need
from ..foreign import FST_MAGIC
from . import examples, matrix, sparse_matrix, tagged, text
from .kinds import WORD_KINDS, Readings

_UNMARKED = re.compile(
    rb"(?P<wave>%s)|(?P<npy>NPY[\1-\10])|(?P<audio>AUDIO[\1-\10])|(?P<flac>fLaC[\0\x80])|(?P<pickle>PKL\x80)|%s"
    % (audio.WAVE, FST_MAGIC)
)
_CUT_TAG = re.compile(rb"(?:\0|RI?|RIF(?:[FX][\0-\xff]{0,7})?|NP?|NPY|AU?|AUDI?|AUDIO|PK?|PKL)\Z")
_REFUSED = {
    b"<NnetExample>": "an nnet2 example",
    b"<DiscriminativeNnetExample>": "an nnet2 discriminative example",
    b"<Nnet3DiscriminativeEg>": "a discriminative example",
    b"<RnnlmExample>": "an RNNLM example",
    b"<Supervision>": "a bare chain supervision",
    b"FP ": "a packed matrix",
    b"DP ": "a packed matrix",
    b"\x14\x11\x22\x20": "a kaldi_native_io blob",
    b"ContextDependency": "a Kaldi decision tree",
    b"<": "a Kaldi model",
}
_FLOAT32 = np.dtype(np.float32)


class EmbeddedNpy(Dense, family="embedded-npy"):
    """An npy file in C order, after a tag that makes it a record of an archive."""

    fits_archive = True


class EmbeddedColumnMajor(ColumnMajor, family="embedded-fortran"):
    """The same in Fortran order."""

    fits_archive = True


def _embedded_npy(buffer: Buffer, pos: int, end: int, prefix: int) -> Layout:
    layout = npy.parse(buffer, pos, end, name="NPY", prefix=prefix)
    family = EmbeddedColumnMajor if isinstance(layout.codec, ColumnMajor) else EmbeddedNpy
    return layout._replace(codec=family.of(*layout.codec.spec[1:]))


def _marked(
    buffer: Buffer, pos: int, end: int, final: bool, kind: str | None, alone: bool
) -> Layout | Readings:
    """Any record that starts with the binary marker, other than a matrix or vector."""
    need(pos, 3, end)
    first = buffer[pos + 2]
    if first in (4, 8):
        if alone and first == 4 and end >= pos + 7:
            count = tagged.INT.unpack_from(buffer, pos + 2)[1]
            if not final:
                raise Truncated
            if count > 0 and end - pos == 7 + 4 * count:
                return Layout(tagged.PACKED_INTS, end - pos, count)
        return tagged.parse(buffer, pos, end, final, kind)
    start = buffer[pos + 2 : min(end, pos + 34)]
    if start.startswith((b"SV ", b"SM ")):
        return sparse_matrix.parse(buffer, pos, end, 2)
    if start.startswith(examples.OPENINGS):
        return examples.parse(buffer, pos, end)
    if start.startswith(npy.MAGIC):
        return _embedded_npy(buffer, pos, end, 2)
    if len(start) < 32 and not final:
        raise Truncated
    # At the end of a file, F is a whole bool but also a cut FM. Only earlier bools make it the former.
    cut = start in (b"F", b"FM", b"FV") and kind != "bool"
    if first in b"TF" and not cut and not start.startswith(b"FP "):
        return Layout(tagged.BOOL, 3)
    if any(token.startswith(start) for token in (*matrix.MARKED, *examples.OPENINGS, b"SV ", b"SM ")):
        raise Truncated
    for token, what in _REFUSED.items():
        if start.startswith(token):
            raise Damage(f"is {what}, which mmfeat does not read (it starts {start[:24]!r})")
    raise Damage(f"is of an unknown kind: after the binary marker comes {start[:8]!r}")


def _embedded(tag: bytes, buffer: Buffer, pos: int, end: int) -> Layout:
    """kaldiio's NPY or AUDIO record."""
    at = pos + len(tag) + 1
    start = at + buffer[at - 1]
    need(pos, start - pos, end)
    stop = start + int.from_bytes(buffer[at:start], "little")
    if tag == b"AUDIO":
        need(pos, stop - pos, end)
        return audio.parse_embedded(buffer, pos, stop)
    layout = _embedded_npy(buffer, pos, end, start - pos)
    if layout.nbytes != stop - pos:
        raise Damage(f"has a length of {stop - start} bytes that does not fit its content")
    return layout


def _unmarked(found: re.Match[bytes], buffer: Buffer, pos: int, end: int, final: bool) -> Layout:
    """Any binary record that does not start with the binary marker."""
    match found.lastgroup:
        case "wave":
            return audio.parse_wave(buffer, pos, end, final)
        case "npy" | "audio":
            return _embedded(found[0][:-1], buffer, pos, end)
        case "flac":
            raise Damage("is bare FLAC, whose end cannot be found inside an archive")
        case "pickle":
            raise Damage("is a pickle, which mmfeat never loads because that would run code")
    what = "a lattice" if b"lattice" in buffer[pos : pos + 48] else "an FST"
    raise Damage(f"is {what}, which mmfeat does not read")


def parse(
    buffer: Buffer, pos: int, end: int, final: bool, kind: str | None, alone: bool
) -> Layout | Readings:
    """Describe the record at `pos`, without reading values that its header accounts for.

    Unless `final`, more bytes may follow `end`. A record that is `alone` has a file to itself.
    """
    start = buffer[pos : pos + 5]
    if start[:2] == matrix.MARKER:
        if (codec := matrix.MARKED.get(start[2:])) is None or kind == "bool":
            return _marked(buffer, pos, end, final, kind, alone)
        layout = matrix.parse(codec, buffer, pos, end)
        if not layout.cols and not final:
            need(pos, codec.head + 4, end)  # An empty compressed matrix may have four bytes more.
        return layout
    if kind in WORD_KINDS:
        return text.parse_words(buffer, pos, end, final)
    if found := _UNMARKED.match(buffer, pos, end):
        return _unmarked(found, buffer, pos, end, final)
    if _CUT_TAG.match(buffer, pos, end):
        # After other lines, a last one such as "utt9 N" may just lack its newline.
        is_line = buffer[end - 1] == 10 or (
            start.isalpha() and buffer.rfind(b"\n", max(0, pos - 256), pos) >= 0
        )
        if not (final and is_line):
            raise Truncated
    return text.parse(buffer, pos, end, final, kind)


def parse_at(
    source: Source,
    offset: int,
    kind: str | None,
    *,
    alone: bool = False,
    keep: int = 0,
    held: Window = NOTHING,
) -> Layout | Readings:
    """`parse`, fetching as many bytes as it needs beyond those `held`.

    The `keep` bytes before `offset` stay in the source's window.
    """
    buffer, base = held
    if not base <= offset < base + len(buffer):
        buffer, base = source.ahead(offset - keep, keep + source.first_read)
    while True:
        end = len(buffer)
        final = base + end >= source.size
        try:
            return parse(buffer, offset - base, end, final, kind, alone)
        except Truncated as cut:
            if final:
                raise
            wanted = max(cut.needed or 2 * (base + end - offset), base + end - offset + 1)
        buffer, base = source.ahead(offset - keep, keep + wanted)


def _embed(tag: bytes, pieces: list[Any], nbytes: int) -> Encoded:
    length = nbytes.to_bytes(max(1, (nbytes.bit_length() + 7) // 8), "little")
    first = tag + bytes([len(length)]) + length + pieces[0]
    return _embedded(tag, first, 0, len(first)), [first, *pieces[1:]]


def encode_npy(value: object) -> Encoded:
    layout, pieces = npy.encode(value, {})
    return _embed(b"NPY", pieces, layout.nbytes)


def encode_audio(value: object, rate: int, **options: object) -> Encoded:
    file = audio.encode_file(value, rate, **options)
    return _embed(b"AUDIO", [file], len(file))


def encode(
    value: object, meta: dict[str, Any], *, compress: int | None = None, as_text: bool = False
) -> Encoded:
    """A wave if `meta` has a rate, else a matrix, a vector or an int vector, by rank and dtype."""
    if type(value) is np.ndarray and value.dtype is _FLOAT32 and not (meta or compress or as_text):
        if 0 < value.ndim < 3 and value.size < 1 << 31:
            return matrix.encode_plain(value)
    if "rate" in meta:
        if as_text:
            raise UsageError("is a wave, which has no text form")
        return audio.encode_wave(value, meta["rate"])
    array = numeric(value)
    if array.ndim not in (1, 2) or max(array.shape) >= 1 << 31:
        raise UsageError(f"has the shape {array.shape}, and an archive holds matrices and vectors")
    if array.ndim == 2 and compress:
        return matrix.encode_compressed(array, compress)
    if array.ndim == 1 and array.dtype.kind != "f":
        array = exactly(array, "<i4")
    else:
        array = exactly(array, np.float64 if np.result_type(array, np.float32).itemsize > 4 else np.float32)
    if as_text:
        return text.encode(array)
    return tagged.encode_ints(array) if array.dtype.kind == "i" else matrix.encode_plain(array)
