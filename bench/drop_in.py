"""The kaldiio drop-in, beside kaldiio and omniio."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

import mmfeat.kaldiio as drop_in

from . import data, peers
from .data import locations
from .harness import Result, job, race

front = partial(job, "The kaldiio drop-in")


def drop_in_race(call: Any, items: Any = (None,), **options: Any) -> Result:
    """`call(module)` gives the function to time."""
    return race(
        call(drop_in), {name: call(module) for name, module in peers.KALDIIOS.items()}, items, **options
    )


def save_all(module: Any, values: dict[str, Any], options: dict[str, Any], _: None) -> int:
    """Over an existing file, so that the time is the library's and not the file system's."""
    Path(data.path("saved.ark")).touch()
    with open(data.path("saved.ark"), "r+b") as file:
        module.save_ark(file, values, **options)
        return len(values) if options.get("text") else file.tell()


for name, stem, options in (
    ("CM", partial(data.matrices, "CM", 500), {"compression_method": 2}),
    ("CM2", partial(data.matrices, "CM2", 500), {"compression_method": 3}),
    ("FM", partial(data.matrices, "FM", 500), {}),
    ("embeddings", partial(data.embeddings, 100_000), {}),
    ("alignments", data.alignments, {}),
    ("waves", data.waves, {}),
    ("text", partial(data.matrices, "text", 10), {"text": True}),
):
    floor = 5 if name == "CM" else 1

    @front(f"`load_mat`, {name}", floor)
    def load_mat(stem: Any = stem) -> Result:
        return drop_in_race(
            lambda module: partial(module.load_mat, fd_dict={}), data.shuffled(locations(stem()).values())
        )

    @front(f"`load_scp(...)[key]`, {name}", floor)
    def load_scp(stem: Any = stem) -> Result:
        data.forget_sidecar(scp := stem() + ".scp")
        return drop_in_race(
            lambda module: module.load_scp(scp, max_cache_fd=64).__getitem__, data.shuffled(locations(stem()))
        )

    for function, suffix in ("load_scp_sequential", ".scp"), ("load_ark", ".ark"):

        @front(f"`{function}`, {name}, each", floor)
        def load_all(stem: Any = stem, function: str = function, suffix: str = suffix) -> Result:
            path, count = stem() + suffix, len(locations(stem()))
            return drop_in_race(
                lambda module: lambda _: peers.drain(getattr(module, function)(path)), per=count, rounds=3
            )

    @front(f"`save_ark`, {name}, each", floor)
    def save_ark(stem: Any = stem, options: dict[str, Any] = options) -> Result:
        values = dict(drop_in.load_ark(stem() + ".ark"))
        return drop_in_race(
            lambda module: partial(save_all, module, values, options),
            per=len(values),
            rounds=3 if options.get("text") else 9,
        )
