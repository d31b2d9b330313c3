"""The header of a sidecar, and reading it from JSON that nobody vouches for."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import NamedTuple

CodecSpec = tuple[str, str, str, int, int, tuple[int, ...]]
"""The arguments of `codec_from`."""


class Header(NamedTuple):
    """What a sidecar says beside its sections. Files are given by their numbers in the `files` section."""

    sections: dict[str, tuple[int, int]] = {}  # noqa: RUF012
    """Each section's offset and size within the body."""
    body: int = 0
    base: int | None = None
    """In a companion, the digest of the sidecar that it adds to."""
    codecs: tuple[CodecSpec, ...] = ()
    inputs: int = 0
    """How many of the files the caller named. The rest are named by lists."""
    resolved: bool = False
    """Whether every row has its shape."""
    options: str = ""
    """The options that every table depends on. `duplicates` and `salvage` count only if they were used."""
    stem: str | None = None
    """The file's name, if a key comes from it."""
    duplicates: str | None = None
    damage: tuple[tuple[int, str], ...] = ()
    """Each damaged file, and the message after its path."""
    skipped: tuple[int, ...] = ()
    command: tuple[int, int] | None = None
    """The list and the line of the first shell command."""
    formats: tuple[str, ...] = ()
    key_bytes: str = ""
    """The bytes that occur in a list's keys, in hex."""

    @classmethod
    def from_json(cls, text: bytes) -> Header:
        """Raises `ValueError` or `TypeError` unless every field has its type and lies in its range."""
        fields = json.loads(text)
        if type(fields) is not dict or fields.keys() != _FIELDS.keys():
            raise ValueError
        header = cls(**{name: _FIELDS[name](value) for name, value in fields.items()})
        named = [*header.skipped, *(file for file, _ in header.damage), *(header.command or ())[:1]]
        if any(file >= header.inputs for file in named):
            raise ValueError
        if any(offset + nbytes > header.body for offset, nbytes in header.sections.values()):
            raise ValueError
        bytes.fromhex(header.key_bytes)
        return header


_Reader = Callable[..., object]


def _exactly(kind: type) -> _Reader:
    def read(value: object) -> object:
        if type(value) is not kind or (type(value) is int and not 0 <= value < 1 << 63):
            raise TypeError
        return value

    return read


def _optional(read: _Reader) -> _Reader:
    return lambda value: None if value is None else read(value)


def _each(read: _Reader) -> _Reader:
    return lambda values: tuple(map(read, values))


def _row(*reads: _Reader) -> _Reader:
    return lambda values: tuple([read(value) for read, value in zip(reads, values, strict=True)])


_count, _text = _exactly(int), _exactly(str)
_pair = _row(_count, _count)
_FIELDS: dict[str, Callable] = {
    "sections": lambda sections: {name: _pair(extent) for name, extent in dict.items(sections)},
    "body": _count,
    "base": _optional(_count),
    "codecs": _each(_row(_text, _text, _text, _count, _count, _each(_count))),
    "inputs": _count,
    "resolved": _exactly(bool),
    "options": _text,
    "stem": _optional(_text),
    "duplicates": _optional(_text),
    "damage": _each(_row(_count, _text)),
    "skipped": _each(_count),
    "command": _optional(_pair),
    "formats": _each(_text),
    "key_bytes": _text,
}
