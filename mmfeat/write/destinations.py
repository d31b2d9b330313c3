"""What an output's name means, and whether writing there is safe."""

from __future__ import annotations

import errno
import os
import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import IO, Any, NamedTuple

from ..atomic import replacing
from ..errors import FileError, UsageError, option
from ..formats import lists
from ..formats.kaldi import archive
from ..formats.table import HEAD, WRITABLE, by_suffix
from ..options import Path
from ..specifiers import STANDARD_STREAM, Specifier, is_command, write_specifier
from ..urls import is_url
from .streams import is_stream, open_stream

# A Kaldi archive under one of these names would mislead whoever opens it next.
_FOREIGN = re.compile(r"\.(gz|bz2|xz|zst|zip|scp|lst|h5|hdf5|json|csv|pt|pkl|wav|flac)\Z")


class Destination(NamedTuple):
    """An output. A path of ``-``, or one that starts with ``|``, is never a file's."""

    path: str
    scp: str | None
    text: bool
    format: str
    is_folder: bool
    is_stream: bool


def as_location(path: Path) -> str:
    """Only text that the caller typed can mean standard output or a command; a `pathlib.Path` names a file."""
    if isinstance(path, str):
        return path.strip() if is_command(path.strip()) else path
    name = os.fsdecode(path)
    return os.path.join(".", name) if name == STANDARD_STREAM or name.startswith("|") else name


def _refuse_url(location: str) -> None:
    if is_url(location):
        raise UsageError(f"{location}: mmfeat does not write to URLs; write a local file, and upload that")


def destination(
    path: Path, scp: Path | None = None, text: bool = False, format: str | None = None, headerless: Any = None
) -> Destination:
    """From a plain path, or a specifier such as ``ark,scp:a.ark,a.scp``."""
    parsed = write_specifier(path) if isinstance(path, str) else Specifier(None, as_location(path))
    if parsed.scp is not None and scp is not None:
        raise UsageError(f"{path!r} names an scp, and so does {option('scp')}; give only one")
    location, scp = parsed.location, parsed.scp if scp is None else as_location(scp)
    if not location or scp == "":
        raise UsageError("cannot write to an empty name")
    _refuse_url(location)
    if is_stream(location):
        if scp is not None:
            raise UsageError(f"{location}: an scp can point only into an archive that is a regular file")
        format = format or ("raw" if headerless else "ark")
        if format not in WRITABLE:
            raise UsageError(f"{location}: say which format to write there, of {', '.join(sorted(WRITABLE))}")
        return Destination(location, None, text or parsed.text, format, is_folder=False, is_stream=True)
    is_folder = location.endswith("/") or os.path.isdir(location)
    name = format or ("ark" if parsed.table else "raw" if headerless else None)
    if name is None and not is_folder:
        name = by_suffix(location) or "ark"
    choices = sorted(each for each, writing in WRITABLE.items() if writing.suffix or not is_folder)
    if name not in choices:
        raise UsageError(f"{location}: say which format to write there, of {', '.join(choices)}")
    if _FOREIGN.search(location.lower()):
        raise UsageError(
            f"{location}: mmfeat writes no files of this suffix; its formats are {', '.join(choices)}"
        )
    return Destination(location, scp, text or parsed.text, name, is_folder, is_stream=False)


def refuse_existing(paths: Iterable[str | None]) -> None:
    for path in paths:
        if path and os.path.exists(path) and not is_stream(path):
            if not os.path.isdir(path) or os.listdir(path):
                raise UsageError(f"{path}: it exists already; pass {option('overwrite', True)} to replace it")


def refuse_protected(path: str) -> None:
    """A rename would replace a file that nobody may write. Root is held to that too."""
    if os.path.exists(path) and not (os.stat(path).st_mode & 0o222 and os.access(path, os.W_OK)):
        refusal = FileError(f"{path}: it is write-protected; change its permissions, or choose another name")
        refusal.errno = errno.EACCES
        raise refusal


def open_whole(location: str) -> AbstractContextManager[IO[bytes]]:
    """A stream, or a file that takes its name only if the block ends well."""
    if is_stream(location):
        return open_stream(location)
    refuse_protected(location)
    return replacing(os.path.realpath(location))


def _is_scp(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        head = file.read(HEAD)
    if b"\0" in head or archive.sniff_arrays(head, 0):
        return False
    return not head.strip() or path.lower().endswith(".scp") or lists.sniff_scp(head, path)


def check_scp(scp: str, archives: Iterable[str]) -> None:
    """Refuse an scp's name now rather than after hours, and never let it replace anything but an scp."""
    _refuse_url(scp)
    if is_stream(scp):
        return
    if scp.endswith("|"):
        raise UsageError(f"{scp!r}: a command to write to starts with '|'")
    refuse_protected(scp)
    real = os.path.realpath(scp)
    if not os.path.isdir(os.path.dirname(real)):
        raise UsageError(f"{scp}: its folder does not exist")
    if real in map(os.path.realpath, archives) or (os.path.exists(real) and not _is_scp(real)):
        raise UsageError(f"{scp}: it is not an scp, and writing one there would destroy it")
