"""The kaldiio drop-in, beside kaldiio and omniio."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType

import mmfeat.kaldiio

from .. import data, peers, races
from ..data import utterances
from ..folders import output
from ..rows import Group, Result
from ..timing import Opener, close, first_pass, whole_job

GROUP = Group(
    "The kaldiio drop-in", "First passes from the page cache, never indexed. Times are for one record."
)


def unindexed(stem: str) -> str:
    data.forget_sidecars(stem + ".scp", stem + ".ark")
    return data.cached(stem)


def shuffled_reads(opener: Callable[[ModuleType], Opener[str]], items: list[str]) -> Result:
    theirs = {name: opener(module) for name, module in peers.KALDIIOS.items()}
    return first_pass(opener(mmfeat.kaldiio), theirs, items)


def load_mat(stem: str) -> Result:
    locations = data.shuffled(data.locations(unindexed(stem)).values())
    return shuffled_reads(lambda module: lambda: partial(module.load_mat, fd_dict={}), locations)


def load_scp(stem: str) -> Result:
    keys = data.shuffled(data.locations(unindexed(stem)))
    return shuffled_reads(
        lambda module: lambda: module.load_scp(stem + ".scp", max_cache_fd=peers.OPEN_FILES).__getitem__, keys
    )


def in_order(function: str, suffix: str, stem: str) -> Result:
    def one_pass(module: ModuleType) -> object:
        return peers.drain(getattr(module, function)(stem + suffix))

    theirs = {name: partial(one_pass, module) for name, module in peers.KALDIIOS.items()}
    return whole_job(partial(one_pass, mmfeat.kaldiio), theirs, per=len(data.locations(unindexed(stem))))


def save_ark(stem: str, **options: int) -> Result:
    records = dict(mmfeat.kaldiio.load_ark(stem + ".ark"))

    def save(module: ModuleType) -> str:
        module.save_ark(path := output(f"{module.__name__}.ark"), records, **options)
        return path

    def agree(ours: str, theirs: str) -> bool:
        if not options:
            return races.same_bytes(ours, theirs)
        # The peers compress to other bytes than Kaldi's, and write other digits.
        return close(list(mmfeat.stream(ours)), list(mmfeat.stream(theirs)), 0 if "text" in options else 0.25)

    theirs = {name: partial(save, module) for name, module in peers.KALDIIOS.items()}
    return whole_job(partial(save, mmfeat.kaldiio), theirs, per=len(records), agree=agree)


def add_kind(
    name: str, stem: Callable[[], str], read_floor: float, write_floor: float, **options: int
) -> None:
    add = GROUP.add
    add(f"`load_mat`, {name}", lambda: load_mat(stem()), read_floor)
    add(f"`load_scp(...)[key]`, {name}", lambda: load_scp(stem()), read_floor)
    add(f"`load_scp_sequential`, {name}", lambda: in_order("load_scp_sequential", ".scp", stem()), read_floor)
    add(f"`load_ark`, {name}", lambda: in_order("load_ark", ".ark", stem()), read_floor)
    add(f"`save_ark`, {name}", lambda: save_ark(stem(), **options), write_floor)


# On a first pass over FM, CM2 and waves, everyone waits for the same copy by the kernel.
add_kind("CM", partial(utterances, "CM", 300), 5, 5, compression_method=2)
add_kind("CM2", partial(utterances, "CM2", 1000), 0.9, 1, compression_method=3)
add_kind("FM", partial(utterances, "FM", 1000), 0.9, 1)
add_kind("embeddings", partial(data.embeddings, 100_000), 1, 1)
add_kind("alignments", data.alignments, 1, 1)
add_kind("waves", data.waves, 0.9, 1)
add_kind("text", partial(utterances, "text", 10), 1, 1, text=True)
