"""A store shows its corpus as it was when it was opened, or gives an error. It never guesses a file."""

import os
import pickle
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from builders import kaldi_record, python, reals, same, write_ark

import mmfeat
import mmfeat.kaldiio as kaldiio
from mmfeat.indexing import archives
from mmfeat.storage import local, timing


def flat(value, rows=50):
    return np.full((rows, 40), value, "f4")


@pytest.fixture(params=["few files", "many files"])
def corpus(request, monkeypatch):
    if request.param == "many files":
        monkeypatch.setattr(archives, "_MAX_LOOKED_AT_ON_OPEN", 0)
    write_ark("older.ark", {"b": flat(2)})
    os.utime("older.ark", (1, 1))
    for job in "ab":
        write_ark(f"{job}.ark", {job: flat(1)})
    Path("feats.scp").write_text("a a.ark:2\nb b.ark:2\n")


@pytest.fixture
def cached(monkeypatch):
    """No read seems to wait, so no thread reads ahead."""
    monkeypatch.setattr(timing.WaitTimer, "is_late", lambda self: False)
    monkeypatch.setattr(local.FileSource, "is_worth_prefetching", lambda self, offset: False)


def next_tick():
    """Wait until the file system's clock, which is coarse, has passed the present."""
    now = time.time_ns()
    while Path("tick").touch() or os.stat("tick").st_ctime_ns <= now:
        pass


REWRITES = {
    "in place": lambda: write_ark("b.ark", {"b": flat(2)}),
    "by an older file": lambda: os.replace("older.ark", "b.ark"),
}
READS = {
    "view": lambda store: store["b"],
    "batch": lambda store: store.batch(["a", "b"]),
    "pass": lambda store: list(store.values()),
    "lengths": lambda store: store.lengths,
    "worker": lambda store: pickle.loads(pickle.dumps(store)).read("b"),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("rewrite", REWRITES)
@pytest.mark.parametrize("indexed", [False, True])
def test_an_archive_rewritten_before_its_first_read(corpus, indexed, rewrite, read):
    if indexed:
        mmfeat.index("feats.scp")
    store = mmfeat.open("feats.scp")
    next_tick()
    REWRITES[rewrite]()
    with pytest.raises(mmfeat.StaleIndexError, match=r"b\.ark"):
        READS[read](store)
    assert same(mmfeat.open("feats.scp")["b"], flat(2))


@pytest.mark.parametrize("begin", [mmfeat.stream, kaldiio.load_scp_sequential])
@pytest.mark.parametrize("rows", [(3, 3), (900, 900), (900, 0), (0, 900)])
@pytest.mark.parametrize("rewrite", ["values", "shape", "rubbish"])
@pytest.mark.parametrize("cols", [1, 40])
def test_an_archive_rewritten_in_the_middle_of_a_pass(cached, begin, rows, rewrite, cols):
    def write(value):
        write_ark("a.ark", {"b": np.full((rows[1], cols), value, "f4"), "a": flat(value, rows[0])}, "a.scp")

    write(1)
    # Backwards, so that the records share no request.
    Path("feats.scp").write_text("".join(reversed(Path("a.scp").read_text().splitlines(True))))
    records = begin("feats.scp")
    assert next(records)[0] == "a"
    next_tick()
    if rewrite == "values":
        write(2)
    else:
        with open("a.ark", "r+b") as file:
            file.write(b"b \0BFM \4\1\0\0\0\4\1\0\0\0" if rewrite == "shape" else b"b \0BFM rubbish")
    with pytest.raises(mmfeat.StaleIndexError, match=r"a\.ark: the file has changed"):
        next(records)


def test_a_rewrite_in_the_middle_of_a_pass_is_not_blamed_on_a_range(cached):
    write_ark("a.ark", {"b": flat(1, 900), "a": flat(1, 900)}, "a.scp")
    lines = reversed(Path("a.scp").read_text().splitlines())
    Path("feats.scp").write_text("".join(f"{line}[800:899]\n" for line in lines))
    next(records := mmfeat.stream("feats.scp"))
    next_tick()
    with open("a.ark", "r+b") as file:
        file.write(b"b " + kaldi_record(flat(2, 100)))
    with pytest.raises(mmfeat.StaleIndexError, match="the file has changed"):
        next(records)


def test_a_change_of_mode_is_no_rewrite(corpus):
    mmfeat.index("feats.scp")
    store = mmfeat.open("feats.scp")
    os.chmod("b.ark", 0o400)
    assert same(store["b"], flat(1))


@pytest.mark.parametrize("rows", [1, 500])
@pytest.mark.parametrize(
    "start",
    [
        lambda: mmfeat.stream("a.ark"),
        lambda: mmfeat.stream("scp:a.scp"),
        lambda: kaldiio.load_ark("a.ark"),
        lambda: kaldiio.load_scp_sequential("a.scp"),
    ],
)
def test_a_pass_never_mixes_versions(start, rows, is_slow, monkeypatch):
    # With the usual bounds, a pass that has waited may have read all of so small a file before it is rewritten.
    monkeypatch.setattr("mmfeat.storage.overlap.MAX_BYTES_IN_FLIGHT", 1 << 20)
    monkeypatch.setattr("mmfeat.storage.buffered._PIECES_IN_FLIGHT", 2)
    count = 20_000 // rows
    write_ark("a.ark", {f"u{i:05}": flat(1, rows) for i in range(count)}, "a.scp")
    with pytest.raises(mmfeat.StaleIndexError):
        for i, (_, value) in enumerate(start()):
            assert (value == 1).all()
            if i == 3:
                write_ark("a.ark", {f"u{i:05}": flat(2, rows) for i in range(count)})


def test_a_rerun_of_kaldi_kills_no_reader(kaldi):
    reader = """
import mmfeat
store = mmfeat.open("a.ark")
keys, _ = list(store)[::4], print(flush=True)
try:
    while (store.batch(keys)[0] == 1).all() and (store.read(keys[-1]) == 1).all():
        pass
except mmfeat.StaleIndexError:
    raise SystemExit(0)
raise SystemExit("wrong values")
"""
    write_ark("new.ark", {f"u{i:03}": flat(2, 1200) for i in range(128)})
    for _ in range(6):
        write_ark("a.ark", {f"u{i:03}": flat(1, 1200) for i in range(128)})
        with subprocess.Popen([sys.executable, "-c", reader], stdout=subprocess.PIPE) as child:
            child.stdout.readline()
            kaldi("copy-feats", "ark:new.ark", "ark:a.ark")
        assert child.returncode == 0


def test_only_views_map_the_data():
    write_ark("a.ark", {f"u{i}": reals(100 if i < 20 else 1, 80) for i in range(40)}, "a.scp")
    code = """
        def is_mapped():
            return any(line.rstrip().endswith("/a.ark") for line in open("/proc/self/maps"))

        for source in "a.ark", "a.scp":
            store, keys = mmfeat.index(source), [f"u{i}" for i in range(40)]
            store.read("u1"), store.read("u1", 5, 9), store.batch(keys), store.batch(keys[20:]), store.prefetch(keys)
            mmfeat.stats(store), mmfeat.verify(source), list(mmfeat.stream(source))
            mmfeat.convert(store, "b.ark", overwrite=True), store.normalized(mmfeat.stats(store), variance=True)["u1"]
            assert not is_mapped()
        store["u1"]
        assert is_mapped()
    """
    python(code)


def test_root_never_gives_one_file_for_two():
    for speaker, value in ("A", 1), ("B", 2):
        os.makedirs(f"old/{speaker}")
        np.save(f"old/{speaker}/1.npy", flat(value))
    Path("feats.scp").write_text("".join(f"{name}-1 /gone/{name}/1.npy\n" for name in "AB"))
    shutil.copytree("old/A", "new")
    for key in "A-1", "B-1":
        with pytest.raises(mmfeat.UsageError, match=r"/gone/./1\.npy and /gone/./1\.npy"):
            mmfeat.open("feats.scp", root="new")[key]
    assert same(mmfeat.open("feats.scp", root="old")["B-1"], flat(2))


def test_a_path_that_leads_to_one_file_both_ways_is_not_ambiguous():
    os.mkdir("data")
    write_ark("a.ark", {"u": flat(1)}, "data/feats.scp")
    os.symlink("../a.ark", "data/a.ark")
    assert same(mmfeat.open("data/feats.scp")["u"], flat(1))


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("count", [1, 8])
def test_a_subset_needs_only_its_own_archives(indexed, count):
    write_ark("a.ark", {f"u{i}": flat(i) for i in range(8)}, "a.scp")
    write_ark("b.ark", {"x": flat(9)})
    Path("a.scp").write_text(Path("a.scp").read_text() + "x b.ark:2\n")
    if indexed:
        mmfeat.index("a.scp")
    os.unlink("b.ark")
    subset = mmfeat.open("a.scp").subset(f"u{i}" for i in range(count))
    assert subset.lengths.tolist() == [50] * count
    assert mmfeat.stats(subset).count == 50 * count


def test_a_rewrite_that_keeps_size_and_time_is_told_from_a_chmod(corpus):
    store, before = pickle.loads(pickle.dumps(mmfeat.index("feats.scp"))), os.stat("b.ark")
    unread = mmfeat.open("feats.scp")
    next_tick()
    os.chmod("a.ark", 0o640)
    write_ark("b.ark", {"b": flat(2)})
    os.utime("b.ark", ns=(before.st_atime_ns, before.st_mtime_ns))
    for each in store, unread:
        assert same(each["a"], flat(1))
        with pytest.raises(mmfeat.StaleIndexError):
            each["b"]
