"""Computations that `Store.map` applies as records are read. A crop reads only the rows that it needs."""

from .affine import Affine
from .base import Transform
from .context import Deltas, SlidingCMN, Splice
from .ids import Ids
from .rows import Select, Subsample

__all__ = ["Affine", "Deltas", "Ids", "Select", "SlidingCMN", "Splice", "Subsample", "Transform"]
