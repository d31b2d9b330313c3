"""The tables of a Kaldi data folder."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from .errors import MissingFileError
from .opening import as_store
from .options import make_options
from .storage.storages import LOCAL, Storage
from .store import Store
from .urls import child_of, without_query

DATA = ("feats.scp", "wav.scp")
"""A data folder has at least one of these."""
_USUAL = ("utt2spk", "text", "utt2num_frames")


def present(folder: str, names: Iterable[str], storage: Storage = LOCAL) -> list[str]:
    return [name for name in names if storage.exists(child_of(folder, name))]


def is_data_folder(path: str, options: Mapping[str, Any]) -> bool:
    """Whether the path is meant as one. A web server may have the files, and no page that lists them."""
    storage = make_options(**options).storage(path)
    return storage.is_folder(path) or (path == without_query(path) and bool(present(path, DATA, storage)))


def open_tables(folder: str, further: Iterable[str], options: Mapping[str, Any]) -> dict[str, Store]:
    """The features or else the audio, the usual tables and the further ones, by their names less ``.scp``."""
    has = functools.partial(present, folder, storage=make_options(**options).storage(folder))
    if not (data := has(DATA)):
        raise MissingFileError(
            f"{folder}: it has no feats.scp and no wav.scp, so it is not a Kaldi data folder"
        )
    segments = options.get("segments") or (child_of(folder, "segments") if has(["segments"]) else None)
    stores = {}
    for name in dict.fromkeys([data[0], *has(_USUAL), *further]):
        file = name if has([name]) or not has([f"{name}.scp"]) else f"{name}.scp"
        of_table = {**options, "segments": segments if file == "wav.scp" else None}
        stores[name.removesuffix(".scp")] = as_store(child_of(folder, file), **of_table)
    return stores
