"""Binary nnet3 and chain examples (``nnet3/nnet-example.cc``, ``nnet-chain-example.cc``).

    eg       <Nnet3Eg> <NumIo> INT n, n io, </Nnet3Eg>
    chain    <Nnet3ChainEg> <NumInputs> INT n, n io, <NumOutputs> INT m, m output, </Nnet3ChainEg>
    io       <NnetIo> name, indexes, a plain, compressed or sparse matrix, </NnetIo>
    output   <NnetChainSup> name, indexes, supervision, optional derivative weights, </NnetChainSup>
    indexes  <I1V> INT count; each is a signed byte to add to t, or 127 and INT n, INT t, INT x

Supervision FSTs are compact acceptors of version 2 with no flags; any other is refused.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ...caching import cached_property
from ...errors import Damage, FormatError, MissingKeyError, Truncated
from ...kernels import parsing
from ...storage.source import Buffer
from ..codec import Codec, Layout
from ..listing import decode_key
from ..sparse import Sparse
from . import matrix, sparse_matrix
from .tagged import INT

OPENINGS = (b"<Nnet3Eg> ", b"<Nnet3ChainEg> ")
_NAME = re.compile(rb"[!-\xff]{0,256}")
_FST_START = b"\xd6\xfd\xb2\x7e\x10\0\0\0compact_acceptor\x08\0\0\0standard\x02\0\0\0\0\0\0\0"
_NOWHERE = np.empty(0, np.int32)


class Supervision(NamedTuple):
    """A chain output's target. Each of `fsts` is the bytes of an OpenFst compact acceptor."""

    weight: float
    num_sequences: int
    frames_per_sequence: int
    label_dim: int
    end_to_end: bool
    fsts: tuple[bytes, ...]
    alignment_pdfs: np.ndarray | None


class Member:
    """One input or output of an example. `indexes` and `features` are decoded on first access.

    A chain output has a `supervision` and perhaps derivative `weights`, and None for `features`.
    """

    def __init__(self, name: str, data: Buffer, indexes_at: int, count: int) -> None:
        self.name = name
        self.supervision: Supervision | None = None
        self.weights: np.ndarray | None = None
        self._data = data
        self._indexes_at = indexes_at
        self._count = count
        self._features: tuple[int, Layout] | None = None

    def __repr__(self) -> str:
        return f"<Member {self.name!r}: {self._features[1].shape if self._features else 'chain supervision'}>"

    @cached_property
    def indexes(self) -> np.ndarray:
        """int32, one row (n, t, x) for each row of features."""
        out, data = np.empty(3 * self._count, np.int32), np.frombuffer(self._data, np.uint8)
        parsing.read_indexes(self._count, data, self._indexes_at, len(data), self._count, out)
        out.setflags(write=False)
        return out.reshape(-1, 3)

    @cached_property
    def features(self) -> np.ndarray | Sparse | None:
        if self._features is None:
            return None
        pos, layout = self._features
        try:
            value = layout.decode(self._data, pos)
        except Damage as damage:
            raise FormatError(f"the example's member {self.name!r} {damage}") from None
        if isinstance(value, np.ndarray):
            value.setflags(write=False)
        return value


class Example(Mapping[str, Member]):
    """An nnet3 or chain example: its members by name."""

    def __init__(self, members: dict[str, Member]) -> None:
        self._members = members

    def __getitem__(self, name: str) -> Member:
        if name not in self._members:
            raise MissingKeyError(f"the example has no member {name!r}, only {list(self._members)}")
        return self._members[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)

    def __repr__(self) -> str:
        return f"<Example {list(self._members.values())}>"


class _Parser:
    """Reads one example's tokens and members in order."""

    def __init__(self, buffer: Buffer, pos: int, end: int) -> None:
        self.buffer, self.pos, self.end = buffer, pos, end
        self._data = np.frombuffer(buffer, np.uint8)

    def skip(self, nbytes: int) -> int:
        """Move on, and give the position before."""
        if nbytes < 0:
            raise Damage("holds a negative size; the example is damaged")
        if self.pos + nbytes > self.end:
            raise Truncated
        self.pos += nbytes
        return self.pos - nbytes

    def accept(self, token: bytes) -> bool:
        stop = self.pos + len(token)
        if stop > self.end:
            if token.startswith(self.buffer[self.pos : self.end]):
                raise Truncated
        elif self.buffer[self.pos : stop] == token:
            self.pos = stop
            return True
        return False

    def expect(self, token: bytes) -> None:
        if not self.accept(token):
            raise Damage(
                f"lacks {token!r} where an example has it; found {self.buffer[self.pos : self.pos + 12]!r}"
            )

    def count(self, token: bytes) -> int:
        self.expect(token + b"\x04")
        count = INT.unpack_from(self.buffer, self.skip(4) - 1)[1]
        if count < 0:
            raise Damage(f"gives {count} for {token!r}; the example is damaged")
        return count

    def member(self, opening: bytes) -> Member:
        self.expect(opening)
        name = _NAME.match(self.buffer, self.pos, self.end)[0]  # type: ignore[index]
        self.skip(len(name))
        count = self.count(b" <I1V> ")
        member = Member(decode_key(name), self.buffer, self.pos, count)
        work = min(count, self.end - self.pos)
        self.pos = parsing.read_indexes(work, self._data, self.pos, self.end, count, _NOWHERE)
        if self.pos < 0:
            raise Truncated if self.pos == parsing.CUT else Damage(f"has damaged indexes in {member.name!r}")
        return member

    def matrix(self) -> tuple[int, Layout]:
        if self.pos + 3 > self.end:
            raise Truncated
        token = self.buffer[self.pos : self.pos + 3]
        if token == b"SM ":
            layout = sparse_matrix.parse(self.buffer, self.pos, self.end, 0)
        elif token in matrix.BARE:
            layout = matrix.parse(matrix.BARE[token], self.buffer, self.pos, self.end)
        else:
            raise Damage(f"has {token!r} where an example has a matrix")
        return self.skip(layout.nbytes), layout

    def io(self) -> Member:
        member = self.member(b"<NnetIo> ")
        member._features = self.matrix()
        self.expect(b"</NnetIo> ")
        return member

    def fst(self) -> bytes:
        start = self.pos
        if not self.accept(_FST_START):
            raise Damage("has a supervision FST that is not a plain compact acceptor of version 2")
        (states,) = struct.unpack_from("<16xq8x", self.buffer, self.skip(32))
        self.skip(4 * states)
        # The last offset counts final weights too, which the header's number of arcs does not.
        self.skip(12 * struct.unpack_from("<I", self.buffer, self.skip(4))[0])
        return self.buffer[start : self.pos]

    def supervision(self) -> Supervision:
        self.expect(b"<Supervision> <Weight> ")
        real = "<d" if self.buffer[self.skip(1)] == 8 else "<f"
        (weight,) = struct.unpack_from(real, self.buffer, self.skip(struct.calcsize(real)))
        sequences, frames, labels = map(self.count, (b"<NumSequences> ", b"<FramesPerSeq> ", b"<LabelDim> "))
        end_to_end = self.accept(b"<End2End> ") and self.buffer[self.skip(1)] == ord("T")
        if end_to_end:
            self.expect(b"<Fsts> ")
        fsts = tuple(self.fst() for _ in range(sequences if end_to_end else 1))
        if end_to_end:
            self.expect(b"</Fsts> ")
        pdfs = None
        if self.accept(b"<AlignmentPdfs> "):
            count = self.count(b"")
            pdfs = np.frombuffer(self.buffer, "<i4", count, self.skip(4 * count))
        self.expect(b"</Supervision> ")
        return Supervision(weight, sequences, frames, labels, end_to_end, fsts, pdfs)

    def chain_output(self) -> Member:
        member = self.member(b"<NnetChainSup> ")
        member.supervision = self.supervision()
        if self.accept(b"<DW2> "):
            pos, layout = self.matrix()
            member.weights = layout.decode(self.buffer, pos)
        elif self.accept(b"<DW> \x01"):
            (count,) = struct.unpack_from("<i", self.buffer, start := self.skip(4))
            self.skip(count)
            member.weights = np.frombuffer(self.buffer, np.uint8, count, start + 4) * np.float32(1 / 255)
        self.expect(b"</NnetChainSup> ")
        return member

    def example(self) -> Example:
        self.expect(matrix.MARKER)
        if self.accept(OPENINGS[0]):
            members = [self.io() for _ in range(self.count(b"<NumIo> "))]
            self.expect(b"</Nnet3Eg> ")
        else:
            members = [self.io() for _ in range(self.count(OPENINGS[1] + b"<NumInputs> "))]
            members += [self.chain_output() for _ in range(self.count(b"<NumOutputs> "))]
            self.expect(b"</Nnet3ChainEg> ")
        by_name = {member.name: member for member in members}
        if len(by_name) < len(members):
            raise Damage("has two members of one name")
        return Example(by_name)


class Examples(Codec, family="example"):
    """An nnet3 or chain example."""

    fits_archive = True
    by_rows = False
    is_array = False

    def decode(
        self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int, start: int, stop: int
    ) -> Any:
        # A copy, because members are decoded later, when the file may have changed.
        return _Parser(buffer[pos : pos + nbytes], 0, nbytes).example()


def parse(buffer: Buffer, pos: int, end: int) -> Layout:
    parser = _Parser(buffer, pos, end)
    members = len(parser.example())
    name = "nnet3-example" if buffer[pos + 2 : pos + 12] == OPENINGS[0] else "chain-example"
    return Layout(Examples.of(name, "O", 12, 1), parser.pos - pos, members)
