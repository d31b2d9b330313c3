"""Kaldi's extended file names and specifiers, as kaldiio presents them."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from typing import Any, Self

from .. import specifiers
from ..errors import UsageError, file_error
from ..storage.pipe import command_pipe


def check_endian(endian: str) -> None:
    if endian != "<":
        raise UsageError(f"endian={endian!r} is not supported: Kaldi's archives are little-endian")


def parse_specifier(specifier: str) -> dict[str, Any]:
    """``ark,t,scp:a.ark,a.scp`` as `{"ark": "a.ark", "scp": "a.scp", "t": True, ...}`."""
    parsed = specifiers.parse_specifier(specifier)
    if parsed.table is None:
        raise UsageError(
            f"{specifier!r} is not a specifier such as ark:a.ark, scp:a.scp or ark,scp:a.ark,a.scp"
        )
    return {
        "ark": parsed.location if parsed.table == "ark" else None,
        "scp": parsed.location if parsed.table == "scp" else parsed.scp,
        "t": parsed.text,
        "o": parsed.once,
        "p": parsed.permissive,
        "f": parsed.flush,
        "s": parsed.sorted,
        "cs": parsed.called_sorted,
    }


class _Held:
    """A file that `close` lets go of in the way that suits it: waiting for a command, or not at all."""

    def __init__(self, file: Any, stack: contextlib.ExitStack) -> None:
        self._file, self._stack = file, stack

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __iter__(self) -> Any:
        return iter(self._file)

    def __enter__(self) -> Self:
        return self._file

    def __exit__(self, *raised: Any) -> None:
        self._stack.__exit__(*raised)

    def close(self) -> None:
        self._stack.close()


def open_like_kaldi(name: Any, mode: str = "r") -> Any:
    """Open a path, ``-``, ``command |``, ``| command`` or an open file. A command that fails raises on close."""
    stack = contextlib.ExitStack()
    text = name.strip() if isinstance(name, str) else ""
    if not isinstance(name, str | os.PathLike):
        return _Held(name, stack)
    if text == "-":
        standard = sys.stdin if "r" in mode else sys.stdout
        return _Held(standard.buffer if "b" in mode else standard, stack)
    if text.endswith("|") if "r" in mode else text.startswith("|"):
        pipe: Any = stack.enter_context(command_pipe(text.strip("|"), "rb" if "r" in mode else "wb"))
        return _Held(pipe if "b" in mode else io.TextIOWrapper(pipe, "utf-8", write_through=True), stack)
    try:
        return open(name, mode, encoding=None if "b" in mode else "utf-8")
    except OSError as error:
        raise file_error(os.fspath(name), error, "open") from None
