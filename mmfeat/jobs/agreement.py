"""Whether the tables of a Kaldi data folder agree with each other."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..datafolder import DATA, present
from ..joining import rows_in
from ..record import Value, whole_copy
from ..storage.storages import Storage
from ..store import Store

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


def _readable(store: Store) -> Iterator[tuple[str, Value]]:
    """The records that can be read. The others are reported with their own table."""
    return filter(None, store.read_each(lambda record: (record.key, whole_copy(record)), lambda *_: None))


def _lengths(store: Store) -> dict[str, Value]:
    return dict(filter(None, store.read_each(operator.attrgetter("key", "length"), lambda *_: None)))


def _frames(tables: Mapping[str, Store]) -> Iterator[Disagreement]:
    names = [name for name in ("feats.scp", "vad.scp", "utt2num_frames") if name in tables]
    counts = [
        _lengths(tables[name]) if name.endswith(".scp") else dict(_readable(tables[name])) for name in names
    ]
    for name, found in zip(names[1:], counts[1:], strict=True):
        for key, count in found.items():
            if key in counts[0] and not np.array_equal(expected := counts[0][key], count):
                message = f"{tables[name].name}: {key!r} has {count} frames here and {expected} in {names[0]}"
                yield Disagreement("length", key, message)


def _speakers(tables: Mapping[str, Store]) -> Iterator[Disagreement]:
    speakers = {key: str(speaker) for key, speaker in _readable(tables["utt2spk"])}
    for key, speaker in speakers.items():
        if not speaker:
            yield Disagreement("speaker", key, f"{tables['utt2spk'].name}: {key!r} has no speaker")
    for name in _BY_SPEAKER:
        if name in tables:
            absent = [speaker for speaker in dict.fromkeys(speakers.values()) if speaker not in tables[name]]
            yield from _lacks(tables[name], absent, "of the speakers of utt2spk")
    if (spk2utt := tables.get("spk2utt")) is None:
        return
    for speaker, keys in _readable(spk2utt):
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
    if "utt2spk" in tables:
        yield from _speakers(tables)
