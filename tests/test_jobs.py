"""convert, stats and verify, here and on Dask."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import builders as b
import numpy as np
import pytest
from builders import python, reals, same, write_ark

import mmfeat


@pytest.mark.parametrize("case", b.PLAIN_CASES, ids=lambda case: case.name)
@pytest.mark.filterwarnings("ignore:.*has no place for:mmfeat.MmfeatWarning")
def test_convert_from_every_format(case):
    store = mmfeat.open(case.write(), **case.options)
    mmfeat.convert(store, "out.npz")
    assert all(same(np.load("out.npz")[key], value) for key, value in case.values.items())
    if case.name.endswith(".ark") and case.name != "mixed.ark":
        mmfeat.convert(store, "out.ark")
        assert Path("out.ark").read_bytes() == case.data
    elif all(value.ndim < 3 for value in case.values.values()):
        mmfeat.convert(store, "out.ark")
        back = mmfeat.open("out.ark")
        assert all(np.array_equal(back[key], value) or not value.size for key, value in case.values.items())


def test_convert_options():
    made = {f"u{9 - i}": b.compressed_record(1, 20 + i, 4) for i in range(7)}
    write_ark("a.ark", {key: pair[0] for key, pair in made.items()}, "a.scp")
    for compress in None, 2:
        mmfeat.convert("a.scp", "few.ark", keys=["u4", "u8"], compress=compress, overwrite=True)
        assert Path("few.ark").read_bytes() == b.ark({key: made[key][0] for key in ("u4", "u8")})
    with pytest.raises(mmfeat.UsageError, match="exists already"):
        mmfeat.convert("a.scp", "few.ark")
    assert mmfeat.convert("a.scp", "p.ark", scp="p.scp", compress=0, split=3) == [
        "p.1.ark",
        "p.2.ark",
        "p.3.ark",
    ]
    parts = mmfeat.open("p.scp")
    assert list(parts) == sorted(made) and all(
        parts.info(key).codec == "FM" and same(parts[key], made[key][1]) for key in made
    )
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(mmfeat.UsageError, match="text"):
        mmfeat.convert("p.scp", "p.ark", scp="p.scp", split=2, compress=2, text=True, overwrite=True)
    assert before == {path: path.read_bytes() for path in Path().iterdir()}
    mmfeat.convert("p.scp", "p.ark", scp="p.scp", split=2, overwrite=True)
    assert all(same(mmfeat.open("p.scp")[key], made[key][1]) for key in made) and not list(Path().glob(".*"))
    mmfeat.convert("a.ark", "npy/", format="npy")
    with pytest.raises(mmfeat.UsageError, match="would be left"):
        mmfeat.convert("a.ark", "npy/", format="npy", keys=["u4"], overwrite=True)
    with pytest.raises(mmfeat.UsageError, match="stores no keys"):
        mmfeat.convert("a.ark", "all.ft")
    with pytest.raises(mmfeat.UsageError, match="shape"):
        mmfeat.convert("a.ark", "fec/", format="fec")
    assert not [name for name in os.listdir() if "fec" in name]
    mmfeat.convert("a.ark", "a.ark", compress=3, overwrite=True)
    assert mmfeat.open("a.ark").info("u4").codec == "CM2"


def test_many_small_records_are_copied_exactly():
    values = {f"u{i}": reals(3 + i % 2, seed=i % 5) for i in range(9000)}
    write_ark("a.ark", values, "a.scp")
    Path("b.scp").write_text(Path("a.scp").read_text().replace("u8999 ", "x-u8999 "))
    for source in "a.ark", "a.scp", "b.scp":
        keys = list(mmfeat.open(source))[::-1]
        mmfeat.convert(source, "out.ark", scp="out.scp", keys=keys, overwrite=True)
        assert Path("out.ark").read_bytes() == b.ark(
            {key: b.kaldi_record(values[key.removeprefix("x-")]) for key in keys}
        )
        assert list(mmfeat.open("out.ark")) == keys and not mmfeat.verify("out.scp")
        assert same(mmfeat.open("out.ark")["u7"], values["u7"])


def test_a_small_variance_far_from_zero_is_not_a_constant():
    write_ark("a.ark", {"u": 1000 + reals(5000, 1) / 20})
    store = mmfeat.open("a.ark")
    assert store.normalized(mmfeat.stats(store).to_cmvn(), variance=True)["u"].std() == pytest.approx(1, 1e-3)
    write_ark("wav.ark", {"w": b.wave_record(reals(80, dtype="i2"))})
    assert mmfeat.stats("wav.ark").count == 80


def test_convert_keeps_rates_or_says_that_it_cannot():
    mmfeat.convert(b.BY_NAME["call.fec"].write(), "copy.fec")
    assert mmfeat.open("copy.fec").info("copy").meta["rates"].tolist() == list(range(5))
    with pytest.warns(mmfeat.MmfeatWarning, match="rates"):
        mmfeat.convert("call.fec", "copy.npz")


def test_stats_are_stable_and_mergeable():
    values = {f"u{i}": 1e9 + reals(i % 7, 3, seed=i, dtype="f8") for i in range(700)}
    write_ark("a.ark", values)
    store, rows = mmfeat.open("a.ark"), np.concatenate(list(values.values()))
    for stats in mmfeat.stats("a.ark"), mmfeat.stats(store.shard(0, 2)) + mmfeat.stats(store.shard(1, 2)):
        assert stats.count == len(rows) and stats.mean.dtype == np.float64
        np.testing.assert_allclose(stats.mean - 1e9, (rows - 1e9).mean(0), atol=1e-6)
        np.testing.assert_allclose(stats.std, rows.std(0), rtol=1e-7)
    by = {key: f"s{i % 2}" for i, key in enumerate(values)}
    assert mmfeat.stats(store, by=by)["s1"].count == sum(
        len(value) for key, value in values.items() if by[key] == "s1"
    )
    with pytest.raises(mmfeat.MissingKeyError, match="no speaker"):
        mmfeat.stats(store, by={})


def test_stats_of_vectors_and_of_bad_data():
    write_ark("v.ark", {f"u{i}": reals(5, seed=i) for i in range(9)})
    store = mmfeat.open("v.ark")
    rows = np.stack(list(store.values())).astype("f8")
    normalized = store.normalized(mmfeat.stats(store), variance=True)
    expected = (rows - rows.mean(0)) / rows.std(0)
    np.testing.assert_allclose(normalized.batch(list(store), starts=2)[0], expected[:, 2:], atol=1e-5)
    np.testing.assert_allclose(normalized["u3", 1:4], expected[3, 1:4], atol=1e-5)
    for odd, message in (reals(2, 4), "'b' has 4 columns"), (reals(2, 3) * np.nan, "'b' holds NaN"):
        write_ark("bad.ark", {"a": reals(2, 3), "b": odd})
        with pytest.raises(mmfeat.Error, match=message):
            mmfeat.stats("bad.ark")


def test_normalizing():
    values = reals(5000, 4)
    values[:, 1], values[:, 2] = 0.99, values[:, 2] > 0
    with mmfeat.Writer("a.ark") as out:
        out["u"], out["v"] = values[:3000], values[3000:]
    store = mmfeat.open("a.ark")
    stats = mmfeat.stats(store).pinned([2])
    assert stats.std[1] == 0
    expected = (values - values.mean(0, "f8")) / np.where([1, 0, 1, 1], values.std(0, "f8"), 1)
    expected[:, 2] = values[:, 2]
    for each in (
        stats,
        mmfeat.Stats.from_tts(stats.to_tts("labels"), "labels"),
        stats.to_cmvn(),
        stats.to_cmvn().astype("f4"),
    ):
        normalized = store.normalized(each, variance=True)
        whole = normalized["u"]
        np.testing.assert_allclose(whole, expected[:3000], atol=1e-5)
        assert whole.dtype == np.float32 and not whole.flags.writeable
        assert same(normalized["u", 5:9, 1:], whole[5:9, 1:]) and same(normalized.read("u", 7), whole[7:])
        assert same(dict(normalized.shard(0, 2).items())["u"], whole) and same(
            normalized.lazy("u")[3], whole[3]
        )
    with pytest.raises(mmfeat.UsageError, match="of 2 columns"):
        store.normalized(np.ones((2, 3)), variance=False)["u"]


def test_verify_reports_every_problem():
    write_ark("good.ark", {f"g{i}": reals(3, 2) for i in range(4)}, "good.scp")
    assert mmfeat.verify("good.ark") == mmfeat.verify("good.scp") == []
    write_ark(
        "odd.ark",
        {"g0": reals(3, 2), "nan": reals(3, 2) * np.nan, "wide": reals(3, 5), "ragged": b"[ 1 2\n3 ]\n"},
    )
    Path("cut.ark").write_bytes(b"c " + b.kaldi_record(reals(3, 2))[:-1])
    Path("bad.scp").write_text("m1 gone.ark:3\nm2 gone.ark:9\nstale good.ark:3\n")
    problems = mmfeat.verify(["*.ark", "bad.scp"])
    assert {problem[:2] for problem in problems} == {
        ("damage", None),
        ("duplicate", "g0"),
        ("nonfinite", "nan"),
        ("width", "wide"),
        ("damage", "ragged"),
        ("missing", "m1"),
        ("damage", "stale"),
    }
    assert len(problems) == 7 and mmfeat.verify("absent.ark")[0].kind == "missing"
    with pytest.raises(mmfeat.FormatError):
        mmfeat.open("cut.ark")


@pytest.mark.parametrize("waited", [0, 0.002], ids=["cached", "slow"])
def test_memory_follows_keys_not_data(waited):
    code = """
        import tracemalloc
        from mmfeat.storage import buffered, overlap, timing
        # Reads that wait are made ahead, within bounds that are scaled down here as the data is.
        overlap.MAX_BYTES_IN_FLIGHT, buffered._PIECES_IN_FLIGHT = 1 << 19, 2
        timing.WaitTimer.is_late = lambda self: True
        timing.WaitTimer.waited = lambda self, nbytes: float(sys.argv[1])
        def work(count):
            with mmfeat.Writer("a.ark", compress=2) as out:
                for i in range(count):
                    out[f"u{i}"] = np.full((4000, 80), i, "f4")
            mmfeat.convert("a.ark", "b.ark", compress=0, overwrite=True), mmfeat.stats("b.ark"), mmfeat.verify("b.ark")
        work(2)
        tracemalloc.start()
        work(150)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    """
    python(code, waited)


def run_all(executor, name):
    lengths = mmfeat.index("a.scp", executor=executor, index_dir=name).lengths.tolist()
    keys = list(mmfeat.index("in/*.ark", executor=executor, index_dir=name))
    stats = mmfeat.stats("a.scp", executor=executor)
    parts = mmfeat.convert("a.scp", f"{name}.ark", split=12, compress=2, executor=executor)
    problems = mmfeat.verify("in/*.ark", executor=executor)
    return (
        lengths,
        keys,
        stats.mean.tolist(),
        stats.std.tolist(),
        [Path(part).read_bytes() for part in parts],
        problems,
    )


@pytest.fixture
def corpus():
    os.mkdir("in")
    for part in range(6):
        values = {f"p{part}-{i}": reals(10 + i % 9, 8 + (part == 5 and i == 0), seed=i) for i in range(400)}
        write_ark(f"in/{part}.ark", values, f"{part}.scp")
    Path("a.scp").write_text("".join(Path(f"{part}.scp").read_text() for part in range(5)))
    local = run_all(None, "local")
    assert len(local[-1]) == 1
    return local


def test_threads_equal_the_local_run(corpus):
    with ThreadPoolExecutor(3) as pool:
        assert run_all(pool, "threads") == corpus


class Killing:
    """An executor on which every ninth task, the first time it runs, kills its worker part-way."""

    def __init__(self, executor):
        self.executor, self.count = executor, 0

    def submit(self, function, *args):
        self.count += 1
        marker = os.path.abspath(f"killed-{self.count}") if self.count % 9 == 3 else None

        def task():
            if marker and not os.path.exists(marker):
                Path(marker).touch()
                threading.Timer(0.003, os.kill, (os.getpid(), signal.SIGKILL)).start()
                function(*args)
                time.sleep(30)
            return function(*args)

        return self.executor.submit(task)


@pytest.mark.filterwarnings("ignore:.*an earlier run left it")  # That of a worker that was killed.
def test_dask_equals_the_local_run_even_if_workers_are_killed(corpus):
    distributed = pytest.importorskip("distributed")
    import dask

    from mmfeat.cli import main

    settings = {"distributed.scheduler.allowed-failures": 20, "temporary-directory": os.getcwd()}
    cluster = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        dask.config.set(settings),
        distributed.LocalCluster(**cluster) as local,
        distributed.Client(local) as client,
    ):
        client.run(os.chdir, "/")
        assert run_all(client.get_executor(pure=False), "dask") == corpus
        assert run_all(Killing(client.get_executor(pure=False)), "killed") == corpus
        assert len(list(Path().glob("killed-*"))) >= 4 and not list(Path().glob("*.partial"))
        assert main(["verify", "in/*.ark", "--scheduler", local.scheduler_address]) == 1


def test_a_task_that_fails_keeps_its_warnings():
    def task(number):
        mmfeat.errors.warn(f"part {number} is odd")
        raise mmfeat.FormatError("and damaged")

    with ThreadPoolExecutor(1) as pool, pytest.raises(mmfeat.FormatError) as raised:
        list(mmfeat.parallel.run(task, [1, 2], pool, "trying"))
    assert raised.value.__notes__ == ["Warning: part 1 is odd"]


@pytest.mark.parametrize("keys", ["stem", "path"])
def test_an_exported_scp_is_one_that_can_be_read(keys):
    write_ark("one.ark", {"utt": reals(2, 2)})
    write_ark("two.ark", {"a": reals(2, 2), "b": reals(2, 2)})
    assert list(mmfeat.index("two.ark", keys=keys, scp="two.scp")) == ["two/a", "two/b"]
    assert mmfeat.verify("two.scp") == []
    with pytest.raises(mmfeat.UsageError, match=r"one\.ark: .* renamed=True"):
        mmfeat.index(["two.ark", "one.ark"], keys=keys, scp="out.scp")
    assert not os.path.exists("out.scp")
    mmfeat.index(["two.ark", "one.ark"], keys=keys, scp="out.scp", renamed=True)
    assert mmfeat.verify("out.scp", renamed=True) == []
    os.rename("two.ark", "t o.ark")
    with pytest.raises(mmfeat.UsageError, match="whitespace"):
        mmfeat.index("t o.ark", keys=keys, scp="out.scp")
