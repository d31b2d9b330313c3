"""Read-only maps that hold no file descriptor, and array views of them."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from typing import Any

import numpy as np

from .base import Buffer

# Linux allows a process about 65,000 maps, and malloc needs its share of them.
MAX_LIVE_MAPS = 40_000
_MAP_FIXED = 0x10

_libc = ctypes.CDLL(None, use_errno=True)
advise = _libc.madvise
"""`madvise(address, nbytes, advice)`. Unlike the method of a map, it lets other threads run."""
advise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc_mmap = _libc.mmap
_libc_mmap.restype = ctypes.c_void_p
_libc_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]

_new_array, _memmap = np.ndarray.__new__, np.memmap


class _Unfinished(np.memmap):
    """A memmap for the moment of its making, during which NumPy's Python hook would take half the time."""

    __array_finalize__ = np.ndarray.__array_finalize__  # type: ignore[assignment]


class FileMap(mmap.mmap):
    """A map of a whole file. Never closed: it is unmapped when the last view of it goes."""

    __slots__ = ("address", "filename")
    filename: str
    address: int

    def close(self) -> None:
        """Do nothing. `view._mmap.close()` is a common habit, and other views share this map."""


_live: weakref.WeakValueDictionary[int, FileMap] = weakref.WeakValueDictionary()


def can_map() -> bool:
    return len(_live) < MAX_LIVE_MAPS


def map_file(fd: int, size: int, path: str) -> FileMap:
    # Before Python 3.13, mmap.mmap keeps a duplicate of the descriptor. So we let it reserve and own
    # an anonymous range, and map the file over that.
    mapped = FileMap(-1, size, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    mapped.filename = path
    mapped.address = address_of(mapped)
    if (
        _libc_mmap(mapped.address, size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, fd, 0)
        != mapped.address
    ):
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    _live[mapped.address] = mapped
    return mapped


def address_of(buffer: Buffer) -> int:
    return np.frombuffer(buffer, np.uint8).__array_interface__["data"][0]


def view(
    buffer: Buffer, pos: int, shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...] | None = None
) -> np.ndarray:
    """An array over `buffer` with no copy: an `np.memmap` if the buffer is a file's map."""
    if type(buffer) is not FileMap:
        return np.ndarray(shape, dtype, buffer, pos, strides)
    array: Any = _new_array(_Unfinished, shape, dtype, buffer, pos, strides)
    array._mmap = buffer
    array.filename = buffer.filename
    array.offset = pos
    array.mode = "r"
    array.__class__ = _memmap
    return array


def sliced(array: Any, index: Any) -> Any:
    """`array[index]`, with the `offset` that NumPy leaves at the parent's value put right."""
    part = array[index]
    if type(part) is np.memmap and part.size:
        part.offset = np.lib.array_utils.byte_bounds(part)[0] - array._mmap.address
    return part
