"""Reads the arguments that many operations share."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from lazygrad.graph import dtypes
from lazygrad.graph.dtypes import DType
from lazygrad.tensors.base import TensorBase

_LARGEST = {dtypes.float16: 65504.0, dtypes.bfloat16: (2 - 2**-7) * 2.0**127, dtypes.float32: (2 - 2**-23) * 2.0**127}
_PYTHON_TYPES: dict[Any, DType] = {bool: dtypes.bool, int: dtypes.int64, float: dtypes.float64}


def as_dtype(given: Any) -> DType:
    """Python's `bool`, `int` and `float` stand for dtypes too."""
    if isinstance(given, DType):
        return given
    if given not in _PYTHON_TYPES:
        raise TypeError(f"dtype must be a lazygrad.dtype, not {given!r}")
    return _PYTHON_TYPES[given]


def check_tensors(name: str, *given: Any) -> None:
    """For functions that look at an operand before a composite has checked it. An array looks much like a tensor."""
    for x in given:
        if not isinstance(x, TensorBase):
            raise TypeError(f"{name}: expected a tensor, not {type(x).__name__}")


def axis(dim: int, ndim: int) -> int:
    """A dimension as a count from the front. A zero-dimensional tensor takes 0 and -1."""
    rank = max(ndim, 1)
    if not -rank <= dim < rank:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})")
    return dim % rank


def axes(dim: int | Sequence[int] | None, ndim: int) -> tuple[int, ...]:
    """The dimensions of a reduction, in order. None and an empty sequence mean all of them."""
    given = [axis(d, ndim) for d in (() if dim is None else integers(dim))]
    if len(set(given)) < len(given):
        raise RuntimeError(f"dim {dim} names a dimension more than once")
    return tuple(sorted(d for d in given if d < ndim)) if given else tuple(range(ndim))


def integers(*given: Any) -> tuple[int, ...]:
    """Sizes or dimensions, given one by one or as one sequence."""
    return tuple(map(operator.index, given[0] if len(given) == 1 and isinstance(given[0], tuple | list) else given))


def check_fits(name: str, number: Any, dtype: DType) -> None:
    """Refuse a fill value that is beyond the dtype. Unsigned types take a negative one, and wrap it."""
    if dtype.rank == 1:
        fits = (dtype.lowest or -dtype.highest) <= number <= dtype.highest
    else:
        fits = dtype.rank == 0 or not _LARGEST.get(dtype, math.inf) < abs(float(number)) < math.inf
    if not fits:
        raise RuntimeError(f"{name}: {number} cannot be converted to type {dtype.name} without overflow")
