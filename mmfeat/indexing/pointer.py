"""Naming an index to another process in a few bytes, so that it need not list and stat every file again."""

from __future__ import annotations

import contextlib
import itertools
import os
import zlib
from typing import NamedTuple

import numpy as np

from ..formats.listing import decode_key
from ..options import Options
from . import sidecar as sidecars
from .index import Index
from .inputs import Inputs, find_inputs
from .sidecar import DamagedSidecar
from .table import Table

# Of more inputs than this, each is checked only when it is read.
_MAX_CHECKED = 16


class Pointer(NamedTuple):
    """Where an index's sidecar is, and how to make the index again on a machine where it is not there."""

    packed_texts: bytes
    """What the caller named. It is compressed, since a shell's glob may have given thousands of paths."""
    options: Options
    identity: int
    anchor: str
    declared: tuple[tuple[str | None, int], ...]
    """`Inputs.declared`, as runs and their lengths."""
    sidecar_name: str
    sidecar_path: str | None
    digest: int

    @classmethod
    def to(cls, index: Index, texts: tuple[str, ...]) -> Pointer:
        inputs, sidecar = index.inputs, index.base.sidecar
        return cls(
            packed_texts=zlib.compress(os.fsencode("\0".join(texts))),
            options=index.options,
            identity=index.identity,
            anchor=inputs.anchor,
            declared=tuple((each, len(list(run))) for each, run in itertools.groupby(inputs.declared)),
            sidecar_name=inputs.sidecar,
            # A sidecar does not have the credentials that are part of some names.
            sidecar_path=sidecar.path if inputs.saved_names() == inputs.names else None,
            digest=sidecar.digest(),
        )

    def texts(self) -> tuple[str, ...]:
        return tuple(os.fsdecode(zlib.decompress(self.packed_texts)).split("\0"))

    def follow(self) -> Index:
        index = self._from_sidecar() or Index(find_inputs(self.texts(), self.options), self.options)
        if index.identity != self.identity:
            raise index.stale()
        return index

    def _from_sidecar(self) -> Index | None:
        with contextlib.suppress(DamagedSidecar):
            sidecar = sidecars.load(self.sidecar_path or "", may_map=self.options.io != "pread")
            if sidecar is not None and sidecar.digest() == self.digest:
                declared = [each for each, count in self.declared for _ in range(count)]
                names = decode_key(sidecar.read("names", 0, len(sidecar.array("names", np.uint8))))
                inputs = Inputs(
                    self.anchor, names.split("\0", len(declared))[:-1], declared, self.sidecar_name
                )
                return Index(inputs, self.options, base=Table(sidecar))
        return None


def check_inputs(index: Index) -> None:
    """Raise if one of a few inputs has changed. For an scp, no read would show that."""
    with contextlib.suppress(DamagedSidecar):  # It is mended when it is read.
        index.base.sidecar.check_unchanged()
        if len(index.inputs.names) <= _MAX_CHECKED and index.catalog.has_changed(index.base):
            raise index.stale()
