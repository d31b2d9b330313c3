"""Computations that `Store.map` applies as records are read. A crop reads only the rows that it needs."""

from .base import Transform

__all__ = ["Transform"]
