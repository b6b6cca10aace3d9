"""Reads the arguments that many operations share."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any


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
