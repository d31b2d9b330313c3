"""The commands that look into a store: info, ls, show and cat."""

from __future__ import annotations

import collections
import contextlib
import errno
import io
import math
import sys
from argparse import Namespace
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np

from ..arriving import Arriving
from ..errors import FileError, FormatError, UsageError
from ..formats import manifests
from ..formats.codec import Codec
from ..formats.kaldi.examples import Example
from ..formats.listing import ROW
from ..formats.names import split_name
from ..formats.sparse import Sparse
from ..formats.table import HEAD
from ..indexing.content import open_content
from ..indexing.files import Role
from ..record import Readable
from ..selection import CHUNK
from ..shapes import Shapes
from ..store import Store
from ..urls import child_of, folder_of
from .common import as_json, listed_keys, open_for_one_pass, open_store, require_keys, write_lines

_USUAL_FRAME_SHIFT, _HTK_TIME_UNIT = 0.01, 1e-7
_SPREAD = {"min": 0, "5%": 5, "median": 50, "95%": 95, "max": 100}


def _tally(values: np.ndarray, name: Callable[[int], Hashable] = int) -> dict[Hashable, int]:
    counts: collections.Counter[Hashable] = collections.Counter()
    for value, count in zip(*np.unique(values, return_counts=True), strict=True):
        counts[name(value)] += int(count)
    return dict(counts.most_common())


def _shapes(store: Store) -> Shapes:
    """The index has the shapes of stored records only, so those of segments are worked out one by one."""
    if not store.transforms:
        return store.shapes()
    codecs: dict[Codec, int] = {}
    files: dict[str, int] = {}

    def fields(record: Readable) -> tuple[Codec, str, tuple[int, ...], int]:
        stored = record.stored
        share = stored.nbytes * math.prod(record.shape) // max(1, math.prod(stored.shape))
        return stored.codec, stored.source.path, record.shape, share

    entries = np.zeros(len(store), ROW)
    columns = entries[["codec", "file", "rows", "cols", "nbytes"]]
    for at, (codec, path, shape, nbytes) in enumerate(store.read_each(fields)):
        codec = codec.of(codec.name, codec.dtype.str, codec.head, len(shape))
        number, file = codecs.setdefault(codec, len(codecs) + 1), files.setdefault(path, len(files))
        columns[at] = number, file, shape[0], math.prod(shape[1:]), nbytes
    return Shapes(entries, list(codecs))


def _folder_frame_shift(store: Store) -> float | None:
    """What the file `frame_shift` says, which a Kaldi data folder has beside its feats.scp."""
    index = store.index
    path = child_of(folder_of(index.inputs.path(0)), "frame_shift")
    storage = index.options.storage(path)
    try:
        if index.table.header.formats != ("scp",) or not storage.is_file(path):
            return None
    except FileError as error:
        if error.errno == errno.EACCES:  # Many servers say this of a file that they do not have.
            return None
        raise
    text = storage.open(path, None, "pread").peek(0, 100).decode("utf-8-sig", "replace")
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise FormatError(f"{path}: {text!r} is not a number of seconds; correct it, or pass --frame-shift")


def _manifest_frame_shifts(store: Store) -> dict[str, float]:
    index, shifts = store.index, dict[str, float]()
    for number in range(len(index.inputs.names)) if "lhotse" in index.table.header.formats else ():
        source = open_content(path := index.inputs.path(number), None, index.options)
        if index.file(number).role == Role.LIST and manifests.sniff(
            source.peek(0, HEAD), split_name(path)[1]
        ):
            shifts |= manifests.frame_shifts(source)
    return shifts


def _seconds(store: Store, shapes: Shapes, frame_shift: float | None) -> float | None:
    """Audio has its rate and frames have a shift: the one given, else a stated one, else the usual one."""
    codecs, numbers = shapes.codecs, shapes.entries["codec"] - 1
    is_timed = np.array([codec.is_audio or codec.has_frames for codec in codecs], bool)[numbers]
    if not is_timed.any():
        return None
    shifts = np.where(is_timed, frame_shift or _folder_frame_shift(store) or _USUAL_FRAME_SHIFT, 0)
    if not frame_shift and (stated := _manifest_frame_shifts(store)):
        shifts = np.array([stated.get(key, shift) for key, shift in zip(store, shifts.tolist(), strict=True)])
    may_state = np.array([codec.is_audio or (codec.has_meta and not frame_shift) for codec in codecs], bool)
    for at in np.flatnonzero(may_state[numbers] & is_timed).tolist():
        meta = store.info(store.key_at(at)).meta
        if "rate" in meta:
            shifts[at] = 1 / max(meta["rate"], 1)
        elif meta.get("period", 0) > 0:
            shifts[at] = meta["period"] * _HTK_TIME_UNIT
    return float(shapes.lengths() @ shifts)


def _summary(store: Store, frame_shift: float | None) -> dict[str, Any]:
    index, shapes = store.index, _shapes(store)
    lengths, widths = shapes.lengths(), shapes.widths()
    numbers, codecs = shapes.entries["codec"] - 1, shapes.codecs
    used = [codecs[number] for number in np.unique(numbers)]
    has_width = np.array([codec.ndim > 1 for codec in codecs], bool)[numbers]
    # Vectors of reals that all have one length are embeddings, and that length is their width.
    are_vectors = all(codec.ndim == 1 and codec.dtype.kind == "f" and not codec.is_audio for codec in used)
    if are_vectors and len(store) and lengths.min() == lengths.max():
        widths, has_width = lengths, lengths > 0
    seconds = _seconds(store, shapes, frame_shift)
    spread = np.percentile(lengths, list(_SPREAD.values()), method="nearest").tolist() if len(store) else []
    return {
        "format": ", ".join(index.table.header.formats),
        "files": len(np.unique(shapes.entries["file"])),
        "records": len(store),
        "frames": int(lengths.sum()),
        "hours": None if seconds is None else seconds / 3600,
        "lengths": dict(zip(_SPREAD, spread, strict=False)),
        "widths": _tally(widths[has_width & (lengths > 0)]),
        "encodings": _tally(numbers, lambda number: codecs[number].name),
        "dtypes": _tally(numbers, lambda number: codecs[number].dtype.name),
        "bytes": int(shapes.entries["nbytes"].sum()),
        "sidecar": index.base.sidecar.path,
        "sidecar_was": index.sidecar_was,
    }


def info(args: Namespace) -> None:
    """Summarise the records: their number, lengths, widths, encodings and size."""
    summary = _summary(open_store(args), args.frame_shift)
    if args.json:
        return write_lines([as_json(summary)])
    was = summary.pop("sidecar_was")
    summary["sidecar"] = (
        f"{summary['sidecar'] or 'in memory only'} ({was if was == 'fresh' else f'was {was}, now built'})"
    )
    summary["lengths"] = ", ".join(f"{name} {value:,}" for name, value in summary["lengths"].items())
    lines = []
    for name, value in summary.items():
        if isinstance(value, dict):
            shown = [f"{each} ({count:,})" if len(value) > 1 else str(each) for each, count in value.items()]
            value = ", ".join(shown[:8]) + f" and {len(shown) - 8} more" * (len(shown) > 8)
        elif isinstance(value, int | float):
            value = f"{value:.3g}" if value < 100 else f"{value:,.0f}"
        if value:
            lines.append(f"{name:<10} {value}")
    return write_lines(lines)


def ls(args: Namespace) -> None:
    """List keys and shapes, from the index alone."""
    store = open_store(args)
    store = store if args.prefix is None else store.prefix(args.prefix)
    shapes = _shapes(store)
    heights, widths = shapes.lengths(), shapes.widths()
    for at, rows in zip(range(0, len(store), CHUNK), store.selection.chunks(), strict=True):
        keys = store.index.whole().names(rows)
        columns = (column[at : at + CHUNK].tolist() for column in (heights, widths, shapes.entries["codec"]))
        if args.lengths and not args.json:
            write_lines([f"{key} {height}" for key, height in zip(keys, next(columns), strict=True)])
            continue
        kinds = list(zip(*columns, strict=True))
        texts = {}
        for height, width, number in set(kinds):
            codec = shapes.codecs[number - 1]
            shape = codec.shape(height, width)
            fields = {"shape": shape, "dtype": codec.dtype.name, "codec": codec.name}
            plain = f"{'x'.join(map(str, shape)) or '-'} {codec.name}"
            texts[height, width, number] = as_json(fields)[1:] if args.json else plain
        fronts = (f'{{"key": {as_json(key)},' for key in keys) if args.json else keys
        write_lines([f"{front} {texts[kind]}" for front, kind in zip(fronts, kinds, strict=True)])


def _plain(value: Any) -> Any:
    """The value in JSON's terms, which have no NaN or infinity."""
    if isinstance(value, Example):
        return {
            name: {"indexes": member.indexes, "features": _plain(member.features)}
            for name, member in value.items()
        }
    if isinstance(value, Sparse):
        return {"indptr": value.indptr, "indices": value.indices, "data": _plain(value.data)}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "biu":
        if value.dtype.kind != "f":
            return np.vectorize(str, otypes=[object])(value)
        return np.where(
            np.isfinite(value), np.asarray(value, np.float64).astype(object), np.asarray(value).astype(str)
        )
    return value


def _lines(value: Any) -> Iterator[str]:
    if isinstance(value, Example):
        for name, member in value.items():
            yield f"{name}: {len(member.indexes)} indexes"
            supervision = member.supervision and member.supervision._replace(fsts=(), alignment_pdfs=None)[:5]
            yield from _lines(member.features) if not supervision else [f"chain supervision {supervision}"]
    elif isinstance(value, Sparse):
        for low, high in zip(value.indptr[:-1], value.indptr[1:], strict=True):
            yield " ".join(
                f"{i}:{x!s}" for i, x in zip(value.indices[low:high], value.data[low:high], strict=True)
            )
    elif isinstance(value, tuple) or (isinstance(value, np.ndarray) and value.ndim > 1):
        for part in value:
            yield from _lines(part)
            if np.ndim(part) > 1:
                yield ""
    else:
        yield " ".join(map(str, value)) if np.ndim(value) else str(value)


def show(args: Namespace) -> None:
    """Print or draw one record's values."""
    store = open_store(args)
    require_keys(store, [args.key])
    about = store.info(args.key)
    if args.rows != slice(None) and not about.shape:
        raise UsageError(f"{args.key!r} is a {about.codec} record, which has no rows")
    if args.cols != slice(None) and len(about.shape) < 2:
        raise UsageError(f"{args.key!r} has the shape {about.shape}, so it has no columns; use --rows")
    if args.cols != slice(None):
        if not range(about.shape[-1])[args.cols]:
            raise UsageError(f"--cols chooses none of the {about.shape[-1]} columns of {args.key!r}")
        value = store[args.key, args.rows, ..., args.cols]
    else:
        value = store[args.key] if args.rows == slice(None) else store[args.key, args.rows]
    if args.plot:
        from .plotting import plot

        plot(value, about, args.rows, args.cols, args.plot)
    elif args.json:
        fields = {"key": args.key, "shape": about.shape, "dtype": about.dtype.name, "codec": about.codec}
        write_lines([as_json(fields | about.meta | {"values": _plain(value)})])
    else:
        for line in _lines(value):
            write_lines([line])


def cat(args: Namespace) -> None:
    """Write records to standard output as a Kaldi archive."""
    if args.text and args.compress:
        raise UsageError("--text and --compress cannot go together")
    with open_for_one_pass(args) as store:
        if args.chosen or args.keys:
            keys = args.chosen + (listed_keys(args) if args.keys else [])
            if isinstance(store, Store):
                require_keys(store, keys)
            store = store.subset(keys)
        _write_archive(args, store)


def _write_archive(args: Namespace, store: Store | Arriving) -> None:
    from ..write.appending import Appender
    from ..write.copying import StoredRun, archive_records
    from ..write.keys import archive_key

    if sys.stdout.isatty() and not args.text:
        raise UsageError("an archive is binary; send it to a pipe or a file, or add --text")
    # A terminal gets each record through `write_lines`, which escapes what could control it.
    shown = io.BytesIO() if sys.stdout.isatty() else None
    output = Appender(sys.stdout.buffer if shown is None else shown)
    for item in archive_records(store, args.compress, args.text):
        if isinstance(item, StoredRun):
            output.append([item.data], len(item.data))
        else:
            key, layout, pieces = item
            output.append_record(archive_key(key), layout, pieces)
        if shown is not None:
            write_lines(shown.getvalue().decode("utf-8", "surrogateescape").splitlines())
            shown.truncate(shown.seek(0))
