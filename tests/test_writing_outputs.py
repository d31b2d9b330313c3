"""Writing many records at once, and to each kind of place."""

import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import builders as b
import numpy as np
import pytest
from builders import python, reals, same
from hypothesis import given
from hypothesis import strategies as st

import mmfeat
from mmfeat.write import writer


def write(path, values, **options):
    with mmfeat.Writer(path, **options) as out:
        for key, value in values.items():
            out[key] = value


KEYS = {
    "even": [f"k{i:05}" for i in range(700)],
    "ragged": [f"{'é' * (i % 3)}{i * 7919 % 1000}" for i in range(700)],
    "one long": ["x" * 900] + [f"k{i}" for i in range(699)],
}
ARRAYS = {
    "vectors": reals(700, 5),
    "strided doubles": reals(3, 700, 2, dtype=">f8").swapaxes(0, 1),
    "a list of halves": list(reals(700, 4, dtype="f2")),
    "mixed": [reals(1 + i % 3, dtype="f4" if i % 2 else "f8") for i in range(700)],
    "ints": reals(700, 3, dtype="i4"),
}


@pytest.mark.parametrize("keys", KEYS)
@pytest.mark.parametrize("arrays", ARRAYS)
def test_write_many_gives_what_write_gives(keys, arrays):
    keys, arrays = KEYS[keys], ARRAYS[arrays]
    write("a.ark", dict(zip(keys, arrays, strict=True)), scp="a.scp")
    expected = Path("a.ark").read_bytes(), Path("a.scp").read_bytes()
    with mmfeat.Writer("a.ark", scp="a.scp") as out:
        out.write_many(keys[:300], arrays[:300])
        out[keys[300]] = arrays[300]
        out.write_many(iter(keys[301:]), arrays[301:])
    assert (Path("a.ark").read_bytes(), Path("a.scp").read_bytes()) == expected
    assert mmfeat.verify("a.ark") == []
    store = mmfeat.open("a.ark")
    assert all(np.array_equal(store[key], value) for key, value in zip(keys, arrays, strict=True))


def test_kaldi_writes_the_same_archive_and_scp(kaldi):
    keys = [f"utt{i:05}" for i in range(90_000)]
    with mmfeat.Writer("a.ark", scp="a.scp") as out:
        out.write_many(keys, reals(len(keys), 8))
    assert mmfeat.verify("a.ark") == []
    kaldi("copy-vector", "scp:a.scp", "ark,scp:b.ark,b.scp")
    assert Path("b.ark").read_bytes() == Path("a.ark").read_bytes()
    assert Path("b.scp").read_text().replace("b.ark", "a.ark") == Path("a.scp").read_text()


@pytest.mark.parametrize(
    ("keys", "error"),
    [
        (["x", "old"], mmfeat.DuplicateKeyError),
        (["x", "x"], mmfeat.DuplicateKeyError),
        *((["x", key], mmfeat.UsageError) for key in ("", "a b", "a\0b", "y" * 5000, 5)),
        (["x"], mmfeat.UsageError),
        ("xy", mmfeat.UsageError),
    ],
)
@pytest.mark.parametrize(("path", "format"), [("a.ark", None), ("out/", "npy")])
def test_a_refused_key_stops_all_of_write_many(path, format, keys, error):
    with mmfeat.Writer(path, format=format) as out:
        out["old"] = reals(2)
        with pytest.raises(error):
            out.write_many(keys, reals(2, 3))
    assert list(mmfeat.open(path)) == ["old"]


@given(st.lists(st.lists(st.text("ab~é", min_size=1, max_size=4), min_size=1, max_size=6), max_size=20))
def test_a_writer_knows_its_keys_however_they_came(monkeypatch, groups):
    monkeypatch.setattr(writer, "MAX_RECENT", 2)
    written = set()
    with mmfeat.Writer(os.devnull) as out:
        for keys in groups:
            assert [key in out for key in keys] == [key in written for key in keys]
            try:
                out.write_many(keys, reals(len(keys), 2)) if keys[1:] else out.write(keys[0], reals(2))
            except mmfeat.DuplicateKeyError:
                assert len(written | set(keys)) < len(written) + len(keys)
            else:
                written.update(keys)
    assert list(out) == sorted(written, key=str.encode)


def test_keys_that_come_in_bulk_do_not_stay_python_objects():
    with mmfeat.Writer("a.ark") as out:
        out.write_many(KEYS["even"], reals(700, 1))
        tracemalloc.start()
        for batch in range(10):
            out.write_many([f"u{batch}-{i:06}" for i in range(10_000)], np.ones((10_000, 1), "f4"))
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    assert held < 110 * 100_000


def test_write_makes_one_system_call(monkeypatch):
    calls, writev = [], os.writev
    monkeypatch.setattr(os, "writev", lambda *args: calls.append(args) or writev(*args))
    write("a.ark", {f"k{i}": reals(3) for i in range(2000)})
    assert len(calls) == 2000


ONE = b.ark({"k": b.kaldi_record(np.ones(2, "f4"))})


@pytest.mark.parametrize("place", ["-", "ark:", "ark,t,b:-", "| cat", "ark:| cat", "/dev/stdout", "link"])
def test_standard_output_is_added_to(place):
    os.symlink("/dev/stdout", "link")
    Path("all.ark").write_bytes(b"old")
    code = f"import mmfeat, numpy\nwith mmfeat.Writer({place!r}) as out: out['k'] = numpy.ones(2, 'f4')"
    with open("all.ark", "ab") as file:
        subprocess.run([sys.executable, "-c", code], stdout=file, check=True, timeout=60)
    assert Path("all.ark").read_bytes() == b"old" + ONE
    assert sorted(os.listdir()) == ["all.ark", "link"]


def test_a_fifo_is_written_to():
    os.mkfifo("fifo")
    with open(os.open("fifo", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write("fifo", {"k": np.ones(2, "f4")})
        assert reader.read() == ONE
    assert Path("fifo").is_fifo()


def test_a_path_object_never_runs():
    write(Path("| touch ran"), {"k": reals(2)})
    assert not os.path.exists("ran")


def test_a_command_that_fails_is_an_error():
    with pytest.raises(mmfeat.CommandError):
        write("ark:| cat > /dev/null; exit 3", {"k": reals(2)})


@pytest.mark.parametrize("place", ["ark,scp:a.ark,| sort > list", "scp,ark:list,a.ark"])
def test_where_the_scp_goes(place):
    write(place, {"k": reals(2)})
    assert Path("list").read_text() == "k a.ark:2\n"


def test_convert_writes_to_a_command():
    write("a.ark", {"k": np.ones(2, "f4")})
    mmfeat.convert("a.ark", "ark:| cat > b.ark")
    assert Path("b.ark").read_bytes() == ONE


@pytest.mark.parametrize("protected", ["a.ark", "a.scp"])
def test_a_write_protected_file_is_refused(protected):
    write("a.ark", {"k": reals(2)}, scp="a.scp")
    os.chmod(protected, 0o444)
    with pytest.raises(mmfeat.FileError, match="write-protected"):
        mmfeat.Writer("a.ark", scp="a.scp")


@pytest.mark.skipif(os.getuid() != 0, reason="it gives a file to another group")
@pytest.mark.parametrize(("split", "name"), [(None, "p.ark"), (1, "p.1.ark")])
def test_a_replacement_and_its_new_companions_keep_the_group(split, name):
    write("a.ark", {"k": reals(2)})
    Path(name).touch()
    os.chown(name, -1, 777)
    os.chmod(name, 0o640)
    mmfeat.convert("a.ark", "p.ark", scp="p.scp", split=split, overwrite=True)
    statuses = map(os.stat, [name, name + ".mmidx", "p.scp"])
    assert {(status.st_gid, status.st_mode & 0o777) for status in statuses} == {(777, 0o640)}


def test_a_smaller_split_replaces_all_old_parts_and_no_stranger():
    write("a.ark", {f"k{i}": reals(2) for i in range(6)})
    mmfeat.convert("a.ark", "p.ark", split=3)
    mmfeat.convert("a.ark", "p.ark", keys=["k1", "k0"], scp="p.scp", split=2, overwrite=True)
    assert Path("p.scp").read_text() == "k0 p.2.ark:3\nk1 p.1.ark:3\n"
    assert not list(Path().glob("p.3*"))
    Path("p.2024.ark").touch()
    with pytest.raises(mmfeat.UsageError, match=r"p\.2024\.ark would be left"):
        mmfeat.convert("a.ark", "p.ark", split=2, overwrite=True)


@pytest.mark.parametrize("step", range(1, 5))
def test_a_killed_split_never_mixes_old_and_new_parts(step):
    write("a.ark", {key: reals(2) for key in ("old1", "old2", "new1", "new2")})
    mmfeat.convert("a.ark", "p.ark", keys=["old1", "old2"], split=2)
    code = """
        steps = iter(range(1, 99))
        def hook(event, args):
            if event == "os.rename" and any(path.endswith(".ark") for path in args[:2]):
                next(steps) == int(sys.argv[1]) and os._exit(9)
        sys.addaudithook(hook)
        mmfeat.convert("a.ark", "p.ark", keys=["new1", "new2"], split=2, overwrite=True)
    """
    assert python(code, step, check=False).returncode == 9
    assert len({key[:3] for part in Path().glob("p.*.ark") for key in mmfeat.open(part)}) < 2


def test_keys_with_slashes_go_into_subfolders():
    write("out/", {"a/x": reals(2), "b/c/x": reals(3)}, format="npy")
    with mmfeat.Writer("out/", format="npy", resume=True) as out:
        assert list(out) == ["a/x", "b/c/x"]
        out["d/x"] = reals(4)
    assert same(np.load("out/b/c/x.npy"), reals(3))
    assert list(mmfeat.open("out", keys="path")) == ["a/x", "b/c/x", "d/x"]


@pytest.mark.parametrize("key", ["a/../../x", "a//x", "a/", "./x", "a.partial/x", "link/x"])
def test_no_key_leads_out_of_a_folder(key):
    os.makedirs("out")
    os.symlink("..", "out/link")
    with pytest.raises(mmfeat.UsageError):
        write("out/", {key: reals(2)}, format="npy")
    assert os.listdir() == ["out"]


def test_npz_keys_may_hold_spaces():
    write("a.npz", {"Parameter 0": reals(2), "café au lait": reals(3)})
    assert np.load("a.npz").files == list(mmfeat.open("a.npz")) == ["Parameter 0", "café au lait"]
