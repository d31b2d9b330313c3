"""`mmfeat.open`."""

from __future__ import annotations

import functools
import os
import re
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from .errors import Error, UsageError, marked, stand_ins, warn
from .indexing.index import Index
from .locator import Locator
from .options import Options, Path, make_options
from .record import Readable
from .store import Store
from .transforms.segments import Segment, Segments

if TYPE_CHECKING:
    from concurrent.futures import Executor


class Skipped:
    """The lines that ``scp,p:`` passes over because their records cannot be read."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self.errors: dict[int, Error] = {}

    def note(self, row: int, key: str, error: Error) -> None:
        """Raises the error again if its line is not of a permissive list."""
        index = self._index
        file = index.whole().entry(row).file
        if file < len(index.inputs.names) or not index.inputs.is_permissive(index.file(file).parent):
            raise error
        self.errors[row] = error

    def report(self) -> None:
        if self.errors:
            first, anchor = marked(self.errors[min(self.errors)]), self._index.inputs.anchor
            warn(
                f"{anchor}: {len(self.errors):,} of {len(self._index.table):,} lines were skipped; the first: {first}"
            )


def _try(record: Readable) -> None:
    if not record.stored.codec.header_decides:
        record.read(0, record.length)


def segmented(recordings: Store, segments: Store | str) -> Store:
    lines = segments if isinstance(segments, Store) else recordings.open_table(segments, "tokens")
    if recordings.index.inputs.has_permissive_list():
        kept = np.fromiter(lines.read_each(lambda line: Segment.of(line).recording in recordings), bool)
        if not kept.all():
            warn(
                f"{lines.name}: {np.count_nonzero(~kept):,} of {len(lines):,} segments were skipped, as their "
                f"recordings cannot be read; the first is {lines.key_at(int(kept.argmin()))!r}"
            )
            lines = lines.subset(kept)
    return lines.map(Segments(recordings))


def open_every_line(
    source: Path | Iterable[Path], options: Options, executor: Executor | None = None
) -> Store:
    if options.segments is not None:
        recordings = open_with(source, options._replace(segments=None), executor)
        return segmented(recordings, options.segments)
    return Store(Locator.open(source, options, executor))


def open_with(source: Path | Iterable[Path], options: Options, executor: Executor | None = None) -> Store:
    store = open_every_line(source, options, executor)
    if not store.index.inputs.has_permissive_list():
        return store
    skipped = Skipped(store.index)
    for _ in store.read_each(_try, skipped.note):
        pass
    skipped.report()
    if not skipped.errors:
        return store
    return store.with_rows(np.delete(store.selection.array(), list(skipped.errors)))


def as_store(source: Store | Path | Iterable[Path] | Mapping[str, Any], **options: Any) -> Store:
    """For functions that take a store, a mapping of arrays, or whatever `open` takes."""
    if not isinstance(source, Mapping):
        return open_with(source, make_options(**options))
    if options:
        raise TypeError(f"{min(options)}= is an option of mmfeat.open, and this store is already open")
    if isinstance(source, Store):
        return source
    return open_temporary("the mapping", "mapping.npz", functools.partial(_write_npz, source), make_options())


def _write_npz(arrays: Mapping[str, Any], path: str) -> None:
    import zipfile

    with zipfile.ZipFile(path, "w") as archive:
        for key, value in arrays.items():
            try:
                array = np.asarray(value)
            except (ValueError, TypeError, RuntimeError) as error:
                raise UsageError(f"the value of {key!r} is not an array: {error}") from None
            if not isinstance(key, str) or array.dtype.kind not in "biufc":
                raise UsageError(
                    f"only a mapping from strings to arrays serves as a store here, and {key!r} has "
                    f"a {type(value).__name__}; join takes any mapping after a store"
                )
            if not key or re.search(r"[\0\ud800-\udfff]", key):  # zipfile would cut the name at a NUL.
                raise UsageError(
                    f"a mapping's key cannot be empty, or hold a NUL or a byte that is not UTF-8: {key!r}"
                )
            with archive.open(zipfile.ZipInfo(f"{key}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)


class Temporary:
    """The place for a copy of `origin`, which is what messages call it. Its folder also takes its sidecars."""

    def __init__(self, origin: str, name: str) -> None:
        import tempfile

        self.folder = tempfile.mkdtemp(prefix="mmfeat-")
        self.path = os.path.join(self.folder, name)
        stand_ins[self.path] = origin
        # This also runs at exit, while Python can still import.
        self._remove = weakref.finalize(self, _remove, self.folder, self.path, os.getpid())

    def close(self) -> None:
        self._remove()


def _remove(folder: str, path: str, owner: int) -> None:
    import shutil

    stand_ins.pop(path, None)
    if os.getpid() == owner:  # A forked child leaves it to its parent.
        shutil.rmtree(folder, ignore_errors=True)


def open_temporary(
    origin: str, name: str, write: Callable[[str], object], options: Options, specifier: str = ""
) -> Store:
    """A store needs a file, so `write(path)` makes a temporary one, which lasts as long as the store."""
    temporary = Temporary(origin, name)
    try:
        write(temporary.path)
        store = open_with(specifier + temporary.path, options._replace(index_dir=temporary.folder))
    except BaseException:
        temporary.close()
        raise
    store.locator.output_index_dir = options.index_dir
    weakref.finalize(store.locator, temporary.close)
    return store


def open(
    source: Path | Iterable[Path],
    *,
    format: str | None = None,
    raw: tuple[Any, int] | None = None,
    column: str | None = None,
    keys: Literal["record", "stem", "path"] = "record",
    root: Path | None = None,
    renamed: bool = False,
    index_dir: Path | None = None,
    salvage: bool = False,
    duplicates: Literal["error", "first", "last"] = "error",
    allow_pipes: bool | None = None,
    io: Literal["auto", "mmap", "pread"] = "auto",
    segments: Path | None = None,
    allow_remote: bool | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> Store:
    """Open files for random access by key, scanning them first unless a fresh sidecar exists.

    Parameters
    ----------
    source
        A file, an scp, a folder, a glob, an ``ark:`` or ``scp:`` specifier, or a list of these.
        Any path may be a URL, such as ``s3://bucket/feats.scp``.
    format
        A format's name, to skip recognising it; or a kind of Kaldi record, such as ``ints`` or ``token``,
        where the bytes could be several.
    raw
        The dtype and width of headerless files, such as ``("float32", 187)``.
    column
        Which members of tar or zip files to open, such as ``fbank.npy``; by default, the one column of arrays.
        For a ``.lst`` list, ``inputs`` (the default) or ``labels``.
    keys
        Key records by their file's stem, or by its path in the folder, instead of by their own names.
    root
        Where an scp's archives have moved to. Each is found by the longest tail of its path.
    renamed
        Trust the scp's offsets even where its keys are unrelated to the archive's.
    index_dir
        Where sidecars go instead of beside the data. The default is `MMFEAT_INDEX_DIR`.
    salvage
        Keep the whole records before any damage, with a warning.
    duplicates
        What to do when a key occurs twice.
    allow_pipes
        Run the shell commands that an scp names. The default is whether `MMFEAT_ALLOW_PIPES` is 1.
    io
        ``auto`` maps a file only for views, and reads everything else by position. ``mmap`` takes everything from
        the map, for many passes over a small corpus that nobody rewrites. ``pread`` never maps, so views are copies.
    segments
        A file with the lines ``utterance recording start end [channel]``. The store is then of those utterances.
    allow_remote
        Follow the URLs that a list names. Those on the list's own host or bucket need no permission.
        The default is whether `MMFEAT_ALLOW_REMOTE` is 1.
    storage_options
        Arguments for fsspec's file system, such as ``{"anon": True}``; or such a dict under each scheme.

    Raises
    ------
    FormatError
        If a file is damaged, unknown or refused, or a key occurs twice.
    """
    options = dict(locals())
    return open_with(options.pop("source"), make_options(**options))
