"""From what the caller names (files, folders, globs, specifiers) to a list of files."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Iterable
from typing import NamedTuple

from ..errors import MissingFileError, UsageError, either
from ..options import Options, Path, absolute
from ..specifiers import read_specifier
from ..storage.overlap import overlapped
from ..storage.storages import LOCAL, Storage, Storages
from ..urls import (
    child_of,
    folder_of,
    is_url,
    is_web,
    name_of,
    origin_of,
    unescaped,
    without_credentials,
    without_query,
    without_user,
)
from .sidecar import SUFFIX

PARTIAL = ".partial"
IN_FOLDER = "folder"
_NOTES = (".md", ".rst", ".log", ".json", ".yaml", ".yml", ".toml", ".conf", ".sh", ".py")
_CHAINED_URL = re.compile(r"\w+::\w+://|\w+://.*::\w+://")
_LISTS = (".scp", ".lst")


class Inputs(NamedTuple):
    """Files by their paths from `anchor`, so that an index holds no absolute path of its own."""

    anchor: str
    names: list[str]
    """One empty name if the anchor is the only file. A name is a whole path or URL if the files share no folder."""
    declared: list[str | None]
    """What a specifier says (``ark``, ``scp``, ``ark,p``, ``scp,p``), `IN_FOLDER` if nobody named the file, or None."""
    sidecar: str
    """Where the sidecar goes if that folder can be written."""

    def path(self, number: int) -> str:
        name = self.names[number]
        if is_url(name) or (name.startswith("/") and is_url(self.anchor)):
            return name
        return f"{self.anchor.rstrip('/')}/{name}" if name else self.anchor

    def plain_name(self, number: int) -> str:
        """The name with no credentials and no escapes of a URL."""
        name = self.names[number]
        if not name or not is_web(self.anchor):
            return name
        folder = unescaped(without_user(self.anchor)).rstrip("/") + "/"
        return unescaped(without_user(self.path(number))).removeprefix(folder)

    def saved_names(self) -> list[str]:
        """The names as a sidecar has them."""
        return list(map(without_credentials, self.names)) if is_url(self.anchor) else self.names

    def is_permissive(self, number: int) -> bool:
        return self.declared[number] in ("ark,p", "scp,p")

    def has_permissive_list(self) -> bool:
        return "scp,p" in self.declared

    def may_salvage(self, number: int, options: Options) -> bool:
        return options.salvage or self.declared[number] == "ark,p"


def one_file(path: str, declared: str | None = None) -> Inputs:
    return Inputs(path, [""], [declared], path + SUFFIX)


def as_texts(source: Path | Iterable[Path]) -> tuple[str, ...]:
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


def _first_target(path: str, storage: Storage) -> str:
    """The name of the first file that a list points to. A list beside its data only repeats their keys."""
    line = storage.open(path, None, "pread").peek(0, 1 << 13).strip().partition(b"\n")[0].strip()
    return os.fsdecode(re.split(rb"[/\s=]", re.sub(rb"(:\d+)?(\[[^\[]*\])?\Z", b"", line))[-1])


def _folder(folder: str, storage: Storage) -> Iterable[tuple[str, str | None]]:
    features = child_of(folder, "feats.scp")
    if storage.is_file(features) and storage.is_file(child_of(folder, "utt2spk")):
        return [(features, None)]
    found = storage.walk(folder, lambda name: not _is_ours(name))
    paths = [path for path in found if not path.lower().removesuffix(".gz").endswith(_NOTES)]
    if listings := [path for path in paths if path.lower().endswith(_LISTS)]:
        names = set(map(name_of, paths))
        repeating = {path for path in listings if _first_target(path, storage) in names}
        paths = [path for path in paths if path not in repeating]
    if not paths:
        raise MissingFileError(f"{folder}: the folder holds no feature files")
    return [(path, IN_FOLDER) for path in paths]


def _matches(text: str, path: str, storage: Storage, options: Options) -> list[str]:
    if not re.search(r"[*\[]" if is_web(path) else r"[*?\[]", text):
        if storage.is_remote:
            storage.version(path)  # The server's own words tell a missing bucket from a missing key.
        raise MissingFileError(f"{text!r}: no such file or folder")
    found = storage.glob(path if is_url(text) else text, options.cwd)
    matches = sorted(absolute(name, options.cwd) for name in found if not _is_ours(os.path.basename(name)))
    if "**" in text:
        matches = [match for match in matches if not storage.is_folder(match) and PARTIAL + "/" not in match]
    if not matches:
        raise MissingFileError(f"{text!r}: no file matches this pattern")
    return matches


def _expand(text: str, options: Options, storages: Storages) -> tuple[str, list[tuple[str, str | None]]]:
    """The place that `text` names, and its files."""
    path, declared = absolute(text, options.cwd), None
    is_local = bool(text) and not is_url(path)
    if is_local and LOCAL.is_file(path):
        return path, [(path, None)]
    if not (exists := is_local and LOCAL.exists(path)):
        if _CHAINED_URL.match(text):
            raise UsageError(f"{text!r}: fsspec's chained URLs are not read; give the last URL alone")
        specifier = read_specifier(text)
        if specifier.is_stream:
            remedy = either("use mmfeat.stream", "save it to a file first")
            raise UsageError(f"{text!r} can be read only once and in order; {remedy}")
        text, declared = specifier.location, specifier.table and specifier.table + ",p" * specifier.permissive
        path = absolute(text, options.cwd)
    storage = storages.of(path)
    exists = exists or (bool(text) and storage.exists(path))
    files: list[tuple[str, str | None]] = []
    for match in [path] if exists else _matches(text, path, storage, options):
        files += _folder(match, storage) if storage.is_folder(match) else [(match, declared)]
    return path, files


def find_inputs(texts: tuple[str, ...], options: Options) -> Inputs:
    if not texts:
        raise UsageError("the list of files to open is empty")
    storages = Storages(options.storage_options)
    storages.survey(texts)
    expanded = overlapped(lambda text: _expand(text, options, storages), texts)
    places, groups = zip(*expanded, strict=True)
    paths, declared = map(list, zip(*(file for group in groups for file in group), strict=True))
    if len(paths) == 1 and declared[0] != IN_FOLDER:
        inputs = one_file(paths[0], declared[0])
        column = f".{options.column.replace('*', 'names')}" if options.column else ""
        return inputs._replace(sidecar=paths[0] + column + SUFFIX)
    is_folder = len(places) == 1 and storages.of(places[0]).is_folder(places[0])
    urls = list(filter(is_url, paths))
    has_several_origins = len(set(map(origin_of, urls))) > 1 or 0 < len(urls) < len(paths)
    if has_several_origins or any(url != without_query(url) for url in urls):
        anchor, names, asked = urls[0], paths, list(map(without_user, places))
    else:
        anchor = places[0] if is_folder else os.path.dirname(os.path.commonprefix(paths))
        cut = len(anchor.rstrip("/")) + 1
        names, asked = [path[cut:] for path in paths], [os.path.relpath(place, anchor) for place in places]
    # Named for what was asked, so that a pattern keeps one sidecar as its matches change.
    digest = zlib.crc32(os.fsencode("\0".join([options.column or "", *asked])))
    folder = anchor if is_folder else folder_of(paths[0])
    return Inputs(anchor, names, declared, child_of(folder, f".{digest:08x}{SUFFIX}"))
