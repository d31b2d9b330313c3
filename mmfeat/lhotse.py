"""A Lhotse `FeaturesReader` that decodes only the frames of a cut. Importing this module registers it."""

from __future__ import annotations

import functools
import os
import re
from typing import TYPE_CHECKING, Any

import numpy as np

from .cuts import Chunks, stale
from .errors import Damage, FormatError, StaleIndexError, require
from .formats import lilcom
from .formats.listing import encode_key
from .formats.manifests import chunk_sizes
from .indexing.paths import permitted_url
from .locations import read_at, read_file
from .opening import as_store
from .options import make_options
from .outputs import read_array
from .record import Record
from .specifiers import read_specifier
from .storage.source import Source
from .store import Store
from .urls import is_url

if TYPE_CHECKING:
    from lhotse.features import io as backends
else:
    backends = require("lhotse.features.io", "lhotse")

__all__ = ["MmfeatReader", "serve_kaldi_manifests", "serve_lilcom_manifests"]

_LOCATION = re.compile(r".*(?::\d+|\]|\|)\Z", re.DOTALL)


@functools.lru_cache(maxsize=1024)
def _opened(path: str, cwd: str) -> Store:
    if is_url(location := read_specifier(path).location):  # It comes from a manifest.
        permitted_url(location, "a manifest", allow_remote=make_options().allow_remote)
    return as_store(path)


@backends.register_reader
class MmfeatReader(backends.FeaturesReader):
    """For `storage_type="mmfeat"`. `storage_path` is what `mmfeat.open` takes, or ``a.ark:123``.

    Lhotse makes a reader for every load, so this one only notes the path; files stay open between loads.
    """

    name = "mmfeat"
    dtype: Any = None

    def __init__(self, storage_path: Any, *args: Any, **kwargs: Any) -> None:
        self.storage_path = os.fspath(storage_path)

    def read(
        self, key: str, left_offset_frames: int = 0, right_offset_frames: int | None = None
    ) -> np.ndarray:
        path, rows = self.storage_path, (left_offset_frames, right_offset_frames)
        if self._is_location():
            return read_at(path, lambda record: read_array(record, *rows, self.dtype), key)
        name = path, "" if path.startswith("/") else os.getcwd()
        try:
            return read_array(_opened(*name).record(key), *rows, self.dtype)
        except StaleIndexError:
            _opened.cache_clear()  # A manifest names files, not versions of them.
            return read_array(_opened(*name).record(key), *rows, self.dtype)

    def _is_location(self) -> bool:
        return bool(_LOCATION.match(self.storage_path))


class _KaldiReader(MmfeatReader):
    """Takes the place of Lhotse's reader of the storage type ``kaldiio``."""

    name = "kaldiio"
    dtype = np.float32  # As Lhotse's own reader gives, even of doubles.

    def _is_location(self) -> bool:
        return not self.storage_path.endswith(".scp")


def serve_kaldi_manifests(*_: object) -> None:
    """Read the features of manifests imported from Kaldi (`storage_type="kaldiio"`) through mmfeat.

    It lasts for this process and its forks. For spawned workers, pass it as `worker_init_fn`.
    """
    backends.register_reader(_KaldiReader)


def _chunks(source: Source, key: str) -> Chunks:
    """The record of a key of `lilcom_chunky`. Lhotse does not pass its shape, so its last stream must tell."""
    try:
        offset, sizes = chunk_sizes(encode_key(key))
    except Damage as damage:
        raise FormatError(f"{source.path}: a cut {damage}") from None
    last = offset + sum(sizes[:-1])
    try:
        shape = lilcom.shape_of(source.peek(last, lilcom.MAX_HEADER))
        if shape is None or not 0 < shape[0] <= lilcom.CHUNK_ROWS:
            raise Damage("has no lilcom stream of a chunk's size where one should start")
        layout = lilcom.layout_of((lilcom.CHUNK_ROWS * (len(sizes) - 1) + shape[0], *shape[1:]), sum(sizes))
    except Damage as damage:
        raise stale(source.path, key[:80], last, damage) from None
    return Chunks(Record(key[:80], source, offset, *layout), sizes)


class _ChunkyReader(MmfeatReader):
    """Stands in for Lhotse's reader of `lilcom_chunky`."""

    name = "lilcom_chunky"

    def read(
        self, key: str, left_offset_frames: int = 0, right_offset_frames: int | None = None
    ) -> np.ndarray:
        rows = left_offset_frames, right_offset_frames
        return read_file(self.storage_path, lambda source: read_array(_chunks(source, key), *rows))


class _LilcomFilesReader(MmfeatReader):
    """Stands in for Lhotse's reader of `lilcom_files`."""

    name = "lilcom_files"

    def read(
        self, key: str, left_offset_frames: int = 0, right_offset_frames: int | None = None
    ) -> np.ndarray:
        path, rows = f"{self.storage_path}/{key.lstrip('/')}", (left_offset_frames, right_offset_frames)
        return read_at(path, lambda record: read_array(record, *rows))


def serve_lilcom_manifests(*_: object) -> None:
    """Read `lilcom_chunky` and `lilcom_files` features through mmfeat, with the same bits as lilcom gives.

    It lasts for this process and its forks. For spawned workers, pass it as `worker_init_fn`.
    """
    backends.register_reader(_ChunkyReader)
    backends.register_reader(_LilcomFilesReader)
