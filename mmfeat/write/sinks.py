"""Where encoded records go: a file that holds them all, a stream, or a folder with a file for each."""

from __future__ import annotations

import contextlib
import os
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from ..atomic import replacing
from ..errors import DuplicateKeyError, Error, FileError, UsageError, option, warn
from ..formats import npz
from ..formats.codec import Layout
from ..formats.listing import Listing, decode_key
from ..formats.lists import location_of
from ..indexing.build import save_scans
from ..indexing.files import Role
from ..indexing.index import Index
from ..indexing.inputs import PARTIAL, find_inputs, one_file
from ..indexing.scanning import Scan
from ..indexing.sidecar import SUFFIX
from ..options import Options, absolute
from ..storage import whole
from ..storage.version import identify
from .appending import Appender, Piece
from .copying import StoredRun
from .destinations import Destination, refuse_protected
from .keys import SortedKeys, WrittenKeys, archive_key, key_array, npz_key
from .ledger import Ledger
from .partial import Partial, PartialFile, PartialFolder, files_in
from .recovery import count_records, end_npz, recover
from .scp import scp_lines, write_scp
from .streams import is_stream, open_stream

_MAX_FILE_NAME = 255
KEYED_FORMATS = ("ark", "npz")


class Sink(ABC):
    """One kind of output. A record counts as written once its key is in `keys`, which the writer sees to."""

    def __init__(self, to: Destination) -> None:
        self.to = to
        self.keys = WrittenKeys()
        self.remembers_keys = True

    @abstractmethod
    def open(self, resume: bool) -> None: ...

    def check_key(self, key: str) -> bytes:
        """The key as this output stores it, or a `UsageError` if it cannot."""
        return npz_key(key) if self.to.format == "npz" else archive_key(key)

    @abstractmethod
    def put(self, key: bytes, layout: Layout, pieces: Sequence[Piece]) -> int:
        """Write a record, and give its offset."""

    @abstractmethod
    def settle(self) -> None:
        """After a write that failed or was interrupted, take back whatever has no key in `keys`."""

    @abstractmethod
    def finish(self) -> None: ...

    @abstractmethod
    def abandon(self, *, keep: bool) -> None:
        """Let go without finishing. It may be called at any time, and more than once."""

    def _load_keys(self, packed: bytes, offsets: np.ndarray) -> int:
        run, self.keys = SortedKeys.of(key_array(packed), offsets), WrittenKeys()
        if (repeated := self.keys.first_repeat(run.keys)) is not None:
            raise DuplicateKeyError(
                f"{self.to.path}: cannot resume, as it holds {decode_key(repeated)!r} twice"
            )
        self.keys.add_run(run)
        return len(run.keys)


def _warn_of_kept(partial: Partial) -> None:
    if partial.kept:
        warn(
            f"{partial.final}: the resumed run began without resume=True, and has fewer records than it replaced; "
            f"that is kept as {', '.join(partial.kept)}, to delete if it is not needed"
        )


class AppendingSink(Sink):
    """An output whose records follow one another."""

    appender: Appender

    def __init__(self, to: Destination) -> None:
        super().__init__(to)
        self.ledger: Ledger | None = None
        """What has been appended, so that the result needs no scan; None if that is not known."""
        self._last_start = 0

    def put(self, key: bytes, layout: Layout, pieces: Sequence[Piece]) -> int:
        appender, format, front = self.appender, self.to.format, b""
        self._last_start = offset = appender.size
        if format == "ark":
            front = key + b" "
            offset = appender.append_record(key, layout, pieces)
        else:
            if format == "npz":
                front, layout = npz.frame(key, layout, pieces)  # type: ignore[arg-type]
                offset += len(front)
            elif format != "filetensor" and self.keys:
                raise UsageError(f"a {format} file holds one record; for a file a key, end the path with '/'")
            appender.append([front, *pieces], len(front) + layout.nbytes)
        if (ledger := self.ledger) is not None:
            header_crc = zlib.crc32(pieces[0][: layout.codec.head], zlib.crc32(front))  # type: ignore[arg-type]
            ledger.listing.add(key, offset, layout, header_crc, len(front))
            if ledger.listing.count >= ledger.drain_at:
                ledger.drain()
        return offset

    def put_run(self, run: StoredRun) -> np.ndarray:
        """Write an archive's records that have their keys before them, and give their offsets."""
        rows = run.entries
        self._last_start = start = self.appender.size
        offsets = start + np.cumsum(rows["nbytes"] + rows["key_distance"]) - rows["nbytes"]
        self.appender.append([run.data], len(run.data))
        if self.ledger is not None:
            rows["offset"], rows["file"], rows["codec"] = offsets, 0, self.ledger.listing.number(run.codec)
            self.ledger.listing.add_run(rows, run.keys, run.hashes)
            if self.ledger.listing.count >= self.ledger.drain_at:
                self.ledger.drain()
        return np.asarray(offsets)

    def _require_a_record(self) -> None:
        if not self.keys and self.to.format not in KEYED_FORMATS:
            raise UsageError(
                f"{self.to.path}: nothing was written, and a {self.to.format} file cannot be empty"
            )


class FileSink(AppendingSink):
    """A file that grows as `NAME.partial`, and gets its scp and sidecar when it takes its name."""

    def __init__(self, to: Destination, options: Options) -> None:
        super().__init__(to)
        self._options = options
        self._path = absolute(to.path, options.cwd)
        self._scp = to.scp if to.scp is None or is_stream(to.scp) else absolute(to.scp, options.cwd)
        self._location = location_of(to.path) if to.scp else b""
        self._partial = PartialFile(self._path)

    def open(self, resume: bool) -> None:
        if self.to.format in KEYED_FORMATS:
            self.ledger = Ledger(Listing())
        elif resume:
            raise UsageError(
                f"{self.to.path}: a {self.to.format} file stores no keys, so it cannot be resumed; write a folder"
            )
        if resume:
            self._partial.resume(self._load)
        else:
            self._partial.begin()
        self.appender = self._partial.appender
        self._last_start = self.appender.size

    def _load(self) -> int:
        listing, keys, offsets = recover(self._partial, self.to.format)
        self.ledger = Ledger(listing)
        return self._load_keys(keys, offsets)

    def settle(self) -> None:
        self.keys.repair()
        is_written = self.keys.last_offset() >= self._last_start
        if not is_written and self.appender.size > self._last_start:  # The ledger may have a part of it.
            self.ledger = None
        self._partial.truncate(self.appender.size if is_written else self._last_start)

    def finish(self) -> None:
        partial = self._partial
        self._require_a_record()
        if self.to.format == "npz":
            end_npz(partial.path, self.appender)
        partial.seal()

        def publish() -> None:
            partial.publish(lambda path: count_records(path, self.to.format) > len(self.keys))

        if self._scp is None:
            publish()
        else:
            write_scp(self._scp, scp_lines([(self._location, self.keys.in_order())]), [partial.path], publish)
        self._index()
        _warn_of_kept(partial)

    def _index(self) -> None:
        inputs, listing = one_file(self._path), None if self.ledger is None else self.ledger.whole()
        self.ledger = None
        if not self.remembers_keys:
            self.keys = WrittenKeys()
        # Text says too little of its kind for our listing to be sure of agreeing with a later scan.
        if listing is None or self.to.text or not all(codec.head for codec in listing.codecs):
            Index(inputs, self._options)
        else:
            version = identify(self._partial.fd, os.fstat(self._partial.fd))
            save_scans(inputs, self._options, [Scan(Role.DATA, version, listing, self.to.format)])

    def abandon(self, *, keep: bool) -> None:
        self._partial.abandon(keep=keep)


class StreamSink(AppendingSink):
    """Standard output, a command, a pipe or a device. Each record is sent at once, and cannot be taken back."""

    def __init__(self, to: Destination) -> None:
        super().__init__(to)
        self._stack = contextlib.ExitStack()

    def open(self, resume: bool) -> None:
        if resume or self.to.format == "npz":
            raise UsageError(
                f"{self.to.path}: an npz and resume=True need a regular file, which can be read back"
            )
        self.appender = Appender(self._stack.enter_context(open_stream(self.to.path)))

    def _refuse_if_torn(self) -> None:
        if self.appender.is_torn:
            raise FileError(f"{self.to.path}: a write was cut short, so the output may end inside a record")

    def put(self, key: bytes, layout: Layout, pieces: Sequence[Piece]) -> int:
        self._refuse_if_torn()
        offset = super().put(key, layout, pieces)
        self.appender.file.flush()
        return offset

    def put_run(self, run: StoredRun) -> np.ndarray:
        self._refuse_if_torn()
        offsets = super().put_run(run)
        self.appender.file.flush()
        return offsets

    def settle(self) -> None:
        self.keys.repair()

    def finish(self) -> None:
        self._stack.close()
        self._refuse_if_torn()
        self._require_a_record()

    def abandon(self, *, keep: bool) -> None:
        # Whatever stopped the run is the error to report.
        with contextlib.suppress(OSError, Error):
            self._stack.close()


class FolderSink(Sink):
    """A file for each key. A key with slashes goes into subfolders."""

    def __init__(self, to: Destination, options: Options, suffix: str) -> None:
        if not re.fullmatch(r"\.[^./\0]+", suffix):
            raise UsageError(f"{option('suffix', suffix)} must be a dot and one word, such as '.cmp'")
        super().__init__(to)
        self._path, self._suffix, self._options = absolute(to.path, options.cwd), suffix, options
        self._partial = PartialFolder(self._path)
        self._was_there = os.path.isdir(self._path) and bool(os.listdir(self._path))
        self._last_key: bytes | None = None

    def open(self, resume: bool) -> None:
        if resume:
            self._partial.resume(self._load)
        else:
            self._partial.begin()

    def _load(self) -> int:
        partial = self._partial
        folders = [partial.path, partial.final] if partial.action == "continues" else [partial.path]
        names = {name for folder in folders for name in files_in(folder) if name.endswith(self._suffix)}
        keys = b"".join(os.fsencode(name.removesuffix(self._suffix)) + b"\0" for name in names)
        # Files of another suffix are work too.
        return self._load_keys(keys, np.zeros(keys.count(0), np.int64)) or partial.has_content()

    def check_key(self, key: str) -> bytes:
        name = archive_key(key)
        parts = (name + os.fsencode(self._suffix)).split(b"/")
        are_plain = all(0 < len(part) <= _MAX_FILE_NAME and not part.startswith(b".") for part in parts)
        if not are_plain or any(os.fsdecode(part).endswith((PARTIAL, SUFFIX)) for part in parts):
            raise UsageError(
                f"the key {key[:80]!r} cannot name a file here: a part of it between slashes is empty, "
                f"is too long, starts with '.', or ends with {PARTIAL} or {SUFFIX}"
            )
        return name

    def _check_place(self, final: str) -> None:
        """Refuse now what could not be moved into the finished folder, or would leave it."""
        refuse_protected(final)
        if os.path.isdir(final):
            raise UsageError(f"a file cannot replace the folder {final}")
        folder = os.path.dirname(final)
        while folder != self._partial.final:
            if os.path.islink(folder) or os.path.isfile(folder):
                raise UsageError(f"{folder} is a link or a file, and keys go only into real subfolders")
            folder = os.path.dirname(folder)

    def put(self, key: bytes, layout: Layout, pieces: Sequence[Piece]) -> int:
        name = os.fsdecode(key) + self._suffix
        path, final = os.path.join(self._partial.path, name), os.path.join(self._partial.final, name)
        if self._was_there:
            self._check_place(final)
        self._last_key = key
        if "/" in name:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        with replacing(path, [final] if self._was_there else []) as file:
            Appender(file).append(pieces, layout.nbytes)
        return 0

    def settle(self) -> None:
        self.keys.repair()
        if self._last_key is not None and self._last_key not in self.keys:
            whole.remove(os.path.join(self._partial.path, os.fsdecode(self._last_key) + self._suffix))

    def finish(self) -> None:
        self._partial.seal()
        self._partial.publish(lambda path: sum(1 for _ in files_in(path)) > len(self.keys))
        # Other files in the folder are not ours to judge.
        if not self._was_there and self.keys:
            is_nested = any("/" in name for name in files_in(self._path))
            options = self._options._replace(keys="path") if is_nested else self._options
            Index(find_inputs((self._path,), options), options)
        _warn_of_kept(self._partial)

    def abandon(self, *, keep: bool) -> None:
        self._partial.abandon(keep=keep)
