"""Fresh data through Kaldi's own programs, in both directions."""

import warnings
from pathlib import Path

import numpy as np
import pytest
from builders import read_plain_ark, reals, same, write_ark

import mmfeat
from mmfeat import kaldiio


def awkward_matrices():
    random = np.random.default_rng(7)
    matrices = {}
    for rows in 1, 2, 3, 4, 5, 8, 9, 15, 17, 131, 257, 1009:
        for cols in 1, 3, 13, 17, 83, 257:
            scale = 10.0 ** random.integers(-3, 4, cols)
            matrices[f"r{rows}c{cols}"] = (random.normal(random.normal(), 1, (rows, cols)) * scale).astype(
                "f4"
            )
    return matrices | {
        "long": reals(40_003, 5),
        "constant": np.full((20, 4), 0.99, "f4"),
        "zeros": np.array([[0.0, -0.0, 1]] * 11, "f4"),
        "negative-zeros": np.array([[-0.0, 0.0]] * 11, "f4"),
        "ties": random.integers(0, 3, (101, 7)).astype("f4"),
        "far": (1e7 + random.integers(0, 4, (50, 6))).astype("f4"),
        "tiny": reals(33, 5) * np.float32(1e-38),
        "huge": reals(33, 5) * np.float32(1e36),
        "unit": random.uniform(-0.2, 1.2, (33, 5)).astype("f4"),
    }


@pytest.mark.parametrize("method", range(1, 8))
def test_compression_has_kaldis_bytes_and_bits(kaldi, method):
    matrices = awkward_matrices()
    write_ark("plain.ark", matrices)
    kaldi(
        "copy-feats",
        "--compress",
        f"--compression-method={method}",
        "ark:plain.ark",
        "ark,scp:theirs.ark,theirs.scp",
    )
    expected = read_plain_ark(kaldi("copy-feats", "ark:theirs.ark", "ark:-"))
    for source in "theirs.ark", "theirs.scp":
        store = mmfeat.open(source)
        for key, value in expected.items():
            assert same(store[key], value), key
            rows, cols = value.shape
            assert same(
                store[key, rows // 3 : rows - 1, cols // 2 :], value[rows // 3 : rows - 1, cols // 2 :]
            ), key
    with mmfeat.Writer("ours.ark", compress=method) as out:
        for key, value in matrices.items():
            out[key] = value
    assert Path("ours.ark").read_bytes() == Path("theirs.ark").read_bytes()


def test_exported_scp_is_kaldis(kaldi):
    write_ark("in.ark", {"b": reals(3, 2), "a": reals(4, 2)})
    Path("exp").mkdir()
    kaldi("copy-feats", "ark:in.ark", "ark,scp:exp/a.ark,theirs.scp")
    mmfeat.index("exp/a.ark", scp="ours.scp")
    assert Path("ours.scp").read_bytes() == Path("theirs.scp").read_bytes()


@pytest.mark.parametrize("text", [False, True])
@pytest.mark.parametrize(
    ("program", "values"),
    [
        (
            "copy-matrix",
            {"b": reals(5, 3), "a": reals(1, 3) * np.float32(1e-12), "e": np.zeros((0, 0), "f4")},
        ),
        ("copy-matrix", {"b": reals(5, 3).astype("f8")}),
        ("copy-vector", {"b": reals(5), "a": np.arange(3, dtype="f4"), "e": reals(0)}),
        ("copy-vector", {"b": reals(5).astype("f8")}),
        ("copy-int-vector", {"b": np.array([1, -2, 2**31 - 1]), "e": np.zeros(0, int)}),
    ],
)
def test_kaldi_reads_what_we_write(kaldi, program, values, text):
    with mmfeat.Writer("out.ark", scp="out.scp", text=text) as out:
        for key, value in values.items():
            out[key] = value
    for specifier, order in ("ark:out.ark", list(values)), ("scp:out.scp", sorted(values)):
        Path("back.ark").write_bytes(kaldi(program, specifier, "ark:-"))
        back = dict(mmfeat.stream("back.ark"))
        assert list(back) == order and all(np.array_equal(back[key], values[key]) for key in values)


def test_kaldi_copies_our_waves_unchanged(kaldi):
    with mmfeat.Writer("wav.ark", scp="wav.scp") as out:
        out.write("mono", reals(801, dtype="i2"), rate=16000)
        out.write("stereo", reals(33, 2, dtype="i2"), rate=44100)
    assert kaldi("wav-copy", "scp:wav.scp", "ark:-") == Path("wav.ark").read_bytes()


def test_text_is_parsed_to_kaldis_bits(kaldi):
    random = np.random.default_rng(0)
    numbers = random.normal(size=60_000) * 10.0 ** random.integers(-30, 30, 60_000)
    words = [
        f"{x:.{digits}g}" for x, digits in zip(numbers, random.integers(1, 25, len(numbers)), strict=True)
    ]
    singles = random.normal(size=2000).astype("f4")
    ties = (singles.astype("f8") + np.nextafter(singles, np.float32(np.inf))) / 2
    words += [f"{tie:.40f}{last}" for tie in ties for last in "01"] + [
        "7.038531e-26",
        "16777217",
        "1E5",
        "-0",
    ]
    Path("numbers.txt").write_text(f"v [ {' '.join(words)} ]\nfew [ {' '.join(words[-50:])} ]\n")
    expected = read_plain_ark(kaldi("copy-vector", "ark:numbers.txt", "ark:-"))
    store = mmfeat.open("numbers.txt")
    assert same(store["few"], expected["few"]) and same(store["v"], expected["v"])


def test_statistics_and_cmvn(kaldi):
    write_ark(
        "in.ark", {f"s{i % 3}-{i}": reals(20 + i, 7, seed=i) for i in sorted(range(9), key=lambda i: i % 3)}
    )
    kaldi("copy-feats", "--compress", "ark:in.ark", "ark,scp:feats.ark,feats.scp")
    store = mmfeat.open("feats.scp")
    Path("utt2spk").write_text("".join(f"{key} {key[:2]}\n" for key in store))
    Path("spk2utt").write_text("".join(f"s{i} {' '.join(store.prefix(f's{i}'))}\n" for i in range(3)))
    kaldi("compute-cmvn-stats", "--spk2utt=ark:spk2utt", "scp:feats.scp", "ark,scp:theirs.ark,theirs.scp")
    with mmfeat.Writer("ours.ark", scp="ours.scp") as out:
        for speaker, stats in mmfeat.stats(store, by="utt2spk").items():
            out[speaker] = stats.to_cmvn()
            np.testing.assert_allclose(stats.to_cmvn(), mmfeat.open("theirs.scp")[speaker], rtol=1e-6)
    for cmvn in "theirs.scp", "ours.scp":
        for variance in False, True:
            options = f"--norm-vars={str(variance).lower()}", "--utt2spk=ark:utt2spk"
            expected = read_plain_ark(kaldi("apply-cmvn", *options, f"scp:{cmvn}", "scp:feats.scp", "ark:-"))
            normalized = store.normalized(mmfeat.open(cmvn), variance=variance, by=mmfeat.open("utt2spk"))
            assert all(same(normalized[key], value) for key, value in expected.items())


def test_a_constant_column_in_kaldis_statistics_is_only_centred(kaldi):
    write_ark("in.ark", {"u": np.tile(np.array([0.99, 7.7, -13.1, 0], "f4"), (5000, 1))})
    for output in "global_cmvn", "ark:cmvn.ark":
        kaldi("compute-cmvn-stats", "ark:in.ark", output)
        (matrix,) = mmfeat.open(output).values()
        assert abs(mmfeat.open("in.ark").normalized(matrix, variance=True)["u"]).max() < 1e-5


def test_htk_and_sparse_written_by_kaldi(kaldi):
    write_ark("in.ark", {"u": reals(9, 4)})
    Path("htk").mkdir()
    kaldi("copy-feats-to-htk", "--output-dir=htk", "ark:in.ark")
    store = mmfeat.open("htk")
    assert same(store["u"], reals(9, 4)) and store.info("u").meta["kind"] == "USER"
    kaldi("post-to-smat", "--dim=4", "ark:-", "ark:smat.ark", stdin=b"u [ 3 0.5 1 0.25 ] [ ]\n")
    assert mmfeat.open("smat.ark")["u"].to_scipy().toarray().tolist() == [[0, 0.25, 0, 0.5], [0] * 4]


def test_a_pipe_from_kaldi(kaldi):
    write_ark("in.ark", {"a": reals(30, 3), "b": reals(2, 3)})
    assert [key for key, _ in mmfeat.stream("ark:copy-feats ark:in.ark ark,t:- 2>/dev/null |")] == ["a", "b"]
    with pytest.raises(mmfeat.CommandError):
        list(mmfeat.stream("ark:gunzip -c absent.gz 2>/dev/null | copy-feats ark:- ark:- 2>/dev/null |"))


@pytest.mark.parametrize("options", [{}, {"text": True}, {"compress": 2}, {"resume": True}, None])
@pytest.mark.parametrize(
    ("program", "value"), [("copy-int-vector", [1, 2]), ("copy-vector", [1.5, 2]), ("copy-feats", [[1.5, 2]])]
)
def test_an_empty_list_is_of_the_kind_before_it(kaldi, program, value, options):
    values = {"a": value, "b": [], "c": (), "d": value}
    if options is None:
        kaldiio.save_ark("a.ark", values)
    else:
        if "resume" in options:
            with mmfeat.Writer("a.ark") as out:
                out["a"] = values.pop("a")
        with mmfeat.Writer("a.ark", **options) as out:
            out.write_many(list(values), values.values())
    kaldi(program, "ark:a.ark", "ark:copy.ark")
    for path in "a.ark", "copy.ark":
        assert mmfeat.open(path).lengths.tolist() == [len(value), 0, 0, len(value)]


def test_an_empty_list_that_comes_first_is_real(kaldi):
    with warnings.catch_warnings(action="error"), mmfeat.Writer("a.ark") as out:
        out["a"], out["b"] = [], [1.5]
    kaldi("copy-vector", "ark:a.ark", "ark:-")
    with pytest.warns(mmfeat.MmfeatWarning, match="'a' is an empty.*int32"), mmfeat.Writer("a.ark") as out:
        out["a"], out["b"], out["c"] = [], [], [1]
