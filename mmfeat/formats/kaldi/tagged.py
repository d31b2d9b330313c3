"""Kaldi's objects made of tagged numbers (``util/kaldi-holder-inl.h``, ``hmm/posterior.cc``).

A tagged number is ``04`` and an i32 or f32, or ``08`` and an f64. After the marker ``\\0B``:

    scalar             one number; a bool is the byte T or F instead
    int vector         n, n numbers; in a keyless file also packed, as n and then n bare i32
    pairs              n, 2n numbers
    vector of vectors  n, n times (m, m numbers)
    posterior          n, n times (m, m times (id, weight))

Nothing says which of these a record is. No key starts with a tag, so its end is certain; `parse` lists
the kinds that fit, and the archive's other records decide between them.
"""

from __future__ import annotations

import itertools
import re
import struct
from typing import Any

import numpy as np

from ...errors import Damage, Truncated
from ...kernels import parsing
from ...storage.source import Buffer, Spans
from ..codec import Codec, Encoded, Layout, need
from ..sparse import Sparse
from .kinds import PAIR_KINDS, SCALAR_KINDS, Readings

_TAGGED_INT = np.dtype([("tag", "u1"), ("value", "<i4")])
INT = struct.Struct("<Bi")
_NUMBERS = re.compile(rb"(?:\x04....|\x08........){1,4096}", re.DOTALL)
_INT32 = np.dtype("<i4")
# So many bytes of numbers are no scalar, and a larger count may be damage.
_SURELY_A_LIST, _MAX_ASKED = 64, 1 << 20
# Read as float32, a smaller magnitude would be subnormal or NaN.
_SURELY_INT = 1 << 23


def _read_numbers(buffer: Buffer, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
    """Every number read as an int and as a real. A double's int is -1."""
    count, rest = divmod(stop - start, 5)
    if not rest and buffer[start:stop:5].count(4) == count:
        ints = np.ndarray(count, _INT32, buffer, start + 1, 5).copy()
        return ints, ints.view("<f4")
    numbers = re.findall(rb"\x04....|\x08........", buffer[start:stop], re.DOTALL)
    return (
        np.array([INT.unpack(number)[1] if len(number) == 5 else -1 for number in numbers], _INT32),
        np.array([struct.unpack("<xf" if len(number) == 5 else "<xd", number)[0] for number in numbers]),
    )


def _lists(ints: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray] | None:
    """The lists' boundaries among the items, and which numbers are items."""
    if not 0 <= ints[0] < len(ints):
        return None
    heads = np.empty(ints[0], np.int64)
    if not parsing.find_lists(len(heads), ints, step, heads):
        return None
    is_item = np.ones(len(ints), bool)
    is_item[0] = is_item[heads] = False
    return np.concatenate(([0], np.cumsum(ints[heads]))), is_item


def split_lists(values: np.ndarray, bounds: list[int]) -> tuple[np.ndarray, ...]:
    values.setflags(write=False)
    return tuple(values[low:high] for low, high in itertools.pairwise(bounds))


class IntVector(Codec, family="ints"):
    """An int vector as tables hold it, with a tag before each number."""

    kind = "ints"
    fits_archive = True

    def spans(self, nbytes: int, rows: int, cols: int, start: int, stop: int) -> Spans | None:
        return self.head, self.head + 5 * start, 5 * (stop - start), 0, 1

    def decode(
        self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int, start: int, stop: int
    ) -> Any:
        if start == stop:
            return np.empty(0, _INT32)
        return np.ndarray(stop - start, _INT32, buffer, pos + self.head + 5 * start + 1, 5).copy()


class PackedInts(Codec, family="packed-ints"):
    """An int vector as a keyless file may hold it, with no tags. Kaldi's tables refuse this form."""

    kind = "ints"

    def decode(
        self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int, start: int, stop: int
    ) -> Any:
        return np.frombuffer(buffer, _INT32, stop - start, pos + self.head + 4 * start).copy()


class Scalar(Codec, family="scalar"):
    """One int, real or bool."""

    fits_archive = True

    def __init__(self, name: str, dtype: str, head: int, ndim: int, inner: tuple[int, ...]) -> None:
        super().__init__(name, dtype, head, ndim, inner)
        self.kind = SCALAR_KINDS[self.dtype.kind]

    def decode(
        self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int, start: int, stop: int
    ) -> Any:
        if self.dtype == bool:
            return np.bool_(buffer[pos + 2] == ord("T"))
        return np.frombuffer(buffer, self.dtype, 1, pos + 3)[0]


class Pairs(Codec, family="pairs"):
    """Pairs of ints or of reals, as an array of two columns."""

    fits_archive = True

    def __init__(self, name: str, dtype: str, head: int, ndim: int, inner: tuple[int, ...]) -> None:
        super().__init__(name, dtype, head, ndim, inner)
        self.kind = PAIR_KINDS[self.dtype.kind]

    def decode(
        self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int, start: int, stop: int
    ) -> Any:
        ints, reals = _read_numbers(buffer, pos + 2, pos + nbytes)
        return (ints if self.dtype == _INT32 else reals)[1:].reshape(rows, 2)[start:stop]


class Lists(Codec, family="lists"):
    """A vector of int vectors, as a tuple of arrays."""

    kind = "lists"
    fits_archive = True
    is_array = False

    def decode(
        self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int, start: int, stop: int
    ) -> Any:
        ints, _ = _read_numbers(buffer, pos + 2, pos + nbytes)
        if (lists := _lists(ints, 1)) is None:
            raise Damage("is no longer a vector of vectors")
        bounds, is_item = lists
        return split_lists(ints[is_item], bounds[start : stop + 1].tolist())


class Posterior(Codec, family="posterior"):
    """For each frame, some ids with their weights."""

    kind = "posterior"
    fits_archive = True
    widths_vary = True

    def decode(
        self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int, start: int, stop: int
    ) -> Any:
        ints, reals = _read_numbers(buffer, pos + 2, pos + nbytes)
        if (lists := _lists(ints, 2)) is None:
            raise Damage("is no longer a posterior")
        bounds, is_item = lists
        weights = reals[is_item][1::2].astype(np.float32)
        return Sparse(bounds, ints[is_item][::2].copy(), weights, (rows, cols)).rows(start, stop)


INTS = IntVector.of("ints", "<i4", 7, 1)
PACKED_INTS = PackedInts.of("ints", "<i4", 7, 1)
BOOL = Scalar.of("bool", "?", 2, 0)
_INT = Scalar.of("int", "<i4", 3, 0)
_FLOAT = Scalar.of("real", "<f4", 3, 0)
_DOUBLE = Scalar.of("real", "<f8", 3, 0)
_LISTS = Lists.of("lists", "O", 7, 1)
_POSTERIOR = Posterior.of("posterior", "<f4", 7, 2)


def _int_or_real(
    ints: np.ndarray, as_int: Readings, as_real: Readings, at_end: bool, kind: str | None
) -> Readings:
    """The readings that the bit patterns allow, the likelier first."""
    if next(iter(as_real.values())).codec.dtype.itemsize == 8:
        return as_real
    small = np.abs(ints.astype(np.int64)) < _SURELY_INT
    if small.all():
        return as_int | as_real if kind in as_real or not ints.any() else as_int
    if ints[small].any():  # Ids beside weights: at the end of a file, that is a cut posterior.
        return {} if at_end else as_int
    return as_real | as_int


def parse(buffer: Buffer, pos: int, end: int, final: bool, kind: str | None) -> Layout | Readings:
    """Read the numbers after the marker at `pos`. Unless `final`, more bytes may follow `end`."""
    need(pos, 7, end)
    count = INT.unpack_from(buffer, pos + 2)[1]
    stop = pos + 7 + 5 * count
    # The usual case, alignments. Only zeros could also be so many empty lists.
    if count > 0 and (buffer[stop] not in (4, 8) if stop < end else stop == end and final):
        all_ints = buffer[pos + 2 : stop : 5].count(4) == count + 1
        if all_ints and (buffer[pos + 8] or buffer[pos + 7 : stop].count(0) != 4 * count):
            return Layout(INTS, stop - pos, count)
    # A list that runs past the bytes at hand has at least its count of items, so ask for them all at once.
    if not final and pos + _SURELY_A_LIST < end <= stop < pos + _MAX_ASKED:
        if not buffer[pos + 2 : end : 5].strip(b"\4"):
            raise Truncated(stop + 1 - pos, end - pos)
    stop = pos + 2
    while run := _NUMBERS.match(buffer, stop, end):
        stop = run.end()
    if (buffer[stop] in (4, 8)) if stop < end else not final:
        raise Truncated
    nbytes = stop - pos
    ints, reals = _read_numbers(buffer, pos + 2, stop)
    count, items, all_ints = int(ints[0]), len(ints) - 1, reals.itemsize == 4
    readings: Readings = {}
    if items == count and all_ints:
        readings["ints"] = Layout(INTS, nbytes, count)
    if not items:
        real = Layout(_FLOAT if all_ints else _DOUBLE, nbytes)
        readings |= _int_or_real(ints, {"int": Layout(_INT, nbytes)}, {"real": real}, False, kind)
    if items == 2 * count:
        int_pairs, real_pairs = (Pairs.of("pairs", dtype.str, 7, 2) for dtype in (ints.dtype, reals.dtype))
        as_int, as_real = Layout(int_pairs, nbytes, count, 2), Layout(real_pairs, nbytes, count, 2)
        readings |= _int_or_real(ints[1:], {"pairs": as_int}, {"real-pairs": as_real}, stop == end, kind)
    if (lists := _lists(ints, 2)) and (ids := ints[lists[1]][::2]).min(initial=0) >= 0:
        posterior = {"posterior": Layout(_POSTERIOR, nbytes, count, int(ids.max(initial=-1)) + 1)}
        # Pairs fit whenever half the frames are empty, but would mix ids with weights.
        readings = posterior | readings if len(ids) else readings | posterior
    # As for pairs, what looks like a weight at the end of a file is one, of a cut posterior.
    if all_ints and _lists(ints, 1) and (stop < end or ints.max() < _SURELY_INT):
        readings["lists"] = Layout(_LISTS, nbytes, count)
    if readings:
        return readings
    if stop == end and count > 0:
        raise Truncated(7 + 5 * count, nbytes) if items < count else Truncated()
    raise Damage(f"counts {count} items but holds {items} numbers, which fits no kind of record")


def encode_ints(values: np.ndarray) -> Encoded:
    numbers = np.empty(len(values), _TAGGED_INT)
    numbers["tag"], numbers["value"] = 4, values
    header = b"\0B" + INT.pack(4, len(values))
    return Layout(INTS, 7 + numbers.nbytes, len(values)), [header, numbers.view(np.uint8)]
