"""Putting files into the page cache, in small pages, and taking them out."""

from __future__ import annotations

import os
from pathlib import Path

from .folders import SCRATCH


def _marker(path: str | Path) -> Path:
    """It exists once this run has cached this version of the file. A file, as each row has its own process."""
    status = os.stat(path)
    return SCRATCH / f"cached-{status.st_ino}-{status.st_mtime_ns}"


def evict(*paths: str | Path) -> None:
    """Pages that some process has mapped stay, so close stores first."""
    for path in paths:
        with open(path, "rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        _marker(path).unlink(missing_ok=True)


def cache(*paths: str | Path) -> None:
    """Cache the files as shuffled reads leave them. Read-ahead would make large pages, which are cheaper to map."""
    buffer = bytearray(4 << 20)
    for path in paths:
        if not _marker(path).exists():
            evict(path)
        with open(path, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            while file.readinto(buffer):
                pass
        _marker(path).touch()


def bytes_fetched() -> int:
    """How much this process has had read from the disk."""
    return int(Path("/proc/self/io").read_text().split("\nread_bytes:")[1].split()[0])
