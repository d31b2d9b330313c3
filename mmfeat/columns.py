"""Every column of some tar or zip files, each as a store."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

from .datafolder import DATA, present
from .errors import MissingFileError, UsageError
from .formats.listing import encode_key
from .formats.members import NAMES, columns_of
from .formats.names import CONTAINERS
from .formats.table import by_suffix
from .indexing.inputs import as_texts, find_inputs
from .opening import as_store
from .options import Path, make_options
from .store import Store
from .urls import without_query

# Lhotse Shar's stand-ins for data that a cut does not have.
_ABSENT = ("nodata", "nometa")


def are_containers(source: Path | Iterable[Path], options: dict[str, Any]) -> bool:
    texts = as_texts(source)
    if not isinstance(source, str | bytes | os.PathLike):  # Nothing else can be joined from a list of paths.
        return True
    first = texts[0]
    if first == without_query(first) and present(first, DATA, make_options(**options).storage(first)):
        return False
    if options.get("format"):
        return options["format"] in CONTAINERS
    try:
        inputs = find_inputs(texts, make_options(**options))
    except MissingFileError:
        return False
    paths = map(inputs.path, range(len(inputs.names)))
    return any(by_suffix(path) in CONTAINERS for path in paths)


def open_columns(source: Path | Iterable[Path], raw: Any, options: dict[str, Any]) -> dict[str, Store]:
    """Columns of arrays come first, since a join takes its lengths from its first store."""
    if options.get("segments") is not None:
        raise UsageError(
            "segments= cuts audio, and a join of tar or zip files has other columns too; "
            "open the audio's column with it, and join that"
        )
    with as_store(source, **options | {"column": NAMES, "duplicates": "first", "keys": "record"}) as names:
        found, anchor = columns_of(list(map(encode_key, names))), names.name
    columns = [column for column in found if column not in ("", *_ABSENT)]
    if not columns:
        raise UsageError(f"{anchor}: no member is named like KEY.COLUMN")
    raws = raw if isinstance(raw, Mapping) else dict.fromkeys(columns, raw)
    if unknown := raws.keys() - set(columns):
        raise UsageError(f"raw= names {min(unknown)!r}, and the columns are {', '.join(columns)}")
    stores = {}
    for column in columns:
        store = as_store(source, **options | {"column": column, "raw": raws.get(column)})
        # The column npy would also take a.pitch.npy, as the key a.pitch.
        longer = tuple("." + other[: -len(column) - 1] for other in columns if other.endswith("." + column))
        if longer:
            store = store.subset([key for key in store if not key.endswith(longer)])
        stores[column] = store
    return dict(
        sorted(stores.items(), key=lambda item: not any(c.is_array for c in item[1].index.table.codecs))
    )
