"""How many bytes reads fetch from a cold disk."""

import os

import builders as b
import pytest
from builders import python, reals, write_ark

import mmfeat

ROW = 80 * 4
MEASURE = """
    def fetched():
        return int(open("/proc/self/io").read().split("read_bytes:")[1].split()[0])

    store = mmfeat.open("a.ark", io=sys.argv[2])
    keys = [f"u{i}" for i in range(1, 200, 5)][::-1]
    store["warm-up"], store.batch(["warm-up"] * 100)
    store = mmfeat.open("a.ark", io=sys.argv[2])
    fd = os.open("a.ark", os.O_RDONLY)
    os.fsync(fd)
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    before = fetched()
    eval(sys.argv[1])
    print(fetched() - before)
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="needs Linux's I/O accounting")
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
    records = {"warm-up": b.compressed_record(1, 9, 2)[0]} | dict.fromkeys(
        (f"u{i}" for i in range(200)), reals(900, 80)
    )
    write_ark("a.ark", records | {"long": b.compressed_record(1, 100_000, 80)[0]})
    mmfeat.index("a.ark")
    # Asking whether a page is cached starts to fetch it. On a busy machine it now and then arrives before the
    # answer does, and that one record is taken for cached. So the least of a few runs counts.
    for _ in range(4):
        if (fetched := int(python(MEASURE, expression, io).stdout)) <= 1.25 * wanted:
            break
    if not fetched:
        pytest.skip("this file system has no disk behind it")
    assert wanted <= fetched <= 1.25 * wanted
