"""Writing the scp of new archives."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from ..atomic import replacing, writing_errors
from .keys import SortedKeys
from .streams import is_stream, open_stream


def _as_grid(strings: np.ndarray) -> np.ndarray:
    """A row of bytes for each string, filled up with NULs."""
    return strings.astype(bytes).view(np.uint8).reshape(len(strings), -1)


def _digits(numbers: np.ndarray) -> np.ndarray:
    """A row of decimal digits for each positive number, after NULs."""
    columns = []
    while numbers.any():
        tens = numbers // 10
        columns.append((numbers - 10 * tens + ord("0")).astype(np.uint8) * (numbers > 0))
        numbers = tens
    return np.array(columns[::-1]).T


def scp_lines(archives: Sequence[tuple[bytes, SortedKeys]]) -> Iterator[bytes]:
    """The lines for some archives, given by location and keys: in Kaldi's order, and many at a time."""
    count = len(archives)
    middles = _as_grid(np.array([b" %s:" % location for location, _ in archives]))
    # Each offset carries the number of its archive through the merge.
    runs = [
        SortedKeys(run.keys, run.offsets * count + number) if count > 1 else run
        for number, (_, run) in enumerate(archives)
    ]
    for step in SortedKeys.merged(runs).in_steps():
        offsets = step.offsets // count
        newlines = np.full((len(offsets), 1), ord("\n"), np.uint8)
        middle = middles.take(step.offsets - offsets * count, 0)
        columns = _as_grid(step.keys), middle, _digits(offsets), newlines
        yield np.hstack(columns).tobytes().replace(b"\0", b"")


def write_scp(
    scp: str, lines: Iterable[bytes], archives: Sequence[str], publish: Callable[[], None] | None = None
) -> None:
    """Write an scp to a file or a stream. A new file is no more readable than the `archives`.

    If they have yet to take their names, `publish` does that. Two renames cannot be one, so meanwhile there is
    no scp rather than a wrong one.
    """
    if is_stream(scp):
        if publish is not None:
            publish()
        with writing_errors(scp), open_stream(scp) as stream:
            stream.writelines(lines)
        return
    path = os.path.realpath(scp)
    with replacing(path, [path] if os.path.exists(path) else archives) as file:
        file.writelines(lines)
        file.flush()
        os.fsync(file.fileno())
        if publish is not None:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            publish()
