"""`mmfeat.stream`: records in order from something that can be read only once."""

from __future__ import annotations

import contextlib
import io
import operator
import os
import sys
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from .. import formats
from ..errors import Damage, FormatError, UsageError, file_error, warn
from ..formats import lists
from ..formats.codec import Layout
from ..formats.kaldi import archive
from ..formats.kaldi.archive import read_in_order
from ..indexing.scanning import hints_for
from ..options import Options, make_options
from ..specifiers import read_specifier
from ..storage import gzip as gzipped
from ..storage.pipe import PipeSource, command_pipe
from ..storage.source import Buffer, Source
from .contents import Own
from .opening import open_with
from .place import copy_plain, owned

Streamed = tuple[str, Any]
"""A key, and what an `Own` made of its `Place` or its `_Arrived`."""


class _Arrived:
    """A record that has come through a pipe, with as much of `Place` as a reader of streams needs."""

    __slots__ = ("_buffer", "_pos", "_record", "_whence", "codec")

    def __init__(self, record: Layout, buffer: Buffer, pos: int, whence: tuple[str, int, str]) -> None:
        self._record, self._buffer, self._pos, self._whence = record, buffer, pos, whence
        self.codec = record.codec

    def own(self) -> Any:
        codec, _, rows, cols = self._record
        if codec.is_plain and codec.dtype.isnative:
            if type(self._buffer) is np.ndarray:  # Read for this record alone.
                return np.ndarray(codec.shape(rows, cols), codec.dtype, self._buffer, self._pos + codec.head)
            return copy_plain(codec, self._buffer, self._pos, rows, cols)
        try:
            return owned(self._record.decode(self._buffer, self._pos))
        except Damage as damage:
            raise damage.at(*self._whence) from None

    def meta(self) -> dict[str, Any]:
        return self.codec.meta(self._buffer, self._pos, *self._record[1:])

    def stored(self) -> bytes:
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


def for_one_pass(options: Options) -> Options:
    """A pass in order has no need to choose between records of one key."""
    return options._replace(duplicates="all") if options.duplicates == "error" else options


def _from_store(source: Any, options: Options, own: Own) -> Iterator[Streamed]:
    return open_with(source, for_one_pass(options)).items(own)


def _from_copy(source: PipeSource, name: str, options: Options, own: Own) -> Iterator[Streamed]:
    """Lists and the formats that need their size are spooled to a temporary file, and read from there."""
    import shutil
    import tempfile

    with tempfile.TemporaryDirectory(prefix="mmfeat-") as folder:
        path = os.path.join(
            folder, os.path.basename(source.path) if os.path.exists(source.path) else "stream"
        )
        with open(path, "wb") as copy:
            shutil.copyfileobj(_Rest(source), copy)
        options = options._replace(format=options.format if options.kind else name, index_dir=folder)
        yield from _from_store(f"scp:{path}" if name == "scp" else path, options, own)


def _from_pipe(
    name: str, file: IO[bytes], table: str | None, options: Options, own: Own
) -> Iterator[Streamed]:
    source = PipeSource(name, file)
    if source.peek(0, 3) == gzipped.MAGIC:
        import gzip

        source = PipeSource(name, gzip.GzipFile(fileobj=_Rest(source)))
    known = table or (None if options.kind else options.format) or ("raw" if options.raw else None)
    if known is None:
        head = source.peek(0, 14)
        formats.refuse_by_name(name, head)
        known = formats.by_content(head, -1) or formats.by_suffix(name)
        if known is None and not options.kind and lists.sniff_scp(source.ahead(0, 0)[0], name):
            known = "scp"
    if known not in (None, "ark"):
        yield from _from_copy(source, known, options, own)
        return
    if options.duplicates != "error" or options.keys != "record":
        raise UsageError(f"{name}: duplicates= and keys= need a file; a stream gives each record as it comes")
    yield from from_archive(source, options, own)


def from_archive(source: Source, options: Options, own: Own) -> Iterator[Streamed]:
    name = source.path
    hints = hints_for(name if os.path.exists(name) else "stream", options)
    try:
        for key, offset, record, buffer, pos in read_in_order(source, hints):
            yield key, own(_Arrived(record, buffer, pos, (name, offset, key)))
    except FormatError as error:
        if not options.salvage:
            raise
        warn(f"only the records before the damage were read: {error}")


@contextlib.contextmanager
def opened(location: str) -> Iterator[IO[bytes]]:
    if location == "-":
        yield sys.stdin.buffer
    elif location.endswith("|"):
        with command_pipe(location[:-1].strip()) as pipe:
            yield pipe
    else:
        try:
            file = open(location, "rb", buffering=0)
        except OSError as error:
            raise file_error(location, error) from None
        with file:
            yield file


def is_stream(source: Any) -> bool:
    """Whether `source` can be read only once."""
    if not isinstance(source, str | os.PathLike):
        return hasattr(source, "read") and not hasattr(source, "keys")
    path = os.fspath(source)
    if isinstance(source, str) and not os.path.lexists(path):
        specifier = read_specifier(path)
        if specifier.is_stream:
            return True
        path = specifier.location
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def _is_archive(path: str, table: str | None, options: Options) -> bool:
    """Whether a regular file can be read in one pass, with no index."""
    if (
        table == "scp"
        or not os.path.isfile(path)
        or options.raw
        or (options.keys, options.duplicates) != ("record", "error")
    ):
        return False
    with opened(path) as file:
        head = file.read(formats.HEAD)
    if head.startswith(gzipped.MAGIC):
        with contextlib.suppress(zlib.error):
            head = zlib.decompressobj(zlib.MAX_WBITS | 16).decompress(head, formats.HEAD)
    if options.format and not options.kind:
        return options.format == "ark"
    return table == "ark" or archive.sniff_arrays(head, 0)


def values_of(source: Any, options: Options, own: Own) -> Iterator[Streamed]:
    if hasattr(source, "read"):
        if isinstance(source, io.TextIOBase):
            if not hasattr(source, "buffer"):
                raise UsageError("a file object to stream must be binary, as from open(path, 'rb')")
            source = source.buffer
        name = getattr(source, "name", None)
        yield from _from_pipe(
            name if isinstance(name, str) and name else "the stream", source, None, options, own
        )
        return
    if isinstance(source, str | os.PathLike):
        location, table = os.fspath(source), None
        # Only text that the caller typed is a specifier; a Path object or an existing name never runs.
        literal = not isinstance(source, str) or os.path.lexists(location)
        if literal:
            location = os.path.join(".", location) if location.endswith("|") or location == "-" else location
        else:
            specifier = read_specifier(location)
            location, table = specifier.location, specifier.table
            options = options._replace(salvage=options.salvage or (specifier.permissive and table == "ark"))
        if not (literal and location.endswith("|")) and (
            is_stream(source) or _is_archive(location, table, options)
        ):
            with opened(location) as file:
                yield from _from_pipe(
                    "standard input" if location == "-" else location, file, table, options, own
                )
            return
    yield from _from_store(source, options, own)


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
    return values_of(source, make_options(**options), operator.methodcaller("own"))
