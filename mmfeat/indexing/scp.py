"""The judge of scp lines: it follows a line to its record, and makes sure that this is the one the key means."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import re
from collections.abc import Callable
from zlib import crc32

import numpy as np

from ..caching import cached_property
from ..errors import Damage, Error, FormatError, StaleIndexError, Truncated, option, warn
from ..formats.codec import Codec, Layout
from ..formats.kaldi import matrix, records
from ..formats.kaldi.kinds import Kinds, readings_of
from ..formats.kaldi.settling import is_doubtful, settle_kinds
from ..formats.listing import Listing, decode_key
from ..options import Options
from ..record import SMALL_RECORD, Record
from ..storage import pool
from ..storage.buffered import Buffered
from ..storage.source import NOTHING, Source, Window
from ..storage.version import UNSEEN
from .archives import Archives
from .content import hints_for
from .files import Role
from .index import Index, own_index
from .renaming import Line, is_renaming
from .scanning import scan_source
from .table import AFTER_OFFSET, BEFORE_KEY, Entry

SMALL_ARCHIVE = 16 << 20
"""An archive below this size is simply scanned when in any doubt."""

_MATRIX_HEADER, _VECTOR_HEADER = 32, matrix.MARKED[b"FV "].head
# Enough for the header of a matrix or of a usual wave.
_LEAST_REACH = 96
_MAY_START_RECORD = re.compile(rb"\s|.(?:\0|RIF| \[|NPY|AUDI)", re.DOTALL)
_MATRICES = {matrix.MARKER + token: codec for token, codec in matrix.MARKED.items()}
_USUAL_KEY_BYTES = bytes(byte for byte in range(128) if chr(byte).isalnum()) + b"-_"


def key_byte_flags(key_bytes: bytes) -> bytes:
    """For each byte, whether it could be part of a key rather than the end of the record before it."""
    flags = bytearray(256)
    for byte in key_bytes:
        flags[byte] = True
    return bytes(flags)


class Judge:
    """Judges locations in one file that come with no list, as those of Lhotse and `load_mat` do."""

    _is_key_byte = key_byte_flags(_USUAL_KEY_BYTES)

    def __init__(
        self, source: Source, options: Options, discard_index: Callable[[], None] | None = None
    ) -> None:
        self.source, self._options, self._discard_index = source, options, discard_index
        self._trusts_offsets, self._kind = options.renamed, options.kind
        self._matrices = {} if options.format else _MATRICES
        self._last_vector: dict[bytes, tuple[Codec, int, int, int]] = {}
        self._reach = AFTER_OFFSET
        """How far past an offset to read, going by the last record."""
        self._own_index: Index | None = None

    def release(self) -> None:
        self._own_index = None

    def follow(
        self,
        label: str,
        key: bytes,
        offset: int,
        held: Window = NOTHING,
        row: int = 0,
        ahead: int = 0,
        will_be_read: bool = False,
    ) -> Record:
        """The record at `offset`, or the whole file's if that is not positive. It will go by `label`.

        Its `key` is compared with the stored one, unless it is empty. If its header is not among the `held` bytes,
        it is read here, and as far as `ahead` bytes into the record. If a large record `will_be_read`, the check of the
        file's version that follows that read vouches for this one too.
        """
        source = self.source
        size, owes_check = source.size, False
        try:
            if not 0 < offset <= size:
                if offset > size:
                    raise self._stale(key, offset, f"the file has only {size} bytes")
                return self._whole_file(label, key)
            key_distance = len(key) + 1 if key else 0
            start = offset - key_distance - BEFORE_KEY
            start = start if start > 0 else 0
            buffer, base = held
            if held is NOTHING or start < base or min(offset + _MATRIX_HEADER, size) > base + len(buffer):
                stop = offset + (ahead if ahead > self._reach else self._reach)
                owes_check = will_be_read
                read = source.read_unchecked if owes_check else source.read
                buffer, base = held = read(start, stop if stop < size else size), start
            pos = offset - base
            if key:
                front = pos - key_distance
                has_own_key = front >= 0 and buffer[front : pos - 1] == key and buffer[pos - 1] in b" \t"
                if has_own_key and front and self._is_key_byte[buffer[front - 1]]:
                    # What looks like the key may be only the end of a longer one.
                    has_own_key = self._trusts_offsets or self._is_whole_key(held, key, offset, row)
                if not has_own_key:
                    if not self._trusts_offsets:
                        return self._ask_archive(label, key, offset, held)
                    key_distance = 0
            if known := self._last_vector.get(header := buffer[pos : pos + _VECTOR_HEADER]):
                codec, nbytes, rows, cols = known
            elif marked := self._matrices.get(header[:5]):
                codec, nbytes, rows, cols = matrix.parse(marked, buffer, pos, len(buffer))
                if codec.head == _VECTOR_HEADER:  # Embeddings all have one header, so it is parsed once.
                    self._last_vector = {header: (codec, nbytes, rows, cols)}
            elif layout := self._parse(held, key, offset, has_own_key=key_distance > 0):
                codec, nbytes, rows, cols = layout
                held = source.window_from(held, start, offset + codec.head)
            else:
                return self._ask_archive(label, key, offset, held)
            if offset + nbytes > size:
                raise Truncated(nbytes, size - offset)
            if nbytes > SMALL_RECORD and codec.header_decides:  # Its values will get a read of their own.
                owes_check = False
                self._reach = _LEAST_REACH
            else:
                self._reach = nbytes if known and nbytes > _LEAST_REACH else AFTER_OFFSET
        except Damage as damage:
            raise damage.at(source.path, max(offset, 0), decode_key(key) if key else None) from None
        finally:
            if owes_check:
                source.check()
        return Record(
            label, source, offset, codec, nbytes, rows, cols, held, key_distance, key, self._discard_index
        )

    def _parse(self, held: Window, key: bytes, offset: int, *, has_own_key: bool) -> Layout | None:
        """Any kind of record. None if only the archive's other records can tell what it is."""
        (buffer, base), source, kind = held, self.source, self._kind
        # With no key to go by, the middle of a binary record must not pass for a line of text.
        if not (has_own_key or _MAY_START_RECORD.match(buffer, offset - base - 1)):
            raise self._stale(key, offset, "no record starts there")
        layout = records.parse_at(source, offset, kind, held=held)
        if kind or not isinstance(layout, Layout):
            readings, kinds = readings_of(layout), Kinds(kind)
            if len(readings) > 1 and not kind and key:
                return None
            kinds.admit(readings)
            layout = readings[kinds.choose(readings)]
        # A cut record can pass for a scalar or for a last line.
        may_be_cut = not layout.codec.ndim or (layout.codec.is_text and offset + layout.nbytes == source.size)
        return None if may_be_cut and has_own_key else layout

    def _whole_file(self, label: str, key: bytes) -> Record:
        source, options = self.source, self._options
        salvage = options.salvage and not options.thorough
        options = options._replace(format=options.kind, column=None, salvage=salvage)
        scan = scan_source(source, UNSEEN, None, options)
        rows, keys, _ = scan.listing.finish()
        if scan.problem:
            # Of a cut file that is one record, only audio leaves a part worth having.
            if scan.format != "audio" or not len(rows):
                raise FormatError(scan.problem)
            warn(f"only the samples before the damage are kept: {scan.problem}")
        # A lone record under another key is fine in an npz or a command's output, but not in an archive.
        misnamed = key and scan.format == "ark" and not scan.listing.uses_stem and keys[:-1] != key
        if scan.role != Role.DATA or len(rows) != 1 or (misnamed and not source.path.endswith("|")):
            whose = f" for {decode_key(key)!r}" if key else ""
            raise FormatError(
                f"{source.path}: the location{whose} names this whole file, which holds {len(rows)} keyed "
                "records; it lacks an offset or is cut short"
            )
        entry = Entry._make(rows[0].item())
        return self._as_listed(label, key, keys[:-1], entry, list(scan.listing.codecs), NOTHING)

    def _as_listed(
        self, label: str, key: bytes, stored_key: bytes, entry: Entry, codecs: list[Codec], held: Window
    ) -> Record:
        """A record as its file's own scan found it. Under another key, only its header can be checked."""
        _, offset, nbytes, rows, cols, _, number, crc, distance, _ = entry
        source, codec = self.source, codecs[number - 1]
        if distance and stored_key != key:
            crc, distance = crc32(source.read(offset, offset + codec.head)), 0
        return Record(
            label, source, offset, codec, nbytes, rows, cols, held, distance, key, self._discard_index, crc
        )

    def _archive_index(self) -> Index:
        if (index := self._own_index) is None:
            index = self._own_index = own_index(self.source.path, self.source.version, self._options)
            pool.admit(self)
        return index

    def _ask_archive(self, label: str, key: bytes, offset: int, held: Window) -> Record:
        """Ask the archive's own index which record lies at the offset, and whether this key may mean it."""
        index = self._archive_index()
        archive = index.whole()
        found = archive.find(key) if key else None
        if found and found[1].offset == offset:
            return self._as_listed(label, key, key, found[1], archive.codecs, held)
        at = bisect.bisect_left(archive.rows["offset"], offset)
        if at == len(archive) and (damage := index.damage()):
            raise FormatError(f"{damage[0]}; so {_subject(key)} at byte {offset} cannot be read")
        if at == len(archive) or (entry := archive.entry(at)).offset != offset:
            raise self._stale(key, offset, "no record starts there")
        stored = archive.key_of(entry)
        if key and stored != key and not (self._trusts_offsets or self._is_renamed(is_elsewhere=bool(found))):
            raise self._stale(key, offset, f"the record there is {decode_key(stored)!r}", may_be_renamed=True)
        return self._as_listed(label, key, stored, entry, archive.codecs, held)

    def _is_renamed(self, *, is_elsewhere: bool) -> bool:
        """Whether a key may mean a record that is stored under another."""
        return not is_elsewhere

    def _is_whole_key(self, held: Window, key: bytes, offset: int, row: int) -> bool:
        """Whether the key before the offset is surely all of the stored one, although 1 is also the end of 11."""
        return self.source.size >= SMALL_ARCHIVE and not key.isdigit()

    def _stale(
        self, key: bytes, offset: int, finding: str, *, may_be_renamed: bool = False
    ) -> StaleIndexError:
        remedy = f", or pass {option('renamed', True)} if the scp renames keys on purpose" * may_be_renamed
        return StaleIndexError(
            f"{self.source.path}: {_subject(key)} should be at byte {offset}, but {finding}; the archive was "
            f"cut or rewritten, so make the scp again (mmfeat index ARCHIVE --scp OUT){remedy}"
        )


def _subject(key: bytes) -> str:
    return repr(decode_key(key)) if key else "a record"


class Lines:
    """What the judges of one index share: its lines, by the file that they name."""

    def __init__(self, archives: Archives) -> None:
        self.index = index = archives.index
        self._archives = archives
        in_this_list = bytes.fromhex(index.table.header.key_bytes) + b"-_0123456789"
        self.is_key_byte = key_byte_flags(bytes(range(33, 255)) if index.options.thorough else in_this_list)

    @cached_property
    def _by_file(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows in order of their files, and where each file's rows start among them."""
        table = self.index.whole()
        counts = np.bincount(table.rows["file"], minlength=len(table.files))
        order = np.argsort(table.rows["file"], kind="stable").astype(np.uint32)
        return order, np.append(0, np.cumsum(counts))

    @cached_property
    def settled_codecs(self) -> dict[int, Codec]:
        """For each archive of one codec, that codec when all the archives are judged together."""
        rows, options = self.index.whole().rows, self.index.options
        sources: dict[int, Source] = {}
        listings: dict[int, Listing] = {}
        for file in np.unique(rows["file"][rows["offset"] > 0]).tolist():
            with contextlib.suppress(Error):  # A missing file is an error only for whoever reads it.
                source = sources[file] = self._archives.open(file)
                if source.peek(int(rows["offset"][self._first_row(file)]), 5) not in _MATRICES:
                    listings[file] = own_index(source.path, source.version, options).whole().listing()
        settled = settle_kinds(listings, lambda file: Buffered(sources[file]))
        return {file: next(iter(each.codecs)) for file, each in settled.items() if len(each.codecs) == 1}

    def judge(self, source: Source, file: int, *, is_cut: bool) -> Judge:
        """A manifest's cuts go by ids of their own, so its other lines are no evidence."""
        return (
            Judge(source, self.index.options, self.index.discard) if is_cut else ListJudge(source, self, file)
        )

    def _first_row(self, file: int) -> int:
        order, bounds = self._by_file
        return int(order[bounds[file]])

    def into(self, file: int) -> list[Line]:
        table, (order, bounds) = self.index.whole(), self._by_file
        rows = order[bounds[file] : bounds[file + 1]]
        ranged = np.zeros(len(rows), bool) if table.ranges is None else table.ranges[rows].max(1) >= 0
        columns = table.packed_keys(rows).split(b"\0"), table.rows["offset"][rows].tolist(), ranged.tolist()
        return [line for line in map(Line, *columns) if line.offset > 0]


class ListJudge(Judge):
    """Judges the lines of one list that point into one file. The list's other lines are its evidence."""

    def __init__(self, source: Source, lines: Lines, file: int) -> None:
        super().__init__(source, lines.index.options, lines.index.discard)
        self._lines, self._file, self._is_key_byte = lines, file, lines.is_key_byte

    @cached_property
    def _is_newer(self) -> bool:
        """Whether the archive was written after the list."""
        index = self._lines.index
        return self.source.version.mtime_ns > index.file(index.file(self._file).parent).version.mtime_ns

    @cached_property
    def _verdict(self) -> bool:
        lines, archive = self._lines, self._archive_index().whole()
        is_only_line = len(lines.index.table) == 1
        return is_renaming(
            lines.into(self._file), archive, is_newer=self._is_newer, is_only_line=is_only_line
        )

    @cached_property
    def _settled_codec(self) -> Codec | None:
        """What the list's other archives make of this one's records, if these say too little themselves."""
        archive = self._archive_index().whole()
        is_open = len(archive.codecs) == 1 and not hints_for(self.source.path, self._options).kind
        if is_open and is_doubtful(archive.codecs[0], archive.rows["rows"]):
            return self._lines.settled_codecs.get(self._file)
        return None

    def _ask_archive(self, label: str, key: bytes, offset: int, held: Window) -> Record:
        record = super()._ask_archive(label, key, offset, held)
        if (codec := self._settled_codec) is None or codec is record.codec:
            return record
        layout = readings_of(records.parse_at(self.source, offset, codec.kind, held=held))[codec.kind]
        record.codec, record.nbytes, record.length, record.cols = codec, *layout[1:]
        record.header_crc = crc32(self.source.read(offset - record.key_distance, offset + codec.head))
        return record

    def _is_renamed(self, *, is_elsewhere: bool) -> bool:
        self._trusts_offsets = self._verdict  # Then every line's offset has been seen to start a record.
        return self._verdict

    def _is_whole_key(self, held: Window, key: bytes, offset: int, row: int) -> bool:
        """Sure if the previous line's record ends where the key starts.

        Scanning a large archive is dear, so it is also believed if the archive is no newer than the list, and no
        longer key of the list fits there. Keys that are bare numbers end one another too often for that.
        """
        if self._own_index is not None:
            return False  # The archive's own index will tell.
        source, table, start = self.source, self._lines.index.whole(), offset - len(key) - 1
        may_believe = not (self._options.thorough or key.isdigit()) and source.size >= SMALL_ARCHIVE
        if may_believe and not self._is_newer:
            buffer, base = held  # It starts at least `BEFORE_KEY` bytes before the key.
            before = buffer[max(0, start - 64) - base : start - base]
            count = len(list(itertools.takewhile(self._is_key_byte.__getitem__, reversed(before))))
            return not any(table.find(before[-size:] + key) for size in range(1, count + 1))
        previous = table.entry(row - 1) if row else None
        if previous is None or previous.file != self._file or not 0 < previous.offset < start:
            return False
        try:
            readings = readings_of(records.parse_at(source, previous.offset, self._kind, held=held))
        except Damage:
            return False
        return previous.offset + next(iter(readings.values())).nbytes == start
