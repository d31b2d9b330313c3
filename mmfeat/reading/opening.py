"""`mmfeat.open`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal

from ..indexing.catalog import Index
from ..indexing.inputs import as_texts, find_inputs
from ..options import Options, Path, make_options
from .contents import Contents
from .reader import Reader
from .store import Store, contents_of

if TYPE_CHECKING:
    from concurrent.futures import Executor


def open_with(source: Any, options: Options, executor: Executor | None = None) -> Contents:
    texts = as_texts(source)
    index = Index(find_inputs(texts, options), options, executor)
    index.report()
    return Contents(Reader(texts, index))


def as_contents(source: Any, **options: Any) -> Contents:
    """For functions that take a store, or whatever `open` takes."""
    if isinstance(source, Store) and options:
        raise TypeError(f"{min(options)}= is an option of mmfeat.open, and this store is already open")
    return contents_of(source) if isinstance(source, Store) else open_with(source, make_options(**options))


def open(
    source: Path | Iterable[Path],
    *,
    format: str | None = None,
    raw: tuple[Any, int] | None = None,
    column: Literal["inputs", "labels"] | None = None,
    keys: Literal["record", "stem", "path"] = "record",
    root: Path | None = None,
    renamed: bool = False,
    index_dir: Path | None = None,
    salvage: bool = False,
    duplicates: Literal["error", "first", "last"] = "error",
    allow_pipes: bool | None = None,
    io: Literal["mmap", "pread"] = "mmap",
) -> Store:
    """Open files for random access by key, scanning them first unless a fresh sidecar exists.

    Parameters
    ----------
    source
        A file, an scp, a folder, a glob, an ``ark:`` or ``scp:`` specifier, or a list of these.
    format
        A format's name, to skip recognising it; or a kind of Kaldi record, such as ``ints`` or ``token``,
        where the bytes could be several.
    raw
        The dtype and width of headerless files, such as ``("float32", 187)``.
    column
        Which column of a ``.lst`` list to open. The default is ``inputs``.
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
        ``pread`` copies instead of mapping, for files that other programs may rewrite.

    Raises
    ------
    FormatError
        If a file is damaged, unknown or refused, or a key occurs twice.
    """
    options = dict(locals())
    return Store(open_with(options.pop("source"), make_options(**options)))
