"""Reading by location, such as ``a.ark:123[0:9]``, with archives kept open from one call to the next."""

from __future__ import annotations

import os
import string
from time import monotonic
from typing import Any

from ..errors import CommandError, Error, StaleIndexError, UsageError
from ..formats.lists import split_range
from ..options import absolute, make_options
from ..storage.pipe import run_command
from ..storage.version import changed
from .archives import open_target
from .place import Place
from .pointers import SMALL_ARCHIVE, Follower

_MAX_OPEN = 4096
_JOINS_KEY = bytes(chr(byte) in string.ascii_letters + string.digits + "-_" for byte in range(256))

_open: dict[str, tuple[Any, Follower]] = {}


def _mismatch(place: Place) -> Error:
    return changed(place.source.path)


def _source(path: str, allow_pipes: bool | None) -> tuple[Any, Follower]:
    if path.endswith("|"):
        options = make_options(allow_pipes=allow_pipes)
        if not options.allow_pipes:
            raise CommandError(
                f"{path!r} is a shell command, and locations usually come from files; if you trust it, "
                "pass allow_pipes=True or set MMFEAT_ALLOW_PIPES=1"
            )
        return run_command(path[:-1].rstrip(), None), Follower(options, _JOINS_KEY)
    name = path if path.startswith("/") else f"{os.getcwd()}/{path}"
    if (known := _open.get(name)) is not None:
        try:
            if monotonic() > known[0].due:
                known[0].ahead(0, 0)
            return known
        except StaleIndexError:
            pass  # A location promises no version, so a new file is simply opened.
    if len(_open) >= _MAX_OPEN:
        _open.clear()
    options = make_options()
    known = _open[name] = open_target(absolute(name, "/"), None, options), Follower(options, _JOINS_KEY)
    return known


def kept_source(path: str) -> Any:
    """A file's source, which stays open for the next caller."""
    return _source(path, False)[0]


def place_at(location: str, key: bytes | None = None, allow_pipes: bool | None = None) -> Place:
    """Locate a record. If its `key` is known, the archive must agree, as it must with an scp."""
    bounds = None
    if location.endswith("]") and not os.path.exists(location):
        try:
            rest, bounds = split_range(os.fsencode(location))
        except ValueError as error:
            raise UsageError(f"the location {location!r} {error}") from None
        location = os.fsdecode(rest)
    path, _, digits = location.rpartition(":")
    path, offset = (path, int(digits)) if path and digits.isdecimal() else (location, 0)
    source, follower = _source(path, allow_pipes)
    offset, record, check, lead = follower.follow(
        source, key, offset, bounds, lambda: source.size >= SMALL_ARCHIVE
    )
    place = Place(source, key or os.fsencode(location), offset, *record, check, lead, _mismatch)
    if bounds is not None:
        place.restrict(bounds)
    return place
