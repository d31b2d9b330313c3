"""Settling what kind of record ambiguous bytes are, from the other records of their archive."""

from __future__ import annotations

from ...errors import Damage, option
from ..codec import Layout

Readings = dict[str, Layout]
"""The records that some bytes could be, by kind, the likeliest first."""

# What `format=` may name.
KINDS = (
    "matrix",
    "vector",
    "ints",
    "int",
    "real",
    "bool",
    "pairs",
    "real-pairs",
    "lists",
    "posterior",
    "token",
    "tokens",
)
WORD_KINDS = ("token", "tokens")
# The kinds of scalars and of pairs, by the kind of their dtype.
SCALAR_KINDS = {"i": "int", "f": "real", "b": "bool"}
PAIR_KINDS = {"i": "pairs", "f": "real-pairs"}
# A cut or damaged record easily looks like one of the others, so only these may share a file.
_MIXABLE = frozenset({"matrix", "vector", "ints", "posterior", "other"})
_BY_FILE_NAME = dict.fromkeys(("text", "utt2spk", "utt2uniq", "utt2lang", "segments"), "token") | {
    "spk2utt": "tokens",
    "utt2num_frames": "int",
    "utt2dur": "real",
    "reco2dur": "real",
}


def kind_by_name(name: str) -> str | None:
    """The kind that Kaldi's data folders give a file of this name."""
    return _BY_FILE_NAME.get(name.removesuffix(".gz"))


def readings_of(parsed: Layout | Readings) -> Readings:
    return parsed if isinstance(parsed, dict) else {parsed.codec.kind: parsed}


class Kinds:
    """The kinds that fit every record so far.

    A `kind` that `is_inferred` from other files must fit the records as they read unaided. One that the
    caller gave also guides the parser.
    """

    def __init__(self, kind: str | None, *, is_inferred: bool = False) -> None:
        self.given = kind
        self._is_inferred = is_inferred
        self.viable = {kind} if kind else None
        self._mixed = False

    def hint(self) -> str | None:
        """The kind to tell the parser."""
        if self.viable == {"bool"}:
            return "bool"
        return None if self._is_inferred else self.given

    def admit(self, readings: Readings) -> None:
        """Narrow the kinds down by one more record."""
        # Four bytes that look like a real are an int only among other ints.
        if "int" in readings and next(iter(readings)) == "real" and "real" in (self.viable or readings):
            del readings["int"]
        if self.viable is None:
            self.viable = set(readings)
            return
        common = self.viable & readings.keys()
        # One bad line must not turn a table of numbers into a table of words.
        demoted = common == {"token"} and self.viable != common and not {"bool", "lists"} & self.viable
        if common and not demoted:
            self.viable = self.viable if self._mixed else common
        elif not self.given and self.viable & _MIXABLE and readings.keys() & _MIXABLE:
            self._mixed = True
            self.viable = (self.viable & _MIXABLE) | {next(kind for kind in readings if kind in _MIXABLE)}
        elif self.given:
            found = next(iter(readings))
            raise Damage(
                f"reads as {found!r}, not as {self.given!r}; if it is not damaged, pass another {option('format')}"
            )
        else:
            as_text = (
                f" ({option('format', 'token')} reads lines as text)"
                if "token" in readings and "token" in self.viable
                else ""
            )
            earlier = next(kind for kind in (*KINDS, "other") if kind in self.viable)
            raise Damage(
                f"reads as {next(iter(readings))!r} where the records before it read as {earlier!r}; the "
                f"file is damaged or truncated here, or needs {option('format')}{as_text}"
            )

    def choose(self, readings: Readings) -> str:
        """The likeliest of an admitted record's kinds."""
        return next(kind for kind in readings if kind in (self.viable or ()))

    def settled(self, readings: Readings) -> bool:
        """Whether later records could hardly change the choice for this one."""
        open_kinds = (self.viable or set()) & readings.keys()
        if len(open_kinds) == 1:
            return True
        # A long line of integers is an alignment, and a long bracket a vector, if anything ever is.
        kind = self.choose(readings)
        return kind in ("ints", "vector") and readings[kind].rows > 16

    def commit(self, readings: Readings) -> str:
        """`choose` for good: a stream cannot take a record back."""
        kind = self.choose(readings)
        if self.viable and not self._mixed and len(self.viable & readings.keys()) > 1:
            self.viable = {kind}
            self.given = self.given or (kind if kind not in _MIXABLE else None)
        return kind
