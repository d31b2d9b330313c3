"""Kaldi's table specifiers, such as ``scp:feats.scp`` and ``ark,s,cs:gunzip -c ali.1.gz |``."""

from __future__ import annotations

from typing import NamedTuple

FLAGS = ("ark", "scp", "t", "b", "f", "nf", "o", "no", "s", "ns", "cs", "ncs", "p", "np", "bg")


class Specifier(NamedTuple):
    flags: tuple[str, ...]
    location: str

    @property
    def table(self) -> str | None:
        """``ark``, ``scp``, or None for a plain path."""
        return next((flag for flag in self.flags if flag in ("ark", "scp")), None)

    @property
    def is_stream(self) -> bool:
        return self.location == "-" or self.location.endswith("|")


def split_specifier(text: str) -> Specifier:
    prefix, colon, location = text.partition(":")
    flags = tuple(flag.strip() for flag in prefix.split(","))
    if colon and set(flags) <= set(FLAGS) and {"ark", "scp"} & set(flags):
        return Specifier(flags, location.strip())
    return Specifier((), text.rstrip() if text.rstrip().endswith("|") else text)
