"""Time and memory must grow no faster than the job."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from .. import data, folders
from ..processes import FirstCall
from ..rows import US, Group, Result
from ..timing import in_turn

GROUP = Group(
    "Growth",
    "The cost of a record in a job ten times the size, against that in the usual one. 1× is in proportion.",
    on_request=True,
)
# Room for noise, for sorting, and for tables that no longer fit the CPU's caches.
_FLOOR = 0.67
# The kernels are loaded beforehand, since a fixed cost would hide growth.
_PRELUDE = """import mmfeat
small = mmfeat.open({small!r})
small.batch(list(small)), mmfeat.stats(small), mmfeat.verify({small!r}), mmfeat.index, mmfeat.convert"""
_BATCHES = """store = mmfeat.open({scp!r})
order = numpy.random.default_rng(0).permutation(len(store))
for at in range(0, len(order), 32): store.batch([store.key_at(i) for i in order[at : at + 32].tolist()])"""
# The statements of each job, and whether it starts from an index.
_JOBS = {
    "first open": ("mmfeat.open({scp!r})", False),
    "`index` of the ark": ("mmfeat.index({ark!r})", False),
    "an epoch of shuffled batches": (_BATCHES, True),
    "`stats`": ("mmfeat.stats({scp!r})", True),
    "`verify`": ("assert not mmfeat.verify({scp!r})", True),
    "`convert`": ("mmfeat.convert({scp!r}, {out!r} + '.ark', scp={out!r} + '.scp')", True),
}


def tenfold(corpus: Callable[[int], str], count: int, statements: str, indexed: bool, unit: str) -> Result:
    def measure(records: int) -> float:
        stem = data.cached(corpus(records))
        paths = {"scp": stem + ".scp", "ark": stem + ".ark", "out": folders.output("out")}
        folders.clear_outputs()
        if indexed:
            data.indexed(stem)
        else:
            data.forget_sidecars(paths["scp"], paths["ark"])
        prelude = _PRELUDE.format(small=data.utterances("CM", 10) + ".scp")
        call = FirstCall(prelude, statements.format(**paths) + "\nvalue = 0")
        # A job that needs less than a megabyte needs no memory to speak of.
        return (call.seconds if unit == "s" else max(call.peak_bytes, 1 << 20)) / records

    return in_turn({US: partial(measure, 10 * count), "a tenth of the job": partial(measure, count)}, unit)


for name, corpus, count in (
    ("30,000 CM utterances", partial(data.utterances, "CM"), data.UTTERANCES),
    ("5 million vectors", partial(data.embeddings, size=4), data.EMBEDDINGS),
):
    for job, (statements, indexed) in _JOBS.items():
        for cost, unit in ("Time", "s"), ("Peak memory", "B"):
            GROUP.add(
                f"{cost} of {job}, {name}", partial(tenfold, corpus, count, statements, indexed, unit), _FLOOR
            )
