"""Read-only maps that hold no file descriptor, and array views of them."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from typing import Any

import numpy as np

from .source import PAGE, Buffer

# Linux allows a process about 65,000 maps, and malloc needs its share of them.
MAX_LIVE_MAPS = 40_000
HUGE_PAGE = 2 << 20
_MAP_FIXED = 0x10

_libc = ctypes.CDLL(None, use_errno=True)
advise = _libc.madvise
"""`madvise(address, nbytes, advice)`. Unlike the method of a map, it lets other threads run."""
advise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc_mmap = _libc.mmap
_libc_mmap.restype = ctypes.c_ssize_t
_libc_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc_munmap = _libc.munmap
_libc_munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]

_memmap = np.memmap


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


def can_map() -> bool:
    return len(_live) < MAX_LIVE_MAPS


def _map(address: int | None, size: int, protection: int, flags: int, fd: int = -1) -> int:
    placed = _libc_mmap(address, size, protection, flags, fd, 0)
    if placed == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return placed


def _reserve(size: int) -> FileMap:
    """An anonymous range. A large one starts on a huge page's boundary, if no other thread gets there first.

    Only then can the kernel map cached huge pages whole, which spares most page faults and TLB misses.
    """
    if size < 2 * HUGE_PAGE:
        return FileMap(-1, size, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    # Python takes no address, but the kernel fills a gap from its top, so we leave one that ends well.
    pages = -(-size // PAGE) * PAGE
    room = _map(None, pages + HUGE_PAGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    gap = -room % HUGE_PAGE + pages
    _libc_munmap(room, gap)
    try:
        return FileMap(-1, size, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
    finally:
        _libc_munmap(room + gap, pages + HUGE_PAGE - gap)


def map_file(fd: int, size: int, path: str) -> FileMap:
    # Before Python 3.13, mmap.mmap keeps a duplicate of the descriptor. So we let it reserve and own
    # an anonymous range, and map the file over that.
    mapped = _reserve(size)
    mapped.address = address_of(mapped)
    mapped.filename = path
    _map(mapped.address, size, mmap.PROT_READ, mmap.MAP_SHARED | _MAP_FIXED, fd)
    _live[mapped.address] = mapped
    return mapped


def address_of(buffer: Buffer) -> int:
    return np.frombuffer(buffer, np.uint8).__array_interface__["data"][0]


def view(
    buffer: Buffer, pos: int, shape: Any, dtype: np.dtype, strides: tuple[int, ...] | None = None
) -> np.ndarray:
    """An array over `buffer` with no copy: an `np.memmap` if the buffer is a file's map."""
    if type(buffer) is not FileMap:
        return np.ndarray(shape, dtype, buffer, pos, strides)
    array: Any = _Unfinished(shape, dtype, buffer, pos, strides)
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
