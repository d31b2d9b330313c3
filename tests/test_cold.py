"""How many bytes reads fetch from a cold disk."""

import ctypes
import mmap
import os
import sys

import builders as b
import numpy as np
import pytest
from builders import reals, write_ark

import mmfeat

ROW = 80 * 4


def cached_bytes(path):
    mapped = np.memmap(path, mode="r")
    pages = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
    arguments = map(ctypes.c_size_t, (mapped.ctypes.data, len(mapped), pages.ctypes.data))
    assert ctypes.CDLL(None).mincore(*arguments) == 0
    return np.count_nonzero(pages & 1) * mmap.PAGESIZE


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's control of the page cache")
@pytest.mark.parametrize(
    ("expression", "wanted"),
    [
        ("[store[key].sum() for key in keys]", 40 * 900 * ROW),
        ("[store[key, 300:500].sum() for key in keys]", 40 * 200 * ROW),
        ("[store.read(key, 300, 500) for key in keys]", 40 * 200 * ROW),
        ("[value.sum() for value in store.subset(keys).values()]", 40 * 900 * ROW),
        ("store.batch(keys, 300, 200)", 40 * 200 * ROW),
        ("store.prefetch(keys), store.batch(keys)", 40 * 900 * ROW),
        ("store['long', 50_000:50_200]", 80 * 4096),
    ],
)
@pytest.mark.parametrize("io", ["auto", "mmap", "pread"])
def test_cold_reads_fetch_little_more_than_is_wanted(expression, io, wanted):
    if io == "mmap" and not hasattr(os, "RWF_NOWAIT"):
        pytest.skip("this build of Python cannot ask whether a page is cached")
    records = dict.fromkeys((f"u{i}" for i in range(200)), reals(900, 80))
    write_ark("a.ark", records | {"long": b.compressed_record(1, 100_000, 80)[0]})
    keys = [f"u{i}" for i in range(1, 200, 5)][::-1]
    # Once beforehand, so that no kernel is compiled between the reads and the count.
    eval(expression, {"store": mmfeat.index("a.ark", io="pread"), "keys": keys})
    store = mmfeat.open("a.ark", io=io)
    store.info("long")  # Opening the archive may read a few pages, to tell its version.
    evict("a.ark")
    if (before := cached_bytes("a.ark")) > os.path.getsize("a.ark") / 2:
        pytest.skip("this file system has no disk behind it")
    eval(expression, {"store": store, "keys": keys})
    assert wanted <= cached_bytes("a.ark") <= before + 1.25 * wanted
