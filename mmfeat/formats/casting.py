"""Converting values to the dtype that a format stores, without losing any."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

import numpy as np

from ..errors import UsageError, either

if TYPE_CHECKING:
    from numpy.typing import DTypeLike


def numeric(value: object) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise UsageError(f"is not an array: {error}") from None
    if array.dtype.kind not in "biuf":
        raise UsageError(f"has the dtype {array.dtype}, and this format holds only real numbers")
    return array


def exactly(value: object, dtype: DTypeLike) -> np.ndarray:
    """`value` as a C-order array of `dtype`, or a `UsageError` if that would change it."""
    array = numeric(value)
    if array.dtype == dtype:
        return np.asarray(array, order="C")
    with warnings.catch_warnings(action="ignore"):
        cast = np.asarray(array, dtype, order="C")
        kept = (
            np.array_equal(cast.astype(array.dtype), array, equal_nan=True)
            and ((cast < 0) == (array < 0)).all()
        )
    if not kept:
        name = cast.dtype.name
        in_python = f"pass it through .astype({name!r})"
        are_reals = cast.dtype.kind == array.dtype.kind == "f"
        remedy = either(in_python, f"pass --dtype {name}" if are_reals else f"in Python {in_python}")
        raise UsageError(
            f"is {array.dtype} with values that {name} cannot hold exactly; if the loss is intended, {remedy}"
        )
    return cast
