"""What is particular to each format."""

import bz2
import gzip
import io
import pickle
import struct
import zipfile
from pathlib import Path

import builders as b
import numpy as np
import pytest
from builders import reals, same
from hypothesis import given
from hypothesis import strategies as st

import mmfeat
from mmfeat.storage import gzip as gzipped


def opened(data, name="x.ark", **options):
    Path(name).unlink(missing_ok=True)
    Path(name).write_bytes(data)
    return mmfeat.open(name, **options)


@given(st.integers(1, 3), st.integers(1, 600), st.integers(1, 50), st.data())
def test_compressed_blocks_match_the_formula(form, rows, cols, data):
    record, values = b.compressed_record(form, rows, cols)
    index = data.draw(st.tuples(st.slices(rows), st.slices(cols)))
    store = opened(b"k " + record)
    assert same(store["k"], values) and same(store["k", *index], values[index])


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("dtype", b.TENSOR_CODES)
def test_filetensor_dtypes_and_ranks(dtype, order):
    tensors = [abs(reals(*range(2, 2 + rank))).astype(dtype) for rank in range(7)]
    store = opened(b"".join(b.filetensor(tensor, order) for tensor in tensors), "t.bin")
    assert list(store) == [f"t/{i}" for i in range(7)] and all(map(same, store.values(), tensors))


def test_lush_variants():
    magic = 0x1E3D4C00
    scalar, unsized = struct.pack("<iif", magic + 0x51, 0, 2.5), struct.pack("<ii", magic + 0x51, -1)
    packed = b.filetensor(np.array([[-16, 8], [1, 127]], "i1"), code=0x52)
    longs = [b.filetensor(np.array([1, -2, 3], dtype), code=0x58) for dtype in ("i4", "i8")]
    values = [
        value.tolist() for value in opened(scalar + unsized + packed + b"".join(longs), "t.mat").values()
    ]
    assert values == [2.5, [], [[-1, 0.5], [1 / 16, 127 / 16]], [1, -2, 3], [1, -2, 3]]


def test_fec_as_documented():
    data = bytes.fromhex(
        "0100 0e00 0200 1a00 0800 0300 0200 3002 00008040 0000a040 00000040 00004040 00000000 0000803f"
        "3802 00006041 00007041 00004041 00005041 00002041 00003041"
    )
    store = opened(data, "p.bin")
    assert store["p"].tolist() == [[[0, 1], [2, 3], [4, 5]], [[10, 11], [12, 13], [14, 15]]]
    assert store.info("p").meta["rates"].tolist() == [560, 568]


@pytest.mark.parametrize("shape", [(40_000, 1, 2), (70_000, 1, 1), (2, 900, 20), (2, 1, 20_000)])
@pytest.mark.parametrize("io", ["mmap", "pread"])
def test_fec_with_wrapped_counts(shape, io):
    rates = np.arange(shape[0]) % 1000
    store = opened(b.fec(reals(*shape), rates), "p.fec", io=io)
    assert same(store["p"], reals(*shape)) and same(store["p", -1], reals(*shape)[-1])
    assert np.array_equal(store.info("p").meta["rates"], rates)


def test_htk_as_documented():
    data = bytes.fromhex("00000007 000186a0 0002 1409 467ffe00 467ffe00 8001 0000 7fff 3252")
    store = opened(data, "u.htk")
    assert store["u"].tolist() == [[-1], [1], [3]] and store.info("u").meta == {
        "period": 100000,
        "kind": "USER_C_K",
    }
    with pytest.raises(mmfeat.FormatError, match="checksum"):
        opened(data[:-3] + b"\0" + data[-2:], "u.htk")


def test_raw_is_never_guessed():
    with pytest.raises(mmfeat.FormatError, match="raw="):
        opened(reals(5, 3).tobytes(), "u.cmp")
    with pytest.raises(mmfeat.FormatError, match="no whole number of rows"):
        mmfeat.open("u.cmp", raw=("float32", 4))
    assert mmfeat.open("u.cmp", raw=("float32", 3))["u"].shape == (5, 3)
    assert mmfeat.open("u.cmp", raw=("float32", 5))["u"].shape == (3, 5)
    headed = struct.pack("<ii", 5, 2) + reals(5, 2).tobytes()
    assert same(opened(headed, "h.cmp", raw=("float32", 2))["h"], reals(5, 2))
    with pytest.raises(mmfeat.FormatError, match="header that says float32 of width 2"):
        mmfeat.open("h.cmp", raw=("float64", 2))
    for magic in b"\x1f\x8b\x08\x3f", b"\0B\x80\x3f", b"PK\x03\x04":
        assert opened(magic * 4, "u.cmp", raw=("float32", 2))["u"].tobytes() == magic * 4


def test_npy_variants():
    fields = np.array([(1, 2.5), (3, 4.5)], [("é", "<i2"), ("b", ">f8")])
    for array in fields, np.float32(3), np.array(["ab", "c"]), np.array([True]), reals(2).astype("c8"):
        found = opened(b.npy(array), "a.npy")["a"]
        assert found.dtype == array.dtype and np.array_equal(found, array)
    old = b"{'descr': '<i2', 'fortran_order': False, 'shape': (2L,), }\n"
    assert opened(b"\x93NUMPY\1\0" + struct.pack("<H", len(old)) + old + b"\1\0\2\0", "a.npy")[
        "a"
    ].tolist() == [1, 2]


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_written_to_a_pipe(save):
    class Unseekable(io.BytesIO):
        def seek(self, *args):
            raise OSError

    save(file := Unseekable(), **{"a/b.c": reals(3, 2), "ü": reals(4)})
    store = opened(file.getvalue(), "a.npz")
    assert same(store["a/b.c"], reals(3, 2)) and same(store["ü"], reals(4))


@pytest.mark.parametrize("name", ["stored.npz", "deflated.npz", "fm.ark.gz", "images.ft.gz"])
def test_checksums_catch_any_changed_value(name):
    case = b.BY_NAME[name]
    for at in range(len(case.data)):
        try:
            found = dict(
                opened(case.data[:at] + bytes([case.data[at] ^ 16]) + case.data[at + 1 :], name).items()
            )
        except mmfeat.FormatError:
            continue
        assert list(found) == list(case.values) and all(map(same, found.values(), case.values.values())), at


def test_gzip_inflates_only_what_is_near(monkeypatch):
    images = np.random.default_rng(0).integers(0, 9, (1200, 100, 100), "u1")
    data = b.filetensor(images)
    opened(gzip.compress(data[:5_000_000], 1) + gzip.compress(data[5_000_000:], 1) + bytes(9), "images.ft.gz")
    inflated = []
    inflate = gzipped.GzipSource._inflate
    monkeypatch.setattr(
        gzipped.GzipSource, "_inflate", lambda self, a, z: inflated.append(z - a) or inflate(self, a, z)
    )
    monkeypatch.setattr(gzipped.GzipSource, "_survey", None)
    monkeypatch.setattr(gzipped, "CACHE_BYTES", 4 << 20)
    store = mmfeat.open("images.ft.gz")
    assert same(store["images", [1100, 3]], images[[1100, 3]]) and sum(inflated) < 4 << 20
    inflated.clear()
    assert all(same(store["images", i], image) for i, image in enumerate(images))
    assert sum(inflated) <= 1.05 * len(data) and gzipped._cached_bytes <= 4 << 20


@pytest.mark.parametrize("lost", [4, 1_000_000])
def test_salvage_of_a_large_gzip_file(lost):
    values = {f"u{i}": reals(2000, 40, seed=i) for i in range(12)}
    data = gzip.compress(b.ark({key: b.kaldi_record(value) for key, value in values.items()}), 1)
    with pytest.warns(mmfeat.MmfeatWarning, match="truncated"):
        store = opened(data[:-lost], "a.gz", salvage=True)
    assert len(store) == (12 if lost == 4 else 8) and all(map(same, store.values(), values.values()))


def test_examples():
    targets = np.array([[0, 1, 0], [0.5, 0, 0.5]], "f4")
    store = opened(
        b.ark({"e1": b.example_record(reals(4, 3), targets), "e2": b.example_record(reals(2, 3), targets)})
    )
    example = store["e1"]
    assert list(example) == ["input", "output"] and example["input"].indexes.tolist() == [
        [0, t, 0] for t in range(4)
    ]
    assert same(example["input"].features, reals(4, 3)) and same(
        example["output"].features.toarray(), targets
    )
    with pytest.raises(mmfeat.UsageError, match="not an array"):
        store.read("e1")
    data = Path("x.ark").read_bytes()
    for cut in range(1, data.index(b"e2 ")):
        with pytest.raises(mmfeat.FormatError, match="truncated"):
            opened(data[:cut])


def test_wave_variants():
    soundfile = pytest.importorskip("soundfile")
    samples = reals(50, 2, dtype="i2") * 999
    records = {}
    for key, how in {
        "big": {"format": "WAV", "endian": "BIG"},
        "extensible": {"format": "WAVEX"},
        "deep": {"format": "WAV", "subtype": "PCM_24"},
        "flac": {"format": "FLAC"},
    }.items():
        soundfile.write(file := io.BytesIO(), samples, 22050, **how)
        records[key] = file.getvalue()
    records["flac"] = b"AUDIO\4" + struct.pack("<I", len(records["flac"])) + records["flac"]
    plain = b.wave_record(samples, 22050)
    tagged = plain[:4] + struct.pack("<I", len(plain) + 4) + plain[8:] + b"LIST\4\0\0\0INFO"
    store = opened(b.ark({"tagged": tagged} | records))
    for key in store:
        expected = samples.astype("f4") if key == "deep" else samples
        assert same(store[key], expected) and same(store[key, 7:20], expected[7:20])
        assert store.info(key).meta == {"rate": 22050}
    endless = plain[:40] + b"\xff" * 4 + plain[44:]
    assert same(opened(endless, "piped.wav")["piped"], samples)
    with pytest.raises(mmfeat.FormatError, match="unknown length"):
        opened(b.ark({"a": endless, "b": plain}))


def test_ambiguous_records_follow_their_neighbours_or_the_caller():
    def cells(*numbers):
        return b"\0B" + b"".join(map(b.cell, numbers))

    assert dict(opened(b.ark({"a": cells(0), "b": cells(7)}))) == {"a": 0, "b": 7}
    assert dict(opened(b.ark({"a": cells(0), "b": cells(0.5)}))) == {"a": 0, "b": 0.5}
    assert opened(b.ark({"a": cells(0), "b": cells(1, 7)}))["a"].shape == (0,)
    assert opened(b.ark({"a": cells(2, 0, 0), "b": cells(1, 1, 3, 0.5)}))["a"].shape == (2, 0)
    assert opened(b.ark({"a": cells(1, 1, 5)}))["a"].tolist() == [[1, 5]]
    assert [row.tolist() for row in mmfeat.open("x.ark", format="lists")["a"]] == [[5]]
    assert dict(opened(b"a \0BTb \0BFM \0BF")) == {"a": True, "b": False, "M": False}
    assert opened(b"a 5\nb 6 7\n")["a"].tolist() == [5]
    assert dict(opened(b"a 5\nb 0.5\n")) == {"a": 5, "b": 0.5}
    assert dict(opened(b"a 5\nb 6\n", "utt2spk")) == {"a": "5", "b": "6"}
    assert dict(opened(b"a 007\nb 6\n")) == {"a": "007", "b": "6"}
    assert dict(opened(b"a [noise] at 10:30\nb\nc AUDIO RIFF\n")) == {
        "a": "[noise] at 10:30",
        "b": "",
        "c": "AUDIO RIFF",
    }
    assert same(opened(b"a [ 1 16777217 ]\n", format="ints")["a"], np.array([1, 16777217], "i4"))
    assert mmfeat.open("x.ark", format="matrix")["a"].shape == (1, 2)
    assert opened(b"a [ 1 2; 3 4 ] b [ 5 6\n7 8]")["b"].tolist() == [[5, 6], [7, 8]]
    with pytest.raises(mmfeat.FormatError, match="not as 'ints'"):
        mmfeat.open("x.ark", format="ints")


@pytest.mark.parametrize("io", ["mmap", "pread"])
def test_records_without_columns_can_be_sliced(io):
    store = opened(b"a \0BCM " + struct.pack("<ffii", 0, 1, 99_999, 0), io=io)
    assert store["a", 5000:5003].shape == store.batch(["a"], 5000, 3)[0][0].shape == (3, 0)


def test_a_stream_holds_back_no_record_for_good():
    mixed = b"a [ ]\nb 1 2\nc [ 1 2 ]\nd " + FM + b"e \n"
    assert [key for key, _ in mmfeat.stream(io.BytesIO(mixed))] == list("abcde")
    with pytest.warns(mmfeat.MmfeatWarning):
        assert list(mmfeat.stream(io.BytesIO(b"a 5\nb 6\nz"), salvage=True)) == [("a", 5), ("b", 6)]


def test_runs_of_records_of_any_shape():
    made = {f"k{i}": b.compressed_record(1 + i // 200 % 3, 1 + i % 7, 3, i) for i in range(900)}
    made["k50"] = b"\0BCM " + bytes(20), np.zeros((0, 0), "f4")
    data = b.ark({key: pair[0] for key, pair in made.items()})
    for found in (
        opened(data),
        mmfeat.open("x.ark", io="pread", index_dir="other", format="ark"),
        dict(mmfeat.stream("x.ark")),
        dict(mmfeat.stream(io.BytesIO(data))),
    ):
        assert list(found) == list(made) and all(same(found[key], pair[1]) for key, pair in made.items())
    with pytest.raises(mmfeat.FormatError, match=r"'k899'.*truncated"):
        opened(data[:-1])


def test_long_runs_of_like_records():
    values = {f"k{i}": reals(4 if i != 4321 else 5, seed=i % 7) for i in range(6000)}
    for io_mode in "mmap", "pread":
        store = opened(b.ark({key: b.kaldi_record(value) for key, value in values.items()}), io=io_mode)
        assert list(store) == list(values) and all(map(same, store.values(), values.values()))
    streamed = dict(mmfeat.stream("x.ark"))
    assert list(streamed) == list(values) and all(map(same, streamed.values(), values.values()))
    for table in {f"k{i}": i for i in range(3000)}, {f"k{i}": f"s {i}" for i in range(3000)}:
        assert (
            dict(opened("".join(f"{key} {value}\n" for key, value in table.items()).encode()).items())
            == table
        )
    assert opened(b"".join(b"k%d 3\n" % i for i in range(100)) + b"z 0.5\n").info("k50").dtype == np.float32


def test_unusual_numbers_in_text():
    found = opened(b"a [ +1 .5 5. -inf Infinity 1.#INF -1.#IND nan 1e-46 1e5 ]\n")["a"]
    np.testing.assert_array_equal(found, [1, 0.5, 5, -np.inf, np.inf, np.inf, np.nan, np.nan, 0, 1e5])


FM = b.kaldi_record(reals(2, 2))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"a " + FM[:-1], "'a' at byte 2 needs 31 bytes, 30 remain; the file looks truncated"),
        (b"a \0BFM " + b.cell(-1) + b.cell(2), "damaged FM header"),
        (b"a \0BDM " + b.cell(2**31 - 1) * 2, "truncated"),
        (b"a \0BCM " + struct.pack("<ffii", 0, 1, 2**31 - 1, 2**31 - 1), "truncated"),
        (b"a \0B" + b.cell(-5) + b.cell(1) + b"b " + FM, "fits no kind"),
        (b"a \0BFM " + b.cell(0) + b.cell(2**30), "damaged FM header"),
        (struct.pack("<5i", 0x1E3D4C51, 2, 0, 2**30, 1), "impossible shape"),
        (b"a \0BXYZ 0123456789012345678901234567890123", "unknown kind"),
        (b"a " + FM + b"\x01\x02b " + FM, "byte 33 does not start with a key"),
        (b"a " + FM + b"some words\nb " + FM, "damaged or truncated here"),
        (b"a " + FM + b"junk\nb " + FM, "does not start with a key"),
        (b"a " + FM + b"b 1 2", "truncated"),
        (b"a " + FM + b"progress 100\nb " + FM, "damaged or truncated here"),
        (b"a [\n 1 2 ]\n 0.5 0.25 0.5\n", "damaged or truncated here"),
        (b"u1 s1\ru2 s2\r", "carriage return"),
        (b"a [\r 1 2\r 3 4 ]\r", "carriage return"),
        (b"a 1\n" * 9 + bytes(99), "line 10"),
        (b"a " + FM + b"a " + FM, "'a' is in .* at byte 2 and again in .* at byte 35"),
        (b"k" * 5000 + b" 1\n", "limit of 4096"),
        (b"a 1 2\nb 3 x\n", "line 2 .*format='token'"),
        (b"a [\n1 2\n3 ]\n", "2 numbers in row 1"),
        (b"a [\n1 2 3\n4 5\n6 7 8 9 ]\n", "3 numbers in row 1"),
        (b"a [ 1,5 2 ]\n", "'1,5' in row 0"),
        (b"a [ 1 2\nb [ 3 ]\n", "closing"),
        (bytes(7) + b"M", "does not start with a key"),
        (b"a 1 99999999999\n", "32 bits"),
        (b"a PKL" + pickle.dumps([1]), "pickle"),
        (pickle.dumps([1]), "pickle"),
        (b.npy(np.array([{}])), "object array"),
        (b.npz({"a": np.array([{}])}, zipfile.ZIP_DEFLATED), "object array"),
        (b"\0B<TransitionModel> <Topology> and so on", "Kaldi model"),
        (b"<TransitionModel> \n<Topology> \n", "Kaldi model"),
        (b"a \0B<NnetExample> <Lab1> and so on and so on", "nnet2"),
        (b"\xd6\xfd\xb2\x7e\6\0\0\0vector", "FST"),
        (bz2.compress(FM), "bzip2"),
        ("a [ 1 ]\n".encode("utf-16"), "UTF-16"),
        (FM + FM, "followed by more data"),
        (struct.pack("<5i", 0x1E3D4C51, 2, -1, 3, 1), "impossible shape"),
        (struct.pack("<5i", 0x1E3D4C51, 3, 0, 2**31 - 1, 2**31 - 1), "impossible shape"),
        (struct.pack("<5i", 0x1E3D4C51, 99, 1, 1, 1), "rank 99"),
        (b"\x93NUMPY\2\0\xff\xff\xff\x7f", "limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(data, message):
    with pytest.raises(mmfeat.FormatError, match=message) as raised:
        list(opened(data).values())
    assert "x.ark" in str(raised.value)


def test_empty_files():
    assert len(opened(b"")) == len(opened(b"", "a.scp")) == len(opened(b"", "a.ark").lengths) == 0
    for name in "a.npy", "a.npz", "a.ft", "a.fec", "a.mfc", "ali.1.gz":
        with pytest.raises(mmfeat.FormatError, match="truncated"):
            opened(b"", name)


SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "bom": lambda text: "\ufeff" + text,
    "tabs": lambda text: text.replace("é ", "é\t").replace("b ", "b\t"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "trailing spaces": lambda text: text.replace("\n", " \t\n"),
    "leading spaces": lambda text: " " + text.replace("\n", "\n  "),
    "no last newline": str.rstrip,
}


@pytest.mark.parametrize("how", SAVED_AS)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.txt", "é [\n 1 2\n 3 4 ]\nb [\n 5 6 ]\n"),
        ("v.txt", "é [ 1 2 ]\nb [ 3 4 ]\n"),
        ("ali.txt", "é 1 2 3\nb 4\n"),
        ("post.txt", "é [ 1 0.5 ] [ ]\nb [ 0 1 ]\n"),
        ("cmvn.txt", "[\n 1 2\n 3 4 ]\n"),
        ("utt2spk", "é x\nb y\n"),
        ("utt2emotion", "é H\nb N\n"),
        ("utt2num_frames", "é 3\nb 4\n"),
        ("a.SCP", "é my: dir/a [1].ark:3\nb a.ark:36[0:0]\n"),
        ("pointers", "é a.ark:3\nb one.npy\n"),
        ("a.LST", "é one.npy one.npy\nb one.npy one.npy\n"),
    ],
)
def test_text_as_people_save_it(name, text, how):
    Path("my: dir").mkdir()
    for path in "a.ark", "my: dir/a [1].ark":
        b.write_ark(path, {"é": reals(2, 2), "b": reals(3, 2)})
    np.save("one.npy", reals(2))
    clean = dict(opened(text.encode(), name).items())
    saved = dict(opened(SAVED_AS[how](text).encode(), name).items())
    assert list(clean) == list(saved) and list(clean) in (["é", "b"], ["cmvn"])
    assert all(map(same, saved.values(), clean.values()))
