"""Reading by location, such as ``a.ark:123[0:9]``, as Lhotse's manifests and kaldiio's `load_mat` do."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import TypeVar

from .errors import StaleIndexError, UsageError
from .formats.listing import encode_key
from .formats.lists import split_range
from .indexing.archives import open_target
from .indexing.index import forbidden_command
from .indexing.paths import permitted_url
from .indexing.scp import Judge
from .options import absolute, make_options
from .record import Readable
from .storage.pipe import run_command
from .storage.pool import MAX_OPEN
from .storage.source import Source
from .storage.storages import LOCAL
from .transforms.ranges import with_range
from .urls import is_url

Result = TypeVar("Result")


@functools.lru_cache(MAX_OPEN)
def _judge_of(path: str) -> Judge:
    options = make_options()
    return Judge(open_target(absolute(path, "/"), None, options), options)


def _with_judge(path: str, use: Callable[[Judge], Result]) -> Result:
    if not path.startswith("/"):
        if is_url(path):  # It is opened afresh each time, since only a request would show a new version.
            options = make_options()
            url = permitted_url(path, "a location", allow_remote=options.allow_remote)
            return use(Judge(open_target(url, None, options), options))
        path = f"{os.getcwd()}/{path}"
    try:
        return use(_judge_of(path))
    except StaleIndexError:  # A location names a file and no version of it, so a new one is simply opened.
        _judge_of.cache_clear()
        return use(_judge_of(path))


def _without_range(location: str) -> tuple[str, list[int]]:
    try:
        rest, bounds = split_range(os.fsencode(location))
    except ValueError as error:
        raise UsageError(f"the location {location!r} {error}") from None
    return os.fsdecode(rest), bounds


def read_at(
    location: str,
    read: Callable[[Readable], Result],
    key: str | None = None,
    allow_pipes: bool | None = None,
) -> Result:
    """`read(record)` of the record at a location. If its `key` is known, the archive must not hold that elsewhere."""
    place, bounds = location, None
    if location[-1:] == "]" and not LOCAL.exists(location):
        place, bounds = _without_range(location)
    path, _, digits = place.rpartition(":")
    path, offset = (path, int(digits)) if path and digits.isdecimal() else (place, 0)

    def follow(judge: Judge) -> Result:
        record = judge.follow(key or location, encode_key(key) if key else b"", offset)
        return read(record if bounds is None else with_range(record, bounds))

    if place[-1:] != "|":
        return _with_judge(path, follow)
    options = make_options(allow_pipes=allow_pipes)
    if not options.allow_pipes:  # Locations usually come from files.
        raise forbidden_command(repr(path))
    return follow(Judge(run_command(path[:-1].rstrip(), None), options))


def read_file(path: str, read: Callable[[Source], Result]) -> Result:
    """`read(source)` of a file, which stays open for the next call."""
    return _with_judge(path, lambda judge: read(judge.source))
