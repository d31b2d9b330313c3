"""The `mmfeat` command. Data goes to standard output; progress, warnings and errors to standard error."""

from __future__ import annotations

import atexit
import contextlib
import errno
import gc
import os
import select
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


def _point_at_nothing(fd: int, flags: int) -> None:
    if (null := os.open(os.devnull, flags)) != fd:
        os.dup2(null, fd)
        os.close(null)


def _stand_in_for_closed_outputs() -> None:
    """No file may take their descriptors. Writing data still fails, and messages are dropped."""
    for name, fd, flags in ("stdout", 1, os.O_RDONLY), ("stderr", 2, os.O_WRONLY):
        if getattr(sys, name) is None:
            _point_at_nothing(fd, flags)
            setattr(sys, name, os.fdopen(fd, "w", errors="backslashreplace", closefd=False))


def _is_reader_gone(error: Exception) -> bool:
    """Whether it is standard output that broke, by whatever name, and not the pipe to some command."""
    poll = select.poll()
    poll.register(1, 0)  # Errors are reported unasked.
    is_broken = isinstance(error, OSError) and error.errno == errno.EPIPE
    return isinstance(error, BrokenPipeError) or (is_broken and bool(poll.poll(0)))


def main(argv: Sequence[str] | None = None) -> int:
    # Looking for cycles among numba's many objects, as it loads and again on exit, takes a sixth of a second.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # Freeing so large a block raises glibc's mmap and trim thresholds, so each record reuses the last one's pages.
    np.empty(30 << 20, np.uint8)
    _stand_in_for_closed_outputs()
    try:
        args = parse_arguments(sys.argv[1:] if argv is None else argv)
        with _ending_cleanly_on_kill(), warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status = args.run(args) or 0
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (Error, OSError, MemoryError) as error:
        if _is_reader_gone(error):
            return 128 + signal.SIGPIPE
        _say("error", error)
        return 1
    finally:
        try:
            sys.stdout.flush()
        except OSError:
            _point_at_nothing(sys.stdout.fileno(), os.O_WRONLY)  # Python flushes once more on exit.
    return status
