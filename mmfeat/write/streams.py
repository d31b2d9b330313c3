"""Outputs that are written to and never replaced: standard output, commands, pipes and devices."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from typing import IO

from ..specifiers import STANDARD_STREAM
from ..storage.pipe import command_pipe

_DESCRIPTOR = re.compile(r"(?:/dev|/proc/(?P<process>\d+)(?:/task/\d+)?)/fd/(?P<number>\d+)")
_MAX_LINKS = 40


def _descriptor_named(path: str) -> re.Match[str] | None:
    """Whether a path such as /dev/stdout leads to a descriptor, which may well be that of a regular file."""
    for _ in range(_MAX_LINKS):
        folder, name = os.path.split(path)
        path = os.path.join(os.path.realpath(folder), name)
        if (found := _DESCRIPTOR.fullmatch(path)) or not os.path.islink(path):
            return found
        path = os.path.join(os.path.dirname(path), os.readlink(path))
    return None


def is_stream(location: str) -> bool:
    if location == STANDARD_STREAM or location.startswith("|") or _descriptor_named(location):
        return True
    return os.path.exists(location) and not (os.path.isfile(location) or os.path.isdir(location))


@contextlib.contextmanager
def open_stream(location: str) -> Iterator[IO[bytes]]:
    """A buffered file. The block's end waits for a command, whose failure is an error."""
    if location == STANDARD_STREAM:
        sys.stdout.flush()
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    elif location.startswith("|"):
        with command_pipe(location[1:], "wb") as pipe:
            yield pipe
            pipe.flush()
    else:
        named = _descriptor_named(location)
        if named and named["process"] in (None, str(os.getpid())):
            # Opening the name again would not share the descriptor's position.
            fd = os.dup(int(named["number"]))
        else:
            fd = os.open(location, os.O_WRONLY | os.O_APPEND)
        with open(fd, "wb") as file:
            yield file
