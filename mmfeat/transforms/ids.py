"""From words to numbers."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ..errors import FormatError, MissingKeyError, UsageError
from ..formats.listing import decode_key, encode_key
from ..record import Readable, whole_copy
from .base import Computed, Records, Transform, is_store
from .tables import TableOrPath


def _tokens(record: Readable) -> list[str]:
    stored = record.stored
    if record is stored and stored.codec.is_text:  # As they are spelled, even if they look like numbers.
        return [decode_key(token) for token in stored.stored_bytes().split()]
    value = whole_copy(record)
    if isinstance(value, str):
        return [decode_key(token) for token in encode_key(value).split()]
    return [str(token) for token in np.ravel(value).tolist()]


def _numbered(tokens: Iterable[object]) -> dict[str, int]:
    ids: dict[str, int] = {}
    for number, token in enumerate(map(str, tokens)):
        if ids.setdefault(token, number) != number:
            raise UsageError(f"{token!r} is twice among the tokens of Ids")
    return ids


def _read_symbols(table: Records) -> dict[str, int]:
    """A symbol table has an integer after each token. Any other table is a list of its keys."""
    lines = dict(table.read_each(lambda record: (record.key, _tokens(record))))
    ids = {token: int(rest[0]) for token, rest in lines.items() if re.fullmatch(r"-?\d+", " ".join(rest))}
    if not ids or "spk2utt" in os.path.basename(table.name):
        return _numbered(lines)
    if odd := next((token for token in lines if token not in ids), None):
        raise FormatError(
            f"{table.name}: {next(iter(ids))!r} is followed by a number and {odd!r} is not, so this is neither a "
            "symbol table nor a list; mend the line, or give Ids a list of the tokens"
        )
    return ids


class Ids(Transform):
    """Turn tokens into int64. A table with one token for each key gives scalars, and any other vectors.

    `symbols` is a list of tokens, which are numbered from 0; a mapping from token to number; or the path or
    store of either, such as ``spk2utt`` or ``words.txt``.
    """

    def __init__(self, symbols: Iterable[str] | TableOrPath) -> None:
        self._symbols: Any = symbols

    def bind(self, input: Records) -> Transform:
        symbols = self._symbols
        if isinstance(symbols, str | os.PathLike):
            symbols = input.open_table(symbols, "tokens")
        if is_store(symbols):
            ids = _read_symbols(symbols)
        elif isinstance(symbols, Mapping):
            ids = {str(token): number for token, number in symbols.items()}
            if odd := [token for token, number in ids.items() if not isinstance(number, int | np.integer)]:
                raise UsageError(f"Ids needs an integer for each token, and {odd[0]!r} has {ids[odd[0]]!r}")
        else:  # A set's order differs between processes, and all ranks of a job must agree on the numbers.
            ids = _numbered(sorted(map(str, symbols)) if isinstance(symbols, set | frozenset) else symbols)
        return _BoundIds(ids, gives_scalars=_has_single_tokens(input))


def _has_single_tokens(input: Records) -> bool:
    """Kaldi's names for its tables tell, and so a transcript of one word is still a vector."""
    name = os.path.basename(input.name)
    if name.startswith(("text", "utt2spk", "utt2lang")):
        return not name.startswith("text")
    # Every shard must come to the same answer. A line that cannot be read is an error only for its reader.
    return all(
        input.without_selection().read_each(
            lambda record: not record.shape and len(_tokens(record)) == 1, lambda *_: True
        )
    )


class _BoundIds(Transform):
    """`Ids`, with its symbols read."""

    name = "Ids"

    def __init__(self, ids: dict[str, int], gives_scalars: bool) -> None:
        self._ids, self._gives_scalars = ids, gives_scalars

    def lengths(self, input: Records) -> np.ndarray:
        return self._lengths_one_by_one(input)

    def apply(self, record: Readable) -> Readable:
        try:
            ids = [self._ids[token] for token in _tokens(record)]
        except KeyError as error:
            raise MissingKeyError(
                f"{record.key!r} has the token {error.args[0]!r}, which is not among the {len(self._ids):,} of Ids"
            ) from None
        if self._gives_scalars and len(ids) != 1:
            raise FormatError(
                f"{record.stored.source.path}: {record.key!r} has {len(ids)} tokens, and needs one"
            )
        return Computed(record, np.array(ids[0] if self._gives_scalars else ids, np.int64))
