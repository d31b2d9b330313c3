"""Batches as records, and records as batches."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from ..errors import UsageError
from .handover import Fields

Item: TypeAlias = dict[str, Any]
"""One record's fields."""

# A record's length carries its `_Padding` in this attribute, so that it outlives any copying of the dict.
_PADDING = "mmfeat_padding"
# Its values carry the pad too, in case a wrapper renames them or drops their length.
_PAD = "mmfeat_pad"


class _Padding(NamedTuple):
    """What pads a field, and how many rows it had when it left the dataset."""

    value: float
    rows: int


def lengths_name(name: str) -> str:
    return "lengths" if name == "data" else f"{name}_lengths"


class Batch(Sequence[Item]):
    """Records that were decoded together. `collate` takes their `fields` as they are.

    As a sequence it gives each record, padded, so PyTorch's default collation works too, for one more copy.
    """

    def __init__(self, fields: dict[str, Any], pads: Mapping[str, float]) -> None:
        self.fields, self._pads = fields, pads

    def __len__(self) -> int:
        return len(next(iter(self.fields.values())))

    def __getitem__(self, index: Any) -> Any:
        return self.item(index, padded=True)

    def item(self, index: int, *, padded: bool) -> Item:
        item = {"key" if name == "keys" else name: values[index] for name, values in self.fields.items()}
        for name, pad in self._pads.items():
            if name in item and (length := item.get(lengths_name(name))) is not None and np.ndim(item[name]):
                item[name] = item[name] if padded else item[name][: int(length)]
                setattr(length, _PADDING, _Padding(pad, len(item[name])))
                setattr(item[name], _PAD, pad)
        return item


def _length(length: Any, values: torch.Tensor) -> Any:
    """A record's length, corrected if its rows have been changed and its length has not."""
    padding = getattr(length, _PADDING, None)
    if padding is None or not values.ndim or len(values) == padding.rows:
        return length
    return torch.tensor(len(values) if length == padding.rows else min(int(length), len(values)))


def _stack(name: str, values: Sequence[Any], pads: Sequence[float] | None = None, rows: int = 0) -> Any:
    """Arrays are padded to the longest, or to `rows` if that is more. Each has a pad of its own."""
    if isinstance(values[0], Mapping):
        return stack_items(values, {}, {})
    if isinstance(values[0], tuple):
        return [_stack(name, column) for column in zip(*values, strict=True)]
    if not isinstance(values[0], torch.Tensor | np.ndarray | np.number | int | float):
        return list(values)
    tensors = [
        each if isinstance(each, torch.Tensor) else torch.from_numpy(np.array(each)) for each in values
    ]
    longest = max(tensors, key=torch.numel)
    if not longest.ndim:
        return torch.stack(tensors)
    pads = pads or [getattr(each, _PAD, getattr(values[0], _PAD, 0)) for each in values]
    dtype = functools.reduce(
        torch.promote_types, (each.dtype for each in tensors if each.numel()), longest.dtype
    )
    out = longest.new_empty((len(tensors), max(rows, *map(len, tensors)), *longest.shape[1:]), dtype=dtype)
    for row, tensor, pad in zip(out, tensors, pads, strict=True):
        if (filled := len(tensor) if tensor.numel() else 0) < len(row):
            if (
                not (dtype.is_floating_point or dtype.is_complex)
                and torch.tensor(pad).to(dtype).item() != pad
            ):
                raise UsageError(f"{name} is {dtype}, which cannot hold its pad of {pad}; give another pad=")
            row[filled:] = pad
        if tensor.numel():
            if tensor.shape[1:] != longest.shape[1:]:
                raise UsageError(
                    f"{name} has the shapes {tuple(tensor.shape)} and {tuple(longest.shape)} in one batch; "
                    "only the first dimension may differ"
                )
            row[: len(tensor)] = tensor
    return out


def stack_items(
    items: Sequence[Mapping[str, Any]], least_rows: Mapping[str, int], pads: Mapping[str, float]
) -> dict[str, Any]:
    first = items[0]
    if odd := [item for item in items if item.keys() != first.keys()]:
        raise UsageError(f"the records of a batch differ in their fields: {list(first)} and {list(odd[0])}")
    columns = {name: [item[name] for item in items] for name in first}
    each_pad = {name: [pad] * len(items) for name, pad in pads.items()}
    for name in first:
        if padding := getattr(first.get(lengths_name(name)), _PADDING, None):
            lengths = columns[lengths_name(name)]
            each_pad[name] = [getattr(length, _PADDING, padding).value for length in lengths]
            lengths[:] = map(_length, lengths, columns[name])
    return {
        "keys" if name == "key" else name: _stack(name, values, each_pad.get(name), least_rows.get(name, 0))
        for name, values in columns.items()
    }


def collate(batch: Sequence[Any]) -> Any:
    """The `collate_fn` for a `Dataset`, and for whatever wraps one.

    It gives `keys`, and for each store of a join its tensor (a list for text) and `<name>_lengths`. A lone
    store gives `data` and `lengths`. With crops there are also `starts`.
    """
    collated = batch.fields if isinstance(batch, Batch) else _stack("a field", batch)
    return Fields(collated) if isinstance(collated, dict) else collated
