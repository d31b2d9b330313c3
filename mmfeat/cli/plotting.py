"""Drawing one record."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..errors import UsageError, printable, require
from ..formats.sparse import Sparse
from ..handles import Info


def plot(value: Any, about: Info, start: int, path: str) -> None:
    """Features as a heat map with time across, and waves and vectors as curves."""
    array = np.asarray(value) if isinstance(value, np.ndarray | Sparse) else np.empty(0)
    while array.ndim > 2 and len(array) == 1:
        array = array[0]
    if not array.size or array.ndim not in (1, 2) or array.dtype.kind not in "biuf":
        raise UsageError(
            f"{about.key!r} gives no matrix or vector to draw; --rows N:N+1 picks one from a stack"
        )
    figure = require("matplotlib.figure", "plot").Figure(figsize=(10, 3.6), layout="constrained")
    axes, rate = figure.subplots(), about.meta.get("rate")
    if rate or array.ndim == 1:
        lines = axes.plot((start + np.arange(len(array))) / (rate or 1), array, linewidth=0.7, alpha=0.85)
        axes.set(xlabel="seconds" if rate else "position", ylabel="value")
        axes.margins(x=0)
        if len(lines) > 1:
            axes.legend(lines, [f"channel {number}" for number in range(len(lines))], loc="upper right")
    else:
        start *= len(about.shape) == 2
        extent = (start - 0.5, start + len(array) - 0.5, -0.5, array.shape[1] - 0.5)
        figure.colorbar(axes.imshow(array.T, origin="lower", aspect="auto", extent=extent), pad=0.01)
        axes.set(xlabel="row", ylabel="column")
        axes.locator_params(integer=True)
    axes.set_title(
        printable(f"{about.key}  {' x '.join(map(str, about.shape))}  {about.codec}"), parse_math=False
    )
    try:
        figure.savefig(path, dpi=120)
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None
