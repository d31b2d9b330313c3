"""Waves (``feat/wave-reader.cc``) and the audio files that kaldiio embeds.

A wave record is a whole RIFF or big-endian RIFX file. Samples of 8, 16 or 32 bits are viewed where they lie.
Anything else, FLAC included, is decoded by soundfile. In an archive, a wave of unknown length is refused:
it would swallow the records after it.
"""

from __future__ import annotations

import io
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import Damage, Truncated, UsageError, require
from ...storage.source import Buffer, Spans
from ..casting import exactly
from ..codec import Codec, Dense, Encoded, Layout, need

MAX_HEADER = 1 << 20
_USUAL = struct.Struct("<4sI12sHHIIHH4sI")
_USUAL_CHUNKS = b"WAVEfmt \x10\0\0\0"
_NUMBER = int | float | np.number
_UNKNOWN_SIZES = (0xFFFFFFFF, 0x7FFFF000)
_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_VIEWABLE = {(_PCM, 8): "u1", (_PCM, 16): "i2", (_PCM, 32): "i4", (_FLOAT, 32): "f4", (_FLOAT, 64): "f8"}
_DECODED_AS = {"PCM_16": "i2", "PCM_S8": "i2", "PCM_U8": "i2", "PCM_24": "i4", "PCM_32": "i4", "DOUBLE": "f8"}
# Digital silence is FLAC's best case, at some thousands of samples a byte.
_MAX_SAMPLES_PER_BYTE = 1 << 14


def _payload_start(name: str, buffer: Buffer, pos: int) -> int:
    """Where the audio file starts: after kaldiio's tag and length, if the record has them."""
    return pos + 6 + buffer[pos + 5] if name == "AUDIO" else pos


def _chunks(buffer: Buffer, start: int, end: int) -> tuple[str, Sequence[int], int, int]:
    """Walk to the samples: the byte order, the fmt fields, the samples' position and their stated size."""
    if start + _USUAL.size <= end:
        riff, _, chunks, *usual, data, size = _USUAL.unpack_from(buffer, start)
        if riff == b"RIFF" and chunks == _USUAL_CHUNKS and data == b"data":
            return "<", usual, start + _USUAL.size, size
    order = ">" if buffer[start + 3] == ord("X") else "<"
    at, fields = start + 12, None
    while at - start < MAX_HEADER:
        need(start, at - start + 8, end)
        name, size = struct.unpack_from(order + "4sI", buffer, at)
        at += 8
        if name == b"data" and fields:
            return order, fields, at, size
        if name == b"fmt " and 16 <= size < MAX_HEADER:
            need(start, at - start + size, end)
            fields = struct.unpack_from(order + "HHIIHH", buffer, at)
            if fields[0] == _EXTENSIBLE and size >= 26:
                fields = struct.unpack_from(order + "H", buffer, at + 24) + fields[1:]
        at += size
        at += size % 2 and at < end and not buffer[at]  # Not every writer adds the pad byte.
    raise Damage("is a wave with no fmt and data chunks in its first megabyte")


class Wave(Dense, family="wave"):
    """A wave whose samples are viewed where they lie."""

    is_audio = True
    widths_vary = True
    fits_archive = True

    def meta(self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int) -> dict[str, Any]:
        return {"rate": _chunks(buffer, _payload_start(self.name, buffer, pos), pos + self.head)[1][2]}


_WRITTEN = [Wave.of("wave", "<i2", _USUAL.size, ndim) for ndim in (1, 2)]


def _open_sound(data: bytes) -> Any:
    soundfile = require("soundfile", "audio")
    try:
        return soundfile.SoundFile(io.BytesIO(data))
    except RuntimeError as error:
        raise Damage(
            f"is audio that libsndfile cannot read: {getattr(error, 'error_string', error)}"
        ) from None


class SoundFile(Codec, family="audio"):
    """An audio file that libsndfile decodes."""

    is_audio = True
    widths_vary = True

    def __init__(self, name: str, dtype: str, head: int, ndim: int, inner: tuple[int, ...]) -> None:
        super().__init__(name, dtype, head, ndim, inner)
        self.fits_archive = name != "flac"

    def _open(self, buffer: Buffer, pos: int, nbytes: int) -> Any:
        return _open_sound(buffer[_payload_start(self.name, buffer, pos) : pos + nbytes])

    def decode(
        self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int, start: int, stop: int
    ) -> Any:
        with self._open(buffer, pos, nbytes) as sound:
            try:
                if 0 < start < stop:
                    sound.seek(start)
                samples = sound.read(stop - start, self.dtype.name)
            except RuntimeError as error:
                raise Damage(f"is damaged audio: {error}") from None
        if samples.shape != self.shape(stop - start, cols):
            raise Damage(f"has fewer than the {rows} samples that its header gives; it looks truncated")
        return samples

    def meta_spans(self, nbytes: int, rows: int, cols: int) -> Spans | None:
        return None

    def meta(self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int) -> dict[str, Any]:
        with self._open(buffer, pos, nbytes) as sound:
            return {"rate": sound.samplerate}


def as_kaldiio(codec: Codec, samples: np.ndarray) -> np.ndarray:
    """The samples of an audio record as kaldiio gives them."""
    if codec.name == "wave":
        return samples
    # kaldiio reads these through soundfile, which scales integers to the range from -1 to 1.
    full_scale = 1 if samples.dtype.kind == "f" else 1 << 8 * samples.itemsize - 1
    scaled = np.multiply(np.asarray(samples), 1 / full_scale, dtype=np.float64)
    return scaled - 1 if samples.dtype.kind == "u" else scaled


def parse_encoded(buffer: Buffer, pos: int, stop: int, name: str) -> Layout:
    start = _payload_start(name, buffer, pos)
    with _open_sound(buffer[start:stop]) as sound:
        rows, cols, dtype = sound.frames, sound.channels, _DECODED_AS.get(sound.subtype, "f4")
    if rows * cols > _MAX_SAMPLES_PER_BYTE * (stop - start):
        raise Damage("is audio of unknown or impossible length; encode it to a file rather than to a pipe")
    return Layout(SoundFile.of(name, "<" + dtype, start - pos + 4, 1 + (cols > 1)), stop - pos, rows, cols)


def _after_chunks(buffer: Buffer, at: int, stop: int, order: str) -> int:
    """`stop` if well-formed chunks fill the bytes from `at` to there, else `at`."""
    cursor = at + (at < stop and not buffer[at])
    while cursor + 8 <= stop and bytes(buffer[cursor : cursor + 4]).replace(b" ", b"").isalnum():
        size = struct.unpack_from(order + "I", buffer, cursor + 4)[0]
        cursor += 8 + size + (size % 2 and cursor + 8 + size < stop)
    return stop if cursor == stop else at


def parse_wave(buffer: Buffer, pos: int, end: int, final: bool, *, alone: bool, name: str = "wave") -> Layout:
    """Read a wave's header. If it is `alone`, all the bytes up to the end are its own."""
    start = _payload_start(name, buffer, pos)
    order, (tag, channels, _, _, frame, bits), samples, size = _chunks(buffer, start, end)
    riff = struct.unpack_from(order + "I", buffer, start + 4)[0]
    if (
        size in _UNKNOWN_SIZES
        or riff in (0, 0xFFFFFFFF)
        or (alone and not size and start + 8 + riff <= samples)
    ):
        if not alone:
            raise Damage(
                "is a wave of unknown length, which would swallow later records; rewrite it with wav-copy"
            )
        if not final:
            raise Truncated
        if size in (0, *_UNKNOWN_SIZES):
            size = end - samples
    stop = samples + size
    if not alone and start + 8 + riff > stop:
        if start + 8 + riff <= end:
            stop = _after_chunks(buffer, stop, start + 8 + riff, order)
        elif not final:
            raise Truncated(start + 8 + riff - pos, end - pos)
    dtype = _VIEWABLE.get((tag, bits))
    if dtype is None:
        need(pos, stop - pos, end)
        return parse_encoded(buffer, pos, stop, name)
    if not channels or frame != channels * bits // 8 or size % frame:
        raise Damage(f"is a wave whose {size} bytes are no whole number of {channels}-channel frames")
    codec = Wave.of(name, order + dtype, samples - pos, 1 + (channels > 1))
    return Layout(codec, stop - pos, size // frame, channels)


def encode_wave(value: Any, rate: Any) -> Encoded:
    samples = exactly(value, _WRITTEN[0].dtype)
    channels = samples.shape[1] if samples.ndim == 2 else 1
    if samples.ndim not in (1, 2) or not 0 < channels < 1 << 10:
        raise UsageError(f"has the shape {samples.shape}, and a wave is (samples,) or (samples, channels)")
    if not isinstance(rate, _NUMBER) or not 0 < rate * channels < 1 << 31 or rate != int(rate):
        raise UsageError(f"has rate={rate!r}, and a wave needs a whole number of samples a second")
    if samples.nbytes >= _UNKNOWN_SIZES[1]:
        raise UsageError("is longer than the 2 GiB that Kaldi reads of a wave")
    fields = (_PCM, channels, int(rate), 2 * int(rate) * channels, 2 * channels, 16)
    head = _USUAL.pack(b"RIFF", 36 + samples.nbytes, _USUAL_CHUNKS, *fields, b"data", samples.nbytes)
    codec = _WRITTEN[channels > 1]
    return Layout(codec, len(head) + samples.nbytes, len(samples), channels), [head, samples]


def encode_file(value: Any, rate: int, **options: Any) -> bytes:
    """An audio file for kaldiio's AUDIO record; `options` are soundfile's."""
    file = io.BytesIO()
    try:
        require("soundfile", "audio").write(file, value, rate, **options)
    except (RuntimeError, ValueError, TypeError) as error:
        raise UsageError(f"cannot be written by soundfile: {error}") from None
    return file.getvalue()
