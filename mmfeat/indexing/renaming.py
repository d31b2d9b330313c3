"""Whether an scp whose keys differ from an archive's has renamed its records, or is stale.

Kaldi's scripts rename keys freely, so one line proves little. All of the scp's lines into the archive are
weighed together.
"""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .table import Table

_SEPARATOR = re.compile(rb"[-_.:/#]")
_DIGITS_AS_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_SHORT_KEY = 3
_FEW_RECORDS = 4


class Line(NamedTuple):
    """One line of an scp."""

    key: bytes
    offset: int
    has_range: bool


class _StoredKeys:
    """The keys of an archive, for finding them inside an scp's."""

    def __init__(self, archive: Table) -> None:
        self.keys = set(archive.packed_keys(range(len(archive))).split(b"\0")[:-1])
        self._sizes = sorted(set(map(len, self.keys)))

    def explain_better(self, key: bytes, stored: bytes) -> bool:
        """Whether another key of the archive is in `key`, and is longer than `stored` if that is in it too."""
        shortest = len(stored) + 1 if stored in key else 1
        # Any key holds some number of a digit or two, so a short key counts only as a whole word.
        words = (word for word in _SEPARATOR.split(key) if len(word) >= shortest)
        sizes = [size for size in self._sizes if max(shortest, _SHORT_KEY) <= size <= len(key)]
        parts = (key[at : at + size] for size in sizes for at in range(len(key) - size + 1))
        return not self.keys.isdisjoint(itertools.chain(words, parts))


def _are_related(key: bytes, stored: bytes, stored_keys: _StoredKeys, *, is_alone: bool) -> bool:
    """Whether the key is the stored one with a prefix or suffix added, or with one taken away."""
    shorter, longer = sorted((key, stored), key=len)
    if shorter not in longer or (shorter == key and key in stored_keys.keys):
        return False
    # With no other renamed line to go by, only whole words count: utt10 is not taken for a renaming of utt1.
    return not is_alone or bool(re.search(rb"(?<![^\W_])%s(?![^\W_])" % re.escape(shorter), longer))


def is_renaming(lines: Sequence[Line], archive: Table, *, is_newer: bool, is_only_line: bool) -> bool:
    """`is_newer` says that the archive was written after the scp, and `is_only_line` that the scp has no other."""
    offsets = np.array([line.offset for line in lines])
    rows = np.minimum(np.searchsorted(archive.rows["offset"], offsets), len(archive) - 1)
    if not len(archive) or (archive.rows["offset"][rows] != offsets).any():
        return False
    stored_keys = _StoredKeys(archive)
    pairs = zip(lines, archive.packed_keys(rows).split(b"\0"), rows.tolist(), strict=False)
    differing = [(line, stored, row) for line, stored, row in pairs if line.key != stored]
    is_odd_one_out = len(differing) == 1 < len(lines) and differing[0][0].key in stored_keys.keys
    unrelated = [
        (line, stored, row)
        for line, stored, row in differing
        if not _are_related(line.key, stored, stored_keys, is_alone=is_only_line or is_odd_one_out)
    ]
    # A key that is built on the stored one is its own evidence: had the archive once held the scp's keys, its
    # records would lie at other offsets. Only a later archive that also holds such a key casts doubt on it.
    doubtful = differing if is_newer else unrelated
    if any(stored_keys.explain_better(line.key, stored) for line, stored, _ in doubtful):
        return False
    if not unrelated:
        return True
    # Records of one size lie at the same offsets in whatever order they are written. Those of unlike sizes do not.
    evidence = sorted({row for _, _, row in unrelated})
    if len(evidence) > _FEW_RECORDS:  # No offset depends on the size of the last, which is often a remainder.
        evidence.pop()
    sizes = collections.Counter(archive.rows["nbytes"][evidence].tolist())
    if is_newer:
        return len(sizes) > 2 and max(sizes.values()) <= sizes.total() / 2
    # Sub-segments may have any names. But rec3-001 on rec2 is more likely of a record that has moved.
    return len(sizes) > 1 or all(
        line.has_range and stored.translate(_DIGITS_AS_ZERO) not in line.key.translate(_DIGITS_AS_ZERO)
        for line, stored, _ in unrelated
    )
