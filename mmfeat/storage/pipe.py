"""Bytes that arrive once and in order: file objects, standard input and shell commands."""

from __future__ import annotations

import contextlib
import io
import signal
import sys
import zlib
from collections.abc import Iterator
from gzip import BadGzipFile
from typing import IO, Any

import numpy as np

from ..errors import CommandError, Error, FileError, FormatError, file_error
from .source import Cursor, MemorySource, Source, Window

UNKNOWN_SIZE = 1 << 62
# A damaged size in a header must not make us buffer the rest of a terabyte.
MAX_STREAMED_RECORD = 8 << 30
_READ = 1 << 18
_NEXT_HEADER = 256


class PipeSource(Source):
    """Forgets everything before the latest window. Its size is known once the end has been seen."""

    is_pipe = True
    first_read = 1

    def __init__(self, path: str, file: Any) -> None:
        self.path = path
        self.size = UNKNOWN_SIZE
        self.can_take = isinstance(file, io.FileIO | io.BufferedReader | io.BytesIO | Cursor)
        # read1 returns what has arrived rather than wait for a full buffer.
        self._read = getattr(file, "read1", file.read)
        self._read_into = getattr(file, "readinto1", getattr(file, "readinto", None))
        self._buffer = b""
        self._base = self._keep = 0
        self._failure: FormatError | None = None

    def ahead(self, start: int, nbytes: int) -> Window:
        self._keep = start
        self.holds(start + nbytes)
        return self._buffer, self._base

    def peek(self, start: int, nbytes: int) -> bytes:
        # A look past a whole record must not lose it. The read that needs those bytes will fail.
        try:
            self.holds(start + nbytes)
        except FormatError as error:
            if error is not self._failure:
                raise
        return self._buffer[start - self._base : start - self._base + nbytes]

    def holds(self, stop: int) -> bool:
        end = self._base + len(self._buffer)
        if end < stop and end < self.size:
            if stop - self._keep > MAX_STREAMED_RECORD:
                raise FormatError(
                    f"{self.path}: the record at byte {self._keep} claims {stop - self._keep} bytes, and a "
                    f"streamed record may have {MAX_STREAMED_RECORD}; if it is real, use mmfeat.open"
                )
            pieces = [self._buffer[self._keep - self._base :]]
            self._base = min(self._keep, end)
            try:
                while end < stop:
                    wanted = max(_READ, min(stop - end + _NEXT_HEADER, 1 << 24))
                    pieces.append(self._receive(self._read, wanted, end))
                    end += len(pieces[-1])
                    if not pieces[-1]:
                        self.size = end
                        break
            finally:
                self._buffer = b"".join(pieces)
        return stop <= end

    def take(self, start: int, nbytes: int, padding: int) -> tuple[np.ndarray | None, Window]:
        """The bytes from `start`, which has arrived, read straight into a new array after its `padding`.

        The array is None if they end first. The window has what little came after them, such as a header.
        """
        array = np.empty(padding + nbytes + _NEXT_HEADER, np.uint8)
        out, held = array.data[padding:], self._buffer[start - self._base : start - self._base + nbytes]
        done = len(held)
        out[:done] = held
        if done < nbytes:
            while done < nbytes:
                if not (arrived := self._receive(self._read_into, out[done:], start + done)):
                    self.size = start + done
                    return None, (b"", self.size)
                done += arrived
            self._buffer, self._base = out[nbytes:done].tobytes(), start + nbytes
        return array, (self._buffer, self._base)

    def _receive(self, read: Any, wanted: Any, at: int) -> Any:
        if self._failure is not None:
            raise self._failure
        try:
            return read(wanted)
        except (EOFError, zlib.error, BadGzipFile) as error:
            self._failure = FormatError(f"{self.path}: the gzip stream is damaged after byte {at}: {error}")
            raise self._failure from None
        except Error:
            raise
        except OSError as error:
            raise file_error(self.path, error) from None

    def window(self, start: int, stop: int) -> Window:
        if not self.holds(stop):
            raise self.overrun(stop)
        return self._buffer, self._base

    def read(self, start: int, stop: int) -> bytes:
        buffer, base = self.window(start, stop)
        return buffer[start - base : stop - base]


@contextlib.contextmanager
def command_pipe(command: str, mode: str = "rb", cwd: str | None = None) -> Iterator[IO[bytes]]:
    """Run a shell command and give its output (or, to write, its input). Its failure is an error."""
    import shutil
    import subprocess

    # With plain sh, `gunzip -c missing.gz | copy-feats ...` would succeed with an empty table.
    bash = shutil.which("bash")
    shell = [bash, "-o", "pipefail", "-c"] if bash else ["/bin/sh", "-c"]
    end: dict[str, Any] = {"stdout" if mode == "rb" else "stdin": subprocess.PIPE}
    process = subprocess.Popen([*shell, command], cwd=cwd, **end)
    pipe: Any = process.stdout or process.stdin

    def finish() -> None:
        with contextlib.suppress(BrokenPipeError):
            pipe.close()
        # An early stage that dies of a closed pipe, as before `head`, has not failed.
        if process.wait() not in (0, 128 + signal.SIGPIPE, -signal.SIGPIPE):
            raise CommandError(f"the command {command!r} failed with status {process.returncode}")

    try:
        yield pipe
    except (FormatError, BrokenPipeError):
        finish()  # The command's failure is the better explanation.
        raise
    except BaseException:
        process.kill()
        with contextlib.suppress(CommandError):
            finish()
        raise
    finish()


def run_command(command: str, cwd: str | None) -> MemorySource:
    with command_pipe(command, cwd=cwd) as output:
        return MemorySource(f"{command} |", output.read())


def open_pipe(path: str) -> IO[bytes]:
    """Open a FIFO or a device."""
    try:
        return open(path, "rb", buffering=0)
    except OSError as error:
        raise file_error(path, error) from None


def standard_input() -> IO[bytes]:
    if sys.stdin is None:
        raise FileError("standard input: it is closed")
    return sys.stdin.buffer
