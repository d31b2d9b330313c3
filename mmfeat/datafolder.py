"""The tables of a Kaldi data folder."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

from .errors import MissingFileError
from .opening import as_store
from .store import Store

DATA = ("feats.scp", "wav.scp")
"""A data folder has at least one of these."""
_USUAL = ("utt2spk", "text", "utt2num_frames")


def present(folder: str, names: Iterable[str]) -> list[str]:
    return [name for name in names if os.path.exists(os.path.join(folder, name))]


def open_tables(folder: str, further: Iterable[str], options: Mapping[str, Any]) -> dict[str, Store]:
    """The features or else the audio, the usual tables and the further ones, by their names less ``.scp``."""
    if not (data := present(folder, DATA)):
        raise MissingFileError(
            f"{folder}: it has no feats.scp and no wav.scp, so it is not a Kaldi data folder"
        )
    segments = options.get("segments") or (
        os.path.join(folder, "segments") if present(folder, ["segments"]) else None
    )
    stores = {}
    for name in dict.fromkeys([data[0], *present(folder, _USUAL), *further]):
        file = name if present(folder, [name]) or not present(folder, [f"{name}.scp"]) else f"{name}.scp"
        of_table = {**options, "segments": segments if file == "wav.scp" else None}
        stores[name.removesuffix(".scp")] = as_store(os.path.join(folder, file), **of_table)
    return stores
