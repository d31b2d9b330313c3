"""`mmfeat.convert`: from any store to any format that can be written."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from .. import formats, parallel
from ..errors import MissingFileError, UsageError, warn
from ..indexing.table import COMMAND
from ..options import Path
from ..progress import Progress
from ..reading.opening import as_store
from ..reading.store import Store
from ..writing.copying import archive_record, array_of
from ..writing.writer import Writer, check_scp, destination, format_for, is_folder
from .indexing import export_scp

if TYPE_CHECKING:
    from concurrent.futures import Executor


def _write_part(settings: dict[str, Any], dtype: Any, task: tuple[Store, str]) -> None:
    store, path = task
    compress = settings["compress"]
    settings = settings | {"compress": compress or None}
    writer = Writer(path, **settings)
    try:
        lost: set[str] = set()
        with Progress(os.path.basename(path), len(store), " records") as progress:
            for key, place in store._places():
                if writer.format == "ark":
                    writer.write_encoded(key, *archive_record(place, compress, writer.text, dtype))
                else:
                    meta = place.meta()
                    kept = {name: meta.pop(name) for name in writer.meta_names if name in meta}
                    lost |= meta.keys() & {"rate", "rates"}
                    writer.write(key, array_of(place, dtype), **kept)
                progress.advance()
        if lost:
            warn(f"{path}: the {writer.format} format has no place for the records' {min(lost)}")
        writer.close()
    finally:
        writer.abort(keep=False)


def _part_paths(path: str, split: int | None) -> list[str]:
    if split is None:
        return [path]
    if not isinstance(split, int) or split < 1 or is_folder(path):
        raise UsageError(f"split={split!r} must be a positive number of files, and cannot go with a folder")
    stem, suffix = os.path.splitext(path)
    return [f"{stem}.{number}{suffix}" for number in range(1, split + 1)]


def _check_keys_survive(store: Store, path: str, name: str, split: int | None) -> None:
    if name in ("ark", "npz") or is_folder(path) or (len(store) == 1 and not split):
        return
    stem = formats.split_name(path)[0]
    numbered = name == "filetensor" and not split
    if not (numbered and all(key.rpartition("/")[2] == str(i) for i, key in enumerate(store))):
        raise UsageError(
            f"{path}: a {name} file stores no keys, so those of {len(store)} records would be lost; "
            f"write a folder, such as {stem}/, in the {name} format"
        )


def _check_not_sources(store: Store, paths: list[str]) -> None:
    """One part must not replace a file that another has yet to read."""
    reader, written = store._reader, set(map(os.path.realpath, paths))
    for number in range(len(reader.index.table.files)):
        with contextlib.suppress(MissingFileError):
            file = reader.index.file(number)
            if (
                file.role != COMMAND
                and (path := os.path.realpath(reader.archives.path(number, file))) in written
            ):
                raise UsageError(f"{path}: a split conversion cannot replace its own source; write elsewhere")


def convert(
    source: Any,
    path: Path,
    *,
    keys: Iterable[str] | None = None,
    scp: Path | None = None,
    compress: int | None = None,
    text: bool = False,
    format: str | None = None,
    raw: tuple[Any, int] | None = None,
    suffix: str | None = None,
    dtype: Any = None,
    split: int | None = None,
    overwrite: bool = False,
    executor: Executor | None = None,
) -> list[str]:
    """Write a store's records to `path`, and give the paths written.

    A record that keeps its encoding is copied as bytes, so a compressed corpus stays exact.

    Parameters
    ----------
    source
        A store, perhaps normalised, or a path to open with the default options.
    path, scp, text, format, raw, suffix
        As for `Writer`.
    keys
        Only these records, in this order.
    compress
        Kaldi's method 1 to 7, or 0 to decompress. By default each record stays as it is.
    dtype
        Round reals to this dtype, which a format's own limits never do silently.
    split
        Write so many files, ``out.1.ark`` and on, under one scp.
    overwrite
        Replace what exists.
    executor
        Where to write the files of a split.
    """
    store = as_store(source, {})
    store = store if keys is None else store.subset(keys)
    path, scp, text = destination(path, scp, text)
    name = format_for(path, format, raw)
    _check_keys_survive(store, path, name, split)
    paths = _part_paths(path, split)
    existing = [
        each
        for each in (*paths, scp)
        if each and os.path.exists(each) and (not is_folder(each) or os.listdir(each))
    ]
    if existing and not overwrite:
        raise UsageError(f"{existing[0]}: it exists already; pass overwrite=True to replace it")
    index_dir = store._reader.index.options.index_dir
    settings = {
        "compress": compress,
        "text": text,
        "format": name,
        "raw": raw,
        "suffix": suffix,
        "index_dir": index_dir,
    }
    if split is None:
        _write_part(settings | {"scp": scp}, dtype, (store, path))
        return paths
    if scp is not None:
        if name != "ark":
            raise UsageError(f"{path}: scp= is for Kaldi archives")
        check_scp(scp, paths)
    if existing:
        _check_not_sources(store, existing)
    if scp and scp in existing:
        os.unlink(scp)  # It is wrong as soon as the first part is replaced.
    tasks = [(store.shard(i, split), os.path.abspath(part)) for i, part in enumerate(paths)]
    list(parallel.run(functools.partial(_write_part, settings, dtype), tasks, executor, "converting"))
    if scp is not None:
        export_scp((as_store(part, {"index_dir": index_dir}) for part in paths), scp, sort=True)
    return paths
