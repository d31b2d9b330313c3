"""What a file is, and what kind its records are, is never guessed wrongly in silence."""

import io
import struct
import zipfile
from pathlib import Path

import builders as b
import numpy as np
import pytest
from builders import reals, same

import mmfeat
import mmfeat.kaldiio


def opened(data, name="x", **options):
    Path(name).unlink(missing_ok=True)
    Path(name).write_bytes(data)
    return mmfeat.open(name, **options)


def streamed(data, **options):
    return dict(mmfeat.stream(io.BytesIO(data), **options))


def named_as_an_archive(data):
    Path("x").write_bytes(data)
    return mmfeat.open("ark:x")


@pytest.mark.parametrize("read", [opened, streamed, named_as_an_archive])
@pytest.mark.parametrize(
    ("text", "what"),
    [
        (b"a.cmp\nb.cmp\n", "list of names"),
        (b"\xef\xbb\xbf/data/a.wav \r\n/data/b.wav \r\n", "list of names"),
        (b"utt1\nutt2\n", "list of names"),
        (b"id,path\n1,a.wav\n", "list of names"),
        (b"my dir/a.npy\n", "list of names"),
        (b"/gone/one file.wav\n/gone/other file.wav\n", "list of names"),
        (b"5.000000e-01 1.500000e+00\n-2.500000e+00 3.500000e+00\n", "no keys"),
        (b"404: Not Found\n", "web server's error"),
        (b'{"id": "cut1", "start": 0}\n{"id": "cut2", "start": 0}\n', "JSON"),
        (b'{"id":"cut1"}\n', "JSON"),
        (b'{\n  "frame_num": 3\n}\n', "JSON"),
        (b'[\n  {"id": 1}\n]\n', "JSON"),
        (b"<!DOCTYPE html>\n<html lang=en>\n", "web page"),
        (b"<html>\n<head><title>404 Not Found</title></head>\n", "web page"),
        (b'<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>', "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n", "LFS pointer"),
    ],
)
def test_other_text_is_no_archive(read, text, what):
    Path("my dir").mkdir()
    Path("my dir/a.npy").touch()
    with pytest.raises(mmfeat.FormatError, match=what):
        read(text)


def test_other_text_can_be_read_as_tokens():
    assert dict(opened(b"a.fea\nb.fea\n", format="token")) == {"a.fea": "", "b.fea": ""}


@pytest.mark.parametrize("text", [b"<eps> 0\n<s> 1\n", b"a \nb \n", b"a\nb 1 2\n", b"a.wav 1\nb.wav 0\n"])
@pytest.mark.parametrize("read", [opened, streamed])
def test_tables_that_resemble_other_text(read, text):
    assert len(read(text)) == 2


@pytest.mark.parametrize("read", [opened, streamed])
@pytest.mark.parametrize("labels", [("19.1", "19.10"), ("1e5", "100000"), ("2", "2.0"), ("inf", "Inf")])
def test_labels_that_are_equal_as_numbers_stay_text(read, labels):
    assert tuple(read("a {}\nb {}\n".format(*labels).encode()).values()) == labels


@pytest.mark.parametrize("read", [opened, streamed])
@pytest.mark.parametrize("numbers", [(20230101.1, 20230101.2), (1e60, 0.5)])
def test_scalars_that_float32_would_change_are_doubles(read, numbers):
    assert tuple(read("a {}\nb {}\n".format(*numbers).encode()).values()) == numbers


def test_ordinary_reals_stay_float32():
    assert same(opened(b"a 3.50\nb 3.50\nc 10.25\nd 0\ne -0\n")["a"], np.float32(3.5))


def test_labels_far_apart_in_a_long_table():
    lines = b"".join(b"k%d %d.1\n" % (i, i) for i in range(3000))
    assert opened(lines + b"last 7.10")["k7"] == "7.1"


def test_binary_scalars_of_one_file_have_one_type():
    def scalars(*numbers):
        return opened(b.ark({f"k{i}": b"\0B" + b.cell(number) for i, number in enumerate(numbers)}))

    assert list(scalars(7, 20_000_000).values()) == [7, 20_000_000]
    assert [value.dtype for value in scalars(0.0, 0.5, 0.0).values()] == [np.float32] * 3


DOUBLES = np.array([[123456789.0, 1e60, 0.1], [-1 / 3, 5e-324, 2.0]])


def test_doubles_in_text_are_whole_as_float64():
    store = opened(b"m [\n" + b"".join(b"%r %r %r\n" % tuple(row) for row in DOUBLES.tolist()) + b"]\n")
    assert same(store.read("m", dtype=np.float64), DOUBLES)
    assert same(store.batch(["m"], 1, 1, dtype=np.float64)[0], DOUBLES[None, 1:])


def test_a_number_beyond_float32_is_refused_with_a_remedy():
    with pytest.raises(mmfeat.FormatError, match="too large for float32; read it with dtype='float64'"):
        opened(b"v [ 1 1e60 ]\n")["v"]


@pytest.mark.filterwarnings("ignore::mmfeat.MmfeatWarning")
@pytest.mark.parametrize("read", [opened, streamed])
@pytest.mark.parametrize("shape", [(8,), (50, 13), (700, 13)])
@pytest.mark.parametrize("into", [3, 12, 30])
def test_salvage_drops_a_record_that_runs_into_zeros(read, shape, into):
    records = [b"u%03d " % i + b.kaldi_record(np.full(shape, i + 1.5, "f4")) for i in range(200)]
    whole = b"".join(records[:150])
    data = (whole + records[150][: 5 + into]).ljust(sum(map(len, records)), b"\0")
    assert list(read(data, salvage=True)) == [f"u{i:03}" for i in range(150)]


def test_salvage_drops_a_filetensor_that_runs_into_zeros():
    data = b"".join(b.filetensor(reals(9, 9, seed=i)) for i in range(3))
    with pytest.warns(mmfeat.MmfeatWarning, match="zeros"):
        assert list(opened(data[:500].ljust(len(data), b"\0"), salvage=True)) == ["x/0"]


@pytest.mark.parametrize(
    ("period", "kind", "tail"), [(0, 9, b""), (-1, 9, b""), (100, 63, b""), (100, 9, b"\n\n\n")]
)
def test_named_htk_is_read_as_kaldi_reads_it(kaldi, period, kind, tail):
    data = struct.pack(">iihh", 4, period, 12, kind) + reals(4, 3).astype(">f4").tobytes() + tail
    with pytest.raises(mmfeat.FormatError, match="format='htk'"):
        opened(data, "a.htk")
    Path("a.scp").write_text("a a.htk\n")
    theirs = streamed(kaldi("copy-feats", "--htk-in", "scp:a.scp", "ark:-"))["a"]
    assert same(mmfeat.open("a.htk", format="htk")["a"], theirs)
    assert mmfeat.open("a.htk", format="htk").info("a").meta["period"] == period


def test_named_kinds_are_read_as_kaldi_reads_them(kaldi):
    text = b"a 007 08 9\n"
    theirs = streamed(kaldi("copy-int-vector", "ark:-", "ark:-", stdin=text))["a"]
    assert same(opened(text, format="ints")["a"], theirs)
    assert same(opened(b.kaldi_record(reals(2, 2)) + b"more", format="matrix")["x"], reals(2, 2))


def test_fec_packets_as_opus_holds_them():
    with mmfeat.Writer("a.fec") as out:
        out.write("a", [reals(1, 4, 20, seed=i) for i in range(3)], rates=[8, 16, 24])
    assert Path("a.fec").read_bytes() == b.fec(
        np.concatenate([reals(1, 4, 20, seed=i) for i in range(3)]), [8, 16, 24]
    )


@pytest.mark.parametrize(
    ("given", "written"),
    [
        ("?", "u1"),
        ("i1", "i2"),
        ("u2", "i4"),
        ("u4", "i4"),
        (">i8", "i4"),
        ("u8", "i4"),
        ("f2", "f4"),
        (">f8", "f8"),
    ],
)
def test_filetensors_have_pylearns_types(given, written):
    with mmfeat.Writer("t.ft") as out:
        out["t"] = np.array([0, 1], given)
    assert Path("t.ft").read_bytes() == b.filetensor(np.array([0, 1], written))


@pytest.mark.parametrize("value", [np.array([2**31]), np.array([2**32 - 1], "u4"), np.array([1j])])
def test_a_filetensor_loses_nothing(value):
    with pytest.raises(mmfeat.UsageError), mmfeat.Writer("t.ft") as out:
        out["t"] = value


def test_npz_names_are_utf8_for_every_reader():
    with mmfeat.Writer("a.npz") as out:
        for key in "café", "日本", "plain":
            out[key] = reals(2, 3)
    assert zipfile.ZipFile("a.npz").testzip() is None
    assert (
        np.load("a.npz").files == list(mmfeat.open("a.npz", index_dir="fresh")) == ["café", "日本", "plain"]
    )
    assert same(np.load("a.npz")["café"], reals(2, 3))


def opened_together(first, second):
    b.write_ark("a.1.ark", first)
    b.write_ark("a.2.ark", second)
    return mmfeat.open("a.*.ark")


def opened_through_an_scp(first, second):
    b.write_ark("a.1.ark", first, "a.1.scp")
    b.write_ark("a.2.ark", second, "a.2.scp")
    Path("a.scp").write_text(Path("a.1.scp").read_text() + Path("a.2.scp").read_text())
    return mmfeat.open("a.scp")


@pytest.mark.parametrize("together", [opened_together, opened_through_an_scp])
@pytest.mark.parametrize(
    ("doubtful", "other", "expected"),
    [
        (b"7\n", b"1 2 3\n", np.array([7], "i4")),
        (b"7\n", b"0.5\n", np.float32(7)),
        (b"0.5\n", b"1 2\n", np.array([0.5], "f4")),
        (b"7\n", b"spk\n", "7"),
        (b"T\n", b"spk\n", "T"),
        (b"19.10\n", b"19.1\n", "19.10"),
        (b" [ ]\n", b" [\n 1 2 ]\n", np.zeros((0, 0), "f4")),
        (b"\n", b"[ 1 0.5 ] [ ]\n", np.zeros((0, 0), "f4")),
        (b"7\n", b.kaldi_record(reals(2, 2)), np.int32(7)),
        (b"\0B" + b.cell(0), b"\0B" + b.cell(0.5), np.float32(0)),
        (b"\0B" + b.cell(7), b"\0B" + b.cell(0.5), np.int32(7)),
    ],
)
def test_the_files_of_a_store_agree_on_a_kind(together, doubtful, other, expected):
    store = together({"a": doubtful}, {"b": other})
    assert same(store["a"], expected)
    assert len(store.lengths) == 2
    assert same(store["a"], expected)


def test_vectors_beside_matrices_stay_vectors():
    assert opened_together({"a": b" [ 1 2.5 ]\n"}, {"b": b" [\n 1 2 ]\n"})["a"].shape == (2,)


@pytest.mark.parametrize("index", [(), (slice(1, 3),), (2,), (slice(None), slice(None, None, -1))])
def test_a_fec_view_is_a_memmap_that_survives_joblib(index):
    joblib = pytest.importorskip("joblib")
    view = opened(b.fec(reals(4, 5, 3), range(4)))["x", *index, ...]
    assert type(view) is np.memmap
    assert same(joblib.Parallel(2)([joblib.delayed(np.array)(view)])[0], reals(4, 5, 3)[index])


def test_a_reversed_view_survives_joblib():
    joblib = pytest.importorskip("joblib")
    view = opened(b"a " + b.kaldi_record(reals(4, 5)))["a", ::-1]
    assert same(joblib.Parallel(2)([joblib.delayed(np.array)(view)])[0], reals(4, 5)[::-1])


def test_cmvn_statistics_in_text_keep_their_digits():
    count, mean, deviation = 1e9, 1000.123, 0.01
    statistics = np.array([[count * mean, count], [count * (mean**2 + deviation**2), 0]])
    with mmfeat.Writer("cmvn.txt", text=True) as out:
        out["a"] = statistics
    store = opened(b"a " + b.kaldi_record(np.array([[mean + deviation]])))
    assert store.normalized(mmfeat.open("cmvn.txt"), variance=True)["a"] == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("text", [b"a some words\n", b"Entry not found\n", b"404: Not Found\n"])
def test_the_drop_in_gives_no_strings(text):
    Path("feats.ark").write_bytes(text)
    with pytest.raises(mmfeat.FormatError, match=r"feats\.ark"):
        dict(mmfeat.kaldiio.load_ark("feats.ark"))


def test_salvage_is_named_only_where_it_helps():
    b.write_ark("a.ark", {"a": reals(3, 3), "b": reals(3, 3)}, "a.scp")
    with pytest.raises(mmfeat.FormatError, match="salvage=True"):
        opened(Path("a.ark").read_bytes()[:-1], "a.ark")
    with pytest.raises(mmfeat.FormatError, match="salvage=True"):
        streamed(Path("a.ark").read_bytes())
    with pytest.raises(mmfeat.FormatError, match=r"truncated$"):
        mmfeat.open("a.scp")["b"]


def test_verify_compares_the_columns_of_a_list():
    for name, rows in ("in", 5), ("short", 4):
        np.save(name, reals(rows, 2))
    Path("train.lst").write_text("good in.npy in.npy\nbad in.npy short.npy\n")
    assert [(problem.kind, problem.key) for problem in mmfeat.verify("train.lst")] == [("length", "bad")]
