"""A cached property that takes no lock."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class cached_property(Generic[Value]):
    """Before Python 3.12 `functools` has one that locks, and a child that is forked meanwhile waits for ever.

    Threads that race may each compute the value, and get their own.
    """

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        # Touching `instance.__dict__` would slow every later use of any of its attributes.
        setattr(instance, self._compute.__name__, value := self._compute(instance))
        return value
