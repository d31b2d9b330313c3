"""Every Python and shell example in the manual runs, each page's in order."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import builders as b
import numpy as np
import pytest

import mmfeat

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page, language):
    return "\n".join(
        re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    )


@pytest.fixture
def corpus():
    os.makedirs("tests/data")  # The README's example runs in the root of a clone.
    shutil.copy(b.DATA / "sample.ark", "tests/data")
    shutil.copy(b.DATA / "sample.ark", "corpus.ark")
    store = mmfeat.index("corpus.ark", scp="feats.scp")
    b.write_ark("ali.ark", {key: np.arange(len(value), dtype="i4") % 10 for key, value in store.items()})
    Path("a.wav").write_bytes(b.wave_record(np.zeros(16000, "i2"), 16000))
    for name, value in ("utt2spk", "anna"), ("text", "hello"), ("wav.scp", "a.wav"):
        Path(name).write_text("".join(f"{key} {value}\n" for key in store))
    os.makedirs("data/train")
    for name in "feats.scp", "utt2spk", "text", "wav.scp":
        shutil.copy(name, "data/train")
    Path("data/train/spk2utt").write_text(f"anna {' '.join(store)}\n")
    voiced = {key: (np.arange(len(value)) % 4 > 0).astype("f4") for key, value in store.items()}
    b.write_ark("voiced.ark", voiced, "data/train/vad.scp")
    b.write_ark("speakers.ark", {"anna": mmfeat.stats(store).to_cmvn()}, "data/train/cmvn.scp")
    Path("words.txt").write_text("<blank> 0\nhello 1\n")
    Path("segments").write_text("start utt_001 0 0.5\n")
    Path("final.mat").write_text(f"[\n{'1 ' * 91}\n{'2 ' * 91}]\n")
    b.reals(9, 3).tofile("u.lab")
    b.reals(9, 2, dtype="f8").tofile("u.cmp")
    for number, key in enumerate(store):
        members = {f"{key}.fbank.npy": b.npy(store[key]), f"{key}.txt": b"hello"}
        Path(f"shard-{number}.tar").write_bytes(b.tar(members))
    Path("train.lst").write_text("u u.lab u.cmp\n")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page, "python")], ids=lambda page: page.name
)
def test_python_examples(corpus, page):
    code = examples(page, "python")
    for extra in re.findall(r"^import (torch|lhotse)$", code, re.MULTILINE):
        pytest.importorskip(extra)
    assert "MmfeatWarning" not in b.python(code).stderr


def test_shell_examples(corpus, kaldi):
    pytest.importorskip("matplotlib")
    script = 'mmfeat() { "$PYTHON" -m mmfeat "$@"; }\n' + "\n".join(examples(page, "sh") for page in PAGES)
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", script],
        env=os.environ | {"PYTHON": sys.executable},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode()
    assert Path("utt2num_frames").read_text() == "utt_001 48\nutt_002 78\nutt_003 28\n"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)]+)", page.read_text("utf-8"))
    assert [link for link in links if not leads_somewhere(page, link)] == []


def test_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name}) |" not in readme] == []
