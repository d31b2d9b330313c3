"""`mmfeat.Writer`."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ..atomic import writing_errors
from ..errors import DuplicateKeyError, Error, UsageError, marked, option
from ..formats.codec import Layout
from ..formats.kaldi import matrix
from ..formats.listing import decode_key, encode_key
from ..formats.table import WRITABLE
from ..options import Path, make_options
from . import bulk
from .appending import Piece
from .copying import StoredRun
from .destinations import Destination, check_scp, destination, refuse_protected
from .empties import Empties
from .keys import MAX_RECENT, SortedKeys, key_array, pack_archive_keys
from .sinks import AppendingSink, FileSink, FolderSink, Sink, StreamSink

Encoder = Callable[[ArrayLike, dict[str, Any]], tuple[Layout, list[Piece]]]


class Writer:
    """Writes records by key. The files appear under their names only on a clean `close`.

    Parameters
    ----------
    path
        A file, whose suffix gives the format (a Kaldi archive by default); or a folder, ending with ``/``,
        which gets a file for each key; or one of Kaldi's write specifiers. ``-``, ``| command``, pipes and
        devices are written to as the records come.
    scp
        Where to write an scp for a Kaldi archive, in Kaldi's sorted order.
    compress
        One of Kaldi's compression methods, 1 to 7, for matrices.
    text
        Write a Kaldi archive in text form.
    format
        ``ark``, ``npz``, ``npy``, ``filetensor``, ``fec`` or ``raw``.
    raw
        The dtype and width of headerless raw files. ``format="raw"`` alone writes the header.
    suffix
        The suffix of the files in a folder.
    resume
        Continue from the ``.partial`` of a run that died, or else from the finished output.
        `key in writer` tells what is done.
    index_dir
        Where the sidecar goes instead of beside the data.
    """

    def __init__(
        self,
        path: Path | Destination,
        *,
        scp: Path | None = None,
        compress: int | None = None,
        text: bool = False,
        format: str | None = None,
        raw: tuple[Any, int] | None = None,
        suffix: str | None = None,
        resume: bool = False,
        index_dir: Path | None = None,
    ) -> None:
        to = path if isinstance(path, Destination) else destination(path, scp, text, format, raw)
        self.path, self.text, self.format, self.is_folder = to.path, to.text, to.format, to.is_folder
        scp, folder = to.scp, to.is_folder
        options = make_options(raw=raw, index_dir=index_dir)
        if compress is not None and (
            compress not in matrix.METHODS or isinstance(compress, bool) or self.text
        ):
            raise UsageError(
                f"{option('compress', compress)} must be one of Kaldi's methods, 1 to 7, and cannot go with text"
            )
        if (self.format != "ark" and (compress or self.text)) or (scp and (folder or self.format != "ark")):
            for_archives = f"{option('compress')}, {option('text', True)} and {option('scp')}"
            raise UsageError(f"{self.path}: {for_archives} are for Kaldi archives")
        if (raw and self.format != "raw") or (suffix and not folder):
            raise UsageError(
                f"{self.path}: {option('raw')} is for raw files, and {option('suffix')} for folders"
            )
        encode, self.meta_names, default_suffix = WRITABLE[self.format]
        settings = {"compress": compress, "as_text": self.text, "raw": options.raw}
        given = {name: setting for name, setting in settings.items() if setting}
        self._encode: Encoder = functools.partial(encode, **given) if given else encode
        self._is_archive = to.format == "ark" and not folder
        self._stores_plain_arrays = self._is_archive and not given
        # A signal handler may close the writer while the same thread is inside `write`.
        self._lock = threading.RLock()
        self._is_closed = self._is_unsettled = False
        with writing_errors(self.path):
            if to.is_stream:
                self._sink: Sink = StreamSink(to)
            else:
                refuse_protected(to.path)
                if to.scp is not None:
                    check_scp(to.scp, [to.path])
                self._sink = (
                    FolderSink(to, options, suffix or default_suffix) if folder else FileSink(to, options)
                )
            try:
                self._sink.open(resume)
            except BaseException:
                self._sink.abandon(keep=True)
                raise
        self._empties = Empties(self.path)
        if isinstance(self._sink, FileSink) and self._sink.ledger is not None:  # It may have been resumed.
            self._empties.codec = next(reversed(self._sink.ledger.listing.codecs), None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self.abort()

    def __repr__(self) -> str:
        return f"<mmfeat.Writer {self.path!r}: {len(self):,} records{', closed' * self._is_closed}>"

    def __len__(self) -> int:
        return len(self._sink.keys)

    def __iter__(self) -> Iterator[str]:
        steps = (step.keys.tolist() for step in self.sorted_keys().in_steps())
        return map(decode_key, itertools.chain.from_iterable(steps))

    def __contains__(self, key: object) -> bool:
        if not isinstance(key, str):
            return False
        try:
            name = encode_key(key)
        except UnicodeError:
            return False
        with self._lock:
            return name in self._sink.keys

    def forget_keys_on_close(self) -> None:
        """Free the keys' memory before the sidecar is built, for a caller who will not ask for them again."""
        self._sink.remembers_keys = False

    def sorted_keys(self) -> SortedKeys:
        with self._lock:
            self._sink.keys.repair()
            return self._sink.keys.in_order()

    def __setitem__(self, key: str, value: ArrayLike) -> None:
        self.write(key, value)

    def write(self, key: str, value: ArrayLike, **meta: Any) -> None:
        """Add a record. `rate=` makes it a wave, and `rates=` are an FEC file's.

        Once this returns, the record outlives the process. A key or value that is refused, a full disk and Ctrl-C
        all leave the writer usable.
        """
        if type(value) is not np.ndarray:
            value = self._empties.typed(key, value)
        self.write_encoded(key, *self._encoded(key, value, meta))

    def _encoded(self, key: str, value: ArrayLike, meta: dict[str, Any]) -> tuple[Layout, list[Piece]]:
        try:
            if meta and (unknown := meta.keys() - set(self.meta_names)):
                raise UsageError(f"has {min(unknown)}=, which the {self.format} format does not store")
            return self._encode(value, meta)
        except UsageError as error:
            raise UsageError(f"{self.path}: {key!r} {marked(error)}") from None

    def _ready(self) -> None:
        """Make sure that a record can be added."""
        if self._is_closed:
            raise UsageError(f"{self.path}: the writer is closed")
        if self._is_unsettled:
            with writing_errors(self.path):
                self._sink.settle()
            self._is_unsettled = False

    def _duplicate(self, name: bytes) -> DuplicateKeyError:
        return DuplicateKeyError(f"{self.path}: the key {decode_key(name)!r} has already been written")

    def write_encoded(self, key: str, layout: Layout, pieces: Sequence[Piece]) -> None:
        with self._lock:
            if self._is_closed or self._is_unsettled:
                self._ready()
            sink = self._sink
            keys = sink.keys
            try:
                name = sink.check_key(key)
                if name in keys:
                    raise self._duplicate(name)
                self._is_unsettled = True
                keys.recent[name] = sink.put(name, layout, pieces)
                self._is_unsettled = False
            except UsageError as error:
                raise UsageError(f"{self.path}: {marked(error)}") from None
            except OSError:
                with writing_errors(self.path):  # Entered only now, as that costs as much as a small record.
                    raise
            if len(keys.recent) >= MAX_RECENT:
                keys.spill()
            if layout.codec is not self._empties.codec:
                self._empties.follow(layout.codec)

    def write_many(self, keys: Iterable[str], arrays: Iterable[ArrayLike]) -> None:
        """Add a record for each key, with the same result as a `write` of each.

        `arrays` is a sequence, or one array whose first axis goes with the keys. Small real arrays of one shape,
        such as embeddings, go into a binary archive thousands at a time.

        If any key is refused, nothing is written. If a value is refused or the disk is full, the records before
        it may have been written, and `key in writer` tells which.
        """
        if isinstance(keys, str):
            raise UsageError(f"{self.path}: write_many takes a list of keys, not the one key {keys!r}")
        if isinstance(keys, set | frozenset):
            raise UsageError(f"{self.path}: a set of keys has no order by which to pair it with the arrays")
        names = keys.tolist() if isinstance(keys, np.ndarray) else list(keys)
        values = bulk.as_sequence(arrays)
        if len(names) != len(values):
            raise UsageError(f"{self.path}: write_many was given {len(names)} keys and {len(values)} arrays")
        with self._lock:
            self._ready()
            if not names:
                return
            try:
                if self._is_archive:
                    packed = pack_archive_keys(names)
                else:
                    packed = b"\0".join([*map(self._sink.check_key, names), b""])
            except UsageError as error:
                raise UsageError(f"{self.path}: {marked(error)}") from None
            new_keys = key_array(packed)
            self._refuse_repeats(new_keys)
            for batch in bulk.batches(packed, values[0]):
                chosen = batch.chosen
                if self._stores_plain_arrays and (block := bulk.stacked(values[chosen])) is not None:
                    layout, pieces = self._encoded(names[chosen.start], block[0], {})
                    self._put_run(bulk.as_run(batch.keys, layout, bytes(pieces[0]), block), new_keys[chosen])
                else:
                    for key, value in zip(names[chosen], values[chosen], strict=True):
                        self.write(key, value)

    def write_run(self, run: StoredRun) -> None:
        """Add records as they lie in another archive, keys and all, to a Kaldi archive."""
        with self._lock:
            self._ready()
            new_keys = key_array(run.keys)
            self._refuse_repeats(new_keys)
            self._put_run(run, new_keys)

    def _refuse_repeats(self, keys: np.ndarray) -> None:
        if (repeated := self._sink.keys.first_repeat(np.sort(keys, kind="stable"))) is not None:
            raise self._duplicate(repeated)

    def _put_run(self, run: StoredRun, keys: np.ndarray) -> None:
        assert isinstance(self._sink, AppendingSink)
        with writing_errors(self.path):
            self._is_unsettled = True
            self._sink.keys.add_run(SortedKeys.of(keys, self._sink.put_run(run)))
            self._is_unsettled = False
        self._empties.follow(run.codec)

    def close(self) -> None:
        """Give the files their names. If this fails, the ``.partial`` stays for `resume=True`."""
        with self._lock:
            if self._is_closed:
                return
            try:
                self._ready()
                self._is_closed = True
                with writing_errors(self.path):
                    self._sink.finish()
            finally:
                self._abandon(keep=True)

    def abort(self, *, keep: bool = True) -> None:
        """Stop without publishing. With `keep`, any records stay in the ``.partial`` for `resume=True`."""
        with self._lock:
            if not self._is_closed:
                with contextlib.suppress(Error):  # Resuming cuts off a torn record too.
                    self._ready()
                self._abandon(keep=keep)

    def _abandon(self, *, keep: bool) -> None:
        self._is_closed = True
        with writing_errors(self.path):
            self._sink.abandon(keep=keep)
