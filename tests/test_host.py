"""mmfeat springs no surprise on the process that uses it."""

import os
import pickle
import shutil
import struct
import sys
import textwrap
from pathlib import Path

import builders as b
import numpy as np
import pytest
from builders import python, reals, write_ark

import mmfeat


def test_importing_leaves_the_allocator_alone():
    python("""
        arrays = [np.ones(1 << 18) for _ in range(200)]
        del arrays[:-1]
        assert int(open("/proc/self/statm").read().split()[1]) * 4096 < 150e6
    """)


# The hook runs once, in the middle of importing numba.
WHILE_LOADING = """
        import signal, threading
        store, seen = mmfeat.open(sys.argv[1], index_dir="."), []
        def on_import(event, args):
            if event == "import" and args[0] == "numba.core.types" and not seen:
                seen.append(True)
                disturb()
        sys.addaudithook(on_import)
"""


def test_ctrl_c_while_kernels_load_breaks_nothing():
    code = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        disturb = lambda: signal.raise_signal(signal.SIGINT)
        try:
            store["utt_001"]
        except KeyboardInterrupt:
            print(store["utt_001"].shape)
    """
    assert python(WHILE_LOADING + code, b.DATA / "sample.ark").stdout == "(48, 13)\n"


def test_a_fork_while_kernels_load_hangs_nothing():
    code = """
        import logging  # It has a fork hook of its own, whose lock numba needs.
        loading = threading.Event()
        disturb = loading.set
        threading.Thread(target=store.read, args=["utt_001"]).start()
        loading.wait()
        if not (child := os.fork()):
            signal.alarm(200)
            os._exit(store["utt_003"].shape != (28, 13))
        assert os.waitpid(child, 0)[1] == 0
    """
    python(WHILE_LOADING + code, b.DATA / "sample.ark")


def test_a_fork_while_the_parsers_load_hangs_nothing():
    write_ark("a.ark", {"u": reals(3, 2)}, "a.scp")
    mmfeat.open("a.scp")
    code = """
        loading = threading.Event()
        disturb = loading.set
        threading.Thread(target=store.read, args=["u"]).start()
        assert loading.wait(60)
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(store["u"].shape != (3, 2))
        assert os.waitpid(child, 0)[1] == 0
    """
    python(WHILE_LOADING.replace("numba.core.types", "mmfeat.formats.audio") + code, "a.scp")


@pytest.mark.parametrize("is_compressed", [False, True])
def test_a_thread_may_outlive_the_main_one(is_compressed):
    record = b.compressed_record(1, 900, 80)[0] if is_compressed else reals(900, 80)
    write_ark("a.ark", {f"u{i}": record for i in range(32)})
    code = """
        import threading
        store, main = mmfeat.open("a.ark"), threading.current_thread()
        mmfeat.set_threads(2)
        threading.Thread(target=lambda: (main.join(), print(len(store.batch(list(store))[0])))).start()
    """
    assert python(code).stdout == "32\n"


@pytest.mark.parametrize("goes_on", [False, True])
def test_a_program_may_end_in_the_middle_of_a_pass_over_slow_storage(goes_on):
    write_ark("a.ark", {f"u{i}": reals(900, 80) for i in range(12)})
    # This is a module of its own, since a thread inside a function of the program would keep `reader` alive.
    Path("stalling.py").write_text(
        textwrap.dedent("""
        import threading, time
        from mmfeat.storage import overlap
        from mmfeat.storage.local import FileSource
        overlap._SECONDS_ON_EXIT = 0.1
        read, has_stalled = FileSource.read, threading.Event()
        FileSource.is_worth_prefetching = lambda *_: True
        def stall(self, start, stop):
            if start > 1e6 and threading.current_thread().daemon:
                has_stalled.set()
                time.sleep(60)
            return read(self, start, stop)
    """)
    )
    code = """
        import signal
        from stalling import FileSource, has_stalled, read, stall
        signal.alarm(30)
        class Reader:
            def __del__(self, write=os.write, goes_on=sys.argv[1] == "True"):
                write(1, b"%d" % (len(list(self.values)) if goes_on else 0))
        store, reader = mmfeat.open("a.ark"), Reader()
        FileSource.read = stall
        reader.values = iter(store.values())
        next(reader.values)
        assert has_stalled.wait(20)
        FileSource.read = read
    """
    done = python(code, goes_on)
    assert (done.stdout, done.stderr) == ("11" if goes_on else "0", "")


SLOW_PASS = """
        import gc, signal, threading, time
        from mmfeat.storage.local import FileSource
        signal.alarm(60)
        FileSource.is_worth_prefetching = lambda *_: True
        is_inside = threading.Event()
"""


def test_pythons_exit_does_not_stop_a_function_in_the_middle():
    write_ark("a.ark", {f"u{i}": reals(2000, 80) for i in range(4)})
    code = """
        def function(key, values):
            if key == "u1" and threading.current_thread().daemon:
                is_inside.set()
                time.sleep(1)
                print("whole")
            return values
        values = iter(mmfeat.open("a.ark").map(function).values())
        next(values)
        assert is_inside.wait(20)
    """
    assert python(SLOW_PASS + code).stdout == "whole\n"


def test_a_dropped_pass_may_be_collected_by_its_own_thread():
    code = """
        from mmfeat.storage.overlap import overlapped
        is_dropped = threading.Event()
        def collect(number):
            if number:
                is_dropped.wait()
                gc.collect()
                is_inside.set()
        gc.disable()
        cycle = [overlapped(collect, range(2), at_once=True)]
        cycle.append(cycle)
        next(cycle[0])
        time.sleep(0.2)
        del cycle
        is_dropped.set()
        assert is_inside.wait(20)
    """
    python(SLOW_PASS + code)


def test_threads_that_batch_from_many_archives_leave_descriptors_free():
    for i in range(45):
        write_ark(f"{i}.ark", {f"u{i}-{j}": reals(8) for j in range(2)})
    code = """
        import resource, threading
        from concurrent.futures import ThreadPoolExecutor
        from mmfeat.storage import gather
        stores = [mmfeat.open("*.ark") for _ in range(8)]
        stores[0].batch(list(stores[0]))
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        all_there, in_parts = threading.Barrier(8, timeout=20), gather.in_parts
        gather.in_parts = lambda *arguments: (all_there.wait(), in_parts(*arguments))[1]
        with ThreadPoolExecutor(8) as pool:
            assert {len(data) for data, _ in pool.map(lambda store: store.batch(list(store)), stores)} == {90}
    """
    python(code)


def test_descriptors_stay_within_a_quarter_of_the_limit():
    for i in range(300):
        write_ark(f"{i}.ark", {f"u{i}": reals(2, 2)})
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        before, stores = len(os.listdir("/proc/self/fd")), [mmfeat.open("*.ark") for _ in range(3)]
        kept = [(store.batch(list(store)), [store.lazy(key) for key in store]) for store in stores]
        print(len(os.listdir("/proc/self/fd")) - before)
    """
    assert 0 < int(python(code).stdout) <= 50


def test_a_limit_on_address_space_turns_views_into_copies():
    for job in range(12):
        with open(f"{job:02}.ark", "wb") as file:
            file.write(b"a%02d " % job + b.kaldi_record(reals(2, 2)))
            file.write(b"b%02d \0BFM " % job + struct.pack("<bibi", 4, 1 << 20, 4, 128))
            file.truncate(file.tell() + (512 << 20))
    code = """
        import builders, resource
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
        store = mmfeat.open("*.ark")
        values = [store[f"a{job:02}"] for job in range(12)]
        assert all(builders.same(value, builders.reals(2, 2)) and not value.flags.writeable for value in values)
        assert {type(value) for value in values} == {np.memmap, np.ndarray}
        np.ones(1 << 27, np.uint8)
    """
    python(code)


def test_the_kernels_cache_notices_a_change_to_the_vectors(tmp_path):
    shutil.copytree(Path(mmfeat.__file__).parent, "site/mmfeat", ignore=shutil.ignore_patterns("__pycache__"))
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    environment.pop("NUMBA_CACHE_DIR", None)
    code = "print(sum(mmfeat.kernels.load('reading').copy_ranges.stats.cache_hits.values()))"
    assert [python(code, env=environment).stdout for _ in range(2)] == ["0\n", "1\n"]
    with open("site/mmfeat/kernels/vectors.py", "a") as file:
        file.write("# changed\n")
    assert python(code, env=environment).stdout == "0\n"


def test_a_batch_of_plain_utterances_loads_no_kernel():
    write_ark("a.ark", {f"u{i}": reals(100, 80) for i in range(32)})
    python("store = mmfeat.open('a.ark'); store.batch(list(store)); assert 'numba' not in sys.modules")


def test_an_indexed_read_of_kaldis_matrices_loads_no_parser():
    write_ark("a.ark", {"u": reals(3, 2)}, "a.scp")
    mmfeat.index("a.scp")
    python("""
        assert mmfeat.open("a.scp")["u"].shape == (3, 2)
        assert not {"numba", "mmfeat.formats.table", "mmfeat.formats.kaldi.records"} & set(sys.modules)
    """)


@pytest.mark.parametrize("name", ["npy.tar", "a.wav"])
def test_a_new_process_finds_the_codecs_of_other_formats(name):
    Path(name).write_bytes(b.BY_NAME[name].data if name in b.BY_NAME else b.wave_record(np.zeros(9, "i2")))
    store = mmfeat.index(name)
    Path("codecs").write_bytes(pickle.dumps(store.index.table.codecs))
    python("assert mmfeat.open(sys.argv[1]).index.sidecar_was == 'fresh'", name)
    python("import pickle; assert pickle.load(open('codecs', 'rb'))[0].is_array")


def test_a_missing_extra_names_the_file(monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    Path("a.flac").write_bytes(b"fLaC\0" + bytes(99))
    with pytest.raises(mmfeat.MissingExtraError, match=r"a\.flac: this needs soundfile"):
        mmfeat.open("a.flac")
