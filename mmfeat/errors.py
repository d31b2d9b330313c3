"""The exceptions and the warning that mmfeat raises."""

from __future__ import annotations

import importlib
import warnings
from types import ModuleType


def printable(text: str) -> str:
    """Escape whatever would move a terminal's cursor or break a line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class Error(Exception):
    """The base of every error that mmfeat raises. Its message is one printable line."""

    def __str__(self) -> str:
        return printable(" ".join(map(str, self.args)))


class FormatError(Error, ValueError):
    """A file's content is damaged, unknown or refused."""


class TruncatedError(FormatError):
    """A file ends inside a record."""


class DuplicateKeyError(FormatError):
    """Two records have the same key."""


class StaleIndexError(Error):
    """An scp or an open store no longer matches its archive."""


class MissingKeyError(Error, KeyError):
    """No record has the key."""


class UsageError(Error, ValueError):
    """An argument cannot be used as given."""


class FileError(Error, OSError):
    """The system refused to read or write a file."""


class MissingFileError(FileError, FileNotFoundError):
    """A file does not exist."""


class CommandError(Error):
    """A shell command failed, or was not allowed to run."""


class MissingExtraError(Error, ImportError):
    """An optional dependency is not installed."""


class MmfeatWarning(UserWarning):
    """Something was skipped on request, or will be slower than it could be."""


class Damage(Exception):
    """A parser's complaint. Whoever knows the file and the key turns it into a `FormatError`."""

    error: type[FormatError] = FormatError

    def at(self, path: str, offset: int, key: str | None = None, line: int | None = None) -> FormatError:
        place = f"byte {offset}" if line is None else f"line {line} (byte {offset})"
        subject = "the record" if key is None else repr(key)
        return self.error(f"{path}: {subject} at {place} {self}")


class Truncated(Damage):
    """The bytes end inside a record. Over a pipe or a partial buffer, more may yet come."""

    error = TruncatedError

    def __init__(self, needed: int | None = None, remaining: int = 0) -> None:
        lack = "is unfinished" if needed is None else f"needs {needed} bytes, {remaining} remain"
        super().__init__(f"{lack}; the file looks truncated (salvage=True keeps the records before it)")
        self.needed = needed


def file_error(path: str, error: OSError, action: str = "read") -> FileError:
    """Restate an `OSError` as one of ours, naming `path`."""
    kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
    restated = kind(f"{path}: cannot {action} it: {error.strerror or error}")
    restated.errno = error.errno
    return restated


def warn(message: str) -> None:
    warnings.warn(printable(message), MmfeatWarning, stacklevel=2)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say what to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"this needs {module} ({error}); install mmfeat's {extra!r} extra: "
            f'pip install ".[{extra}]" in its checkout, or pip install {module.partition(".")[0]}'
        ) from error
