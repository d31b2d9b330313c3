"""`convert`, `stats` and `cat` of standard input and of commands."""

import gzip
import io
import os
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import builders as b
import numpy as np
import pytest
from builders import reals, write_ark

import mmfeat
from mmfeat import kaldiio
from mmfeat.cli import main

COMMAND = [sys.executable, "-m", "mmfeat"]
# The last is large enough to be read from the pipe straight into an array.
VALUES = {"b": reals(3000, 20), "a": reals(2, 20), "c": reals(4000, 20), "d": reals(5000, 20)}
PIPE = "ark:cat a.ark |"


@pytest.fixture(autouse=True)
def archive(isolated):
    write_ark("a.ark", VALUES, "a.scp")
    Path("utt2spk").write_text("a x\nb x\nc y\nd y\n")


def read(path):
    return Path(path).read_bytes()


@pytest.mark.parametrize(("source", "file"), [("-", "a.ark"), ("ark:-", "a.ark"), ("scp:-", "a.scp")])
def test_standard_input(source, file):
    done = subprocess.run([*COMMAND, "cat", source], input=read(file), capture_output=True, check=True)
    assert done.stdout == read("a.ark")


@pytest.mark.parametrize("source", ["ark,p:gunzip -c a.gz |", "cat a.gz |", "scp:cat a.scp |"])
def test_commands(source):
    Path("a.gz").write_bytes(gzip.compress(read("a.ark"), 1))
    mmfeat.convert(source, "out.ark")
    assert read("out.ark") == read("a.ark")


def test_the_sidecar_of_a_piped_lists_output_lies_beside_it():
    mmfeat.convert("scp:cat a.scp |", "out.ark")
    assert os.path.exists("out.ark.mmidx")


def test_compressing_gives_kaldis_bytes(kaldi):
    mmfeat.convert("ark:copy-feats ark:a.ark ark:- |", "out.ark", compress=1)
    assert read("out.ark") == kaldi("copy-feats", "--compress", "ark:a.ark", "ark:-")


def test_statistics_and_normalising_agree_with_kaldi(kaldi):
    assert main(["stats", PIPE, "--by", "utt2spk", "-o", "cmvn.ark"]) == 0
    assert main(["convert", PIPE, "out.ark", "--normalize", "cmvn.ark", "--by", "utt2spk", "--variance"]) == 0
    assert read("out.ark") == kaldi(
        "apply-cmvn", "--norm-vars", "--utt2spk=ark:utt2spk", "ark:cmvn.ark", "ark:a.ark", "ark:-"
    )


def test_statistics_of_a_file_object():
    expected = np.concatenate(list(VALUES.values())).astype("f8").std(0)
    np.testing.assert_allclose(mmfeat.stats(io.BytesIO(read("a.ark"))).std, expected, rtol=1e-10)


@pytest.mark.parametrize(("source", "order"), [(PIPE, ["b", "c"]), ("scp:cat a.scp |", ["c", "b"])])
def test_the_order_of_chosen_keys(source, order):
    mmfeat.convert(source, "out.ark", keys=["c", "b"])
    assert list(mmfeat.open("out.ark")) == order


def test_headerless_output_takes_the_first_records_width():
    assert main(["convert", PIPE, "out/", "--to", "headerless", "--suffix", ".cmp"]) == 0
    assert {key: read(f"out/{key}.cmp") for key in VALUES} == {k: v.tobytes() for k, v in VALUES.items()}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ([PIPE, "out.ark", "--split", "2"], "--split needs the number of records"),
        ([PIPE, "out.ark", "--segments", "utt2spk"], "--segments needs"),
        ([PIPE, "out.ark", "--duplicates", "last"], "--duplicates needs a file"),
        ([PIPE, "out.ark", "--key-by", "stem"], "--key-by needs a file"),
        ([PIPE, "out.ark", "--keys", "keys"], "no record has the key 'z'"),
        ([PIPE, "out.npy"], "stores no keys"),
        (["-", "out.ark", "--keys", "-"], "cannot both"),
        (["ark:cat a.ark; false |", "out.ark"], "failed with status 1"),
        (["scp:cat a.scp; false |", "out.ark"], "failed with status 1"),
        (["ark:head -c 300000 a.ark |", "out.ark"], "'c'"),
        (["ark:cat a.ark a.ark |", "out.ark"], "'b'"),
    ],
)
def test_a_failure_is_named_and_leaves_no_output(line, message, capsys):
    Path("keys").write_text("a\nz\n")
    assert main(["convert", *line]) == 1
    assert message in capsys.readouterr().err
    assert not list(Path().glob("out*"))


def test_a_folder_with_other_files_is_left_as_it_was():
    mmfeat.convert({"a": reals(1, 1), "z": reals(1, 1)}, "out/", format="npy")
    before = {path: read(path) for path in Path("out").glob("*.npy")}
    with pytest.raises(mmfeat.UsageError, match=r"z\.npy would be left"):
        mmfeat.convert(PIPE, "out/", format="npy", overwrite=True)
    assert {path: read(path) for path in Path("out").glob("*.npy")} == before


def test_a_permissive_pipe_keeps_the_records_before_the_damage():
    with pytest.warns(mmfeat.MmfeatWarning, match="only the 2 records"):
        mmfeat.convert("ark,p:head -c 300000 a.ark |", "out.ark")
    assert list(mmfeat.open("out.ark")) == ["b", "a"]


def test_nan_is_named():
    write_ark("n.ark", {"fine": reals(2, 2), "bad": np.full((2, 2), np.nan, "f4"), "last": reals(2, 2)})
    with pytest.raises(mmfeat.FormatError, match="'bad' holds NaN"):
        mmfeat.stats("cat n.ark |")


def test_waves_keep_their_bytes():
    write_ark("w.ark", {key: b.wave_record(reals(99, 2, dtype="i2")) for key in "ab"})
    mmfeat.convert("cat w.ark |", "out.ark")
    assert read("out.ark") == read("w.ark")


def test_an_archive_is_neither_held_nor_copied(monkeypatch):
    mmfeat.stats(PIPE)  # Loads the kernel.
    monkeypatch.setattr(tempfile, "tempdir", "no such folder")
    tracemalloc.start()
    try:
        found = mmfeat.stats("for i in $(seq 60); do cat a.ark; done |")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert found.count == 60 * sum(map(len, VALUES.values()))
    assert peak < 8 * os.path.getsize("a.ark")


@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
@pytest.mark.parametrize("source", ["many.ark", "many.scp"])
def test_many_small_records_of_one_shape_stream_as_one_would(shape, source):
    values = {f"u{i:03}": np.full(shape, i, "f4") for i in range(300)}
    kaldiio.save_ark("many.ark", values, scp="many.scp", write_function=None if shape else "numpy")
    streamed = dict(mmfeat.stream(source))
    assert list(streamed) == list(values)
    for key, value in streamed.items():
        assert type(value) is np.ndarray and value.flags.writeable and value.flags.owndata
        assert b.same(value, values[key])


def test_garbage_after_piped_gzip_is_damage():
    write_ark("a.ark", {"a": reals(30, 2)})
    data = gzip.compress(Path("a.ark").read_bytes()) + b"garbage"
    with pytest.raises(mmfeat.FormatError, match="gzip stream is damaged after byte"):
        list(mmfeat.stream(io.BytesIO(data)))
    with pytest.warns(mmfeat.MmfeatWarning, match="only the 1 records"):
        assert list(dict(mmfeat.stream(io.BytesIO(data), salvage=True))) == ["a"]


@pytest.mark.parametrize("numbers", [(0, 0, 7), (0, 5, 0)])
def test_a_zero_before_a_cut_is_not_taken_for_an_empty_list(numbers):
    data = b"".join(b"k%d \0B\4%c\0\0\0" % each for each in enumerate(numbers))
    whole = gzip.compress(data, 0)
    for size in range(3, len(whole)):
        values = []
        with pytest.raises(mmfeat.FormatError):
            values.extend(value.tolist() for _, value in mmfeat.stream(io.BytesIO(whole[:size])))
        assert values == list(numbers[: len(values)])
    assert len(values) >= 2 * bool(numbers[1])


def test_an_unfinished_stream_leaves_no_copy_behind_at_exit(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    np.savez("a.npz", a=np.ones(3), b=np.ones(3))
    code = """
        def main(): pass  # Any function keeps the globals alive until the modules are gone.
        next(records := mmfeat.stream("cat a.npz |"))
        assert os.listdir(os.environ["TMPDIR"])
    """
    assert b.python(code, env=os.environ | {"TMPDIR": str(scratch)}).stderr == ""
    assert not list(scratch.iterdir())
