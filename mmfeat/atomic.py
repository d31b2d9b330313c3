"""Writing a file so that its name never leads to a part of it, and nobody new can read it."""

from __future__ import annotations

import contextlib
import errno
import io
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .errors import Error, file_error

_ACL = "system.posix_acl_access"
_HAS_ACLS = hasattr(os, "getxattr")
# The kernel takes a megabyte at a time an eighth faster than it takes single records.
_BUFFER = 1 << 20


class Access(NamedTuple):
    """Who may use a file."""

    owner: int
    group: int
    mode: int
    acl: bytes | None = None


def access_of(file: str | os.stat_result) -> Access | None:
    """None if there is no such file. Only a path shows an access control list."""
    try:
        status = os.stat(file) if isinstance(file, str) else file
    except (FileNotFoundError, NotADirectoryError):
        return None
    acl = None
    if isinstance(file, str) and _HAS_ACLS:
        with contextlib.suppress(OSError):
            acl = os.getxattr(file, _ACL)
    return Access(status.st_uid, status.st_gid, status.st_mode & 0o777, acl)


def accesses_of(files: Iterable[str | os.stat_result]) -> set[Access]:
    return {access for access in map(access_of, files) if access is not None}


def _set_acl(fd: int, acl: bytes | None) -> bool:
    """Give the file this list in place of any that it inherited from its folder. False if that fails."""
    try:
        if acl is not None:
            os.setxattr(fd, _ACL, acl)
        elif _HAS_ACLS:
            os.removexattr(fd, _ACL)
    except OSError as error:
        return acl is None and error.errno in (errno.ENODATA, errno.ENOTSUP, errno.ENOSYS)
    return True


def share_like(fd: int, models: set[Access], *, folder: bool = False) -> None:
    """Open up a new file or folder, made private, to those whom every model admits."""
    if not models:
        return
    # The group to keep is that of the model which depends on its group most.
    first = min(models, key=lambda model: (model.mode & 0o007, model.group, model.mode))
    status = os.fstat(fd)
    if status.st_uid != first.owner and all(model.owner == first.owner for model in models):
        with contextlib.suppress(OSError):  # Only root may give a file away.
            os.fchown(fd, first.owner, -1)
    if status.st_gid != first.group:
        with contextlib.suppress(OSError):
            os.fchown(fd, -1, first.group)
        status = os.fstat(fd)
    alike = all((model.group, model.acl) == (status.st_gid, first.acl) for model in models)
    acl = first.acl if alike else None
    has_acl = _set_acl(fd, acl)
    mode = 0o777 if folder else 0o666
    for model in models:
        if model.acl != acl or not has_acl:
            mode &= 0o700  # A list can shut out anyone.
        elif model.group == status.st_gid:
            mode &= model.mode
        else:
            # Anybody may be in the model's group or outside it, so they get only what both get.
            mode &= 0o700 | (model.mode >> 3 & model.mode & 0o7) * 0o011
    with contextlib.suppress(OSError):  # Some file systems have no modes.
        os.fchmod(fd, mode | (0o700 | status.st_mode & 0o2000 if folder else 0o600))


def create(path: str, models: set[Access], flags: int = os.O_RDWR) -> int:
    """Make a file and give its descriptor. With no models, the umask decides who may read it."""
    fd = os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o600 if models else 0o666)
    try:
        share_like(fd, models)
    except BaseException:
        os.close(fd)
        raise
    return fd


@contextlib.contextmanager
def writing_errors(path: str) -> Iterator[None]:
    """Restate the system's refusals in the block as failures to write `path`."""
    try:
        yield
    except OSError as error:
        raise error if isinstance(error, Error) else file_error(path, error, "write") from None


def scratch_name(path: str) -> str:
    """A unique hidden name beside `path`."""
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name[:40]}.{os.urandom(6).hex()}.tmp")


class NewFile(io.BufferedWriter):
    """A file that `replacing` is writing. Its descriptor can also be read and mapped."""

    published = False
    """After the block, whether the file took its name."""


def _name_if_free(scratch: str, path: str) -> bool:
    try:
        os.link(scratch, path)
    except FileExistsError:
        # NFS may report this of a link that it has just made, if it had to send the request again.
        return os.path.samestat(os.lstat(scratch), os.lstat(path))
    except OSError:  # The file system has no hard links.
        if os.path.lexists(path):
            return False
        os.rename(scratch, path)
    return True


@contextlib.contextmanager
def replacing(
    path: str, like: Iterable[str | os.stat_result] | None = None, *, if_absent: bool = False
) -> Iterator[NewFile]:
    """Write under a unique name, and give the file the name `path` if the block ends well.

    Parameters
    ----------
    like
        Files, by path or status, whose group the new one keeps if it can. It is at no moment more readable than
        any of them. By default this is the file that it replaces.
    if_absent
        Leave a file that has the name already, and discard the new one. Its `published` tells which happened.
    """
    scratch, is_renamed = scratch_name(path), False
    try:
        with writing_errors(path):
            models = accesses_of([path] if like is None else like)
            with NewFile(
                io.FileIO(scratch, "w", opener=lambda name, _: create(name, models)), _BUFFER
            ) as file:
                yield file
            if if_absent:
                file.published = _name_if_free(scratch, path)
            else:
                os.replace(scratch, path)
                file.published = is_renamed = True
    finally:
        if not is_renamed:
            with contextlib.suppress(OSError):
                os.unlink(scratch)
