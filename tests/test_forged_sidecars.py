"""A sidecar travels with its corpus, so it may say anything, with checksums that hold."""

import itertools
import json
import os
import shutil
import struct
import zlib
from pathlib import Path

import builders as b
import numpy as np
import pytest
from builders import python, reals, same, write_ark

import mmfeat

ROW = np.dtype(
    [(name, "<i8") for name in ("key_start", "offset", "nbytes", "rows", "cols")]
    + [(name, "<u4") for name in ("file", "codec", "header_crc")]
    + [(name, "<u2") for name in ("key_distance", "key_nbytes")]
)
VALUES = {f"u{i:03}": reals(3, seed=i) for i in range(100)}


def forge(path, change):
    """Let `change(header, sections)` edit a sidecar, by its documented layout, and mend its checksums."""
    data = Path(path).read_bytes()
    (length,) = struct.unpack_from("<I", data, 12)
    header = json.loads(data[20 : 20 + length])
    body = np.frombuffer(bytearray(data[20 + length :][: header["body"]]), "u1")
    sections = {name: body[start : start + size] for name, (start, size) in header["sections"].items()}
    change(header, sections | {"rows": sections["rows"].view(ROW), "files": sections["files"].view("<i8")})
    text = json.dumps(header).encode()
    text += b" " * (-(20 + len(text)) % 64)
    checksums = [zlib.crc32(body[at : at + 16384]) for at in range(0, len(body), 16384)]
    front = data[:12] + struct.pack("<II", len(text), zlib.crc32(text))
    os.unlink(path)
    Path(path).write_bytes(front + text + body.tobytes() + np.array(checksums, "<u4").tobytes())


def test_only_the_caller_allows_commands():
    write_ark("a.ark", VALUES)
    Path("a.scp").write_text("u touch ran; cat a.ark |\n")
    mmfeat.open("a.scp", allow_pipes=True)
    forge("a.scp.mmidx", lambda header, _: header.update(command=None))
    store = mmfeat.open("a.scp")
    for read in (
        lambda: store["u"],
        lambda: store.lengths,
        lambda: store.batch(["u"]),
        lambda: list(store.values()),
    ):
        with pytest.raises(mmfeat.CommandError, match="allow_pipes"):
            read()
    assert mmfeat.verify("a.scp")
    assert not os.path.exists("ran")


def swap_records(header, sections):
    for field in "offset", "header_crc":
        sections["rows"][field][[1, 2]] = sections["rows"][field][[2, 1]]


@pytest.mark.parametrize("sidecar", ["a.ark.mmidx", "a.scp.mmidx", "a.scp.shapes.mmidx"])
@pytest.mark.parametrize(
    "read",
    [
        lambda store: store["u001"],
        lambda store: store.read("u001"),
        lambda store: store.batch(list(VALUES))[0][1],
        lambda store: list(store.values())[1],
    ],
)
def test_no_key_gets_another_keys_record(sidecar, read):
    write_ark("a.ark", VALUES, "a.scp")
    mmfeat.index(source := sidecar[:5])
    forge(sidecar, swap_records)
    with pytest.raises(mmfeat.StaleIndexError, match="u001"):
        read(mmfeat.open(source))


def set_field(section, index, value, field=None):
    def change(header, sections):
        (sections[section] if field is None else sections[section][field])[index] = value

    return change


QUIET_FORGERIES = {
    "swapped records": swap_records,
    "a shorter record": set_field("rows", 1, 2, "rows"),
    "another key": set_field("keys", 0, ord("x")),
    "hidden keys": set_field("slots", slice(None), 0),
    "another dtype": lambda header, _: header["codecs"][0].__setitem__(2, "<i4"),
}


@pytest.mark.parametrize("sidecar", ["a.ark.mmidx", "a.scp.shapes.mmidx"])
@pytest.mark.parametrize("forgery", QUIET_FORGERIES)
def test_verify_holds_a_sidecar_against_a_fresh_scan(sidecar, forgery):
    write_ark("a.ark", VALUES, "a.scp")
    mmfeat.index(source := sidecar[:5])
    forge(sidecar, QUIET_FORGERIES[forgery])
    assert [problem.kind for problem in mmfeat.verify(source)] == ["sidecar"]
    assert mmfeat.verify(source) == []
    assert all(same(mmfeat.open(source)[key], VALUES[key]) for key in ("u000", "u001"))


def impossible_forgeries():
    for field, values in {
        "key_start": [-1, 1 << 40, 3],
        "offset": [-2, -1, 1 << 62],
        "nbytes": [-1, 0, 1 << 62],
        "rows": [-1, 1 << 40, 1 << 62],
        "cols": [-1, 1 << 40],
        "file": [9, 2**32 - 1],
        "codec": [0, 99],
        "key_distance": [65535],
        "key_nbytes": [0, 65535],
    }.items():
        yield from (set_field("rows", 5, value, field) for value in values)
    yield from (set_field("slots", slice(None), value) for value in (1, 255))
    yield set_field("keys", slice(None), 0)
    yield from (set_field("files", place, value) for place in range(4, 11) for value in (-7, 1 << 50))
    for name in (
        "sections",
        "body",
        "base",
        "codecs",
        "inputs",
        "resolved",
        "damage",
        "skipped",
        "command",
        "key_bytes",
    ):
        for value in None, -1, 1 << 70, "x", [[9, 9]], [9], {"rows": [0, 1]}:
            yield lambda header, _, name=name, value=value: header.update({name: value})
    for place, values in enumerate([["x"], [3], ["O", "x", "[", ""], [0, 1 << 40], [0, 7, 99], [[5], [-1]]]):
        for value in values:
            yield lambda header, _, place=place, value=value: header["codecs"][0].__setitem__(place, value)


def read_every_forgery(count, step):
    few = [b.compressed_record(1, 20, 3, seed) for seed in range(7)]
    made = {f"u{i:05}": few[i % 7] for i in range(count)}
    write_ark("a.ark", {key: pair[0] for key, pair in made.items()})
    mmfeat.index("a.ark")
    shutil.copy("a.ark.mmidx", "sound")
    keys = list(made)[:70]
    for number, forgery in enumerate(itertools.islice(impossible_forgeries(), None, None, step)):
        for read in lambda store: store["u00005"], lambda store: store.batch(keys)[0][5]:
            for sidecar in Path().glob("*.mmidx"):
                sidecar.unlink()
            shutil.copy("sound", "a.ark.mmidx")
            forge("a.ark.mmidx", forgery)
            try:
                value = read(mmfeat.open("a.ark"))
            except mmfeat.Error:
                continue
            assert same(value, made["u00005"][1]), number


@pytest.mark.parametrize(("count", "step"), [(100, 1), (14_000, 4)], ids=["read whole", "mapped"])
def test_impossible_fields_give_the_right_value_or_our_error(count, step):
    python(f"import test_forged_sidecars as tests; tests.read_every_forgery({count}, {step})")


def test_a_reader_never_replaces_a_fresh_sidecar(monkeypatch):
    # A file that was changed within the last tick has no stamp to save.
    monkeypatch.setattr("mmfeat.storage.version._CLOCK_TICK_NS", -1)
    os.mkdir("old")
    monkeypatch.chdir("old")
    write_ark("a.ark", {f"u{i}": reals(2) for i in range(9000)}, "a.scp")
    Path("a.scp").write_text(Path("a.scp").read_text().replace(" ", " " * 500))
    mmfeat.open("a.scp")
    monkeypatch.chdir(shutil.copytree(".", "../copied"))
    with open("a.scp.mmidx", "rb") as held:
        store = mmfeat.open("a.scp")
        store.lengths, store.prefix("u1"), mmfeat.index("a.scp"), mmfeat.verify("a.scp")
        mmfeat.open("a.scp", renamed=True).lengths, mmfeat.open("scp:a.scp")
        assert os.path.samestat(os.fstat(held.fileno()), os.stat("a.scp.mmidx"))
    assert {f"a.scp.{tag}.mmidx" for tag in ("shapes", "order", "stamps")} < set(os.listdir())
    os.unlink("a.ark")
    assert mmfeat.open("a.scp").index.table.header.resolved
