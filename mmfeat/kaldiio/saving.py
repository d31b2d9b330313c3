"""kaldiio's writers. They also write to pipes and open files, so they make no sidecar and cannot resume."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from ..atomic import writing_errors
from ..errors import Error, UsageError, marked
from ..formats.codec import Layout
from ..formats.kaldi import matrix, records
from ..formats.listing import decode_key
from ..formats.lists import location_of
from ..write.appending import Appender
from ..write.destinations import as_location, check_scp, open_whole, refuse_protected
from ..write.empties import Empties
from ..write.keys import archive_key
from ..write.streams import is_stream
from .files import check_endian, parse_specifier

_SEQUENCE = tuple | list
_NO_META: dict[str, Any] = {}


def _encoding(text: bool, *others: Any) -> tuple[Any, ...]:
    return (text, *others) if text or any(other is not None for other in others) else ()


def _encode(
    value: Any,
    text: bool = False,
    method: int | None = None,
    function: str | None = None,
    options: Any = None,
) -> tuple[Layout, list[Any]]:
    rate = None
    if isinstance(value, _SEQUENCE) and len(value) == 2:
        first, second = (hasattr(part, "__len__") for part in value)
        if first != second:
            rate, value = value if second else value[::-1]
    if function == "numpy":
        return records.encode_npy(value)
    if function in ("soundfile", "soundfile_flac"):
        if rate is None:
            raise UsageError("must be (rate, array) to be written by soundfile")
        return records.encode_audio(value, rate, **{"format": function[10:] or "wav", **(options or {})})
    if function is not None:
        raise UsageError(
            f"cannot have write_function={function!r}; there are numpy and soundfile, and no pickles"
        )
    if rate is not None and getattr(value, "dtype", None) == np.uint8:  # To kaldiio that is 8-bit PCM.
        value = (value.astype(np.int16) - 128) << 8
    if method is not None and method not in matrix.METHODS:
        raise UsageError(f"cannot have compression_method={method!r}; Kaldi's methods are 1 to 7")
    layout, pieces = records.encode(
        value, {} if rate is None else {"rate": rate}, compress=None if text else method, as_text=text
    )
    # In brackets, as kaldiio writes them and omniio needs them.
    if text and layout.codec.kind == "ints":
        pieces = [b" [ %s]\n" % pieces[0][:-1]]
        layout = layout._replace(nbytes=len(pieces[0]))
    return layout, pieces


def _is_plain_file(target: Any) -> bool:
    return isinstance(target, str | os.PathLike) and not is_stream(as_location(target))


def _open(stack: contextlib.ExitStack, target: Any, mode: str) -> Any:
    """`mode` is append, whole (named when complete) or growing. Views of a replaced file stay valid."""
    if not isinstance(target, str | os.PathLike):
        return target
    location = as_location(target)
    with writing_errors(location):
        if isinstance(target, str) and location.endswith("|"):
            raise UsageError(f"{target!r}: a command to write to starts with '|'")
        if mode == "whole" or is_stream(location):
            return stack.enter_context(open_whole(location))
        if mode == "growing":
            with open_whole(location):
                pass
        return stack.enter_context(open(location, "ab"))


def _binary(file: Any) -> Any:
    if not isinstance(file, io.TextIOBase):
        return file
    if not hasattr(file, "buffer"):
        raise UsageError("an archive needs a binary file, as from open(path, 'wb')")
    file.flush()
    return file.buffer


class _Output:
    """An archive and perhaps its scp, whose lines are in the order of writing."""

    def __init__(self, ark: Any, scp: Any, mode: str, flush: bool = False) -> None:
        self._flush = flush
        name = ark if isinstance(ark, str | os.PathLike) else getattr(ark, "name", None)
        self._empties = Empties(str(name or "the archive"))
        if scp is not None and (not _is_plain_file(name) or str(name).startswith("<")):
            raise UsageError("an scp can point only into an archive that is a file with a name")
        if isinstance(scp, str | os.PathLike):
            check_scp(as_location(scp), [str(name)])
        if _is_plain_file(ark):
            refuse_protected(os.fspath(ark))  # Before the old scp is emptied.
        # Closed last to first: the old scp goes, then the archive takes its name, then the new scp.
        with contextlib.ExitStack() as stack:
            # Opening a growing file empties it, so the old scp must wait until the archive has opened.
            if mode == "growing":
                ark = _open(stack, ark, mode)
            self._scp = None if scp is None else _open(stack, scp, mode)
            self._ark = Appender(_binary(_open(stack, ark, mode)))
            if mode == "whole" and _is_plain_file(scp) and _is_plain_file(ark):
                stack.push(lambda failed, *_: self._retire(scp) if failed is None else None)
            if scp is not None:
                self._location, self._ark.size = location_of(str(name)), self._ark.file.tell()
            self.stack = stack.pop_all()

    def _retire(self, scp: Any) -> None:
        self._ark.file.flush()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(os.path.realpath(scp))

    def write(self, key: str, value: Any, encoding: tuple[Any, ...]) -> None:
        """`encoding` holds the arguments of `_encode`, and is empty if none was given."""
        name = archive_key(key)
        try:
            if encoding or type(value) is not np.ndarray:
                layout, pieces = _encode(self._empties.typed(key, value), *encoding)
            else:
                layout, pieces = records.encode(value, _NO_META)
        except UsageError as error:
            raise UsageError(f"the value of {key!r} {marked(error)}") from None
        offset = self._ark.append_record(name, layout, pieces)
        if self._scp is not None:
            line = b"%s %s:%d\n" % (name, self._location, offset)
            self._scp.write(decode_key(line) if isinstance(self._scp, io.TextIOBase) else line)
        if self._flush:
            for file in filter(None, (self._ark.file, self._scp)):
                file.flush()
        if layout.codec is not self._empties.codec:
            self._empties.follow(layout.codec)


def save_ark(
    ark: Any,
    array_dict: Mapping[str, Any],
    scp: Any = None,
    append: bool = False,
    text: bool = False,
    endian: str = "<",
    compression_method: int | None = None,
    write_function: str | None = None,
    write_kwargs: Mapping[str, Any] | None = None,
) -> None:
    """Write arrays, or `(rate, samples)` pairs, to an archive and its scp: paths or open files."""
    check_endian(endian)
    output = _Output(ark, scp, "append" if append else "whole")
    with output.stack:
        encoding = _encoding(text, compression_method, write_function, write_kwargs)
        for key, value in array_dict.items():
            output.write(key, value, encoding)


def save_mat(fname: Any, array: Any, endian: str = "<", compression_method: int | None = None) -> int:
    """Write one keyless record, and give its size."""
    check_endian(endian)
    try:
        layout, pieces = _encode(array, False, compression_method, None, None)
    except UsageError as error:
        raise UsageError(f"{fname}: the array {marked(error)}") from None
    with contextlib.ExitStack() as stack:
        Appender(_binary(_open(stack, fname, "whole"))).append(pieces, layout.nbytes)
    return layout.nbytes


class WriteHelper:
    """Writes to ``ark:...`` or ``ark,scp:...``. As with kaldiio, the files grow under their own names."""

    def __init__(
        self,
        wspecifier: str,
        compression_method: int | None = None,
        write_function: str | None = None,
        write_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        parsed = parse_specifier(wspecifier)
        if parsed["ark"] is None:
            raise UsageError(f"{wspecifier!r} names no archive; write ark:a.ark or ark,scp:a.ark,a.scp")
        self._encoding = _encoding(parsed["t"], compression_method, write_function, write_kwargs)
        self._output: _Output | None = _Output(parsed["ark"], parsed["scp"], "growing", parsed["f"])

    def __call__(self, key: str, array: Any) -> None:
        if self._output is None:
            raise UsageError("the WriteHelper is closed")
        self._output.write(key, array, self._encoding)

    __setitem__ = __call__

    @property
    def closed(self) -> bool:
        return self._output is None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: Any) -> None:
        output, self._output = self._output, None
        try:
            if output is not None:
                output.stack.close()  # Also after an exception, so that a command gets the records so far.
        except (OSError, Error):
            if raised[0] is None:  # Otherwise that is the error to report.
                raise

    def close(self) -> None:
        self.__exit__(None, None, None)
