"""The files of a split, ``out.1.ark`` and on. Old parts, which may be the source, stay until all new ones are whole."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Iterator, Sequence

from ..atomic import replacing, scratch_name, writing_errors
from ..errors import UsageError
from ..formats.lists import location_of
from ..indexing import sidecar
from ..indexing.sidecar import SUFFIX
from ..options import absolute
from ..storage import whole
from .destinations import refuse_protected
from .keys import SortedKeys
from .partial import free_name, remove_partial_of
from .scp import scp_lines, write_scp


def part_paths(path: str, count: int) -> list[str]:
    stem, ending = os.path.splitext(path)
    return [f"{stem}.{number}{ending}" for number in range(1, count + 1)]


def surplus_parts(path: str, count: int) -> list[str]:
    """The further parts of an earlier, larger split, which go when it is replaced.

    Any other file that would pass for a part is an error, since nothing says that it is ours to delete.
    """
    stem, ending = os.path.splitext(path)
    folder, base = os.path.split(stem)
    is_part = re.compile(rf"{re.escape(base)}\.[0-9]+{re.escape(ending)}").fullmatch
    with writing_errors(path):
        found = set(filter(is_part, os.listdir(folder or ".")))
    surplus = list(itertools.takewhile(os.path.lexists, part_paths(path, len(found))))[count:]
    if others := sorted(found - set(map(os.path.basename, part_paths(path, count) + surplus))):
        raise UsageError(
            f"{path}: {', '.join(others[:3])}{' and more' * (len(others) > 3)} would be left among the "
            f"{count} new parts; remove that, or choose another name"
        )
    for part in surplus:
        refuse_protected(part)
        if os.path.isdir(part):
            raise UsageError(f"{part}: this folder would be left among the new parts; choose another name")
    return surplus


def _sidecar_places(path: str, index_dir: str | None) -> Iterator[str]:
    return sidecar.places(path + SUFFIX, index_dir)


def _remove_sidecars(path: str, index_dir: str | None) -> None:
    for place in _sidecar_places(path, index_dir):
        whole.remove(place)


@contextlib.contextmanager
def staged_parts(paths: Sequence[str], index_dir: str | None) -> Iterator[list[str]]:
    """Hidden names to write the parts under. Whatever has one of them is deleted when the block ends."""
    finals = list(map(os.path.realpath, paths))
    staged = list(map(scratch_name, finals))
    try:
        for path, final in zip(staged, finals, strict=True):
            if os.path.exists(final):
                refuse_protected(final)
                if not os.path.isfile(final):
                    raise UsageError(f"{final}: it is not a regular file, and a part would replace it")
                # A writer keeps the group and the mode of the file that it replaces.
                with replacing(path, [final]):
                    pass
        yield staged
    finally:
        for path in staged:
            whole.remove(path)
            remove_partial_of(path)
            _remove_sidecars(path, index_dir)


def _swap(staged: Sequence[str], finals: Sequence[str], surplus: Sequence[str]) -> None:
    """All old parts step aside before a new one comes, so that not even a kill leaves a mixture."""
    asides = [(final, free_name(final, "kept")) for final in (*finals, *surplus) if os.path.lexists(final)]
    moves = [*asides, *zip(staged, finals, strict=True)]
    begun = 0
    try:
        for source, target in moves:
            begun += 1
            os.rename(source, target)
    except BaseException:
        for source, target in reversed(moves[:begun]):
            if not os.path.lexists(source):
                os.rename(target, source)
        raise
    for _, aside in asides:
        os.unlink(aside)


def publish_parts(
    staged: Sequence[str],
    paths: Sequence[str],
    surplus: Sequence[str],
    scp: str | None,
    keys: Sequence[SortedKeys],
    index_dir: str | None,
) -> None:
    """Give the staged parts and their sidecars their names, and write the scp of their `keys`."""
    finals = list(map(os.path.realpath, paths))
    with writing_errors(paths[0]):
        if scp is None:
            _swap(staged, finals, surplus)
        else:
            lines = scp_lines(list(zip(map(location_of, paths), keys, strict=True)))
            write_scp(scp, lines, staged, lambda: _swap(staged, finals, surplus))
    for part in surplus:
        _remove_sidecars(absolute(part, os.getcwd()), index_dir)
    for old, path in zip(staged, paths, strict=True):
        new = absolute(path, os.getcwd())
        for places in zip(_sidecar_places(old, index_dir), _sidecar_places(new, index_dir), strict=True):
            with contextlib.suppress(OSError):  # A part without a sidecar gets one when it is opened.
                os.replace(*places)
