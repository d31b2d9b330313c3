"""Utterances cut from recordings, as by Kaldi's ``extract-segments``.

A store with `segments=` is the store of the segments file, whose lines this transform turns into audio.
"""

from __future__ import annotations

import collections
from typing import NamedTuple

import numpy as np

from ..errors import FormatError, MissingKeyError, UsageError
from ..record import Readable, whole_copy
from .base import Records, Transform
from .ranges import Part

# As extract-segments does, clip an end that is up to so many seconds late.
MAX_OVERSHOOT = 0.5
# The headers of so many recordings are remembered.
_MAX_KNOWN = 4096


class Recording(NamedTuple):
    """What a segment must fit into."""

    length: int
    channels: int
    rate: int

    @classmethod
    def of(cls, record: Readable) -> Recording:
        if not (record.is_audio and (rate := record.meta().get("rate"))):
            raise UsageError(
                f"{record.stored.source.path}: {record.key!r} is not audio, so it has no segments"
            )
        return cls(record.length, record.shape[1] if len(record.shape) > 1 else 1, rate)


class Segment(NamedTuple):
    """A line of a segments file. The times are in seconds."""

    path: str
    key: str
    recording: str
    start: float
    end: float
    channel: int | None

    @classmethod
    def of(cls, line: Readable) -> Segment:
        path = line.stored.source.path
        try:
            recording, start, end, *rest = whole_copy(line)
            (channel,) = map(int, rest) if rest else [None]
            return cls(path, line.key, recording, float(start), float(end), channel)
        except ValueError:
            raise FormatError(
                f"{path}: the segment {line.key!r} is not 'key recording start end [channel]'"
            ) from None

    def samples(self, recording: Recording) -> range:
        length, channels, rate = recording
        seconds = length / rate
        end = seconds if self.end == -1 else self.end
        fits = 0 <= self.start <= min(end, seconds) and end <= seconds + MAX_OVERSHOOT
        if not (fits and 0 <= (self.channel or 0) < channels):
            raise FormatError(
                f"{self.path}: the segment {self.key!r} lies outside its recording {self.recording!r} "
                f"of {seconds:g} s and {channels} channels"
            )
        return range(int(self.start * rate + 0.5), min(length, int(end * rate + 0.5)))


class Segments(Transform):
    """From a line of a segments file to that part of its recording."""

    def __init__(self, recordings: Records) -> None:
        self.recordings = recordings
        self._known: dict[str, tuple[Readable, Recording]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Segments, (self.recordings,)

    def tables(self) -> tuple[object, ...]:
        return (self.recordings,)

    def _require(self, segment: Segment) -> None:
        if segment.recording not in self.recordings:
            raise MissingKeyError(
                f"{segment.path}: the segment {segment.key!r} is of the recording {segment.recording!r}, "
                f"which {self.recordings.name} lacks"
            )

    def _recording_of(self, segment: Segment) -> tuple[Readable, Recording]:
        if (known := self._known.get(segment.recording)) is None:
            self._require(segment)
            audio = self.recordings.record(segment.recording, keep=True)
            known = audio, Recording.of(audio)
            # A command's output is all in memory, so only the latest is kept, for its neighbouring segments.
            if len(self._known) >= (1 if self.recordings.runs_commands else _MAX_KNOWN):
                self._known = {}
            self._known[segment.recording] = known
        return known

    def prefetch(self, input: Records) -> None:
        def start_fetching(line: Readable) -> None:
            audio, recording = self._recording_of(segment := Segment.of(line))
            samples = segment.samples(recording)
            audio.stored.prefetch(samples.start, samples.stop)

        if not self.recordings.runs_commands:  # They run only when their output is wanted.
            collections.deque(input.read_each(start_fetching), maxlen=0)

    def apply(self, record: Readable) -> Readable:
        audio, recording = self._recording_of(segment := Segment.of(record))
        part = Part(audio, segment.samples(recording), segment.channel if len(audio.shape) > 1 else None)
        part.key = segment.key
        return part

    def lengths(self, input: Records) -> np.ndarray:
        names: dict[str, None] = {}
        for segment in input.read_each(Segment.of):
            if segment.recording not in names:
                self._require(segment)
                names[segment.recording] = None
        found = dict(zip(names, self.recordings.subset(names).read_each(Recording.of), strict=True))
        samples = (segment.samples(found[segment.recording]) for segment in input.read_each(Segment.of))
        return np.fromiter(map(len, samples), np.int64, len(input))
