"""A codec turns a record's bytes into its value. Most records are plain arrays and need only `Dense`."""

from __future__ import annotations

import functools
import math
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from ..errors import Damage, Truncated
from ..storage.maps import view
from ..storage.source import Buffer, Spans
from .strings import windows

MAX_RANK = 32
# A record with no values takes no room in its file, so the file's size does not bound its shape.
MAX_EMPTY_EXTENT = 1 << 24


class Codec:
    """How records of one layout are read.

    An instance is made from five plain values, which sidecars store. Only the first two dimensions,
    `rows` and `cols`, are left to each record. Methods take a buffer and the record's position in it.

    Attributes
    ----------
    name
        What `info` reports, such as ``CM2``.
    head
        How many of the record's first bytes are its header. They are compared on every read.
    inner
        The dimensions after the second.
    """

    classes: ClassVar[dict[str, type[Codec]]] = {}
    family: ClassVar[str]
    """The class's name in sidecars."""
    is_view: ClassVar[bool] = False
    is_plain = False
    """Whether the values are simply the bytes after the header, in C order."""
    is_native = False
    """Whether they are that, and in this machine's byte order too."""
    by_rows: ClassVar[bool] = True
    """Whether `decode` can give a range of rows."""
    by_columns: ClassVar[bool] = False
    """Whether `decode_block` saves work when it is given only some of the columns."""
    has_column_runs = False
    """Whether `spans` gives a run of bytes for each column."""
    is_array: ClassVar[bool] = True
    header_decides: ClassVar[bool] = False
    """Whether two records with the same header have the same size and shape."""

    kind = "other"
    """Which of Kaldi's `KINDS` the record is, in text or binary alike."""
    is_text: ClassVar[bool] = False
    """Whether the record is in Kaldi's text form, which has no header."""
    is_audio: ClassVar[bool] = False
    """Whether the rows are samples on the 16-bit scale, with a rate in `meta`."""
    fits_archive = False
    """Whether the record's bytes, put after a key, are a record of an archive."""
    widths_vary: ClassVar[bool] = False
    """Whether it is normal for the records of one corpus to differ in their number of columns."""

    def __init_subclass__(cls, family: str | None = None) -> None:
        if family is not None:
            cls.family = family
            Codec.classes[family] = cls

    def __init__(self, name: str, dtype: str, head: int, ndim: int, inner: tuple[int, ...]) -> None:
        self.spec = (self.family, name, dtype, head, ndim, inner)
        self.name = name
        self.dtype = np.dtype(dtype) if dtype[0] != "[" else _record_dtype(dtype)
        self.head = head
        self.ndim = ndim
        self.inner = inner
        self.has_meta = type(self).meta is not Codec.meta

    @property
    def has_frames(self) -> bool:
        """Whether the rows are frames, so that their number times a frame shift is a duration."""
        return self.kind == "ints" or (self.ndim == 2 and not self.is_audio and "pairs" not in self.kind)

    @classmethod
    def of(cls, name: str, dtype: str, head: int, ndim: int, inner: tuple[int, ...] = ()) -> Self:
        return codec_from(cls.family, name, dtype, head, ndim, inner)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.of, self.spec[1:]

    def shape(self, rows: int, cols: int) -> tuple[int, ...]:
        return (rows, cols, *self.inner) if self.ndim > 1 else (rows,) * self.ndim

    def spans(self, nbytes: int, rows: int, cols: int, start: int, stop: int) -> Spans | None:
        """The bytes that rows `start` to `stop` need, or None for the whole record."""
        return None

    def decode(
        self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int, start: int, stop: int
    ) -> Any:
        """Rows `start` to `stop`. May raise `Damage`."""
        raise NotImplementedError

    def decode_block(
        self,
        buffer: Buffer,
        pos: int,
        nbytes: int,
        rows: int,
        cols: int,
        start: int,
        left: int,
        out: np.ndarray,
    ) -> None:
        """Fill `out` with the values from row `start` and column `left` on."""
        values = np.asarray(self.decode(buffer, pos, nbytes, rows, cols, start, start + len(out)))
        np.copyto(out, values[:, left : left + out.shape[1]] if self.ndim > 1 else values, "same_kind")

    def decode_many(self, buffer: Buffer, positions: np.ndarray, rows: int, cols: int) -> np.ndarray:
        """Records of one shape, along the first axis of a new array. Their layout must be `stackable`."""
        shape = self.shape(rows, cols)
        values = windows(buffer, positions + self.head, self.dtype.itemsize * math.prod(shape))
        return values.view(self.dtype).reshape(-1, *shape)

    def meta(self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int) -> dict[str, Any]:
        return {}

    def meta_spans(self, nbytes: int, rows: int, cols: int) -> Spans | None:
        """The bytes that `meta` needs."""
        return self.head, self.head, 0, 0, 1

    def fits(self, nbytes: np.ndarray, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        """Whether records of these sizes can have these shapes. A sidecar's entries are held to it."""
        return nbytes >= self.head

    def is_possible(self) -> bool:
        """Whether a scan could have made this codec. A sidecar's codecs are held to it."""
        ranks_agree = self.ndim <= MAX_RANK and len(self.inner) == max(0, self.ndim - 2)
        return ranks_agree and self.head < 1 << 32 and not (self.is_array and self.dtype.hasobject)


@functools.cache
def codec_from(family: str, name: str, dtype: str, head: int, ndim: int, inner: tuple[int, ...]) -> Any:
    return Codec.classes[family](name, dtype, head, ndim, inner)


def _record_dtype(description: str) -> np.dtype:
    import ast

    return np.lib.format.descr_to_dtype(ast.literal_eval(description))


class Layout(NamedTuple):
    """What a parser learns of a record without decoding it. A scalar has one row, a vector one column."""

    codec: Codec
    nbytes: int
    rows: int = 1
    cols: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codec.shape(self.rows, self.cols)

    @property
    def stackable(self) -> bool:
        """Whether such a record is a native array, not empty, that says nothing beside its values."""
        codec = self.codec
        return codec.is_native and not codec.has_meta and self.nbytes > codec.head

    def decode(self, buffer: Buffer, pos: int) -> Any:
        return self.codec.decode(buffer, pos, self.nbytes, self.rows, self.cols, 0, self.rows)


Encoded: TypeAlias = tuple[Layout, list[Any]]
"""A record to write: its layout, and its bytes as a list of bytes objects and C-order arrays."""


class Dense(Codec, family="dense"):
    """A header, then the values in C order."""

    is_view = True
    header_decides = True

    def __init__(self, name: str, dtype: str, head: int, ndim: int, inner: tuple[int, ...]) -> None:
        super().__init__(name, dtype, head, ndim, inner)
        self.item_nbytes = self.dtype.itemsize * math.prod(inner)
        """The size of what one row has in one column."""
        self.is_plain = type(self).decode is Dense.decode
        self.is_native = self.is_plain and self.dtype.isnative

    def spans(self, nbytes: int, rows: int, cols: int, start: int, stop: int) -> Spans | None:
        pitch = cols * self.item_nbytes
        return self.head, self.head + start * pitch, (stop - start) * pitch, 0, 1

    def decode(
        self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int, start: int, stop: int
    ) -> Any:
        ndim = self.ndim
        shape = stop - start if ndim == 1 else (stop - start, cols) + self.inner if ndim else ()  # noqa: RUF005
        return view(buffer, pos + self.head + start * cols * self.item_nbytes, shape, self.dtype)

    def fits(self, nbytes: np.ndarray, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        return self.head + 1.0 * rows * cols * self.item_nbytes <= nbytes  # In floats, which cannot wrap.


class ColumnMajor(Dense, family="fortran"):
    """A header, then the values in Fortran order."""

    def spans(self, nbytes: int, rows: int, cols: int, start: int, stop: int) -> Spans | None:
        size = self.dtype.itemsize
        first, count = self.head + start * size, cols * self.item_nbytes // size
        return self.head, first, (stop - start) * size, rows * size, count

    def decode(
        self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int, start: int, stop: int
    ) -> Any:
        whole = self.shape(rows, cols)
        strides = tuple(self.dtype.itemsize * math.prod(whole[:axis]) for axis in range(self.ndim))
        shape = self.shape(stop - start, cols)
        return view(buffer, pos + self.head + start * self.dtype.itemsize, shape, self.dtype, strides)


def array_layout(
    name: str, dtype: str, head: int, shape: tuple[int, ...], family: type[Codec] = Dense
) -> Layout:
    """The layout of an array whose values follow its header with no gaps."""
    if len(shape) > MAX_RANK:
        raise Damage(f"has {len(shape)} dimensions, and the limit is {MAX_RANK}")
    count = math.prod(shape)
    if min(shape, default=0) < 0 or (not count and math.prod(filter(None, shape)) > MAX_EMPTY_EXTENT):
        raise Damage(f"has the impossible shape {shape}; the file is damaged")
    codec = family.of(name, dtype, head, len(shape), shape[2:])
    return Layout(codec, head + count * codec.dtype.itemsize, *shape[:2])


def need(pos: int, nbytes: int, end: int) -> None:
    """Raise `Truncated` unless `nbytes` from `pos` lie before `end`."""
    if pos + nbytes > end:
        raise Truncated(nbytes, end - pos)
