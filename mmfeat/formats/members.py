"""What tar and zip files share: members named ``KEY.COLUMN``, each read by the format that it has.

A name is only ever a key, and nothing is extracted. Both keys and columns may hold dots (``sp0.9-utt1.fbank.npy``),
so a column that the caller did not name is worked out from the names in all of a store's files.
"""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple
from zlib import crc32

from ..errors import Damage, FormatError, Truncated, UsageError, option
from ..storage.source import Buffer, Source
from . import npy
from .codec import Codec, Layout
from .foreign import refuse_by_name
from .listing import MAX_KEY, Hints, Listing, decode_key, encode_key

NAMES = "*"
"""The column that lists every member under its whole name, and reads none."""
MAX_DISTANCE = 0xFFFF

_TEXT_SUFFIXES = (b".txt", b".text", b".transcript", b".json", b".cls", b".csv", b".tsv", b".md", b".yaml")
_WORD = re.compile(rb"[A-Za-z_][\w-]*|\d+[kK](?i:hz)?")
_FIRST_LOOK = 512
_USUAL_NPY_HEADER = 128
_NAMES_KEPT = 256
_COLUMNS_SHOWN = 12
# Words before the last suffix belong to a column if at least this share of the names with that suffix have them.
_COMMON = 1 / 16


class Text(Codec, family="member-text"):
    """A member that is UTF-8 text."""

    by_rows = False
    is_array = False

    def decode(
        self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int, start: int, stop: int
    ) -> str:
        return bytes(buffer[pos : pos + nbytes]).decode("utf-8-sig", "surrogateescape")


_TEXT = Text.of("text", "O", 0, 0)


class Formats(NamedTuple):
    """What a container needs of the table of formats, which cannot be imported from here."""

    suffixes: tuple[bytes, ...]
    """Those of the formats that a member can have."""
    recognise: Callable[[Source, str, Hints], Callable[[Source, Hints, Listing], None] | None]
    """The scan for a member with that content and name, if any."""


class Members:
    """Lists the members of one file that are in the wanted column."""

    def __init__(self, formats: Formats, source: Source, hints: Hints, listing: Listing) -> None:
        self._formats, self._source, self._hints, self._listing = formats, source, hints, listing
        self._ending = b"." + encode_key(hints.column) if hints.column else None
        self._passed_over = listing.passed_over = []

    def key_of(self, name: bytes, content: Callable[[], Source]) -> bytes | None:
        """The key of a wanted member. With no column, all arrays are wanted, and keep their whole names for now."""
        if name.startswith(b"./"):
            name = name[2:]
        # macOS adds a member of this name for a file's attributes.
        if name.find(b"._") >= 0 and name.rpartition(b"/")[2].startswith(b"._"):
            return None
        if (ending := self._ending) is None:
            lowered = name.lower()
            if lowered.endswith(self._formats.suffixes) or (
                not lowered.endswith(_TEXT_SUFFIXES) and self._holds_array(name, content)
            ):
                return name
        elif ending == b".*":
            return name
        elif name.endswith(ending) and len(name) > len(ending):
            return name[: -len(ending)]
        if len(self._passed_over) < _NAMES_KEPT:
            self._passed_over.append(name)
        return None

    def _holds_array(self, name: bytes, content: Callable[[], Source]) -> bool:
        try:
            member = content()
        except Damage:  # A link or the like is an error only for whoever asks for its column.
            return False
        if self._formats.recognise(member, decode_key(name), self._hints):
            return True
        if not self._listing.refusal:
            try:
                refuse_by_name(member.path, member.peek(0, _FIRST_LOOK))
            except FormatError as error:
                self._listing.refusal = str(error)
        return False

    def layout(self, name: bytes, content: Callable[[], Source], npy_name: str) -> Layout:
        """The record that a wanted member is, from the member's first byte."""
        if self._ending == b".*":
            return Layout(_TEXT, 0)
        member = content()
        if name.lower().endswith(_TEXT_SUFFIXES):
            return Layout(_TEXT, member.size)
        head = member.peek(0, _FIRST_LOOK)
        if head.startswith(npy.MAGIC):
            return npy_layout(member, npy_name, head)
        if (scan := self._formats.recognise(member, decode_key(name), self._hints)) is None:
            refuse_by_name(member.path, head)
            if b"\0" in head:
                raise Damage(f"is of no format that a member can have (it starts {head[:12]!r})")
            return Layout(_TEXT, member.size)
        found = Listing()
        scan(member, Hints(decode_key(name), raw=self._hints.raw), found)
        if found.count != 1 or not found.uses_stem or found.first()[0]:
            raise Damage("is an archive of its own, and a member must be one record")
        return found.first()[1]


@functools.lru_cache(maxsize=1 << 13)
def _usual_npy(header: bytes, name: str) -> Layout:
    """A corpus has many members, but few shapes."""
    return npy.parse(header, 0, len(header), name=name)


def npy_layout(member: Source, name: str, head: bytes | None = None) -> Layout:
    """`head` is the member's first bytes, which nearly always hold the whole header."""
    head = head or member.peek(0, _FIRST_LOOK)
    try:
        layout = _usual_npy(head[:_USUAL_NPY_HEADER], name)
    except Truncated:
        head = member.peek(0, npy.MAX_HEADER + 12)
        layout = npy.parse(head, 0, len(head), name=name)
    if layout.nbytes != member.size:
        raise Damage(
            f"has {member.size} bytes, and its npy header gives {layout.nbytes}; the file is damaged"
        )
    return layout


def check_name(name: bytes) -> None:
    if not 0 < len(name) <= MAX_KEY or 0 in name:
        raise Damage(f"has a name that is empty, holds a NUL or is longer than the limit of {MAX_KEY} bytes")


def member_path(source: Source, name: bytes, offset: int) -> str:
    """How messages name a member."""
    return f"{source.path} (member {decode_key(name)!r} at byte {offset})"


def name_distance(key: bytes, nbytes: int) -> int:
    """The `key_distance` of a record whose name's header starts `nbytes` before it.

    One more than the key's size would mean a record of an archive, just after its bare key.
    """
    nbytes = nbytes if nbytes < MAX_DISTANCE else MAX_DISTANCE
    return nbytes - (nbytes == len(key) + 1)


def add_member(
    listing: Listing, source: Source, key: bytes, name_at: int, offset: int, layout: Layout
) -> None:
    """Add a record that lies as it is at `offset`. Every read of it will check the header that names it."""
    distance = name_distance(key, offset - name_at)
    header_crc = crc32(source.peek(offset - distance, distance + layout.codec.head))
    listing.add(key, offset, layout, header_crc, distance)


def _endings(name: bytes) -> list[bytes]:
    """The columns that a name could have, shortest first: its last suffix, and then with the words before it."""
    parts = name.rpartition(b"/")[2].lstrip(b".").split(b".")[1:]
    endings = [parts.pop() if parts else b""]
    while parts and _WORD.fullmatch(parts[-1]):
        endings.append(parts.pop() + b"." + endings[-1])
    return endings


def columns_of(names: Sequence[bytes]) -> list[str]:
    """The columns of these members, in the order in which they first occur."""
    # What follows the first dot is the same for most names, and is all that matters.
    tails = collections.Counter(name.rpartition(b"/")[2].lstrip(b".").partition(b".")[2] for name in names)
    choices = [(_endings(b"key." + tail), count) for tail, count in tails.items()]
    counts: collections.Counter[bytes] = collections.Counter()
    for endings, count in choices:
        for ending in endings:
            counts[ending] += count

    def column(endings: list[bytes]) -> bytes:
        of_suffix = counts[endings[0]]
        needed = max(min(2, of_suffix), _COMMON * of_suffix)
        return next(ending for ending in reversed(endings) if counts[ending] >= needed)

    return list(dict.fromkeys(decode_key(column(endings)) for endings, _ in choices))


def _listed(columns: Iterable[str]) -> str:
    names = [repr(column) for column in columns]
    return ", ".join(names[:_COLUMNS_SHOWN] + ["..."] * (len(names) > _COLUMNS_SHOWN))


def settle_column(anchor: str, listings: Sequence[Listing], column: str | None) -> bytes:
    """What is still to be taken off the keys of these containers. Raises unless they have the wanted column."""
    if not any(listing.count for listing in listings):
        refusal = next((listing.refusal for listing in listings if listing.refusal), None)
        if refusal:
            raise FormatError(refusal)
        if others := columns_of([name for listing in listings for name in listing.passed_over or ()]):
            lack = f"no member has the column {column!r}" if column else "no member is an array"
            raise UsageError(f"{anchor}: {lack}; {option('column')} can be {_listed(others)}")
        return b""
    if column:
        return b""
    first, *others = columns = columns_of([name for listing in listings for name in listing.keys()])  # noqa: SIM118
    if others:
        message = (
            f"{anchor}: the members have several columns of arrays, {_listed(columns)}; "
            f"choose one, as with {option('column', max(columns, key=len))}"
        )
        if endings := [each for each in columns if any(other.endswith(f".{each}") for other in columns)]:
            message += (
                f" ({endings[0]!r} also takes the columns that end with it; open_joined keeps them apart)"
            )
        raise UsageError(message)
    return b"." + encode_key(first) if first else b""
