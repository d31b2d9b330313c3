"""Several stores under one set of keys."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from .columns import are_containers, open_columns
from .datafolder import is_data_folder, open_tables
from .errors import MissingKeyError, UsageError
from .formats.lists import COLUMNS, NoSuchColumn
from .opening import as_store
from .options import Path
from .store import Store, as_mask

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


def rows_in(other: Store | Column, first: Store) -> np.ndarray:
    """For each key of `first`, its row in `other`, or -1. Every row of a mapping is 0."""
    if isinstance(other, Column):
        return np.fromiter((key in other.mapping for key in first), np.int64, len(first)) - 1
    found: list[Any] = [np.empty(0, np.int64)]
    for chunk in first.selection.chunks():
        found.append(other.index.whole().find_many(first.index.whole().packed_keys(chunk), len(chunk)))
    rows = np.concatenate(found)
    return np.where(other.selection.holds(rows), rows, -1)


class Column(Mapping[str, Any]):
    """A mapping as a member of a join, narrowed to the join's keys."""

    def __init__(self, keys: Store, mapping: Mapping[str, Any]) -> None:
        self._keys, self.mapping = keys, mapping

    def __getitem__(self, key: str) -> Any:
        if key not in self._keys:
            raise self._keys.missing([key])
        return self.mapping[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


class Join(Mapping[str, dict[str, Any]]):
    """A mapping from key to `{name: value}`. Every one of its `stores` has the same keys in the same order."""

    def __init__(self, stores: Mapping[str, Store | Column]) -> None:
        self._first = first = cast(Store, next(iter(stores.values())))
        self.stores: dict[str, Store | Column] = {
            name: Column(first, member.mapping) if isinstance(member, Column) else member
            for name, member in stores.items()
        }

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

    def subset(self, keys: Iterable[str] | ArrayLike) -> Join:
        """The join of these keys, or of the records where a mask such as `join.lengths >= 200` is true."""
        mask = as_mask(keys, len(self))
        chosen = list(self._first.subset(keys)) if mask is None else mask
        return self._narrowed(lambda store: store.subset(chosen))

    def shard(self, i: int, n: int) -> Join:
        return self._narrowed(lambda store: store.shard(i, n))

    def _narrowed(self, narrow: Callable[[Store], Store]) -> Join:
        return Join(
            {name: narrow(each) if isinstance(each, Store) else each for name, each in self.stores.items()}
        )

    def close(self) -> None:
        for store in self.stores.values():
            if isinstance(store, Store):
                store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _member(given: Any, first: Store) -> Store | Column:
    is_mapping = isinstance(given, Mapping) and not isinstance(given, Store)
    return Column(first, given) if is_mapping else as_store(given)


def join(*, intersect: bool = False, **stores: Any) -> Join:
    """Join stores, paths to open and mappings, by key and in the order of the first.

    Raises `MissingKeyError` if any lacks a key of the first, unless `intersect` asks to drop those keys.
    Keys that only the later stores have are ignored, so a subset joins with a whole corpus's tables.
    """
    if not stores:
        raise UsageError("join needs at least one store, as in join(feats=a, ali=b)")
    first_name = next(iter(stores))
    first = as_store(stores.pop(first_name))
    others = [(name, _member(given, first)) for name, given in stores.items()]
    rows: dict[str, Any] = {name: rows_in(other, first) for name, other in others}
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
    members = [(first_name, first), *others]
    return Join(
        {name: each.with_rows(rows[name]) if isinstance(each, Store) else each for name, each in members}
    )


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


def open_joined(
    path: Path, *, intersect: bool = False, tables: Iterable[str] = (), raw: Any = None, **options: Any
) -> Join:
    """Open tar or zip files, a Kaldi data folder or a ``.lst`` list as a join.

    Tar and zip files, which may be a glob or a list, give each of their columns, such as ``fbank.npy`` and ``txt``.
    A data folder gives `feats`, or without a feats.scp `wav`, cut by its segments. It also gives whichever of
    `utt2spk`, `text` and `utt2num_frames` it has, and the further `tables`: ``vad.scp`` becomes `vad`. A list gives
    `inputs` and, if it has them, `labels`; `raw` may be a mapping with a dtype and width for each.
    The other options are those of `mmfeat.open`.
    """
    further = [tables] if isinstance(tables, str) else list(tables)
    if not further and are_containers(path, options):
        return join(intersect=intersect, **open_columns(path, raw, options))
    path = os.fsdecode(path)
    if is_data_folder(path, options):
        return join(intersect=intersect, **open_tables(path, further, options))
    if further:
        raise UsageError(f"{path}: tables= names files of a data folder, and this is no folder")
    return join(intersect=intersect, **_list_columns(path, raw, options))
