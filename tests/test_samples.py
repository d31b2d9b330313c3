"""Files that Kaldi and other people wrote, against the values that their own readers gave."""

import re

import numpy as np
import pytest
from builders import DATA, read_plain_ark, same

import mmfeat

EXACT = {
    **{f"cm_m{method}.ark": f"cm_m{method}.expected.ark" for method in range(1, 8)},
    **{f"{name}.scp": f"{name}.expected.ark" for name in ("cm_m2", "cm_m3", "cm_empty", "ranges")},
    **{f"{name}.ark": f"{name}.expected.ark" for name in ("cm_empty", "mixed")},
    **{f"{name}.ark": f"{name}.ark" for name in ("fm", "fv", "cmvn", "cm_input", "nonfinite")},
    "fm.scp": "fm.ark",
}
RAW_WIDTHS = re.compile(r"raw float32 (\d+) x (\d+)")
REFUSED = {"lattice": "lattice", "MATLAB": "MATLAB", "HTS": "HTS", "Sphinx": "Sphinx", "IDX": "unknown"}


def test_the_repositorys_sample(tmp_path):
    store = mmfeat.open(DATA / "sample.ark", index_dir=tmp_path)
    expected = read_plain_ark((DATA / "sample.expected.ark").read_bytes())
    assert list(store) == list(expected) and all(map(same, store.values(), expected.values()))


@pytest.mark.parametrize("name", EXACT)
def test_kaldis_bits(samples, name):
    expected = read_plain_ark((samples / "kaldi" / EXACT[name]).read_bytes())
    for store in mmfeat.open(samples / "kaldi" / name), dict(mmfeat.stream(samples / "kaldi" / name)):
        assert list(store) == list(expected)
        assert all(same(store[key], value) for key, value in expected.items())
    assert mmfeat.index(samples / "kaldi" / name).lengths.tolist() == list(map(len, expected.values()))


def numbers_in(value):
    if isinstance(value, mmfeat.Sparse):
        return np.stack([value.indices, value.data], 1).ravel()
    return np.concatenate(value or [[]]) if isinstance(value, tuple) else np.ravel(value)


@pytest.mark.parametrize(
    "name",
    [f"{name}.ark" for name in ("fm", "fv", "cmvn", "ints", "vecvec", "pairs", "post", "smat", "nonfinite")]
    + ["float_scalar.ark", "double_scalar.ark", "dv.vec", "ints_packed.vec", "global_cmvn.mat"],
)
def test_binary_and_text_agree_with_kaldis_dump(samples, name):
    dump = (samples / "kaldi" / name).with_suffix(".txt")
    words = re.sub(r"[\[\];]|\w+=\d+", " ", dump.read_text()).split()
    binary, text = mmfeat.open(samples / "kaldi" / name), mmfeat.open(dump)
    assert list(binary) == list(text)
    assert [binary.info(key).shape for key in binary] == [text.info(key).shape for key in text]
    for store in binary, text:
        found = np.concatenate([numbers_in(value) for value in store.values()])
        np.testing.assert_allclose(found, [float(word) for word in words if word not in store], rtol=1e-6)


def test_tables(samples):
    folder = samples / "kaldi"
    frames = {"utt1": 30, "utt2": 24, "utt3": 9}
    assert (
        dict(mmfeat.open(folder / "utt2num_frames")) == dict(mmfeat.open(folder / "int_scalar.ark")) == frames
    )
    assert dict(mmfeat.open(folder / "utt2spk")) == {"utt1": "spkA", "utt2": "spkA", "utt3": "spkB"}
    assert dict(mmfeat.open(folder / "spk2utt")) == {"spkA": ["utt1", "utt2"], "spkB": ["utt3"]}
    assert mmfeat.open(folder / "segments")["seg1"] == "mono 0.01007 0.12007"
    assert all(
        map(same, mmfeat.open(folder / "fm_txt.scp").values(), mmfeat.open(folder / "fm.txt").values())
    )


def test_waves(samples):
    for name in "wav.ark", "wav.scp", "*.wav":
        store = mmfeat.open(samples / "kaldi" / name)
        for key, shape in ("mono", (-1,)), ("stereo", (-1, 2)):
            assert same(
                store[key], np.fromfile(samples / "kaldi" / f"{key}.wav", "<i2", offset=44).reshape(shape)
            )
            assert type(store[key]) is np.memmap and store.info(key).meta == {"rate": 8000}


@pytest.mark.parametrize("name", ["egs", "egs_merged", "cegs", "cegs_merged", "cegs_e2e"])
def test_examples_agree_with_kaldis_dump(samples, name):
    dump = (samples / "kaldi" / f"{name}.txt").read_text()
    members = [
        member
        for example in mmfeat.open(samples / "kaldi" / f"{name}.ark").values()
        for member in example.values()
    ]
    texts = re.findall(
        r"<(?:NnetIo|NnetChainSup)> (\S+) <I1V> \d+ ((?:<I1> \S+ \S+ \S+ )*)(.*?)</Nnet", dump, re.DOTALL
    )
    assert len(members) == len(texts) > 0
    for member, (member_name, indexes, rest) in zip(members, texts, strict=True):
        assert member.name == member_name
        assert member.indexes.ravel().tolist() == list(map(int, indexes.replace("<I1>", "").split()))
        if member.supervision is None:
            numbers = list(map(float, re.sub(r"[\[\]]|\w+=\d+", " ", rest).split()))
            np.testing.assert_allclose(numbers_in(member.features), numbers, rtol=1e-6)
            assert len(member.features) == len(member.indexes)
        else:
            weight, sequences, frames, labels, end_to_end, fsts, pdfs = member.supervision
            assert (
                f"{weight:g} <NumSequences> {sequences} <FramesPerSeq> {frames} <LabelDim> {labels} " in rest
            )
            assert end_to_end == ("<End2End> T" in rest) and (pdfs is not None) == ("<AlignmentPdfs>" in rest)
            assert member.weights.tolist() == list(
                map(float, re.search(r"<DW2>\s+\[(.*?)\]", rest)[1].split())
            )
            assert all(fst.startswith(b"\xd6\xfd\xb2\x7e") for fst in fsts) and len(fsts) == (
                sequences if end_to_end else 1
            )
    with pytest.raises(mmfeat.FormatError, match="example in text form"):
        mmfeat.open(samples / "kaldi" / f"{name}.txt")


@pytest.mark.parametrize("name", ["lattice.ark", "lattice.txt"])
def test_lattices_are_refused(samples, name):
    with pytest.raises(mmfeat.FormatError, match="is a lattice"):
        mmfeat.open(samples / "kaldi" / name)


def test_every_public_file_gives_its_check_value_or_is_refused(samples):
    public = samples / "public"
    rows = [
        line.split(" | ")
        for line in (public / "README.md").read_text().splitlines()
        if line.startswith("| `")
    ]
    assert len(rows) == 45
    for name, _, _, holds, check in rows:
        path, expected = public / name.strip("|` "), re.search(r"-?\d[\d.]*", check)
        if refusal := next((why for what, why in REFUSED.items() if what in holds), None):
            with pytest.raises(mmfeat.FormatError, match=refusal):
                mmfeat.open(path)
        elif expected:
            raw = RAW_WIDTHS.match(holds)
            values = list(mmfeat.open(path, raw=raw and ("float32", int(raw[2]))).values())
            if "count" in check:
                flat = np.ones(len(values))
            else:
                flat = np.concatenate(
                    [value.indices if "ids" in check else value.ravel() for value in values]
                ).astype("f8")
            flat = flat[flat > -1e9] if "voiced" in check else flat
            assert abs(flat.sum() - float(expected[0])) <= 1e-6 * abs(flat).sum(), path


def test_public_scps(samples):
    public = samples / "public"
    for scp, ark, root in (
        ("yesno/feats.scp", "yesno/raw_mfcc_test_yesno.1.ark", "yesno"),
        ("yesno/cmvn.scp", "yesno/cmvn_test_yesno.ark", "yesno"),
        ("kaldi-python-io/asset/6.vec.scp", "kaldi-python-io/asset/6.vec.ark", "kaldi-python-io"),
        (
            "kaldi-io-for-python/tests/data/conf.scp",
            "kaldi-io-for-python/tests/data/conf.ark",
            "kaldi-io-for-python",
        ),
    ):
        with pytest.raises(mmfeat.MissingFileError, match=f"root='{public / root}"):
            list(mmfeat.open(public / scp).values())
        store, archive = mmfeat.open(public / scp, root=public / root), mmfeat.open(public / ark)
        assert list(store) == list(archive) and all(map(same, store.values(), archive.values()))
    assert len(mmfeat.open(public / "yesno/utt2spk")) == 29
    ranged = public / "kaldi-io-for-python/tests/data/feats_ascii.scp"
    with pytest.raises(mmfeat.DuplicateKeyError):
        mmfeat.open(ranged)
    problems = mmfeat.verify(ranged, root=ranged.parent)
    assert any("7:13] is too long" in str(problem) for problem in problems)


def test_cmvn_gives_apply_cmvns_bits(samples):
    folder = samples / "kaldi"
    store, by = mmfeat.open(folder / "fm.ark"), mmfeat.open(folder / "utt2spk")
    for variance, name in (False, "mean"), (True, "var"):
        expected = read_plain_ark((folder / f"cmvn_{name}.expected.ark").read_bytes())
        normalized = store.normalized(mmfeat.open(folder / "cmvn.ark"), variance=variance, by=by)
        assert all(same(normalized[key], value) for key, value in expected.items())
