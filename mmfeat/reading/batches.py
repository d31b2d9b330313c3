"""Many records, padded or cropped, decoded straight into one array."""

from __future__ import annotations

from collections.abc import Iterable
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from .. import kernels, parallel
from ..errors import UsageError
from ..formats.codec import Blocks, Codec
from ..formats.kaldi import matrix
from ..formats.listing import decode_key
from ..storage.local import came_from_disk
from ..storage.source import ranges_of
from .copies import output
from .place import SMALL_RECORD, Place
from .reader import Described, Reader, batch_budget

# Below this much output a thread costs more than it saves.
_BYTES_PER_THREAD = 1 << 20

# Several times quicker than the `any` method on a few values.
_any = np.count_nonzero


class Request(NamedTuple):
    """The arguments of `Store.batch`."""

    starts: Any = None
    frames: Any = None
    pad: Any = 0
    dtype: Any = None
    out: Any = None


def _distinct(values: np.ndarray) -> list[int]:
    first = values.item(0)
    return sorted(set(values.tolist())) if _any(values != first) else [first]


def _threads_for(nbytes: int, records: int) -> int:
    useful = min(records, nbytes // _BYTES_PER_THREAD)
    return min(useful, parallel.get_threads()) if useful > 1 else 1


class _Batch:
    """The records of one call, and the rows wanted of each."""

    def __init__(self, reader: Reader, described: Described) -> None:
        self.reader, self.described = reader, described
        self.entries = described.entries
        self.tops, self.heights, self.lefts, self.widths = described.extents()
        self.starts: Any = 0
        self.counts = self.heights
        files = () if described.table.header["command"] else _distinct(self.entries["file"])
        self.sources: dict[int, Any] = {number: reader.archives.open(number) for number in files}
        self.codecs = {number: described.codecs[number] for number in _distinct(self.entries["codec"])}

    def key(self, i: Any) -> str:
        return decode_key(self.described.table.key(int(self.described.rows[i])))

    def place(self, i: int) -> Place:
        entry = self.entries[i].item()
        return self.reader.place(
            self.described.table, int(self.described.rows[i]), entry, self.codecs[entry[6]]
        )

    def shape_of(self, i: Any) -> tuple[int, ...]:
        return self.codecs[int(self.entries["codec"][i])].shape(int(self.heights[i]), int(self.widths[i]))

    def trailing_shape(self) -> tuple[int, ...] | None:
        """The dimensions after the first, which all must share; None for scalars."""
        # Kaldi writes every empty matrix as 0 x 0, whatever its neighbours' width.
        model = self.heights.argmax()
        codec = self.codecs[self.entries["codec"].item(model)]
        odd = self.widths != self.widths[model]
        for number, other in self.codecs.items():
            if not other.is_array:
                key = self.key((self.entries["codec"] == number).argmax())
                raise UsageError(
                    f"{key!r} is a {other.name} record, not an array, so it cannot be in a batch"
                )
            if (other.ndim, other.inner) != (codec.ndim, codec.inner):
                odd |= self.entries["codec"] == number
        if _any(odd) and _any(odd := odd & (self.heights > 0)):
            i = odd.argmax()
            raise UsageError(
                f"{self.key(i)!r} has the shape {self.shape_of(i)} and {self.key(model)!r} has "
                f"{self.shape_of(model)}; only the first dimension may differ in a batch"
            )
        return codec.shape(0, self.widths.item(model))[1:] if codec.ndim else None

    def crop(self, starts: Any, frames: Any) -> None:
        if starts is not None:
            starts = np.asarray(starts)
            if starts.dtype.kind not in "iu" or starts.shape not in ((), self.heights.shape):
                raise UsageError(
                    f"starts= must be an integer, or one for each of the {len(self.heights)} keys"
                )
            self.starts = starts = starts.astype(np.int64)
            if (outside := (starts < 0) | (starts > self.heights)).any():
                i = outside.argmax()
                start = starts[i] if starts.ndim else starts
                raise UsageError(
                    f"{self.key(i)!r} has {self.heights[i]} rows, so it cannot start at row {start}"
                )
        self.counts = self.heights - self.starts
        if frames is not None:
            np.minimum(self.counts, frames, out=self.counts)

    def announce(self, everywhere: bool) -> int:
        """Tell the kernel, in file order, of the bytes wanted from cold files. Gives how many."""
        ranges: dict[int, list[tuple[int, int]]] = {
            number: []
            for number, source in self.sources.items()
            if everywhere or getattr(source, "cold", True)
        }
        if not ranges:
            return 0
        wanted = zip(
            self.entries.tolist(), (self.tops + self.starts).tolist(), self.counts.tolist(), strict=True
        )
        for (_, offset, nbytes, rows, cols, file, number, _, lead, _), start, count in wanted:
            if file in ranges:
                spans = (
                    None
                    if count == rows or nbytes <= SMALL_RECORD
                    else self.codecs[number].spans(nbytes, rows, cols, start, start + count)
                )
                first, *rest = ranges_of(offset, spans) if spans else [(offset, offset + nbytes)]
                ranges[file] += (offset - lead, first[1]), *rest
        total = sum(stop - start for of_file in ranges.values() for start, stop in of_file)
        threads = _threads_for(total, len(self.entries))

        # Making room in the page cache costs the kernel as much as a fast disk takes to fill it.
        def announce_part(part: int) -> None:
            for number, of_file in ranges.items():
                self.sources[number].announce(sorted(of_file)[(part - number) % threads :: threads])

        parallel.on_threads(announce_part, range(threads))
        return total

    def checked_addresses(self) -> np.ndarray | None:
        """Where each record is in memory, once all keys and headers are seen there. None unless all are mapped."""
        from ..indexing.lookup_kernels import first_mismatch

        entries, sources = self.entries, self.sources
        if not sources or not all(source.mapped for source in sources.values()):
            return None
        maps = [(source.ahead(0, 0)[0].address, source.size) for source in sources.values()]
        bases, sizes = (
            np.array(maps)[np.searchsorted(list(sources), entries["file"])].T if maps[1:] else maps[0]
        )
        offsets, nbytes, leads = entries["offset"], entries["nbytes"], entries["key_distance"]
        if _any(offsets + nbytes > sizes):
            return None
        addresses = offsets + bases
        heads: Any = next(iter(self.codecs.values())).head
        if len(self.codecs) > 1:
            heads = np.array([codec.head if codec else 0 for codec in self.described.codecs])[
                entries["codec"]
            ]
        probes = self._probes(addresses) if nbytes.item(0) > SMALL_RECORD else addresses[:0]
        checked = addresses - leads, leads + np.int64(heads), entries["header_crc"], probes
        began = monotonic()
        announced = self.announce(False)
        wrong = first_mismatch(*checked)
        slow = came_from_disk(monotonic() - began, len(entries), announced)
        for source in sources.values():
            source.observe(slow, len(entries))
        if slow and not announced:
            self.announce(False)
        return addresses if wrong < 0 else None

    def _probes(self, addresses: np.ndarray) -> np.ndarray:
        """A byte in the middle of what is wanted of each record."""
        entries, starts = self.entries, self.tops + self.starts
        middles = entries["nbytes"] >> 1
        for number, codec in self.codecs.items():
            if spans := codec.spans(
                entries["nbytes"], entries["rows"], entries["cols"], starts, starts + self.counts
            ):
                _, first, length, stride, count = spans
                np.copyto(
                    middles, first + stride * (count >> 1) + (length >> 1), where=entries["codec"] == number
                )
        return addresses + np.minimum(middles, entries["nbytes"] - 1)

    def decode(self, out: np.ndarray, pad: np.ndarray) -> None:
        """Fill `out`, whose second axis is frames."""
        entries, counts = self.entries, self.counts
        addresses = self.checked_addresses() if batch_budget.spend(len(entries)) else None
        if addresses is None:
            self.announce(False)
        else:
            outs = out.ctypes.data + out.strides[0] * np.arange(len(out))
            sizes = entries["nbytes"], entries["rows"], entries["cols"]
            columns = addresses, *sizes, self.tops + self.starts, counts, self.lefts, outs
        width = out.shape[2] if out.ndim > 2 else 1

        def decode_part(part: slice) -> None:
            for number, codec in self.codecs.items():
                which: Any = part
                if len(self.codecs) > 1 or _any(counts) < len(counts):
                    which = part.start + np.flatnonzero(
                        (entries["codec"][part] == number) & (counts[part] > 0)
                    )
                if addresses is None or not codec.decode_many(
                    Blocks._make([*(c[which] for c in columns), width, out.dtype])
                ):
                    starts = np.broadcast_to(self.starts, len(out))
                    for i in np.arange(len(out))[which].tolist():
                        self.place(i).fill(out[i, : counts[i]], int(starts[i]))
            for i in (counts[part] < out.shape[1]).nonzero()[0].tolist():
                out[part.start + i, counts[part.start + i] :] = pad

        threads = _threads_for(out.nbytes, len(out))
        bounds = [len(out) * i // threads for i in range(threads + 1)]
        parallel.on_threads(decode_part, list(map(slice, bounds, bounds[1:])))


def _pad_value(pad: Any, dtype: np.dtype) -> np.ndarray:
    if type(pad) is int and not pad:
        return np.zeros((), dtype)
    try:
        with np.errstate(all="raise"):
            value = np.array(pad, dtype)
        if value.ndim or (dtype.kind in "iub" and value != pad) or pad is None:
            raise ValueError
    except (TypeError, ValueError, ArithmeticError):
        raise UsageError(f"pad={pad!r} is not a number that {dtype} can hold") from None
    return value


def read_batch(
    reader: Reader, rows: np.ndarray, normalizer: Any, request: Request
) -> tuple[np.ndarray, np.ndarray]:
    starts, frames, pad, dtype, out = request
    if not len(rows):
        raise UsageError("a batch needs at least one key")
    if frames is not None and not (isinstance(frames, int | np.integer) and frames >= 0):
        raise UsageError(f"frames= must be a whole number that is not negative, not {frames!r}")
    batch = _Batch(reader, reader.describe(rows))
    trailing = batch.trailing_shape()
    batch.crop(starts, frames)
    if trailing is None and (frames is not None or starts is not None):
        raise UsageError(f"{batch.key(0)!r} is a scalar, so it cannot be cropped")
    longest = batch.counts.item(batch.counts.argmax())
    if frames is None:  # A longer `out` is padded to its end, so one buffer serves every batch.
        frames = max(longest, out.shape[1]) if isinstance(out, np.ndarray) and out.ndim > 1 else longest
    shape = (len(rows),) if trailing is None else (len(rows), int(frames), *trailing)
    dtypes = [codec.dtype for codec in batch.codecs.values()]
    stored = dtypes[0] if len(dtypes) == 1 else np.result_type(*dtypes)
    if normalizer is not None:
        stored = normalizer.dtype(stored)
    out = output(shape, stored, dtype, out)
    pad = _pad_value(pad, out.dtype)
    if normalizer is None:
        batch.decode(out[:, None] if trailing is None else out, pad)
        return out, batch.counts
    keys = batch.described.table.names(rows)
    scalings = [normalizer.scaling(key, batch.shape_of(i), stored) for i, key in enumerate(keys)]
    data = out if out.dtype == stored else np.empty(shape, stored)
    batch.decode(data, pad)
    normalizer.apply_each(scalings, data, batch.starts, batch.counts)
    if data is not out:
        np.copyto(out, data, "same_kind")
    return out, batch.counts


def prefetch(reader: Reader, rows: np.ndarray) -> None:
    if len(rows):
        _Batch(reader, reader.describe(rows)).announce(True)


def load_kernels(codecs: Iterable[Codec]) -> None:
    """Load now what batches of these records will need, so that forked workers share it."""
    batch_budget.spend(1 << 62)
    from ..formats import copy_kernels  # noqa: F401
    from ..indexing import lookup_kernels  # noqa: F401

    if any(isinstance(codec, matrix.Compressed) for codec in codecs):
        kernels.load("decode")
