"""Read-only maps that hold no file descriptor, and array views of them."""

from __future__ import annotations

import ctypes
import mmap
import resource
import weakref
from typing import Any, TypeAlias

import numpy as np

from ..errors import warn

Buffer: TypeAlias = Any
"""Bytes or a map: it can be sliced to bytes, searched, and viewed by NumPy."""

# Linux allows a process about 65,000 maps, and malloc needs its share of them.
MAX_LIVE_MAPS = 40_000
_MAP_FIXED = 0x10

_libc = ctypes.CDLL(None, use_errno=True)
_libc_mmap = _libc.mmap
_libc_mmap.restype = ctypes.c_ssize_t
_libc_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]

_memmap, _ndarray = np.memmap, np.ndarray  # Python cannot cache a lookup in NumPy's namespace.


class _Unfinished(np.ndarray):
    """A memmap for the moment of its making, during which that class's Python hooks would take most of the time."""


class FileMap(mmap.mmap):
    """A map of a whole file. Never closed: it is unmapped when the last view of it goes."""

    __slots__ = ("address", "filename")
    filename: str
    address: int

    def close(self) -> None:
        """Do nothing. `view._mmap.close()` is a common habit, and other views share this map."""


_live: weakref.WeakValueDictionary[int, FileMap] = weakref.WeakValueDictionary()


def _has_room_for(size: int) -> bool:
    """Whether a map would leave half of a limited address space (`ulimit -v`) to the program."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return limit == resource.RLIM_INFINITY or size + sum(map(len, list(_live.values()))) <= limit // 2


def map_file(fd: int, size: int, path: str) -> FileMap | None:
    """The map of a whole file, or None if the system or its limits do not allow one."""
    if len(_live) >= MAX_LIVE_MAPS:
        warn(f"views of {MAX_LIVE_MAPS} files are alive, so further files are copied, not mapped")
        return None
    if not size or not _has_room_for(size):
        return None
    # Before Python 3.13, mmap.mmap keeps a duplicate of the descriptor. So we let it reserve and own
    # an anonymous range, and map the file over that.
    try:
        mapped = FileMap(-1, size, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    except OSError:
        return None
    mapped.address, mapped.filename = _lowest_address(np.frombuffer(mapped, np.uint8)), path
    if _libc_mmap(mapped.address, size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, fd, 0) == -1:
        return None
    _live[mapped.address] = mapped
    return mapped


def view(
    buffer: Buffer, pos: int, shape: Any, dtype: np.dtype, strides: tuple[int, ...] | None = None
) -> np.ndarray:
    """An array over `buffer` with no copy: an `np.memmap` if the buffer is a file's map."""
    if type(buffer) is not FileMap:
        return _ndarray(shape, dtype, buffer, pos, strides)
    # joblib sends a worker the file's name in place of an array whose base is a map, and gets such strides wrong.
    is_odd = strides is not None and any(stride < 0 or stride % dtype.itemsize for stride in strides)
    array: Any = _Unfinished(
        shape, dtype, np.frombuffer(buffer, np.uint8) if is_odd else buffer, pos, strides
    )
    array._mmap = buffer
    array.filename = buffer.filename
    array.offset = pos
    array.mode = "r"
    array.__class__ = _memmap
    return array


def _lowest_address(array: np.ndarray) -> int:
    backwards = (
        stride * (size - 1) for size, stride in zip(array.shape, array.strides, strict=True) if stride < 0
    )
    return array.__array_interface__["data"][0] + sum(backwards)


def sliced(array: Any, index: Any) -> Any:
    """`array[index]`, with the `offset` that NumPy leaves at the parent's value put right."""
    part: Any = array[index]
    if type(part) is not np.memmap or not part.size:
        return part
    mapped = array._mmap
    offset = _lowest_address(part) - mapped.address
    if min(part.strides, default=0) < 0:  # `view` knows how to keep such strides from joblib.
        part = view(
            mapped, part.__array_interface__["data"][0] - mapped.address, part.shape, part.dtype, part.strides
        )
    part.offset = offset
    return part
