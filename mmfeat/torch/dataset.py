"""A map-style dataset that reads a whole batch at once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from .. import kernels
from ..batch import Request
from ..errors import UsageError
from ..joining import Join
from ..store import Store
from .handover import Fields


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


def collate(batch: Batch) -> dict[str, Any]:
    """The `collate_fn` for a `Dataset`.

    It gives `keys`, and for each store of a join its tensor (a list for text) and `<name>_lengths`. A lone
    store gives `data` and `lengths`. With crops there are also `starts`.
    """
    if not isinstance(batch, Batch):
        raise UsageError(
            "collate needs a Dataset itself; open several sources as one store rather than concatenate"
        )
    return Fields(batch.fields)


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
        self._parts = self.stores
        self._first = next(iter(self._parts.values()))
        self._pads = pad if isinstance(pad, Mapping) else dict.fromkeys(self.stores, pad)
        if unknown := {*self._pads, *(crop or ())} - self.stores.keys():
            raise UsageError(f"there is no store {min(unknown)!r}; the stores are {', '.join(self.stores)}")
        if frames is not None and frames < 1:
            raise UsageError(f"frames={frames} must be positive")
        # In shared memory, so that `set_epoch` reaches persistent workers.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()
        models = {name: each.record(each.key_at(0)) for name, each in self._parts.items() if len(each)}
        self._reals = {name for name, place in models.items() if place.dtype.kind == "f"}
        self._text = {name for name, place in models.items() if not place.is_array}
        self._cropped: Sequence[str] = ()
        if frames is not None:
            timed = [name for name, place in models.items() if place.is_array and place.shape]
            self._cropped = crop or self._in_step(timed)
            for name in self._cropped:
                self._parts[name].lengths  # noqa: B018  # Here, once, rather than in every worker.
        for name in "decode", "lookup", "reading":
            kernels.load(name)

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
        heights = part.lengths[positions]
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
                batch[name] = [part[key] for key in batch["keys"]]
                continue
            window = (starts, self.frames) if name in self._cropped else (None, None)
            dtype = self.dtype if name in self._reals else None
            request = Request(*window, self._pads.get(name, 0), dtype)
            data, lengths = part.batch_of_rows(part.selection.take(positions), request)
            batch[name] = torch.from_numpy(data)
            batch["lengths" if name == "data" else f"{name}_lengths"] = torch.from_numpy(lengths)
        return Batch(batch)

    def __getitem__(self, index: int) -> dict[str, Any]:
        """One record, with the fields that `collate` gives and `key` for `keys`."""
        return self.__getitems__([index])[0]
