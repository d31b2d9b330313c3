"""Where encoded records go: one file that holds them all, or a folder with a file for each."""

from __future__ import annotations

import contextlib
import os
import re
import zlib
from typing import Any

import numpy as np

from .. import formats
from ..atomic import replacing
from ..errors import FormatError, TruncatedError, UsageError
from ..formats import npz
from ..formats.codec import Layout
from ..formats.listing import BOM, KEY, MAX_KEY, Hints, Listing, decode_key, encode_key
from ..indexing.catalog import Index, save_scans
from ..indexing.inputs import find_inputs, one_file
from ..indexing.scanning import Scan
from ..indexing.table import DATA
from ..options import Options
from ..storage.local import open_source
from ..storage.source import Buffered
from ..storage.version import identify
from .copying import StoredRun
from .gathering import Gatherer
from .partial import PartialFile, PartialFolder

_KEY = re.compile(KEY)
_MAX_FILE_NAME = 255


def archive_key(key: Any) -> bytes:
    """The key as an archive stores it, or a `UsageError` if it cannot."""
    if (
        type(key) is str
        and key.isascii()
        and key.isprintable()
        and " " not in key
        and 0 < len(key) <= MAX_KEY
    ):
        return key.encode()
    try:
        name = encode_key(key)
    except (AttributeError, UnicodeError):
        raise UsageError(f"the key {key!r} is not a string that UTF-8 can encode") from None
    if not _KEY.fullmatch(name) or not (key.isascii() or (key.split() == [key] and not name.startswith(BOM))):
        raise UsageError(
            f"the key {key[:80]!r} is empty, over {MAX_KEY} bytes, or has whitespace or control characters"
        )
    return name


class FileSink:
    """Appends to one file, and lists what it appends so that the result needs no scan."""

    def __init__(self, path: str, name: str, options: Options, resume: bool, text: bool) -> None:
        self._path, self._format, self._options, self._text = path, name, options, text
        self._stem = formats.split_name(path)[0]
        if resume and name not in ("ark", "npz"):
            raise UsageError(f"{path}: a {name} file stores no keys, so it cannot be resumed; write a folder")
        self.partial = PartialFile(path, resume)
        self.listing = Listing()
        self._gatherer = Gatherer(self.partial, self.listing)

    def recover(self) -> list[tuple[bytes, int]]:
        """Keep the whole records of an earlier run, and give their keys and offsets."""
        partial = self.partial
        if not partial.size:
            return []
        source, found, damage = Buffered(open_source(partial.path, None, "pread")), Listing(), None
        try:
            formats.FORMATS[self._format].scan(source, Hints(self._stem), found)
        except FormatError as error:
            damage = error
        rows, packed, hashes = found.finish()
        keys, codecs = packed.split(b"\0")[:-1], [None, *found.codecs]
        if keys and self._format == "ark":
            # A torn record can pass for a shorter line, or for a scalar.
            codec, end = codecs[rows["codec"][-1]], int(rows["offset"][-1] + rows["nbytes"][-1])
            if codec.name == "int" if codec.head else source.read(end - 1, end) != b"\n":
                rows, keys, hashes = rows[:-1], keys[:-1], hashes[:-1]
        end = int(rows["offset"][-1] + rows["nbytes"][-1]) if keys else 0
        # After a power cut, the end of a file may be zeros.
        if damage and not isinstance(damage, TruncatedError):
            if any(source.peek(at, 1 << 20).strip(b"\0") for at in range(end, source.size, 1 << 20)):
                raise FormatError(f"cannot resume, as more than the last record is damaged: {damage}")
            if keys and source.read(end - 1, end) == b"\0":  # They may begin inside the last record.
                rows, keys, hashes = rows[:-1], keys[:-1], hashes[:-1]
                end = int(rows["offset"][-1] + rows["nbytes"][-1]) if keys else 0
        partial.truncate(end)
        self.listing.codecs = found.codecs
        self.listing.add_run(rows.copy(), b"\0".join([*keys, b""]), hashes)
        return list(zip(keys, rows["offset"].tolist(), strict=True))

    def check_key(self, key: Any) -> bytes:
        if self._format not in ("ark", "npz", "filetensor") and self.listing.count:
            raise UsageError(
                f"a {self._format} file holds one record; for a file a key, end the path with '/'"
            )
        return archive_key(key)

    def put(self, key: bytes, record: Layout, pieces: list[Any]) -> int:
        """Write a record, and give its offset."""
        front = b""
        if self._format == "ark":
            if (offset := self._gatherer.hold(key, record, pieces)) is not None:
                return offset
            front = key + b" "
        elif self._format == "npz":
            record, pieces = npz.frame(decode_key(key), record, pieces)
        offset = self.partial.size + len(front)
        self.partial.append([front, *pieces], len(front) + record.nbytes)
        check = zlib.crc32(pieces[0][: record.codec.head], zlib.crc32(front))
        self.listing.add(key, offset, record, check, len(front))
        return offset

    def put_run(self, run: StoredRun) -> list[int]:
        """Write records that have their keys before them, and give their offsets."""
        self._gatherer.flush()
        rows = run.entries
        rows["offset"] = self.partial.size + np.cumsum(rows["nbytes"] + rows["key_distance"]) - rows["nbytes"]
        rows["file"], rows["codec"] = 0, self.listing.number(run.codec)
        self.partial.append([run.data], len(run.data))
        self.listing.add_run(rows, run.keys, run.hashes)
        return rows["offset"].tolist()

    def save_held(self) -> None:
        """For a run that ends unfinished. Whatever stopped it is the error to report, not a failure here."""
        with contextlib.suppress(OSError):
            self._gatherer.flush()

    def seal(self) -> None:
        self._gatherer.flush()
        partial = self.partial
        if self._format == "npz":
            source = Buffered(open_source(partial.path, None, "pread"))
            # In a buffer first: the members are read from the same file while it is made.
            directory = _Tail(partial.size)
            npz.write_directory(source, directory)  # type: ignore[arg-type]
            partial.append([directory.data], len(directory.data))
        elif not self.listing.count and self._format != "ark":
            raise UsageError(f"{self._path}: nothing was written, and a {self._format} file cannot be empty")
        partial.seal()

    def index(self, count: int) -> None:
        inputs, listing = one_file(self._path), self.listing
        # Text says too little of its kind for our listing to be sure of agreeing with a later scan.
        if (
            listing.count != count  # A write was interrupted.
            or self._text
            or any(not codec.head for codec in listing.codecs)
            or self._format not in ("ark", "npz")
        ):
            Index(inputs, self._options)
            return
        version = identify(self.partial.fd, os.fstat(self.partial.fd))
        save_scans(inputs, self._options, [Scan(DATA, version, listing, self._format)])


class _Tail:
    """Collects what is written after the first `start` bytes of a file."""

    def __init__(self, start: int) -> None:
        self._start = start
        self.data = bytearray()

    def tell(self) -> int:
        return self._start + len(self.data)

    def write(self, data: bytes) -> int:
        self.data += data
        return len(data)

    def flush(self) -> None:
        pass


class FolderSink:
    def __init__(self, path: str, suffix: str, options: Options, resume: bool) -> None:
        if not re.fullmatch(r"\.[^./\0]+", suffix):
            raise UsageError(f"suffix={suffix!r} must be a dot and one word, such as '.cmp'")
        self._path, self._suffix, self._options = path, suffix, options
        self.partial = PartialFolder(path, resume)
        self._was_there = os.path.isdir(path) and bool(os.listdir(path))

    def recover(self) -> list[tuple[bytes, int]]:
        names = os.listdir(self.partial.final if self.partial.continues_final else self.partial.path)
        return [(os.fsencode(name[: -len(self._suffix)]), 0) for name in names if name.endswith(self._suffix)]

    def check_key(self, key: Any) -> bytes:
        name = archive_key(key)
        if b"/" in name or name.startswith(b".") or len(name + os.fsencode(self._suffix)) > _MAX_FILE_NAME:
            raise UsageError(
                f"the key {key[:80]!r} cannot name a file here: it has a '/', starts with '.', or is too long"
            )
        return name

    def put(self, key: bytes, record: Layout, pieces: list[Any]) -> int:
        with replacing(os.path.join(self.partial.path, os.fsdecode(key) + self._suffix)) as file:
            file.writelines(pieces)
        return 0

    def save_held(self) -> None:
        pass

    def seal(self) -> None:
        self.partial.seal()

    def index(self, count: int) -> None:
        # Other files in the folder are not ours to judge.
        if not self._was_there and os.listdir(self._path):
            Index(find_inputs((self._path,), self._options), self._options)
