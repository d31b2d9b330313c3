"""From a path as a list spells it to the one file that it means."""

from __future__ import annotations

import bisect
import functools
import os
from collections.abc import Callable, Iterator

from ..errors import MissingFileError, UsageError, option
from ..options import Options, absolute


def _tails(name: str) -> Iterator[str]:
    """The path's endings, longest first."""
    parts = [part for part in name.split("/") if part not in ("", ".")]
    return ("/".join(parts[at:]) for at in range(len(parts)) if ".." not in parts[at:])


def _longest_tail(root: str, name: str) -> str | None:
    return next((tail for tail in _tails(name) if os.path.isfile(os.path.join(root, tail))), None)


class Paths:
    """Finds the files that lists name. Where a name could mean two files, or two names one, it refuses."""

    def __init__(self, options: Options, all_names: Callable[[], list[str]]) -> None:
        self._root, self._cwd, self._all_names = options.root, options.cwd, all_names

    def find(self, name: str, listed_in: str) -> str:
        path = (
            self._under_root(self._root, name, listed_in) if self._root else self._as_written(name, listed_in)
        )
        if path is None:
            raise self._missing(name, listed_in)
        return path

    def _as_written(self, name: str, listed_in: str) -> str | None:
        folder = os.path.dirname(listed_in)
        if name.startswith(".../"):  # CNTK's way to say that a path is from the list's folder.
            name = os.path.join(folder, name[4:])
        candidates = dict.fromkeys(absolute(name, base) for base in (self._cwd, folder))
        found = list(filter(os.path.exists, candidates))
        if len(found) > 1 and not os.path.samefile(*found):
            raise UsageError(
                f"{listed_in}: it names {name}, which could be {found[0]} or {found[1]}; "
                f"say which with {option('root', self._cwd)} or {option('root', folder)}"
            )
        return found[0] if found else None

    @functools.cached_property
    def _names_backwards(self) -> list[str]:
        """Sorted, so that names with the same ending are neighbours."""
        return sorted({absolute(name, self._cwd)[::-1] for name in self._all_names()})

    def _under_root(self, root: str, name: str, listed_in: str) -> str | None:
        if (tail := _longest_tail(root, name)) is None:
            return None
        if tail != os.path.normpath(name):
            names, ending, own = self._names_backwards, f"/{tail}"[::-1], absolute(name, self._cwd)
            for at in range(bisect.bisect_left(names, ending), len(names)):
                if not names[at].startswith(ending):
                    break
                if (other := names[at][::-1]) != own and _longest_tail(root, other) == tail:
                    raise UsageError(
                        f"{listed_in}: it names {name} and {other}, and {option('root', root)} has only {tail} "
                        "for both; give a root that keeps the folders in which they differ"
                    )
        return os.path.join(root, tail)

    def _missing(self, name: str, listed_in: str) -> MissingFileError:
        folder = os.path.dirname(listed_in)
        bases = (folder, os.path.dirname(folder), os.path.dirname(os.path.dirname(folder)), self._cwd)
        root = next((base for base in bases if _longest_tail(base, name)), None)
        where = (
            f"under {option('root', self._root)}"
            if self._root
            else "from the working directory or the list's folder"
        )
        remedy = (
            f"{option('root', root)} would find one of that name"
            if root
            else f"if the corpus has moved, pass {option('root')}"
        )
        return MissingFileError(f"{listed_in}: it names {name}, which does not exist {where}; {remedy}")
