"""`mmfeat.convert`: from any store to any format that can be written."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from .. import formats, parallel
from ..atomic import scratch_name
from ..errors import UsageError, warn
from ..indexing import sidecar
from ..indexing.inputs import SUFFIX
from ..options import Path
from ..progress import Progress
from ..reading.contents import Contents
from ..reading.opening import as_contents
from ..write.copying import StoredRun, archive_record, archive_records, array_of
from ..write.destinations import WRITABLE, Destination, check_scp, destination, refuse_existing
from ..write.writer import Writer
from .indexing import export_scp

if TYPE_CHECKING:
    from concurrent.futures import Executor


def _copy_to_archive(contents: Contents, writer: Writer, compress: int | None, dtype: Any) -> Iterator[int]:
    for item in archive_records(contents, compress, writer.text, dtype):
        if isinstance(item, StoredRun):
            writer.write_run(item)
        else:
            writer.write_encoded(*item)
        yield len(writer)


def _copy_arrays(contents: Contents, writer: Writer, compress: int | None, dtype: Any) -> Iterator[int]:
    lost: set[str] = set()
    for key, place in contents.places():
        if writer.format == "ark":
            writer.write_encoded(key, *archive_record(place, compress, writer.text, dtype))
        else:
            meta = place.meta()
            kept = {name: meta.pop(name) for name in writer.meta_names if name in meta}
            lost |= meta.keys() & {"rate", "rates"}
            writer.write(key, array_of(place, dtype), **kept)
        yield len(writer)
    if lost:
        warn(f"{writer.path}: the {writer.format} format has no place for the records' {min(lost)}")


def _write_part(settings: dict[str, Any], dtype: Any, task: tuple[Contents, str]) -> None:
    contents, path = task
    compress = settings["compress"]
    settings = settings | {"compress": compress or None}
    writer = Writer(path, **settings)
    try:
        copy = _copy_to_archive if writer.format == "ark" and not writer.is_folder else _copy_arrays
        with Progress(os.path.basename(path), len(contents), " records") as progress:
            for done in copy(contents, writer, compress, dtype):
                progress.reach(done)
        writer.close()
    finally:
        writer.abort(keep=False)


def _check_keys_survive(contents: Contents, to: Destination, split: int | None) -> None:
    if to.format in ("ark", "npz") or to.is_folder or (len(contents) == 1 and not split):
        return
    numbered = to.format == "filetensor" and not split
    if not (numbered and all(key.rpartition("/")[2] == str(i) for i, key in enumerate(contents))):
        raise UsageError(
            f"{to.path}: a {to.format} file stores no keys, so those of {len(contents)} records would be lost; "
            f"write a folder, such as {formats.split_name(to.path)[0]}/, in the {to.format} format"
        )


def _check_nothing_stale(contents: Contents, folder: str, suffix: str) -> None:
    """Files of an earlier conversion must not pass for part of this one."""
    for name in os.listdir(folder) if os.path.isdir(folder) else ():
        if name.endswith(suffix) and name.removesuffix(suffix) not in contents:
            raise UsageError(
                f"{folder}: {name} would be left among the new files; remove it, or write elsewhere"
            )


def _write_split(
    contents: Contents,
    paths: list[str],
    scp: str | None,
    write: Any,
    executor: Executor | None,
    index_dir: str | None,
) -> None:
    """Old parts, which may be the source, stay until every new one is whole."""
    finals = list(map(os.path.realpath, paths))
    staged = list(map(scratch_name, finals)) if any(map(os.path.exists, finals)) else finals
    tasks = [(contents.shard(i, len(paths)), path) for i, path in enumerate(staged)]
    try:
        list(parallel.run(write, tasks, executor, "converting"))
        if scp and os.path.exists(scp):
            os.unlink(os.path.realpath(scp))
        for old, new in zip(staged, finals, strict=True):
            if old != new and os.path.exists(new):
                shutil.copymode(new, old)
            os.replace(old, new)
    finally:
        for path in staged if staged != finals else ():
            for leftover in path, *sidecar.places(path + SUFFIX, index_dir):
                with contextlib.suppress(OSError):
                    os.unlink(leftover)
    parts = [as_contents(path, index_dir=index_dir) for path in paths]
    if scp is not None:
        export_scp(parts, scp, sort=True)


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
    contents = as_contents(source)
    contents = contents if keys is None else contents.subset(keys)
    to = destination(path, scp, text, format, raw)
    _check_keys_survive(contents, to, split)
    if split is not None and (not isinstance(split, int) or split < 1 or to.is_folder):
        raise UsageError(f"split={split!r} must be a positive number of files, and cannot go with a folder")
    stem, ending = os.path.splitext(to.path)
    paths = [f"{stem}.{number}{ending}" for number in range(1, split + 1)] if split else [to.path]
    if not overwrite:
        refuse_existing([*paths, to.scp])
    if to.is_folder:
        _check_nothing_stale(contents, to.path, suffix or WRITABLE[to.format].suffix)
    index_dir = contents.index.options.index_dir
    settings = {"compress": compress, "text": to.text, "format": to.format, "raw": raw, "suffix": suffix}
    settings["index_dir"] = index_dir
    if split is None:
        _write_part(settings | {"scp": to.scp}, dtype, (contents, to.path))
        return paths
    if to.scp is not None:
        if to.format != "ark":
            raise UsageError(f"{to.path}: scp= is for Kaldi archives")
        check_scp(to.scp, paths)
    _write_split(
        contents, paths, to.scp, functools.partial(_write_part, settings, dtype), executor, index_dir
    )
    return paths
