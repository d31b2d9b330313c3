"""Manifests that Lhotse wrote, read without it and compared with what it loads."""

import contextlib
import gzip
import json
import os
import shutil
from pathlib import Path

import builders as b
import numpy as np
import pytest
import test_contract as contract
from builders import reals, same

import mmfeat
from mmfeat.cli import main
from mmfeat.indexing import sidecar
from mmfeat.transforms import Subsample

lhotse = pytest.importorskip("lhotse")
pytest.importorskip("lilcom")

MATRICES = {"long": reals(1234, 6).cumsum(0) / 9, "whole": reals(1000, 6), "short": reals(37, 6)}
WRITERS = {"lilcom_chunky": "feats/all", "lilcom_files": "feats", "numpy_files": "feats"}
STORAGES = [*WRITERS, "offsets", "scp"]
# The last two are one row and several rows longer than their features.
WINDOWS = [(0.5, 1.2), (4.994, 0.126), (5, 5), (3.33, 8), (12.3, 0.04), (12, 0.35), (12, 0.4)]


def stored(storage):
    """For each matrix, its storage's type, path and key."""
    os.makedirs("feats", exist_ok=True)
    if storage in WRITERS:
        with lhotse.features.io.get_writer(storage)(WRITERS[storage]) as out:
            return [(storage, out.storage_path, out.write(key, x)) for key, x in MATRICES.items()]
    b.write_ark("feats/a.ark", MATRICES, os.path.abspath("feats/a.scp"))
    lines = map(str.split, Path("feats/a.scp").read_text().splitlines())
    return [
        ("kaldiio", place if storage == "offsets" else os.path.abspath("feats/a.scp"), key)
        for key, place in lines
    ]


def make_cuts(storage, name="cuts.jsonl.gz"):
    features = [
        lhotse.Features("fbank", *x.shape, 0.01, 16000, 2, len(x) / 100, *place, recording_id=key, channels=0)
        for (key, x), place in zip(MATRICES.items(), stored(storage), strict=True)
    ]
    cuts = [lhotse.MonoCut(f"{each.recording_id}-0", 2, each.duration, 0, features=each) for each in features]
    cuts += [
        lhotse.MonoCut(f"cut {i}", 2 + at, span, 0, features=features[0])
        for i, (at, span) in enumerate(WINDOWS)
    ]
    lhotse.CutSet.from_cuts(cuts).to_file(name)
    return cuts


class Written(b.Case):
    """A case whose files Lhotse has written."""

    def write(self):
        return self.name


@pytest.fixture(params=STORAGES)
def case(request):
    values = {cut.id: cut.load_features() for cut in make_cuts(request.param)}
    return Written("cuts.jsonl.gz", Path("cuts.jsonl.gz").read_bytes(), values)


store = contract.store
test_keys_and_values = contract.test_keys_and_values
test_values_are_read_only = contract.test_values_are_read_only_and_read_gives_your_own
test_any_index_matches_numpy = contract.test_any_index_matches_numpy
test_pickles_as_paths = contract.test_pickles_as_paths
test_values_outlive_the_store = contract.test_values_outlive_the_store
test_batch = contract.test_batch


def test_index_verify_convert_and_stats(case):
    assert mmfeat.index(case.name).lengths.tolist() == list(map(len, case.values.values()))
    assert mmfeat.verify(case.name) == []
    mmfeat.convert(again := mmfeat.open(case.name), "out.npz")
    assert all(same(np.load("out.npz")[key], value) for key, value in case.values.items())
    assert np.allclose(mmfeat.stats(again).mean, np.concatenate(list(case.values.values())).mean(0, "f8"))


def test_lengths_need_no_features(case):
    shutil.rmtree("feats")
    assert mmfeat.open(case.name).lengths.tolist() == list(map(len, case.values.values()))


def test_a_moved_corpus(case):
    os.renames("feats", "moved/feats")
    assert same(mmfeat.open(case.name, root="moved")["cut 3"], case.values["cut 3"])


def test_lhotse_is_not_imported():
    make_cuts("lilcom_chunky")
    assert (
        b.python("mmfeat.open('cuts.jsonl.gz')['cut 1']; print('lhotse' in sys.modules)").stdout == "False\n"
    )


@pytest.mark.parametrize("storage", STORAGES)
def test_a_feature_manifest(storage):
    features = [cut.features for cut in make_cuts(storage)[:3]]
    lhotse.FeatureSet.from_features(features).to_file("feats.jsonl")
    found = mmfeat.open("feats.jsonl")
    assert all(same(found[each.recording_id], each.load()) for each in features)


def test_a_manifest_beside_an_scp_and_itself():
    cuts = make_cuts("lilcom_chunky")
    b.write_ark("b.ark", {"x": reals(3, 6)}, "b.scp")
    shutil.copy("cuts.jsonl.gz", "copy.jsonl.gz")
    found = mmfeat.open(["cuts.jsonl.gz", "b.scp", "copy.jsonl.gz"], duplicates="last")
    assert found.lengths[:2].tolist() == [3, 1234]
    assert same(found["x"], reals(3, 6))
    assert same(found["cut 3"], cuts[6].load_features())


def test_a_crop_touches_only_its_chunks():
    cut = make_cuts("lilcom_chunky")[0]
    expected, (_, first, second, _) = cut.load_features(), map(int, cut.features.storage_key.split(","))
    data = Path("feats/all.lca").read_bytes()
    Path("feats/all.lca").write_bytes(
        bytes(first) + data[first : first + second - 99] + bytes(99) + data[first + second :]
    )
    assert same(mmfeat.open("cuts.jsonl.gz")[cut.id, 510:700], expected[510:700])


@pytest.mark.parametrize("storage", STORAGES[:4])
@pytest.mark.parametrize("rows", [slice(None), slice(1, 2)])
def test_a_stale_manifest(storage, rows, monkeypatch):
    make_cuts(storage)
    monkeypatch.setitem(globals(), "MATRICES", {"short": reals(500, 6), "long": reals(700, 6)})
    stored(storage)
    with pytest.raises(mmfeat.StaleIndexError, match=r"feats/.*'long"):
        mmfeat.open("cuts.jsonl.gz")["long-0", rows]


def edited(change):
    """A manifest of one good line and that line as `change` leaves it."""
    make_cuts("lilcom_chunky", "cuts.jsonl")
    good, line = Path("cuts.jsonl").read_text().splitlines()[:2]
    Path("cuts.jsonl").write_text(f"{good}\n{change(line)}\n")
    return "cuts.jsonl"


def with_features(**fields):
    return lambda line: json.dumps((cut := json.loads(line)) | {"features": cut["features"] | fields})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda line: line[:50], "is not JSON, or is cut short"),
        (lambda line: "[1]", "not an object"),
        (lambda line: "[" * 10**5, "nested too deeply"),
        (lambda line: " " * 2**24 + line, "longer than the limit of 16777216"),
        (lambda line: '{"audio_filepath": "a.wav"}', "neither a cut nor"),
        (lambda line: line.replace('"features"', '"other"'), "a cut with no features"),
        (lambda line: line.replace('"start": 2', '"start": 1', 1), "starts at 1 s, outside"),
        (with_features(storage_type="lilcom_hdf5"), "storage_type 'lilcom_hdf5'"),
        (with_features(storage_key="0,-5"), "storage_key"),
        (with_features(num_frames=1001), "2 chunks of 500 cannot be"),
        (with_features(num_features=2**39), "claims the shape"),
        (with_features(num_frames="9"), "impossible num_frames"),
        (with_features(frame_shift=float("nan")), "impossible value"),
        (with_features(storage_path="a\0"), "holds a NUL"),
    ],
)
def test_a_bad_line(change, message):
    with pytest.raises(mmfeat.FormatError, match=rf"cuts\.jsonl: line 2 .*{message}"):
        mmfeat.open(edited(change))


def test_a_command_is_not_run():
    with pytest.raises(mmfeat.CommandError, match="line 2"):
        mmfeat.open(edited(with_features(storage_type="kaldiio", storage_path="touch ran |")))


def test_a_location_with_a_range():
    b.write_ark("a.ark", {"k": reals(2000, 9)})
    change = with_features(storage_type="kaldiio", storage_path="a.ark:2[5:1004,1:6]", storage_key="k-1")
    assert same(mmfeat.open(edited(change))["whole-0"], reals(2000, 9)[5:1005, 1:7])


def test_a_mixed_cut():
    cut = make_cuts("numpy_files")[2]
    lhotse.CutSet.from_cuts([cut.pad(duration=1).with_id("padded")]).to_file("mixed.jsonl")
    with pytest.raises(mmfeat.FormatError, match=r"line 1 \('padded'\) is a MixedCut.*mmfeat\.lhotse"):
        mmfeat.open("mixed.jsonl")


def test_text_as_people_save_it():
    cuts = make_cuts("numpy_files")
    text = gzip.decompress(Path("cuts.jsonl.gz").read_bytes())
    Path("saved").write_bytes(b"\xef\xbb\xbf\r\n" + text.replace(b"\n", b" \r\n\r\n").rstrip())
    assert list(mmfeat.open("saved")) == [cut.id for cut in cuts]


@pytest.mark.parametrize("section", ["notes", "note_starts", "ranges"])
def test_a_forged_sidecar_does_no_harm_and_fails_verification(section):
    make_cuts("lilcom_chunky")
    real = mmfeat.open("cuts.jsonl.gz").index.table
    sections = {name: array.copy() for name, array in real.sections().items()}
    sections[section][8] ^= 0x41
    forged = b"".join(sidecar.Pieces(real.header, sections))
    Path(real.sidecar.path).write_bytes(forged)
    with contextlib.suppress(mmfeat.Error):
        dict(mmfeat.open("cuts.jsonl.gz"))
    Path(real.sidecar.path).write_bytes(forged)
    assert [problem.kind for problem in mmfeat.verify("cuts.jsonl.gz")] == ["sidecar"]


@pytest.mark.parametrize("storage", ["lilcom_chunky", "lilcom_files"])
def test_the_plug_in_serves_lilcom(storage, monkeypatch):
    import mmfeat.lhotse

    backends, cuts = lhotse.features.io.READER_BACKENDS, make_cuts(storage)
    for name in "lilcom_chunky", "lilcom_files":
        monkeypatch.setitem(backends, name, backends[name])
    theirs = [cut.load_features() for cut in cuts]
    mmfeat.lhotse.serve_lilcom_manifests()
    monkeypatch.delattr("lilcom.decompress")
    assert all(same(cut.load_features(), expected) for cut, expected in zip(cuts, theirs, strict=True))


@pytest.mark.parametrize("form", ["lilcom", "numpy"])
def test_lhotse_shar(form):
    cuts = make_cuts("numpy_files")[:3]
    os.mkdir("shar")
    lhotse.CutSet.from_cuts([*cuts, lhotse.MonoCut("bare", 0, 1, 0)]).to_shar("shar", {"features": form}, 2)
    theirs = {
        cut.id: cut.load_features() for cut in lhotse.CutSet.from_shar(in_dir="shar") if cut.has_features
    }
    found = mmfeat.open("shar/features.*.tar")
    assert list(found) == list(mmfeat.open_joined("shar/features.*.tar")) == list(theirs)
    assert all(same(found[key], value) for key, value in theirs.items())
    # Lhotse fails on any other file in the folder.
    mmfeat.index("shar/features.000000.tar")
    assert mmfeat.open("shar/features.*.tar").index.sidecar_was == "fresh"
    assert len(list(lhotse.CutSet.from_shar(in_dir="shar"))) == 4


def test_info_takes_the_frame_shift_from_the_manifest(capfd):
    np.save("a.npy", np.zeros((1800, 1), "f4"))
    line = {"num_frames": 1800, "num_features": 1, "frame_shift": 0.02, "recording_id": "a"}
    line |= {"storage_type": "numpy_files", "storage_path": ".", "storage_key": "a.npy"}
    Path("feats.jsonl").write_text(json.dumps(line) + "\n")
    assert main(["info", "feats.jsonl", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["hours"] == pytest.approx(0.01)


def test_cuts_go_through_transforms_and_the_loader(case):
    from mmfeat.torch import Dataset

    found = mmfeat.open(case.name).map(Subsample(2))
    assert found.lengths.tolist() == [len(value[::2]) for value in case.values.values()]
    assert same(found["cut 5"], case.values["cut 5"][::2])
    assert same(Dataset(mmfeat.join(x=found))[6]["x"], case.values["cut 3"][::2])
