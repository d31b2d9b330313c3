"""The drop-in: by itself, and against kaldiio and omniio where the bench extra is installed."""

import io
import itertools
import os
import pickle
from pathlib import Path

import builders as b
import numpy as np
import pytest
from builders import python, reals, same, write_ark

import mmfeat
import mmfeat.kaldiio as ours

WAVE = reals(800, 2, dtype="i2") * 99
ARRAYS = {"z": reals(12, 3), "a": reals(4), "d": reals(2, 3, dtype="f8")}
KINDS = {
    "binary": (ARRAYS | {"i": np.array([3, 16777217], "i4")}, {}),
    "text": ({"z": reals(3, 2), "whole": np.array([1, 2.5], "f4")}, {"text": True}),
    "text ints": ({"i": np.array([3, 16777217], "i4"), "one": np.array([7], "i4")}, {"text": True}),
    **{
        f"method {method}": ({"z": abs(reals(12, 3)) / 20}, {"compression_method": method})
        for method in range(1, 8)
    },
    "wave": ({"mono": (8000, WAVE[:, 0].copy()), "stereo": (16000, WAVE)}, {}),
    "numpy": ({"half": reals(2, 3, dtype="f2")}, {"write_function": "numpy"}),
    "soundfile": ({"s": (8000, WAVE)}, {"write_function": "soundfile"}),
    "flac": ({"s": (WAVE, 8000)}, {"write_function": "soundfile", "write_kwargs": {"format": "flac"}}),
}


def agree(found, expected):
    if isinstance(expected, tuple):
        return found[0] == expected[0] and agree(found[1], expected[1])
    return (
        found.dtype == expected.dtype
        and found.shape == expected.shape
        and np.allclose(found, expected, 1e-6, 1e-6)
    )


# omniio does not write NPY records.
@pytest.mark.parametrize(
    ("peer", "kind"),
    [("kaldiio", kind) for kind in KINDS] + [("omniio.kaldi", kind) for kind in KINDS if kind != "numpy"],
)
def test_we_read_each_other(peer, kind):
    peer, (values, options) = pytest.importorskip(peer), KINDS[kind]
    for writer in peer, ours:
        writer.save_ark("a.ark", values, scp="a.scp", **options)
        expected = dict(peer.load_ark("a.ark"))
        locations = dict(line.split() for line in Path("a.scp").read_text().splitlines())
        assert list(expected) == list(locations) == list(values)
        for found in (
            dict(ours.load_ark("a.ark")),
            dict(ours.load_scp_sequential("a.scp")),
            ours.load_scp("a.scp", max_cache_fd=4),
            dict(ours.ReadHelper("ark:cat a.ark |")),
            {key: ours.load_mat(location) for key, location in locations.items()},
        ):
            assert list(found) == list(values) and all(agree(found[key], expected[key]) for key in values)
            arrays = [value[1] if isinstance(value, tuple) else value for value in found.values()]
            assert all(type(array) is np.ndarray and array.flags.writeable for array in arrays)
        if kind in ("binary", "text", "text ints", "wave", "numpy"):
            assert all(agree(expected[key], value) for key, value in values.items())


def test_kaldi_and_the_drop_in_read_each_other(kaldi):
    with ours.WriteHelper("ark,scp:a.ark,a.scp", compression_method=2) as out:
        out("z", reals(12, 3))
        out["a"] = reals(20, 3)
    expected = b.read_plain_ark(
        kaldi("copy-feats", "scp:a.scp", "ark,scp:b.ark,b.scp") or Path("b.ark").read_bytes()
    )
    for scp in "a.scp", "b.scp":
        assert list(ours.load_scp(scp)) == ["z", "a"] and all(
            map(same, ours.load_scp(scp).values(), expected.values())
        )


def test_load_mat():
    ours.save_ark("a.ark", ARRAYS)
    assert same(ours.load_mat("a.ark:2[0:9]"), ARRAYS["z"][:10]) and same(
        ours.load_mat("a.ark:2[1:2,0:1]"), ARRAYS["z"][1:3, :2]
    )
    ours.save_ark("a.ark", {"z": reals(1, 1)})
    assert same(ours.load_mat("a.ark:2"), reals(1, 1))
    assert ours.save_mat("a.mat", reals(2, 2)) == 31 and same(ours.load_mat(Path("a.mat")), reals(2, 2))
    for location in "a.ark:5", "a.ark:999", "absent:2", "a.ark:2[3]", "touch ran; cat a.mat |":
        with pytest.raises(mmfeat.Error):
            ours.load_mat(location)
    assert not os.path.exists("ran") and same(ours.load_mat("cat a.mat |", allow_pipes=True), reals(2, 2))


def test_open_files_pipes_and_appending():
    with open("a.ark", "wb") as ark, open("a.scp", "w") as scp:
        ours.save_ark(ark, {"z": ARRAYS["z"]}, scp=scp)
        ours.save_ark(ark, {"a": ARRAYS["a"]}, scp=scp)
    ours.save_ark("a.ark", {"d": ARRAYS["d"]}, scp="a.scp", append=True)
    with ours.open_like_kaldi("| gzip -c > a.gz", "w") as pipe:
        ours.save_ark(pipe, ARRAYS)
    python(
        "import mmfeat.kaldiio as k; out = k.WriteHelper('ark:b.ark'); [out(*item) for item in k.load_ark('a.ark')]"
    )
    Path("commas").write_text(Path("a.scp").read_text().replace(" ", ","))
    with ours.open_like_kaldi("gunzip -c a.gz |", "rb") as pipe, open("a.ark") as text_mode:
        tables = [dict(ours.load_ark(source)) for source in (pipe, text_mode, "b.ark", Path("a.gz"))]
    loaders = [
        ours.load_scp("a.scp"),
        ours.load_scp("commas", separator=","),
        ours.load_scp(io.StringIO(Path("a.scp").read_text())),
    ]
    for table in (
        *tables,
        *loaders,
        *map(pickle.loads, map(pickle.dumps, loaders)),
        dict(ours.ReadHelper("scp:cat a.scp |")),
    ):
        assert list(table) == list(ARRAYS) and all(map(same, table.values(), ARRAYS.values()))
    with ours.open_like_kaldi("printf hello |") as pipe:
        assert pipe.read() == "hello"
    with pytest.raises(mmfeat.CommandError), ours.WriteHelper("ark:| exit 2") as out:
        out["a"] = reals(2)
    assert ours.parse_specifier("ark,t,scp:a,b") == dict.fromkeys(["o", "p", "f", "s", "cs"], False) | {
        "ark": "a",
        "scp": "b",
        "t": True,
    }


def test_a_failed_write_keeps_the_old_files():
    ours.save_ark("a.ark", ARRAYS, scp="a.scp")
    for options in {"write_function": "pickle"}, {"endian": ">"}, {}:
        with pytest.raises(mmfeat.UsageError):
            ours.save_ark("a.ark", {"new": reals(2), "bad key": reals(2)}, scp="a.scp", **options)
    assert sorted(os.listdir()) == ["a.ark", "a.scp"] and list(ours.load_scp("a.scp")) == list(ARRAYS)


def test_stale_scps_are_refused():
    write_ark("a.ark", {"a": reals(2), "b": reals(2, seed=1)}, "a.scp")
    write_ark("a.ark", {"b": reals(2, seed=1), "a": reals(2)})
    with pytest.raises(mmfeat.StaleIndexError):
        ours.load_scp("a.scp")["a"]


def test_segments_are_kaldis(samples):
    folder = samples / "kaldi"
    expected = dict(ours.load_ark(folder / "segments.expected.ark"))
    loader = ours.load_scp(folder / "wav.scp", segments=folder / "segments")
    for found in (
        pickle.loads(pickle.dumps(loader)),
        dict(ours.ReadHelper(f"scp:{folder}/wav.scp", segments=folder / "segments")),
    ):
        assert list(found) == list(expected) and all(agree(found[key], expected[key]) for key in expected)
    Path("segments").write_text("right stereo 0 -1 1\nlate mono 0 9\n")
    loader = ours.load_scp(folder / "wav.scp", segments="segments")
    assert same(loader["right"][1], ours.load_mat(folder / "stereo.wav")[1][:, 1])
    with pytest.raises(mmfeat.FormatError, match="outside"):
        loader["late"]


def test_a_reader_says_whether_it_is_closed():
    b.write_ark("a.ark", {"a": b.reals(2, 2)})
    with ours.ReadHelper("ark:a.ark") as reader:
        assert not reader.closed
    assert reader.closed


@pytest.mark.parametrize("separator", [None, ","])
@pytest.mark.parametrize("is_open", [False, True])
def test_segments_may_be_an_open_file_and_have_a_separator(separator, is_open):
    samples = b.reals(8000, dtype="i2")
    Path("a.wav").write_bytes(b.wave_record(samples))
    Path("wav.scp").write_text("rec a.wav\n".replace(" ", separator or " "))
    Path("segments").write_text("utt rec 0.25 0.5\n".replace(" ", separator or " "))
    with open("segments") as file:
        loader = ours.load_scp("wav.scp", separator=separator, segments=file if is_open else "segments")
    rate, part = pickle.loads(pickle.dumps(loader))["utt"]
    assert rate == 8000
    assert b.same(part, samples[2000:4000])


def test_a_write_helper_that_cannot_open_its_archive_leaves_the_scp():
    ours.save_ark("a.ark", {"u": reals(2, 2)}, scp="a.scp")
    with pytest.raises(OSError, match=r"b\.ark"):
        ours.WriteHelper("ark,scp:absent/b.ark,a.scp")
    assert list(ours.load_scp("a.scp")) == ["u"]


def test_a_command_gets_the_records_before_an_exception():
    with pytest.raises(ZeroDivisionError), ours.WriteHelper("ark:| sleep 0.2; cat > b.ark") as writer:
        writer("u", reals(2, 2))
        writer("v", 1 / 0)
    assert list(mmfeat.open("b.ark")) == ["u"]


@pytest.mark.parametrize("text", [False, True])
@pytest.mark.parametrize("taken", [1, 150])
def test_an_open_archive_goes_on_where_its_last_reader_stopped(taken, text):
    keys = [f"u{i:03}" for i in range(300)]
    ours.save_ark("a.ark", dict.fromkeys(keys, reals(2, 2)), text=text)
    with open("a.ark", "rb") as file:
        first = [key for key, _ in itertools.islice(ours.load_ark(file), taken)]
        assert first + [key for key, _ in ours.load_ark(file)] == keys


def test_eight_bit_samples_keep_their_meaning():
    ours.save_ark("a.ark", {"u": (8000, np.array([0, 128, 255], "u1"))})
    assert mmfeat.open("a.ark")["u"].tolist() == [-32768, 0, 32512]


def test_whole_numbers_beyond_int32_stay_reals():
    assert dict(ours.load_ark(io.BytesIO(b"u [ 3000000000 1 ]\n")))["u"].tolist() == [3e9, 1]


def test_dropping_a_reader_leaves_a_file_that_was_rewound():
    ours.save_ark("a.ark", dict.fromkeys("abc", reals(2, 2)))
    with open("a.ark", "rb") as file:
        reader = ours.load_ark(file)
        next(reader)
        file.seek(0)
        reader = ours.load_ark(file)
        assert [key for key, _ in reader] == ["a", "b", "c"]
