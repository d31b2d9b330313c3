"""From a path as a list spells it to the one file that it means."""

from __future__ import annotations

import bisect
import os
from collections.abc import Callable, Iterable, Iterator

from ..caching import cached_property
from ..errors import MissingFileError, UsageError, option
from ..options import Options, absolute
from ..storage.storages import LOCAL, Storages
from ..urls import child_of, folder_of, is_url, origin_of, unescaped


def _tails(name: str) -> Iterator[str]:
    """The path's endings, longest first."""
    path = unescaped(name).removeprefix(origin_of(name))
    parts = [part for part in path.split("/") if part not in ("", ".")]
    return ("/".join(parts[at:]) for at in range(len(parts)) if ".." not in parts[at:])


def permitted_url(url: str, listed_in: str, *, allow_remote: bool) -> str:
    """A URL that was found in data. Without permission it must be on the data's own host or bucket."""
    if not allow_remote and origin_of(url) != origin_of(listed_in):
        raise UsageError(
            f"{listed_in}: it names {url}, and a URL in a file is not followed; "
            f"if you trust the file, pass {option('allow_remote', True)} or set MMFEAT_ALLOW_REMOTE=1"
        )
    return absolute(url, "/")


class Paths:
    """Finds the files that lists name. Where a name could mean two files, or two names one, it refuses.

    Data must not make us contact a host, so every name from a list or a sidecar comes through here.
    """

    def __init__(self, options: Options, all_names: Callable[[], list[str]]) -> None:
        self._root, self._cwd, self._all_names = options.root, options.cwd, all_names
        self._allow_remote = options.allow_remote
        self.storages = Storages(options.storage_options)

    def survey(self, names: Iterable[str]) -> None:
        """Say which names are about to be found, so that few requests tell what a remote root holds."""
        if (root := self._root) and is_url(root):
            self.storages.survey({child_of(root, tail) for name in names for tail in _tails(name)})

    def _longest_tail(self, root: str, name: str) -> str | None:
        is_file = self.storages.of(root).is_file
        return next((tail for tail in _tails(name) if is_file(child_of(root, tail))), None)

    def find(self, name: str, listed_in: str) -> str:
        root = self._root
        path = self._under_root(root, name, listed_in) if root else self._as_written(name, listed_in)
        if path is None:
            raise self._missing(name, listed_in)
        return path

    def _as_written(self, name: str, listed_in: str) -> str | None:
        if is_url(name):
            return permitted_url(name, listed_in, allow_remote=self._allow_remote)
        folder = folder_of(listed_in)
        if is_url(listed_in):
            if name.startswith("/"):
                raise MissingFileError(
                    f"{listed_in}: it names {name}, and a remote list may not name a local file; "
                    f"say where its files are, as with {option('root', folder)}"
                )
            return child_of(folder, name.removeprefix(".../"))
        if name.startswith(".../"):  # CNTK's way to say that a path is from the list's folder.
            name = os.path.join(folder, name[4:])
        candidates = dict.fromkeys(absolute(name, base) for base in (self._cwd, folder))
        found = [path for path in candidates if LOCAL.look(path)]
        if len(found) > 1 and not LOCAL.is_same_file(*found):
            raise UsageError(
                f"{listed_in}: it names {name}, which could be {found[0]} or {found[1]}; "
                f"say which with {option('root', self._cwd)} or {option('root', folder)}"
            )
        return found[0] if found else None

    @cached_property
    def _names_backwards(self) -> list[str]:
        """Sorted, so that names with the same ending are neighbours."""
        return sorted({absolute(name, self._cwd)[::-1] for name in self._all_names()})

    def _under_root(self, root: str, name: str, listed_in: str) -> str | None:
        if (tail := self._longest_tail(root, name)) is None:
            return None
        if tail != os.path.normpath(name):
            names, ending, own = self._names_backwards, f"/{tail}"[::-1], absolute(name, self._cwd)
            for at in range(bisect.bisect_left(names, ending), len(names)):
                if not names[at].startswith(ending):
                    break
                if (other := names[at][::-1]) != own and self._longest_tail(root, other) == tail:
                    raise UsageError(
                        f"{listed_in}: it names {name} and {other}, and {option('root', root)} has only {tail} "
                        "for both; give a root that keeps the folders in which they differ"
                    )
        return child_of(root, tail)

    def _missing(self, name: str, listed_in: str) -> MissingFileError:
        folder = os.path.dirname(listed_in)
        bases = (folder, os.path.dirname(folder), os.path.dirname(os.path.dirname(folder)), self._cwd)
        root = next((base for base in bases if base.startswith("/") and self._longest_tail(base, name)), None)
        where = "from the working directory or the list's folder"
        if self._root:
            where = f"under {option('root', self._root)}"
        remedy = f"if the corpus has moved, pass {option('root')}"
        if root:
            remedy = f"{option('root', root)} would find one of that name"
        return MissingFileError(f"{listed_in}: it names {name}, which does not exist {where}; {remedy}")
