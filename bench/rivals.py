"""The stores that people convert their features to, each laid out for its quickest reads."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import mmfeat

from . import data, pages, peers

if TYPE_CHECKING:
    import pyarrow


class Rival:
    """Float32 matrices of one width, by key. An embedding is a matrix of one row.

    The keys and lengths are in memory beforehand, which costs the rival nothing.
    """

    def __init__(self, path: str, spans: Mapping[str, range], cols: int) -> None:
        self.path, self.spans, self.cols = path, spans, cols
        self.open()

    @staticmethod
    def write(path: str, records: Mapping[str, np.ndarray]) -> None:
        raise NotImplementedError

    def open(self) -> None:
        raise NotImplementedError

    def __getitem__(self, key: str) -> np.ndarray:
        """The record, as a view where the store has one."""
        raise NotImplementedError

    def read(self, key: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Some rows, in an array of the caller's own."""
        return self[key][start:stop].copy()

    def padded(self, keys: Sequence[str], lengths: Mapping[str, int]) -> np.ndarray:
        return peers.padded(self, keys, lengths, self.cols)

    def stacked(self, keys: Sequence[str]) -> np.ndarray:
        raise NotImplementedError

    def first_rows(self, keys: Sequence[str]) -> np.ndarray:
        return np.array([self.spans[key].start for key in keys])


class Lmdb(Rival):
    """Bare values under their keys, read with no lock and no copy."""

    @staticmethod
    def write(path: str, records: Mapping[str, np.ndarray]) -> None:
        import lmdb

        with (
            lmdb.open(path, map_size=1 << 34, subdir=False, lock=False) as file,
            file.begin(write=True) as out,
        ):
            for key, value in records.items():
                out.put(key.encode(), value.tobytes(), append=True)

    def open(self) -> None:
        import lmdb

        file = lmdb.open(self.path, subdir=False, readonly=True, lock=False, readahead=False)
        self._get = file.begin(buffers=True).get

    def __getitem__(self, key: str) -> np.ndarray:
        return np.frombuffer(self._get(key.encode()), np.float32).reshape(-1, self.cols)

    def stacked(self, keys: Sequence[str]) -> np.ndarray:
        joined = bytearray().join([self._get(key.encode()) for key in keys])
        return np.frombuffer(joined, np.float32).reshape(-1, self.cols)


class Arrow(Rival):
    """A mapped, uncompressed IPC file with one column of frames, seen as one NumPy array."""

    @staticmethod
    def write(path: str, records: Mapping[str, np.ndarray]) -> None:
        import pyarrow

        table = _table_of_frames(records)
        with pyarrow.ipc.new_file(path, table.schema) as out:
            out.write_table(table)

    def open(self) -> None:
        import pyarrow

        frames = pyarrow.ipc.open_file(pyarrow.memory_map(self.path)).get_batch(0).column(0)
        self._frames = frames.values.to_numpy().reshape(-1, self.cols)

    def __getitem__(self, key: str) -> np.ndarray:
        span = self.spans[key]
        return self._frames[span.start : span.stop]

    def stacked(self, keys: Sequence[str]) -> np.ndarray:
        return self._frames.take(self.first_rows(keys), axis=0)


class Hdf5(Rival):
    """One contiguous dataset of frames, which is quicker than a dataset for each key."""

    @staticmethod
    def write(path: str, records: Mapping[str, np.ndarray]) -> None:
        import h5py

        with h5py.File(path, "w") as out:
            out["frames"] = np.concatenate(list(records.values()))

    def open(self) -> None:
        import h5py

        # By default HDF5 reads 64 kB for every smaller request.
        access = h5py.h5p.create(h5py.h5p.FILE_ACCESS)
        access.set_sieve_buf_size(0)
        self._frames = h5py.File(h5py.h5f.open(os.fsencode(self.path), h5py.h5f.ACC_RDONLY, access), "r")[
            "frames"
        ]

    def __getitem__(self, key: str) -> np.ndarray:
        return self.read(key)

    def read(self, key: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        span = self.spans[key][start:stop]
        return self._frames[span.start : span.stop]

    def stacked(self, keys: Sequence[str]) -> np.ndarray:
        return np.array([self._frames[row] for row in self.first_rows(keys).tolist()])


class Lance(Rival):
    """A Lance file with a row for each frame, so that a crop reads only its own."""

    @staticmethod
    def write(path: str, records: Mapping[str, np.ndarray]) -> None:
        from lance.file import LanceFileWriter

        with LanceFileWriter(path) as out:
            out.write_batch(_table_of_frames(records))

    def open(self) -> None:
        from lance.file import LanceFileReader

        self._file = LanceFileReader(self.path)

    def __getitem__(self, key: str) -> np.ndarray:
        return self.read(key)

    def read(self, key: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        span = self.spans[key][start:stop]
        (batch,) = self._file.read_range(span.start, len(span), batch_size=len(span)).to_batches()
        return batch.column(0).values.to_numpy().reshape(-1, self.cols)

    def stacked(self, keys: Sequence[str]) -> np.ndarray:
        rows, order = np.unique(self.first_rows(keys), return_inverse=True)
        (batch,) = self._file.take_rows(rows.tolist(), batch_size=len(rows)).to_batches()
        return batch.column(0).values.to_numpy().reshape(-1, self.cols)[order]

    def padded(self, keys: Sequence[str], lengths: Mapping[str, int]) -> np.ndarray:
        # A read starts when it is asked for, so asking for all of them first lets Lance overlap them.
        spans = {key: self.spans[key] for key in keys}
        asked = {
            key: self._file.read_range(span.start, len(span), batch_size=len(span))
            for key, span in spans.items()
        }
        arrays = {
            key: next(iter(result.to_batches())).column(0).values.to_numpy().reshape(-1, self.cols)
            for key, result in asked.items()
        }
        return peers.padded(arrays, keys, lengths, self.cols)


RIVALS: dict[str, type[Rival]] = {"LMDB": Lmdb, "Arrow": Arrow, "HDF5": Hdf5, "Lance": Lance}


def _table_of_frames(records: Mapping[str, np.ndarray]) -> pyarrow.Table:
    import pyarrow

    frames = np.concatenate(list(records.values()))
    return pyarrow.table({"frames": pyarrow.FixedSizeListArray.from_arrays(frames.ravel(), frames.shape[1])})


@data.made
def converted(stem: str, rival: str, corpus: str) -> None:
    records = mmfeat.stream(str(Path(stem).with_name(corpus + ".ark")))
    Path(stem + ".store").unlink(missing_ok=True)
    RIVALS[rival].write(stem + ".store", {key: np.atleast_2d(value) for key, value in records})


def path_of(rival: str, stem: str) -> str:
    return converted(rival, Path(stem).name) + ".store"


def opener(rival: str, stem: str) -> Callable[[], Rival]:
    """Convert a corpus if need be, cache the result, and give what opens it anew."""
    path = path_of(rival, stem)
    pages.cache(path)
    with mmfeat.index(stem + ".scp") as store:
        keys, shape = list(store), store.info(store.key_at(0)).shape
        lengths = store.lengths.tolist() if len(shape) == 2 else [1] * len(keys)
    edges = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    spans = {key: range(start, stop) for key, (start, stop) in zip(keys, edges, strict=True)}
    return lambda: RIVALS[rival](path, spans, shape[-1])
