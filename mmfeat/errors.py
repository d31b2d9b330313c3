"""The exceptions and the warning that mmfeat raises, and their messages.

A message names an option with `option` and any other remedy with `either`, so that Python's users and the
command line's each read their own wording::

    raise UsageError(f"{path}: it exists already; pass {option('overwrite', True)} to replace it")

Both put marks into the text. Marked text is an ordinary string, to join, pickle or store. To quote an error
inside another message, or to keep it as a note, use `marked(error)`: `str(error)` has lost the marks.
"""

from __future__ import annotations

import importlib
import shlex
import warnings
from contextvars import ContextVar
from types import ModuleType
from typing import Self

from .urls import without_credentials

# No path, key or line of text holds a NUL, so users' text is never taken for a mark.
_MARK = "\0\x1f"
_FLAGS = {"keys": "key-by"}

stand_ins: dict[str, str] = {}
"""For the path of each temporary copy, what the user gave. Messages name that instead."""


def printable(text: str) -> str:
    """Escape whatever would move a terminal's cursor or break a line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def either(python: str, command_line: str) -> str:
    """A part of a message that has one wording in Python and another on the command line."""
    return f"{_MARK}{python}{_MARK}{command_line}{_MARK}"


def option(name: str, value: object = ...) -> str:
    """An option as a part of a message: ``root=`` or ``--root``, ``salvage=True`` or ``--salvage``."""
    flag = "--" + _FLAGS.get(name, name).replace("_", "-")
    if value is ...:
        return either(f"{name}=", flag)
    return either(f"{name}={value!r}", flag if value is True else f"{flag} {shlex.quote(str(value))}")


def _worded(text: str, *, for_command_line: bool) -> str:
    parts = text.split(_MARK)
    del parts[1 if for_command_line else 2 :: 3]
    return printable(without_credentials("".join(parts)))


class Message(str):
    """Marked text as one printable line in Python's wording. It keeps the marked text beside it."""

    marked: str

    def __new__(cls, text: object) -> Self:
        source = marked(text)
        for path, name in stand_ins.copy().items():  # Another thread or a finalizer may change them.
            source = source.replace(path, name)
        message = super().__new__(cls, _worded(source, for_command_line=False))
        message.marked = source
        return message

    def for_command_line(self) -> str:
        return _worded(self.marked, for_command_line=True)


def marked(subject: object) -> str:
    """The text of an error, a warning or a `Message`, with its marks."""
    text = subject.args[0] if isinstance(subject, Error | MmfeatWarning) and subject.args else subject
    return text.marked if isinstance(text, Message) else str(text)


class Error(Exception):
    """The base of every error that mmfeat raises. Its message is one printable line."""

    def __init__(self, message: object = "") -> None:
        super().__init__(Message(message))

    def __str__(self) -> str:
        return str(self.args[0])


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
        super().__init__(f"{lack}; the file looks truncated")
        self.needed = needed


def suggesting_salvage(error: TruncatedError) -> TruncatedError:
    """For whoever reads a file from its start. A line of an scp has no records before it to keep."""
    return TruncatedError(f"{marked(error)} ({option('salvage', True)} keeps the records before it)")


def file_error(path: str, error: OSError, action: str = "read") -> FileError:
    """Restate an `OSError` as one of ours, naming `path`."""
    kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
    restated = kind(f"{path}: cannot {action} it: {error.strerror or error}")
    restated.errno = error.errno
    return restated


kept_warnings: ContextVar[list[str] | None] = ContextVar("kept_warnings", default=None)
"""Where a task on an executor keeps its warnings for the caller, who may be on another machine."""


def warn(message: str) -> None:
    if (kept := kept_warnings.get()) is not None:
        kept.append(marked(message))
    else:
        warnings.warn(MmfeatWarning(Message(message)), stacklevel=2)


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say what to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"this needs {module} ({error}); install mmfeat's {extra!r} extra: "
            f'pip install ".[{extra}]" in its checkout, or pip install {module.partition(".")[0]}'
        ) from error
