"""The inflated bytes of a gzip file, a block at a time from the nearest checkpoint."""

from __future__ import annotations

import bisect
import contextlib
import io
import os
import threading
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..errors import Error, FileError, FormatError
from . import pool
from .buffered import Buffered, in_order
from .source import Cursor, Source

MAGIC = b"\x1f\x8b\x08"
CACHE_BYTES = 256 << 20
_SPACING = 1 << 20
# Each checkpoint holds 32 KiB in memory, so a huge file gets sparser ones.
_MAX_CHECKPOINTS = 8192
_READ_BUFFER = 1 << 16

_blocks: OrderedDict[tuple[Any, ...], bytes] = OrderedDict()
_cached_bytes = 0
_lock = threading.Lock()


def _new_lock() -> None:
    global _lock
    _lock = threading.Lock()


def forget_blocks() -> None:
    global _cached_bytes
    with _lock:
        _blocks.clear()
        _cached_bytes = 0


os.register_at_fork(after_in_child=_new_lock)


class Checkpoints(NamedTuple):
    """The inflated size, and indexed_gzip's exported index (empty for a file of one block)."""

    size: int
    points: bytes


class _Inflater(NamedTuple):
    """indexed_gzip's reader, which serves one thread at a time, in the process that made it."""

    process: int
    reader: Any
    lock: threading.Lock


class _BadMember(Exception):
    """Carries the cause, and how many inflated bytes can be trusted."""


def _inflate_all(file: Source) -> Iterator[bytes]:
    """Inflate every member, checking lengths and checksums, which indexed_gzip does not always do."""
    member, total, member_start = None, 0, 0
    buffered = Buffered(file)
    for at in range(0, file.size, _READ_BUFFER):
        data = buffered.peek(at, _READ_BUFFER)
        # Tape and tar tools pad a file with zeros after a member.
        while data := data if member else data.lstrip(b"\0"):
            member = member or zlib.decompressobj(zlib.MAX_WBITS | 16)
            try:
                inflated = member.decompress(data)
            except zlib.error as error:
                raise _BadMember(f"is damaged after compressed byte {at} ({error})", member_start) from None
            total += len(inflated)
            yield inflated
            data = member.unused_data
            if member.eof:
                member, member_start = None, total
    if member or not file.size:
        raise _BadMember(f"ends early, at compressed byte {file.size}; the file looks truncated", total)


class GzipSource(Source):
    """The inflated bytes of another source."""

    def __init__(self, file: Source, saved: Callable[[], Checkpoints | None]) -> None:
        """`saved` gives the checkpoints from a sidecar, if it has them. Otherwise the whole file is read."""
        self.path = file.path
        self.version = file.version
        self._file, self.is_remote = file, file.is_remote
        self._identity = (file.path, file.version)
        self._held: _Inflater | None = None
        checkpoints = saved()
        if checkpoints is None:
            checkpoints = surveyed = self._survey()
            self.checkpoints = lambda: surveyed
        else:  # They are large, so they are loaded again after a `release` rather than kept.
            self.checkpoints = lambda: saved() or self._survey()
        self.size, self._has_points = checkpoints.size, bool(checkpoints.points)
        self._starts = [0]
        if self._has_points:
            points = self._inflater().reader.seek_points()
            self._starts = sorted({0, *(start for start, _ in points if start < self.size)})
        self._starts.append(self.size)

    def _survey(self) -> Checkpoints:
        try:
            size = sum(map(len, _inflate_all(self._file)))
        except _BadMember as bad:
            self.damage = f"{self.path}: the gzip stream {bad.args[0]}"
            size = bad.args[1]
        if size <= _SPACING:
            return Checkpoints(size, b"")
        import indexed_gzip

        reader = self._open(in_order(self._file), spacing=max(_SPACING, size // _MAX_CHECKPOINTS))
        try:
            reader.build_full_index()
        except indexed_gzip.ZranError as error:
            if not self.damage:  # The stream has just been inflated whole, so a read has failed.
                if isinstance(error.__cause__, Error):
                    raise error.__cause__ from None
                raise FileError(f"{self.path}: cannot read it: {error}") from None
        exported = io.BytesIO()
        reader.export_index(fileobj=exported)
        self.check()
        return Checkpoints(size, exported.getvalue())

    def _open(self, file: Cursor, **options: Any) -> Any:
        import indexed_gzip

        # The unbuffered class: we read whole blocks. It holds no descriptor between reads.
        return indexed_gzip._IndexedGzipFile(
            fileobj=file,
            readbuf_size=_SPACING + _READ_BUFFER if self.is_remote else _READ_BUFFER,
            skip_crc_check=True,
            **options,
        )

    def _inflater(self) -> _Inflater:
        # A fork may have caught another thread in mid-read, so a child starts afresh.
        if (held := self._held) is None or held.process != os.getpid():
            reader = self._open(Cursor(self._file))
            reader.import_index(fileobj=io.BytesIO(self.checkpoints().points))
            held = self._held = _Inflater(os.getpid(), reader, threading.Lock())
            pool.admit(self)
        return held

    def release(self) -> None:
        self._held = None
        self._file.release()

    def _from_the_start(self, start: int, stop: int) -> bytes:
        pieces, at = [], 0
        with contextlib.suppress(_BadMember):  # Reported when the file was surveyed.
            for piece in _inflate_all(self._file):
                pieces.append(piece[max(0, start - at) : max(0, stop - at)])
                at += len(piece)
        return b"".join(pieces)

    def _inflate(self, start: int, stop: int) -> bytes:
        data = b""
        if self._has_points:
            held = self._inflater()
            # indexed_gzip gives up, with no one class of error, just before the damage in a salvaged file.
            with held.lock, contextlib.suppress(Exception):
                data = held.reader.pread(stop - start, start)
        if len(data) != stop - start:
            data = self._from_the_start(start, stop)
        if len(data) != stop - start:
            self.check()
            raise FormatError(f"{self.path}: the gzip stream ends before byte {stop}")
        return data

    def _block(self, number: int, until: int) -> bytes:
        """A block, at least up to the offset `until`. It is inflated to its end only when it is wanted again."""
        global _cached_bytes
        start, stop = self._starts[number : number + 2]
        name, until = (self._identity, start, stop), min(until, stop)
        with _lock:
            if len(block := _blocks.get(name, b"")) >= until - start:
                _blocks.move_to_end(name)
                return block
        block = self._inflate(start, stop if block or not self._has_points else until)
        with _lock:
            _cached_bytes += len(block) - len(_blocks.pop(name, b""))
            _blocks[name] = block
            while _cached_bytes > CACHE_BYTES:
                _cached_bytes -= len(_blocks.popitem(last=False)[1])
        return block

    def read(self, start: int, stop: int) -> bytes:
        if stop > self.size:
            raise self.overrun(stop)
        self.check()
        pieces = []
        number = bisect.bisect_right(self._starts, start) - 1
        while start < stop:
            base = self._starts[number]
            pieces.append(memoryview(self._block(number, stop))[start - base : stop - base])
            number += 1
            start = self._starts[number]
        return b"".join(pieces)

    def check(self) -> None:
        self._file.check()
