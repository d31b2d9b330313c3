"""Each command as a whole process, beside the Kaldi program that does its job."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import mmfeat

from . import data
from .harness import Result, close, job, race


def command(name: str, ours: str, theirs: str, stem: Callable[[], str], agree: Any = close) -> None:
    """In both lines, {} is the data's stem and @ that of the output."""

    def run(line: str, *front: str) -> bytes:
        return data.run(*front, *line.replace("{}", stem()).replace("@", data.path("out")).split())

    def run_ours(_: None) -> bytes:
        if ours.startswith("index"):
            data.forget_sidecar(stem() + ".ark")
        return run(ours, sys.executable, "-m", "mmfeat")

    @job("Commands, as whole processes", name)
    def measure() -> Result:
        mmfeat.index(stem() + ".scp")
        return race(run_ours, {theirs.split()[0]: lambda _: run(theirs)}, agree=agree, rounds=3)


def same_output(*_: Any) -> bool:
    return Path(data.path("out.ark")).read_bytes() == Path(data.path("out.kaldi")).read_bytes()


def same_words(ours: bytes, theirs: bytes) -> bool:
    return ours.split() == theirs.split()


def counts_alike(ours: bytes, theirs: bytes) -> bool:
    return f"{sum(map(int, theirs.split()[1::2])):,}".encode() in ours


def same_numbers(ours: bytes, theirs: bytes) -> bool:
    """Kaldi's text has a key and brackets around them."""
    return close(np.array(ours.split(), float), np.array(theirs.split()[2:-1], float))


def same_statistics(*_: Any) -> bool:
    ours, theirs = (mmfeat.open(data.path(name))["out"] for name in ("out.mat", "out.kaldi"))
    return close(ours, theirs)


CM, FM = partial(data.matrices, "CM", 12_000), partial(data.matrices, "FM")
EMBEDDINGS, FEW = data.embeddings, partial(data.matrices, "CM", 10)
LENGTHS = "feat-to-len scp:{}.scp ark,t:-"
STATS = "stats {}.scp -o @.mat --overwrite", "compute-cmvn-stats scp:{}.scp @.kaldi"

command("`index`, 12,000 CM utterances", "index {}.ark", "feat-to-len ark:{}.ark ark:/dev/null", CM)
command("`ls --lengths`, the same", "ls {}.scp --lengths", LENGTHS, CM, same_words)
command("`info`, the same", "info {}.scp", LENGTHS, CM, counts_alike)
command("`stats`, the same", *STATS, CM, same_statistics)
command("`verify`, the same", "verify {}.scp", "copy-feats scp:{}.scp ark:/dev/null", CM)
command(
    "`convert --compress 2`, 3,000 FM utterances",
    "convert {}.scp @.ark --compress 2 --overwrite",
    "copy-feats --compress --compression-method=2 scp:{}.scp ark:@.kaldi",
    FM,
    same_output,
)
command("`stats`, the same FM", *STATS, FM, same_statistics)
command("`verify`, the same FM", "verify {}.scp", "copy-feats scp:{}.scp ark:/dev/null", FM)
command("`index`, 500,000 embeddings", "index {}.ark", "copy-vector ark:{}.ark ark:/dev/null", EMBEDDINGS)
command("`verify`, the embeddings", "verify {}.scp", "copy-vector scp:{}.scp ark:/dev/null", EMBEDDINGS)
command(
    "`convert`, the embeddings",
    "convert {}.scp @.ark --overwrite",
    "copy-vector scp:{}.scp ark:@.kaldi",
    EMBEDDINGS,
    same_output,
)
command("`cat`, the embeddings", "cat {}.scp", "copy-vector scp:{}.scp ark:-", EMBEDDINGS)
command("`cat`, 10 CM utterances", "cat {}.scp --compress 0", "copy-feats scp:{}.scp ark:-", FEW)
command(
    "`show`, one of them",
    f"show {{}}.scp {data.key(0)}",
    "subset-feats --n=1 scp:{}.scp ark,t:-",
    FEW,
    same_numbers,
)
