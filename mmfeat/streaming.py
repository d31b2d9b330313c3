"""`mmfeat.stream`: records in order from something that can be read only once."""

from __future__ import annotations

import contextlib
import io
import os
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from .errors import (
    FormatError,
    TruncatedError,
    UsageError,
    either,
    marked,
    option,
    suggesting_salvage,
    warn,
)
from .formats import lists
from .formats.kaldi import archive
from .formats.kaldi.archive import Arrived, each_arriving
from .formats.table import HEAD, by_content, by_suffix, refuse_by_name
from .indexing.content import hints_for
from .opening import Skipped, Temporary, open_every_line
from .options import Options, absolute, make_options
from .record import Readable, Record, Value, whole_copy
from .specifiers import Specifier, read_specifier
from .storage import gzip as gzipped
from .storage.buffered import in_order
from .storage.pipe import PipeSource, command_pipe, open_pipe, standard_input
from .storage.source import Cursor, Source
from .storage.storages import LOCAL
from .urls import is_url, name_of

Streamed = tuple[str, Value]
Copy = Callable[[Readable], Value]
"""Makes the caller's own value of a record. Of a plain array, that must be the array."""


class Piped(NamedTuple):
    """Something to read once and in order, which is not open yet."""

    name: str
    file: contextlib.AbstractContextManager[IO[bytes] | Cursor]
    specifier: Specifier
    options: Options


class Spool(NamedTuple):
    """How to name and open the temporary file for a list, or for a format that needs its size."""

    name: str
    prefix: str
    options: Options


class _Rest(io.RawIOBase):
    """A pipe whose first bytes have been looked at, as a file again."""

    def __init__(self, source: PipeSource) -> None:
        self._source = source
        self._pos = 0

    def read(self, size: int = -1) -> bytes:
        buffer, base = self._source.ahead(self._pos, 1)
        data = buffer[self._pos - base : self._pos - base + size]
        self._pos += len(data)
        return data


def _file_or_stream(name: str) -> str:
    return name if is_url(name) or LOCAL.exists(name) else "stream"


def for_one_pass(options: Options) -> Options:
    """A pass in order has no need to choose between records of one key."""
    return options._replace(duplicates="all") if options.duplicates == "error" else options


def _from_store(source: Any, options: Options, copy: Copy) -> Iterator[Streamed]:
    store = open_every_line(source, for_one_pass(options))
    if not store.index.inputs.has_permissive_list():
        yield from store.copies(copy)
        return
    skipped = Skipped(store.index)
    yield from filter(None, store.read_each(lambda record: (record.key, copy(record)), skipped.note))
    skipped.report()


def spool_for(piped: Piped, known: str) -> Spool:
    options = piped.options
    prefix = f"scp{',p' * piped.specifier.permissive}:" if known == "scp" else ""
    options = options._replace(format=options.format if options.kind else known)
    return Spool(name_of(_file_or_stream(piped.name)), prefix, options)


def save_rest(source: PipeSource, path: str) -> None:
    import shutil

    with open(path, "wb") as file:
        shutil.copyfileobj(_Rest(source), file)


def _from_spooled(source: PipeSource, spool: Spool, copy: Copy) -> Iterator[Streamed]:
    with contextlib.closing(Temporary(source.path, spool.name)) as temporary:
        save_rest(source, temporary.path)
        options = spool.options._replace(index_dir=temporary.folder)
        yield from _from_store(spool.prefix + temporary.path, options, copy)


def recognise(piped: Piped, file: IO[bytes] | Cursor) -> tuple[PipeSource, str | None]:
    """The pipe's bytes, unzipped, and the name of their format unless they can be read as they arrive."""
    name, _, specifier, options = piped
    source = PipeSource(name, file)
    if source.peek(0, 3) == gzipped.MAGIC:
        import gzip

        source = PipeSource(name, gzip.GzipFile(fileobj=_Rest(source)))
    known = specifier.table or (None if options.kind else options.format) or ("raw" if options.raw else None)
    if known is None:
        head = source.peek(0, 14)
        refuse_by_name(name, head)
        arrived = bytes(source.ahead(0, 0)[0][:HEAD])  # A live pipe must not be waited on for more.
        known = by_content(arrived, -1) or by_suffix(name)
        if known is None and not options.kind and lists.sniff_scp(source.ahead(0, 0)[0], name):
            known = "scp"
    # A wave is read from the pipe itself, since only there is an odd size in its header a placeholder.
    is_wave = known == "audio" and source.peek(0, 3) == b"RIF"
    return source, None if known == "ark" or is_wave else known


def _from_archive(
    source: Source, options: Options, copy: Copy, *, may_stack: bool = True
) -> Iterator[Streamed]:
    """Each key with `copy(record)`. A record reads from bytes that have come, so it outlasts its turn."""
    name = source.path
    if options.duplicates != "error" or options.keys != "record":
        chosen = option("duplicates") if options.keys == "record" else either("keys=", "--key-by")
        raise UsageError(f"{name}: {chosen} needs a file; a stream gives each record as it comes")
    count = 0
    try:
        for arrived in each_arriving(source, hints_for(_file_or_stream(name), options)):
            held = arrived.buffer, arrived.base
            if isinstance(arrived, Arrived):
                yield arrived.key, copy(Record(arrived.key, source, arrived.offset, *arrived.layout, held))
                count += 1
            elif may_stack and (stacked := arrived.stacked()) is not None:
                yield from zip(arrived.names(), map(np.array, stacked), strict=True)
                count += len(stacked)
            else:
                for key, offset, layout in arrived.each():
                    yield key, copy(Record(key, source, offset, *layout, held))
                    count += 1
    except FormatError as error:
        if not options.salvage:
            raise (suggesting_salvage(error) if isinstance(error, TruncatedError) else error) from None
        warn(f"only the {count:,} records before the damage were read: {marked(error)}")


def records_of_archive(source: Source, options: Options) -> Iterator[Record]:
    return (record for _, record in _from_archive(source, options, lambda record: record, may_stack=False))


@contextlib.contextmanager
def opened(location: str, options: Options) -> Iterator[IO[bytes] | Cursor]:
    if location == "-":
        yield standard_input()
    elif location.endswith("|"):
        with command_pipe(location[:-1].strip()) as pipe:
            yield pipe
    elif LOCAL.is_pipe(location):
        with open_pipe(location) as file:
            yield file
    else:  # Through a source, so that a file that is rewritten meanwhile is noticed.
        path = absolute(location, options.cwd)
        yield in_order(options.storage(path).open(path, None, "pread"))


def is_stream(source: Any) -> bool:
    """Whether `source` can be read only once."""
    if not isinstance(source, str | os.PathLike):
        return hasattr(source, "read") and not hasattr(source, "keys")
    path = os.fspath(source)
    if isinstance(source, str) and not LOCAL.exists(path):
        specifier = read_specifier(path)
        if specifier.is_stream:
            return True
        path = specifier.location
    return LOCAL.is_pipe(path)


def _is_archive(path: str, table: str | None, options: Options) -> bool:
    """Whether a regular file can be read in one pass, with no index."""
    if (
        table == "scp"
        or not options.storage(path).is_file(path)
        or options.raw
        or options.segments
        or (options.keys, options.duplicates) != ("record", "error")
    ):
        return False
    with opened(path, options) as file:
        head = file.read(HEAD)
    if head.startswith(gzipped.MAGIC):
        with contextlib.suppress(zlib.error):
            head = zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(head, HEAD)
    if options.format and not options.kind:
        return options.format == "ark"
    return table == "ark" or archive.sniff_arrays(head, 0)


def given_name(source: Any) -> str:
    """What messages call a location or an open file."""
    if isinstance(source, str | os.PathLike):
        return "standard input" if source == "-" else os.fspath(source)
    name = getattr(source, "name", None)
    return name if isinstance(name, str) and name else "the stream"


def as_piped(source: Any, options: Options) -> Piped | None:
    """None for what has to be opened as a store."""
    if hasattr(source, "read"):
        if isinstance(source, io.TextIOBase):
            if not hasattr(source, "buffer"):
                raise UsageError("a file object to stream must be binary, as from open(path, 'rb')")
            source = source.buffer
        name = given_name(source)
        return Piped(name, contextlib.nullcontext(source), Specifier(None, name), options)
    if isinstance(source, str | os.PathLike):
        # Only text that the caller typed is a specifier. A Path object or an existing name never runs.
        is_typed = isinstance(source, str) and not LOCAL.exists(source)
        specifier = read_specifier(os.fspath(source)) if is_typed else Specifier(None, os.fspath(source))
        location = specifier.location
        if (is_typed or not specifier.is_stream) and (
            is_stream(source) or _is_archive(location, specifier.table, options)
        ):
            salvage = options.salvage or (specifier.permissive and specifier.table == "ark")
            name = given_name(location)
            return Piped(name, opened(location, options), specifier, options._replace(salvage=salvage))
    return None


def values_of(source: Any, options: Options, copy: Copy, *, may_stack: bool = True) -> Iterator[Streamed]:
    if (piped := as_piped(source, options)) is None:
        yield from _from_store(source, options, copy)
        return
    with piped.file as file:
        pipe, known = recognise(piped, file)
        if known is None and not options.segments:
            yield from _from_archive(pipe, piped.options, copy, may_stack=may_stack)
        else:
            yield from _from_spooled(pipe, spool_for(piped, known or "ark"), copy)


def stream(source: Any, **options: Any) -> Iterator[tuple[str, Any]]:
    """Yield `(key, value)` in order, in constant memory. Arrays are your own, and writable.

    Parameters
    ----------
    source
        ``ark:-``, ``ark:command |``, ``scp:-``, a binary file object, or anything that `mmfeat.open` takes.
        An archive of arrays may be gzipped, may repeat keys, and gets no sidecar.
    **options
        Those of `mmfeat.open`.

    Raises
    ------
    CommandError
        At the end of the records, if the command failed.
    """
    return values_of(source, make_options(**options), whole_copy)
