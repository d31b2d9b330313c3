"""One located record. This is where its bytes are fetched, checked and decoded."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias
from zlib import crc32

import numpy as np

from .errors import Damage, Error, StaleIndexError
from .formats.codec import Codec, Layout
from .storage.source import NOTHING, PAGE, Buffer, Source, Spans, Window

Value: TypeAlias = Any
"""What a record holds: an array, a scalar, a string, a list of words, a `Sparse`, an `Example` and so on."""

SMALL_RECORD = 2 * PAGE
"""Up to this size a record is fetched whole, whatever is wanted of it."""
# From this size on, plain values are best read straight into their array.
_DIRECT_FROM = 1 << 14
# A view larger than this may only ever be sliced, so it is not fetched ahead.
_MAX_PREFETCHED_VIEW = 4 << 20


class Readable(Protocol):
    """A record as a key means it: a `Record`, or a transform's result over another `Readable`."""

    @property
    def key(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype: ...

    @property
    def length(self) -> int:
        """The number of rows; 1 for a scalar or a token."""

    @property
    def is_array(self) -> bool:
        """Whether `fill` works. It does not for text, lists and examples."""

    @property
    def is_audio(self) -> bool:
        """Whether the rows are samples, and the columns channels."""

    def meta(self) -> dict[str, Any]:
        """What the record says beside its values, such as a wave's rate."""

    @property
    def stored(self) -> Record:
        """The record in the file, beneath any transforms."""

    def read(self, start: int, stop: int, copy: bool = False) -> Value:
        """Those rows: read-only, and a view where that can be. With `copy`, an array is the caller's own."""

    def fill(self, out: np.ndarray, start: int) -> None:
        """Fill a C-order array with the rows from `start` on. A scalar fills an array of one value."""


def frozen(value: Value) -> Value:
    if isinstance(value, np.ndarray):
        value.setflags(False)  # type: ignore[call-arg]  # Twice as fast as by keyword.
    return value


def writable(value: Value) -> Value:
    """A read-only array as a new one, native and in C order. Any other value as it is."""
    if isinstance(value, np.ndarray) and not value.flags.writeable:
        if type(value) is np.ndarray and value.dtype.isnative:
            return value.copy()
        return np.array(value, value.dtype.newbyteorder("="), order="C")
    return value


def whole_copy(record: Readable) -> Value:
    return record.read(0, record.length, True)


class Record:
    """Where a record's bytes are, what they are, and how to tell that they are still there.

    Its front is its bytes from `key_distance` before the offset to the end of the header.

    Attributes
    ----------
    held
        Bytes of the file that have been read already, such as those that it shares with its neighbours.
    held_nbytes
        How far past the offset they reach. It is negative unless they reach back to the start of the front.
    stored_key
        What the front must start with: the `name` given, if the record lies just after that key, or else nothing.
    header_crc
        The front's checksum in the index. None if there is no index to hold it against, as for a pipe's record or
        a line that has just been followed. Such a record must hold its front if it is to be kept.
    discard_index
        Called if the record is not where the index says.
    """

    __slots__ = (
        "codec",
        "cols",
        "discard_index",
        "header_crc",
        "held",
        "held_nbytes",
        "key",
        "key_distance",
        "length",
        "nbytes",
        "offset",
        "source",
        "stored_key",
    )

    def __init__(
        self,
        key: str,
        source: Source,
        offset: int,
        codec: Codec,
        nbytes: int,
        length: int,
        cols: int,
        held: Window = NOTHING,
        key_distance: int = 0,
        name: bytes = b"",
        discard_index: Callable[[], None] | None = None,
        header_crc: int | None = None,
    ) -> None:
        self.key, self.source, self.offset = key, source, offset
        self.codec, self.nbytes = codec, nbytes
        self.length, self.cols, self.held = length, cols, held
        is_held = held is not NOTHING and held[1] <= offset - key_distance
        self.held_nbytes = held[1] + len(held[0]) - offset if is_held else -1
        self.key_distance, self.stored_key = key_distance, name if key_distance == len(name) + 1 else b""
        self.discard_index, self.header_crc = discard_index, header_crc

    @property
    def checksum(self) -> int:
        """That of the front."""
        if self.header_crc is not None:
            return self.header_crc
        buffer, base = self.held
        return crc32(buffer[self.offset - self.key_distance - base : self.offset + self.codec.head - base])

    def let_go(self) -> None:
        """Drop the held bytes, so that each later read sees the file as it is then."""
        self.header_crc, self.held, self.held_nbytes = self.checksum, NOTHING, -1

    @property
    def layout(self) -> Layout:
        return Layout(self.codec, self.nbytes, self.length, self.cols)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codec.shape(self.length, self.cols)

    @property
    def dtype(self) -> np.dtype:
        return self.codec.dtype

    @property
    def is_array(self) -> bool:
        return self.codec.is_array

    @property
    def is_audio(self) -> bool:
        return self.codec.is_audio

    @property
    def stored(self) -> Record:
        return self

    def read(self, start: int, stop: int, copy: bool = False) -> Value:
        codec, nbytes, rows = self.codec, self.nbytes, self.length
        if not copy and codec.is_view and (buffer := self.source.map()) is not None:
            self._prepare_view(buffer, start, stop)
            pos = self.offset
        elif copy and nbytes >= _DIRECT_FROM and codec.is_native and nbytes > self.held_nbytes:
            out = np.empty(codec.shape(stop - start, self.cols), codec.dtype)
            self._read_straight_into(out, start)
            return out
        elif stop - start == rows or (codec.has_column_runs and nbytes <= self.cols * self.source.near):
            # One request for the whole is cheaper than one for each short column.
            buffer, pos = self._fetch(nbytes)
        else:
            count = stop - start
            buffer, pos, nbytes, rows, start = self._fetch_rows(start, stop)
            stop = start + count
        try:
            value = codec.decode(buffer, pos, nbytes, rows, self.cols, start, stop)
        except Damage as damage:
            raise self._blame(damage) from None
        if not copy:
            return value if codec.is_view else frozen(value)
        return value.copy() if codec.is_native and type(buffer) is bytes else writable(value)

    def fill(self, out: np.ndarray, start: int, left: int = 0) -> None:
        """With `left`, the columns start there, and `out` may have fewer than the record has."""
        codec, nbytes, rows, count = self.codec, self.nbytes, self.length, len(out)
        if (
            nbytes >= _DIRECT_FROM
            and codec.is_native
            and out.dtype == codec.dtype
            and (codec.ndim < 2 or out.shape[1] == self.cols)
            and nbytes > self.held_nbytes
        ):
            return self._read_straight_into(out, start)
        if count == rows:
            buffer, pos = self._fetch(nbytes)
        else:
            buffer, pos, nbytes, rows, start = self._fetch_rows(start, start + count)
        try:
            return codec.decode_block(buffer, pos, nbytes, rows, self.cols, start, left, out)
        except Damage as damage:
            raise self._blame(damage) from None

    def meta(self) -> dict[str, Any]:
        """What the record says beside its values, such as a wave's rate."""
        codec, nbytes = self.codec, self.nbytes
        if not codec.has_meta:
            return {}
        spans = codec.meta_spans(nbytes, self.length, self.cols)
        if spans is not None and not spans[2]:  # The head alone.
            buffer, pos = self._fetch(nbytes := spans[0])
        elif spans is None or nbytes <= self.held_nbytes:
            buffer, pos = self._fetch(nbytes)
        else:
            buffer, pos = self._fetch_spans(spans)
            nbytes = len(buffer) - pos
        try:
            return codec.meta(buffer, pos, nbytes, self.length, self.cols)
        except Damage as damage:
            raise self._blame(damage) from None

    def stored_bytes(self) -> bytes:
        buffer, pos = self._fetch(self.nbytes)
        return bytes(buffer[pos : pos + self.nbytes])

    def prefetch(self, start: int, stop: int, most: float = math.inf) -> None:
        """Start fetching the bytes of those rows, unless they are more than `most`."""
        first, length = 0, self.nbytes
        if stop - start < self.length and (
            spans := self.codec.spans(length, self.length, self.cols, start, stop)
        ):
            _, first, length, stride, count = spans
            length += stride * (count - 1)
        if 0 < length <= most and first + length > self.held_nbytes:
            # The first rows are read together with the key and the header.
            self.source.prefetch(
                self.offset + (first if start else -self.key_distance), self.offset + first + length
            )

    def _check(self, front: bytes | bytearray) -> None:
        """Hold the front, as it has just been read, against the index."""
        if (crc := self.header_crc) is not None and (
            crc32(front) != crc or not front.startswith(self.stored_key)
        ):
            self.source.check()
            if self.discard_index is not None:
                self.discard_index()
            raise StaleIndexError(
                f"{self.source.path}: {self.key!r} is not at byte {self.offset}, where the index has it; the file "
                "was rewritten with the same size and time, or its sidecar was wrong, so open the store again"
            )

    def _blame(self, damage: Damage) -> Error:
        return damage.at(self.source.path, self.offset, self.key)

    def _fetch(self, nbytes: int) -> tuple[Buffer, int]:
        """A buffer with so many of the record's first bytes, and the record's position in it."""
        offset = self.offset
        if nbytes <= self.held_nbytes:
            buffer, base = self.held
        else:
            buffer, base = self.source.window(offset - self.key_distance, offset + nbytes)
        pos = offset - base
        if self.header_crc is not None:
            self._check(buffer[pos - self.key_distance : pos + self.codec.head])
        return buffer, pos

    def _fetch_spans(self, spans: Spans) -> tuple[Buffer, int]:
        """The record's head and those runs of its bytes, joined, and the record's position among them."""
        head, first, length, stride, count = spans
        offset, key_distance, source = self.offset, self.key_distance, self.source
        if count == 1 and not source.is_remote:
            buffer = source.read(offset - key_distance, offset + head)
            buffer += source.read(offset + first, offset + first + length) if length else b""
        else:
            steps, front = np.arange(-1, count), key_distance + head
            starts, positions = steps * stride + (offset + first), steps * length + front
            sizes = np.full(count + 1, length)
            starts[0], positions[0], sizes[0] = offset - key_distance, 0, front
            source.read_many(starts, sizes, joined := bytearray(front + count * length), positions)
            buffer = bytes(joined)
        self._check(buffer[: key_distance + self.codec.head])
        return buffer, key_distance

    def _fetch_rows(self, start: int, stop: int) -> tuple[Buffer, int, int, int, int]:
        """A buffer, and the position, size and rows of a record in it, and where the wanted rows start in that.

        The head of a record and the bytes of some of its rows, joined, are a smaller record of the same codec.
        """
        nbytes = self.nbytes
        is_worth_cutting = nbytes > SMALL_RECORD and nbytes > self.held_nbytes
        if is_worth_cutting and (spans := self.codec.spans(nbytes, self.length, self.cols, start, stop)):
            head, first, length, _, count = spans
            if self.source.is_remote and self.codec.is_plain:
                # The response shows the object's version, so the header is not worth a request.
                first += self.offset
                return (
                    bytes(head) + self.source.read(first, first + length),
                    0,
                    head + length,
                    stop - start,
                    0,
                )
            if nbytes - count * length > count * self.source.near:
                buffer, pos = self._fetch_spans(spans)
                return buffer, pos, len(buffer) - pos, stop - start, 0
        buffer, pos = self._fetch(nbytes)
        return buffer, pos, nbytes, self.length, start

    def _read_straight_into(self, out: np.ndarray, start: int) -> None:
        source, offset = self.source, self.offset
        front_start, values_start = offset - self.key_distance, offset + self.codec.head
        if start or self.header_crc is None:
            first = values_start + start * out.itemsize * math.prod(out.shape[1:]) if start else values_start
            source.read_into(first, first + out.nbytes, [out])
            # A response shows the object's version, so a remote header is not worth a request.
            if self.header_crc is not None and not source.is_remote:
                self._check(source.read(front_start, values_start))
        else:
            front = bytearray(values_start - front_start)
            source.read_into(front_start, values_start + out.nbytes, [front, out])
            self._check(front)

    def _prepare_view(self, mapped: Buffer, start: int, stop: int) -> None:
        """Check the record, and have the view's pages fetched, since a page fault reads far more than it needs."""
        offset, nbytes, codec, source = self.offset, self.nbytes, self.codec, self.source
        if offset + nbytes > source.size:
            raise source.overrun(offset + nbytes)
        if nbytes <= SMALL_RECORD:  # The caller is about to touch this very page.
            return self._check(mapped[offset - self.key_distance : offset + codec.head])
        front = offset - self.key_distance
        # The header's page is shared with a neighbour, so the next one tells if the record is cached.
        if stop - start == self.length:
            if cached := source.read_if_cached(front, ((offset + codec.head) | (PAGE - 1)) + 2):
                return self._check(cached[: self.key_distance + codec.head])
        self.prefetch(start, stop, _MAX_PREFETCHED_VIEW)
        return self._check(source.read(front, offset + codec.head))
