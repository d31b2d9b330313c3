"""The side tables of a transform, each of which may be a store, a mapping or a path."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, TypeAlias

from ..errors import MissingKeyError, UsageError, option
from ..record import Value
from .base import OpensTables, Records

Table: TypeAlias = "Mapping[str, Any] | Records"
TableOrPath: TypeAlias = "Mapping[str, Any] | Records | str | os.PathLike[str]"


def as_table(given: TableOrPath, input: OpensTables, format: str | None = None) -> Table:
    if isinstance(given, str | os.PathLike):
        return input.open_table(given, format)
    if not isinstance(given, Mapping):
        raise UsageError(f"expected a store, a mapping or a path, not {type(given).__name__}")
    return given


def speaker_of(key: str, by: Table) -> str:
    if (speaker := by.get(key)) is None:
        raise MissingKeyError(f"{key!r} has no speaker in {option('by')}")
    return str(speaker)


class PerKey:
    """One value for all keys, or a table with one for each key or, with `by`, for each speaker."""

    def __init__(self, values: Value, by: Table | None, what: str) -> None:
        if isinstance(values, dict):  # Speakers may be numbers, and are looked up as text.
            values = {str(name): value for name, value in values.items()}
        self.values, self._by, self._what = values, by, what
        self._is_table = isinstance(values, Mapping)
        if by is not None and not self._is_table:
            raise UsageError(f"the {what} are global, so {option('by')} has nothing to choose from")

    def tables(self) -> tuple[object, ...]:
        return self.values, self._by

    def group_of(self, key: str) -> str | None:
        """The name of the key's value in the table, or None if there is one value for all."""
        if not self._is_table:
            return None
        return key if self._by is None else speaker_of(key, self._by)

    def value(self, key: str, group: str | None) -> Value:
        if group is None:
            return self.values
        self.require(key, group)
        return self.values[group]

    def check(self, input: Records) -> None:
        for key in input if self._is_table else ():
            self.require(key, self.group_of(key))

    def require(self, key: str, group: str | None) -> None:
        if group not in self.values:
            whose = f"{key!r}; if they are speakers', pass {option('by')}"
            if self._by is not None:
                whose = f"{group!r}, the speaker of {key!r}"
            raise MissingKeyError(f"there are no {self._what} for {whose}")
