"""A PyTorch dataset over a store, and a batch sampler for it.

Samplers hand the dataset positions, never keys, so a worker's memory does not grow with the corpus.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .errors import UsageError, require
from .reading.batches import Request, load_kernels
from .reading.joins import Join
from .reading.store import Store, contents_of

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "torch")

__all__ = ["Batch", "BucketSampler", "Dataset", "collate"]

_SHARE_FROM = 1 << 16


class Positions(list[int]):
    """A batch of positions that knows its epoch, so that workers which outlive an epoch crop anew."""

    epoch = 0


class Batch(Sequence[dict[str, Any]]):
    """Records that were decoded together. `collate` takes their `fields` as they are.

    As a sequence it gives each record, padded, so PyTorch's default collation works too, for one more copy.
    """

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields

    def __len__(self) -> int:
        return len(self.fields["keys"])

    def __getitem__(self, index: Any) -> Any:
        return {"key" if name == "keys" else name: values[index] for name, values in self.fields.items()}


class _Fields(dict[str, Any]):
    """Pickles its small tensors by value: a worker would pass a shared file for each, at a far higher cost."""

    def __reduce__(self) -> tuple[Any, ...]:
        small = [
            name for name, value in self.items() if torch.is_tensor(value) and value.nbytes < _SHARE_FROM
        ]
        plain = [name for name in small if self[name].is_cpu and not self[name].requires_grad]
        with contextlib.suppress(TypeError):  # A dtype that NumPy lacks.
            return _with_tensors, (dict(self) | {name: self[name].numpy() for name in plain}, plain)
        return dict, (dict(self),)


def _with_tensors(fields: dict[str, Any], names: list[str]) -> dict[str, Any]:
    return fields | {name: torch.from_numpy(fields[name]) for name in names}


def collate(batch: Batch) -> dict[str, Any]:
    """The `collate_fn` for a `Dataset`.

    It gives `keys`, and for each store of a join its tensor (a list for text) and `<name>_lengths`. A lone
    store gives `data` and `lengths`. With crops there are also `starts`.
    """
    if not isinstance(batch, Batch):
        raise UsageError(
            "collate needs a Dataset itself; open several sources as one store rather than concatenate"
        )
    return _Fields(batch.fields)


class _SharedMemory:
    """Makes a worker's batch where the main process can see it, which saves allocating and copying it again."""

    tensor: torch.Tensor

    def __call__(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        like, nbytes = torch.from_numpy(np.empty(0, dtype)), math.prod(shape) * dtype.itemsize
        if nbytes < _SHARE_FROM or torch.utils.data.get_worker_info() is None:
            self.tensor = torch.from_numpy(np.empty(shape, dtype))
        else:
            storage = torch.UntypedStorage._new_shared(nbytes)  # As PyTorch's own collation does.
            self.tensor = like.set_(storage).view(shape)
        return self.tensor.numpy()


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's output function: well-spread bits from a counter, with no generator to carry around."""
    values = (values ^ values >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> 27) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> 31


class Dataset(torch.utils.data.Dataset):
    """A map-style dataset whose `__getitems__` reads a whole batch at once. Use it with `collate`.

    Parameters
    ----------
    store
        A store or a join.
    frames
        Take a random crop of so many rows from each record; shorter records are padded. A crop depends
        only on `seed`, the epoch and the position.
    crop
        Which stores of a join are cropped together, such as features and their alignments. By default
        those of equal lengths; a store whose lengths vary otherwise is an error.
    pad
        What pads the batch: one number, or one for each store by name.
    dtype
        The NumPy dtype to read reals as.
    """

    def __init__(
        self,
        store: Store | Join,
        *,
        frames: int | None = None,
        crop: Sequence[str] | None = None,
        seed: int = 0,
        pad: float | Mapping[str, float] = 0,
        dtype: Any = None,
    ) -> None:
        self.stores = dict(store.stores) if isinstance(store, Join) else {"data": store}
        self.frames, self.seed, self.dtype = frames, seed, dtype
        self._parts = {name: contents_of(each) for name, each in self.stores.items()}
        self._first = next(iter(self._parts.values()))
        self._pads = pad if isinstance(pad, Mapping) else dict.fromkeys(self.stores, pad)
        if unknown := {*self._pads, *(crop or ())} - self.stores.keys():
            raise UsageError(f"there is no store {min(unknown)!r}; the stores are {', '.join(self.stores)}")
        if frames is not None and frames < 1:
            raise UsageError(f"frames={frames} must be positive")
        # In shared memory, so that `set_epoch` reaches persistent workers.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()
        models = {name: each.place(each.key_at(0)) for name, each in self._parts.items() if len(each)}
        self._reals = {name for name, place in models.items() if place.dtype.kind == "f"}
        self._text = {name for name, place in models.items() if not place.codec.is_array}
        self._cropped: Sequence[str] = ()
        if frames is not None:
            timed = [name for name, place in models.items() if place.codec.is_array and place.codec.ndim]
            self._cropped = crop or self._in_step(timed)
            for name in self._cropped:
                self._parts[name].reader.resolved()  # Here, once, rather than in every worker.
        load_kernels(place.codec for place in models.values())

    def _in_step(self, names: list[str]) -> list[str]:
        """The stores as long as the first of `names`. Any other must be of one size, as embeddings are."""
        if len(names) < 2:
            return names
        lengths = {name: self.stores[name].lengths for name in names}
        varying = [name for name in names if np.ptp(lengths[name])]
        model = (varying or names)[0]
        for name in varying:
            if len(differing := np.flatnonzero(lengths[name] != lengths[model])):
                at = int(differing[0])
                raise UsageError(
                    f"{self._first.key_at(at)!r} has {lengths[model][at]} rows in {model} but {lengths[name][at]} "
                    f"in {name}, so they cannot be cropped in step; say which stores to crop with crop="
                )
        return [name for name in names if np.array_equal(lengths[name], lengths[model])]

    def set_epoch(self, epoch: int) -> None:
        """Choose the crops. `BucketSampler`'s batches carry their own epoch, unless they pass a `Subset`."""
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return len(self._first)

    def _starts(self, positions: np.ndarray, epoch: int) -> np.ndarray:
        part = self._parts[self._cropped[0]]
        heights = part.reader.describe(part.selection.take(positions)).extents()[1]
        salt = _mix(_mix(np.array([self.seed % 2**64], np.uint64) + np.uint64(1)) + np.uint64(epoch))
        choices = np.maximum(heights - self.frames, 0).astype(np.uint64) + np.uint64(1)
        return (_mix(_mix(positions.astype(np.uint64)) ^ salt) % choices).astype(np.int64)

    def __getitems__(self, indices: Sequence[int]) -> Batch:
        positions = np.asarray(indices, np.int64)
        if len(positions) and not -len(self) <= positions.min() <= positions.max() < len(self):
            raise IndexError(f"a position is outside a dataset of {len(self)} records")
        positions = positions % (len(self) or 1)
        first = self._first
        batch: dict[str, Any] = {"keys": first.index.whole().names(first.selection.take(positions))}
        starts = None
        if self._cropped:
            starts = self._starts(
                positions, indices.epoch if isinstance(indices, Positions) else int(self._epoch)
            )
            batch["starts"] = torch.from_numpy(starts)
        for name, part in self._parts.items():
            if name in self._text:
                batch[name] = [part.value(key) for key in batch["keys"]]
                continue
            window = (starts, self.frames) if name in self._cropped else (None, None)
            dtype = self.dtype if name in self._reals else None
            rows, pad, memory = part.selection.take(positions), self._pads.get(name, 0), _SharedMemory()
            _, lengths = part.batch(rows, Request(*window, pad, dtype, None, memory))
            batch[name] = memory.tensor
            batch["lengths" if name == "data" else f"{name}_lengths"] = torch.from_numpy(lengths)
        return Batch(batch)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """One record, with the fields that `collate` gives and `key` for `keys`."""
        return self.__getitems__([index])[0]


class BucketSampler(torch.utils.data.Sampler):
    """Batches of records of like length, for a `DataLoader`'s `batch_sampler`.

    The batches depend only on the arguments and the epoch. Every rank gets the same number of them, and
    every record is in exactly one.

    Parameters
    ----------
    lengths
        The rows of each record, as `store.lengths` gives them.
    max_frames
        The most that a batch may hold once padded: its size times its longest record.
    max_size
        The most records in a batch.
    frames
        The dataset's crop, if it has one; every record then counts as that long.
    rank, world_size
        By default those of `torch.distributed`, if it is initialised.
    """

    def __init__(
        self,
        lengths: Any,
        max_frames: int,
        *,
        max_size: int | None = None,
        frames: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        self.rank = rank if rank is not None else torch.distributed.get_rank() if distributed else 0
        self.world_size = (
            world_size if world_size is not None else torch.distributed.get_world_size() if distributed else 1
        )
        lengths = np.asarray(lengths) if frames is None else np.full(len(lengths), frames)
        if not 0 <= self.rank < self.world_size or max_frames < 1 or (max_size is not None and max_size < 1):
            raise UsageError("rank must be from 0 to world_size - 1, and max_frames and max_size positive")
        if (longest := int(lengths.max(initial=0))) > max_frames:
            raise UsageError(
                f"the record at position {lengths.argmax()} has {longest} rows, more than "
                f"max_frames={max_frames}; raise it, crop, or leave such records out with subset"
            )
        self.max_frames, self.max_size, self.shuffle, self.seed = max_frames, max_size, shuffle, seed
        self.epoch = self._start = 0
        # Lengths within about 2% share a bucket, so that batches differ from one epoch to the next.
        self._buckets = np.ceil(np.log(np.maximum(lengths, 1)) / math.log(1.02)).astype(np.int16)
        ceilings = np.zeros(self._buckets.max(initial=0) + 1, np.int64)
        np.maximum.at(ceilings, self._buckets, lengths)
        bounds = self._cut(np.repeat(ceilings, np.bincount(self._buckets, minlength=1))[::-1])
        # Ranks take neighbouring batches at each step, so that none waits long for another.
        self._bounds = np.array(bounds, np.int64).reshape(-1, self.world_size, 2)[:, self.rank]

    def set_epoch(self, epoch: int, start: int = 0) -> None:
        """Choose the epoch. To resume, `start` is how many of its batches this rank has trained on."""
        if start < 0:
            raise UsageError(f"start={start} cannot be negative")
        self.epoch, self._start = epoch, start

    def _cut(self, lengths: np.ndarray) -> list[tuple[int, int]]:
        """Cut records, longest first, into batches, as many as the ranks can share evenly."""
        bounds, at = [], 0
        while at < len(lengths):
            size = min(self.max_frames // max(1, int(lengths[at])), self.max_size or len(lengths))
            bounds.append((at, at := min(len(lengths), at + size)))
        while len(bounds) % self.world_size:
            largest = max(range(len(bounds)), key=lambda i: bounds[i][1] - bounds[i][0])
            low, high = bounds[largest]
            if high - low < 2:
                raise UsageError(
                    f"{len(lengths)} batches of one record cannot be shared evenly by {self.world_size} ranks"
                )
            bounds[largest : largest + 1] = (low, (low + high) // 2), ((low + high) // 2, high)
        return bounds

    def __len__(self) -> int:
        return max(0, len(self._bounds) - self._start)

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, so that none of this exists yet when the loader forks its workers.
        epoch, count = self.epoch, len(self._buckets)
        random = np.random.default_rng([self.seed % 2**64, epoch])
        order = random.permutation(count) if self.shuffle else np.arange(count)
        order = order[np.argsort(-self._buckets[order], kind="stable")]
        bounds = random.permutation(self._bounds) if self.shuffle else self._bounds
        for low, high in bounds[self._start :]:
            positions = Positions(order[low:high].tolist())
            positions.epoch = epoch
            yield positions
