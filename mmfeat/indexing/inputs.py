"""From what the caller names (files, folders, globs, specifiers) to a list of files."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..errors import MissingFileError, UsageError, either, file_error
from ..options import Options, absolute
from ..specifiers import read_specifier
from ..storage.version import open_file
from .sidecar import SUFFIX

PARTIAL = ".partial"
IN_FOLDER = "folder"
_NOTES = (".md", ".rst", ".log", ".json", ".yaml", ".yml", ".toml", ".conf", ".sh", ".py")
_LISTS = (".scp", ".lst")


class Inputs(NamedTuple):
    """Files by their paths from `anchor`, so that an index holds no absolute path of its own."""

    anchor: str
    names: list[str]
    """One empty name if the anchor is the only file."""
    declared: list[str | None]
    """What a specifier says (``ark``, ``scp``, ``ark,p``, ``scp,p``), `IN_FOLDER` if nobody named the file, or None."""
    sidecar: str
    """Where the sidecar goes if that folder can be written."""

    def path(self, number: int) -> str:
        name = self.names[number]
        return f"{self.anchor.rstrip('/')}/{name}" if name else self.anchor

    def is_permissive(self, number: int) -> bool:
        return self.declared[number] in ("ark,p", "scp,p")

    def has_permissive_list(self) -> bool:
        return "scp,p" in self.declared

    def may_salvage(self, number: int, options: Options) -> bool:
        return options.salvage or self.declared[number] == "ark,p"


def one_file(path: str, declared: str | None = None) -> Inputs:
    return Inputs(path, [""], [declared], path + SUFFIX)


def as_texts(source: Any) -> tuple[str, ...]:
    items = [source] if isinstance(source, str | bytes | os.PathLike) else source
    try:
        if hasattr(source, "read"):
            raise TypeError
        return tuple(map(os.fsdecode, items))
    except TypeError:
        raise UsageError(
            f"expected a path or a list of paths, not {type(source).__name__}; mmfeat.stream reads file objects"
        ) from None


def _is_ours(name: str) -> bool:
    return name.startswith(".") or name.endswith((SUFFIX, PARTIAL))


def _walk(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in above:
        return
    try:
        with os.scandir(folder) as entries:
            listed = sorted((entry.path, entry.is_dir()) for entry in entries if not _is_ours(entry.name))
    except OSError as error:
        raise file_error(folder, error, "list") from None
    for path, is_folder in listed:
        if is_folder:
            yield from _walk(path, (*above, real))
        elif not path.lower().removesuffix(".gz").endswith(_NOTES):
            yield path


def _first_target(path: str) -> str:
    """The name of the first file that a list points to. A list beside its data only repeats their keys."""
    with open(open_file(path)[0], "rb") as file:
        line = file.read(1 << 13).strip().partition(b"\n")[0].strip()
    return os.fsdecode(re.split(rb"[/\s=]", re.sub(rb"(:\d+)?(\[[^\[]*\])?\Z", b"", line))[-1])


def _folder(folder: str, options: Options) -> Iterable[tuple[str, str | None]]:
    features = os.path.join(folder, "feats.scp")
    if os.path.exists(features) and os.path.exists(os.path.join(folder, "utt2spk")):
        return [(features, None)]
    paths = list(_walk(folder))
    if listings := [path for path in paths if path.lower().endswith(_LISTS)]:
        names = set(map(os.path.basename, paths))
        repeating = {path for path in listings if _first_target(path) in names}
        paths = [path for path in paths if path not in repeating]
    if not paths:
        raise MissingFileError(f"{folder}: the folder holds no feature files")
    return [(path, IN_FOLDER) for path in paths]


def _expand(text: str, options: Options) -> tuple[str, list[tuple[str, str | None]]]:
    """The place that `text` names, and its files."""
    path, declared = absolute(text, options.cwd), None
    if not os.path.lexists(path):
        specifier = read_specifier(text)
        if specifier.is_stream:
            remedy = either("use mmfeat.stream", "save it to a file first")
            raise UsageError(f"{text!r} can be read only once and in order; {remedy}")
        text, declared = specifier.location, specifier.table and specifier.table + ",p" * specifier.permissive
        path = absolute(text, options.cwd)
    matches = [path]
    if not text or not os.path.lexists(path):
        if not re.search(r"[*?\[]", text):
            raise MissingFileError(f"{text!r}: no such file or folder")
        import glob

        found = glob.glob(text, root_dir=options.cwd, recursive=True)
        matches = sorted(
            absolute(name, options.cwd) for name in found if not _is_ours(os.path.basename(name))
        )
        if "**" in text:
            matches = [match for match in matches if not os.path.isdir(match) and PARTIAL + "/" not in match]
        if not matches:
            raise MissingFileError(f"{text!r}: no file matches this pattern")
    files: list[tuple[str, str | None]] = []
    for match in matches:
        files += _folder(match, options) if os.path.isdir(match) else [(match, declared)]
    return path, files


def find_inputs(texts: tuple[str, ...], options: Options) -> Inputs:
    if not texts:
        raise UsageError("the list of files to open is empty")
    places, groups = zip(*(_expand(text, options) for text in texts), strict=True)
    paths, declared = map(list, zip(*(file for group in groups for file in group), strict=True))
    if len(paths) == 1 and declared[0] != IN_FOLDER:
        inputs = one_file(paths[0], declared[0])
        column = f".{options.column.replace('*', 'names')}" if options.column else ""
        return inputs._replace(sidecar=paths[0] + column + SUFFIX)
    is_folder = len(places) == 1 and os.path.isdir(places[0])
    anchor = places[0] if is_folder else os.path.dirname(os.path.commonprefix(paths))
    cut = len(anchor.rstrip("/")) + 1
    # Named for what was asked, so that a pattern keeps one sidecar as its matches change.
    asked = "\0".join([options.column or "", *(os.path.relpath(place, anchor) for place in places)])
    home = anchor if is_folder else os.path.dirname(paths[0])
    sidecar = os.path.join(home, f".{zlib.crc32(os.fsencode(asked)):08x}{SUFFIX}")
    return Inputs(anchor, [path[cut:] for path in paths], declared, sidecar)
