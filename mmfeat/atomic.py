"""Writing a file so that its name never leads to a part of it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import IO

from .errors import Error, file_error


def scratch_name(path: str) -> str:
    """A unique hidden name beside `path`."""
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name[:40]}.{os.urandom(6).hex()}.tmp")


@contextlib.contextmanager
def replacing(path: str, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """Write under a unique name, and rename to `path` if the block ends well."""
    scratch = scratch_name(path)
    try:
        with open(scratch, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        os.replace(scratch, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(scratch)
        if isinstance(error, OSError) and not isinstance(error, Error):
            raise file_error(path, error, "write") from None
        raise
