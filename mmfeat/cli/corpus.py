"""The commands that work through a whole corpus: index, convert, stats and verify."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

import numpy as np

import mmfeat

from .. import parallel
from ..arriving import Arriving
from ..atomic import writing_errors
from ..errors import Message, UsageError, printable
from ..formats.kaldi import records
from ..formats.lists import COLUMNS, NoSuchColumn
from ..jobs.indexing import index_with
from ..options import Options, make_options
from ..specifiers import STANDARD_STREAM, write_specifier
from ..store import Store
from ..transforms import statistics
from ..urls import without_credentials
from ..write.appending import Appender
from ..write.destinations import Destination, destination, open_whole, refuse_existing
from .common import (
    as_json,
    is_piped,
    listed_keys,
    open_for_one_pass,
    open_options,
    open_table,
    workers,
    write_lines,
)

# Where speech synthesis recipes expect each column's normalised files.
_TTS_LAYOUT = {"inputs": ("label", ".lab"), "labels": ("cmp", ".cmp")}


def _index_one(options: Options, file: str) -> int:
    return len(index_with(file, options))


def index(args: Namespace) -> None:
    """Scan each file once and save its sidecar."""
    options = make_options(**open_options(args))  # Here, since workers may have another working directory.
    with workers(args) as executor:
        if len(args.files) == 1:
            counts = [len(index_with(args.files[0], options, executor))]
        else:
            index_one = functools.partial(_index_one, options)
            counts = list(parallel.run(index_one, args.files, executor, "indexing", overlap=True))
    if args.scp:
        index_with(args.files, options, scp=args.scp)
    if sys.stderr.isatty():
        for file, count in zip(args.files, counts, strict=True):
            print(printable(f"{without_credentials(file)}: {count:,} records"), file=sys.stderr)


def _is_list(args: Namespace) -> bool:
    """Whether the input is a .lst list, with no one column chosen."""
    return (
        not args.column
        and len(args.files) == 1
        and (args.format == "lst" or args.files[0].lower().endswith(".lst"))
    )


@contextlib.contextmanager
def _columns(args: Namespace) -> Iterator[dict[str | None, Store | Arriving]]:
    """The input's records, or those of each column that a list has."""
    if _is_list(args) and is_piped(args):
        raise UsageError("a list from a pipe gives one column; choose it with --column")
    with contextlib.ExitStack() as stack:
        first = "inputs" if _is_list(args) else args.column
        stores = {first: stack.enter_context(open_for_one_pass(args, first))}
        if _is_list(args):
            with contextlib.suppress(NoSuchColumn):
                stores["labels"] = stack.enter_context(open_for_one_pass(args, "labels"))
        yield stores


def _headerless_form(store: Store | Arriving, dtype: str | None) -> tuple[str, int]:
    """The dtype and width of a record that is not empty, which the others must share."""
    if isinstance(store, Arriving):
        model = store.first_with_rows()
    else:
        model = store.record(store.key_at(int(store.lengths.argmax()))) if len(store) else None
    if model is None:
        return dtype or "float32", 1
    return dtype or model.dtype.name, model.shape[-1] if len(model.shape) > 1 else 1


def _normalized(args: Namespace, store: Store | Arriving) -> Store | Arriving:
    saved = statistics.load(
        args.normalize, store.options, functools.partial(open_table, args, root=args.root)
    )
    return store.normalized(
        saved.stats, variance=saved.scales if args.variance is None else args.variance, by=args.by
    )


def convert(args: Namespace) -> None:
    """Write the records in another format, compressed, split, normalised or in part."""
    if not args.normalize and (args.by or args.variance is not None):
        raise UsageError("--by and --variance go with --normalize")
    with _columns(args) as stores:
        _convert_columns(args, stores)


def _convert_columns(args: Namespace, stores: dict[str | None, Store | Arriving]) -> None:
    as_tts = None not in stores and not args.column
    if as_tts and not (args.destination.endswith("/") or os.path.isdir(args.destination)):
        raise UsageError(
            f"{args.destination}: a list's columns go to a folder; end it with '/', or give --column"
        )
    keys = listed_keys(args) if args.keys else None
    with workers(args) as executor:
        for column, store in stores.items():
            # Keys are chosen first, so that the other records need no statistics.
            store = store if keys is None else store.subset(keys)
            store = _normalized(args, store) if args.normalize else store
            path, suffix, to, dtype, raw = args.destination, args.suffix, args.to, args.dtype, None
            if as_tts:
                folder, usual = _TTS_LAYOUT[column or ""]
                path, to = os.path.join(path, folder, ""), to or "headerless"
                if to == "headerless":
                    suffix, dtype = suffix or usual, dtype or "float32"
            if to == "headerless":
                to, raw = "raw", _headerless_form(store, dtype)
            how = {"scp": args.scp, "compress": args.compress, "text": args.text, "split": args.split}
            mmfeat.convert(
                store,
                path,
                format=to,
                raw=raw,
                suffix=suffix,
                dtype=dtype,
                overwrite=args.overwrite,
                executor=executor,
                **how,
            )


def _save_stats(args: Namespace, to: Destination, results: dict[str | None, Any]) -> None:
    if to.format == "ark" and not args.by:
        (result,) = results.values()
        layout, pieces = records.encode(result.to_cmvn(), {}, as_text=to.text)
        with writing_errors(to.path), open_whole(to.path) as file:
            Appender(file).append(pieces, layout.nbytes)
        return
    with mmfeat.Writer(to, index_dir=args.index_dir) as out:
        for column, result in results.items():
            arrays = (
                {name: result[name].to_cmvn() for name in sorted(result)}
                if args.by
                else result.to_tts(column or "inputs")
            )
            for name, array in arrays.items():
                out[name] = array


def _stats_destination(args: Namespace, columns: int) -> Destination | None:
    to = destination(args.output, args.scp, args.text) if args.output else None
    if (to.scp if to else args.scp) and not (to and args.by):
        raise UsageError("an scp goes with --by and -o")
    if args.text and not to:
        raise UsageError("--text goes with -o")
    fits = (
        to
        and not to.is_folder
        and (not args.by if to.format == "npz" else (to.format, columns) == ("ark", 1))
    )
    if to and not fits:
        raise UsageError(f"{to.path}: write an .npz (without --by), or Kaldi's form (of one --column)")
    if to and not args.by and write_specifier(args.output).table:
        raise UsageError(
            f"{args.output}: an archive has keys, and global statistics have none; give --by, or a plain path"
        )
    if to and args.json and STANDARD_STREAM in (to.path, to.scp):
        raise UsageError("--json and the statistics cannot both go to standard output")
    if to and not args.overwrite:
        refuse_existing([to.path, to.scp])
    return to


def stats(args: Namespace) -> None:
    """Compute each column's mean and deviation, globally or for each speaker."""
    with _columns(args) as stores:
        _stats_of_columns(args, stores)


def _stats_of_columns(args: Namespace, stores: dict[str | None, Store | Arriving]) -> None:
    to = _stats_destination(args, len(stores))
    pins: dict[str | None, list[int]] = {column: [] for column in stores}
    for column, number in args.pin:
        if column is not None and column not in pins:
            raise UsageError(f"--pin names the column {column}, which this input does not have")
        pins[column or list(pins)[-1]].append(number)
    by = open_table(args, args.by, format="token") if args.by else None
    results: dict[str | None, Any] = {}
    with workers(args) as executor:
        for column, store in stores.items():
            if by is None:
                results[column] = mmfeat.stats(store, executor=executor).pinned(pins[column])
            else:
                grouped = mmfeat.stats(store, by=by, executor=executor)
                results[column] = {speaker: each.pinned(pins[column]) for speaker, each in grouped.items()}
    if to:
        _save_stats(args, to, results)
    if args.json or not args.output:
        for column, result in results.items():
            for speaker, each in result.items() if by is not None else [(None, result)]:
                _print_stats({"column": column, "speaker": speaker}, each, args.json)


def _print_stats(labels: dict[str, Any], result: Any, json: bool) -> None:
    fields = {name: label for name, label in labels.items() if label is not None}
    fields |= {"count": result.count, "mean": result.mean, "std": result.std}
    texts = (" ".join(f"{x:.7g}" for x in value) if np.ndim(value) else value for value in fields.values())
    write_lines(
        [as_json(fields)] if json else [f"{name} {text}" for name, text in zip(fields, texts, strict=True)]
    )


def verify(args: Namespace) -> int:
    """Read everything and report every problem; exit with 1 if there is one."""
    raws = {column: open_options(args, column)["raw"] for column in (*COLUMNS, args.column)}
    with workers(args) as executor:
        found = mmfeat.verify(args.files, executor=executor, **open_options(args) | {"raw": raws})
    problems = [problem._replace(message=Message(problem.message).for_command_line()) for problem in found]
    write_lines([as_json(problem._asdict()) if args.json else str(problem) for problem in problems])
    if sys.stderr.isatty():
        print(f"{len(problems)} problems" if problems else "no problems", file=sys.stderr)
    return 1 if problems else 0
