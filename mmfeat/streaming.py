"""`mmfeat.stream`: records in order from something that can be read only once."""

from __future__ import annotations

import contextlib
import io
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from . import formats
from .errors import (
    Damage,
    FormatError,
    TruncatedError,
    UsageError,
    marked,
    option,
    suggesting_salvage,
    warn,
)
from .formats import lists
from .formats.codec import Layout
from .formats.kaldi import archive
from .formats.kaldi.archive import read_in_order
from .indexing.scanning import hints_for
from .opening import Skipped, open_every_line
from .options import Options, absolute, make_options
from .record import Value, whole_copy, writable
from .specifiers import Specifier, read_specifier
from .storage import gzip as gzipped
from .storage.buffered import in_order
from .storage.pipe import PipeSource, command_pipe, open_pipe
from .storage.source import Buffer, Cursor, Source
from .storage.storages import LOCAL
from .urls import is_url, name_of

Streamed = tuple[str, Value]
Copy = Callable[[Any], Value]
"""Makes the caller's own value of a `Readable` or an `_Arrived`."""


class _Arrived:
    """A record that has come through a pipe, with as much of `Record` as a reader of streams needs."""

    __slots__ = ("_buffer", "_pos", "_record", "_whence", "codec", "length")

    def __init__(self, record: Layout, buffer: Buffer, pos: int, whence: tuple[str, int, str]) -> None:
        self._record, self._buffer, self._pos, self._whence = record, buffer, pos, whence
        self.codec, self.length = record.codec, record.rows

    @property
    def stored(self) -> _Arrived:
        return self

    def read(self, start: int, stop: int, copy: bool) -> Value:
        codec, _, rows, cols = self._record
        if codec.is_plain and codec.dtype.isnative:
            array = np.ndarray(codec.shape(rows, cols), codec.dtype, self._buffer, self._pos + codec.head)
            return (
                array if type(self._buffer) is np.ndarray else array.copy()
            )  # An array is this record's alone.
        try:
            return writable(self._record.decode(self._buffer, self._pos))
        except Damage as damage:
            raise damage.at(*self._whence) from None

    def meta(self) -> dict[str, Any]:
        return self.codec.meta(self._buffer, self._pos, *self._record[1:])

    def stored_bytes(self) -> bytes:
        return self._buffer[self._pos : self._pos + self._record.nbytes]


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


def _from_spooled(
    source: PipeSource, name: str, permissive: bool, options: Options, copy: Copy
) -> Iterator[Streamed]:
    """Lists and the formats that need their size are spooled to a temporary file, and read from there."""
    import shutil
    import tempfile

    with tempfile.TemporaryDirectory(prefix="mmfeat-") as folder:
        path = os.path.join(folder, name_of(_file_or_stream(source.path)))
        with open(path, "wb") as file:
            shutil.copyfileobj(_Rest(source), file)
        options = options._replace(format=options.format if options.kind else name, index_dir=folder)
        yield from _from_store(f"scp{',p' * permissive}:{path}" if name == "scp" else path, options, copy)


def _from_pipe(
    name: str, file: IO[bytes] | Cursor, specifier: Specifier, options: Options, copy: Copy
) -> Iterator[Streamed]:
    source = PipeSource(name, file)
    if source.peek(0, 3) == gzipped.MAGIC:
        import gzip

        source = PipeSource(name, gzip.GzipFile(fileobj=_Rest(source)))
    known = specifier.table or (None if options.kind else options.format) or ("raw" if options.raw else None)
    if known is None:
        head = source.peek(0, 14)
        formats.refuse_by_name(name, head)
        arrived = bytes(source.ahead(0, 0)[0][: formats.HEAD])  # A live pipe must not be waited on for more.
        known = formats.by_content(arrived, -1) or formats.by_suffix(name)
        if known is None and not options.kind and lists.sniff_scp(source.ahead(0, 0)[0], name):
            known = "scp"
    # A wave is read from the pipe itself, since only there is an odd size in its header a placeholder.
    is_wave = known == "audio" and source.peek(0, 3) == b"RIF"
    if options.segments or (known not in (None, "ark") and not is_wave):
        yield from _from_spooled(source, known or "ark", specifier.permissive, options, copy)
        return
    if options.duplicates != "error" or options.keys != "record":
        raise UsageError(
            f"{name}: {option('duplicates')} and {option('keys')} need a file; a stream gives each record as it comes"
        )
    yield from _from_archive(source, options, copy)


def _from_archive(source: Source, options: Options, copy: Copy) -> Iterator[Streamed]:
    name = source.path
    hints = hints_for(_file_or_stream(name), options)
    count = 0
    try:
        for key, offset, record, buffer, pos in read_in_order(source, hints):
            yield key, copy(_Arrived(record, buffer, pos, (name, offset, key)))
            count += 1
    except FormatError as error:
        if not options.salvage:
            raise (suggesting_salvage(error) if isinstance(error, TruncatedError) else error) from None
        warn(f"only the {count:,} records before the damage were read: {marked(error)}")


@contextlib.contextmanager
def opened(location: str, options: Options) -> Iterator[IO[bytes] | Cursor]:
    if location == "-":
        yield sys.stdin.buffer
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
        head = file.read(formats.HEAD)
    if head.startswith(gzipped.MAGIC):
        with contextlib.suppress(zlib.error):
            head = zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(head, formats.HEAD)
    if options.format and not options.kind:
        return options.format == "ark"
    return table == "ark" or archive.sniff_arrays(head, 0)


def values_of(source: Any, options: Options, copy: Copy) -> Iterator[Streamed]:
    if hasattr(source, "read"):
        if isinstance(source, io.TextIOBase):
            if not hasattr(source, "buffer"):
                raise UsageError("a file object to stream must be binary, as from open(path, 'rb')")
            source = source.buffer
        name = getattr(source, "name", None)
        name = name if isinstance(name, str) and name else "the stream"
        yield from _from_pipe(name, source, Specifier(None, name), options, copy)
        return
    if isinstance(source, str | os.PathLike):
        # Only text that the caller typed is a specifier. A Path object or an existing name never runs.
        is_typed = isinstance(source, str) and not LOCAL.exists(source)
        specifier = read_specifier(os.fspath(source)) if is_typed else Specifier(None, os.fspath(source))
        location = specifier.location
        if (is_typed or not specifier.is_stream) and (
            is_stream(source) or _is_archive(location, specifier.table, options)
        ):
            salvage = options.salvage or (specifier.permissive and specifier.table == "ark")
            with opened(location, options) as file:
                name = "standard input" if location == "-" else location
                yield from _from_pipe(name, file, specifier, options._replace(salvage=salvage), copy)
            return
    yield from _from_store(source, options, copy)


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
