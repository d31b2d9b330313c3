"""Kaldi's table specifiers, such as ``ark,s,cs:gunzip -c ali.1.gz |`` and ``ark,scp:a.ark,a.scp``.

Whatever Kaldi accepts (``src/util/kaldi-table.cc``) means the same here. Some things that it refuses have only
one meaning and are accepted too: spaces around a flag or a location, a flag of the other direction, and
``scp,ark:a.scp,a.ark``, whose locations come in the order of their names.
"""

from __future__ import annotations

from typing import NamedTuple

from .errors import UsageError

STANDARD_STREAM = "-"
_TABLES = ("ark", "scp")
# Each flag's field and value. Reading ahead (bg) needs no flag here.
_FLAGS: dict[str, dict[str, bool]] = {
    "t": {"text": True},
    "b": {"text": False},
    "f": {"flush": True},
    "nf": {"flush": False},
    "p": {"permissive": True},
    "np": {"permissive": False},
    "o": {"once": True},
    "no": {"once": False},
    "s": {"sorted": True},
    "ns": {"sorted": False},
    "cs": {"called_sorted": True},
    "ncs": {"called_sorted": False},
    "bg": {},
}


class Specifier(NamedTuple):
    """Where a table is, and how to read or write it."""

    table: str | None
    """``ark``, ``scp``, or None for a location with no prefix. With both, it is ``ark``."""
    location: str
    """A path, ``-`` for standard input or output, ``command |`` or ``| command``."""
    scp: str | None = None
    """Where the scp of ``ark,scp:`` goes."""
    text: bool = False
    flush: bool = False
    permissive: bool = False
    once: bool = False
    sorted: bool = False
    called_sorted: bool = False

    @property
    def is_stream(self) -> bool:
        """Whether the location is standard input or output, or a command."""
        return self.location == STANDARD_STREAM or is_command(self.location)


def is_command(location: str) -> bool:
    return location.startswith("|") or location.endswith("|")


def parse_specifier(text: str) -> Specifier:
    """A specifier of either direction, or a location alone. Of two flags that disagree, the last wins."""
    prefix, colon, rest = text.partition(":")
    words = prefix.replace(",", " ").split()
    tables = [word for word in words if word in _TABLES]
    flags = [word for word in words if word not in _TABLES]
    unknown = [flag for flag in flags if flag not in _FLAGS]
    # A command or a path may have the word "ark" before a colon, as in `copy-feats --x ark ark:a.ark |`.
    if not (colon and tables) or (unknown and not all(word.isalpha() for word in prefix.split(","))):
        return Specifier(None, text.strip() if is_command(text.strip()) else text)
    if unknown:
        raise UsageError(f"{text!r}: {unknown[0]!r} is none of Kaldi's flags, which are {', '.join(_FLAGS)}")
    # As in Kaldi, an empty location is standard input or output.
    locations = [part.strip() or STANDARD_STREAM for part in rest.split(",", len(tables) - 1)]
    if len(set(tables)) != len(tables) or len(locations) != len(tables):
        raise UsageError(f"{text!r} is not a specifier such as ark:a.ark, scp:a.scp or ark,scp:a.ark,a.scp")
    switches = {field: value for flag in flags for field, value in _FLAGS[flag].items()}
    if len(tables) == 1:
        return Specifier(tables[0], locations[0], None, **switches)
    by_table = dict(zip(tables, locations, strict=True))
    return Specifier("ark", by_table["ark"], by_table["scp"], **switches)


def read_specifier(text: str) -> Specifier:
    """Like `parse_specifier`, but refuses what can only be written."""
    specifier = parse_specifier(text)
    if specifier.scp is not None:
        raise UsageError(f"{text!r} names two tables; read either ark:{specifier.location} or its scp")
    if specifier.location.startswith("|"):
        raise UsageError(f"{text!r}: a command to read from ends with '|', as in 'ark:gunzip -c a.ark.gz |'")
    return specifier


def write_specifier(text: str) -> Specifier:
    """Like `parse_specifier`, but refuses what can only be read, and what names no archive."""
    specifier = parse_specifier(text)
    if specifier.table == "scp":
        raise UsageError(f"{text!r} names no archive; write ark:a.ark or ark,scp:a.ark,a.scp")
    if specifier.location.endswith("|") or (specifier.scp or "").endswith("|"):
        raise UsageError(f"{text!r}: a command to write to starts with '|', as in 'ark:| gzip -c > a.ark.gz'")
    return specifier
