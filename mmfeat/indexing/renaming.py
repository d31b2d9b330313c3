"""Whether an scp whose keys differ from an archive's has renamed its records, or is stale.

Kaldi's scripts rename keys freely, so one line proves little. All of the scp's lines into the archive are
weighed together.
"""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .table import Table

_SEPARATOR = re.compile(rb"[-_.:/#]")
_MAX_WORDS = 12


class Line(NamedTuple):
    """One line of an scp."""

    key: bytes
    offset: int
    has_range: bool


def _parts(key: bytes) -> Iterator[bytes]:
    """The runs of whole words in a key, such as rec1 and spk1-rec1 in spk1-rec1-0001."""
    cuts = [found.start() for found in _SEPARATOR.finditer(key)]
    if len(cuts) > _MAX_WORDS:
        cuts = cuts[: _MAX_WORDS // 2] + cuts[-_MAX_WORDS // 2 :]
    return (key[start + 1 : stop] for start, stop in itertools.combinations([-1, *cuts, len(key)], 2))


def _are_related(key: bytes, stored: bytes, archive: Table, *, is_only_line: bool) -> bool:
    """Whether the key is the stored one with a prefix or suffix added, or with one taken away."""
    shorter, longer = sorted((key, stored), key=len)
    if shorter not in longer or (shorter == key and archive.find(key)):
        return False
    # With no other line to go by, utt10 is not taken for a renaming of utt1.
    before, after = rb"(?<!\d)" * shorter[:1].isdigit(), rb"(?!\d)" * shorter[-1:].isdigit()
    return not is_only_line or bool(re.search(before + re.escape(shorter) + after, longer))


def _names_another_record(key: bytes, stored: bytes, archive: Table) -> bool:
    """Whether one of the archive's other keys explains `key` better than the stored one does."""
    shortest = len(stored) + 1 if stored in key else 1
    return any(len(part) >= shortest and archive.find(part) for part in _parts(key))


def is_renaming(lines: Sequence[Line], archive: Table, *, is_newer: bool, is_only_line: bool) -> bool:
    """`is_newer` says that the archive was written after the scp, and `is_only_line` that the scp has no other."""
    offsets = np.array([line.offset for line in lines])
    rows = np.minimum(np.searchsorted(archive.rows["offset"], offsets), len(archive) - 1)
    if not len(archive) or (archive.rows["offset"][rows] != offsets).any():
        return False
    pairs = zip(lines, archive.packed_keys(rows).split(b"\0"), rows.tolist(), strict=False)
    differing = [(line, stored, row) for line, stored, row in pairs if line.key != stored]
    unrelated = [
        (line, stored, row)
        for line, stored, row in differing
        if not _are_related(line.key, stored, archive, is_only_line=is_only_line)
    ]
    # A key that is built on the stored one is its own evidence: had the archive once held the scp's keys, its
    # records would lie at other offsets. Only a later archive that also holds such a key casts doubt on it.
    doubtful = differing if is_newer else unrelated
    if any(_names_another_record(line.key, stored, archive) for line, stored, _ in doubtful):
        return False
    if not unrelated:
        return True
    # Records of one size lie at the same offsets in whatever order they are written. Those of unlike sizes do not.
    sizes = collections.Counter(archive.rows["nbytes"][list({row for _, _, row in unrelated})].tolist())
    if is_newer:
        return len(sizes) > 2 and max(sizes.values()) <= sizes.total() / 2
    return len(sizes) > 1 or all(line.has_range for line, _, _ in unrelated)
