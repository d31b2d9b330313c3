"""What the commands share: opening their input, choosing keys, workers, and printing."""

from __future__ import annotations

import contextlib
import io
import json
import os
import signal
import sys
import threading
from argparse import Namespace
from collections.abc import Iterable, Iterator
from typing import Any

from .. import opening
from ..arriving import Arriving, one_pass
from ..errors import Error, UsageError, printable, require
from ..formats.listing import encode_key
from ..specifiers import STANDARD_STREAM, read_specifier
from ..storage.pipe import standard_input
from ..storage.storage_options import StorageOptions
from ..storage.storages import Storages
from ..store import Store
from ..streaming import is_stream
from ..urls import is_url

_STANDARD_INPUT = {STANDARD_STREAM, "/dev/stdin", "/dev/fd/0"}
_OPTIONS = (
    "format",
    "column",
    "root",
    "renamed",
    "index_dir",
    "salvage",
    "duplicates",
    "allow_pipes",
    "io",
    "allow_remote",
    "storage_options",
)


def open_options(args: Namespace, column: str | None = None) -> dict[str, Any]:
    options = {name: getattr(args, name) for name in _OPTIONS} | {
        "keys": args.key_by,
        "segments": args.segments,
    }
    raws = dict(args.raw)
    options["column"] = column or args.column
    return options | {"raw": raws.get(options["column"] or "inputs") or raws.get(None)}


def open_store(args: Namespace, column: str | None = None) -> Store:
    return opening.open(args.files, **open_options(args, column))


def is_piped(args: Namespace) -> bool:
    return len(args.files) == 1 and is_stream(args.files[0])


def open_for_one_pass(
    args: Namespace, column: str | None = None
) -> contextlib.AbstractContextManager[Store | Arriving]:
    if not is_piped(args):
        return contextlib.nullcontext(open_store(args, column))
    if {getattr(args, "keys", None), read_specifier(args.files[0]).location} <= _STANDARD_INPUT:
        raise UsageError("the records and --keys cannot both come from standard input")
    return one_pass(args.files[0], **open_options(args, column))


def open_table(args: Namespace, path: str, **options: Any) -> Store:
    """A small side file, such as a utt2spk."""
    return opening.open(
        path,
        index_dir=args.index_dir,
        allow_remote=args.allow_remote,
        storage_options=args.storage_options,
        **options,
    )


def listed_keys(args: Namespace) -> list[str]:
    if is_url(path := args.keys):
        data = Storages(StorageOptions(args.storage_options)).remote.read(path)
    else:
        with open(standard_input().fileno() if path == STANDARD_STREAM else path, "rb") as file:
            data = file.read()
    lines = io.StringIO(data.decode("utf-8-sig", "surrogateescape"), newline=None)
    return [line.split(None, 1)[0] for line in lines if line.strip()]


def require_keys(store: Store, keys: Iterable[str]) -> None:
    """A person typed these, so a missing one is worth sorting the keys to suggest its neighbours."""
    if missing := [key for key in keys if key not in store]:
        raise store.missing(missing, always_suggest=True)


def _start_worker() -> None:
    """A worker dies at once, and quietly: on Ctrl-C, when it is told to, and when its parent is gone."""
    import multiprocessing

    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=end_with_parent, daemon=True).start()


@contextlib.contextmanager
def workers(args: Namespace) -> Iterator[Any]:
    if args.scheduler:
        distributed = require("distributed", "dask")
        try:
            comm = distributed.comm  # A bad address makes the client wait a minute before it fails.
            comm.registry.get_backend(comm.parse_address(args.scheduler)[0]).get_address_host(
                args.scheduler.rpartition("/")[2]
            )
            client = distributed.Client(args.scheduler, set_as_default=False)
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot reach a Dask scheduler at {args.scheduler!r}: {error}") from None
        with client:
            try:
                yield client.get_executor(pure=False)
            except distributed.KilledWorker as error:
                raise Error(f"Dask's workers keep dying: {error}") from None
    elif args.jobs > 1:
        from concurrent.futures import BrokenExecutor, ProcessPoolExecutor

        with ProcessPoolExecutor(args.jobs, initializer=_start_worker) as pool:
            try:
                yield pool
            except BrokenExecutor:
                raise Error(
                    "a worker process died; the machine may be out of memory, so try fewer --jobs"
                ) from None
    else:
        yield None


def write_lines(lines: list[str]) -> None:
    """Keys go to a file or a pipe as the bytes they are, and to a terminal with controls escaped."""
    if lines:
        sys.stdout.buffer.write(
            encode_key("\n".join(map(printable, lines) if sys.stdout.isatty() else lines)) + b"\n"
        )


def as_json(value: Any) -> str:
    return json.dumps(value, default=lambda array: array.tolist())
