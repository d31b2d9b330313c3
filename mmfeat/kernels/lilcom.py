"""Decoding lilcom streams, whose layout `formats/lilcom.py` gives.

The bytes are untrusted, so no raw address is used here. Past a stream's end the reader sees zeros, and the
caller finds out afterwards that it went too far. Indices are unsigned, which spares numba's test for negative ones.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import njit

from .jit import BYTES, INTS, compiled

SOUND, NO_STREAM, OTHER_SHAPE, DAMAGED = range(4)
MAX_AXES = 16
HEADER_FIELDS = 2 + 2 * MAX_AXES

_u = np.uint64
_MAX_WIDTH = 32
_BROKEN = -1
"""The width of a reader that has met impossible bits. It gives zeros from then on."""
_inlined = njit(inline="always")
# Otherwise numba counts the references to `data` for every value. Such a function cannot make arrays.
_uncounted = njit(_nrt=False, error_model="numpy")


@_inlined
def _refill(data: Any, at: int, bits: int, count: int) -> tuple[int, int, int]:
    """Top `bits` up to at least 56 without a loop. Bits above `count` are loaded again next time, unchanged."""
    word = _u(0)
    if at + 8 <= len(data):
        for byte in range(8):
            word |= _u(data[_u(at) + _u(byte)]) << _u(8 * byte)
    else:
        for byte in range(8):
            if at + byte < len(data):
                word |= _u(data[_u(at + byte)]) << _u(8 * byte)
    return at + ((63 - count) >> 3), bits | word << _u(count), count | 56


@_inlined
def _next(data: Any, reader: Any) -> tuple[int, Any]:
    """The next integer, and the reader after it."""
    at, bits, count, width, has_narrowed, zeros = reader
    if 0 < width <= _MAX_WIDTH:
        at, bits, count = _refill(data, at, bits, count)
        changes = np.int64(bits & _u(1))
        widens = changes & np.int64(bits >> _u(1))
        has_top_bit = widens | has_narrowed
        top = 1 << width - 1
        code = np.int64(bits >> _u(1 + changes)) & (2 * top - 1) | top & (has_top_bit - 1)
        used = width + changes + has_top_bit
        after = at, bits >> _u(used), count - used, width + 2 * widens - changes, changes - widens, 0
        return code >> 1 ^ -(code & 1), after
    if width:
        return 0, (at, bits, count, _BROKEN, 0, 0)
    if not zeros:
        at, bits, count = _refill(data, at, bits, count)
        power = 0
        while power < _MAX_WIDTH and not bits >> _u(power) & _u(1):
            power += 1
        if power == _MAX_WIDTH:
            return 0, (at, bits, count, _BROKEN, 0, 0)
        at, bits, count = _refill(data, at, bits >> _u(power + 1), count - power - 1)
        zeros = (1 << power) + (np.int64(bits) & ((1 << power) - 1))
        bits, count = bits >> _u(power), count - power
    return 0, (at, bits, count, np.int64(zeros == 1), 0, zeros - 1)


@_inlined
def _bytes_used(reader: Any) -> int:
    at, _, count, width, _, _ = reader
    return at - (count >> 3) if width != _BROKEN else 1 << 62


@njit
def _start(data: Any, header: Any) -> tuple[bool, Any]:
    """Read the header's integers. Gives whether they are possible, and the reader after them."""
    at, bits, count = _refill(data, 2, _u(0), 0)
    width, used = np.int64(bits & _u(31)), 5
    if width == 31:
        width, used = width + np.int64(bits >> _u(5) & _u(1)), 6
    reader = at, bits >> _u(used), count - used, width, 0, 0
    field, fields = 0, 1
    while field < fields:
        header[field], reader = _next(data, reader)
        if not 0 < header[0] <= MAX_AXES:
            return False, reader
        field, fields = field + 1, 2 + 2 * header[0]
    is_whole = _bytes_used(reader) <= len(data)
    return is_whole and data[0] == 0x4C and data[1] == 0 and abs(header[1]) <= 20, reader


@compiled(f"boolean({BYTES}, int64[::1])")
def read_header(data: Any, header: Any) -> bool:
    """Fill `header` with the rank, the tick power, and each axis's size and coefficient. False if there is none."""
    return len(header) == HEADER_FIELDS and _start(data, header)[0]


@_uncounted
def _decode_row(
    data: Any,
    reader: Any,
    out: Any,
    place: int,
    stop: int,
    distance: int,
    tick: float,
    along: float,
    above: float,
) -> tuple[int, float, Any]:
    """The values that have one neighbour on an outer axis, up to a run of zeros or the stream's last bytes.

    That is nearly all of a matrix. Without those two cases, the loop keeps all that it needs in registers.
    """
    predicted = np.float32(0)
    while place < stop:
        at, _, _, width, _, _ = reader
        if not (0 < width <= _MAX_WIDTH and at + 8 <= len(data)):
            break
        code, reader = _next(data, reader)
        value = (predicted + out[_u(place - distance)] * above) + np.float32(code) * tick
        out[_u(place)], predicted = value, value * along
        place += 1
    return place, predicted, reader


@_uncounted
def _decode_values(data: Any, reader: Any, header: Any, distances: Any, weights: Any, out: Any) -> int:
    """Fill `out` with a stream's first values, and give how many bytes they took."""
    rank = header[0]
    tick, along = np.float32(2.0 ** header[1]), np.float32(header[2 * rank + 1] / 256)
    line = header[2 * rank]
    for first in range(0, len(out), line):
        # The earlier neighbours on the outer axes, the outermost last.
        neighbours, distance = 0, line
        for axis in range(rank - 2, -1, -1):
            size, weight = header[2 + 2 * axis], header[3 + 2 * axis]
            if weight and (first // distance % size if axis else first >= distance):
                distances[neighbours], weights[neighbours] = distance, weight / 256
                neighbours += 1
            distance *= size
        stop, predicted = min(first + line, len(out)), np.float32(0)
        if neighbours == 1:
            first, predicted, reader = _decode_row(
                data, reader, out, first, stop, distances[0], tick, along, weights[0]
            )
        for at in range(first, stop):
            code, reader = _next(data, reader)
            for each in range(neighbours - 1, -1, -1):
                predicted += out[_u(at - distances[each])] * weights[each]
            value = predicted + np.float32(code) * tick
            out[_u(at)], predicted = value, value * along
    return _bytes_used(reader)


@compiled(f"UniTuple(int64, 2)({BYTES}, {INTS}, {INTS}, int64, int64, float32[::1])")
def decode(data: Any, sizes: Any, shape: Any, chunk_rows: int, skip: int, out: Any) -> tuple[int, int]:
    """Decode streams of these sizes in bytes, which hold an array of `shape` in chunks of so many rows.

    `out` gets the values after the first `skip`. Gives a verdict, and the position of the stream that it is about.
    """
    header, start, filled = np.empty(HEADER_FIELDS, np.int64), 0, 0
    distances, weights = np.empty(MAX_AXES, np.int64), np.empty(MAX_AXES, np.float32)
    for chunk, size in enumerate(sizes):
        stream = data[start : start + size]
        is_possible, reader = _start(stream, header)
        if not is_possible:
            return NO_STREAM, start
        count = min(chunk_rows, shape[0] - chunk * chunk_rows)
        if header[0] != len(shape) or header[2] != count:
            return OTHER_SHAPE, start
        for axis in range(1, len(shape)):
            count *= shape[axis]
            if header[2 + 2 * axis] != shape[axis]:
                return OTHER_SHAPE, start
        if count <= skip:
            return OTHER_SHAPE, start
        wanted = out[filled : filled + count - skip]
        values = np.empty(skip + len(wanted), np.float32) if skip else wanted
        used = _decode_values(stream, reader, header, distances, weights, values)
        if used > len(stream) or (len(values) == count and used != size):
            return DAMAGED, start
        if skip:
            for at in range(len(wanted)):
                wanted[_u(at)] = values[_u(skip + at)]
        start, filled, skip = start + size, filled + len(wanted), 0
    return (SOUND if filled == len(out) else OTHER_SHAPE), start
