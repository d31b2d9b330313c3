"""The paths that take many records at once, against what one at a time gives."""

import io
import os
import zlib
from pathlib import Path

import builders as b
import numpy as np
import pytest
from builders import reals, same, write_ark
from hypothesis import given
from hypothesis import strategies as st

import mmfeat
import mmfeat.kaldiio
from mmfeat.formats.kaldi import runs
from mmfeat.formats.strings import Strings


@given(st.integers(0, 700), st.integers(1, 120), st.integers(0, 30), st.integers(0, 99))
def test_strings_agree_with_zlib(count, shortest, spread, seed):
    random = np.random.default_rng(seed)
    data = random.integers(1, 256, 2000, np.uint8).tobytes()
    starts, sizes = random.integers(0, 1800, count), random.integers(shortest, shortest + spread + 1, count)
    pieces = [data[start : start + size] for start, size in zip(starts, sizes, strict=True)]
    strings = Strings(data, starts, sizes)
    assert strings.checksums().tolist() == list(map(zlib.crc32, pieces))
    assert strings.packed() == b"".join(piece + b"\0" for piece in pieces)


def scanned(data, **options):
    """The keys and the table's rows, or the error."""
    Path("a.ark").write_bytes(data)
    Path("a.ark.mmidx").unlink(missing_ok=True)
    try:
        store = mmfeat.open("a.ark", duplicates="first", **options)
    except mmfeat.FormatError as error:
        return str(error)
    return list(store), store.index.table.rows.tobytes()


KEYS = {"even": "k{:05}".format, "growing": "k{}".format, "ragged": lambda i: f"é{'x' * (i % 7)}{i}"}
RECORDS = {
    "vectors": lambda i: b.kaldi_record(reals(3, seed=i)),
    "compressed": lambda i: b.compressed_record(1, 2 + (i > 400), 2, i)[0],
    "any shape": lambda i: b.kaldi_record(reals(1 + i % 5, 2)),
    "words": lambda i: b"w %d\r\n" % i if i % 9 else b"\n",
    "numbers": lambda i: b"%d \n" % i,
}


@pytest.mark.parametrize("io_", ["mmap", "pread"])
@pytest.mark.parametrize("record", RECORDS)
@pytest.mark.parametrize("key", KEYS)
def test_runs_list_what_the_parser_lists(key, record, io_, monkeypatch):
    whole = b.ark({KEYS[key](i): RECORDS[record](i + 1) for i in range(700)})
    random, variants = np.random.default_rng(0), [whole, whole[:-3]]
    for at, byte in zip(random.integers(len(whole) // 5, len(whole), 12), b" \0\n\t\xef[" * 2, strict=True):
        variants.append(whole[:at] + bytes([byte]) + whole[at + 1 :])
    quickly = [scanned(data, io=io_) for data in variants]
    assert len(quickly[0][0]) == 700
    monkeypatch.setattr(runs, "can_run", lambda codec: False)
    assert quickly == [scanned(data, io=io_) for data in variants]


LARGE = {
    f"u{i}": reals(rows, 40, seed=i) for i, rows in enumerate([900, 300, 2000, 3, 250, 251, 0, 900, 900])
}


@pytest.mark.parametrize("source", ["file", "command", "bytes"])
def test_large_records_stream_into_arrays_of_their_own(source):
    def streamed():
        sources = {
            "file": "a.ark",
            "command": "ark:cat a.ark |",
            "bytes": io.BytesIO(Path("a.ark").read_bytes()),
        }
        return mmfeat.stream(sources[source])

    write_ark("a.ark", LARGE)
    found = dict(streamed())
    assert list(found) == list(LARGE) and all(map(same, found.values(), LARGE.values()))
    assert all(each.flags.writeable and each.flags.aligned for each in found.values())
    os.truncate("a.ark", os.path.getsize("a.ark") - 5)
    with pytest.raises(mmfeat.FormatError, match=r"'u8' at byte \d+ needs 144015 bytes, 144010 remain"):
        dict(streamed())


@pytest.mark.parametrize("kind", ["vectors", "matrices"])
def test_statistics_and_problems_of_many_small_records(kind):
    values = {f"u{i}": reals(*((1 + i % 4,) if kind == "matrices" else ()), 6, seed=i) for i in range(900)}
    speakers = {key: f"s{i // 70 % 3}" for i, key in enumerate(values)}
    write_ark("a.ark", values)
    for speaker, stats in mmfeat.stats("a.ark", by=speakers).items():
        rows = np.vstack([value for key, value in values.items() if speakers[key] == speaker]).astype("f8")
        assert stats.count == len(rows) and np.allclose([stats.mean, stats.std], [rows.mean(0), rows.std(0)])
    assert not mmfeat.verify("a.ark")
    values["u500"].flat[-1] = np.nan
    write_ark("b.ark", values | {"u800": reals(2, 5)} if kind == "matrices" else values)
    expected = [("nonfinite", "u500")] + [("width", "u800")] * (kind == "matrices")
    assert [problem[:2] for problem in mmfeat.verify("b.ark")] == expected
    with pytest.raises(mmfeat.FormatError, match="'u500' holds NaN"):
        mmfeat.stats("b.ark")


def test_large_waves_stream_with_their_rates_and_a_cut_one_is_named():
    samples = np.arange(60_000).astype("i2")
    waves = {
        "a": (8000, samples),
        "b": (16000, samples[1:]),
        "c": (8000, samples.reshape(-1, 2)),
        "d": (44100, samples),
    }
    waves |= {"e": (22050, samples[::-1])}
    with mmfeat.Writer("w.ark") as writer:
        for key, (rate, value) in waves.items():
            writer.write(key, value, rate=rate)
    found = dict(mmfeat.kaldiio.load_ark("w.ark"))
    assert [(key, rate) for key, (rate, _) in found.items()] == [
        (key, rate) for key, (rate, _) in waves.items()
    ]
    assert all(np.array_equal(found[key][1], value) for key, (_, value) in waves.items())
    with open("w.ark", "rb") as file, pytest.raises(mmfeat.FormatError, match=r"'e'.*truncated"):
        list(mmfeat.stream(io.BytesIO(file.read()[:-10])))


def test_a_generator_may_fill_one_buffer_again_and_again():
    def values():
        buffer = np.empty(2, "f4")
        for number in range(3):
            buffer[:] = number
            yield buffer

    with mmfeat.Writer("a.ark") as writer:
        writer.write_many(["a", "b", "c"], values())
        with pytest.raises(mmfeat.UsageError, match="no order"):
            writer.write_many({"d", "e"}, reals(2, 2))
    assert [value.tolist() for value in mmfeat.open("a.ark").values()] == [[0, 0], [1, 1], [2, 2]]
