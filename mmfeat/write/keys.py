"""The keys that an output can take, and those that it has."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from sortedcontainers import SortedDict

from ..errors import UsageError
from ..formats.listing import BOM, KEY, MAX_KEY, encode_key

_KEY = re.compile(KEY)
_PLAIN_BYTES = bytes(range(ord("!"), ord("~") + 1))
_MAX_NPZ_KEY = MAX_KEY // 4
# A few very long keys must not set the width of millions of short ones.
_MAX_FIXED_WIDTH = 255
MAX_RECENT = 1 << 17
_STEP = 1 << 14


def _encoded(key: str) -> bytes:
    try:
        return encode_key(key)
    except (AttributeError, UnicodeError):
        raise UsageError(f"the key {key!r} is not a string that UTF-8 can encode") from None


def archive_key(key: str) -> bytes:
    """The key as an archive stores it, or a `UsageError` if it cannot."""
    if (
        type(key) is str
        and key.isascii()
        and key.isprintable()
        and " " not in key
        and 0 < len(key) <= MAX_KEY
    ):
        return key.encode()
    name = _encoded(key)
    if not _KEY.fullmatch(name) or not (key.isascii() or (key.split() == [key] and not name.startswith(BOM))):
        raise UsageError(
            f"the key {key[:80]!r} is empty, over {MAX_KEY} bytes, or has whitespace or control characters"
        )
    return name


def npz_key(key: str) -> bytes:
    """The key as the name of a zip's member, which may hold spaces but must be valid UTF-8."""
    name = _encoded(key)
    if not 0 < len(key) <= _MAX_NPZ_KEY or re.search("[\0-\x1f\x7f\ud800-\udfff]", key):
        raise UsageError(
            f"the key {key[:80]!r} is empty, over {_MAX_NPZ_KEY} characters, "
            "or has control characters or bytes that are not UTF-8"
        )
    return name


def pack_archive_keys(keys: Sequence[str]) -> bytes:
    """What `archive_key` gives for each key, each ending with a NUL."""
    with contextlib.suppress(TypeError, UnicodeError):
        packed = ("\0".join(keys) + "\0").encode("ascii")
        if packed.translate(None, _PLAIN_BYTES) == bytes(len(keys)):
            sizes = key_sizes(packed)
            if 0 < sizes.min() <= sizes.max() <= MAX_KEY:
                return packed
    return b"\0".join([*map(archive_key, keys), b""])


def key_sizes(packed: bytes) -> np.ndarray:
    (sizes,) = (np.frombuffer(packed, np.uint8) == 0).nonzero()
    sizes[1:] -= sizes[:-1] + 1  # Until here they were the places of the NULs.
    return sizes


def key_array(packed: bytes) -> np.ndarray:
    """Packed keys as an array that NumPy can sort, which it does bytewise like Kaldi."""
    sizes = key_sizes(packed)
    width = int(sizes.max(initial=1))
    if width > _MAX_FIXED_WIDTH:
        return np.array(packed.split(b"\0")[:-1], object)
    grid = np.zeros((len(sizes), width), np.uint8)
    is_filled = np.tri(width + 1, width, -1, bool).take(sizes, 0)
    grid[is_filled] = np.frombuffer(packed.replace(b"\0", b""), np.uint8)
    return grid.view(f"S{width}").ravel()


class SortedKeys(NamedTuple):
    """Keys in Kaldi's order, each with its record's offset. There is no Python object for a key."""

    keys: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, keys: np.ndarray, offsets: np.ndarray) -> SortedKeys:
        if (keys[:-1] <= keys[1:]).all():
            return cls(keys, offsets)
        order = keys.argsort(kind="stable")
        return cls(keys[order], offsets[order])

    @classmethod
    def merged(cls, runs: Sequence[SortedKeys]) -> SortedKeys:
        if len(runs) == 1:
            return runs[0]
        keys, offsets = zip(*runs, strict=True)
        return cls.of(np.concatenate(keys), np.concatenate(offsets))

    def holds(self, keys: np.ndarray) -> np.ndarray:
        """Whether each of `keys` is here."""
        # Cut to our width, or NumPy would widen all of ours to theirs.
        places = self.keys.searchsorted(keys.astype(self.keys.dtype, copy=False))
        return np.asarray(self.keys.take(places, mode="clip") == keys)

    def in_steps(self) -> Iterator[SortedKeys]:
        for start in range(0, len(self.keys), _STEP):
            yield SortedKeys(self.keys[start : start + _STEP], self.offsets[start : start + _STEP])


class WrittenKeys:
    """The keys of an output, with their offsets, in about as many bytes as they have.

    Keys that come one at a time wait in `recent`. All others are in sorted runs, each over twice as long as the
    next, so that there are few runs to search and a key is merged only a few times. Every change of the runs is
    one assignment, which Ctrl-C cannot leave half done.
    """

    def __init__(self) -> None:
        self.recent = SortedDict()
        self._runs: list[SortedKeys] = []

    def __len__(self) -> int:
        return len(self.recent) + sum(len(run.keys) for run in self._runs)

    def __contains__(self, key: bytes) -> bool:
        if key in self.recent:
            return True
        for keys, _ in self._runs:
            if keys[0] <= key <= keys[-1]:
                if keys[keys.searchsorted(np.array(key, keys.dtype))] == key:
                    return True
        return False

    def holds(self, keys: np.ndarray) -> np.ndarray:
        """Whether each of some sorted keys is here."""
        self.spill()
        found = np.zeros(len(keys), bool)
        for run in self._runs if len(keys) else ():
            if run.keys[0] <= keys[-1] and keys[0] <= run.keys[-1]:
                found |= run.holds(keys)
        return found

    def first_repeat(self, keys: np.ndarray) -> bytes | None:
        """One of some sorted keys that is among them twice or is here already, if any is."""
        repeated = self.holds(keys)
        repeated[1:] |= keys[1:] == keys[:-1]
        return bytes(keys[repeated.argmax()]) if repeated.any() else None

    def _with(self, run: SortedKeys) -> list[SortedKeys]:
        kept, count = len(self._runs), len(run.keys)
        while kept and len(self._runs[kept - 1].keys) <= 2 * count:
            kept -= 1
            count += len(self._runs[kept].keys)
        return [*self._runs[:kept], SortedKeys.merged([*self._runs[kept:], run])]

    def add_run(self, run: SortedKeys) -> None:
        if len(run.keys):
            self._runs = self._with(run)

    def spill(self) -> None:
        """Move the recent keys into a run."""
        if recent := self.recent:
            keys = key_array(b"\0".join([*recent, b""]))
            offsets = np.fromiter(map(recent.__getitem__, recent), np.int64, len(recent))
            vars(self).update(recent=SortedDict(), _runs=self._with(SortedKeys(keys, offsets)))

    def repair(self) -> None:
        """Make `recent` agree with itself after an insertion was interrupted."""
        self.recent = SortedDict(dict.items(self.recent))

    def last_offset(self) -> int:
        """The offset of the latest record, or -1."""
        return max([-1, *self.recent.values(), *(int(run.offsets.max()) for run in self._runs)])

    def in_order(self) -> SortedKeys:
        self.spill()
        if not self._runs:
            return SortedKeys(np.empty(0, "S1"), np.empty(0, np.int64))
        self._runs = [SortedKeys.merged(self._runs)]
        return self._runs[0]
