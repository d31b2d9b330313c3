"""Opening many files and scps, and the store's interface beyond single reads."""

import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import builders as b
import numpy as np
import pytest
from builders import python, reals, same, write_ark
from hypothesis import given
from hypothesis import strategies as st

import mmfeat

VALUES = {key: reals(4 + i, 3) for i, key in enumerate(["s2-b", "s1-b", "S3", "s1-a", "é", "s10"])}


@pytest.fixture(params=["a.ark", "a.scp", "indexed"])
def store(request):
    write_ark("a.ark", VALUES, "a.scp")
    return mmfeat.index("a.scp") if request.param == "indexed" else mmfeat.open(request.param)


def test_subsets(store):
    assert list(store.prefix("s1-")) == ["s1-a", "s1-b"]
    assert list(store.irange("s1-b", "s2-b")) == ["s1-b", "s10", "s2-b"]
    assert list(store.irange()) == sorted(VALUES, key=str.encode) and not store.prefix("none")
    assert [key for i in range(4) for key in store.shard(i, 4)] == list(VALUES)
    subset = store.subset(["s10", "s1-a", "S3", "s10"])
    for part in subset, pickle.loads(pickle.dumps(subset)):
        assert (
            list(part) == ["s10", "s1-a", "S3"]
            and part.lengths.tolist() == [9, 7, 6]
            and part.key_at(-1) == "S3"
        )
        assert (
            "s1-b" not in part
            and list(part.prefix("s1")) == ["s1-a", "s10"]
            and list(part.shard(1, 2)) == ["s1-a", "S3"]
        )
        assert same(part["S3", 1:], VALUES["S3"][1:])
        with pytest.raises(KeyError):
            part.batch(["s1-b"])
    with pytest.raises(KeyError, match=r"'x'.*1 more"):
        store.subset(["x", "s10", 3])


@given(st.lists(st.text("ab-é0", min_size=1, max_size=12), unique=True, max_size=40))
def test_key_order_is_bytewise(keys):
    Path("keys.txt").unlink(missing_ok=True)
    Path("keys.txt").write_text("".join(f"{key} x\n" for key in keys), "utf-8")
    assert list(mmfeat.open("keys.txt").irange()) == sorted(keys, key=str.encode)


def test_many_keys():
    keys = [f"{i * 7919 % 150_001}" for i in range(150_000)]
    write_ark("a.ark", {key: np.full(2, int(key), "f4") for key in keys}, "a.scp")
    wanted = keys[::-37]
    for store in mmfeat.open("a.ark"), mmfeat.open("a.scp"), mmfeat.index("a.scp"), mmfeat.open("a.scp"):
        assert store[wanted[0]][0] == int(wanted[0]) and "x" not in store
        assert store.batch(wanted)[0][:, 1].tolist() == list(map(int, wanted))
    assert list(store) == keys and list(store.irange()) == sorted(keys)
    assert len(pickle.dumps(store)) < 2000


def test_mapping_manners(store):
    assert store == store and store != mmfeat.open("a.ark") and "6 records" in repr(store)
    assert not any(key in store for key in (1, None, b"S3", "\ud800", "S3\0"))
    with pytest.raises(KeyError, match="the nearest are 's1-a', 's1-b'"):
        store["s1-c"]
    with pytest.raises(IndexError):
        store.key_at(6)
    info = store.info("s2-b")
    assert (info.codec, info.path, info.offset, info.nbytes, info.meta) == (
        "FM",
        os.path.abspath("a.ark"),
        5,
        63,
        {},
    )
    lazy = pickle.loads(pickle.dumps(store.lazy("S3")))
    assert len(lazy) == 6 and np.array(lazy).flags.writeable
    store["S3"]._mmap.close()
    assert same(store["S3"], VALUES["S3"])
    with pytest.raises(ValueError):
        store["S3"].setflags(write=True)
    with pytest.raises(mmfeat.UsageError, match="without loss"):
        store.read("S3", dtype="i4")


def test_scp_ranges_and_keyless_files():
    record, decoded = b.compressed_record(1, 20, 6)
    write_ark("a.ark", {"m": reals(20, 6), "c": record, "v": reals(9)}, "a.scp")
    at = dict(line.split() for line in Path("a.scp").read_text().splitlines())
    Path("one.mat").write_bytes(record)
    lines = {
        f"{at['m']}[2:5]": reals(20, 6)[2:6],
        f"{at['m']}[:,1:2]": reals(20, 6)[:, 1:3],
        f"{at['c']}[18:22,4:5]": decoded[18:, 4:],
        f"{at['c']}[20:20]": decoded[20:],
        f"{at['v']}[3:4]": reals(9)[3:5],
        "one.mat": decoded,
        "one.mat[0:0]": decoded[:1],
    }
    Path("r.scp").write_text("".join(f"k{i} {line}\n" for i, line in enumerate(lines)))
    for store in mmfeat.open("r.scp"), mmfeat.open("r.scp", io="pread"), mmfeat.index("r.scp"):
        for key, expected in zip(store, lines.values(), strict=True):
            assert same(store[key], expected) and same(
                store[key, 1:, ..., ::-1] if expected.ndim > 1 else store[key, 1:],
                expected[1:, ::-1] if expected.ndim > 1 else expected[1:],
            )
        assert store.lengths.tolist() == list(map(len, lines.values()))
        assert same(
            store.batch(["k1", "k2"], starts=1, frames=1)[0], [reals(20, 6)[1:2, 1:3], decoded[19:, 4:]]
        )
    for bad in "[0:23]", "[21:21]", "[:,0:6]", "[3]", "[3:]", "[,0:1]", "[2:1]", "[-1:2]", "[0:4:2]":
        Path("bad.scp").write_text(f"m {at['m']}{bad}\n")
        with pytest.raises(mmfeat.FormatError, match="range"):
            mmfeat.open("bad.scp")["m"]


def test_the_first_open_of_an_scp_reads_only_the_scp():
    Path("a.scp").write_text("a nowhere/a.ark:2\n")
    store = mmfeat.open("a.scp")
    assert list(store) == ["a"]
    with pytest.raises(mmfeat.MissingFileError, match=r"nowhere/a\.ark.*root="):
        store["a"]


def test_relative_paths_and_root(monkeypatch):
    for folder, seed in ("data/x", 1), ("x", 2), ("moved/x", 3), ("moved", 4):
        os.makedirs(folder, exist_ok=True)
        write_ark(f"{folder}/a.ark", {"k": reals(1 + seed, 2)})
    Path("data/a.scp").write_text("k x/a.ark:2\n")
    with pytest.raises(mmfeat.UsageError, match=r"could be .*/x/a\.ark or .*/data/x/a\.ark.*root="):
        mmfeat.index("data/a.scp")
    assert mmfeat.index("data/a.scp", root=".").lengths[0] == 3
    assert mmfeat.open("data/a.scp", root="moved").lengths[0] == 4
    store = mmfeat.open("data/a.scp", root=".")
    monkeypatch.chdir("moved/x")
    assert len(store["k"]) == 3 and len(mmfeat.open("../../data/a.scp")["k"]) == 2


def test_commands_in_an_scp_run_only_on_request(monkeypatch):
    Path("one.mat").write_bytes(b.kaldi_record(reals(4, 2)))
    Path("a.scp").write_text("a one.mat\nb touch ran; cat one.mat |[1:2]\nc false |\n")
    store = mmfeat.open("a.scp", allow_pipes=True)
    with pytest.raises(mmfeat.CommandError, match=r"line 2 .*allow_pipes"):
        mmfeat.open("a.scp")
    assert mmfeat.verify("a.scp") and not os.path.exists("ran")
    assert same(store["b"], reals(4, 2)[1:3]) and store.batch(["a", "b"])[1].tolist() == [4, 2]
    monkeypatch.setenv("MMFEAT_ALLOW_PIPES", "1")
    with pytest.raises(mmfeat.CommandError, match="status 1"):
        mmfeat.open("a.scp")["c"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a x:1\nb\n", "line 2 .'b'. has no location"),
        ("a x:1\rb x:2\r", "carriage"),
        ("a x:1\n\0\0", "line 2"),
    ],
)
def test_bad_scp_lines(text, message):
    Path("a.scp").write_bytes(text.encode())
    with pytest.raises(mmfeat.FormatError, match=message):
        mmfeat.open("a.scp")


def test_many_files_as_one_store():
    os.makedirs("corpus/deep")
    write_ark("corpus/a.ark", {"a1": reals(2, 2), "a2": reals(3, 2)}, "corpus/a.scp")
    np.save("corpus/deep/b.npy", reals(4, 2))
    Path("corpus/c.ft").write_bytes(b.filetensor(reals(5, 2)))
    Path("corpus/README.md").write_text("About this corpus\n")
    mmfeat.index("corpus/a.ark")
    for source in (
        "corpus",
        ["scp:corpus/a.scp", Path("corpus/c.ft"), "corpus/*/*"],
        ["ark,s,cs:corpus/a.ark", "corpus/c*", "corpus/deep"],
    ):
        for _ in range(2):
            store = mmfeat.open(source)
            assert list(store) == ["a1", "a2", "c", "b"] and store.lengths.tolist() == [2, 3, 5, 4]
            assert same(store.batch(["b", "c"])[0][1], reals(5, 2))
    assert list(mmfeat.open("corpus/a.ark*")) == ["a1", "a2"]
    np.save("corpus/d.npy", reals(1, 2))
    Path("corpus/picture.png").write_bytes(b"\x89PNG\0\1\2")
    with pytest.warns(mmfeat.MmfeatWarning, match="picture.png"):
        assert "d" in mmfeat.open("corpus")
    Path("corpus/e.npy").write_bytes(b"\x01\x02")
    with pytest.raises(mmfeat.FormatError, match=r"e\.npy"):
        mmfeat.open("corpus")
    for source in "absent.ark", "absent*", []:
        with pytest.raises(mmfeat.Error):
            mmfeat.open(source)


def test_a_folder_drops_nothing_silently():
    os.mkdir("exp")
    write_ark("far.ark", {"x": reals(2)}, "exp/xvector.scp")
    np.save("exp/mean.npy", reals(2))
    write_ark("exp/feats.1", {"f": reals(2)})
    assert list(mmfeat.open("exp")) == ["f", "mean", "x"]
    Path("exp/feats.2").write_bytes(bytes(40))
    with pytest.raises(mmfeat.FormatError, match=r"feats\.2"):
        mmfeat.open("exp")
    assert "feats.2" in str(mmfeat.verify("exp")[0])


def test_an_scp_into_gzip_or_into_a_list(monkeypatch):
    write_ark("a.ark", {"a": reals(9000, 40), "b": reals(2, 2)}, "a.scp")
    Path("a.ark").write_bytes(b.gzip.compress(Path("a.ark").read_bytes(), 1))
    assert same(mmfeat.open("a.scp")["b"], reals(2, 2))
    monkeypatch.setattr("mmfeat.storage.gzip.GzipSource._survey", None)
    assert same(mmfeat.open("a.scp")["a", np.array(3)], reals(9000, 40)[3])
    Path("b.scp").write_text("a a.scp:2\n")
    with pytest.raises(mmfeat.FormatError, match="itself a list"):
        mmfeat.open("b.scp")["a"]


def test_duplicates_between_files():
    for folder, rows in ("x", 1), ("y", 2):
        os.makedirs(f"all/{folder}")
        np.savez(f"all/{folder}/{folder}1.npz", data=reals(rows, 2))
    with pytest.raises(mmfeat.DuplicateKeyError, match=r"x1\.npz.*y1\.npz.*keys='stem'"):
        mmfeat.open("all")
    assert list(mmfeat.open("all", keys="stem")) == ["x1", "y1"]
    assert len(mmfeat.open("all", keys="path")["y/y1"]) == 2
    assert [len(mmfeat.open("all", duplicates=which)["data"]) for which in ("first", "last")] == [1, 2]
    with pytest.raises(mmfeat.DuplicateKeyError):
        mmfeat.open("all")


def test_unknown_options_list_the_known():
    with pytest.raises(mmfeat.UsageError, match="filetensor"):
        mmfeat.open("a", format="hdf5")
    with pytest.raises(mmfeat.UsageError, match="float32"):
        mmfeat.open("a", raw="float32")
    with pytest.raises(mmfeat.UsageError, match="stream"):
        mmfeat.open("ark:cat a.ark |")


def test_stream_sources():
    write_ark("a.ark", VALUES, "a.scp")
    os.mkfifo("fifo")
    feeder = subprocess.Popen("cat a.ark > fifo", shell=True)
    for source in (
        "fifo",
        "ark:cat a.ark |",
        "gzip -c a.ark |",
        "scp:cat a.scp |",
        "scp:a.scp",
        io.BytesIO(Path("a.scp").read_bytes()),
        io.BytesIO(Path("a.ark").read_bytes()),
    ):
        items = dict(mmfeat.stream(source))
        assert list(items) == list(VALUES) and all(map(same, items.values(), VALUES.values()))
        assert all(type(value) is np.ndarray and value.flags.writeable for value in items.values())
    feeder.wait()
    assert not os.path.exists("a.ark.mmidx")
    with open("a.ark", "rb") as file:
        assert python("print(len(list(mmfeat.stream('ark:-'))))", stdin=file).stdout == "6\n"
    with pytest.raises(mmfeat.CommandError, match="status 3"):
        list(mmfeat.stream("ark:head -c 100 a.ark; exit 3 |"))
    with pytest.raises(mmfeat.FormatError, match="truncated"):
        list(mmfeat.stream("ark:head -c 100 a.ark |"))
    with pytest.raises(mmfeat.Error):
        list(mmfeat.stream(Path("touch ran |")))
    assert not os.path.exists("ran")
    endless = mmfeat.stream("ark:while cat a.ark; do :; done |")
    assert next(endless)[0] == "s2-b"
    endless.close()


def test_stream_memory_is_constant():
    write_ark("a.ark", {"k": reals(2000, 250)})
    code = """
        import tracemalloc
        for count, _ in enumerate(mmfeat.stream("ark:for i in $(seq 300); do cat a.ark; done |")):
            if count == 10:
                tracemalloc.start()
        assert count == 299 and 2e6 < tracemalloc.get_traced_memory()[1] < 30e6
    """
    python(code)


def test_join():
    write_ark("a.ark", VALUES)
    Path("utt2spk").write_text("".join(f"{key} {key[:2]}\n" for key in ["extra", *reversed(VALUES)]), "utf-8")
    feats, speakers = mmfeat.open("a.ark"), mmfeat.open("utt2spk")
    joined = pickle.loads(pickle.dumps(mmfeat.join(feats=feats, speaker=speakers)))
    assert list(joined) == list(joined.stores["speaker"]) == list(VALUES) and "extra" not in joined
    assert joined["S3"]["speaker"] == "S3" and same(joined["S3"]["feats"], VALUES["S3"])
    assert list(joined.subset(["é", "S3"]).shard(1, 2).stores["speaker"].values()) == ["S3"]
    few = speakers.subset(["s10", "s1-b"])
    with pytest.raises(
        mmfeat.MissingKeyError, match=r"6 keys of feats, speaker lacks 4 \('s2-b', 'S3', 's1-a', \.\.\.\)"
    ):
        mmfeat.join(feats=feats, speaker=few)
    assert list(mmfeat.join(feats=feats, speaker=few, intersect=True)) == ["s1-b", "s10"]


def test_data_folders_and_lists_open_as_joins():
    os.mkdir("data")
    write_ark("a.ark", {"u1": reals(3, 2), "u2": reals(4, 2)}, "data/feats.scp")
    for name, text in (
        ("utt2spk", "u1 7\nu2 8\n"),
        ("text", "u1 1 2\nu2\n"),
        ("utt2num_frames", "u1 3 \nu2 4 \n"),
    ):
        Path("data", name).write_text(text)
    item = mmfeat.open_joined("data")["u1"]
    assert same(item.pop("feats"), reals(3, 2)) and item == {
        "utt2spk": "7",
        "text": "1 2",
        "utt2num_frames": 3,
    }
    assert list(mmfeat.open("data")) == ["u1", "u2"]
    reals(5, 3).tofile("u.lab")
    reals(5, 2, dtype="f8").tofile("u.cmp")
    Path("train.lst").write_text("u u.lab u.cmp\n")
    Path("test.lst").write_text("u u.lab\n")
    item = mmfeat.open_joined("train.lst", raw={"inputs": ("float32", 3), "labels": ("float64", 2)})["u"]
    assert same(item["inputs"], reals(5, 3)) and same(item["labels"], reals(5, 2, dtype="f8"))
    assert list(mmfeat.open_joined("test.lst", raw=("float32", 3))["u"]) == ["inputs"]


def test_plain_reads_and_small_commands_do_not_load_numba():
    write_ark("a.ark", VALUES | {"c": b.compressed_record(1, 9, 3)[0]}, "a.scp")
    code = """
        from mmfeat.cli import main
        assert main(["index", "a.ark", "a.scp"]) == main(["ls", "a.scp"]) == 0
        mmfeat.open("a.scp").batch(["S3"]), mmfeat.open("a.ark")["S3"]
        assert not {"numba", "tqdm", "indexed_gzip", "torch"} & sys.modules.keys()
    """
    python(code)


def test_no_module_hides_a_public_function():
    import pkgutil

    assert not {module.name for module in pkgutil.iter_modules(mmfeat.__path__)} & set(mmfeat.__all__)
    assert all(getattr(sys.modules["mmfeat"], name) for name in mmfeat.__all__)
