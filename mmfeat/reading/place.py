"""One record, located: reading all of it, some rows of it, or a NumPy index into it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any
from zlib import crc32

import numpy as np

from ..errors import Damage, Error, UsageError
from ..formats.codec import Codec
from ..formats.kaldi.matrix import Compressed
from ..formats.listing import decode_key
from ..sources.base import PAGE, Buffer, Source, Spans
from ..sources.maps import sliced

# A view larger than this may only ever be sliced, so it is not fetched ahead.
MAX_ANNOUNCED_VIEW = 4 << 20
SMALL_RECORD = 2 * PAGE
"""Up to this size a record is fetched whole, whatever is wanted of it."""
_ALL = slice(None)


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
        sizes = self.nbytes, self.rows, self.cols
        try:
            meta = self.codec.meta(*self.fetch(self.codec.meta_spans(*sizes)), *sizes)
        except Damage as damage:
            raise self.blame(damage) from None
        return meta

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
            value = sliced(value, (_ALL, slice(self.left, self.left + self.width)))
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


def _narrow(index: Any, size: int, axis: int) -> tuple[int, int, Any] | None:
    """The span of an axis that `index` touches, and the index into that span. None if it cannot be told."""
    if type(index) is slice:
        start, stop, step = index.indices(size)
        if step == 1:
            return start, max(start, stop), _ALL
        chosen = range(start, stop, step)
        if not chosen:
            return 0, 0, _ALL
        return min(start, chosen[-1]), max(start, chosen[-1]) + 1, slice(None, None, step)
    if isinstance(index, np.ndarray) and not index.ndim:
        index = index[()]
    if isinstance(index, int | np.integer) and not isinstance(index, bool):
        low = high = operator.index(index)
        start, rest = low % (size or 1), 0
        stop = start + 1
    elif (
        isinstance(index, list | np.ndarray) and (array := np.asarray(index)).dtype.kind == "i" and array.size
    ):
        low, high = int(array.min()), int(array.max())
        array = array.astype(np.int64) % (size or 1)
        start, stop = int(array.min()), int(array.max()) + 1
        rest = array - start  # type: ignore[assignment]
    else:
        return None
    if low < -size or high >= size:
        raise IndexError(
            f"index {low if low < -size else high} is out of bounds for axis {axis} with size {size}"
        )
    return start, stop, rest


def _scattered(place: Any, start: int, stop: int, rest: Any) -> tuple[np.ndarray, Any] | None:
    """A few rows from far apart, read one by one, and the index into them."""
    rows: Any
    if isinstance(rest, np.ndarray):
        rows, rest = np.unique(rest, return_inverse=True)
    elif rest.step:
        rows, rest = range(0, stop - start, abs(rest.step)), slice(None, None, 1 if rest.step > 0 else -1)
    else:
        return None
    if place.nbytes * (stop - start) < (1 << 20) * len(rows) * place.rows // 16:
        return None
    return np.concatenate(
        [place.values(start + int(row), start + int(row) + 1) for row in rows], dtype=place.dtype
    ), rest


def select(place: Any, index: tuple[Any, ...]) -> Any:
    """`value[index]`, touching only the rows and, where that saves work, the columns that it needs."""
    codec = place.codec
    if not index:
        return frozen(place.whole())
    if not codec.by_rows:
        raise UsageError(f"{decode_key(place.key)!r} is a {codec.name} record, which has no rows to slice")
    rows = _narrow(index[0], place.height, 0) if codec.ndim else None
    if rows is None:
        return frozen(sliced(place.whole(), index))
    start, stop, first = rows
    if first is _ALL and len(index) == 1:
        return frozen(place.values(start, stop))
    if not codec.is_array:
        return place.values(start, stop)[first if len(index) == 1 else index]
    viewed = codec.is_view and place.source.mapped and type(first) is slice
    if (
        not viewed
        and type(first) is not int
        and codec.spans(0, 1, 1, 0, 1)
        and (few := _scattered(place, *rows))
    ):
        return frozen(few[0][few[1], *index[1:]])
    if isinstance(codec, Compressed) and len(index) == 2 and (cols := _narrow(index[1], place.width, 1)):
        return frozen(place.block(start, stop, *cols[:2])[first, cols[2]])
    return frozen(sliced(place.values(start, stop), (first, *index[1:])))


def output(
    shape: tuple[int, ...], stored: np.dtype, dtype: Any, out: Any, allocate: Any = np.empty
) -> np.ndarray:
    """The array to read `stored` values into: a new one, or the caller's `out` once it is seen to fit."""
    if out is None:
        return allocate(shape, _result_dtype(stored, dtype))
    if not isinstance(out, np.ndarray):
        raise UsageError(
            f"out= must be a NumPy array, not {type(out).__name__}; for a tensor pass tensor.numpy()"
        )
    if out.shape != shape:
        raise UsageError(f"out= has the shape {out.shape}, and {shape} is needed")
    if not (out.flags.writeable and out.flags.c_contiguous and out.flags.aligned):
        raise UsageError("out= must be writable, aligned and in C order")
    if _result_dtype(stored, out.dtype if dtype is None else dtype) != out.dtype:
        raise UsageError(f"out= is {out.dtype}, but dtype={np.dtype(dtype)} was asked for")
    return out


def _result_dtype(stored: np.dtype, asked: Any) -> np.dtype:
    """The dtype to read into. Reals may be rounded to fewer bits, but nothing may wrap or be cut off."""
    if asked is None:
        return stored if stored.isnative else stored.newbyteorder("=")
    try:
        dtype = np.dtype(asked)
    except TypeError as error:
        raise UsageError(f"dtype={asked!r} is not a NumPy dtype: {error}") from None
    if dtype.hasobject or not np.can_cast(stored, dtype, "same_kind" if dtype.kind in "fc" else "safe"):
        raise UsageError(f"{stored} values cannot be read as {dtype} without loss; convert them yourself")
    return dtype


def read(place: Any, start: int, stop: int | None, dtype: Any, out: np.ndarray | None) -> np.ndarray:
    codec = place.codec
    if not codec.is_array:
        raise UsageError(f"{decode_key(place.key)!r} is a {codec.name} record, not an array; use store[key]")
    start, stop, _ = slice(start, stop).indices(place.height)
    shape = codec.shape(max(0, stop - start), place.width)
    out = output(shape, place.dtype, dtype, out)
    place.fill(out if shape else out.reshape(1), start if shape else 0)
    return out
