"""Many records, padded or cropped, decoded straight into one array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from . import parallel
from .errors import UsageError
from .locator import Locator
from .outputs import output
from .record import Readable
from .runs import read_run
from .storage.overlap import for_each, in_parts

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike

# Below this much output a thread costs more than it saves.
_BYTES_PER_THREAD = 1 << 20
# With smaller records than this, threads mostly wait for each other's turn at the interpreter.
_BYTES_PER_RECORD = 1 << 18


class Request(NamedTuple):
    """The arguments of `Store.batch`."""

    starts: ArrayLike | None = None
    frames: int | None = None
    pad: float = 0
    dtype: DTypeLike | None = None
    out: np.ndarray | None = None


def _shared_form(records: Sequence[Readable]) -> tuple[tuple[int, ...] | None, np.dtype]:
    """The dimensions after the first, which all must share (None for scalars), and a dtype that holds all."""
    # An empty record says nothing: Kaldi writes every such matrix as 0 x 0, and NumPy makes `[]` float64.
    model = records[0] if records[0].length else max(records, key=lambda record: record.length)
    model_shape, dtype = model.shape, model.dtype
    for record in records:
        if not record.is_array:
            name = record.stored.codec.name
            raise UsageError(f"{record.key!r} is a {name} record, not an array, so it cannot be in a batch")
        if record is model or not record.length:
            continue
        shape = record.shape
        if shape[1:] != model_shape[1:] or len(shape) != len(model_shape):
            raise UsageError(
                f"{record.key!r} has the shape {shape} and {model.key!r} has {model_shape}; "
                "only the first dimension may differ in a batch"
            )
        if record.dtype != dtype:
            dtype = np.result_type(dtype, record.dtype)
    return model_shape[1:] if model_shape else None, dtype


def _starts(records: Sequence[Readable], given: ArrayLike) -> list[int]:
    array = np.asarray(given)
    if array.dtype.kind not in "iu" or array.shape not in ((), (len(records),)):
        raise UsageError(f"starts= must be an integer, or one for each of the {len(records)} keys")
    starts = array.tolist() if array.ndim else [int(array)] * len(records)
    for record, start in zip(records, starts, strict=True):
        if not 0 <= start <= record.length:
            raise UsageError(f"{record.key!r} has {record.length} rows, so it cannot start at row {start}")
    return starts


def check_pad(pad: float, dtype: np.dtype) -> None:
    try:
        with np.errstate(all="raise"):
            value = np.array(pad, dtype)
        if value.ndim or (dtype.kind in "iub" and value.item() != pad) or pad is None:
            raise ValueError
    except (TypeError, ValueError, ArithmeticError):
        raise UsageError(f"pad={pad!r} is not a number that {dtype} can hold") from None


class _Plan(NamedTuple):
    """A request that has been checked against its records."""

    out: np.ndarray
    by_frames: np.ndarray
    """`out` as a plain array, with an axis of frames also if the records are scalars."""
    starts: list[int]
    counts: list[int]


def _plan(records: Sequence[Readable], size: int, request: Request) -> _Plan:
    """Whatever can be refused is refused here, before a value is written. One record may stand for `size` like it."""
    given_starts, frames, pad, dtype, out = request
    if frames is not None and not (isinstance(frames, int | np.integer) and frames >= 0):
        raise UsageError(f"frames= must be a whole number that is not negative, not {frames!r}")
    inner, stored = _shared_form(records)
    if inner is None and (frames is not None or given_starts is not None):
        raise UsageError(f"{records[0].key!r} is a scalar, so it cannot be cropped")
    starts = [0] * len(records) if given_starts is None else _starts(records, given_starts)
    counts = [record.length - start for record, start in zip(records, starts, strict=True)]
    if frames is not None:
        counts = [min(count, frames) for count in counts]
    else:  # A longer `out` is padded to its end, so one buffer serves every batch.
        frames = max(*counts, out.shape[1] if isinstance(out, np.ndarray) and out.ndim > 1 else 0)
    if dtype is not None and not any(record.length for record in records):
        stored = np.dtype(bool)  # There is no value to lose, and any dtype holds this one.
    out = output((size,) if inner is None else (size, int(frames), *inner), stored, dtype, out)
    if type(pad) is not int or pad:
        check_pad(pad, out.dtype)
    plain = np.asarray(out)
    return _Plan(out, plain[:, None] if inner is None else plain, starts, counts)


def _pad(by_frames: np.ndarray, counts: list[int], pad: float) -> None:
    if min(counts) == by_frames.shape[1]:
        return
    if not any(np.array(pad, by_frames.dtype).tobytes()):  # NumPy sets bytes twice as fast as wider values.
        by_frames, pad = by_frames[..., None].view(np.uint8), 0
    for i, count in enumerate(counts):
        by_frames[i, count:] = pad


def fill_batch(
    locator: Locator, records: Sequence[Readable], request: Request
) -> tuple[np.ndarray, np.ndarray]:
    """The batch of some located records, and the rows that each filled."""
    out, by_frames, starts, counts = _plan(records, len(records), request)

    def fill_one(i: int) -> None:
        if count := counts[i]:
            records[i].fill(by_frames[i, :count], starts[i])

    # Threads take records as they come to them, since one may start late.
    unfilled = iter(range(len(records)))

    def fill_some(part: slice) -> None:
        if not part.start:  # The caller pads while the other threads wake up.
            _pad(by_frames, counts, request.pad)
        for_each(fill_one, unfilled, at_once=locator.is_remote, nbytes=nbytes)

    def nbytes(i: int) -> int:
        return by_frames.strides[0]

    if len(records) == 1:
        _pad(by_frames, counts, request.pad)
        fill_one(0)
    else:
        threads = min(len(records), out.nbytes // _BYTES_PER_THREAD) if nbytes(0) >= _BYTES_PER_RECORD else 1
        in_parts(fill_some, len(records), min(threads, parallel.get_threads()) if threads > 1 else 1)
    return out, np.array(counts, np.int64)


def batch_of_run(
    locator: Locator, rows: np.ndarray, request: Request
) -> tuple[np.ndarray, np.ndarray] | None:
    """The same for many small records of one shape, read at once. None if they are not such."""
    if request.starts is not None or (run := read_run(locator, rows, as_array=True)) is None:
        return None
    values = run.values()
    if request.out is None and request.frames is None and request.dtype is None:
        request = request._replace(out=values)  # NumPy skips a copy of an array onto itself.
    out, by_frames, _, (count,) = _plan([run.first], len(rows), request)
    np.copyto(
        by_frames[:, :count], values.reshape(len(rows), -1, *by_frames.shape[2:])[:, :count], "same_kind"
    )
    by_frames[:, count:] = request.pad
    return out, np.full(len(rows), count)
