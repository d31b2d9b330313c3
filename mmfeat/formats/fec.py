"""Opus DRED's FEC packet files (``dnn/torch/rdovae/packets/fec_packets.py``).

Seven little-endian 16-bit fields: version (1), header size, packets, packet size, subframe size,
subframes a packet, features. Each packet is an i16 rate and then float32 subframes, newest first.
Old writers let the counts wrap at 65,536, so they are recomputed from the file's size.
"""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from ..errors import Damage, Truncated, UsageError
from ..storage.maps import view
from ..storage.source import Buffer, Source, Spans
from .casting import exactly
from .codec import Codec, Encoded, Layout, need
from .listing import Hints, Listing, single_record

_HEADER = struct.Struct("<7H")
_WRAP = 1 << 16
_MAX_FIELD = (1 << 15) - 1
_RATE = np.dtype("<i2")


class Packets(Codec, family="fec"):
    """Packets of subframes, viewed oldest first."""

    is_view = True

    def _pitch(self, cols: int) -> int:
        return 2 + 4 * cols * self.inner[0]

    def spans(self, nbytes: int, rows: int, cols: int, start: int, stop: int) -> Spans | None:
        pitch = self._pitch(cols)
        return self.head, self.head + start * pitch, (stop - start) * pitch, 0, 1

    def decode(
        self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int, start: int, stop: int
    ) -> Any:
        pitch, (features,) = self._pitch(cols), self.inner
        if start == stop:
            return view(buffer, pos, (0, cols, features), self.dtype)
        first = pos + self.head + start * pitch + 2
        stored = view(buffer, first, (stop - start, cols, features), self.dtype, (pitch, 4 * features, 4))
        return stored[:, ::-1]

    def meta_spans(self, nbytes: int, rows: int, cols: int) -> Spans | None:
        return self.head, self.head, 2 * bool(rows), self._pitch(cols), max(rows, 1)

    def meta(self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int) -> dict[str, Any]:
        stride = (nbytes - self.head) // max(rows, 1)  # The buffer has whole packets, or only their rates.
        return {"rates": np.array(view(buffer, pos + self.head, (rows,), _RATE, (stride,)))}


def sniff(head: bytes, size: int) -> bool:
    if len(head) < _HEADER.size:
        return False
    version, length, _, pitch, subframe, subframes, features = _HEADER.unpack_from(head)
    sizes_agree = subframe == 4 * features % _WRAP and pitch == (2 + 4 * subframes * features) % _WRAP
    return version == 1 and length >= _HEADER.size and subframes * features > 0 and sizes_agree


def _parse(head: bytes, size: int) -> Layout:
    need(0, _HEADER.size, size)
    if not sniff(head, size):
        raise Damage("does not have an FEC header of version 1 whose sizes agree")
    _, length, stated, _, _, subframes, features = _HEADER.unpack_from(head)
    pitch = 2 + 4 * subframes * features
    packets, rest = divmod(size - length, pitch)
    if packets < stated:
        raise Truncated(length + stated * pitch, size)
    if rest or packets % _WRAP != stated:
        raise Damage(
            f"counts {stated} packets of {pitch} bytes (modulo {_WRAP}), which {size - length} bytes are "
            "not; the file is truncated or damaged"
        )
    return Layout(Packets.of("fec", "<f4", length, 3, (features,)), size, packets, subframes)


def scan(source: Source, hints: Hints, listing: Listing) -> None:
    single_record(source, hints, listing, lambda: _parse(source.peek(0, _HEADER.size), source.size))


def encode(value: object, meta: dict[str, Any]) -> Encoded:
    array = exactly(value, "<f4")
    if array.ndim == 4 and array.shape[1] == 1:  # Opus keeps each packet as a batch of one.
        array = array[:, 0]
    if array.ndim != 3 or not all(array.shape[1:]):
        raise UsageError(f"has the shape {array.shape}, and an FEC file holds (packets, subframes, features)")
    packets, subframes, features = array.shape
    pitch = 2 + 4 * subframes * features
    if max(packets, pitch) > _MAX_FIELD:
        raise UsageError(f"has {packets} packets of {pitch} bytes, and FEC's 16-bit fields hold {_MAX_FIELD}")
    rates = exactly(meta.get("rates", np.zeros(packets, _RATE)), _RATE)
    if rates.shape != (packets,):
        raise UsageError(f"has {packets} packets but rates of shape {rates.shape}")
    body = np.empty(packets, [("rate", _RATE), ("values", "<f4", (subframes, features))])
    body["rate"], body["values"] = rates, array[:, ::-1]
    head = _HEADER.pack(1, _HEADER.size, packets, pitch, 4 * features, subframes, features)
    return _parse(head, len(head) + body.nbytes), [head, body.view(np.uint8)]
