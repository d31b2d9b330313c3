"""The options of `mmfeat.open`, checked once."""

from __future__ import annotations

import os
import re
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .errors import UsageError, option
from .formats.kaldi.kinds import KINDS
from .kernels.jit import undisturbed
from .storage.storage_options import NO_OPTIONS, StorageOptions
from .storage.storages import Storage, Storages
from .urls import is_url

Path: TypeAlias = "str | os.PathLike[str]"

_CHOICES: dict[str, tuple[str, ...]] = {
    "keys": ("record", "stem", "path"),
    "duplicates": ("error", "first", "last"),
    "io": ("auto", "mmap", "pread"),
}


class Options(NamedTuple):
    """Paths are absolute and the environment has been read, so these mean the same in any process."""

    cwd: str
    format: str | None = None
    raw: tuple[str, int] | None = None
    column: str | None = None
    keys: str = "record"
    root: str | None = None
    renamed: bool = False
    index_dir: str | None = None
    salvage: bool = False
    duplicates: str = "error"
    allow_pipes: bool = False
    io: str = "auto"
    segments: str | None = None
    allow_remote: bool = False
    storage_options: StorageOptions = NO_OPTIONS
    thorough: bool = False
    """For `verify` alone: an archive is scanned in any doubt about an scp's line, however large it is."""

    @property
    def kind(self) -> str | None:
        return self.format if self.format in KINDS else None

    def for_table(self, format: str | None) -> Options:
        """Those for a side table: where sidecars go and what is allowed, but nothing that describes the files."""
        kept = ("index_dir", "allow_pipes", "allow_remote", "storage_options", "io")
        return Options(os.getcwd(), format, **{name: getattr(self, name) for name in kept})

    def storage(self, path: str) -> Storage:
        return Storages(self.storage_options).of(path)


_NAMES = [name for name in Options._fields if name not in ("cwd", "thorough")]


def checked_raw(raw: Any) -> tuple[str, int]:
    try:
        name, width = raw
        dtype = np.dtype(name)
        if name is None or dtype.kind not in "iuf" or not 0 < width.__index__() < 1 << 31:
            raise ValueError
    except (TypeError, ValueError, AttributeError, SyntaxError):
        raise UsageError(
            f"raw= takes a numeric dtype and a width, such as ('float32', 187), not {raw!r}"
        ) from None
    return dtype.str, int(width)


def make_options(**given: Any) -> Options:
    if unknown := given.keys() - set(_NAMES):
        raise UsageError(f"there is no option {min(unknown)!r}; the options are {', '.join(_NAMES)}")
    all_choices = dict(_CHOICES)
    if given.get("format") is not None:
        with undisturbed():
            from .formats.table import FORMATS, LISTS

        all_choices["format"] = (*FORMATS, *LISTS, *KINDS)
    for name, choices in all_choices.items():
        if name in given and given[name] not in choices:
            raise UsageError(f"{option(name, given[name])} is unknown; choose from {', '.join(choices)}")
    column = given.get("column")
    if column is not None and not (isinstance(column, str) and re.fullmatch(r"[^./\0][^/\0]{0,99}", column)):
        raise UsageError(f"{option('column', column)} is no column; give one such as 'fbank.npy' or 'labels'")
    if given.get("raw") is not None:
        given["raw"] = checked_raw(given["raw"])
    for name in "allow_pipes", "allow_remote":
        if given.get(name) is None:
            given[name] = os.environ.get(f"MMFEAT_{name.upper()}") == "1"
    given["index_dir"] = given.get("index_dir") or os.environ.get("MMFEAT_INDEX_DIR") or None
    if not isinstance(given.get("storage_options"), StorageOptions):
        given["storage_options"] = StorageOptions(given.get("storage_options"))
    cwd = os.getcwd()
    for name in "root", "index_dir", "segments":
        if given.get(name) is not None:
            given[name] = absolute(given[name], cwd)
    if is_url(given["index_dir"] or ""):
        raise UsageError(f"{option('index_dir')} must be a local folder, not {given['index_dir']}")
    return Options(cwd, **given)


def absolute(path: Path, cwd: str) -> str:
    """`path` from `cwd`. Unlike abspath it keeps `..`, which means something else after a symlink. A URL stays."""
    text = os.fsdecode(path)
    if "\0" in text:
        raise UsageError(f"{text!r} cannot be a path: it holds a NUL")
    if is_url(text):
        if not text.startswith("file://"):
            return text
        text = text.removeprefix("file://")
    joined = os.path.join(cwd, text)
    return joined if ".." in joined.split("/") else os.path.normpath(joined)
