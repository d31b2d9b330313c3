"""A Lhotse `FeaturesReader` that decodes only the frames of a cut. Importing this module registers it."""

from __future__ import annotations

import functools
import os
import re
from typing import TYPE_CHECKING, Any

import numpy as np

from .errors import StaleIndexError, require
from .locations import read_at
from .opening import as_store
from .outputs import read_array
from .store import Store

if TYPE_CHECKING:
    from lhotse.features import io as backends
else:
    backends = require("lhotse.features.io", "lhotse")

__all__ = ["MmfeatReader", "serve_kaldi_manifests"]

_LOCATION = re.compile(r".*(?::\d+|\]|\|)\Z", re.DOTALL)


@functools.lru_cache(maxsize=1024)
def _opened(path: str, cwd: str) -> Store:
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
    name = "kaldiio"
    dtype = np.float32  # As Lhotse's own reader gives, even of doubles.

    def _is_location(self) -> bool:
        return not self.storage_path.endswith(".scp")


def serve_kaldi_manifests(*_: object) -> None:
    """Read the features of manifests imported from Kaldi (`storage_type="kaldiio"`) through mmfeat.

    It lasts for this process and its forks. For spawned workers, pass it as `worker_init_fn`.
    """
    backends.register_reader(_KaldiReader)
