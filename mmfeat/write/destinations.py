"""What an output's name means, and whether writing there is safe."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from .. import formats
from ..errors import UsageError, option
from ..formats import fec, filetensor, lists, npy, raw
from ..formats.kaldi import archive, records
from ..options import Path
from ..specifiers import Specifier, write_specifier


class Writable(NamedTuple):
    encode: Any
    meta_names: tuple[str, ...]
    suffix: str
    """Of its files in a folder; empty if it has no such use."""


WRITABLE = {
    "ark": Writable(records.encode, ("rate",), ".mat"),
    "npz": Writable(npy.encode, (), ""),
    "npy": Writable(npy.encode, (), ".npy"),
    "filetensor": Writable(filetensor.encode, (), ".ft"),
    "fec": Writable(fec.encode, ("rates",), ".fec"),
    "raw": Writable(raw.encode, (), ".raw"),
}
# A Kaldi archive under one of these names would mislead whoever opens it next.
_FOREIGN = (
    ".gz",
    ".bz2",
    ".zip",
    ".scp",
    ".lst",
    ".h5",
    ".hdf5",
    ".json",
    ".csv",
    ".pt",
    ".pkl",
    ".wav",
    ".flac",
)


class Destination(NamedTuple):
    path: str
    scp: str | None
    text: bool
    format: str
    is_folder: bool


def destination(
    path: Path, scp: Path | None = None, text: bool = False, format: str | None = None, headerless: Any = None
) -> Destination:
    """From a plain path, or a specifier such as ``ark,scp:a.ark,a.scp``."""
    parsed = write_specifier(path) if isinstance(path, str) else Specifier(None, os.fsdecode(path))
    location, scp = parsed.location, parsed.scp or scp
    if not location or parsed.is_stream or scp == "":
        raise UsageError(
            f"cannot write to {path!r}: a writer needs a file name (mmfeat cat writes to a pipe)"
        )
    is_folder = location.endswith("/") or os.path.isdir(location)
    name = format or ("ark" if parsed.table else "raw" if headerless else None)
    if name is None and not is_folder:
        name = formats.by_suffix(location) or "ark"
    choices = [each for each, writable in WRITABLE.items() if writable.suffix or not is_folder]
    if name not in choices:
        raise UsageError(f"{location}: say which format to write there, of {', '.join(choices)}")
    if location.lower().endswith(_FOREIGN):
        raise UsageError(
            f"{location}: mmfeat writes no files of this suffix; its formats are {', '.join(choices)}"
        )
    return Destination(
        location, None if scp is None else os.fsdecode(scp), text or parsed.text, name, is_folder
    )


def refuse_existing(paths: Iterable[str | None]) -> None:
    for path in paths:
        if path and os.path.exists(path) and (not os.path.isdir(path) or os.listdir(path)):
            raise UsageError(f"{path}: it exists already; pass {option('overwrite', True)} to replace it")


def _is_scp(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        head = file.read(formats.HEAD)
    if b"\0" in head or archive.sniff_arrays(head, 0):
        return False
    return not head.strip() or path.lower().endswith(".scp") or lists.sniff_scp(head, path)


def check_scp(scp: str, archives: Iterable[str]) -> None:
    """Refuse an scp's name now rather than after hours, and never let it replace anything but an scp."""
    real = os.path.realpath(scp)
    if not os.path.isdir(os.path.dirname(real)):
        raise UsageError(f"{scp}: its folder does not exist")
    if real in map(os.path.realpath, archives) or (os.path.exists(real) and not _is_scp(real)):
        raise UsageError(f"{scp}: it is not an scp, and writing one there would destroy it")
