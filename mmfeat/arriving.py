"""The input of a job that makes one pass: a store, or an archive that is still coming through a pipe."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from . import streaming
from .errors import MissingKeyError, UsageError, option
from .opening import as_store, open_every_line, open_temporary
from .options import Options, Path, make_options
from .record import Readable
from .store import Store
from .transforms.cmvn import normalizer
from .transforms.tables import TableOrPath

Result = TypeVar("Result")


class Arriving:
    """An archive's records as they come, with as much of `Store` as one pass needs. They can be read once."""

    def __init__(self, name: str, options: Options, records: Iterator[Readable]) -> None:
        self.name, self.options, self._records = name, options, records

    def read_each(self, read: Callable[[Readable], Result]) -> Iterator[Result]:
        return (read(record) for record in self._records)

    def first_with_rows(self) -> Readable | None:
        """Look ahead at a record, which is still read in its turn."""
        seen: list[Readable] = []
        for record in self._records:
            seen.append(record)
            if record.length:
                break
        self._records = itertools.chain(seen, self._records)
        return seen[-1] if seen else None

    def subset(self, keys: Iterable[str]) -> Arriving:
        """The records of these keys, in the order of their arrival. A missing one is an error at the end."""
        if isinstance(keys, str):
            raise UsageError(f"expected a list of keys, not the one string {keys!r}")
        has_come = dict.fromkeys(keys, False)

        def chosen() -> Iterator[Readable]:
            for record in self._records:
                if record.key in has_come:
                    has_come[record.key] = True
                    yield record
            if missing := [key for key, came in has_come.items() if not came]:
                others = f" ({len(missing) - 1} more keys are missing too)" if missing[1:] else ""
                raise MissingKeyError(f"{self.name}: no record has the key {missing[0]!r}{others}")

        return Arriving(self.name, self.options, chosen())

    def normalized(self, stats: object, *, variance: bool, by: TableOrPath | None = None) -> Arriving:
        transform = normalizer(stats, variance, by, self)
        return Arriving(self.name, self.options, self.read_each(transform.apply))

    def open_table(self, path: Path, format: str | None = None) -> Store:
        return open_every_line(path, self.options.for_table(format))

    def cannot(self, needs: str) -> UsageError:
        return UsageError(
            f"{self.name} can be read only once and in order, but {needs}; save it to a file first"
        )


@contextlib.contextmanager
def one_pass(source: Any, **options: Any) -> Iterator[Store | Arriving]:
    """Like `as_store`, and also for pipes. A list from a pipe gives a store, since its records lie in files."""
    if isinstance(source, Arriving):
        yield source
        return
    if not streaming.is_stream(source):
        yield as_store(source, **options)
        return
    given = make_options(**options)
    piped = streaming.as_piped(source, given)
    assert piped is not None
    with contextlib.ExitStack() as stack:
        pipe, known = streaming.recognise(piped, stack.enter_context(piped.file))

        # Both close the pipe at its end, so that a command's failure is known before any output is published.
        def records() -> Iterator[Readable]:
            with stack:
                yield from streaming.records_of_archive(pipe, piped.options)

        def save(path: str) -> None:
            with stack:
                streaming.save_rest(pipe, path)

        if known is not None:
            spool = streaming.spool_for(piped, known)
            yield open_temporary(piped.name, spool.name, save, spool.options, spool.prefix)
            return
        arriving = Arriving(piped.name, given, records())
        if given.segments:
            raise arriving.cannot(f"{option('segments')} needs its recordings in any order")
        yield arriving
