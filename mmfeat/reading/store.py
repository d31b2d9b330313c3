"""The store: a read-only mapping from key to record."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import ItemsView, Iterable, Iterator, Mapping, ValuesView
from typing import Any, Self

import numpy as np

from ..errors import UsageError, printable
from ..formats.listing import encode_key
from . import batches
from .contents import Contents
from .copies import read, read_whole
from .handles import Info, LazyArray
from .place import frozen
from .slicing import select


class Store(Mapping[str, Any]):
    """Random access by key to the records of some files. Make one with `mmfeat.open`.

    `store[key]` is read-only, and an `np.memmap` view wherever the bytes allow one. `store[key, rows, cols]`
    takes any NumPy index, and touches only those rows. A store is safe to share between threads, and
    pickles as paths and options.
    """

    def __init__(self, contents: Contents) -> None:
        self._contents = contents

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (copy.copy(self._contents),)  # So that closing a copy leaves this one open.

    def close(self) -> None:
        """Let go of the files. Views, subsets and lazy arrays that were handed out stay valid."""
        self._contents.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        contents = self._contents
        if contents.closed:
            return "<mmfeat.Store, closed>"
        table, (first, *others) = contents.index.table, contents.reader.texts
        name = f"{first!r} and {len(others)} more" if others else repr(first)
        facts = (
            f"{len(self):,} records" + (f" of {len(table):,}" if len(self) < len(table) else ""),
            "/".join(dict.fromkeys(codec.name for codec in table.codecs[1:])),
            "normalised" if contents.normalizer else "",
        )
        return printable(f"<mmfeat.Store {name}: {', '.join(filter(None, facts))}>")

    def __len__(self) -> int:
        return len(self._contents)

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents)

    def __contains__(self, key: object) -> bool:
        return key in self._contents

    def __getitem__(self, key: Any) -> Any:
        if type(key) is tuple and key:
            return select(self._contents.place(key[0]), key[1:])
        return self._contents.value(key, None, None)

    def get(self, key: Any, default: Any = None) -> Any:
        found = self._contents.find(key)
        return default if found is None else self._contents.value(key, None, found)

    def items(self) -> ItemsView[str, Any]:
        return _Items(self)

    def values(self) -> ValuesView[Any]:
        return _Values(self)

    def key_at(self, position: int) -> str:
        """The key at a position in iteration order; negative positions count from the end."""
        if not -len(self) <= operator.index(position) < len(self):
            raise IndexError(f"position {position} is outside a store of {len(self)} records")
        return self._contents.key_at(position)

    def lazy(self, key: str) -> LazyArray:
        """An array-like with `shape`, `dtype` and `len`, which reads only what it is indexed with."""
        return LazyArray(self._contents.place(key), self)

    def info(self, key: str) -> Info:
        """A record's `shape`, `dtype`, `codec`, `path`, `offset`, `nbytes` and `meta`. Reads no values."""
        return Info(self._contents.place(key))

    def read(
        self,
        key: str,
        start: int = 0,
        stop: int | None = None,
        dtype: Any = None,
        out: np.ndarray | None = None,
    ) -> np.ndarray:
        """Rows `start` to `stop` as an array of your own: writable, aligned, native and in C order.

        The bounds are those of a slice. `out` must have exactly the result's shape.
        """
        if type(start) is int and not start and stop is None and dtype is None and out is None:
            return self._contents.value(key, read_whole, None)
        return read(self._contents.place(key), start, stop, dtype, out)

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """Every record's `shape[0]` in iteration order (1 for a scalar or token), as a read-only array.

        An scp that `mmfeat index` has not seen reads each record's header, once, and saves the shapes.
        """
        return frozen(np.array(self._contents.lengths()))

    def batch(
        self,
        keys: Iterable[str],
        starts: Any = None,
        frames: int | None = None,
        pad: float = 0,
        dtype: Any = None,
        out: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Decode records into one writable array of shape (keys, frames, ...), and give the rows each filled.

        Parameters
        ----------
        starts
            The first row to read: one number, or one for each key.
        frames
            The rows to read of each. By default all of them, padded to the longest or to the end of `out`.
        pad
            What fills the rows after a record's end.
        out
            An array to decode into, such as a pinned buffer. It is untouched if the arguments are refused.
        """
        contents = self._contents
        return contents.batch(contents.rows_of(keys), batches.Request(starts, frames, pad, dtype, out))

    def prefetch(self, keys: Iterable[str]) -> None:
        """Have the kernel start reading these records, and return without waiting for their values."""
        batches.prefetch(self._contents.reader, self._contents.rows_of(keys))

    def subset(self, keys: Iterable[str]) -> Store:
        """The store of these keys, in this order. A repeated key counts once."""
        return Store(self._contents.subset(keys))

    def shard(self, i: int, n: int) -> Store:
        """Part `i` of `n` contiguous parts, whose sizes differ by at most one."""
        if not 0 <= operator.index(i) < operator.index(n):
            raise UsageError(f"there is no shard {i} of {n}; shards count from 0")
        return Store(self._contents.shard(i, n))

    def prefix(self, prefix: str) -> Store:
        """The store of the keys that start with `prefix`, in Kaldi's bytewise order."""
        start = encode_key(prefix)
        return Store(self._contents.between(start, start, len(start)))

    def irange(self, lo: str | None = None, hi: str | None = None) -> Store:
        """The store of the keys from `lo` to `hi`, both included, in Kaldi's bytewise order."""
        low, high = (None if bound is None else encode_key(bound) for bound in (lo, hi))
        return Store(self._contents.between(low, high, None))

    def normalized(self, stats: Any, *, variance: bool, by: Mapping[str, str] | None = None) -> Store:
        """This store with each column's mean removed and, with `variance`, scaled to unit variance.

        Parameters
        ----------
        stats
            What `mmfeat.stats` gives; or a Kaldi CMVN matrix; or a mapping of either, such as the store of
            a ``cmvn.scp``, keyed by speaker or by utterance.
        by
            Each key's speaker, such as the store of a ``utt2spk``.
        """
        from .normalizing import Normalizer

        if self._contents.normalizer is not None:
            raise UsageError("this store is already normalised; normalise the plain one")
        return Store(self._contents.with_normalizer(Normalizer(stats, variance, by)))


def contents_of(store: Store) -> Contents:
    return store._contents


class _Items(ItemsView[str, Any]):
    _mapping: Store

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return contents_of(self._mapping).items()


class _Values(ValuesView[Any]):
    _mapping: Store

    def __iter__(self) -> Iterator[Any]:
        return map(operator.itemgetter(1), contents_of(self._mapping).items())
