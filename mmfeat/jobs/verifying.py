"""`mmfeat.verify`: read everything, and report every problem."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .. import parallel
from ..errors import Error, FileError, Message, MissingFileError, UsageError, marked, printable
from ..formats.kaldi.examples import Example
from ..formats.lists import COLUMNS, NoSuchColumn
from ..formats.sparse import Sparse
from ..indexing.audit import audit_companions, audited_index
from ..indexing.header import Header
from ..indexing.inputs import as_texts, find_inputs
from ..indexing.sidecar import Sections
from ..locator import Locator
from ..opening import segmented
from ..options import Options, make_options
from ..record import Readable, Value
from ..shapes import read_all_headers
from ..store import Store
from ..urls import child_of
from .agreement import disagreements, tables_of
from .shards import as_one_array, pieces_of, shards_of

if TYPE_CHECKING:
    from concurrent.futures import Executor

_Widths = dict[int, tuple[int, list[str]]]
"""For each width of matrices, their number and their first keys."""

_KEYS_NAMED = 5


class Problem(NamedTuple):
    """`kind` is ``damage``, ``duplicate``, ``missing``, ``nonfinite``, ``width``, ``length``, ``speaker``
    or ``sidecar``.
    """

    kind: str
    key: str | None
    message: str

    def __str__(self) -> str:
        return printable(self.message)


def _is_finite(value: Value) -> bool:
    if isinstance(value, Example):
        return all(_is_finite(member.features) for member in value.values())
    if isinstance(value, Sparse):
        value = value.data
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "fc":
        return True
    return bool(np.isfinite(np.asarray(value)).all())


def _note_width(widths: _Widths, width: int, count: int, keys: list[str]) -> None:
    so_far, named = widths.get(width, (0, []))
    widths[width] = so_far + count, (named + keys)[:_KEYS_NAMED]


def _unreadable(row: int, key: str, error: Error) -> tuple[Problem | None, int | None]:
    return Problem("missing" if isinstance(error, FileError) else "damage", key, Message(error)), None


def _examine(record: Readable) -> tuple[Problem | None, int | None]:
    """What is wrong with a record, and its width if that should be the same as the others'."""
    stored, problem = record.stored, None
    if not all(map(_is_finite, pieces_of(record))):
        message = f"{stored.source.path}: {record.key!r} holds NaN or infinity"
        problem = Problem("nonfinite", record.key, message)
    has_width = len(record.shape) == 2 and record.length and not stored.codec.widths_vary
    return problem, record.shape[1] if has_width else None


def _of_shard(shard: Store) -> tuple[list[Problem], _Widths]:
    problems: list[Problem] = []
    widths: _Widths = {}
    for chunk in shard.chunks():
        data = as_one_array(chunk)
        if data is None or not _is_finite(data):
            for key, (problem, width) in zip(chunk, chunk.read_each(_examine, _unreadable), strict=True):
                problems += [problem] if problem else []
                if width is not None:
                    _note_width(widths, width, 1, [key])
        elif data.ndim == 3:
            _note_width(widths, data.shape[2], len(chunk), list(chunk))
    return problems, widths


def _duplicates(store: Store) -> Iterator[Problem]:
    if store.index.table.header.duplicates:
        for key, count in collections.Counter(iter(store)).items():
            if count > 1:
                yield Problem("duplicate", key, f"{store.name}: {key!r} occurs {count} times")


def _odd_widths(anchor: str, widths: _Widths) -> Iterator[Problem]:
    usual = max(widths, key=lambda width: widths[width][0], default=0)
    for width, (count, keys) in widths.items():
        if width != usual:
            named = ", ".join(map(repr, keys))
            message = f"{anchor}: {count} records have {width} columns ({named}), and {widths[usual][0]} have {usual}"
            yield Problem("width", keys[0], message)


def _once_per_file(problems: list[Problem]) -> list[Problem]:
    """A missing archive is one problem, not one for each of its keys."""
    counts = collections.Counter(problem.message for problem in problems)
    return [
        problem
        if count == 1
        else problem._replace(message=Message(f"{marked(problem.message)} ({count} keys are affected)"))
        for problem in problems
        if (count := counts.pop(problem.message, 0))
    ]


def _fresh_shapes(locator: Locator) -> tuple[Header, Sections] | None:
    try:
        shapes = read_all_headers(locator)
    except Error:  # It is reported with the record that it is about.
        return None
    return locator.index.with_shapes(shapes.entries, shapes.codecs, locator.archives.files_as_read())


def _verify_store(
    texts: tuple[str, ...], given: Options, executor: Executor | None, *, may_lack_column: bool = False
) -> tuple[list[Problem], Store | None]:
    """The problems, and the store if there is one."""
    duplicates = "all" if given.duplicates == "error" else given.duplicates
    try:
        inputs = find_inputs(texts, given)
        thorough = given._replace(salvage=True, duplicates=duplicates, thorough=True)
        index, faults = audited_index(inputs, thorough, executor)
        index.check_options()
    except UsageError:
        raise
    except Error as error:
        if may_lack_column and isinstance(error, NoSuchColumn):
            return [], None
        kind = "missing" if isinstance(error, MissingFileError) else "damage"
        return [Problem(kind, None, Message(error))], None
    store = Store(Locator(texts, index))
    faults += audit_companions(index, lambda: _fresh_shapes(store.locator))
    problems = [Problem("sidecar", None, fault) for fault in faults]
    problems += [Problem("damage", None, Message(message)) for message in index.damage()]
    problems += _duplicates(store)
    widths: _Widths = {}
    for found, more in parallel.run(_of_shard, shards_of(store), executor, "verifying"):
        problems += found
        for width, (count, keys) in more.items():
            _note_width(widths, width, count, keys)
    return [*_once_per_file(problems), *_odd_widths(inputs.anchor, widths)], store


def _unequal_lengths(inputs: Store, labels: Store) -> Iterator[Problem]:
    lengths = (store.read_each(lambda record: record.length, lambda *_: None) for store in (inputs, labels))
    for key, first, second in zip(inputs, *lengths, strict=True):
        if first != second and None not in (first, second):
            message = f"{inputs.name}: {key!r} has {first} rows of inputs and {second} of labels"
            yield Problem("length", key, message)


def _misfit_segments(recordings: Store | None, lines: Store | None) -> list[Problem]:
    if recordings is None or lines is None:
        return []
    segments = segmented(recordings, lines)

    def emptiness(record: Readable) -> Problem | None:
        message = f"{segments.name}: the segment {record.key!r} has no samples"
        return None if record.length else Problem("length", record.key, message)

    found = segments.read_each(emptiness, lambda *failure: _unreadable(*failure)[0])
    return _once_per_file(list(filter(None, found)))


def _verify_folder(
    folder: str, formats: Mapping[str, str | None], given: Options, executor: Executor | None
) -> list[Problem]:
    problems, tables = [], {}
    for name, format in formats.items():
        found, store = _verify_store((child_of(folder, name),), given._replace(format=format), executor)
        problems += found
        if store is not None:
            tables[name] = store
    problems += _misfit_segments(tables.get("wav.scp"), tables.get("segments"))
    return problems + [Problem(*each) for each in disagreements(tables, has_segments="segments" in formats)]


def verify(
    source: Any, *, executor: Executor | None = None, raw: Any = None, **options: Any
) -> list[Problem]:
    """Scan and read everything afresh, and list what is wrong. The list is empty if all is sound.

    `source` and `options` are as for `mmfeat.open`; the shards are read on `executor`. Of a ``.lst`` list both
    columns are read and compared, unless `column` names one; `raw` may then be a mapping, as for `open_joined`.
    Of a Kaldi data folder each table is read, and they are compared with each other.
    """
    texts = as_texts(source)
    column = options.get("column") or "inputs"
    raws = raw if isinstance(raw, Mapping) else dict.fromkeys((column, *COLUMNS), raw)
    given = make_options(**options, raw=raws.get(column))
    segments, given = given.segments, given._replace(segments=None)
    may_be_folder = len(texts) == 1 and not (given.format or given.raw or segments)
    if may_be_folder and (formats := tables_of(texts[0], given.storage(texts[0]))):
        return _verify_folder(texts[0], formats, given, executor)
    problems, inputs = _verify_store(texts, given, executor)
    if segments is not None:
        more, lines = _verify_store((segments,), given.for_table("tokens"), executor)
        return problems + more + _misfit_segments(inputs, lines)
    if given.column or inputs is None or inputs.index.table.header.formats != ("lst",):
        return problems
    of_labels = make_options(**options | {"column": "labels", "raw": raws.get("labels")})
    more, labels = _verify_store(texts, of_labels, executor, may_lack_column=True)
    problems = list(dict.fromkeys(problems + more))
    return problems if labels is None else [*problems, *_unequal_lengths(inputs, labels)]
