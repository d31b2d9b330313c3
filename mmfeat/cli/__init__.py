"""The `mmfeat` command. Data goes to standard output; progress, warnings and errors to standard error."""

from __future__ import annotations

import atexit
import contextlib
import gc
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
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


@contextlib.contextmanager
def _ending_cleanly_on_kill() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _terminate))
        yield


def main(argv: Sequence[str] | None = None) -> int:
    # Looking for cycles among numba's many objects, as it loads and again on exit, takes a sixth of a second.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # Freeing so large a block raises glibc's mmap and trim thresholds, so each record reuses the last one's pages.
    np.empty(30 << 20, np.uint8)
    args = parse_arguments(sys.argv[1:] if argv is None else argv)
    try:
        with _ending_cleanly_on_kill(), warnings.catch_warnings():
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
