"""Work that must not grow with the number of shards, and memory that must stay well below the table's size."""

import os
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from builders import reals, same, write_ark

import mmfeat


class Pickling(ThreadPoolExecutor):
    """Its tasks arrive as they would in another process."""

    def submit(self, *task):
        function, *arguments = pickle.loads(pickle.dumps(task))
        return super().submit(function, *arguments)


@pytest.fixture
def many_files():
    os.mkdir("d")
    for i in range(1500):
        np.save(f"d/{i:04}.npy", reals(2, 3, seed=i))
    Path("a.scp").write_text("".join(f"{i:04} d/{i:04}.npy\n" for i in range(1500)))


def test_a_shard_looks_at_no_other_file(many_files, monkeypatch):
    store, looked_at, stat = mmfeat.open("d"), [], os.stat
    monkeypatch.setattr(os, "stat", lambda path, **how: looked_at.append(str(path)) or stat(path, **how))
    monkeypatch.setattr(os, "scandir", None)
    with Pickling(1) as executor:
        result = mmfeat.stats(store, executor=executor)
    assert [path for path in looked_at if path.endswith(".npy")] == []
    assert same(result.mean, mmfeat.stats(store).mean)


@pytest.mark.parametrize("source", ["d", "a.scp"])
def test_a_shard_is_small_and_still_of_its_stores_moment(many_files, source):
    pickled = pickle.dumps(mmfeat.index(source).shard(0, 100))
    assert len(pickled) < 3000
    np.save("d/0003.npy", reals(2, 3, seed=99))
    shard = pickle.loads(pickled)
    assert same(shard["0002"], reals(2, 3, seed=2))
    with pytest.raises(mmfeat.StaleIndexError):
        shard["0003"]


def test_a_shard_whose_sidecar_is_not_on_this_machine(many_files):
    pickled = pickle.dumps(mmfeat.open("d", index_dir="sidecars").shard(0, 100))
    for path in Path("sidecars").iterdir():
        path.unlink()
    assert same(pickle.loads(pickled)["0002"], reals(2, 3, seed=2))


@pytest.fixture
def packing(monkeypatch):
    def begin():
        for module in "formats.listing", "indexing.build":
            monkeypatch.setattr(f"mmfeat.{module}.PACK_FROM", 1000)
        monkeypatch.setattr("mmfeat.indexing.table._HASHED_AT_ONCE", 100)

    return begin


@pytest.mark.parametrize("source", ["*.ark", "*.scp"])
@pytest.mark.parametrize("overlap", [0, 5])
def test_packing_rows_changes_no_byte_of_the_sidecar(packing, source, overlap):
    for part in range(4):
        numbers = range(600 * part, 600 * part + 600 + overlap)
        write_ark(f"{part}.ark", {f"u{i}": reals(1 + i % 300, 1) for i in numbers}, f"{part}.scp")

    def sidecar(folder):
        table = mmfeat.open(source, index_dir=folder, duplicates="last").index.table
        return {name: bytes(section) for name, section in table.sections().items() if name != "files"}

    plain = sidecar("plain")
    packing()
    assert sidecar("packed") == plain


def test_convert_reads_on_after_dropping_its_tables_pages(monkeypatch):
    monkeypatch.setattr("mmfeat.jobs.converting._DROP_PAGES_EVERY", 5000)
    write_ark("a.ark", {f"u{i}": np.full(2, i, "f4") for i in range(20_000)})
    store = mmfeat.open("a.ark")
    assert store.index.table.sidecar.is_mapped
    mmfeat.convert(store, "b.ark")
    assert Path("b.ark").read_bytes() == Path("a.ark").read_bytes()


def test_a_first_open_never_holds_its_whole_table(monkeypatch):
    monkeypatch.setattr("mmfeat.formats.listing.PACK_FROM", 60_000)
    count = 1_000_000
    Path("a.scp").write_bytes(b"".join(b"utterance%07d a.ark:%d\n" % (i, 50 * i) for i in range(count)))
    tracemalloc.start()
    try:
        assert len(mmfeat.open("a.scp")) == count
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < os.path.getsize("a.scp.mmidx")
