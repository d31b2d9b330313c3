"""The `mmfeat` command. Data goes to standard output; progress, warnings and errors to standard error."""

from __future__ import annotations

import atexit
import gc
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import Error, Message
from .arguments import parse_arguments


def _say(level: str, message: object) -> None:
    print(f"mmfeat: {level}: {Message(message).for_command_line()}", file=sys.stderr)


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    _say("warning", message)


def _terminate(number: int, _frame: object) -> None:
    """End as on Ctrl-C, which leaves no unfinished output. The workers go first, or they would write more."""
    if processes := sys.modules.get("multiprocessing"):
        for worker in processes.active_children():
            worker.kill()
            worker.join()
    sys.exit(128 + number)


def main(argv: Sequence[str] | None = None) -> int:
    # Looking for cycles among numba's many objects, as it loads and again on exit, takes a sixth of a second.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # Once it has freed so large a block, glibc keeps the memory of each record for the next.
    np.empty(30 << 20, np.uint8)
    args = parse_arguments(sys.argv[1:] if argv is None else argv)
    earlier_handler = signal.signal(signal.SIGTERM, _terminate)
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
    finally:
        signal.signal(signal.SIGTERM, earlier_handler)
    return status
