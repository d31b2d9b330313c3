"""Each command as a whole process, beside the Kaldi program that does its job."""

from __future__ import annotations

import io
from collections.abc import Callable
from functools import partial

import numpy as np

import mmfeat

from .. import data, races
from ..data import embeddings, utterances
from ..folders import output
from ..processes import python, run
from ..rows import Group, Result
from ..timing import Agreement, close, whole_job

GROUP = Group(
    "Commands", "Whole processes, so starting Python and loading numba count. The page cache is warm."
)


def command(
    name: str,
    stem: Callable[[], str],
    ours: str,
    theirs: str,
    agree: Agreement = close,
    floor: float | None = None,
    goal: float | None = None,
) -> None:
    """In both command lines, `{data}` is the stem of the input and `{out}` that of the output."""

    def words(line: str) -> list[str]:
        return [word.format(data=stem(), out=output("out")) for word in line.split()]

    def reset() -> None:
        if ours.startswith("index"):
            data.forget_sidecars(stem() + ".ark")

    def measure() -> Result:
        data.indexed(stem())
        kaldi = {theirs.split()[0]: partial(run, *words(theirs))}
        return whole_job(partial(python, "-m", "mmfeat", *words(ours)), kaldi, agree=agree, reset=reset)

    GROUP.add(name, measure, floor, goal)


def same_file(_ours: bytes, _theirs: bytes) -> bool:
    return races.same_bytes(output("out.ark"), output("out.kaldi"))


def same_statistics(_ours: bytes, _theirs: bytes) -> bool:
    return close(mmfeat.open(output("out.mat"))["out"], mmfeat.open(output("out.kaldi"))["out"])


def same_words(ours: bytes, theirs: bytes) -> bool:
    return ours.split() == theirs.split()


def same_text_records(ours: bytes, theirs: bytes) -> bool:
    return close(list(mmfeat.stream(io.BytesIO(ours))), list(mmfeat.stream(io.BytesIO(theirs))))


def same_total(ours: bytes, theirs: bytes) -> bool:
    return f"{sum(map(int, theirs.split()[1::2])):,}".encode() in ours


def same_numbers(ours: bytes, theirs: bytes) -> bool:
    """Kaldi's text has a key and brackets around them."""
    return close(np.array(ours.split(), float), np.array(theirs.split()[2:-1], float))


def both_succeeded(_ours: bytes, _theirs: bytes) -> bool:
    """These give only their exit status, and `run` has checked it."""
    return True


CM, FM = partial(utterances, "CM", 12_000), partial(utterances, "FM")
FEW, TINY = partial(utterances, "CM", 10), partial(utterances, "CM", 50_000, 40, 5)
LENGTHS = "feat-to-len scp:{data}.scp ark,t:/dev/stdout"
STATS = "stats {data}.scp -o {out}.mat", "compute-cmvn-stats scp:{data}.scp {out}.kaldi", same_statistics
VERIFY = "verify {data}.scp", "copy-feats scp:{data}.scp ark:/dev/null", both_succeeded
COPY = "copy-feats scp:{data}.scp ark:{out}.kaldi"

command(
    "`index`, 12,000 CM utterances",
    CM,
    "index {data}.ark",
    "feat-to-len ark:{data}.ark ark:/dev/null",
    both_succeeded,
)
command("`ls --lengths`, 12,000 CM utterances", CM, "ls {data}.scp --lengths", LENGTHS, same_words)
command("`info`, 12,000 CM utterances", CM, "info {data}.scp", LENGTHS, same_total)
command("`stats`, 12,000 CM utterances", CM, *STATS)
command("`verify`, 12,000 CM utterances", CM, *VERIFY)
command("`stats`, 860 MB of FM", FM, *STATS, 0.7, 2)
command("`verify`, 860 MB of FM", FM, *VERIFY, 0.7, 2)
command("`convert`, 860 MB of FM", FM, "convert {data}.scp {out}.ark", COPY, same_file)
command(
    "`convert --compress 2`, 1,000 FM utterances",
    partial(utterances, "FM", 1000),
    "convert {data}.scp {out}.ark --compress 2",
    "copy-feats --compress --compression-method=2 scp:{data}.scp ark:{out}.kaldi",
    same_file,
)
command(
    "`convert --compress 0`, 50,000 CM records of 5 rows",
    TINY,
    "convert {data}.scp {out}.ark --compress 0",
    COPY,
    same_file,
)
command(
    "`cat --text`, 100 FM utterances",
    partial(utterances, "FM", 100),
    "cat {data}.scp --text",
    "copy-feats scp:{data}.scp ark,t:/dev/stdout",
    same_text_records,
)
command(
    "`index`, 500,000 embeddings",
    embeddings,
    "index {data}.ark",
    "copy-vector ark:{data}.ark ark:/dev/null",
    both_succeeded,
)
command(
    "`verify`, 500,000 embeddings",
    embeddings,
    "verify {data}.scp",
    "copy-vector scp:{data}.scp ark:/dev/null",
    both_succeeded,
)
command(
    "`convert`, 500,000 embeddings",
    embeddings,
    "convert {data}.scp {out}.ark",
    "copy-vector scp:{data}.scp ark:{out}.kaldi",
    same_file,
)
command(
    "`cat`, 500,000 embeddings", embeddings, "cat {data}.scp", "copy-vector scp:{data}.scp ark:/dev/stdout"
)
command(
    "`cat`, 10 CM utterances", FEW, "cat {data}.scp --compress 0", "copy-feats scp:{data}.scp ark:/dev/stdout"
)
command(
    "`show`, one CM utterance",
    FEW,
    "show {data}.scp " + data.key(0),
    "subset-feats --n=1 scp:{data}.scp ark,t:/dev/stdout",
    same_numbers,
)


def start_up() -> Result:
    scp = data.indexed(embeddings())
    code = f"import mmfeat, sys; mmfeat.open({scp!r})[{data.key(7)!r}]; assert 'numba' not in sys.modules"
    return whole_job(partial(python, "-c", code), {"`import numpy`": partial(python, "-c", "import numpy")})


GROUP.add("Start Python, import, open and read an embedding", start_up, 1 / 1.5)
