"""Whether the tables of a Kaldi data folder agree with each other."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from ..datafolder import DATA, present
from ..joining import rows_in
from ..record import Readable, whole_copy
from ..storage.storages import Storage
from ..store import Store
from ..transforms.segments import MAX_OVERSHOOT, Recording, Segment

Result = TypeVar("Result")

_BY_UTTERANCE = (
    "utt2spk",
    "feats.scp",
    "segments",
    "text",
    "vad.scp",
    "utt2num_frames",
    "utt2dur",
    "utt2lang",
)
_BY_SPEAKER = ("spk2utt", "cmvn.scp", "spk2gender")
_KINDS = {"segments": "tokens", "spk2gender": "token"}
_KEYS_NAMED = 3
# Durations may be rounded, counted in frames, or include a codec's padding.
_FORGIVEN_SECONDS, _FORGIVEN_SHARE = 0.1, 0.01


class Disagreement(NamedTuple):
    """The fields of a `Problem`."""

    kind: str
    key: str
    message: str


def tables_of(path: str, storage: Storage) -> dict[str, str | None]:
    """The tables of a data folder, with the `format` of those that need one. Any other path has none."""
    names = (
        present(path, (*_BY_UTTERANCE, "wav.scp", *_BY_SPEAKER), storage) if storage.is_folder(path) else []
    )
    # A folder of archives with their feats.scp is no data folder.
    is_data_folder = any(name in DATA for name in names) and names != ["feats.scp"]
    return {name: _KINDS.get(name) for name in names} if is_data_folder else {}


def _lacks(table: Store, keys: Sequence[str], of_what: str) -> Iterator[Disagreement]:
    if keys:
        named = ", ".join(map(repr, keys[:_KEYS_NAMED])) + ", ..." * (len(keys) > _KEYS_NAMED)
        yield Disagreement("missing", keys[0], f"{table.name}: it lacks {len(keys)} {of_what} ({named})")


def _absent(table: Store, other: Store, other_name: str) -> Iterator[Disagreement]:
    keys = list(other.subset(rows_in(table, other) < 0))
    return _lacks(table, keys, f"of the keys of {other_name}")


def _readable(store: Store, read: Callable[[Readable], Result]) -> Iterator[tuple[str, Result]]:
    """The records that can be read. The others are reported with their own table."""
    return filter(None, store.read_each(lambda record: (record.key, read(record)), lambda *_: None))


def _frames(tables: Mapping[str, Store]) -> Iterator[Disagreement]:
    names = [name for name in ("feats.scp", "vad.scp", "utt2num_frames") if name in tables]
    counts = [
        dict(_readable(tables[name], operator.attrgetter("length") if name.endswith(".scp") else whole_copy))
        for name in names
    ]
    for name, found in zip(names[1:], counts[1:], strict=True):
        for key, count in found.items():
            if key in counts[0] and not np.array_equal(expected := counts[0][key], count):
                message = f"{tables[name].name}: {key!r} has {count} frames here and {expected} in {names[0]}"
                yield Disagreement("length", key, message)


def _possible_seconds(tables: Mapping[str, Store], *, has_segments: bool) -> dict[str, tuple[float, float]]:
    """The least and the most that each utterance may last."""
    recordings = _readable(tables["wav.scp"], Recording.of) if "wav.scp" in tables else ()
    waves = {key: recording.length / recording.rate for key, recording in recordings}
    if not has_segments:
        return {key: (seconds, seconds) for key, seconds in waves.items()}
    possible = {}
    for key, segment in _readable(tables["segments"], Segment.of) if "segments" in tables else ():
        whole = waves.get(segment.recording)
        if (end := whole if segment.end == -1 else segment.end) is not None:
            # Some tools clip a late end to the recording, and some do not.
            clipped = end - MAX_OVERSHOOT if whole is None else min(end, whole)
            possible[key] = clipped - segment.start, end - segment.start
    return possible


def _durations(tables: Mapping[str, Store], *, has_segments: bool) -> Iterator[Disagreement]:
    table, possible = tables["utt2dur"], _possible_seconds(tables, has_segments=has_segments)
    for key, value in _readable(table, whole_copy):
        if not isinstance(value, np.floating | np.integer) or not math.isfinite(seconds := float(value)):
            continue  # It is reported with its own table.
        least, most = possible.get(key, (seconds, seconds))
        slack = _FORGIVEN_SECONDS + _FORGIVEN_SHARE * abs(most)
        if seconds < 0:
            yield Disagreement("length", key, f"{table.name}: {key!r} has a negative duration, {seconds:g}")
        elif seconds < least - slack or seconds > most + slack:
            other = "segments" if has_segments else "wav.scp"
            message = f"{table.name}: {key!r} lasts {seconds:g} s here and {most:g} s in {other}"
            yield Disagreement("length", key, message)


def _speakers(tables: Mapping[str, Store]) -> Iterator[Disagreement]:
    speakers = {key: str(speaker) for key, speaker in _readable(tables["utt2spk"], whole_copy)}
    for key, speaker in speakers.items():
        if not speaker:
            yield Disagreement("speaker", key, f"{tables['utt2spk'].name}: {key!r} has no speaker")
    for name in _BY_SPEAKER:
        if name in tables:
            absent = [speaker for speaker in dict.fromkeys(speakers.values()) if speaker not in tables[name]]
            yield from _lacks(tables[name], absent, "of the speakers of utt2spk")
    if (spk2utt := tables.get("spk2utt")) is None:
        return
    for speaker, keys in _readable(spk2utt, whole_copy):
        for key in map(str, np.ravel(np.array(keys, object))):
            if (expected := speakers.pop(key, None)) != speaker:
                other = f"gives it to {expected!r}" if expected else "lacks it, or it is listed twice"
                yield Disagreement(
                    "speaker", key, f"{spk2utt.name}: {speaker!r} has {key!r}, but utt2spk {other}"
                )
    unlisted = [key for key, speaker in speakers.items() if speaker in spk2utt]
    yield from _lacks(spk2utt, unlisted, "of the utterances of utt2spk")


def disagreements(tables: Mapping[str, Store], *, has_segments: bool) -> Iterator[Disagreement]:
    """`tables` has those that could be opened, by the names of their files."""
    names = [name for name in (*_BY_UTTERANCE, *["wav.scp"] * (not has_segments)) if name in tables]
    for name in names[1:]:
        yield from _absent(tables[name], tables[names[0]], names[0])
        yield from _absent(tables[names[0]], tables[name], name)
    yield from _frames(tables)
    if "utt2dur" in tables:
        yield from _durations(tables, has_segments=has_segments)
    if "utt2spk" in tables:
        yield from _speakers(tables)
