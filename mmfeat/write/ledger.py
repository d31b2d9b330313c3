"""The table of what an output holds, kept so that its sidecar needs neither a scan nor a second copy."""

from __future__ import annotations

from ..formats.listing import Listing

_MAX_LISTED = 1 << 16


class Ledger:
    """New records go to `listing`, in pieces of any size, and are then joined into pieces that pack well."""

    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        self._drained = Listing()
        self.drain_at = _MAX_LISTED
        """The listing's count at which to `drain` it."""

    def drain(self) -> None:
        self._drained.add_run(*self.listing.finish())
        self.drain_at = self.listing.count + _MAX_LISTED

    def whole(self) -> Listing:
        """All records. The ledger takes no more after this."""
        self.drain()
        self._drained.codecs = self.listing.codecs
        return self._drained
