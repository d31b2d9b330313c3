"""The names of ``kaldiio.utils``."""

from __future__ import annotations

import contextlib
import os
from collections import UserDict
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import IO, Any

from .files import open_like_kaldi, parse_specifier

__all__ = ["LazyLoader", "default_encoding", "open_like_kaldi", "open_or_fd", "parse_specifier", "seekable"]

default_encoding = "utf-8"


def open_or_fd(fname: str | os.PathLike[str] | IO[Any], mode: str) -> AbstractContextManager[IO[Any]]:
    """Open a path for the length of a block. A file that is open already stays open."""
    if isinstance(fname, str | os.PathLike):
        return open(fname, mode, encoding=None if "b" in mode else default_encoding)
    return contextlib.nullcontext(fname)


def seekable(f: IO[Any]) -> bool:
    return hasattr(f, "seekable") and f.seekable()


class LazyLoader(UserDict[str, Any]):
    """A mapping that is given locations, and gives what `loader` makes of one each time it is asked."""

    def __init__(self, loader: Callable[[Any], object]) -> None:
        super().__init__()
        self._loader = loader

    def __getitem__(self, key: str) -> object:
        return self._loader(self.data[key])
