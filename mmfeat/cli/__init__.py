"""The `mmfeat` command. Data goes to standard output; progress, warnings and errors to standard error."""

from __future__ import annotations

import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from ..errors import Error, printable
from .arguments import make_parser

# The library's messages name Python's options; here they are flags.
_OPTION = re.compile(
    r"(?<=[ (])(salvage|renamed|allow_pipes|overwrite|duplicates|format|keys|root|raw|column|scp|compress|text|"
    r"suffix|by|split)=(True|'[^']*'|\(dtype, width\))?"
)


def _as_flag(found: re.Match[str]) -> str:
    name, value = {"keys": "key-by"}.get(found[1], found[1]), found[2] or ""
    value = {"True": "", "(dtype, width)": "DTYPE,WIDTH"}.get(value, value)
    return f"--{name.replace('_', '-')} {value}".rstrip()


def _say(level: str, message: object) -> None:
    print(f"mmfeat: {level}: {_OPTION.sub(_as_flag, printable(str(message)))}", file=sys.stderr)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    _say("warning", message)


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status = args.run(args) or 0
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more on exit.
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (Error, OSError, MemoryError) as error:
        _say("error", error)
        return 1
    return status
