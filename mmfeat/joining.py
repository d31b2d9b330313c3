"""Several stores under one set of keys."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from .errors import MissingFileError, MissingKeyError, UsageError
from .formats.lists import COLUMNS, NoSuchColumn
from .opening import as_store
from .options import Path
from .store import Store

_DATA_FOLDER = {
    "feats": "feats.scp",
    "utt2spk": "utt2spk",
    "text": "text",
    "utt2num_frames": "utt2num_frames",
}


def _rows_in(other: Store, first: Store) -> np.ndarray:
    """For each key of `first`, its row in `other`, or -1."""
    found: list[Any] = [np.empty(0, np.int64)]
    for chunk in first.selection.chunks():
        found.append(other.index.whole().find_many(first.index.whole().packed_keys(chunk), len(chunk)))
    rows = np.concatenate(found)
    return np.where(other.selection.holds(rows), rows, -1)


class Join(Mapping[str, dict[str, Any]]):
    """A mapping from key to `{name: value}`. Every one of its `stores` has the same keys in the same order."""

    def __init__(self, stores: dict[str, Store]) -> None:
        self.stores = stores
        self._first = next(iter(stores.values()))

    def __getitem__(self, key: str) -> dict[str, Any]:
        return {name: store[key] for name, store in self.stores.items()}

    def __contains__(self, key: object) -> bool:
        return key in self._first

    def __iter__(self) -> Iterator[str]:
        return iter(self._first)

    def __len__(self) -> int:
        return len(self._first)

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<mmfeat.Join of {', '.join(self.stores)}: {len(self):,} keys>"

    @property
    def lengths(self) -> np.ndarray:
        """Those of the first store."""
        return self._first.lengths

    def key_at(self, position: int) -> str:
        return self._first.key_at(position)

    def subset(self, keys: Iterable[str]) -> Join:
        keys = list(self._first.subset(keys))
        return Join({name: store.subset(keys) for name, store in self.stores.items()})

    def shard(self, i: int, n: int) -> Join:
        return Join({name: store.shard(i, n) for name, store in self.stores.items()})

    def close(self) -> None:
        for store in self.stores.values():
            store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def join(*, intersect: bool = False, **stores: Any) -> Join:
    """Join stores, or paths to open, by key and in the order of the first.

    Raises `MissingKeyError` if any lacks a key of the first, unless `intersect` asks to drop those keys.
    Keys that only the later stores have are ignored, so a subset joins with a whole corpus's tables.
    """
    if not stores:
        raise UsageError("join needs at least one store, as in join(feats=a, ali=b)")
    opened = {name: as_store(store) for name, store in stores.items()}
    (first_name, first), *others = opened.items()
    rows: dict[str, Any] = {name: _rows_in(other, first) for name, other in others}
    rows[first_name] = first.selection.rows
    missing = {name: np.flatnonzero(rows[name] < 0) for name, _ in others}
    if gaps := {name: positions for name, positions in missing.items() if len(positions)}:
        if not intersect:
            reports = (
                f"{name} lacks {len(positions)} ({', '.join(repr(first.key_at(at)) for at in positions[:3])}"
                f"{', ...' * (len(positions) > 3)})"
                for name, positions in gaps.items()
            )
            raise MissingKeyError(
                f"of the {len(first)} keys of {first_name}, {' and '.join(reports)}; "
                "intersect=True keeps only the keys that all have"
            )
        rows[first_name] = first.selection.array()
        rows = {name: np.delete(found, np.concatenate(list(gaps.values()))) for name, found in rows.items()}
    return Join({name: each.with_rows(rows[name]) for name, each in opened.items()})


def _list_columns(path: str, raw: Any, options: dict[str, Any]) -> dict[str, Store]:
    raws = raw if isinstance(raw, Mapping) else dict.fromkeys(COLUMNS, raw)
    if unknown := raws.keys() - set(COLUMNS):
        raise UsageError(f"raw= names {min(unknown)!r}, and a list's columns are {' and '.join(COLUMNS)}")
    stores = {}
    for column in COLUMNS:
        try:
            of_column = options | {"format": "lst", "column": column, "raw": raws.get(column)}
            stores[column] = as_store(path, **of_column)
        except NoSuchColumn:
            if not stores or (isinstance(raw, Mapping) and column in raw):
                raise
    return stores


def open_joined(path: Path, *, intersect: bool = False, raw: Any = None, **options: Any) -> Join:
    """Open a Kaldi data folder or a ``.lst`` list as a join.

    A folder gives `feats`, and whichever of `utt2spk`, `text` and `utt2num_frames` it has. A list gives
    `inputs` and, if it has them, `labels`; `raw` may be a mapping with a dtype and width for each.
    The other options are those of `mmfeat.open`.
    """
    path = os.fsdecode(path)
    if not os.path.isdir(path):
        return join(intersect=intersect, **_list_columns(path, raw, options))
    paths = {name: os.path.join(path, file) for name, file in _DATA_FOLDER.items()}
    if not os.path.exists(paths["feats"]):
        raise MissingFileError(f"{path}: it has no feats.scp, so it is not a Kaldi data folder with features")
    stores = {name: as_store(file, **options) for name, file in paths.items() if os.path.exists(file)}
    return join(intersect=intersect, **stores)
