"""`mmfeat.convert`: from any store to any format that can be written."""

from __future__ import annotations

import functools
import os
from collections.abc import Container, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import parallel
from ..arriving import Arriving, one_pass
from ..errors import UsageError, option, warn
from ..formats.codec import Encoded
from ..formats.names import split_name
from ..formats.table import WRITABLE
from ..options import Path
from ..progress import Progress
from ..record import Readable
from ..store import Store
from ..write.copying import StoredRun, archive_record, archive_records, array_of
from ..write.destinations import Destination, check_scp, destination, refuse_existing
from ..write.keys import SortedKeys
from ..write.partial import files_in
from ..write.splitting import part_paths, publish_parts, staged_parts, surplus_parts
from ..write.writer import Writer

if TYPE_CHECKING:
    from concurrent.futures import Executor

# Dask and Slurm count mapped pages against a job's memory, and a pass never returns to a table's rows.
_DROP_PAGES_EVERY = 1 << 20


def _copy_to_archive(
    store: Store | Arriving, writer: Writer, compress: int | None, dtype: Any
) -> Iterator[int]:
    for item in archive_records(store, compress, writer.text, dtype):
        if isinstance(item, StoredRun):
            writer.write_run(item)
        else:
            writer.write_encoded(*item)
        yield len(writer)


def _copy_arrays(store: Store | Arriving, writer: Writer, compress: int | None, dtype: Any) -> Iterator[int]:
    lost: set[str] = set()

    def encoded(record: Readable) -> tuple[str, Encoded]:
        return record.key, archive_record(record, compress, writer.text, dtype)

    def decoded(record: Readable) -> tuple[str, dict[str, Any], np.ndarray]:
        return record.key, record.meta(), array_of(record, dtype)

    if writer.format == "ark":
        for key, (layout, pieces) in store.read_each(encoded):
            writer.write_encoded(key, layout, pieces)
            yield len(writer)
        return
    for key, meta, array in store.read_each(decoded):
        kept = {name: meta.pop(name) for name in writer.meta_names if name in meta}
        lost |= meta.keys() & {"rate", "rates"}
        writer.write(key, array, **kept)
        yield len(writer)
    if lost:
        warn(f"{writer.path}: the {writer.format} format has no place for the records' {min(lost)}")


def _write_part(
    settings: dict[str, Any], dtype: Any, give_keys: bool, task: tuple[Store | Arriving, Destination]
) -> SortedKeys | None:
    store, to = task
    compress = settings["compress"]
    settings = settings | {"compress": compress or None}
    earlier = _earlier_files(to, settings["suffix"])
    if isinstance(store, Store):
        _check_nothing_stale(earlier, store, to)
    writer = Writer(to, **settings)
    try:
        copy = _copy_to_archive if writer.format == "ark" and not writer.is_folder else _copy_arrays
        total = len(store) if isinstance(store, Store) else None
        with Progress(os.path.basename(to.path), total, " records") as progress:
            drop_at = _DROP_PAGES_EVERY
            for done in copy(store, writer, compress, dtype):
                progress.reach(done)
                if done >= drop_at and isinstance(store, Store):
                    store.index.table.sidecar.drop_pages()
                    drop_at = done + _DROP_PAGES_EVERY
        if isinstance(store, Arriving):  # Only now are its keys known.
            _check_nothing_stale(earlier, writer, to)
        if not give_keys:
            writer.forget_keys_on_close()
        writer.close()
    finally:
        writer.abort(keep=False)
    return writer.sorted_keys() if give_keys else None


def _stores_keys(to: Destination) -> bool:
    return to.format in ("ark", "npz") or to.is_folder


def _is_numbered(key: str, position: int, to: Destination) -> bool:
    """Whether the key is what reading the file would give anyway."""
    return to.format == "filetensor" and key.rpartition("/")[2] == str(position)


def _keys_would_be_lost(to: Destination, count: str) -> UsageError:
    return UsageError(
        f"{to.path}: a {to.format} file stores no keys, so those of {count} records would be lost; "
        f"write a folder, such as {split_name(to.path)[0]}/, in the {to.format} format"
    )


def _check_keys_survive(store: Store, to: Destination, split: int | None) -> None:
    if _stores_keys(to) or (len(store) == 1 and not split):
        return
    if split or to.format != "filetensor" or not all(_is_numbered(key, i, to) for i, key in enumerate(store)):
        raise _keys_would_be_lost(to, str(len(store)))


def _while_keys_survive(arriving: Arriving, to: Destination) -> Iterator[Readable]:
    numbered = True
    for position, record in enumerate(arriving.read_each(lambda record: record)):
        numbered = numbered and _is_numbered(record.key, position, to)
        if position and not numbered:
            raise _keys_would_be_lost(to, "several")
        yield record


def _earlier_files(to: Destination, suffix: str | None) -> dict[str, str]:
    """The files that a folder has from an earlier conversion, by their keys."""
    if not to.is_folder:
        return {}
    suffix = suffix or WRITABLE[to.format].suffix
    return {name.removesuffix(suffix): name for name in files_in(to.path) if name.endswith(suffix)}


def _check_nothing_stale(earlier: dict[str, str], keys: Container[str], to: Destination) -> None:
    """Files of an earlier conversion must not pass for part of this one."""
    for key, name in earlier.items():
        if key not in keys:
            raise UsageError(
                f"{to.path}: {name} would be left among the new files; remove it, or write elsewhere"
            )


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
        A store, perhaps normalised, or a path to open with the default options. An archive from ``ark:-``,
        ``ark:command |`` or a binary file object is converted as it arrives.
    path, scp, text, format, raw, suffix
        As for `Writer`.
    keys
        Only these records, in this order. Those of an archive from a pipe keep the order of their arrival.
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
    to = destination(path, scp, text, format, raw)
    if split is not None and (not isinstance(split, int) or split < 1 or to.is_folder or to.is_stream):
        raise UsageError(
            f"{option('split', split)} must be a positive number of files, and cannot go with a folder or a pipe"
        )
    paths = part_paths(to.path, split) if split else [to.path]
    with one_pass(source) as store:
        store = store if keys is None else store.subset(keys)
        if isinstance(store, Store):
            _check_keys_survive(store, to, split)
        elif split:
            raise store.cannot(f"{option('split')} needs the number of records beforehand")
        elif not _stores_keys(to):
            store = Arriving(store.name, store.options, _while_keys_survive(store, to))
        if not overwrite:
            refuse_existing([*paths, to.scp])
        index_dir = store.locator.output_index_dir if isinstance(store, Store) else store.options.index_dir
        settings = {"compress": compress, "raw": raw, "suffix": suffix, "index_dir": index_dir}
        if split and isinstance(store, Store):
            _write_split(store, to, paths, settings, dtype, executor)
        else:
            _write_part(settings, dtype, False, (store, to))
    return paths


def _write_split(
    store: Store,
    to: Destination,
    paths: list[str],
    settings: dict[str, Any],
    dtype: Any,
    executor: Executor | None,
) -> None:
    split, index_dir = len(paths), settings["index_dir"]
    if to.scp is not None:
        if to.format != "ark":
            raise UsageError(f"{to.path}: {option('scp')} is for Kaldi archives")
        check_scp(to.scp, paths)
    surplus = surplus_parts(to.path, split)
    write = functools.partial(_write_part, settings, dtype, to.scp is not None)
    with staged_parts(paths, index_dir) as staged:
        tasks = [(store.shard(i, split), to._replace(path=path, scp=None)) for i, path in enumerate(staged)]
        part_keys = [each for each in parallel.run(write, tasks, executor, "converting") if each is not None]
        publish_parts(staged, paths, surplus, to.scp, part_keys, index_dir)
