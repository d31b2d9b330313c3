"""Threads, forks, spawned workers, and the limits that a system sets."""

import os
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import builders as b
import numpy as np
import pytest
from builders import python, reals, same, write_ark

import mmfeat


@pytest.mark.parametrize("source", ["a.ark", "a.scp", "a.ark.gz"])
@pytest.mark.parametrize("io", ["mmap", "pread"])
def test_one_store_from_many_threads(source, io):
    made = {f"u{i}": b.compressed_record(1 + i % 3, 900, 40, i) for i in range(60)}
    write_ark("a.ark", {key: pair[0] for key, pair in made.items()}, "a.scp")
    Path("a.ark.gz").write_bytes(b.gzip.compress(Path("a.ark").read_bytes(), 1))
    store = mmfeat.open(source, io=io)

    def work(seed):
        keys = np.random.default_rng(seed).choice(list(made), 20).tolist()
        right = all(same(store[key], made[key][1]) for key in keys) and len(store.lengths) == 60
        return right and same(store.batch(keys, 5, 50)[0], [made[key][1][5:55] for key in keys])

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(32)))


def test_forked_and_spawned_workers():
    write_ark("a.ark", {f"u{i}": b.compressed_record(1, 3000, 80, i)[0] for i in range(8)}, "a.scp")
    Path("a.gz").write_bytes(b.gzip.compress(Path("a.ark").read_bytes(), 1))
    code = """
        import multiprocessing
        mmfeat.set_threads(2)
        for source in "a.scp", "a.gz":
            store = mmfeat.open(source)
            keys = list(store)
            expected = store.batch(keys)[0]
            if not (child := os.fork()):
                os._exit(not np.array_equal(store.batch(keys)[0], expected))
            assert os.waitpid(child, 0)[1] == 0
            with multiprocessing.get_context("spawn").Pool(1, os.chdir, ("/",)) as pool:
                assert np.array_equal(pool.apply(mmfeat.Store.batch, (store, keys))[0], expected)
                assert pool.apply(mmfeat.get_threads) == 1
                os.utime("a.ark" if source == "a.scp" else source, (1, 1))
                try:
                    pool.apply(mmfeat.Store.read, (store, "u1"))
                except mmfeat.StaleIndexError:
                    continue
                raise AssertionError("the worker read another version")
    """
    python(code)


def test_5000_archives_under_a_low_descriptor_limit():
    for i in range(5000):
        write_ark(f"{i}.ark", {f"u{i}": np.full((2, 2), i, "f4")})
    Path("all.scp").write_text("".join(f"u{i} {i}.ark:{len(str(i)) + 2}\n" for i in range(5000)))
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        for source in "all.scp", "*.ark":
            views = dict(mmfeat.open(source).items())
            assert all(type(view) is np.memmap and view[1, 1] == int(key[1:]) for key, view in views.items())
            assert len(views) == 5000
    """
    python(code)


def test_100000_files_of_one_record():
    os.mkdir("all")
    head = b.npy(np.zeros(1, "<i4"))[:-4]
    for i in range(100_000):
        Path(f"all/{i}.npy").write_bytes(head + struct.pack("<i", i))
    code = """
        import time, warnings
        time.sleep(0.1)
        mmfeat.open("all")
        opened = []
        sys.addaudithook(lambda event, args: event == "open" and str(args[0]).endswith(".npy") and opened.append(1))
        store = mmfeat.open("all")
        assert not opened and len(store) == 100_000 and len(os.listdir("all")) == 100_001
        with warnings.catch_warnings(record=True) as caught:
            values = dict(store.items())
        assert len(caught) == 1 and all(value[0] == int(key) for key, value in values.items())
    """
    python(code)
    shutil.rmtree("all")


@pytest.mark.parametrize("io", ["mmap", "pread"])
def test_offsets_past_4_gib(io):
    rows, (record, values) = 20_000_000, b.compressed_record(1, 30, 5)
    with open("a.ark", "wb") as file:
        file.write(b"huge \0BFM " + b.cell(rows) + b.cell(80))
        file.seek((rows - 1) * 320, os.SEEK_CUR)
        file.write(reals(80).tobytes() + b"after " + record)
    mmfeat.index("a.ark", scp="a.scp", io=io)
    for store in mmfeat.open("a.ark", io=io), mmfeat.open("a.scp", io=io):
        assert store.info("after").offset > 1 << 32 and same(store["after"], values)
        assert same(store["huge", -1], reals(80)) and same(
            store.batch(["huge"], rows - 1)[0][0, 0], reals(80)
        )
    os.unlink("a.ark")


def test_an_install_where_numba_cannot_cache(tmp_path):
    shutil.copytree(Path(mmfeat.__file__).parent, "site/mmfeat", ignore=shutil.ignore_patterns("__pycache__"))
    # A file in a folder's place stops root too, which permissions would not.
    for folder, _, _ in os.walk("site/mmfeat"):
        Path(folder, "__pycache__").touch()
    Path("no-home").touch()
    environment = os.environ | {
        "PYTHONPATH": str(tmp_path / "site"),
        "HOME": "no-home",
        "XDG_CACHE_HOME": "no-home/cache",
    }
    environment.pop("NUMBA_CACHE_DIR", None)
    code = "assert 'site' in mmfeat.__file__; print(mmfeat.open(sys.argv[1], index_dir='.')['utt_003'].shape)"
    assert python(code, b.DATA / "sample.ark", env=environment).stdout == "(28, 13)\n"


def test_absurd_sizes_are_refused_in_little_memory():
    big = 2**31 - 1
    bomb = bytearray(b.npz({"a": np.zeros(10**4, "u1")}, b.zipfile.ZIP_DEFLATED))
    struct.pack_into("<I", bomb, bomb.index(b"PK\1\2") + 24, big)
    files = [
        b"k \0BFM " + b.cell(big) * 2,
        b"k \0B" + b.cell(big) + b.cell(1),
        b"k \0BSM " + b.cell(big),
        b"k \0B<Nnet3Eg> <NumIo> " + b.cell(big) + b"<NnetIo> a <I1V> " + b.cell(big),
        b"k NPY\x08" + b"\xff" * 8,
        b"k AUDIO\x08" + b"\xff" * 8,
        b"k rows=999999999 dim=1 [ ]\n",
        b"k [ " + b"1 " * 10**5 + b"\n1" * 10**5 + b" ]\n",
        b.npy(reals(1)).replace(b"(1,), }       ", b"(99999999999,)}"[:14]),
        struct.pack("<5i", 0x1E3D4C53, 3, big, big, big),
        bytes(bomb),
    ]
    for i, data in enumerate(files):
        Path(f"{i}.bad").write_bytes(data)
    code = """
        import glob, resource
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
        for path in glob.glob("*.bad"):
            for read in (lambda: dict(mmfeat.open(path)), lambda: dict(mmfeat.stream(open(path, "rb")))):
                try:
                    read()
                except mmfeat.FormatError:
                    continue
                raise AssertionError(path)
    """
    python(code)
