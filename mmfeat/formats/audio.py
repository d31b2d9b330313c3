"""Audio: waves (Kaldi's ``feat/wave-reader.cc``), and every other file that libsndfile reads.

Samples are always on Kaldi's scale, that of 16-bit PCM, in the smallest of int16, float32 and float64 that
loses nothing. A 16-bit wave is viewed where it lies, and other PCM and float waves are rescaled here, so
that a slice reads only its own bytes. soundfile decodes the rest.

A program that writes a wave to a pipe cannot go back to state its size, so it leaves a placeholder. Such a
wave runs to the end of its file. In an archive it is refused, as it would swallow the records after it.
"""

from __future__ import annotations

import contextlib
import functools
import io
import re
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..errors import Damage, FormatError, Truncated, UsageError, option, require, warn
from ..storage.source import Buffer, Source, Spans
from . import raw
from .casting import exactly
from .codec import Codec, Dense, Encoded, Layout, need
from .listing import Hints, Listing

WAVE = rb"RIF[FX][\0-\xff]{4}WAVE"
EMBEDDED = "AUDIO"
"""kaldiio's tag for an audio file inside an archive, and the name of such a record's codec."""
MAX_HEADER = 1 << 20

_MAGIC = re.compile(
    WAVE + rb"|RF64....WAVE|riff\x2e\x91|fLaC[\0\x80]|OggS\0|ID3[\2-\4]\0|FORM....(?:AIF[FC]|8SVX|16SV)"
    rb"|NIST_1A\n|\.snd\0|dns\..\0|caff\x00\x01|Creative Voice File\x1a|(?: paf|fap )\0|PVF1\n\d"
    rb"|\x64\xa3[\1-\4]\0|\0[\1-\4]\xa3\x64|2BIT.{8}(?:\0\0|\xff\xff)|ALawSoundFile\*\*"
    rb"|\xff[\xe2\xe3\xf2-\xf5\xfa-\xfd][\x10-\xeb]",
    re.DOTALL,
)
_FULL_SCALE = 32768
_OGG_HEADER = 27
_USUAL_HEADER = struct.Struct("<4sI12sHHIIHH4sI")
_USUAL_CHUNKS = b"WAVEfmt \x10\0\0\0"
_PCM, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
# sox, lame, arecord and ffmpeg each have a placeholder of their own, near 2 GiB or 4 GiB.
_NEAR_2_GIB, _PAST_2_GIB, _NEAR_4_GIB = 0x7F000000, 0x80100000, 0xFFF00000
# sox scales its input's placeholder when it resamples or mixes, but never to less than this.
_LEAST_SCALED_PLACEHOLDER = 1 << 24
# Digital silence is FLAC's best case, at some thousands of samples a byte.
_MAX_SAMPLES_PER_BYTE = 1 << 14
# By libsndfile's subtype. Anything else has 24 bits or is lossy, and float32 holds it.
_AS_INT16 = re.compile(r"PCM_(16|S8|U8)|[UA]LAW|ALAC_16|GSM610|G72.*|.*DPCM.*")
_AS_FLOAT64 = ("PCM_32", "ALAC_32", "DOUBLE")
_STATED_SIZE = re.compile(r"^ *(?:SSND|BODY|data|Data Size|riff|Riff size) *: (\d+) \(should be (\d+)", re.M)

_new = tuple.__new__  # A named tuple's own constructor takes as long as the rest of a header.


class _WaveHeader(NamedTuple):
    """What a wave says before its samples. `start` is where they are, and `nbytes` their stated size."""

    order: str
    start: int
    nbytes: int
    riff_nbytes: int
    encoding: int
    channels: int
    rate: int
    bytes_per_second: int
    frame_nbytes: int
    bits: int

    @property
    def has_no_size(self) -> bool:
        return _is_placeholder(self.nbytes) or (not self.nbytes and self.riff_nbytes in (0, 0xFFFFFFFF))


def _is_placeholder(nbytes: int) -> bool:
    return _NEAR_2_GIB <= nbytes < _PAST_2_GIB or _NEAR_4_GIB <= nbytes < 1 << 32


def _file_start(buffer: Buffer, pos: int) -> int:
    """Where the audio file starts: after kaldiio's tag and length, if the record has them."""
    return pos + 6 + buffer[pos + 5] if buffer[pos : pos + 5] == b"AUDIO" else pos


def _read_header(buffer: Buffer, pos: int, end: int) -> _WaveHeader:
    start = _file_start(buffer, pos)
    if start + _USUAL_HEADER.size <= end:
        usual = _USUAL_HEADER.unpack_from(buffer, start)
        riff, riff_nbytes, chunks, encoding, channels, rate, speed, frame, bits, data, nbytes = usual
        if riff == b"RIFF" and chunks == _USUAL_CHUNKS and data == b"data":
            first = start + _USUAL_HEADER.size
            return _new(
                _WaveHeader, ("<", first, nbytes, riff_nbytes, encoding, channels, rate, speed, frame, bits)
            )
    order = ">" if buffer[start + 3] == ord("X") else "<"
    at, fields = start + 12, None
    while at - start < MAX_HEADER:
        need(pos, at - pos + 8, end)
        name, nbytes = struct.unpack_from(order + "4sI", buffer, at)
        at += 8
        if name == b"data" and fields:
            (riff_nbytes,) = struct.unpack_from(order + "I", buffer, start + 4)
            return _WaveHeader(order, at, nbytes, riff_nbytes, *fields)
        if name == b"fmt " and 16 <= nbytes < MAX_HEADER:
            need(pos, at - pos + nbytes, end)
            fields = struct.unpack_from(order + "HHIIHH", buffer, at)
            if fields[0] == _EXTENSIBLE and nbytes >= 26:
                fields = struct.unpack_from(order + "H", buffer, at + 24) + fields[1:]
        at += nbytes
        at += nbytes % 2 and at < end and not buffer[at]  # Not every writer adds the pad byte.
    raise Damage("is a wave with no fmt and data chunks in its first megabyte")


class _Audio(Codec):
    """Any audio record: (samples,), or (samples, channels) if there are several."""

    is_audio = True
    widths_vary = True
    fits_archive = True

    def __init__(self, name: str, dtype: str, head: int, ndim: int, inner: tuple[int, ...]) -> None:
        super().__init__(name, dtype, head, ndim, inner)
        self.is_embedded = name == EMBEDDED

    def meta(self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int) -> dict[str, Any]:
        return {"rate": _read_header(buffer, pos, pos + self.head).rate}


class Wave(_Audio, Dense, family="wave"):
    """A wave of 16-bit PCM."""


class RescaledWave(_Audio, family="wave-pcm"):
    """A wave of 8, 24 or 32-bit PCM, which becomes int16, float32 or float64."""

    def _sample_nbytes(self) -> int:
        return {2: 1, 4: 3, 8: 4}[self.dtype.itemsize]

    def _rescale(self, stored: np.ndarray, order: str) -> np.ndarray:
        """From a matrix of bytes with a row for each sample."""
        width = stored.shape[1]
        if width == 1:
            return (stored.astype(np.int16) - 128) << 8
        padded = np.zeros((len(stored), 4), np.uint8)
        padded[:, 4 - width :] = stored if order == "<" else stored[:, ::-1]
        return np.multiply(padded.view("<i4"), 1 / 65536, dtype=self.dtype)

    def spans(self, nbytes: int, rows: int, cols: int, start: int, stop: int) -> Spans | None:
        pitch = cols * self._sample_nbytes()
        return self.head, self.head + start * pitch, (stop - start) * pitch, 0, 1

    def decode(
        self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int, start: int, stop: int
    ) -> Any:
        width, order = self._sample_nbytes(), _read_header(buffer, pos, pos + self.head).order
        first = pos + self.head + start * cols * width
        stored = np.ndarray(((stop - start) * cols, width), np.uint8, buffer, first)
        return self._rescale(stored, order).reshape(self.shape(stop - start, cols))


class FloatWave(RescaledWave, family="wave-float"):
    """A wave of float32 or float64, whose full scale is 1."""

    def _sample_nbytes(self) -> int:
        return self.dtype.itemsize

    def _rescale(self, stored: np.ndarray, order: str) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.multiply(stored.view(order + self.dtype.char), _FULL_SCALE, dtype=self.dtype)


_WAVE_CODECS: dict[tuple[int, int], tuple[type[Codec], str]] = {
    (_PCM, 8): (RescaledWave, "<i2"),
    (_PCM, 16): (Wave, "{order}i2"),
    (_PCM, 24): (RescaledWave, "<f4"),
    (_PCM, 32): (RescaledWave, "<f8"),
    (_FLOAT, 32): (FloatWave, "<f4"),
    (_FLOAT, 64): (FloatWave, "<f8"),
}
"""By encoding and bits, the waves that need no libsndfile."""


@contextlib.contextmanager
def _opened(file: io.BytesIO) -> Iterator[Any]:
    """The file as a `soundfile.SoundFile`, whose errors become `Damage`."""
    try:
        with require("soundfile", "audio").SoundFile(file) as sound:
            yield sound
    except RuntimeError as error:
        cause = getattr(error, "error_string", error)
        if b"embedded-shorten" in file.getvalue()[:1024]:
            cause = "it is SPHERE compressed with shorten; read it through sph2pipe"
        raise Damage(
            f"is audio that is damaged or truncated, or that libsndfile cannot read: {cause}"
        ) from None


class Sound(_Audio, family="audio"):
    """Audio that libsndfile decodes, in a form that an archive can hold."""

    def decode(
        self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int, start: int, stop: int
    ) -> Any:
        with _opened(io.BytesIO(buffer[_file_start(buffer, pos) : pos + nbytes])) as sound:
            # After a seek, a lossy decoder gives other values than it does from the start.
            first = start if start < stop and sound.subtype.startswith(("PCM", "ULAW", "ALAW")) else 0
            if first:
                sound.seek(first)
            samples = sound.read(stop - first, self.dtype.name)[start - first :]
        if samples.shape != self.shape(stop - start, cols):
            raise Damage(f"has fewer than the {rows} samples that its header gives; it looks truncated")
        return samples * self.dtype.type(_FULL_SCALE) if self.dtype.kind == "f" else samples

    def meta_spans(self, nbytes: int, rows: int, cols: int) -> Spans | None:
        return None

    def meta(self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int) -> dict[str, Any]:
        with _opened(io.BytesIO(buffer[_file_start(buffer, pos) : pos + nbytes])) as sound:
            return {"rate": sound.samplerate}


class SoundFile(Sound, family="audio-file"):
    """Audio that libsndfile decodes, in a file of its own."""

    fits_archive = False


def as_kaldiio(codec: Codec, samples: np.ndarray) -> np.ndarray:
    """The samples as kaldiio gives them: as stored for a bare wave of 8 or 16 bits, else from -1 to 1."""
    if isinstance(codec, Wave) and not codec.is_embedded:
        return samples
    if isinstance(codec, RescaledWave) and not codec.is_embedded and samples.dtype.kind == "i":
        return ((samples >> 8) + 128).astype(np.uint8)
    return np.multiply(samples, 1 / _FULL_SCALE, dtype=np.float64)


def _count_mp3(sound: Any, file: io.BytesIO) -> int:
    """libsndfile estimates the length of an MP3 that states none, and never reads beyond its estimate."""
    count = 0
    while block := len(sound.read(1 << 20, "int16")):
        count += block
    rest = file.read()
    if rest and not rest.startswith((b"TAG", b"APETAGEX", b"LYRICS", b"ID3", b"\0")):
        raise Damage("is an MP3 of varying bit rate and no stated length; encode it to a file, not to a pipe")
    return count


def _has_last_page(ogg: bytes) -> bool:
    """Whether an Ogg file's pages are whole, up to one that is flagged as the end of its stream."""
    at, is_last = 0, False
    while ogg.startswith(b"OggS", at) and at + _OGG_HEADER <= len(ogg):
        is_last, sizes = bool(ogg[at + 5] & 4), ogg[at + _OGG_HEADER - 1]
        at += _OGG_HEADER + sizes + sum(ogg[at + _OGG_HEADER : at + _OGG_HEADER + sizes])
    return is_last and at <= len(ogg)


def _is_cut(sound: Any, data: bytes) -> bool:
    """libsndfile shortens most cut files to what is there, and tells only its log."""
    log = sound.extra_info
    sizes = [(int(stated), int(found)) for stated, found in _STATED_SIZE.findall(log)]
    counted = sound.format == "NIST" and re.search(rb"\nsample_count -i (\d{1,18})", data[:1024])
    return (
        any(stated > found + 1 and not _is_placeholder(stated) for stated, found in sizes)
        or bool(counted and int(counted[1]) > sound.frames)
        or (sound.format == "OGG" and not _has_last_page(data))
        or any(sign in log for sign in ("ended unexpectedly", "truncated file"))
    )


def _parse_sound(buffer: Buffer, pos: int, stop: int, name: str | None) -> tuple[Layout, bool]:
    """The layout, and whether the file is cut. With no `name` it is a file of its own, named by its format."""
    start = _file_start(buffer, pos)
    data = bytes(buffer[start:stop])
    with _opened(file := io.BytesIO(data)) as sound:
        rows, cols, subtype, is_cut = sound.frames, sound.channels, sound.subtype, _is_cut(sound, data)
        if sound.format == "MP3" and not re.search(rb"\0(?:Xing|Info)\0", data[:MAX_HEADER]):
            rows = _count_mp3(sound, file)
        has_no_size = not rows and ": 0 (should be" in sound.extra_info
        # On a pipe, sox writes these headers again among the samples, where it would have gone back.
        has_no_size |= sound.format in ("CAF", "W64") and data.count(data[:8]) > 1
        family, name = (Sound, name) if name else (SoundFile, sound.format.lower())
    if has_no_size or rows * cols > _MAX_SAMPLES_PER_BYTE * len(data):
        raise Damage("is audio of unknown or impossible length; encode it to a file, not to a pipe")
    dtype = "<i2" if _AS_INT16.fullmatch(subtype) else "<f8" if subtype in _AS_FLOAT64 else "<f4"
    return Layout(family.of(name, dtype, start - pos + 4, 1 + (cols > 1)), stop - pos, rows, cols), is_cut


@functools.lru_cache(64)
def _wave_codec(
    encoding: int, bits: int, order: str, name: str, head: int, has_channels: bool
) -> Codec | None:
    if (encoding, bits) not in _WAVE_CODECS:
        return None
    family, dtype = _WAVE_CODECS[encoding, bits]
    return family.of(name, dtype.format(order=order), head, 1 + has_channels)


def _wave_layout(header: _WaveHeader, pos: int, nbytes: int, name: str) -> Layout | None:
    """A record of the first `nbytes` of samples, or None if only libsndfile can read them."""
    channels, frame = header.channels, header.frame_nbytes
    codec = _wave_codec(header.encoding, header.bits, header.order, name, header.start - pos, channels > 1)
    if codec is None:
        return None
    if not channels or frame != channels * header.bits // 8 or nbytes % frame:
        raise Damage(f"is a wave whose {nbytes} bytes are no whole number of {channels}-channel frames")
    return _new(Layout, (codec, codec.head + nbytes, nbytes // frame, channels))


def _chunks_fill(buffer: Buffer, at: int, stop: int, order: str) -> bool:
    """Whether well-formed chunks fill the bytes from `at` to `stop`."""
    at += at < stop and not buffer[at]
    while at + 8 <= stop and bytes(buffer[at : at + 4]).replace(b" ", b"").isalnum():
        (size,) = struct.unpack_from(order + "I", buffer, at + 4)
        at += 8 + size + (size % 2 and at + 8 + size < stop)
    return at == stop


def parse_wave(buffer: Buffer, pos: int, end: int, final: bool) -> Layout:
    """Read the header of a wave that is a record of an archive."""
    header = _read_header(buffer, pos, end)
    if header.has_no_size:
        raise Damage(
            "is a wave of unknown length, which would swallow later records; "
            "list such waves in an scp, each as a file or a command"
        )
    stop, riff_stop = header.start + header.nbytes, pos + 8 + header.riff_nbytes
    if riff_stop > stop and not _is_placeholder(header.riff_nbytes):
        if riff_stop > end and not final:
            raise Truncated(riff_stop - pos, end - pos)
        if riff_stop <= end and _chunks_fill(buffer, stop, riff_stop, header.order):
            stop = riff_stop
    if layout := _wave_layout(header, pos, header.nbytes, "wave"):
        return layout if layout.nbytes == stop - pos else layout._replace(nbytes=stop - pos)
    need(pos, stop - pos, end)
    return _parse_sound(buffer, pos, stop, "wave")[0]


def _whole_wave(header: _WaveHeader, pos: int, stop: int, name: str) -> tuple[Layout | None, bool]:
    """The layout of a wave whose file ends at `stop`, and whether it has less than it states."""
    there = stop - header.start
    has_no_size = header.has_no_size or (not header.nbytes and header.riff_nbytes + 8 <= header.start - pos)
    is_cut = header.nbytes > there and not has_no_size
    nbytes = there - there % max(header.frame_nbytes, 1) if has_no_size or is_cut else header.nbytes
    return _wave_layout(header, pos, nbytes, name), is_cut


def parse_embedded(buffer: Buffer, pos: int, stop: int) -> Layout:
    """Read kaldiio's AUDIO record, which ends at `stop`."""
    layout, is_cut = None, False
    if re.match(WAVE, buffer[(start := _file_start(buffer, pos)) : min(stop, start + 12)]):
        layout, is_cut = _whole_wave(_read_header(buffer, pos, stop), pos, stop, EMBEDDED)
    if layout is None:
        layout, is_cut = _parse_sound(buffer, pos, stop, EMBEDDED)
    if is_cut:
        raise Damage("holds an audio file that is truncated")
    return layout._replace(nbytes=stop - pos)


def sniff(head: bytes, size: int) -> bool:
    # An MP3 may start with no more than three bytes of a pattern, which a count of rows could match.
    return bool(_MAGIC.match(head)) and not raw.sniff(head, size)


def _parse_file(source: Source) -> tuple[Layout, bool]:
    """The layout of an audio file, and whether it is cut."""
    size, head = source.size, source.peek(0, 4096)
    if not re.match(WAVE, head):
        return _parse_sound(source.peek(0, size), 0, size, None)
    try:
        header = _read_header(head, 0, len(head))
    except Truncated:
        head = source.peek(0, 2 * MAX_HEADER)
        header = _read_header(head, 0, len(head))
    layout, is_cut = _whole_wave(header, 0, size, "wave")
    layout = layout or _parse_sound(source.peek(0, size), 0, size, "wave")[0]
    is_command = source.path.endswith("|")
    if (is_command or source.is_pipe) and header.nbytes >= _LEAST_SCALED_PLACEHOLDER:
        return layout, False
    # A command's status tells whether its output is whole. The size in its header may be only an estimate.
    if is_command and is_cut:
        warn(f"{source.path}: the wave states {header.nbytes} bytes, and ends after {size - header.start}")
        return layout, False
    return layout, is_cut


def scan(source: Source, hints: Hints, listing: Listing) -> None:
    listing.uses_stem = True
    try:
        layout, is_cut = _parse_file(source)
        if layout.rows or not is_cut:
            listing.add_from(source, hints.stem, 0, layout)
    except Damage as damage:
        raise damage.at(source.path, 0, hints.stem) from None
    if is_cut:
        remedy = "" if hints.salvage else f" ({option('salvage', True)} keeps those samples)"
        raise FormatError(
            f"{source.path}: {hints.stem!r} ends after {layout.rows} samples, before its stated end; "
            f"the file looks truncated{remedy}"
        )


def encode_wave(value: object, rate: object) -> Encoded:
    samples = exactly(value, "<i2")
    channels = samples.shape[1] if samples.ndim == 2 else 1
    if samples.ndim not in (1, 2) or not 0 < channels < 1 << 10:
        raise UsageError(f"has the shape {samples.shape}, and a wave is (samples,) or (samples, channels)")
    is_number = isinstance(rate, int | float | np.integer | np.floating)
    hertz = float(rate) if is_number else 0.0  # type: ignore[arg-type]
    if not 0 < hertz * channels < 1 << 31 or not hertz.is_integer():
        raise UsageError(f"has rate={rate!r}, and a wave needs a whole number of samples a second")
    if samples.nbytes >= _NEAR_2_GIB:
        raise UsageError("is nearly 2 GiB or more, which readers take for a wave of unknown length")
    fields = (_PCM, channels, int(hertz), 2 * int(hertz) * channels, 2 * channels, 16)
    head = _USUAL_HEADER.pack(b"RIFF", 36 + samples.nbytes, _USUAL_CHUNKS, *fields, b"data", samples.nbytes)
    codec = Wave.of("wave", "<i2", len(head), 1 + (channels > 1))
    return Layout(codec, len(head) + samples.nbytes, len(samples), channels), [head, samples]


def encode_file(value: object, rate: int, **options: object) -> bytes:
    """An audio file for kaldiio's AUDIO record; `options` are soundfile's."""
    file = io.BytesIO()
    try:
        require("soundfile", "audio").write(file, value, rate, **options)
    except (RuntimeError, ValueError, TypeError) as error:
        raise UsageError(f"cannot be written by soundfile: {error}") from None
    return file.getvalue()
