"""`mmfeat.Writer`."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

from ..atomic import replacing
from ..errors import DuplicateKeyError, Error, UsageError, file_error
from ..formats.codec import Layout
from ..formats.kaldi import matrix
from ..formats.listing import decode_key, encode_key
from ..formats.lists import location_of
from ..options import Path, absolute, make_options
from .copying import StoredRun
from .destinations import WRITABLE, check_scp, destination
from .sinks import FileSink, FolderSink
from .written import Written

Encoder = Callable[[Any, dict[str, Any]], tuple[Layout, list[Any]]]

_writers: weakref.WeakSet[Writer] = weakref.WeakSet()


@atexit.register
def _flush_all() -> None:
    """A writer that was left open is not always deleted before the process ends."""
    for writer in list(_writers):
        if writer._lock.acquire(timeout=1):
            if writer._sink is not None:
                writer._sink.save_held()
            writer._lock.release()


class Writer:
    """Writes records by key. The files appear under their names only on a clean `close`.

    Parameters
    ----------
    path
        A file, whose suffix gives the format (a Kaldi archive by default); or a folder, ending with ``/``,
        which gets a file for each key.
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
        path: Path,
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
        self.path, scp, self.text, self.format, folder = destination(path, scp, text, format, raw)
        self.is_folder = folder
        options = make_options(raw=raw, index_dir=index_dir)
        if compress is not None and (
            compress not in matrix.METHODS or isinstance(compress, bool) or self.text
        ):
            raise UsageError(
                f"compress={compress!r} must be one of Kaldi's methods, 1 to 7, and cannot go with text"
            )
        if (self.format != "ark" and (compress or self.text)) or (scp and (folder or self.format != "ark")):
            raise UsageError(f"{self.path}: compress=, text= and scp= are for Kaldi archives")
        if (raw and self.format != "raw") or (suffix and not folder):
            raise UsageError(f"{self.path}: raw= is for raw files, and suffix= for folders")
        encode, self.meta_names, default_suffix = WRITABLE[self.format]
        settings = {"compress": compress, "as_text": self.text, "raw": options.raw}
        given = {name: setting for name, setting in settings.items() if setting}
        self._encode: Encoder = functools.partial(encode, **given) if given else encode
        self._scp = None if scp is None else (os.path.realpath(scp), location_of(self.path))
        self._written = Written()
        self._lock = threading.Lock()
        self._sink: FileSink | FolderSink | None = None
        target = absolute(self.path, options.cwd)
        with self._errors():
            if scp is not None:
                check_scp(scp, [target])
            if folder:
                self._sink = FolderSink(target, suffix or default_suffix, options, resume)
            else:
                self._sink = FileSink(target, self.format, options, resume, self.text)
            try:
                self._written.recent.update(self._sink.recover())
            except BaseException:
                self.abort()
                raise
        _writers.add(self)

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise error if isinstance(error, Error) else file_error(self.path, error, "write") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self.abort()

    def __del__(self) -> None:
        if (sink := getattr(self, "_sink", None)) is not None:
            sink.save_held()
            sink.partial.release()

    def __repr__(self) -> str:
        return f"<mmfeat.Writer {self.path!r}: {len(self):,} records{', closed' * (self._sink is None)}>"

    def __len__(self) -> int:
        return len(self._written)

    def __iter__(self) -> Iterator[str]:
        with self._lock:
            return map(decode_key, self._written.in_order())

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and encode_key(key) in self._written

    def __setitem__(self, key: str, value: Any) -> None:
        self.write(key, value)

    def write(self, key: str, value: Any, **meta: Any) -> None:
        """Add a record. `rate=` makes it a wave, and `rates=` are an FEC file's.

        A key or value that is refused leaves the output as it was, and the writer usable.
        """
        try:
            if meta and (unknown := meta.keys() - set(self.meta_names)):
                raise UsageError(f"has {min(unknown)}=, which the {self.format} format does not store")
            record, pieces = self._encode(value, meta)
        except UsageError as error:
            raise UsageError(f"{self.path}: {key!r} {error}") from None
        self.write_encoded(key, record, pieces)

    def write_encoded(self, key: str, record: Layout, pieces: list[Any]) -> None:
        with self._lock:
            if (sink := self._sink) is None:
                raise UsageError(f"{self.path}: the writer is closed")
            try:
                name = sink.check_key(key)
            except UsageError as error:
                raise UsageError(f"{self.path}: {error}") from None
            if name in self._written:
                raise DuplicateKeyError(f"{self.path}: the key {key!r} has already been written")
            try:
                self._written.recent[name] = sink.put(name, record, pieces)
            except OSError:
                with self._errors():  # Entered only now, as that costs as much as a small record.
                    raise

    def write_run(self, run: StoredRun) -> None:
        """Add records that come from one store, keys and all, to a Kaldi archive that has none of them."""
        assert isinstance(self._sink, FileSink)
        with self._errors():
            self._written.recent.update(zip(run.keys.split(b"\0")[:-1], self._sink.put_run(run), strict=True))

    def close(self) -> None:
        """Give the files their names. If this fails, the ``.partial`` stays for `resume=True`."""
        with self._lock:
            sink, self._sink = self._sink, None
        if sink is None:
            return
        try:
            with self._errors():
                sink.seal()
                if self._scp is None:
                    sink.partial.publish()
                else:
                    self._publish_with_scp(sink, *self._scp)
                sink.index(len(self))
        finally:
            sink.partial.release()

    def _publish_with_scp(self, sink: Any, scp: str, location: bytes) -> None:
        with replacing(scp) as file:
            offsets, line = self._written.in_order(), b"%s " + location.replace(b"%", b"%%") + b":%d\n"
            file.writelines(map(line.__mod__, zip(offsets, map(offsets.get, offsets), strict=True)))
            file.flush()
            os.fsync(file.fileno())
            # Two renames cannot be one, so for a moment there is no scp rather than a wrong one.
            with contextlib.suppress(FileNotFoundError):
                os.unlink(scp)
            sink.partial.publish()

    def abort(self, *, keep: bool = True) -> None:
        """Stop without publishing. With `keep`, any records stay in the ``.partial`` for `resume=True`."""
        with self._lock:
            sink, self._sink = self._sink, None
        if sink is not None:
            sink.save_held()
            # Even an empty one says that the finished output is not this run's.
            if not keep or not (sink.partial.has_content() or os.path.exists(sink.partial.final)):
                sink.partial.remove()
            sink.partial.release()
