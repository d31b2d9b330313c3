"""One located record. This is where its bytes are fetched, checked and decoded."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias
from zlib import crc32

import numpy as np

from .errors import Damage, Error, StaleIndexError
from .formats.codec import Codec, Layout
from .storage.source import PAGE, Buffer, Source, Spans

Value: TypeAlias = Any
"""What a record holds: an array, a scalar, a string, a list of words, a `Sparse`, an `Example` and so on."""

SMALL_RECORD = 2 * PAGE
"""Up to this size a record is fetched whole, whatever is wanted of it."""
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


class Record(NamedTuple):
    """Where a record's bytes are, what they are, and how to tell that they are still there."""

    key: str
    source: Source
    offset: int
    codec: Codec
    nbytes: int
    length: int
    cols: int
    header_crc: int | None
    """The checksum from `key_distance` before the offset to the end of the header. A pipe's records have none."""
    key_distance: int
    stored_key: bytes
    """What those bytes must start with. It is empty unless the record lies after its own key."""
    discard_index: Callable[[], None] | None
    """Called if the record is not where the index says."""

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
        codec, nbytes, rows, count = self.codec, self.nbytes, self.length, stop - start
        if copy and codec.is_plain and nbytes >= self.source.direct_from and codec.dtype.isnative:
            out = np.empty(codec.shape(count, self.cols), codec.dtype)
            self._read_straight_into(out, start)
            return out
        if codec.is_view and not copy and (buffer := self.source.map()) is not None:
            self._prepare_view(buffer, start, stop)
            pos = self.offset
        elif count == rows:
            buffer, pos = self._fetch()
        else:
            buffer, pos, nbytes, rows, start = self._fetch_rows(start, stop)
        try:
            value = codec.decode(buffer, pos, nbytes, rows, self.cols, start, start + count)
        except Damage as damage:
            raise self._blame(damage) from None
        return writable(value) if copy else value if codec.is_view else frozen(value)

    def fill(self, out: np.ndarray, start: int, left: int = 0) -> None:
        """With `left`, the columns start there, and `out` may have fewer than the record has."""
        codec, nbytes, rows, count = self.codec, self.nbytes, self.length, len(out)
        if (
            codec.is_plain
            and nbytes >= self.source.direct_from
            and out.dtype == codec.dtype
            and (codec.ndim < 2 or out.shape[1] == self.cols)
        ):
            return self._read_straight_into(out, start)
        if count == rows:
            buffer, pos = self._fetch()
        else:
            buffer, pos, nbytes, rows, start = self._fetch_rows(start, start + count)
        try:
            return codec.decode_block(buffer, pos, nbytes, rows, self.cols, start, left, out)
        except Damage as damage:
            raise self._blame(damage) from None

    def meta(self) -> dict[str, Any]:
        """What the record says beside its values, such as a wave's rate."""
        codec = self.codec
        if not codec.has_meta:
            return {}
        spans = codec.meta_spans(self.nbytes, self.length, self.cols)
        buffer, pos = self._fetch() if spans is None else self._fetch_spans(spans)
        try:
            return codec.meta(
                buffer, pos, len(buffer) - pos if spans else self.nbytes, self.length, self.cols
            )
        except Damage as damage:
            raise self._blame(damage) from None

    def stored_bytes(self) -> bytes:
        buffer, pos = self._fetch()
        return bytes(buffer[pos : pos + self.nbytes])

    def prefetch(self, start: int, stop: int, most: float = math.inf) -> None:
        """Start fetching the bytes of those rows, unless they are more than `most`."""
        first, length = 0, self.nbytes
        if stop - start < self.length and (
            spans := self.codec.spans(length, self.length, self.cols, start, stop)
        ):
            _, first, length, stride, count = spans
            length += stride * (count - 1)
        if 0 < length <= most:
            # The first rows are read together with the key and the header.
            self.source.prefetch(
                self.offset + (first if start else -self.key_distance), self.offset + first + length
            )

    def _check(self, front: bytes | bytearray) -> None:
        """Hold the bytes from the stored key to the end of the header against the index."""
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

    def _fetch(self) -> tuple[Buffer, int]:
        """A buffer with the whole record, and the record's position in it."""
        offset, key_distance = self.offset, self.key_distance
        buffer, base = self.source.window(offset - key_distance, offset + self.nbytes)
        pos = offset - base
        self._check(buffer[pos - key_distance : pos + self.codec.head])
        return buffer, pos

    def _fetch_spans(self, spans: Spans) -> tuple[Buffer, int]:
        """The record's head and those runs of its bytes, joined, and the record's position among them."""
        head, first, length, stride, count = spans
        offset, key_distance, source = self.offset, self.key_distance, self.source
        if count == 1 and not source.is_remote:
            buffer = source.read(offset - key_distance, offset + head)
            buffer += source.read(offset + first, offset + first + length) if length else b""
        else:
            starts, sizes = np.arange(-1, count) * stride + (offset + first), np.full(count + 1, length)
            starts[0], sizes[0] = offset - key_distance, key_distance + head
            joined = bytearray(key_distance + head + count * length)
            source.read_many(starts, sizes, joined, np.cumsum(sizes) - sizes)
            buffer = bytes(joined)
        self._check(buffer[: key_distance + self.codec.head])
        return buffer, key_distance

    def _fetch_rows(self, start: int, stop: int) -> tuple[Buffer, int, int, int, int]:
        """A buffer, and the position, size and rows of a record in it, and where the wanted rows start in that.

        The head of a record and the bytes of some of its rows, joined, are a smaller record of the same codec.
        """
        nbytes = self.nbytes
        if nbytes > SMALL_RECORD and (spans := self.codec.spans(nbytes, self.length, self.cols, start, stop)):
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
        return *self._fetch(), nbytes, self.length, start

    def _read_straight_into(self, out: np.ndarray, start: int) -> None:
        source, offset = self.source, self.offset
        front_start, values_start = offset - self.key_distance, offset + self.codec.head
        front = bytearray(values_start - front_start)
        if start:
            first = values_start + start * out.itemsize * math.prod(out.shape[1:])
            source.read_into(first, first + out.nbytes, [out])
            if source.is_remote:  # As in `_fetch_rows`.
                return
            source.read_into(front_start, values_start, [front])
        else:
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
