"""kaldiio's readers."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from ..errors import FormatError, UsageError
from ..formats import audio
from ..formats.kaldi import text
from ..formats.kaldi.kinds import WORD_KINDS
from ..formats.listing import encode_key
from ..locations import read_at
from ..opening import open_temporary, open_with, segmented
from ..options import make_options
from ..record import Readable, Record, Value
from ..store import Store
from ..streaming import for_one_pass, given_name, is_stream, values_of
from .files import check_endian, open_like_kaldi, parse_specifier
from .utils import seekable


def _as_kaldiio(stored: Record, value: Value) -> Value:
    codec = stored.codec
    if codec.is_audio:
        return stored.meta()["rate"], audio.as_kaldiio(codec, value)
    if codec.kind in WORD_KINDS:
        raise FormatError(
            f"{stored.source.path}: {stored.key!r} at byte {stored.offset} is followed by words, not by an array; "
            "the file is no archive (mmfeat.open reads tables of words)"
        )
    if codec is text.VECTOR:
        if (ints := text.whole_numbers(stored.stored_bytes())) is not None and len(ints) == len(value):
            return ints
    return np.array([value]) if codec.kind in ("int", "real") else value


def _value(record: Readable) -> Value:
    value, stored = record.read(0, record.length, True), record.stored
    return _as_kaldiio(stored, value) if stored.codec.is_audio or stored.codec.is_text else value


def load_mat(
    ark_name: Any, endian: str = "<", fd_dict: Any = None, *, allow_pipes: bool | None = None
) -> Any:
    """Read ``a.mat``, ``a.ark:123`` or ``a.ark:123[0:9]``. Archives stay open without `fd_dict`."""
    check_endian(endian)
    return read_at(os.fspath(ark_name).strip(), _value, None, allow_pipes)


def load_ark(fname: Any, endian: str = "<") -> Iterator[tuple[str, Any]]:
    """Yield `(key, value)` from an archive's path or open file."""
    check_endian(endian)
    if seekable(fname):
        return _from_position(fname)
    source = "ark:" + fname if isinstance(fname, str) and not os.path.exists(fname) else fname
    return values_of(source, make_options(), _value)


def _from_position(file: IO[bytes]) -> Iterator[tuple[str, Any]]:
    """We read ahead, so a caller who stops early must get the file back where the last record ended."""
    start = end = left_at = file.tell()

    def value(record: Readable) -> Value:
        nonlocal end, left_at
        end, left_at = start + record.stored.offset + record.stored.nbytes, file.tell()
        return _value(record)

    try:
        yield from values_of(file, make_options(), value, may_stack=False)
    except GeneratorExit:
        if not file.closed and file.tell() == left_at:  # Unless the caller has moved it since.
            file.seek(end)
        raise


def _text_of(fname: Any) -> bytes:
    with open_like_kaldi(fname, "rb") as file:
        content = file.read()
    return encode_key(content) if isinstance(content, str) else content


def _scp_text(fname: Any, separator: str | None) -> bytes:
    """The lines of an scp that is not a plain file, or has its own separator, as a plain scp's."""
    lines = _text_of(fname)
    if separator is None:
        return lines
    pairs = [line.partition(encode_key(separator)) for line in lines.splitlines() if line.strip()]
    if odd := [key for key, found, _ in pairs if not found or len(key.split()) != 1]:
        raise FormatError(f"{fname}: the line {odd[0][:80]!r} is not one word, {separator!r} and a location")
    return b"".join(b"%s %s\n" % (key, location) for key, _, location in pairs)


class _Table:
    """An scp or segments. One that is not a plain file is read from a temporary copy, and pickles as its text."""

    def __init__(self, source: Store | bytes, options: Any, specifier: str = "", origin: str = "") -> None:
        self._arguments = source, options, specifier, origin
        if isinstance(source, bytes):
            content = source
            source = open_temporary(
                origin, "given", lambda path: Path(path).write_bytes(content), options, specifier
            )
        self.store = source

    def __reduce__(self) -> tuple[Any, ...]:
        return _Table, self._arguments


def _open_table(
    fname: Any, separator: str | None, in_order: bool = False, permissive: bool = False, **given: Any
) -> _Table:
    options = make_options(**given)
    options = for_one_pass(options) if in_order else options
    specifier = "scp,p:" if permissive else "scp:"
    if separator is not None or is_stream(fname):
        return _Table(_scp_text(fname, separator), options, specifier, given_name(fname))
    path = os.fspath(fname)
    store = open_with(path if path.endswith(".scp") and not permissive else specifier + path, options)
    return _Table(store, options)


class _Loader(Mapping[str, Any]):
    """What `load_scp` gives."""

    def __init__(self, table: _Table) -> None:
        self._table = table
        self._store = table.store

    def __getitem__(self, key: str) -> Any:
        return _value(self._store.record(key))

    def __contains__(self, key: object) -> bool:
        return key in self._store

    def __iter__(self) -> Iterator[str]:
        return iter(self._store)

    def __len__(self) -> int:
        return len(self._store)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Loader, (self._table,)

    def in_order(self) -> Iterator[tuple[str, Any]]:
        return self._store.copies(_value)


class _SegmentLoader(_Loader):
    """What `load_scp` gives with `segments`."""

    def __init__(self, table: _Table, segments: _Table) -> None:
        super().__init__(table)
        self._segments = segments
        self._store = segmented(table.store, segments.store)

    def __reduce__(self) -> tuple[Any, ...]:
        return _SegmentLoader, (self._table, self._segments)


def _segments(segments: Any, separator: str | None) -> _Table:
    """A segments file, by its path or open. As in kaldiio, `separator` parts its fields too."""
    options = make_options(format="tokens")
    if separator is None and not is_stream(segments):
        return _Table(open_with(segments, options), options)
    text = _text_of(segments)
    text = text if separator is None else text.replace(encode_key(separator), b" ")
    return _Table(text, options, origin=given_name(segments))


def _loader(fname: Any, separator: str | None, segments: Any, **given: Any) -> _Loader:
    table = _open_table(fname, separator, **given)
    return _Loader(table) if segments is None else _SegmentLoader(table, _segments(segments, separator))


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
        self.closed = False
        if segments is not None:
            self._items = load_scp_sequential(
                parsed["scp"], segments=segments, permissive=parsed["p"], **options
            )
        else:
            self._items = values_of(wspecifier, make_options(**options), _value)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return self._items

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.closed = True
        if isinstance(self._items, Generator):
            self._items.close()
