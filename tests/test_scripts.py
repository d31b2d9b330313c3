"""The script files of HTK and CNTK."""

import os
from pathlib import Path

import builders as b
import pytest
from builders import reals, same

import mmfeat

MATRIX = reals(20, 3)


@pytest.fixture(autouse=True)
def features(isolated):
    for folder in "corpus/my feats", "corpus/lang=en":
        os.makedirs(folder)
    for path in "corpus/a.mfc", "corpus/my feats/b.1.fbk", "corpus/lang=en/c.mfc":
        Path(path).write_bytes(b.htk(MATRIX)[0])


@pytest.mark.parametrize("name", ["corpus/train.scp", "corpus/train.txt"])
@pytest.mark.parametrize(
    ("line", "key", "rows"),
    [
        ("corpus/a.mfc", "a", slice(None)),
        ("corpus/my feats/b.1.fbk", "b.1", slice(None)),
        ('"corpus/my feats/b.1.fbk"', "b.1", slice(None)),
        ("corpus/lang=en/c.mfc", "c", slice(None)),
        ("x.mfc=corpus/a.mfc", "x", slice(None)),
        ("sp0.9-x=corpus/a.mfc[3,7]", "sp0.9-x", slice(3, 8)),
        ("An4/71/x.mfc=.../my feats/b.1.fbk[0,0]", "An4/71/x", slice(1)),
        ("x.mfc=...\\a.mfc[19,19]", "x", slice(19, 20)),
    ],
)
def test_lines(name, line, key, rows):
    Path(name).write_text(f"\ufeff{line} \r\n\r\nlast=.../a.mfc[1,2]")
    store = mmfeat.open(name)
    assert list(store) == [key, "last"]
    assert store.lengths.tolist() == [len(MATRIX[rows]), 2]
    assert same(store[key], MATRIX[rows])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("x=a.mfc[5,2]", "runs backward"),
        ("x=a.mfc[5:9]", "is not like"),
        ("x=", "is not like"),
        ("x=a.mfc[5,", "is not like"),
        ("x" * 70000, "limit"),
    ],
    ids=["backward", "colon", "no path", "cut", "long"],
)
def test_a_bad_line(line, message):
    Path("a.scp").write_text(f"corpus/a.mfc\n{line}\n")
    with pytest.raises(mmfeat.FormatError, match=rf"a\.scp: line 2 .*{message}"):
        mmfeat.open("a.scp")


def test_a_range_beyond_the_file():
    Path("a.scp").write_text("x=corpus/a.mfc[5,50]\n")
    with pytest.raises(mmfeat.FormatError, match="too long"):
        mmfeat.open("a.scp")["x"]


def test_a_kaldi_key_may_hold_an_equals_sign():
    Path("a.scp").write_text("x=1 corpus/a.mfc\n")
    assert list(mmfeat.open("a.scp")) == ["x=1"]


@pytest.mark.parametrize("bounds", ["[0,10]", "[10,11]"])
def test_a_range_may_not_end_after_its_file(bounds):
    Path("ten.htk").write_bytes(b.htk(reals(10, 4))[0])
    Path("late.scp").write_text(f"whole.mfc=ten.htk[0,9]\nlate.mfc=ten.htk{bounds}\n")
    store = mmfeat.open("late.scp")
    assert len(store["whole"]) == 10
    with pytest.raises(mmfeat.FormatError, match="too long"):
        store["late"]
    assert [problem.key for problem in mmfeat.verify("late.scp")] == ["late"]
