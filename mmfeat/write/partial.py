"""`NAME.partial`: where output grows, held by one writer, until it takes its name."""

from __future__ import annotations

import errno
import fcntl
import os
import shutil
import stat
from typing import Any

from ..errors import FileError, UsageError, warn
from ..indexing.inputs import PARTIAL


def _hold(fd: int, path: str) -> bool:
    """Lock without waiting. False if the name has meanwhile gone to another file."""
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Where the file system has no locks, `publish` still notices an intruder.
        if error.errno in (errno.EAGAIN, errno.EACCES):
            os.close(fd)
            raise FileError(
                f"{path}: another writer is writing it now; wait, or choose another name"
            ) from None
    return _still_named(fd, path)


def _still_named(fd: int, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), os.stat(path))
    except FileNotFoundError:
        return False


def _discard_aside(path: str) -> str:
    aside = path.removesuffix(PARTIAL) + ".old" + PARTIAL
    if os.path.isdir(aside):
        shutil.rmtree(aside)
    elif os.path.exists(aside):
        os.unlink(aside)
    return aside


def _set_aside(path: str) -> None:
    """An earlier run's hours of work are kept until this run has replaced them."""
    os.rename(path, aside := _discard_aside(path))
    warn(
        f"{path}: an earlier run left it, and resume=True was not given; it is kept as {aside} until this one ends"
    )


def write_all(fd: int, pieces: list[Any], nbytes: int) -> None:
    done = os.writev(fd, pieces)
    if done < nbytes:
        rest = memoryview(b"".join(pieces))[done:]
        while rest:
            rest = rest[os.write(fd, rest) :]


class PartialFile:
    """Unbuffered, so that a killed process loses nothing that `append` returned from."""

    def __init__(self, path: str, resume: bool) -> None:
        # Kaldi's recipes spread archives over disks with symbolic links.
        self.final = os.path.realpath(path)
        self.path = self.final + PARTIAL
        mode = 0o666
        if os.path.exists(self.final):
            status = os.stat(self.final)
            if not stat.S_ISREG(status.st_mode):
                raise UsageError(f"{path}: it is not a regular file, and a writer would replace it")
            mode = status.st_mode & 0o666 | 0o600
        is_new = not os.path.exists(self.path)
        while True:
            self.fd = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, mode)
            if _hold(self.fd, self.path):
                self.size = os.fstat(self.fd).st_size
                if resume or not self.size:
                    break
                _set_aside(self.path)
            os.close(self.fd)
        if resume and is_new and os.path.exists(self.final):
            with open(self.final, "rb") as finished:
                while data := finished.read(1 << 24):
                    self.append([data], len(data))

    def has_content(self) -> bool:
        return self.size > 0

    def append(self, pieces: list[Any], nbytes: int) -> None:
        try:
            write_all(self.fd, pieces, nbytes)
        except BaseException:
            self.truncate(self.size)
            raise
        self.size += nbytes

    def truncate(self, size: int) -> None:
        os.ftruncate(self.fd, size)
        self.size = size

    def seal(self) -> None:
        os.fsync(self.fd)
        if not _still_named(self.fd, self.path) or os.fstat(self.fd).st_size != self.size:
            raise FileError(f"{self.path}: another program changed it, so {self.final} is left as it was")

    def publish(self) -> None:
        os.replace(self.path, self.final)
        _discard_aside(self.path)

    def remove(self) -> None:
        if _still_named(self.fd, self.path):
            os.unlink(self.path)

    def release(self) -> None:
        os.close(self.fd)


class PartialFolder:
    """Each file appears in it whole, and all move to the final folder at the end."""

    def __init__(self, path: str, resume: bool) -> None:
        self.final = os.path.realpath(path)
        self.path = self.final + PARTIAL
        self.continues_final = resume and not os.path.exists(self.path) and os.path.isdir(self.final)
        while True:
            os.makedirs(self.path, exist_ok=True)
            self.fd = os.open(self.path, os.O_RDONLY | os.O_NOFOLLOW)
            if _hold(self.fd, self.path):
                if resume or not self.has_content():
                    break
                _set_aside(self.path)
            os.close(self.fd)
        if os.path.isdir(self.final):
            os.fchmod(self.fd, os.stat(self.final).st_mode & 0o777 | 0o700)
        for name in os.listdir(self.path):
            if name.startswith("."):
                os.unlink(os.path.join(self.path, name))

    def has_content(self) -> bool:
        return bool(os.listdir(self.path))

    def seal(self) -> None:
        for name in os.listdir(self.path):
            with open(os.path.join(self.path, name), "rb") as file:
                os.fsync(file.fileno())

    def publish(self) -> None:
        if os.path.isdir(self.final):
            for name in os.listdir(self.path):
                os.replace(os.path.join(self.path, name), os.path.join(self.final, name))
            os.rmdir(self.path)
        else:
            os.rename(self.path, self.final)
        _discard_aside(self.path)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def release(self) -> None:
        os.close(self.fd)
