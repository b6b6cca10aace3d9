"""What the losses share: their precision, and the `reduction` argument."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from lazygrad.core.composite import Composite, composite
from lazygrad.graph import build, dtypes
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, float_type


def loss_formula(formula: Callable[..., Value]) -> Composite:
    """A composite whose formula sees its tensors promoted and widened, and whose result is rounded once."""

    @functools.wraps(formula)
    def rounded(*operands: Value | None, **static: Any) -> Value:
        dtype = float_type(*(x for x in operands if x is not None))
        wide = [x if x is None or x.weak else x.to(dtypes.widened(dtype)) for x in operands]
        return formula(*wide, **static).to(dtype)

    return composite(rounded)


def older_spelling(size_average: bool | None, reduce: bool | None) -> str | None:
    """The reduction that the deprecated `size_average` and `reduce` ask for, or None. It overrides `reduction`."""
    if size_average is None and reduce is None:
        return None
    if reduce is not None and not reduce:
        return "none"
    return "mean" if size_average is None or size_average else "sum"


def chosen(size_average: bool | None, reduce: bool | None, reduction: str, *also: str) -> str:
    reduction = older_spelling(size_average, reduce) or reduction
    if reduction not in ("mean", "sum", "none", *also):
        raise ValueError(f"{reduction!r} is not a valid value for reduction")
    return reduction


def total(x: Value) -> Value:
    return build.reduce(x, Op.ADD, range(x.ndim))


def reduced(losses: Value, reduction: str, weights: Value | None = None) -> Value:
    """The losses' mean or sum, or the losses themselves. A mean divides by the sum of the weights, if there are any."""
    if reduction == "mean":
        return total(losses) / (losses.numel if weights is None else total(weights))
    return total(losses) if reduction == "sum" else losses
