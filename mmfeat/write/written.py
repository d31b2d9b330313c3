"""The keys that a writer has taken."""

from __future__ import annotations

from sortedcontainers import SortedDict


class Written:
    """Each key's offset. New keys wait in `recent`, as sorting many at once is far quicker than one by one."""

    def __init__(self) -> None:
        self.recent: dict[bytes, int] = {}
        self._sorted = SortedDict()

    def __len__(self) -> int:
        return len(self.recent) + len(self._sorted)

    def __contains__(self, key: bytes) -> bool:
        return key in self.recent or key in self._sorted

    def in_order(self) -> SortedDict:
        self._sorted.update(self.recent)
        self.recent = {}
        return self._sorted
