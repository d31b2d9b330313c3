"""Drawing one record."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import UsageError, printable, require
from ..formats.sparse import Sparse
from ..handles import Info

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_CURVES = 4
# Columns get scales of their own if the usual one would have less than this share of the colours.
_LEAST_SHARE = 0.2


def _draw_signal(figure: Figure, array: np.ndarray, start: int, left: int, rate: float | None) -> None:
    axes = figure.subplots()
    lines = axes.plot((start + np.arange(len(array))) / (rate or 1), array, linewidth=0.7, alpha=0.85)
    axes.set(xlabel="seconds" if rate else "position", ylabel="value")
    axes.margins(x=0)
    if len(lines) > 1:
        axes.legend(lines, [f"channel {left + number}" for number in range(len(lines))], loc="upper right")


def _draw_curves(figure: Figure, array: np.ndarray, start: int, left: int) -> None:
    """Each column has a panel, and so a scale, of its own."""
    panels = figure.subplots(array.shape[1], sharex=True, squeeze=False)[::-1, 0]
    for number, (axes, column) in enumerate(zip(panels, array.T, strict=True), left):
        axes.plot(start + np.arange(len(array)), column, linewidth=0.9, marker="." if len(array) < 50 else "")
        axes.set(ylabel=f"column {number}")
        axes.margins(x=0)
    panels[0].set(xlabel="row")
    panels[0].locator_params(axis="x", integer=True)


def _on_own_scales(array: np.ndarray) -> np.ndarray | None:
    """Each column from 0 at its least to 1 at its greatest, or None if one scale shows them well."""
    finite = np.ma.masked_invalid(array.astype(np.float64))
    lows, highs = finite.min(axis=0), finite.max(axis=0)
    spans = (highs - lows).filled(0)
    if not spans.any() or np.percentile(spans[spans > 0], 25) >= _LEAST_SHARE * (highs.max() - lows.min()):
        return None
    return (finite - lows) / np.where(spans > 0, spans, 1)


def _draw_heat_map(figure: Figure, array: np.ndarray, start: int, left: int) -> None:
    axes, scaled = figure.subplots(), _on_own_scales(array)
    extent = (start - 0.5, start + len(array) - 0.5, left - 0.5, left + array.shape[1] - 0.5)
    image = axes.imshow((array if scaled is None else scaled).T, origin="lower", aspect="auto", extent=extent)
    bar = figure.colorbar(image, pad=0.01)
    if scaled is not None:
        bar.set_ticks([0, 1], labels=["min", "max"])
        bar.set_label("each column on its own scale", labelpad=-12)
    axes.set(xlabel="row", ylabel="column")
    axes.locator_params(integer=True)


def plot(value: Any, about: Info, rows: slice, cols: slice, path: str) -> None:
    """Features as a heat map with time across. Waves, vectors and a few columns are curves."""
    array = np.asarray(value) if isinstance(value, np.ndarray | Sparse) else np.empty(0)
    while array.ndim > 2 and len(array) == 1:
        array = array[0]
    if not array.size or array.ndim not in (1, 2) or array.dtype.kind not in "biuf":
        raise UsageError(
            f"{about.key!r} gives no matrix or vector to draw; --rows N:N+1 picks one from a stack"
        )
    figure = require("matplotlib.figure", "plot").Figure(figsize=(10, 3.6), layout="constrained")
    # The rows of a stack choose a matrix, which is then drawn from its own first row.
    start = rows.indices(about.shape[0])[0] if array.ndim == len(about.shape) else 0
    left = cols.indices(about.shape[-1])[0]
    if (rate := about.meta.get("rate")) or array.ndim == 1:
        _draw_signal(figure, array, start, left, rate)
    elif array.shape[1] <= _MAX_CURVES:
        _draw_curves(figure, array, start, left)
    else:
        _draw_heat_map(figure, array, start, left)
    figure.suptitle(
        printable(f"{about.key}  {' x '.join(map(str, about.shape))}  {about.codec}"), parse_math=False
    )
    try:
        figure.savefig(path, dpi=120)
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None
