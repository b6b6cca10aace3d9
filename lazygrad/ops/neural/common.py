"""The argument checks and small formulas that the layers share."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from lazygrad.graph import build, dtypes
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, where

Sizes: TypeAlias = "int | Sequence[int]"  # one for all spatial axes, or one for each


def named(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Name a function that a factory made, so that errors show it and pickle finds it."""
    function.__name__ = function.__qualname__ = name
    return function


def frozen(sizes: Any) -> Any:
    """Sizes in a form that can be a static argument."""
    return tuple(sizes) if type(sizes) is list else sizes


def per_axis(name: str, sizes: Sizes, rank: int, least: int = 1) -> tuple[int, ...]:
    given = tuple(map(operator.index, sizes if isinstance(sizes, Sequence) else [sizes]))
    if len(given) not in (1, rank):
        raise RuntimeError(f"{name} must be one integer or {rank} of them, but is {sizes}")
    if min(given) < least:
        raise RuntimeError(f"{name} must be at least {least}, but is {sizes}")
    return given * (rank // len(given))


def floating(x: Value) -> Value:
    """`x` in the precision of its arithmetic. It must be of a floating-point type."""
    if not x.dtype.is_floating_point:
        raise NotImplementedError(f"expected a floating-point tensor, but got {x.dtype.name}")
    return x.wide()


def check_same_dtype(**operands: Value | None) -> None:
    found = {name: x.dtype.name for name, x in operands.items() if x is not None}
    if len(set(found.values())) > 1:
        listed = ", ".join(f"{name} is {dtype}" for name, dtype in found.items())
        raise RuntimeError(f"the operands must have the same dtype, but {listed}")


def check_spatial(x: Value, rank: int) -> None:
    if x.ndim not in (rank + 1, rank + 2):
        raise RuntimeError(f"expected a {rank + 1}D (unbatched) or {rank + 2}D (batched) input, but got {x.shape}")


def on_axis(vector: Value, axis: int, ndim: int) -> Value:
    """A vector, shaped to broadcast along one axis."""
    return build.reshape(vector, build.replaced((1,) * ndim, axis, vector.numel))


def sum_over(x: Value, axes: Sequence[int]) -> Value:
    return build.reduce(x, Op.ADD, axes, keepdim=True)


def at_least(x: Value, low: Value | float) -> Value:
    """`x` clamped from below. Unlike a maximum, it passes the whole gradient on where `x` is at the bound."""
    return where(x < low, low, x)


def take(x: Value, axis: int, index: Value) -> Value:
    """`x` indexed along one axis, which the axes of `index` replace in the result."""
    shape = build.replaced(x.shape, axis, *index.shape)
    index = build.reshape(index, build.replaced((1,) * x.ndim, axis, *index.shape))
    before = [build.positions(shape, other) for other in range(axis)]
    after = [build.positions(shape, other) for other in range(len(shape) - (x.ndim - axis - 1), len(shape))]
    return build.gather(x, [*before, index.to(dtypes.int64), *after])
