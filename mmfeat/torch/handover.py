"""Passing a batch from a loader's worker to the main process.

PyTorch makes new shared memory for every tensor, and allocating and freeing its pages takes several times as
long as decoding a batch. Here a worker reuses a few files in memory, and the receiver copies out of them, so
no tensor ever aliases one.
"""

from __future__ import annotations

import collections
import contextlib
import io
import os
from collections.abc import Callable
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

import numpy as np
import torch

# A smaller tensor goes through the pipe.
_LARGE = 1 << 16
# A file's first byte says whether the receiver has yet to read it. The values start on the next page.
_FREE, _TAKEN, _VALUES = b"\0", b"\1", 4096

_files: collections.deque[io.FileIO] = collections.deque(maxlen=16)
os.register_at_fork(after_in_child=_files.clear)


class Fields(dict[str, Any]):
    """A collated batch. It arrives, and is saved or copied, as a plain dict."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _free_file() -> io.FileIO:
    """It is out of `_files` while it is filled, so no two threads get the same."""
    with contextlib.suppress(IndexError):
        for _ in range(len(_files)):
            file = _files.popleft()
            if os.pread(file.fileno(), 1, 0) == _FREE:
                return file
            _files.append(file)
    return io.FileIO(os.memfd_create("mmfeat-batch"), "r+")


def _transfer(move: Callable[[int, Any, int], int], fd: int, arrays: list[np.ndarray]) -> None:
    """`os.pwritev` or `os.preadv` of the arrays, one after another."""
    offset = _VALUES
    for array in arrays:
        rest = array.reshape(-1).view(np.uint8)
        while len(rest):
            if not (done := move(fd, [rest], offset)):
                raise EOFError("a batch's file ended early")
            offset, rest = offset + done, rest[done:]


def _send(fields: Fields) -> tuple[Any, ...]:
    # Under any other strategy a batch must outlive its sender, which ours cannot.
    if torch.multiprocessing.get_sharing_strategy() != "file_descriptor":
        return fields.__reduce__()
    arrays = {}
    for name, value in fields.items():
        # Any other, such as one with a gradient or of a dtype that NumPy lacks, is left to PyTorch.
        if type(value) is torch.Tensor:
            with contextlib.suppress(TypeError, RuntimeError):
                arrays[name] = value.numpy()
    large = {name: arrays.pop(name) for name in list(arrays) if arrays[name].nbytes >= _LARGE}
    handle = None
    if large:
        file = _free_file()
        _transfer(os.pwritev, file.fileno(), list(map(np.ascontiguousarray, large.values())))
        os.pwrite(file.fileno(), _TAKEN, 0)
        handle = DupFd(file.fileno())
        _files.append(file)
    layouts = {name: (array.shape, array.dtype) for name, array in large.items()}
    return _receive, (dict(fields) | dict.fromkeys([*arrays, *large]), arrays, layouts, handle)


def _receive(
    fields: dict[str, Any], small: dict[str, np.ndarray], layouts: dict[str, Any], handle: Any
) -> dict[str, Any]:
    large = {name: np.empty(*layout) for name, layout in layouts.items()}
    if large:
        with io.FileIO(handle.detach(), "r+") as file:
            _transfer(os.preadv, file.fileno(), list(large.values()))
            os.pwrite(file.fileno(), _FREE, 0)
    return fields | {name: torch.from_numpy(array) for name, array in (small | large).items()}


if hasattr(os, "memfd_create"):
    ForkingPickler.register(Fields, _send)
