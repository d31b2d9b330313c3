"""`batch`, on one thread and on several."""

import os
from pathlib import Path

import builders as b
import numpy as np
import pytest
from builders import reals, same, write_ark
from hypothesis import given
from hypothesis import strategies as st

import mmfeat


@pytest.fixture(params=["one thread", "threads"], autouse=True)
def route(request, monkeypatch):
    monkeypatch.setattr("mmfeat.batch._BYTES_PER_THREAD", 1 if request.param == "threads" else 1 << 40)
    monkeypatch.setattr("mmfeat.batch._BYTES_PER_RECORD", 0)
    mmfeat.set_threads(3)
    yield
    mmfeat.set_threads(None)


@pytest.fixture(params=["*.ark", "*.scp"])
def mixed(request):
    values = {
        "fm": reals(30, 19),
        "dm": reals(4, 19).astype("f8"),
        "text": np.round(reals(7, 19) * 8) / 8,  # Their digits mean the same as floats and as doubles.
        "empty": np.zeros((0, 0), "f4"),
    }
    write_ark("a.ark", values | {"text": b.text_record(values["text"])}, "a.scp")
    made = {f"cm{form}-{rows}": b.compressed_record(form, rows, 19) for form in (1, 2, 3) for rows in (3, 41)}
    write_ark("b.ark", {key: pair[0] for key, pair in made.items()}, "b.scp")
    return mmfeat.open(request.param), values | {key: pair[1] for key, pair in made.items()}


@given(st.data())
def test_any_mix_padded_or_cropped(mixed, data):
    store, values = mixed
    keys = [*data.draw(st.lists(st.sampled_from(sorted(values)), max_size=8)), "cm1-3"]
    starts = [data.draw(st.integers(0, len(values[key]))) for key in keys]
    frames, dtype = (
        data.draw(st.none() | st.integers(0, 45)),
        data.draw(st.sampled_from([None, "f4", "f2", "f8"])),
    )
    batch, lengths = store.batch(keys, starts, frames, pad=-1, dtype=dtype)
    parts = [values[key][start:][:frames] for key, start in zip(keys, starts, strict=True)]
    expected = np.full(
        (len(keys), max(map(len, parts)) if frames is None else frames, 19),
        -1,
        dtype or ("f8" if "dm" in keys else "f4"),
    )
    for row, part in zip(expected, parts, strict=True):
        row[: len(part)] = part.reshape(-1, 19)
    assert same(batch, expected) and lengths.tolist() == list(map(len, parts))
    assert batch.flags.writeable and batch.flags.aligned


def test_out_is_filled_or_left_alone(mixed):
    store, values = mixed
    write_ark("c.ark", {"wide": reals(3, 20), "vector": reals(19)}, "c.scp")
    store = mmfeat.open("*.scp")
    out = np.full((2, 50, 19), 7, "f4")
    for keys, options, message in (
        (["fm", "absent"], {}, "absent"),
        (["fm", "wide"], {}, r"'wide' has the shape \(3, 20\)"),
        (["fm", "vector"], {}, "'vector' has the shape"),
        (["fm", "cm1-3"], {"starts": [0, 4]}, "cannot start at row 4"),
        (["fm", "cm1-3"], {"starts": [-1, 0]}, "cannot start"),
        (["fm", "cm1-3"], {"starts": [0]}, "one for each"),
        (["fm", "cm1-3"], {"frames": 10}, r"\(2, 10, 19\) is needed"),
        (["fm", "cm1-3"], {"dtype": "f8"}, "float64"),
        (["fm", "cm1-3"], {"pad": "x"}, "pad="),
        (["fm", "cm1-3"], {"out": out[:, ::-1]}, "C order"),
        (["fm", "cm1-3"], {"out": out.view("i4")}, "without loss"),
        ("fm", {}, "list of keys"),
    ):
        with pytest.raises(mmfeat.Error, match=message):
            store.batch(keys, **{"out": out} | options)
    assert (out == 7).all()
    assert store.batch(["fm", "cm1-3"], out=out)[0] is out
    assert same(out[1, :3], values["cm1-3"]) and not out[1, 3:].any()


@pytest.mark.parametrize("pad", [0, 0.0, -0.0, 1e-45, 256, np.nan])
@pytest.mark.parametrize("dtype", ["<f4", ">f8"])
@pytest.mark.parametrize("inner", [(), (3,), (2, 3)])
def test_padding_has_the_very_bits_asked_for(pad, dtype, inner):
    np.savez("a.npz", long=np.ones((4, *inner), "f4"), short=np.ones((1, *inner), "f4"))
    expected = np.ones((2, 4, *inner), dtype)
    expected[1, 1:] = pad
    out = np.full_like(expected, 7)
    mmfeat.open("a.npz").batch(["long", "short"], pad=pad, out=out)
    assert out.tobytes() == expected.tobytes()


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize("change", ["rewritten", "cut"])
def test_embeddings_from_many_archives_of_which_one_then_changes(is_slow, indexed, change):
    def write(job, shift=0):
        vectors = {f"job{job:02}-{i:02}": np.full(900, 100 * job + i + shift, "f4") for i in range(40)}
        write_ark(f"{job:02}.ark", vectors, f"{job:02}.part")

    for job in range(12):
        write(job)
    Path("all.scp").write_text("".join(path.read_text() for path in sorted(Path().glob("*.part"))))
    store = (mmfeat.index if indexed else mmfeat.open)("all.scp")
    wanted = [(job, i) for i in (35, 5, 20) for job in range(12)]
    keys = [f"job{job:02}-{i:02}" for job, i in wanted]
    assert ([100 * job + i for job, i in wanted] == store.batch(keys)[0].T).all()
    write(7, shift=0.5) if change == "rewritten" else os.truncate("07.ark", 50_000)
    with pytest.raises(mmfeat.StaleIndexError, match=r"07\.ark"):
        store.batch(keys)


def test_out_may_be_a_subclass(mixed):
    (store, values), out = mixed, np.ma.ones((2, 41, 19), "f4")
    assert store.batch(["cm1-3", "cm1-41"], out=out)[0] is out
    assert same(out.data[0, :3], values["cm1-3"]) and not out[0, 3:].any()
    assert same(store.read("cm2-41", out=out[1]).data, values["cm2-41"])


def test_vectors_and_scalars():
    write_ark("v.ark", {"a": reals(5), "b": reals(3), "i": np.array([4, 5], "i4")})
    store = mmfeat.open("v.ark")
    assert same(store.batch(["b", "a"], starts=1)[0], np.stack([np.pad(reals(3), (0, 2)), reals(5)])[:, 1:])
    assert same(store.batch(["i"], frames=3, pad=-100)[0], np.array([[4, 5, -100]], "i4"))
    with pytest.raises(mmfeat.UsageError, match="pad="):
        store.batch(["i"], pad=0.5)
    write_ark("n.txt", {"a": b"3\n", "b": b"4\n"})
    assert mmfeat.open("n.txt").batch(["b", "a"])[0].tolist() == [4, 3]


def test_normalized_batches_leave_the_padding(mixed):
    store, _ = mixed
    normalized = store.normalized(mmfeat.stats(store), variance=True)
    data, _ = normalized.batch(["cm1-41", "text"], starts=2, pad=9)
    assert (
        same(data[0], normalized["cm1-41", 2:])
        and same(data[1, :5], normalized["text"][2:])
        and (data[1, 5:] == 9).all()
    )


def test_a_rewritten_record_is_noticed(mixed):
    write_ark("big.ark", {f"k{i:03}": reals(100, 19) for i in range(100)})
    store, status = mmfeat.open("big.ark"), os.stat("big.ark")
    with open("big.ark", "r+b") as file:
        file.seek(store.info("k020").offset - 2)
        file.write(b"X")
    os.utime("big.ark", ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(mmfeat.StaleIndexError, match="k020"):
        store.batch(["k001", "k020"])
    assert "k02X" in mmfeat.open("big.ark")
