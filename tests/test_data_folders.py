"""Segments, and Kaldi's data folders as a whole."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from builders import reals, wave_record, write_ark
from numpy.testing import assert_array_equal

import mmfeat
from mmfeat.cli import main
from mmfeat.kaldiio import ReadHelper
from mmfeat.storage.local import FileSource
from mmfeat.transforms import Affine, Select

SAMPLES = np.random.default_rng(0).integers(-9999, 9999, (16000, 2)).astype("i2")
TABLES = {
    "wav.scp": "mono mono.wav\nstereo stereo.wav\n",
    "segments": "a mono 0.10007 0.75\nb stereo 0.5 -1 1\nc mono 1.5 2.2\n",
    "utt2spk": "a anna\nb ben\nc anna\n",
    "spk2utt": "anna a c\nben b\n",
    "text": "a one\nb two words\nc three\n",
}


@pytest.fixture
def folder():
    Path("mono.wav").write_bytes(wave_record(SAMPLES[:, 0].copy(), 8000))
    Path("stereo.wav").write_bytes(wave_record(SAMPLES, 8000))
    Path("data").mkdir()
    for name, text in TABLES.items():
        Path("data", name).write_text(text)
    return Path("data")


@pytest.fixture
def with_features(folder):
    write_ark("feats.ark", {key: reals(5, 3) for key in "abc"}, "data/feats.scp")
    write_ark("vad.ark", {key: np.ones(5, "f4") for key in "abc"}, "data/vad.scp")
    return folder


@pytest.fixture
def utterances(folder):
    return mmfeat.open("data/wav.scp", segments="data/segments")


def test_segments_are_those_of_extract_segments(kaldi, utterances):
    kaldi("extract-segments", "scp:data/wav.scp", "data/segments", "ark:theirs.ark")
    mmfeat.convert(utterances, "ours.ark")
    assert Path("ours.ark").read_bytes() == Path("theirs.ark").read_bytes()
    assert utterances.lengths.tolist() == mmfeat.open("theirs.ark").lengths.tolist()


def test_segments_in_crops_and_batches(utterances):
    batch, _ = pickle.loads(pickle.dumps(utterances)).batch(["b", "c"], starts=10, frames=50)
    assert_array_equal(batch, [SAMPLES[4010:4060, 1], SAMPLES[12010:12060, 0]])


def test_segments_are_audio(utterances):
    assert utterances.info("b").meta == {"rate": 8000}
    assert mmfeat.stats(utterances).count == utterances.lengths.sum()


def test_segments_in_a_stream(folder):
    assert_array_equal(dict(mmfeat.stream("data/wav.scp", segments="data/segments"))["b"], SAMPLES[4000:, 1])


@pytest.mark.parametrize(
    ("read", "specifier"),
    [
        (mmfeat.open, "scp,p:data/wav.scp"),
        (mmfeat.index, "scp,p:data/wav.scp"),
        (mmfeat.stream, "scp,p:data/wav.scp"),
        (mmfeat.stream, "scp,p:cat data/wav.scp |"),
        (ReadHelper, "scp,p:data/wav.scp"),
        (ReadHelper, "scp,p:cat data/wav.scp |"),
    ],
)
def test_a_permissive_list_skips_the_segments_of_a_lost_recording(folder, read, specifier):
    Path("stereo.wav").unlink()
    with pytest.warns(mmfeat.MmfeatWarning) as warnings:
        assert list(dict(read(specifier, segments="data/segments"))) == ["a", "c"]
    assert any("1 of 3 segments" in str(warning.message) for warning in warnings)


def open_files():
    return {link.resolve() for link in Path("/proc/self/fd").iterdir() if link.exists()}


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs Linux")
def test_close_lets_go_of_recordings_and_side_tables(with_features, utterances):
    write_ark("lda.ark", {speaker: reals(2, 3) for speaker in ("anna", "ben")})
    write_ark("cmvn.ark", {speaker: np.ones((2, 4)) for speaker in ("anna", "ben")})
    feats = mmfeat.open("data/feats.scp").normalized("cmvn.ark", by="data/utt2spk", variance=False)
    for store in utterances, feats.map(Select("data/vad.scp"), Affine("lda.ark", by="data/utt2spk")):
        with store:
            store.read("a"), store.read("b")
    assert [path for path in open_files() if path.is_relative_to(Path.cwd())] == []


def test_segments_of_a_commands_output(folder):
    Path("data/wav.scp").write_text("mono cat mono.wav |\nstereo cat stereo.wav |\n")
    store = mmfeat.open("data/wav.scp", segments="data/segments", allow_pipes=True)
    assert store.lengths.tolist() == [len(value) for value in store.values()] == [5199, 12000, 4000]


def test_segments_on_the_command_line(folder, capfd):
    for command in "index", "verify", "ls":
        assert not main([command, "data/wav.scp", "--segments", "data/segments"])
    assert [line.split()[1] for line in capfd.readouterr().out.splitlines()] == ["5199", "12000", "4000"]


@pytest.mark.parametrize(
    "line", ["mono 1 3", "mono 1 0.5", "mono 0 1 1", "mono 0", "mono nan 1", "other 0 1"]
)
def test_a_bad_segment_is_named_by_lengths(folder, line):
    Path("data/segments").write_text(f"bad {line}\n")
    with pytest.raises(mmfeat.Error, match="segments: the segment 'bad'"):
        mmfeat.open("data/wav.scp", segments="data/segments").lengths  # noqa: B018


def test_a_folder_with_only_audio(folder):
    assert_array_equal(mmfeat.open_joined(folder)["b"]["wav"], SAMPLES[4000:, 1])


def test_further_tables_by_name(with_features):
    joined = mmfeat.open_joined(with_features, tables=["vad.scp", "wav"])
    assert list(joined["a"]) == ["feats", "utt2spk", "text", "vad", "wav"]


def test_a_mapping_follows_its_join(folder):
    joined = mmfeat.join(speaker="data/utt2spk", age={"c": 3, "a": 1, "z": 0}, intersect=True)
    assert dict(joined.subset(np.array([False, True])).stores["age"]) == {"c": 3}


def test_a_sound_folder_has_no_problem(with_features):
    assert mmfeat.verify(with_features) == []


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("text", "a one\nc three\n", ("missing", "b")),
        ("text", TABLES["text"] + "d four\n", ("missing", "d")),
        ("utt2num_frames", "a 5\nb 6\nc 5\n", ("length", "b")),
        ("vad.scp", "a short.ark:2\nb vad.ark:34\nc vad.ark:66\n", ("length", "a")),
        ("spk2utt", "anna a\nben b c\n", ("speaker", "c")),
        ("spk2utt", "anna a\nben b\n", ("missing", "c")),
        ("spk2gender", "anna f\n", ("missing", "ben")),
        ("segments", TABLES["segments"].replace("2.2", "9"), ("damage", "c")),
    ],
)
def test_tables_that_disagree(with_features, name, text, expected):
    write_ark("short.ark", {"a": np.ones(4, "f4")})
    (with_features / name).write_text(text)
    assert [problem[:2] for problem in mmfeat.verify(with_features)] == [expected]


def test_info_counts_the_bytes_of_segments(folder, capfd):
    assert not main(["info", "data/wav.scp", "--segments", "data/segments", "--json"])
    assert json.loads(capfd.readouterr().out)["bytes"] == pytest.approx(2 * (5199 + 12000 + 4000), rel=0.01)


def test_prefetching_a_segment_asks_for_its_samples_alone(utterances, monkeypatch):
    asked = []
    monkeypatch.setattr(
        FileSource, "prefetch", lambda self, *span: asked.append((Path(self.path).name, *span))
    )
    utterances.prefetch(["c"])
    assert [each for each in asked if each[0] != "segments"] == [("mono.wav", 44 + 2 * 12000, 44 + 2 * 16000)]


def test_prefetching_a_segment_runs_no_command(folder):
    Path("data/wav.scp").write_text("mono touch ran; cat mono.wav |\nstereo stereo.wav\n")
    mmfeat.open("data/wav.scp", segments="data/segments", allow_pipes=True).prefetch(["a"])
    assert not Path("ran").exists()


def test_verify_finds_an_empty_segment_and_a_missing_speaker(folder):
    Path("data/segments").write_text(TABLES["segments"].replace("1.5 2.2", "1.5 1.5"))
    Path("data/utt2spk").write_text("a anna\nb \nc anna\n")
    Path("data/spk2utt").unlink()
    assert [problem[:2] for problem in mmfeat.verify("data")] == [("length", "c"), ("speaker", "b")]


@pytest.mark.parametrize(
    ("durations", "absent", "expected"),
    [
        ("0.63 1.5 0.5", "", []),
        ("0.65 1.50 0.7", "", []),  # The segment c ends after its recording.
        ("0.65 1.5 0.3", "", [("length", "c")]),
        ("6.5 2 0.5", "", [("length", "a"), ("length", "b")]),
        ("0.65 99 0.3", "wav.scp", []),
        ("6.5 -1 0.5", "wav.scp", [("length", "a"), ("length", "b")]),
        ("0.65 nan 0.5", "", [("nonfinite", "b")]),
        ("0.65 1.5 long", "", [("damage", None), ("missing", "c")]),
    ],
)
def test_durations_of_segments(with_features, durations, absent, expected):
    Path("data/utt2dur").write_text("a {}\nb {}\nc {}\n".format(*durations.split()))
    if absent:
        Path("data", absent).unlink()
    assert [problem[:2] for problem in mmfeat.verify("data")] == expected


def test_durations_of_waves(folder):
    for name in TABLES.keys() - {"wav.scp"}:
        (folder / name).unlink()
    Path("data/utt2dur").write_text("mono 1.98\nstereo 4\n")
    assert [problem[:2] for problem in mmfeat.verify("data")] == [("length", "stereo")]
