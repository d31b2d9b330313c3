"""Judging an scp's lines: renamed keys are served, and stale lines never are."""

import os
from pathlib import Path

import builders as b
import numpy as np
import pytest
from builders import reals, same, write_ark
from hypothesis import given
from hypothesis import strategies as st

import mmfeat
import mmfeat.kaldiio as kaldiio
from mmfeat.indexing import scp

KEYS = [f"{i}0-utt" for i in range(30, 54)]
UNLIKE = {key: reals(40 + 3 * i, 2) for i, key in enumerate(KEYS)}
ALIKE = {key: reals(40, 2, seed=i) for i, key in enumerate(KEYS)}


def make(values, rename, suffix="", newer=False):
    """An archive and an scp that renames its records. Gives each new key's value."""
    write_ark("a.ark", values, "a.scp")
    locations = dict(line.split() for line in Path("a.scp").read_text().splitlines())
    lines = {new: old for i, old in enumerate(KEYS) for new in rename.format(key=old, i=i).split()}
    Path("a.scp").write_text("".join(f"{new} {locations[old]}{suffix}\n" for new, old in lines.items()))
    set_order(newer)
    return {new: values[old][: 10 if suffix else None] for new, old in lines.items()}


def set_order(archive_is_newer):
    os.utime("a.scp", (2000, 2000))
    os.utime("a.ark", (3000, 3000) if archive_is_newer else (1000, 1000))


def assert_served(expected):
    for store in mmfeat.open("a.scp"), mmfeat.index("a.scp"), mmfeat.open("a.scp"):
        assert all(same(store[key], value) for key, value in expected.items())
        assert same(store.batch(list(expected), frames=10)[0], [value[:10] for value in expected.values()])
    assert all(same(value, expected[key]) for key, value in mmfeat.stream("scp:a.scp"))
    assert mmfeat.verify("a.scp") == []


AFFIXES = [
    "sp0.9-{key}",
    "1{key}",
    "{key}1",
    "{key}-reverb",
    "spk{i}-{key}-0001 spk{i}-{key}-0002",
    "{key} rev1-{key}",
]


@pytest.mark.parametrize("newer", [False, True], ids=["made by a script", "then copied"])
@pytest.mark.parametrize("suffix", ["", "[0:9]"])
@pytest.mark.parametrize("values", [UNLIKE, ALIKE], ids=["unlike", "alike"])
@pytest.mark.parametrize("rename", AFFIXES)
def test_keys_built_on_the_stored_ones(rename, values, suffix, newer):
    assert_served(make(values, rename, suffix, newer))


def test_a_prefix_taken_away():
    write_ark("a.ark", {f"sp-{key}": value for key, value in ALIKE.items()}, "a.scp")
    Path("a.scp").write_text(Path("a.scp").read_text().replace("sp-", ""))
    assert_served(ALIKE)


def test_a_suffix_over_an_archive_that_holds_both():
    both = ALIKE | {f"{key}-reverb": value + 1 for key, value in ALIKE.items()}
    assert_served(make(both, "{key}-reverb"))
    set_order(archive_is_newer=True)
    with pytest.raises(mmfeat.StaleIndexError, match="renamed=True"):
        mmfeat.open("a.scp")["300-utt-reverb"]


@pytest.mark.parametrize(
    ("values", "suffix", "newer"), [(UNLIKE, "", False), (UNLIKE, "", True), (ALIKE, "[0:9]", False)]
)
def test_unrelated_keys_that_the_evidence_supports(values, suffix, newer):
    assert_served(make(values, "anonymous{i}", suffix, newer))


def test_the_size_of_the_last_record_is_no_evidence():
    make(ALIKE | {KEYS[-1]: reals(7, 2)}, "anonymous{i}")
    with pytest.raises(mmfeat.StaleIndexError, match="renamed=True"):
        mmfeat.open("a.scp")["anonymous3"]


@pytest.mark.parametrize(("suffix", "newer"), [("", False), ("", True), ("[0:9]", True)])
def test_unrelated_keys_over_records_of_one_size_need_the_option(suffix, newer):
    expected = make(ALIKE, "anonymous{i}", suffix, newer)
    with pytest.raises(mmfeat.StaleIndexError, match="renamed=True"):
        mmfeat.open("a.scp")["anonymous3"]
    for table in mmfeat.open("a.scp", renamed=True), kaldiio.load_scp("a.scp", renamed=True):
        assert same(table["anonymous3"], expected["anonymous3"])


@given(
    st.sampled_from(["{key}", *AFFIXES]),
    st.sampled_from(["", "[0:9]"]),
    st.booleans(),
    st.permutations(KEYS),
    st.booleans(),
)
def test_a_reordered_archive_never_gives_another_record(rename, suffix, alike, order, newer):
    values = ALIKE if alike else UNLIKE
    for sidecar in Path().glob("*.mmidx"):
        sidecar.unlink()
    expected = make(values, rename, suffix)
    write_ark("a.ark", {key: values[key] for key in order})
    set_order(newer)
    store = mmfeat.open("a.scp")
    for key, value in expected.items():
        try:
            found = store[key]
        except mmfeat.StaleIndexError:
            continue
        assert same(found, value)


def test_one_offset_that_starts_no_record_discredits_a_renaming():
    make(UNLIKE, "anonymous{i}")
    Path("a.scp").write_text(Path("a.scp").read_text() + "extra a.ark:77\n")
    with pytest.raises(mmfeat.StaleIndexError, match="'anonymous0' should be at byte 8"):
        mmfeat.open("a.scp")["anonymous0"]


@pytest.mark.parametrize(("stored", "key"), [("11", "1"), ("xa", "a")])
def test_a_key_that_ends_the_stored_one_in_a_large_old_archive(monkeypatch, stored, key):
    monkeypatch.setattr(scp, "SMALL_ARCHIVE", 0)
    write_ark("a.ark", {stored: reals(2, 2)})
    Path("a.scp").write_text(f"{key} a.ark:3\n")
    set_order(archive_is_newer=False)
    assert [problem.key for problem in mmfeat.verify("a.scp")] == [key]
    if key.isdigit():
        with pytest.raises(mmfeat.StaleIndexError):
            mmfeat.open("a.scp")[key]


def test_a_stale_line_among_many_embeddings():
    values = {f"{i}": np.full(3, i, "f4") for i in range(100, 200)}
    write_ark("a.ark", values, "a.scp")
    Path("a.scp").write_text(
        Path("a.scp").read_text().replace("150 ", "50 ", 1).replace("a.ark:1", "a.ark:01")
    )
    write_ark("a.ark", values | {"50": np.zeros(3, "f4")})
    store = mmfeat.open("a.scp")
    with pytest.raises(mmfeat.StaleIndexError, match="'50'"):
        store.batch(list(store)[::2])


@pytest.fixture
def partly_readable():
    write_ark("a.ark", {"a": reals(3, 2), "ragged": b" [\n 1 2\n 3 ]\n", "b": reals(4, 2)}, "a.scp")
    Path("a.scp").write_text(Path("a.scp").read_text() + "gone gone.ark:5\nstale a.ark:9\n")


@pytest.mark.parametrize(
    "read",
    [
        lambda: mmfeat.open("scp,p:a.scp").items(),
        lambda: mmfeat.stream("scp,p:a.scp"),
        lambda: mmfeat.stream("scp,p:cat a.scp |"),
        lambda: kaldiio.ReadHelper("scp,p:a.scp"),
    ],
)
def test_a_permissive_scp_skips_and_counts(partly_readable, read):
    with pytest.warns(mmfeat.MmfeatWarning, match="3 of 5 lines were skipped.*'ragged'"):
        assert [key for key, _ in read()] == ["a", "b"]


def test_only_the_permissive_input_is_forgiven(partly_readable):
    Path("b.scp").write_text("other gone.ark:5\n")
    Path("cut.ark").write_bytes(b"c " + b.kaldi_record(reals(2)) + b"d \0BFV")
    with pytest.raises(mmfeat.MissingFileError):
        mmfeat.open(["scp,p:a.scp", "b.scp"])
    with pytest.raises(mmfeat.MissingFileError):
        mmfeat.open("scp,p,np:a.scp")["gone"]
    with pytest.raises(mmfeat.FormatError, match=r"cut\.ark"):
        mmfeat.open(["ark,p:a.ark", "cut.ark"])
    for read in lambda: mmfeat.open("ark,p:cut.ark"), lambda: dict(mmfeat.stream("ark,p:cut.ark")):
        with pytest.warns(mmfeat.MmfeatWarning, match="only the 1 records"):
            assert list(read()) == ["c"]


def test_a_ranged_key_with_another_records_number_is_stale():
    values = {key: reals(4, 3, seed=int(key)) for key in ("11", "12", "13")}
    write_ark("a.ark", values, "a.scp")
    write_ark("a.ark", {key: values[key] for key in ("13", "11", "12")})
    os.utime("a.ark", (1, 1))
    Path("parts.scp").write_text(
        "".join(f"sp{line}[0:1]\n" for line in Path("a.scp").read_text().splitlines())
    )
    with pytest.raises(mmfeat.StaleIndexError):
        mmfeat.open("parts.scp")["sp11"]


@pytest.mark.parametrize("key", ["rec3", "rec3-000"])
def test_a_ranged_line_into_a_job_that_now_holds_another_recording_is_stale(key):
    write_ark("a.ark", {"rec2": reals(60, 2)})
    Path("a.scp").write_text(f"{key} a.ark:5[0:9]\n")
    set_order(archive_is_newer=False)
    with pytest.raises(mmfeat.StaleIndexError, match="'rec2'"):
        mmfeat.open("a.scp")[key]


def test_a_lone_longer_key_among_unchanged_ones_is_no_renaming():
    values = {f"utt{i}": reals(3, 2, seed=i) for i in (1, 10, 2, 3)}
    write_ark("a.ark", values, "a.scp")
    write_ark("a.ark", {f"utt{i}": values[f"utt{i}"] for i in (10, 1, 2, 3)})
    Path("a.scp").write_text(Path("a.scp").read_text().partition("\n")[2])
    set_order(archive_is_newer=False)
    with pytest.raises(mmfeat.StaleIndexError):
        mmfeat.open("a.scp")["utt10"]


def test_vectors_that_differ_from_the_one_read_before():
    vectors = {"a": reals(3), "b": reals(3, seed=1), "c": reals(4), "d": reals(3).astype("f8"), "e": reals(3)}
    write_ark("a.ark", vectors, "a.scp")
    store = mmfeat.open("a.scp")
    for key, vector in vectors.items():
        assert store.read(key).tolist() == vector.tolist() and store[key].dtype == vector.dtype
