"""Finding the whole records in a file that a run left unfinished."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..errors import FormatError, TruncatedError, marked
from ..formats import npz
from ..formats.listing import Hints, Listing
from ..formats.table import FORMATS
from ..formats.zip import local_members
from ..storage.buffered import Buffered
from ..storage.local import open_local
from ..storage.source import Source
from .appending import Appender
from .partial import PartialFile

_STEP = 1 << 20


class Recovered(NamedTuple):
    """The records that a run goes on from."""

    listing: Listing
    keys: bytes
    """Each ends with a NUL."""
    offsets: np.ndarray


def _source(path: str) -> Source:
    return Buffered(open_local(path, None, "pread"))


def _scan(source: Source, format: str) -> tuple[Listing, FormatError | None]:
    listing = Listing()
    try:
        if source.size:
            FORMATS[format].scan(source, Hints("record"), listing)
    except FormatError as damage:
        return listing, damage
    return listing, None


def count_records(path: str, format: str) -> int:
    """How many records a file has before any damage."""
    return _scan(_source(path), format)[0].count


def recover(partial: PartialFile, format: str) -> Recovered:
    """Cut a partial archive or npz back to its whole records. Damage before the last one is an error."""
    source = _source(partial.path)
    # It would otherwise pass for one torn record, and be cut off.
    if format == "npz" and source.peek(0, 4) != b"PK\3\4" and count_records(partial.path, "ark"):
        raise FormatError(
            f"{partial.final}: cannot resume it as an npz, since it was begun in another format"
        )
    found, damage = _scan(source, format)
    rows, keys, hashes = found.finish()
    count = len(rows)

    def end() -> int:
        return int(rows["offset"][count - 1] + rows["nbytes"][count - 1]) if count else 0

    if partial.action == "copying":
        if damage:
            raise FormatError(f"{partial.final}: cannot resume, as it is damaged: {marked(damage)}")
        # The new directory of an npz is made from its members' own headers.
        if found.uses_stem or (format == "npz" and sum(1 for _ in local_members(source)) != count):
            raise FormatError(
                f"{partial.final}: records cannot be added to it; convert it to a new file first"
            )
    lacks_newline = False
    if count and format == "ark":
        codec = list(found.codecs)[rows["codec"][-1] - 1]
        lacks_newline = not codec.head and source.read(end() - 1, end()) != b"\n"
        # A torn record can pass for a shorter line, or for a scalar.
        if (lacks_newline or (codec.kind == "int" and not codec.is_text)) and end() > partial.inherited:
            count, lacks_newline = count - 1, False
    if damage and not isinstance(damage, TruncatedError):
        # After a power cut, the end of a file may be zeros.
        if any(source.peek(at, _STEP).strip(b"\0") for at in range(end(), source.size, _STEP)):
            raise FormatError(f"cannot resume, as more than the last record is damaged: {marked(damage)}")
        if end() > partial.inherited and source.read(end() - 1, end()) == b"\0":
            count -= 1  # The zeros may begin inside this record.
    partial.truncate(end())
    if lacks_newline:
        partial.appender.append([b"\n"], 1)
    if count < len(rows):
        rows, keys, hashes = rows[:count], keys[: rows["key_start"][count]], hashes[:count]
    listing = Listing()
    listing.codecs = found.codecs
    listing.add_run(rows, keys, hashes)
    return Recovered(listing, keys, rows["offset"].copy())


class _Tail:
    """Collects what is written after the first `start` bytes of a file."""

    def __init__(self, start: int) -> None:
        self._start = start
        self.data = bytearray()

    def tell(self) -> int:
        return self._start + len(self.data)

    def write(self, data: bytes) -> int:
        self.data += data
        return len(data)

    def flush(self) -> None:
        pass


def end_npz(path: str, appender: Appender) -> None:
    """Add the zip directory of the members that a partial npz holds."""
    # In a buffer first: the members are read from the same file while it is made.
    directory = _Tail(appender.size)
    npz.write_directory(_source(path), directory)  # type: ignore[arg-type]
    appender.append([directory.data], len(directory.data))
