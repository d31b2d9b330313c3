"""`NAME.partial`: where output grows, held by one writer, until it takes its name.

    NAME.partial            the latest run
    NAME.origin.partial     what that run does with the finished NAME; absent if there was none when it began
    NAME.old.partial        an earlier run that was not resumed; then .old2, .old3, each with its own origin
    NAME.kept.partial       what a resumed run replaced with fewer records; then .kept2, .kept3

Every step leaves these in a state from which the next writer loses nothing.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import io
import itertools
import json
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from ..atomic import accesses_of, create, replacing, share_like
from ..errors import FileError, UsageError, either, warn
from ..indexing.inputs import PARTIAL
from ..storage.version import version_of
from .appending import Appender

_COPY_STEP = 1 << 24
_PAGE = 1 << 12


class Origin(NamedTuple):
    """What a run does with the finished output, and the size and digest that this had when the run began."""

    action: Literal["replaces", "copying", "continues"]
    size: int = 0
    digest: int = 0


def _origin_path(partial: str) -> str:
    return partial.removesuffix(PARTIAL) + ".origin" + PARTIAL


def _read_origin(partial: str) -> Origin | None:
    try:
        with open(_origin_path(partial), "rb") as file:
            return Origin(**json.load(file))
    except (FileNotFoundError, ValueError, TypeError):
        return None


def _delete(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def remove_partial_of(final: str) -> None:
    """For an output that nobody will resume, whose writer may have been killed."""
    for path in final + PARTIAL, _origin_path(final + PARTIAL):
        with contextlib.suppress(OSError):
            _delete(path)


def _move_origin(partial: str, to: str) -> None:
    try:
        os.replace(_origin_path(partial), _origin_path(to))
    except FileNotFoundError:
        _delete(_origin_path(to))


def _numbered(final: str, word: str) -> Iterator[str]:
    return (f"{final}.{word}{number if number > 1 else ''}{PARTIAL}" for number in itertools.count(1))


def free_name(final: str, word: str) -> str:
    return next(itertools.filterfalse(os.path.lexists, _numbered(final, word)))


class Partial(ABC):
    """What a partial file and a partial folder share: the lock, and the rules that keep earlier work."""

    def __init__(self, path: str) -> None:
        self.fd = -1
        # Kaldi's recipes spread archives over disks with symbolic links.
        self.final = os.path.realpath(path)
        self.path = self.final + PARTIAL
        self.origin: Origin | None = None
        self.kept: list[str] = []
        self._is_resumed = False

    @abstractmethod
    def _open(self) -> int:
        """Open the partial, making it if need be."""

    @abstractmethod
    def has_content(self) -> bool: ...

    @abstractmethod
    def _clear(self) -> None: ...

    @abstractmethod
    def _check_origin(self) -> None:
        """Make sure that finishing this earlier run would destroy no later work."""

    @abstractmethod
    def _continue_final(self, load: Callable[[], int]) -> None:
        """Begin a run that adds to the finished output."""

    @abstractmethod
    def _take_name(self, has_more_records: Callable[[str], bool]) -> None: ...

    def _is_named(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self.fd), os.stat(self.path))
        except FileNotFoundError:
            return False

    def _take(self) -> None:
        """Open and lock whatever has the name now, without waiting."""
        while self.fd < 0 or not self._is_named():
            self.release()
            self.fd = self._open()
            try:
                fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                # Where the file system has no locks, `seal` still notices an intruder.
                if error.errno in (errno.EAGAIN, errno.EACCES):
                    self.release()
                    raise FileError(
                        f"{self.path}: another writer is writing it now; wait, or choose another name"
                    ) from None
        self.origin = _read_origin(self.path)

    def release(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    def __del__(self) -> None:
        self.release()

    def _record(self, origin: Origin | None) -> None:
        if origin is None:
            _delete(_origin_path(self.path))
        else:
            with replacing(_origin_path(self.path), [self.path]) as file:
                file.write(json.dumps(origin._asdict()).encode())
                file.flush()
                os.fsync(file.fileno())
        self.origin = origin

    def _origin_now(self, action: Literal["replaces", "copying", "continues"]) -> Origin | None:
        if os.path.isfile(self.final):
            version = version_of(self.final)
            return Origin(action, version.size, version.digest)
        return Origin(action) if os.path.exists(self.final) else None

    @property
    def action(self) -> str | None:
        return self.origin.action if self.origin else None

    def _holds_work(self) -> bool:
        return self.action != "copying" and self.has_content()

    def _earlier_runs(self) -> list[str]:
        return list(itertools.takewhile(os.path.lexists, _numbered(self.final, "old")))

    def begin(self) -> None:
        """Begin a run that replaces the output. Earlier runs are kept until it has."""
        self._take()
        aside = free_name(self.final, "old") if self._holds_work() else None
        if aside:
            os.rename(self.path, aside)
            _move_origin(self.path, aside)
            self._take()
        self._clear()
        self._record(self._origin_now("replaces"))
        if aside:
            unasked = either(", and resume=True was not given", "")
            warn(f"{self.path}: an earlier run left it{unasked}; it is kept as {aside} until this one ends")

    def resume(self, load: Callable[[], int]) -> None:
        """Go on with the latest run that wrote a record, or else with the finished output.

        `load` takes up the whole records that the partial holds, and counts them.
        """
        while True:
            self._take()
            if self._holds_work():
                self._check_origin()
                if self.action == "copying":
                    break
                if load():
                    self._is_resumed = True
                    return
            self._clear()
            if not (earlier := self._earlier_runs()):
                break
            _move_origin(earlier[-1], self.path)
            os.rename(earlier[-1], self.path)
        self._clear()
        self._record(None)
        if os.path.exists(self.final):
            self._continue_final(load)

    def seal(self) -> None:
        if not self._is_named():
            raise FileError(f"{self.path}: another program changed it, so {self.final} is left as it was")

    def publish(self, has_more_records: Callable[[str], bool]) -> None:
        """Give a sealed partial its name.

        A run that was resumed may have begun by mistake, so it keeps whatever `has_more_records` than it has.
        """
        for earlier in reversed(self._earlier_runs()):
            _delete(_origin_path(earlier))
            if self._is_resumed and has_more_records(earlier):
                self.kept.append(free_name(self.final, "kept"))
                os.rename(earlier, self.kept[-1])
            else:
                _delete(earlier)
        self._take_name(has_more_records)

    def abandon(self, *, keep: bool) -> None:
        """Let go, and leave the partial only if it is to be kept and holds work."""
        try:
            if self.fd >= 0 and self._is_named() and not (keep and self._holds_work()):
                self._clear()
                self._record(None)
                _delete(self.path)
        finally:
            self.release()


class PartialFile(Partial):
    """Grows by unbuffered appends. To continue a finished file, it begins as a copy of it."""

    appender: Appender

    def _open(self) -> int:
        flags = os.O_RDWR | os.O_APPEND | os.O_NOFOLLOW
        while True:
            with contextlib.suppress(FileExistsError):
                return create(self.path, accesses_of([self.final]), flags)
            with contextlib.suppress(FileNotFoundError):
                return os.open(self.path, flags)

    def _take(self) -> None:
        super()._take()
        file = io.FileIO(self.fd, "w", closefd=False)
        self.appender = Appender(file, os.fstat(self.fd).st_size, will_be_synced=True)

    def release(self) -> None:
        if hasattr(self, "appender"):
            self.appender.file.close()
        super().release()

    def has_content(self) -> bool:
        return os.fstat(self.fd).st_size > 0

    def truncate(self, size: int) -> None:
        if os.fstat(self.fd).st_size != size:
            os.ftruncate(self.fd, size)
        self.appender.size = size

    def _clear(self) -> None:
        self.truncate(0)

    @property
    def inherited(self) -> int:
        """How many of the first bytes came from the finished file, and so cannot be torn."""
        return self.origin.size if self.origin and self.action != "replaces" else 0

    def _is_cut_copy(self) -> bool:
        """Version 0.1.0 recorded no origin, and could stop at any page while it copied the finished file."""
        if not _PAGE <= self.appender.size < os.path.getsize(self.final):
            return False
        with open(self.path, "rb") as ours, open(self.final, "rb") as finished:
            return all(data == finished.read(len(data)) for data in iter(lambda: ours.read(_COPY_STEP), b""))

    def _check_origin(self) -> None:
        if (now := self._origin_now("replaces")) is None:
            return
        if self.origin is not None:
            is_overtaken = (now.size, now.digest) != (self.origin.size, self.origin.digest)
        elif self._is_cut_copy():
            self._record(now._replace(action="copying"))
            return
        else:
            is_overtaken = os.stat(self.final).st_mtime_ns > os.fstat(self.fd).st_mtime_ns
        if is_overtaken:
            raise UsageError(
                f"{self.final}: it was written after the run that left {self.path} began, so resuming that run "
                "would destroy it; remove or rename whichever of the two is not wanted"
            )
        if self.origin is None:
            self._record(now)

    def _continue_final(self, load: Callable[[], int]) -> None:
        self._record(self._origin_now("copying"))
        with open(self.final, "rb") as finished:
            while data := finished.read(_COPY_STEP):
                self.appender.append([data], len(data))
        load()
        os.fsync(self.fd)
        self._record(self.origin and self.origin._replace(action="continues"))

    def seal(self) -> None:
        os.fsync(self.fd)
        super().seal()
        if os.fstat(self.fd).st_size != self.appender.size:
            raise FileError(f"{self.path}: another program changed it, so {self.final} is left as it was")

    def _take_name(self, has_more_records: Callable[[str], bool]) -> None:
        share_like(self.fd, accesses_of([self.final]))
        if self._is_resumed and self.action == "replaces" and has_more_records(self.final):
            self.kept.append(free_name(self.final, "kept"))
            try:
                os.link(self.final, self.kept[-1])
            except OSError:  # The file system has no hard links.
                os.rename(self.final, self.kept[-1])
        self._record(None)
        os.replace(self.path, self.final)


def files_in(folder: str) -> Iterator[str]:
    """The paths, from `folder`, of the files at any depth that are not hidden."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        prefix = os.path.join(parent, "")[len(os.path.join(folder, "")) :]
        yield from (prefix + name for name in names if not name.startswith("."))


class PartialFolder(Partial):
    """Each file appears in it whole, and all move to the final folder at the end, which keeps its other files."""

    def _open(self) -> int:
        models = accesses_of([self.final])
        os.makedirs(self.path, 0o700 if models else 0o777, exist_ok=True)
        fd = os.open(self.path, os.O_RDONLY | os.O_NOFOLLOW | os.O_DIRECTORY)
        share_like(fd, models, folder=True)
        return fd

    def has_content(self) -> bool:
        return any(files_in(self.path))

    def _clear(self) -> None:
        for name in os.listdir(self.path):
            _delete(os.path.join(self.path, name))

    def _check_origin(self) -> None:
        # Nothing is deleted from the final folder, so only the scraps of a killed run need care.
        for parent, _, names in os.walk(self.path):
            for name in names:
                if name.startswith("."):
                    os.unlink(os.path.join(parent, name))

    def _continue_final(self, load: Callable[[], int]) -> None:
        self._record(Origin("continues"))
        load()

    def seal(self) -> None:
        super().seal()
        for name in files_in(self.path):
            with open(os.path.join(self.path, name), "rb") as file:
                os.fsync(file.fileno())

    def _take_name(self, has_more_records: Callable[[str], bool]) -> None:
        if not os.path.isdir(self.final):
            self._record(None)
            os.rename(self.path, self.final)
            return
        # If the moving is cut short, the files that have moved still count as done.
        self._record(Origin("continues"))
        for name in files_in(self.path):
            if "/" in name:
                os.makedirs(os.path.dirname(os.path.join(self.final, name)), exist_ok=True)
            os.replace(os.path.join(self.path, name), os.path.join(self.final, name))
        self._record(None)
        _delete(self.path)
