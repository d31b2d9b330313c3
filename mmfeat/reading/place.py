"""One record, located: reading all of it, or some rows of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from zlib import crc32

import numpy as np

from ..errors import Damage, Error
from ..formats.codec import Codec
from ..formats.listing import decode_key
from ..storage.maps import sliced
from ..storage.source import PAGE, Buffer, Source, Spans

# A view larger than this may only ever be sliced, so it is not fetched ahead.
MAX_ANNOUNCED_VIEW = 4 << 20
SMALL_RECORD = 2 * PAGE
"""Up to this size a record is fetched whole, whatever is wanted of it."""


def owned(value: Any) -> Any:
    """The value as the caller's own: a plain, writable array where it was a view."""
    if isinstance(value, np.ndarray) and not value.flags.writeable:
        return np.array(value, None if value.dtype.isnative else value.dtype.newbyteorder("="), order="C")
    return value


def copy_plain(codec: Codec, buffer: Buffer, pos: int, rows: int, cols: int) -> np.ndarray:
    """`owned` for a plain, native record, without making a memmap only to copy it."""
    return np.ndarray(codec.shape(rows, cols), codec.dtype, buffer, pos + codec.head).copy()


def frozen(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value.setflags(False)  # type: ignore[call-arg]  # Twice as fast as by keyword.
    return value


def clip(bounds: Any, rows: Any, cols: Any) -> tuple[Any, ...]:
    """An scp range as top, height, left and width. For numbers and arrays alike; an open bound is -1."""
    first, last, left, right = bounds
    top, left = first + (first < 0), left + (left < 0)
    bottom = rows + (last >= 0) * (last < rows) * (last + 1 - rows)
    return top, bottom - top, left, right + 1 + (right < 0) * cols - left


class Place:
    """Where a record's bytes are, and the part of it (`top`, `left`, `height`, `width`) that its key means."""

    __slots__ = (
        "check",
        "codec",
        "cols",
        "height",
        "key",
        "lead",
        "left",
        "mismatch",
        "nbytes",
        "offset",
        "rows",
        "source",
        "top",
        "width",
    )

    def __init__(
        self,
        source: Source,
        key: bytes,
        offset: int,
        codec: Codec,
        nbytes: int,
        rows: int,
        cols: int,
        check: int,
        lead: int,
        mismatch: Callable[[Place], Error],
    ) -> None:
        self.source, self.key, self.offset = source, key, offset
        self.codec, self.nbytes = codec, nbytes
        self.rows = self.height = rows
        self.cols = self.width = cols
        self.check, self.lead, self.mismatch = check, lead, mismatch
        self.top = self.left = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codec.shape(self.height, self.width)

    @property
    def dtype(self) -> np.dtype:
        return self.codec.dtype

    def restrict(self, bounds: list[int]) -> None:
        self.top, self.height, self.left, self.width = clip(bounds, self.rows, self.cols)

    def spans(self, start: int, stop: int) -> Spans | None:
        if stop - start == self.rows or self.nbytes <= SMALL_RECORD:
            return None
        return self.codec.spans(self.nbytes, self.rows, self.cols, self.top + start, self.top + stop)

    def fetch(self, spans: Spans | None) -> tuple[Buffer, int]:
        """A buffer with those bytes of the record, and its position, once its key and header are seen there."""
        offset, lead = self.offset, self.lead
        if spans is not None:
            spans = spans[0] + lead, spans[1] + lead, spans[2], spans[3], spans[4]
        buffer, base = self.source.window(offset - lead, offset + self.nbytes, spans)
        pos = offset - base
        if crc32(buffer[pos - lead : pos + self.codec.head]) != self.check:
            raise self.mismatch(self)
        return buffer, pos

    def blame(self, damage: Damage) -> Error:
        return damage.at(self.source.path, self.offset, decode_key(self.key))

    def meta(self) -> dict[str, Any]:
        if type(self.codec).meta is Codec.meta:
            return {}
        sizes = self.nbytes, self.rows, self.cols
        try:
            return self.codec.meta(*self.fetch(self.codec.meta_spans(*sizes)), *sizes)
        except Damage as damage:
            raise self.blame(damage) from None

    def values(self, start: int, stop: int) -> Any:
        """Those rows: a view if the bytes allow one."""
        codec, spans = self.codec, self.spans(start, stop)
        if self.width < self.cols and not codec.is_view:
            return self.block(start, stop, 0, self.width)
        huge = self.nbytes * (stop - start) > MAX_ANNOUNCED_VIEW * self.rows
        if huge and codec.is_view and self.source.mapped:
            spans = codec.head, codec.head, 0, 0, 1
        buffer, pos = self.fetch(spans)
        try:
            value = codec.decode(
                buffer, pos, self.nbytes, self.rows, self.cols, self.top + start, self.top + stop
            )
        except Damage as damage:
            raise self.blame(damage) from None
        if self.width < self.cols:
            value = sliced(value, (slice(None), slice(self.left, self.left + self.width)))
        # Or the view would keep a buffer of the whole record's size alive.
        return value.copy() if codec.is_view and spans and not self.source.mapped else value

    def own(self) -> Any:
        """The whole value as the caller's own."""
        codec, height, width = self.codec, self.height, self.width
        if codec.is_plain and codec.dtype.isnative and (height, width) == (self.rows, self.cols):
            return copy_plain(codec, *self.fetch(None), height, width)
        return owned(self.whole())

    def stored(self) -> bytes:
        """A copy of all the record's bytes."""
        buffer, pos = self.fetch(None)
        return buffer[pos : pos + self.nbytes]

    def whole(self) -> Any:
        return self.values(0, self.height)

    def fill(self, out: np.ndarray, start: int, left: int = 0) -> None:
        """Decode straight into `out`, from that row and column on."""
        buffer, pos = self.fetch(self.spans(start, start + len(out)))
        try:
            self.codec.decode_block(
                buffer, pos, self.nbytes, self.rows, self.cols, self.top + start, self.left + left, out
            )
        except Damage as damage:
            raise self.blame(damage) from None

    def block(self, start: int, stop: int, left: int, right: int) -> np.ndarray:
        out = np.empty((stop - start, right - left), self.dtype)
        self.fill(out, start, left)
        return out
