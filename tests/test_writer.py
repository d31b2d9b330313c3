"""Writers: round trips, refusals, and what a crash leaves."""

import os
import shutil
import zipfile
from pathlib import Path

import builders as b
import numpy as np
import pytest
from builders import python, reals, same
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import mmfeat

KEYS = st.text("abé-_9", min_size=1, max_size=5)
FLOATS = st.sampled_from(["f4", "f8"])


def shapes(low, high=None, least=1):
    return array_shapes(min_dims=low, max_dims=low if high is None else high, min_side=least, max_side=5)


ANY_ARRAY = arrays(st.sampled_from(["f2", ">f8", "i8", "u1", "?", "c8"]), shapes(0, 4, 0))
ROUND_TRIPS = {
    "ark": ("a.ark", {}, arrays(FLOATS, shapes(1, 2)) | arrays("i4", shapes(1, least=0))),
    "text matrices": ("a.ark", {"text": True}, arrays("f4", shapes(1, 2), elements={"allow_nan": False})),
    "text ints": ("a.ark", {"text": True}, arrays("i4", shapes(1, least=2))),
    "keyless": ("out/", {"format": "ark"}, arrays(FLOATS, shapes(1, 2))),
    "npz": ("a.npz", {}, ANY_ARRAY),
    "npy": ("out/", {"format": "npy"}, ANY_ARRAY),
    "filetensor": (
        "out/",
        {"format": "filetensor"},
        arrays(st.sampled_from(["f4", "f8", "i4", "u1", "i2"]), shapes(0, 5, 0)),
    ),
    "fec": ("out/", {"format": "fec"}, arrays("f4", shapes(3))),
    "raw": ("out/", {"format": "raw"}, arrays(FLOATS, shapes(2))),
    "headerless": (
        "out/",
        {"raw": ("float64", 3), "suffix": ".cmp"},
        arrays("f8", st.tuples(st.integers(0, 4), st.just(3))),
    ),
}


def write(path, values, **options):
    with mmfeat.Writer(path, **options) as out:
        for key, value in values.items():
            out[key] = value


@pytest.mark.parametrize("name", ROUND_TRIPS)
@given(data=st.data())
def test_round_trips(name, data):
    path, options, strategy = ROUND_TRIPS[name]
    values = data.draw(st.dictionaries(KEYS, strategy, min_size=1, max_size=4))
    shutil.rmtree("out", ignore_errors=True)
    write(path, values, **options)
    written = mmfeat.open(path, raw=options.get("raw"))
    assert written.index.sidecar_was == "fresh"
    os.unlink(written.index.table.sidecar.path)
    for store in (
        written,
        mmfeat.open(path, raw=options.get("raw")),
        *([np.load(path)] if name == "npz" else []),
    ):
        assert sorted(store) == sorted(values) and all(
            same(store[key], value) for key, value in values.items()
        )


@given(
    st.sampled_from([1, 2, 3, 5]),
    arrays(
        "f4",
        array_shapes(min_dims=2, max_dims=2, max_side=20),
        elements={"min_value": -1000, "max_value": 1000, "allow_subnormal": False},
    ),
)
def test_compression_round_trips_within_a_step(method, values):
    write("a.ark", {"k": values}, compress=method)
    spread = np.ptp(values) or 1 + abs(values).max()
    assert abs(mmfeat.open("a.ark")["k"] - values).max() <= spread / 120 + 1e-3


@given(
    arrays("i2", st.tuples(st.integers(0, 9)) | st.tuples(st.integers(0, 9), st.integers(2, 3))),
    st.integers(1, 96000),
)
def test_waves_round_trip(samples, rate):
    with mmfeat.Writer("a.ark") as out:
        out.write("k", samples, rate=rate)
    assert Path("a.ark").read_bytes() == b"k " + b.wave_record(samples, rate)
    assert mmfeat.open("a.ark").info("k").meta == {"rate": rate}


def test_single_files_have_the_documented_bytes():
    with mmfeat.Writer("p.fec") as out:
        out.write("p", reals(2, 3, 2), rates=[560, 568])
    write("t.ft", {"t/0": reals(2, dtype="i2"), "t/1": reals(1, 2, 1, 2)})
    assert Path("p.fec").read_bytes() == b.fec(reals(2, 3, 2), [560, 568])
    assert Path("t.ft").read_bytes() == b.filetensor(reals(2, dtype="i2")) + b.filetensor(reals(1, 2, 1, 2))
    write("a.npz", {"file": reals(3), "allow_pickle": reals(2)})
    assert zipfile.ZipFile("a.npz").testzip() is None


@pytest.mark.parametrize(
    ("path", "options", "key", "value", "meta", "message"),
    [
        ("a.ark", {}, "a b", reals(2), {}, "whitespace"),
        ("a.ark", {}, "a\u00a0b", reals(2), {}, "whitespace"),
        ("a.ark", {}, "", reals(2), {}, "empty"),
        ("a.ark", {}, 5, reals(2), {}, "not a string"),
        ("a.ark", {}, "k", reals(2, 2, 2), {}, "shape"),
        ("a.ark", {}, "k", np.array([2**31]), {}, "exactly"),
        ("a.ark", {}, "k", np.array([2**31], "u4"), {}, "exactly"),
        ("a.ark", {}, "k", np.array([[2**53 + 1]]), {}, "exactly"),
        ("a.ark", {}, "k", np.array([1j]), {}, "real numbers"),
        ("a.ark", {}, "k", [[1], [2, 3]], {}, "not an array"),
        ("a.ark", {}, "k", reals(9), {"rate": 8000}, "exactly"),
        ("a.ark", {}, "k", reals(9, dtype="i2"), {"rate": 0.5}, "rate="),
        ("a.ark", {}, "k", reals(9), {"rates": 1}, "does not store"),
        ("a.ark", {"compress": 2}, "k", np.array([[1, np.nan]]), {}, "NaN"),
        ("a.ark", {"compress": 6}, "k", np.array([[1, -np.inf]]), {}, "infinity"),
        ("a.ark", {"compress": 3}, "k", np.array([[3e38, -3e38]]), {}, "spread"),
        ("a.npz", {}, "k", np.array([{}]), {}, "pickle"),
        ("a.fec", {}, "k", np.zeros((32768, 1, 1)), {}, "16-bit"),
        ("a.fec", {}, "k", np.zeros((1, 410, 20)), {}, "16-bit"),
        ("a.fec", {}, "k", np.zeros((1, 1, 1)), {"rates": [40000]}, "exactly"),
        ("out/", {"raw": ("float32", 2)}, "k", reals(3, 2, dtype="f8"), {}, "exactly"),
        ("out/", {"raw": ("float32", 2)}, "k", reals(3, 4), {}, "shape"),
        ("out/", {"format": "npy"}, "../k", reals(2), {}, "cannot name a file"),
        ("out/", {"format": "npy"}, "/tmp/k", reals(2), {}, "cannot name a file"),
    ],
)
def test_refusals_write_nothing(path, options, key, value, meta, message):
    with pytest.raises(mmfeat.UsageError, match=message), mmfeat.Writer(path, **options) as out:
        out.write(key, value, **meta)
    assert not os.listdir()


def test_bad_destinations():
    b.write_ark("data.ark", {"k": reals(2)})
    for path, options in (
        ("a.gz", {}),
        ("a.h5", {}),
        ("ark:-", {"scp": "a.scp"}),
        ("-", {"resume": True}),
        ("scp:a.scp", {}),
        ("out/", {}),
        ("absent/a.ark", {}),
        ("a.ark", {"scp": "a.ark"}),
        ("a.ark", {"scp": "data.ark"}),
        ("a |", {"scp": "a.scp"}),
        ("a.ark", {"compress": 8}),
        ("a.npz", {"compress": 2}),
    ):
        with pytest.raises(mmfeat.Error):
            mmfeat.Writer(path, **options)
    assert sorted(os.listdir()) == ["data.ark"]


def test_scp_is_sorted_and_duplicates_are_refused_at_once():
    with mmfeat.Writer("ark,scp:a.ark,a.scp") as out:
        for key in "b", "é", "B", "a":
            out[key] = reals(1)
        with pytest.raises(mmfeat.DuplicateKeyError):
            out["b"] = reals(2)
        assert os.listdir() == ["a.ark.partial"]
    assert list(mmfeat.open("a.scp")) == list(out) == ["B", "a", "b", "é"]


def test_old_views_links_and_permissions_survive():
    write("real.ark", {"k": reals(900, 9)})
    os.chmod("real.ark", 0o600)
    os.symlink("real.ark", "a.ark")
    view = mmfeat.open("a.ark")["k"]
    write("a.ark", {"k": reals(1, 9)})
    assert same(view, reals(900, 9)) and len(mmfeat.open("real.ark")["k"]) == 1
    assert os.path.islink("a.ark") and os.stat("a.ark").st_mode & 0o777 == 0o600


@pytest.mark.parametrize("locks", [True, False])
@pytest.mark.filterwarnings("ignore::mmfeat.MmfeatWarning")
def test_two_writers_never_mix(monkeypatch, locks):
    if not locks:
        monkeypatch.setattr("fcntl.flock", lambda *_: None)
    with pytest.raises(mmfeat.FileError), mmfeat.Writer("a.ark") as first:
        first["one"] = reals(2)
        write("a.ark", {"two": reals(2)})
        first["three"] = reals(2)
    assert not os.path.exists("a.ark") if locks else list(mmfeat.open("a.ark")) == ["two"]


@pytest.mark.parametrize("step", range(1, 6))
def test_a_kill_while_closing_never_leaves_a_wrong_scp(step):
    write("a.ark", {"old": reals(2, 2)}, scp="a.scp")
    code = """
        steps = iter(range(1, 99))
        out = mmfeat.Writer("a.ark", scp="a.scp")
        out["new-key"] = np.ones((3, 2))
        events, last = ("os.rename", "os.remove"), int(sys.argv[1])
        sys.addaudithook(lambda event, _: event in events and next(steps) == last and os._exit(9))
        out.close()
    """
    assert python(code, step, check=False).returncode == 9
    archive = mmfeat.open("a.ark")
    assert list(archive) == (["old"] if step < 4 else ["new-key"])
    assert not os.path.exists("a.scp") or (
        list(mmfeat.open("a.scp")) == list(archive) and not mmfeat.verify("a.scp")
    )


def test_a_full_disk_keeps_the_old_archive_and_can_be_resumed():
    write("a.ark", {"old": reals(2, 2)}, scp="a.scp")
    code = """
        import resource
        sys.dont_write_bytecode = True  # Or an import leaves a cut .pyc file, which breaks later processes.
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        with mmfeat.Writer("a.ark", scp="a.scp") as out:
            for i in range(9):
                out[f"u{i}"] = np.ones((100, 10), "f4")
    """
    assert "a.ark: cannot write it" in python(code, check=False).stderr
    assert list(mmfeat.open("a.scp")) == ["old"]
    with mmfeat.Writer("a.ark", scp="a.scp", resume=True) as out:
        assert list(out) == ["u0", "u1"]
    assert not mmfeat.verify("a.scp")


@pytest.mark.parametrize(
    ("path", "options", "values"),
    [
        ("a.ark", {}, [reals(2, 2), reals(3), reals(1, 2)]),
        ("a.ark", {}, [np.arange(3), np.arange(0), np.arange(2)]),
        ("a.ark", {"compress": 2}, [reals(9, 1), reals(2, 2)]),
        ("a.ark", {"text": True}, [np.arange(10, 13), np.arange(20, 22)]),
        ("a.ark", {"text": True}, [reals(2, 2), reals(1, 2)]),
        ("a.npz", {}, [reals(2), reals(1, 2)]),
    ],
)
def test_resume_from_any_byte(path, options, values):
    values = {f"k{i}": value for i, value in enumerate(values)}
    write(path, values, **options)
    whole, store = Path(path).read_bytes(), mmfeat.open(path)
    ends = [store.info(key).offset + store.info(key).nbytes for key in store]
    for cut in range(len(whole) + 1):
        os.unlink(path)
        Path(path + ".partial").write_bytes(whole[:cut])
        with mmfeat.Writer(path, resume=True, **options) as out:
            assert len(out) == sum(end <= cut for end in ends), cut
            for key, value in values.items():
                if key not in out:
                    out[key] = value
        assert Path(path).read_bytes() == whole and list(mmfeat.open(path)) == list(values), cut


@pytest.mark.parametrize(("path", "options"), [("a.ark", {}), ("a.npz", {}), ("out/", {"format": "npy"})])
def test_no_finished_or_unfinished_work_is_lost(path, options):
    write(path, {"a": reals(2)}, resume=True, **options)
    with mmfeat.Writer(path, resume=True, **options) as out:
        assert list(out) == ["a"]
        out["b"] = reals(3)
    assert list(mmfeat.open(path)) == ["a", "b"]
    out = mmfeat.Writer(path, **options)
    out["c"] = reals(2)
    out.abort()
    with pytest.warns(mmfeat.MmfeatWarning, match="resume=True"), mmfeat.Writer(path, **options) as out:
        assert os.path.exists(path.rstrip("/") + ".old.partial")
        out["a"] = reals(4)
    assert not list(Path().glob("*.partial"))


def test_resume_drops_a_record_that_runs_into_zeros():
    b.write_ark("a.ark.partial", {"a": reals(9), "b": reals(9)})
    Path("a.ark.partial").write_bytes(Path("a.ark.partial").read_bytes()[:-9] + bytes(99))
    with mmfeat.Writer("a.ark", resume=True) as out:
        assert list(out) == ["a"]


def test_resume_after_a_kill_and_not_past_damage():
    for path, options in ("a.ark", {}), ("out/", {"format": "npy"}):
        python(
            f"out = mmfeat.Writer({path!r}, **{options}); out['a'] = out['b'] = np.ones(2); os.kill(os.getpid(), 9)",
            check=False,
        )
        assert not os.path.exists(path)
        with mmfeat.Writer(path, resume=True, **options) as out:
            assert "b" in out and "c" not in out
            out["c"] = reals(2)
        assert list(mmfeat.open(path)) == ["a", "b", "c"]
    damaged = Path("a.ark").read_bytes().replace(b"b \0B", b"b \0\1")
    Path("a.ark.partial").write_bytes(damaged)
    with pytest.raises(mmfeat.FormatError, match="cannot resume"):
        mmfeat.Writer("a.ark", resume=True)
    assert Path("a.ark.partial").read_bytes() == damaged
