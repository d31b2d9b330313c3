"""Sidecars are caches: whatever happens to one, reads are right."""

import errno
import json
import os
import shutil
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from builders import python, reals, same, write_ark

import mmfeat
from mmfeat.indexing import sidecar

VALUES = {f"u{i}": reals(2 + i, 2) for i in range(3)}


def assert_right(store, values):
    assert all(same(store[key], value) for key, value in list(values.items())[:: max(1, len(values) // 5)])
    assert "absent" not in store and list(store) == list(values)
    assert store.lengths.tolist() == list(map(len, values.values()))


def replace(path, data):
    os.unlink(path)
    Path(path).write_bytes(data)


@pytest.mark.parametrize("source", ["a.ark", "a.scp"])
def test_any_byte_flipped_or_cut(source):
    write_ark("a.ark", VALUES, "a.scp")
    mmfeat.index(source)
    good = Path(source + ".mmidx").read_bytes()
    for at in range(len(good)):
        for damaged in good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :], good[:at]:
            replace(source + ".mmidx", damaged)
            if at % 40 == 1:
                assert [problem.kind for problem in mmfeat.verify(source)] == ["sidecar"]
                assert not mmfeat.verify(source)
                replace(source + ".mmidx", damaged)
            assert_right(mmfeat.open(source), VALUES)


def test_damage_in_a_mapped_sidecar_is_found_when_touched():
    values = {f"u{i}": np.full(1 + i % 3, i, "f4") for i in range(30_000)}
    write_ark("a.ark", values)
    mmfeat.index("a.ark")
    good = Path("a.ark.mmidx").read_bytes()
    table = mmfeat.open("a.ark").index.table
    assert table.sidecar.is_mapped and not table.is_sound
    row, slot = (
        table.sidecar.start("rows") + 56 * 12_000,
        table.sidecar.start("slots") + 4 * int(np.flatnonzero(table.slots == 12_001)[0]),
    )
    for at in *range(row, row + 56, 4), slot, good.index(b"u12000\0"), len(good) - 1, len(good) // 2:
        for use in (
            lambda store: same(store["u12000"], values["u12000"]),
            lambda store: store.lengths[12_000] == 1,
        ):
            replace("a.ark.mmidx", good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :])
            assert use(mmfeat.open("a.ark"))
    replace("a.ark.mmidx", good[:row] + b"?" + good[row + 1 :])
    assert [problem.kind for problem in mmfeat.verify("a.ark")] == ["sidecar"]
    python(
        "store = mmfeat.open('a.ark'); store.lengths; os.truncate('a.ark.mmidx', 0); assert store['u29999'][0] == 29999"
    )


def test_another_files_or_versions_sidecar():
    write_ark("a.ark", VALUES)
    write_ark("b.ark", {key.upper(): value for key, value in VALUES.items()})
    shutil.copystat("a.ark", "b.ark")
    mmfeat.index("b.ark")
    shutil.copy("b.ark.mmidx", "a.ark.mmidx")
    assert_right(mmfeat.open("a.ark"), VALUES)
    good = Path("a.ark.mmidx").read_bytes()
    replace("a.ark.mmidx", good[:8] + struct.pack("<I", 99) + good[12:])
    assert not mmfeat.verify("a.ark")
    assert_right(mmfeat.open("a.ark"), VALUES)
    assert Path("a.ark.mmidx").read_bytes()[:12] == good[:12]


def test_the_documented_layout_is_enough_to_read_one():
    write_ark("a.ark", VALUES)
    mmfeat.index("a.ark")
    data = Path("a.ark.mmidx").read_bytes()
    magic, version, length, checksum = struct.unpack_from("<8sIII", data)
    assert (magic, version, checksum) == (b"MMFEATIX", 2, zlib.crc32(data[20 : 20 + length]))
    header = json.loads(data[20 : 20 + length])
    body = data[20 + length :][: header["body"]]
    assert struct.unpack("<I", data[-4:]) == (zlib.crc32(body),)
    section = {name: body[start : start + size] for name, (start, size) in header["sections"].items()}
    rows = list(struct.iter_unpack("<5q3I2H", section["rows"]))
    slot = zlib.crc32(b"u1") >> 32 - (3 * len(rows)).bit_length()
    probed = (rows[number - 1] for number in np.frombuffer(section["slots"], "<u4")[slot:])
    row = next(row for row in probed if section["keys"][row[0] : row[0] + row[9]] == b"u1")
    _, _, dtype, head, _, _ = header["codecs"][row[6] - 1]
    assert same(
        np.fromfile("a.ark", dtype, row[3] * row[4], offset=row[1] + head).reshape(row[3:5]), VALUES["u1"]
    )


@pytest.mark.parametrize("code", [errno.EROFS, errno.ENOSPC])
def test_unwritable_places(monkeypatch, tmp_path, code):
    write_ark("a.ark", VALUES)
    refused, rename = [str(tmp_path)], os.link

    def failing(old, new):
        if os.path.dirname(new) in refused or "everywhere" in refused:
            raise OSError(code, os.strerror(code))
        rename(old, new)

    for name in "link", "rename", "replace":
        monkeypatch.setattr(os, name, failing)
    assert_right(mmfeat.open("a.ark"), VALUES)
    assert os.listdir() == ["a.ark"] and mmfeat.open("a.ark").index.sidecar_was == "fresh"
    refused.append("everywhere")
    os.utime("a.ark", (1, 1))
    with pytest.warns(mmfeat.MmfeatWarning, match="MMFEAT_INDEX_DIR"):
        assert_right(mmfeat.open("a.ark"), VALUES)


def test_a_write_that_fails_part_way():
    write_ark("a.ark", VALUES)
    code = """
        import resource
        sys.dont_write_bytecode = True  # Or an import leaves a cut .pyc file, which breaks later processes.
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        assert len(mmfeat.open("a.ark")["u2"]) == 4
    """
    assert "no sidecar could be saved" in python(code).stderr and os.listdir() == ["a.ark"]


def test_index_dir_and_permissions(tmp_path_factory):
    write_ark("a.ark", VALUES)
    os.chmod("a.ark", 0o600)
    folder = tmp_path_factory.mktemp("elsewhere") / "new"
    mmfeat.index("a.ark", index_dir=folder)
    (made,) = folder.iterdir()
    assert os.listdir() == ["a.ark"] and made.stat().st_mode & 0o777 == 0o600


def test_many_builders_at_once_and_one_killed():
    values = {f"u{i}": np.full(2, i, "f4") for i in range(40_000)}
    write_ark("a.ark", values, "a.scp")
    killed = python("os.link = lambda *_: os.kill(os.getpid(), 9); mmfeat.open('a.ark')", check=False)
    assert killed.returncode == -9 and not os.path.exists("a.ark.mmidx")
    code = "import mmfeat; assert mmfeat.open('a.ark')['u39999'][0] == mmfeat.open('a.scp')['u39999'][0] == 39999"
    builders = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(8)]
    assert [builder.wait() for builder in builders] == [0] * 8
    sidecar.load("a.ark.mmidx", may_map=True).check_all()
    assert_right(mmfeat.open("."), values)


def test_no_file_is_tried_in_a_read_only_folder(monkeypatch, tmp_path):
    write_ark("a.ark", VALUES)
    monkeypatch.setattr(os, "access", lambda folder, mode, **_: folder != str(tmp_path))
    assert_right(mmfeat.open("a.ark"), VALUES)
    assert os.listdir() == ["a.ark"] and mmfeat.open("a.ark").index.sidecar_was == "fresh"
