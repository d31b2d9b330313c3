"""Real Lhotse: import a Kaldi folder, cut, and load."""

import os
from pathlib import Path

import builders as b
import numpy as np
import pytest
from builders import same, write_ark

import mmfeat

lhotse = pytest.importorskip("lhotse")
import mmfeat.lhotse  # noqa: E402

MADE = {key: b.compressed_record(1, 300, 8, seed) for seed, key in enumerate(["u1", "u2"])}


@pytest.fixture
def cuts(monkeypatch):
    backends = lhotse.features.io.READER_BACKENDS
    monkeypatch.setitem(backends, "kaldiio", backends["kaldiio"])
    os.mkdir("data")
    write_ark("a.ark", {key: pair[0] for key, pair in MADE.items()}, "data/feats.scp")
    Path("a.wav").write_bytes(b.wave_record(np.zeros(48000, "i2"), 16000))
    for name, value in ("wav.scp", "a.wav"), ("utt2spk", "s"), ("text", "hello"):
        Path("data", name).write_text("".join(f"{key} {value}\n" for key in MADE))
    recordings, supervisions, features = lhotse.kaldi.load_kaldi_data_dir("data", 16000, frame_shift=0.01)
    return lhotse.CutSet.from_manifests(recordings, supervisions, features).to_eager()


def test_imported_manifests(cuts):
    parts = [cut.truncate(offset=0.5, duration=1.2) for cut in cuts]
    theirs = [part.load_features() for part in parts]
    mmfeat.lhotse.serve_kaldi_manifests()
    for part, expected, (_, whole) in zip(parts, theirs, MADE.values(), strict=True):
        found = part.load_features()
        assert same(found, expected) and same(found, whole[50:170]) and found.base is None
    write_ark("a.ark", {key: MADE[key][0] for key in ("u2", "u1")})
    with pytest.raises(mmfeat.StaleIndexError):
        parts[0].load_features()


@pytest.mark.parametrize("path", [None, "a.ark", "data/feats.scp"])
def test_our_own_storage_type(cuts, path):
    cut = cuts[1]
    cut.features = lhotse.utils.fastcopy(
        cut.features, storage_type="mmfeat", storage_path=path or cut.features.storage_path
    )
    assert same(cut.truncate(offset=1, duration=0.5).load_features(), MADE["u2"][1][100:150])
