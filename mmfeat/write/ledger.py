"""The table of what an output holds, kept so that its sidecar needs neither a scan nor a second copy."""

from __future__ import annotations

import numpy as np

from ..formats.listing import ROW, Listing

_MAX_LISTED = 1 << 16


class Ledger:
    """New records go to `listing`, and from there into buffers that grow in place.

    A listing alone would join its pieces at the end, and so for a moment hold every row twice.
    """

    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        self._rows, self._keys, self._hashes = bytearray(), bytearray(), bytearray()
        self.drain_at = _MAX_LISTED
        """The listing's count at which to `drain` it."""

    def drain(self) -> None:
        rows, keys, hashes = self.listing.finish()
        self._rows += rows.view(np.uint8).data
        self._keys += keys
        self._hashes += hashes.data
        self.drain_at = self.listing.count + _MAX_LISTED

    def whole(self) -> Listing:
        """All records, as a listing of one piece. The ledger takes no more after this."""
        self.drain()
        whole = Listing()
        whole.codecs = self.listing.codecs
        whole.add_run(
            np.frombuffer(self._rows, ROW), bytes(self._keys), np.frombuffer(self._hashes, np.uint32)
        )
        self._keys.clear()
        return whole
