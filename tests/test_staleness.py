"""Files that change behind an scp, a sidecar or an open store."""

import os
import pickle
import shutil
from pathlib import Path

import builders as b
import pytest
from builders import python, reals, same, write_ark

import mmfeat
from mmfeat.formats.listing import Listing
from mmfeat.indexing import build, scp

VALUES = {f"u{i}": reals(500, 40, seed=i) for i in range(6)}


@pytest.fixture
def scans(monkeypatch):
    """The files that get scanned."""
    seen, scan_file = [], build.scan_file
    monkeypatch.setattr(
        build,
        "scan_file",
        lambda path, *rest: seen.append(os.path.basename(path)) or scan_file(path, *rest),
    )
    return seen


def keeping_times(path, change):
    status = os.stat(path)
    change()
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("source", ["a.ark", "a.scp", "indexed"])
@pytest.mark.parametrize("order", ["012345"[::-1], "021345", "01"])
@pytest.mark.parametrize("same_time", [False, True])
def test_a_rewritten_archive_never_gives_another_record(source, order, same_time):
    write_ark("a.ark", VALUES, "a.scp")
    name = "a.ark" if source == "a.ark" else "a.scp"
    (mmfeat.index if source == "indexed" else mmfeat.open)(name)
    rewritten = {f"u{i}": VALUES[f"u{i}"] for i in order}
    keeping_times("a.ark" if same_time else "a.scp", lambda: write_ark("a.ark", rewritten))
    store, errors = mmfeat.open(name), 0
    for key in store:
        try:
            assert same(store[key], VALUES[key]) and same(store.batch([key])[0][0], VALUES[key])
        except mmfeat.StaleIndexError as error:
            assert key in str(error) and "a.ark" in str(error)
            errors += 1
    assert errors or source == "a.ark"
    assert list(mmfeat.open("a.ark")) == list(rewritten)


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("lines", [slice(None), slice(1, None)])
def test_a_key_that_ends_another_is_not_mistaken_for_it(monkeypatch, large, lines):
    monkeypatch.setattr(scp, "SMALL_ARCHIVE", 0 if large else 1 << 30)
    write_ark("a.ark", {"11": reals(2, 2), "1": reals(2, 2, seed=1)}, "a.scp")
    Path("a.scp").write_text("".join(Path("a.scp").read_text().splitlines(True)[lines]))
    os.utime("a.scp", (0, 0))
    write_ark("a.ark", {"1": reals(2, 2, seed=1), "11": reals(2, 2)})
    with pytest.raises(mmfeat.StaleIndexError, match="the record there is '11'"):
        mmfeat.open("a.scp")["1"]


def test_scps_that_rename_keys():
    write_ark("a.ark", {"utt1": reals(4, 2), "utt2": reals(5, 2)})
    for line, accepted in {
        "sp0.9-utt1 a.ark:5": True,
        "utt1-reverb a.ark:5": True,
        "segment a.ark:5[0:3]": True,
        "utt10 a.ark:5": False,
        "other a.ark:5": False,
        "utt2 a.ark:5[0:3]": False,
        "utt2-0001 a.ark:5[0:3]": False,
    }.items():
        Path("a.scp").write_text(line)
        key = line.split()[0]
        assert same(mmfeat.index("a.scp", renamed=True)[key], reals(4, 2))
        if accepted:
            assert same(mmfeat.open("a.scp")[key], reals(4, 2)) and same(
                mmfeat.index("a.scp")[key], reals(4, 2)
            )
        else:
            with pytest.raises(mmfeat.StaleIndexError, match="renamed=True"):
                mmfeat.open("a.scp")[key]


def test_saved_shapes_follow_the_archive():
    write_ark("a.ark", {"k": reals(4, 2)}, "a.scp")
    for use in (
        lambda store: store.lengths[0],
        lambda store: len(store["k"]),
        lambda store: store.batch(["k"])[1][0],
    ):
        write_ark("a.ark", {"k": reals(4, 2)})
        mmfeat.index("a.scp")
        keeping_times("a.ark", lambda: write_ark("a.ark", {"k": reals(2, 4)}))
        assert use(mmfeat.open("a.scp")) == 2


def test_an_scp_edited_in_the_middle_with_its_time_kept():
    write_ark("a.ark", {f"k{i:05}": reals(1) for i in range(9000)}, "a.scp")
    mmfeat.open("a.scp")
    keeping_times(
        "a.scp", lambda: Path("a.scp").write_text(Path("a.scp").read_text().replace("k02000", "x02000"))
    )
    assert "x02000" in mmfeat.open("a.scp")


CHANGES = {
    "truncated": "os.truncate(path, 1)",
    "overwritten": "open(path, 'r+b').write(bytes(os.path.getsize(path)))",
    "replaced": "open('new', 'wb').write(bytes(os.path.getsize(path))); os.replace('new', path)",
    "grown": "open(path, 'ab').write(b'more')",
    "deleted": "os.unlink(path)",
    "moved away and truncated": "os.rename(path, 'away'); os.truncate('away', 0)",
}


@pytest.mark.parametrize("change", CHANGES)
def test_changes_under_an_open_store_are_errors_not_signals(change):
    code = """
        import builders, pickle
        for io in "auto", "mmap", "pread":
            for case in builders.CASES:
                path, key = case.write(), next(iter(case.values))
                stores = [mmfeat.open(path, io=io, **case.options)]
                if path == "fm.ark":
                    mmfeat.index(path, scp="fm.scp")
                    stores.append(mmfeat.open("fm.scp", io=io))
                for store in stores:
                    lazy, _ = store.lazy(key), store[key]
                    pickled = pickle.dumps(store)
                exec(sys.argv[1])
                reads = "store[key]", "store[key, 1:]", "lazy[:]", "store.read(key)", "store.batch([key])"
                reads += "list(store.values())", "pickle.loads(pickled)[key]"
                for store in stores:
                    for read in reads:
                        try:
                            eval(read)
                        except mmfeat.Error as error:
                            assert path in str(error), error
                        else:
                            raise AssertionError((path, io, read))
    """
    python(code, CHANGES[change])


def test_harmless_changes_keep_a_store_working():
    write_ark("a.ark", VALUES)
    store = mmfeat.open("a.ark")
    store["u0"]
    os.chmod("a.ark", 0o444)
    os.link("a.ark", "linked")
    assert same(store["u1"], VALUES["u1"]) and same(pickle.loads(pickle.dumps(store))["u2"], VALUES["u2"])


def test_moving_and_copying_keep_the_sidecar_and_touching_costs_one_scan(scans, monkeypatch):
    os.mkdir("old")
    monkeypatch.chdir("old")
    write_ark("a.ark", VALUES, "a.scp")
    monkeypatch.chdir("..")
    for source in "old/a.ark", "old/a.scp", "old":
        mmfeat.index(source)
    assert not any(os.getcwd().encode() in path.read_bytes() for path in Path("old").iterdir())
    os.rename("old", "moved")
    shutil.copytree("moved", "copied")
    scans.clear()
    for source in "moved/a.ark", "moved/a.scp", "moved", "copied/a.ark", "copied/a.scp", "copied":
        assert same(mmfeat.open(source)["u3"], VALUES["u3"])
    assert not scans
    Path("copied/a.ark").touch()
    mmfeat.open("copied/a.ark"), mmfeat.open("copied/a.ark")
    assert scans == ["a.ark"]


def test_a_renamed_file_takes_its_new_key():
    case = b.BY_NAME["images.ft"]
    mmfeat.open(case.write())
    for suffix in "", ".mmidx":
        os.rename(f"images.ft{suffix}", f"faces.ft{suffix}")
    assert list(mmfeat.open("faces.ft")) == ["faces"]


def test_archives_indexed_apart_open_together_without_a_scan(scans):
    for name in "ab":
        write_ark(f"{name}.ark", {f"{name}{i}": reals(5000, 40) for i in range(2)})
        mmfeat.index(f"{name}.ark")
    scans.clear()
    assert same(mmfeat.open("*.ark")["b1"], reals(5000, 40)) and not scans


@pytest.mark.parametrize("rewritten", [lambda old: old[::-1], lambda old: old.replace(b"u", b"v")])
def test_a_file_that_is_rewritten_during_its_scan(monkeypatch, rewritten):
    write_ark("long.ark", {f"u{i}": reals(300, 20) for i in range(9)})
    old, add = Path("long.ark").read_bytes(), Listing.add

    def add_and_rewrite(listing, *arguments):
        add(listing, *arguments)
        with open("long.ark", "r+b") as file:
            file.write(rewritten(old))
        os.utime("long.ark", (1, 1))

    monkeypatch.setattr(Listing, "add", add_and_rewrite)
    with pytest.raises(mmfeat.StaleIndexError, match="has changed"):
        mmfeat.open("long.ark")
