"""kaldiio's readers."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Generator, Iterator, Mapping
from typing import Any, Self

import numpy as np

from ..errors import FormatError, MissingKeyError, UsageError
from ..formats import audio
from ..formats.kaldi import text
from ..formats.listing import encode_key
from ..options import Options, make_options
from ..reading.archives import open_target
from ..reading.contents import Contents
from ..reading.locations import kept_source, place_at
from ..reading.opening import open_with
from ..reading.place import owned
from ..reading.streaming import for_one_pass, from_archive, is_stream, values_of
from ..storage.version import Version
from .files import check_endian, open_like_kaldi, parse_specifier

# As extract-segments does, clip an end that is up to so many seconds late.
_MAX_OVERSHOOT = 0.5


def _as_kaldiio(record: Any, value: Any) -> Any:
    codec = record.codec
    if codec.is_audio:
        return record.meta()["rate"], audio.as_kaldiio(codec, owned(value))
    if (
        codec is text.VECTOR
        and (ints := text.whole_numbers(record.stored())) is not None
        and len(ints) == len(value)
    ):
        return ints
    return np.array([value]) if codec in (text.INT, text.REAL_SCALAR) else owned(value)


def _value(record: Any) -> Any:
    return record.own() if record.codec.is_bare else _as_kaldiio(record, record.own())


def load_mat(
    ark_name: Any, endian: str = "<", fd_dict: Any = None, *, allow_pipes: bool | None = None
) -> Any:
    """Read ``a.mat``, ``a.ark:123`` or ``a.ark:123[0:9]``. Archives stay open without `fd_dict`."""
    check_endian(endian)
    return _value(place_at(os.fspath(ark_name).strip(), None, allow_pipes))


def load_ark(fname: Any, endian: str = "<") -> Iterator[tuple[str, Any]]:
    """Yield `(key, value)` from an archive's path or open file."""
    check_endian(endian)
    if (
        isinstance(fname, str)
        and os.path.isfile(fname)
        and not fname.endswith(("|", ".gz"))
        and (kept := kept_source(fname)).mapped
    ):
        return from_archive(kept, make_options(), _value)
    source = "ark:" + fname if isinstance(fname, str) and not os.path.exists(fname) else fname
    return values_of(source, make_options(), _value)


def _scp_text(fname: Any, separator: str | None) -> bytes:
    """The lines of an scp that is not a plain file, or has its own separator, as a plain scp's."""
    with open_like_kaldi(fname, "rb") as file:
        content = file.read()
    lines = encode_key(content) if isinstance(content, str) else content
    if separator is None:
        return lines
    pairs = [line.partition(encode_key(separator)) for line in lines.splitlines() if line.strip()]
    if odd := [key for key, found, _ in pairs if not found or len(key.split()) != 1]:
        raise FormatError(f"{fname}: the line {odd[0][:80]!r} is not one word, {separator!r} and a location")
    return b"".join(b"%s %s\n" % (key, location) for key, _, location in pairs)


class _Table:
    """An scp's store. One that is not a plain file lives in a temporary copy, and pickles as its text."""

    def __init__(self, source: Contents | bytes, options: Any) -> None:
        self._arguments = source, options
        if isinstance(source, bytes):
            with tempfile.TemporaryDirectory(prefix="mmfeat-") as folder:
                with open(path := os.path.join(folder, "given.scp"), "wb") as copy:
                    copy.write(source)
                source = open_with(f"scp:{path}", options._replace(index_dir=folder))
        self.contents = source

    def __reduce__(self) -> tuple[Any, ...]:
        return _Table, self._arguments


def _kept(path: str, version: Version | None, options: Options) -> Any:
    """Programs for kaldiio begin a new pass each epoch, which should not have to map every page again."""
    plain = version is None and options.io == "mmap" and options.raw is None and not options.salvage
    return kept_source(path) if plain and not path.endswith("|") else open_target(path, version, options)


def _open_table(fname: Any, separator: str | None, in_order: bool = False, **given: Any) -> _Table:
    options = make_options(**given)
    options = for_one_pass(options) if in_order else options
    if separator is not None or is_stream(fname):
        return _Table(_scp_text(fname, separator), options)
    path = os.fspath(fname)
    contents = open_with(path if path.endswith(".scp") else f"scp:{path}", options)
    if in_order:
        contents.reader.archives.opener = _kept
    return _Table(contents, options)


class _Loader(Mapping[str, Any]):
    def __init__(self, table: _Table) -> None:
        self._table = table
        self._keys = table.contents

    def __getitem__(self, key: str) -> Any:
        return self._table.contents.value(key, _value, None)

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Loader, (self._table,)

    def in_order(self) -> Iterator[tuple[str, Any]]:
        return self._table.contents.items(_value)


class _SegmentLoader(_Loader):
    def __init__(self, table: _Table, segments: Contents) -> None:
        super().__init__(table)
        self._keys = segments
        self._last: tuple[str, Any] = ("", None)

    def __reduce__(self) -> tuple[Any, ...]:
        return _SegmentLoader, (self._table, self._keys)

    def __getitem__(self, key: str) -> Any:
        where = f"{self._keys.anchor}: the segment {key!r}"
        try:
            recording, begin, end, *channel = self._keys.value(key)
            begin, end, channel = float(begin), float(end), [int(number) for number in channel]
        except ValueError:
            raise FormatError(f"{where} is not 'key recording start end [channel]'") from None
        # Neighbouring segments share a recording, which may be the output of a slow command.
        name, place = self._last
        if name != recording:
            if recording not in self._table.contents:
                raise MissingKeyError(f"{where} is of the recording {recording!r}, which the scp lacks")
            self._last = _, place = recording, self._table.contents.place(recording)
        if not (rate := place.meta().get("rate")):
            raise UsageError(f"{where} is of {recording!r}, which is not audio")
        seconds = place.height / rate
        end = seconds if end == -1 else end
        if (
            not 0 <= begin <= min(end, seconds)
            or not end <= seconds + _MAX_OVERSHOOT
            or not all(0 <= c < place.width for c in channel)
        ):
            raise FormatError(
                f"{where} lies outside its recording of {seconds:g} s and {place.width} channels"
            )
        samples = place.values(int(begin * rate + 0.5), min(place.height, int(end * rate + 0.5)))
        return _as_kaldiio(place, samples[:, channel[0]] if channel and samples.ndim > 1 else samples)

    def in_order(self) -> Iterator[tuple[str, Any]]:
        return iter(self.items())


def _loader(fname: Any, separator: str | None, segments: Any, **given: Any) -> _Loader:
    table = _open_table(fname, separator, **given)
    return (
        _Loader(table)
        if segments is None
        else _SegmentLoader(table, open_with(segments, make_options(format="tokens")))
    )


def load_scp(
    fname: Any,
    endian: str = "<",
    separator: str | None = None,
    segments: Any = None,
    max_cache_fd: int = 0,
    **options: Any,
) -> Mapping[str, Any]:
    """A lazy mapping of an scp, or of `segments` cut from its recordings.

    No descriptors are held, so `max_cache_fd` has nothing to limit. `options` are those of `mmfeat.open`.
    """
    check_endian(endian)
    return _loader(fname, separator, segments, **options)


def load_scp_sequential(
    fname: Any, endian: str = "<", separator: str | None = None, segments: Any = None, **options: Any
) -> Iterator[tuple[str, Any]]:
    """Yield `(key, value)` in the order of the scp, or of `segments`."""
    check_endian(endian)
    return _loader(fname, separator, segments, in_order=True, **options).in_order()


def load_wav_scp(
    fname: Any, segments: Any = None, separator: str | None = None, **options: Any
) -> Mapping[str, Any]:
    return _loader(fname, separator, segments, **options)


class ReadHelper:
    """Iterates over ``ark:...`` or ``scp:...``. `options` are those of `mmfeat.open`."""

    def __init__(self, wspecifier: str, segments: Any = None, **options: Any) -> None:
        parsed = parse_specifier(wspecifier)
        if (parsed["ark"] and parsed["scp"]) or (segments is not None and not parsed["scp"]):
            raise UsageError(f"{wspecifier!r}: read either an ark or an scp, and segments only from an scp")
        if parsed["scp"] and parsed["p"]:
            raise UsageError(
                f"{wspecifier!r}: 'p' would skip unreadable lines silently; mmfeat verify lists them"
            )
        if parsed["scp"]:
            self._items = load_scp_sequential(parsed["scp"], segments=segments, **options)
        else:
            self._items = values_of(wspecifier, make_options(**options), _value)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return self._items

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if isinstance(self._items, Generator):
            self._items.close()
