"""Opening a file for its content, and what its name and the options say of that."""

from __future__ import annotations

from collections.abc import Callable

from ..formats.kaldi.kinds import kind_by_name
from ..formats.listing import Hints
from ..formats.names import split_name
from ..options import Options
from ..storage import gzip as gzipped
from ..storage.gzip import Checkpoints, GzipSource
from ..storage.source import Source
from ..storage.version import Version
from ..urls import name_of


def open_content(
    path: str,
    known: Version | None,
    options: Options,
    saved: Callable[[Version], Checkpoints | None] | None = None,
    *,
    plain: Version | None = None,
) -> Source:
    """A source of the file's content, inflated if it is gzip.

    `saved` gives checkpoints made earlier, and `plain` is a version that is known not to be gzip.
    """
    source = options.storage(path).open(path, known, options.io)
    if plain is not None and source.version.same_content(plain):
        return source
    named_gzip = name_of(path).lower().endswith(".gz")
    # Among many raw files, some begin with any three given bytes.
    if named_gzip or options.raw is None:
        start = source.read(0, min(3, source.size))
        if start == gzipped.MAGIC or (named_gzip and len(start) < 3):
            return GzipSource(source, lambda: saved(source.version) if saved else None)
    return source


def hints_for(path: str, options: Options) -> Hints:
    kind = options.kind or (None if options.format else kind_by_name(name_of(path)))
    stem = split_name(path)[0]
    return Hints(stem, kind, options.raw, options.salvage, bool(options.format), column=options.column)
