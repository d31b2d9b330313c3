"""Kaldi's records in text form, and the tables of a data folder.

    matrix             [, rows ended by newlines or semicolons, ]
    vector             [ 1 2 ] on one line
    posterior          [ id weight id weight ] for each frame, on one line
    sparse             rows=2 dim=6 [ 0 0.5 ] dim=6 [ ]; a vector is one dim=6 [ ... ]
    bare lines         a scalar, a bool, numbers, pairs (1 2 ; 3 4), lists (1 2 ; 3 ;), or any words

A line often fits several kinds; `parse` lists them, and the archive's other records decide.
Examples, lattices and FSTs in text form are refused.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Set
from typing import Any

import numpy as np

from ...errors import Damage, Truncated
from ...storage.source import Buffer, Source
from ..codec import Codec, Encoded, Layout
from ..listing import decode_key
from ..sparse import Sparse
from .kinds import PAIR_KINDS, SCALAR_KINDS, Readings
from .numbers import REAL, as_double, read_numbers
from .tagged import split_lists

_FLOAT32, _INT32 = np.dtype("<f4"), np.dtype("<i4")
_OPEN = re.compile(rb"[ \t\r]*(?:\n\s*(?=\[\s))?\[")
LINE = rb"[^\0-\x08\n\r\x0e-\x1f]*(?:\r[ \t\r]*)?"
_LINE = re.compile(LINE)
_LINE_END = re.compile(rb"[ \t\r]*(?:\n|\Z)")
_FST_ARC = re.compile(rb"\n\d+\t\d+\t\S+\t|\n\d+\t\S*,")
# A leading zero makes a name of a number, as in speaker 0042.
_ZERO_LED = re.compile(rb"0(?<![^\s;]0)\d")
_STRAY_SIGN = re.compile(rb"[-+](?:(?!\d)|(?<=\d.))")
_REAL = re.compile(REAL)
_LAST_WORD = re.compile(rb"[ \t](\S+)[ \t\r]*$", re.MULTILINE)
_STEP = 1 << 20
_GROUP = re.compile(rb"\s*(?:dim=(\d{1,9})\s+)?\[([^\[\]]*)\]")
_SPARSE_ROWS = re.compile(rb"\s*rows=(\d{1,9})(?!\S)")


def _rows_of(body: bytes) -> list[bytes]:
    return [row for row in body.replace(b";", b"\n").split(b"\n") if row and not row.isspace()]


def _all_ints(text: bytes) -> bool:
    others = text.translate(None, b"0123456789 \t\r\n;")
    return not others or not (others.strip(b"+-") or _STRAY_SIGN.search(text))


def _flat(text: bytes, dtype: np.dtype) -> np.ndarray:
    words = text.replace(b";", b" ").split()
    return read_numbers(b" ".join(words), 1, len(words), dtype)


class _Text(Codec):
    """Any record in text form."""

    is_text = True
    fits_archive = True


class TextArray(_Text, family="text"):
    """A matrix, a vector or a scalar."""

    def __init__(self, name: str, dtype: str, head: int, ndim: int, inner: tuple[int, ...]) -> None:
        super().__init__(name, dtype, head, ndim, inner)
        if ndim == 0:
            self.kind = SCALAR_KINDS[self.dtype.kind]
        else:
            self.kind = "matrix" if ndim == 2 else "ints" if self.dtype.kind == "i" else "vector"

    def _parse(self, record: bytes, rows: int, cols: int, start: int, stop: int, dtype: np.dtype) -> Any:
        body = record.strip(b"[] \t\r\n")
        if self.ndim == 0:
            return np.bool_(body == b"T") if self.kind == "bool" else read_numbers(body, 1, 1, dtype)[0]
        if self.ndim == 1:
            return read_numbers(body, 1, rows, dtype)[start:stop]
        if stop - start < rows:
            body = b"\n".join(_rows_of(body)[start:stop])
        return read_numbers(body, stop - start, cols, dtype, start).reshape(stop - start, cols)

    def decode(
        self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int, start: int, stop: int
    ) -> Any:
        return self._parse(bytes(buffer[pos : pos + nbytes]), rows, cols, start, stop, self.dtype)

    def decode_block(
        self,
        buffer: Buffer,
        pos: int,
        nbytes: int,
        rows: int,
        cols: int,
        start: int,
        left: int,
        out: np.ndarray,
    ) -> None:
        """Text does not say whether it was a float or a double, so for a wide `out` every digit is kept."""
        is_wide = self.dtype.kind == out.dtype.kind == "f" and out.itemsize > 4
        dtype = np.dtype(np.float64) if is_wide else self.dtype
        stop = start + len(out) if self.ndim else 1
        values = self._parse(bytes(buffer[pos : pos + nbytes]), rows, cols, start, stop, dtype)
        np.copyto(out, values[:, left : left + out.shape[1]] if self.ndim > 1 else values, "same_kind")


class TextPairs(TextArray, family="text-pairs"):
    """Pairs of ints or of reals, as an array of two columns."""

    def __init__(self, name: str, dtype: str, head: int, ndim: int, inner: tuple[int, ...]) -> None:
        super().__init__(name, dtype, head, ndim, inner)
        self.kind = PAIR_KINDS[self.dtype.kind]


class TextLists(_Text, family="text-lists"):
    """A vector of int vectors, as a tuple of arrays."""

    kind = "lists"
    is_array = False

    def decode(
        self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int, start: int, stop: int
    ) -> Any:
        lists = buffer[pos : pos + nbytes].split(b";")[start:stop]
        bounds = [0, *itertools.accumulate(len(text.split()) for text in lists)]
        return split_lists(_flat(b" ".join(lists), _INT32), bounds)


class Token(_Text, family="token"):
    """The rest of a line, as one string or as a list of words."""

    by_rows = False
    is_array = False

    def __init__(self, name: str, dtype: str, head: int, ndim: int, inner: tuple[int, ...]) -> None:
        super().__init__(name, dtype, head, ndim, inner)
        self.kind = "tokens" if ndim else "token"

    def decode(
        self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int, start: int, stop: int
    ) -> Any:
        line = buffer[pos : pos + nbytes]
        return [decode_key(word) for word in line.split()] if self.ndim else decode_key(line.strip())


def _read_sparse(line: bytes) -> Sparse:
    """A posterior, a sparse matrix or a sparse vector."""
    line = line.rstrip()
    counted = _SPARSE_ROWS.match(line)
    at, groups, dims = counted.end() if counted else 0, [], set()
    while at < len(line):
        if not (group := _GROUP.match(line, at)):
            raise Damage(f"has {line[at : at + 20]!r} where a bracketed list should be")
        dims.add(group[1])
        groups.append(group[2].split())
        at = group.end()
    is_miscounted = counted and int(counted[1]) != len(groups)
    if len(dims) > 1 or any(len(group) % 2 for group in groups) or is_miscounted:
        raise Damage("has an id without a value, rows of different widths, or fewer rows than it counts")
    words = [word for group in groups for word in group]
    ids, values = _flat(b" ".join(words[::2]), _INT32), _flat(b" ".join(words[1::2]), _FLOAT32)
    dim = next(iter(dims), None)
    width = int(ids.max(initial=-1)) + 1 if dim is None else int(dim)
    if ids.min(initial=0) < 0 or ids.max(initial=-1) >= width or len(ids) != len(values):
        raise Damage("has an id that is negative or beyond its width")
    indptr = np.array([0, *itertools.accumulate(len(group) // 2 for group in groups)])
    is_vector = dim is not None and not counted and len(groups) == 1
    return Sparse(indptr, ids, values, (width,) if is_vector else (len(groups), width))


class TextSparse(_Text, family="text-sparse"):
    """A sparse matrix or a sparse vector."""

    def decode(
        self, buffer: Buffer, pos: int, nbytes: int, rows: int, cols: int, start: int, stop: int
    ) -> Any:
        return _read_sparse(buffer[pos : pos + nbytes]).rows(start, stop)


class TextPosterior(TextSparse, family="text-posterior"):
    """For each frame, some ids with their weights."""

    kind = "posterior"
    widths_vary = True


MATRIX = TextArray.of("text-matrix", "<f4", 0, 2)
VECTOR = TextArray.of("text-vector", "<f4", 0, 1)
INTS = TextArray.of("text-ints", "<i4", 0, 1)
INT = TextArray.of("text-int", "<i4", 0, 0)
REAL_SCALAR = TextArray.of("text-real", "<f4", 0, 0)
_DOUBLE_SCALAR = TextArray.of("text-real", "<f8", 0, 0)
TOKEN = Token.of("token", "O", 0, 0)
_TOKENS = Token.of("tokens", "O", 0, 1)
_BOOL = TextArray.of("text-bool", "?", 0, 0)
_PAIRS, _REAL_PAIRS = TextPairs.of("text-pairs", "<i4", 0, 2), TextPairs.of("text-pairs", "<f4", 0, 2)
_LISTS = TextLists.of("text-lists", "O", 0, 1)
_POSTERIOR = TextPosterior.of("text-posterior", "<f4", 0, 2)


def _check_returns(text: bytes) -> None:
    if b"\r" in text and re.search(rb"\r[ \t]*[!-\xff]", text):
        raise Damage("has a line that ends with a bare carriage return; save the file with LF or CRLF")


def _line_stop(buffer: Buffer, pos: int, end: int, final: bool) -> int:
    """The position after the line's newline."""
    stop = _LINE.match(buffer, pos, end).end()  # type: ignore[union-attr]
    if stop == end:
        if not final:
            raise Truncated
        return stop
    if buffer[stop] != 10:
        _check_returns(buffer[pos : stop + 1])
        raise Damage(f"is neither text nor a known binary record: it starts {buffer[pos : pos + 12]!r}")
    return stop + 1


def _bracketed(
    buffer: Buffer, pos: int, body_start: int, end: int, final: bool, kind: str | None
) -> Layout | Readings:
    close = buffer.find(b"]", body_start, end)
    if buffer.find(b"[", body_start, end if close < 0 else close) >= 0:
        raise Damage("lacks its closing ']'")
    if close < 0:
        raise Truncated
    body = buffer[body_start:close]
    _check_returns(body)
    line_end = _LINE_END.match(buffer, close + 1, end)
    if line_end and line_end.end() == end and not final and buffer[end - 1] != 10:
        raise Truncated
    nbytes = (line_end.end() if line_end else close + 1) - pos
    rows = _rows_of(body)
    cols = len(rows[0].split()) if rows else 0
    as_matrix = Layout(MATRIX, nbytes, len(rows), cols)
    if b"\n" in body or b";" in body:
        return as_matrix
    if not line_end and _GROUP.match(buffer, close + 1, end):
        stop = _line_stop(buffer, pos, end, final)
        return Layout(_POSTERIOR, stop - pos, *_read_sparse(buffer[pos:stop]).shape)
    if not line_end and not final and buffer.find(b"\n", close, end) < 0:
        raise Truncated
    readings = {"vector": Layout(VECTOR, nbytes, cols)}
    if not cols or kind == "matrix":
        readings["matrix"] = as_matrix
    if _all_ints(body):
        readings["ints"] = Layout(INTS, nbytes, cols)
    ids = body.split()[::2]
    if cols % 2 == 0 and all(map(bytes.isdigit, ids)) and max(map(len, ids), default=0) < 10:
        readings["posterior"] = Layout(_POSTERIOR, nbytes, 1, max(map(int, ids), default=-1) + 1)
    return readings


def _bare(line: bytes, nbytes: int, kind: str | None) -> Readings:
    words = line.replace(b";", b" ").split()
    count = len(words)
    ints = _all_ints(line)
    reals = (ints or all(map(_REAL.fullmatch, words))) and bool(kind or not _ZERO_LED.search(line))
    readings: Readings = {}
    if reals and b";" not in line:
        if count == 1:
            readings |= {"int": Layout(INT, nbytes)} if ints else {}
            readings["real"] = Layout(REAL_SCALAR, nbytes)
        readings |= {"ints": Layout(INTS, nbytes, count)} if ints else {}
        readings["vector"] = Layout(VECTOR, nbytes, count)
    if reals:
        groups = line.split(b";")
        if not line.strip() or all(len(group.split()) == 2 for group in groups):
            readings |= {"pairs": Layout(_PAIRS, nbytes, count // 2, 2)} if ints else {}
            readings["real-pairs"] = Layout(_REAL_PAIRS, nbytes, count // 2, 2)
        if ints and not groups[-1].strip():
            readings["lists"] = Layout(_LISTS, nbytes, len(groups) - 1)
    if not line.strip():
        readings["posterior"] = Layout(_POSTERIOR, nbytes, 0, 0)
    if words in ([b"T"], [b"F"]):
        readings["bool"] = Layout(_BOOL, nbytes)
    readings["token"] = Layout(TOKEN, nbytes)
    return readings


def parse_words(buffer: Buffer, pos: int, end: int, final: bool) -> Readings:
    """The line at `pos` as words, whatever it looks like."""
    nbytes = _line_stop(buffer, pos, end, final) - pos
    count = len(buffer[pos : pos + nbytes].split())
    return {"token": Layout(TOKEN, nbytes), "tokens": Layout(_TOKENS, nbytes, count)}


def parse(buffer: Buffer, pos: int, end: int, final: bool, kind: str | None) -> Layout | Readings:
    """Read the text record at `pos`. Unless `final`, more bytes may follow `end`."""
    # A bracket that opens a word, as in a transcript's [noise], opens no array.
    opening = _OPEN.match(buffer, pos, end)
    if opening and not buffer[opening.end() : opening.end() + 1].isalpha():
        return _bracketed(buffer, pos, opening.end(), end, final, kind)
    stop = _line_stop(buffer, pos, end, final)
    line = buffer[pos:stop]
    start = line.lstrip()[:24]
    if not start:
        if stop + 64 > end and not final:
            raise Truncated
        if _FST_ARC.match(buffer, stop - 1, end):
            raise Damage("is a lattice or FST in text form, which mmfeat does not read")
    if start.startswith((b"rows=", b"dim=")):
        shape = _read_sparse(line).shape
        return Layout(TextSparse.of("text-sparse", "<f4", 0, len(shape)), stop - pos, *shape)
    if start.startswith((b"<Nnet", b"<Supervision>", b"<DiscriminativeNnet", b"<RnnlmExample>")):
        raise Damage("is an example in text form; make it binary with nnet3-copy-egs or nnet3-chain-copy-egs")
    return _bare(line, stop - pos, kind)


def last_words(source: Source) -> set[bytes]:
    """The different spellings of the values in a table of scalars."""
    words: set[bytes] = set()
    rest = b""
    for at in range(0, source.size, _STEP):
        lines, _, rest = (rest + source.peek(at, _STEP)).rpartition(b"\n")
        words.update(_LAST_WORD.findall(lines))
    return words.union(_LAST_WORD.findall(rest))


def scalar_codec(spellings: Set[bytes]) -> Codec:
    """How to read a table of reals so that values that are written differently stay different.

    A program prints each number in one way, so 19.1 beside 19.10 are labels.
    """
    values = np.array([as_double(word) for word in spellings if _REAL.fullmatch(word)])
    doubles = values[~np.isnan(values)]
    with np.errstate(over="ignore"):
        singles = doubles.astype(np.float32)
    if len(np.unique(doubles.view(np.int64))) < len(doubles):
        return TOKEN
    loses = (
        len(np.unique(singles.view(np.int32))) < len(doubles)
        or (np.isinf(singles) != np.isinf(doubles)).any()
    )
    return _DOUBLE_SCALAR if loses else REAL_SCALAR


def whole_numbers(record: bytes) -> np.ndarray | None:
    """A bracketed vector as int32, if it is written as kaldiio writes int vectors."""
    body = record.strip(b"[] \t\r\n")
    try:
        return _flat(body, _INT32) if body and _all_ints(body) else None
    except Damage:  # A number is too large for int32.
        return None


def encode(values: np.ndarray) -> Encoded:
    """A matrix, vector or int vector as Kaldi prints it, but with the digits that keep every bit."""
    pattern = b"%d " if values.dtype.kind == "i" else b"%.9g " if values.itemsize == 4 else b"%.17g "
    row = pattern * values.shape[-1]
    if values.dtype.kind == "i":
        codec, layout = INTS, row + b"\n"
    elif not values.size:
        codec, layout = MATRIX if values.ndim == 2 else VECTOR, b" [ ]\n"
    elif values.ndim == 1:
        codec, layout = VECTOR, b" [ " + row + b"]\n"
    else:
        codec, layout = MATRIX, b" [" + (b"\n  " + row) * len(values) + b"]\n"
    # kaldiio takes a record for integers unless its first number has a point.
    text = layout.replace(b"%.", b"%#.", 1) % tuple(values.ravel().tolist())
    return Layout(codec, len(text), *(values.shape if values.size else (0,) * values.ndim)), [text]
