"""A map-style dataset that reads a whole batch at once."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch

from .. import kernels
from ..batch import Request
from ..errors import UsageError
from ..joining import Column, Join
from ..opening import as_store
from ..options import Path
from ..store import Store
from ..transforms.base import whole_number
from . import trainers
from .ahead import ReadAhead
from .collating import Batch, Item, lengths_name, stack_items
from .crops import Crops, Draws, check_lengths, in_step
from .fields import IGNORED_LABEL, Arrays, field_of
from .sampler import Position, Positions

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

Pad = float | Literal["repeat"]


class Dataset(torch.utils.data.Dataset):
    """A map-style dataset whose `__getitems__` reads a whole batch at once. Use it with `collate`.

    Parameters
    ----------
    store
        A store, a join, a path or a mapping of arrays.
    frames
        Take a random crop of so many rows from each record, anew on each draw; shorter records are padded.
    crop
        Which stores of a join are cropped together, such as features and their alignments. By default
        those of equal lengths and those in `periods`; a store whose lengths vary otherwise is an error.
    periods
        For a store at a lower rate, how many of the first store's rows one of its rows covers.
    pad
        What pads the batch: a number or ``"repeat"``, for all stores or for each by name. The default is 0,
        and for the integer labels of a join -100, which `cross_entropy` ignores.
    dtype
        The NumPy dtype to read reals as.
    transform
        Called with each record's dict after the crop and before the padding. It gives the dict to use.
    """

    def __init__(
        self,
        store: Store | Join | Path | Mapping[str, Any],
        *,
        frames: int | None = None,
        crop: Sequence[str] | None = None,
        periods: Mapping[str, int] | None = None,
        seed: int = 0,
        pad: Pad | Mapping[str, Pad] | None = None,
        dtype: DTypeLike | None = None,
        transform: Callable[[Item], Item] | None = None,
    ) -> None:
        self.stores: dict[str, Store | Column] = (
            dict(store.stores) if isinstance(store, Join) else {"data": as_store(store)}
        )
        self.frames = None if frames is None else whole_number("frames", frames, 1)
        self.seed, self.dtype, self.transform = seed, dtype, transform
        periods = {
            name: whole_number(f"periods[{name!r}]", each, 1) for name, each in (periods or {}).items()
        }
        named = {*(pad if isinstance(pad, Mapping) else ()), *(crop or ()), *periods}
        if unknown := named - self.stores.keys():
            raise UsageError(f"there is no store {min(unknown)!r}; the stores are {', '.join(self.stores)}")
        self._keys = as_store(next(iter(self.stores.values())))
        self._fields = {name: field_of(name, member, self._keys) for name, member in self.stores.items()}
        self._crops = self._plan_crops(crop, periods) if len(self) else None
        self._plan_padding(pad)
        self._check_names()
        self._draws, self._ahead = Draws(seed), ReadAhead()
        for name in "decode", "lookup", "reading":
            kernels.load(name)
        for each in self.stores.values():  # A first read loads the kernels of its transforms.
            if isinstance(each, Store) and each.transforms and len(each):
                each[each.key_at(0)]

    def _plan_crops(self, crop: Sequence[str] | None, periods: Mapping[str, int]) -> Crops | None:
        if self.frames is None and not periods:
            return None
        arrays = {name: field for name, field in self._fields.items() if isinstance(field, Arrays)}
        names = in_step(arrays, crop, periods)
        for name in names[1:]:
            is_stated = name in periods or name in (crop or ())
            if is_stated or self.frames is not None:
                check_lengths(arrays[names[0]], arrays[name], periods.get(name, 1), is_stated=is_stated)
        if self.frames is None or not names:
            return None
        return Crops(self.frames, {name: periods.get(name, 1) for name in names}, arrays)

    def _plan_padding(self, pad: Pad | Mapping[str, Pad] | None) -> None:
        cropped = self._crops.periods if self._crops else {}
        self._pads: dict[str, float] = {}
        self._repeated: set[str] = set()
        for number, (name, field) in enumerate(self._fields.items()):
            given = pad.get(name) if isinstance(pad, Mapping) else pad
            if isinstance(given, str):
                if given != "repeat":
                    raise UsageError(f"pad={given!r} is neither a number nor 'repeat'")
                if name in cropped:
                    self._repeated.add(name)
                elif self.frames is None or isinstance(pad, Mapping):
                    raise UsageError(
                        f"pad='repeat' fills crops, and {name} is not cropped; see frames= and crop="
                    )
                given = None
            if isinstance(field, Arrays):
                usual = IGNORED_LABEL if number and field.is_label else 0
                self._pads[name] = usual if given is None else given

    def _check_names(self) -> None:
        taken = {"key", "keys", *map(lengths_name, self._pads), *["starts"] * bool(self._crops)}
        if clashes := taken & self.stores.keys():
            raise UsageError(
                f"a batch has a field {min(clashes)!r} of its own, so give that store another name"
            )

    def set_epoch(self, epoch: int) -> None:
        """Take the crops from `seed` and this epoch rather than from PyTorch's generator.

        `BucketSampler`'s batches carry their own epoch, unless they pass a wrapper such as `Subset`.
        """
        self._draws.set_epoch(epoch, is_unasked=trainers.counts_passes(sys._getframe(1)))

    def __len__(self) -> int:
        return len(self._keys)

    def _read(self, indices: Sequence[int]) -> Batch:
        positions, count = np.asarray(indices, np.int64), len(self)
        if len(positions) and not -count <= positions.min() <= positions.max() < count:
            raise IndexError(f"a position is outside a dataset of {count} records")
        positions, crops = positions % (count or 1), self._crops
        keys = self._keys.index.whole().names(self._keys.selection.take(positions))
        batch: dict[str, Any] = {"keys": keys}
        if crops:
            epoch = indices.epoch if isinstance(indices, Positions) else None
            starts = crops.starts(positions, self._draws.bits(positions, epoch))
            batch["starts"] = torch.from_numpy(starts)
        for name, field in self._fields.items():
            if not isinstance(field, Arrays):
                batch[name] = field.batch(positions, keys)
                continue
            request = Request(pad=self._pads[name], dtype=field.dtype(self.dtype))
            if crops and name in crops.periods:
                request = request._replace(starts=starts // crops.periods[name], frames=crops.rows(name))
            values, lengths = field.batch(positions, request)
            if crops and name in self._repeated:
                lengths[crops.repeat(name, values, positions)] = crops.rows(name)
            batch[name], batch[lengths_name(name)] = torch.from_numpy(values), torch.from_numpy(lengths)
        return Batch(batch, self._pads)

    def _transformed(self, batch: Batch) -> Batch:
        if self.transform is None:
            return batch
        items = [self.transform(batch.item(i, padded=False)) for i in range(len(batch))]
        for key, item in zip(batch.fields["keys"], items, strict=True):
            if not isinstance(item, Mapping):
                raise UsageError(
                    f"transform= gave {type(item).__name__} for {key!r}, and must give the record's dict"
                )
        least_rows = {name: self._crops.rows(name) for name in self._crops.periods} if self._crops else {}
        return Batch(stack_items(items, least_rows, self._pads), self._pads)

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Item]:
        if type(self).__getitem__ is not Dataset.__getitem__:  # A subclass wants to see each record.
            return [self[index] for index in (indices.each() if isinstance(indices, Positions) else indices)]
        if isinstance(indices, Positions):
            return self._transformed(self._ahead.read(self._read, indices))
        return self._transformed(self._read(indices))

    def __getitem__(self, index: int) -> Item:
        """One record, with the fields that `collate` gives and `key` for `keys`."""
        if isinstance(index, list):
            raise UsageError(
                "the dataset was given a list of positions; pass a sampler of batches as batch_sampler="
            )
        if isinstance(index, str):
            raise UsageError(f"a dataset is indexed by position, not by a key such as {index!r}")
        indices = index.draw() if isinstance(index, Position) else [index]
        return self._transformed(self._read(indices))[0]
