"""Many short byte strings in one buffer, such as keys, handled without a Python object for each."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Sequence

import numpy as np

from ..storage.source import Buffer

# Fewer or longer strings than these are quicker one by one.
_MIN_COUNT, _MAX_WIDTH = 200, 96
_CRC_OF_ZEROS = np.array([zlib.crc32(bytes(size)) for size in range(_MAX_WIDTH + 1)], np.uint32)


def checksums(pieces: Sequence[bytes]) -> np.ndarray:
    return np.fromiter(map(zlib.crc32, pieces), np.uint32, len(pieces))


def windows(buffer: Buffer, starts: np.ndarray, width: int) -> np.ndarray:
    """A copy of the `width` bytes from each start, as the rows of a matrix."""
    every = np.ndarray(len(buffer) - width + 1, f"V{width}", buffer, 0, 1)
    return every[starts].view(np.uint8).reshape(-1, width)


@functools.cache
def _pair_table(after: int) -> np.ndarray:
    """What each pair of bytes adds to a CRC-32 if `after` bytes follow. The CRC is affine in the bits."""
    table = np.zeros(1, np.uint32)
    for bit in range(16):
        crc = zlib.crc32((1 << bit).to_bytes(2 + after, "little"))
        table = np.concatenate((table, table ^ crc ^ _CRC_OF_ZEROS[2 + after]))
    return table


class Strings:
    """`buffer[start : start + size]` for each of `starts` and `sizes`."""

    def __init__(self, buffer: Buffer, starts: np.ndarray, sizes: np.ndarray) -> None:
        self._sizes, self._pieces = sizes, None
        stops = starts + sizes
        if len(sizes) < _MIN_COUNT or (longest := int(sizes.max())) > _MAX_WIDTH:
            self._pieces = list(map(buffer.__getitem__, map(slice, starts.tolist(), stops.tolist())))
            return
        # One string a row, at its right end, after zeros.
        width = longest + longest % 2
        if stops.min() < width:
            buffer, stops = bytes(width) + buffer[: stops.max()], stops + width
        self._grid = windows(buffer, stops - width, width)
        if (shortest := int(sizes.min())) == longest:
            self._grid[:, : width - longest] = 0
        else:
            self._grid &= np.tri(width + 1, width, -1, np.uint8)[:, ::-1].take(sizes, 0) * np.uint8(255)
        self._shortest, self._longest = shortest, longest

    def checksums(self) -> np.ndarray:
        """`zlib.crc32` of each."""
        if self._pieces is not None:
            return checksums(self._pieces)
        crcs = _CRC_OF_ZEROS.take(self._sizes)
        for place, pairs in enumerate(self._grid.view("<u2").T[::-1]):
            crcs ^= _pair_table(2 * place).take(pairs, mode="wrap")
        return crcs

    def same_as(self, other: Strings) -> bool:
        """Whether each equals its counterpart, which must be of the same size."""
        if self._pieces is not None:
            return self._pieces == other._pieces
        return self._grid.tobytes() == other._grid.tobytes()

    def packed(self) -> bytes:
        """All of them, each ending with a NUL. They must hold none themselves."""
        if self._pieces is not None:
            return b"\0".join([*self._pieces, b""])
        ended = np.zeros((len(self._grid), self._longest + 1), np.uint8)
        ended[:, :-1] = self._grid[:, -self._longest :]
        if self._shortest == self._longest:
            return ended.tobytes()
        kept = ended != 0
        kept[:, -1] = True
        return ended[kept].tobytes()
