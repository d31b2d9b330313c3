"""Making the archives of one store agree on the kind of their records.

Alone, a file whose alignments all have one frame reads as scalars. Beside other alignments it should not.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping

import numpy as np

from ...errors import FormatError
from ...storage.source import Source
from ..codec import Codec
from ..listing import Hints, Listing
from . import archive, text

# For each kind that a file may have only for lack of evidence, what it could be instead, the widest first.
_WIDER = {
    "int": ("token", "posterior", "lists", "real-pairs", "pairs", "vector", "ints", "real"),
    "real": ("token", "vector"),
    "bool": ("token",),
    "ints": ("token", "posterior", "lists", "real-pairs", "pairs", "vector", "real", "int"),
    "pairs": ("token", "posterior", "lists", "real-pairs"),
    "real-pairs": ("token",),
    "vector": ("token", "posterior", "matrix", "real-pairs"),
    "posterior": ("lists",),
}


def _kinds(listing: Listing) -> set[str]:
    return {codec.kind for codec in listing.codecs}


def _widened(listing: Listing, present: set[str], source: Callable[[], Source]) -> Listing:
    """The file listed as the widest of the `present` kinds that all its records fit."""
    own = _kinds(listing)
    for kind in _WIDER.get(own.pop(), ()) if len(own) == 1 else ():
        if kind in present:
            other = Listing()
            with contextlib.suppress(FormatError):
                archive.scan(source(), Hints("", kind, kind_is_inferred=True), other)
            if other.count == listing.count:
                return other
    return listing


def is_doubtful(codec: Codec, rows: np.ndarray) -> bool:
    """Whether an archive of records with these numbers of rows says next to nothing of its kind."""
    return codec.kind in _WIDER and (not codec.ndim or not rows.any())


def settle_kinds(listings: Mapping[int, Listing], open_file: Callable[[int], Source]) -> dict[int, Listing]:
    """The listings of keyed archives by number, as they read when each has the others for evidence."""
    present = set().union(*map(_kinds, listings.values()))
    if {"real", "ints"} <= present:
        present.add("vector")
    settled = {
        n: _widened(listing, present, functools.partial(open_file, n)) for n, listing in listings.items()
    }
    scalars = {
        number: codec
        for number, listing in settled.items()
        for codec in listing.codecs
        if codec.is_text and codec.kind == "real"
    }
    if len(scalars) > 1:
        common = text.scalar_codec(set().union(*(text.last_words(open_file(number)) for number in scalars)))
        for number, codec in scalars.items():
            settled[number].replace_codec(codec, common)
    return settled
