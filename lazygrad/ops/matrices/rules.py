"""What the decompositions share: checks, batches, and the rules that give their routines derivatives."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from lazygrad.core import autocast
from lazygrad.core.arguments import check_tensors
from lazygrad.core.autocast import without_autocast
from lazygrad.core.base import Tensor, mode, wrap
from lazygrad.core.gradients.history import Node
from lazygrad.core.gradients.packing import probe_hooks
from lazygrad.core.physical import physical, suspended
from lazygrad.graph import build, dtypes
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Shape, Value, broadcast_shapes, where
from lazygrad.ops.creation import eye

P = ParamSpec("P")
R = TypeVar("R")
Rule = Callable[..., "Tensor"]


class LinAlgError(RuntimeError):
    """A matrix is singular, or not positive definite. The call raises it."""


def check_matrix(name: str, x: Tensor, square: bool = True) -> None:
    check_tensors(name, x)
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        raise RuntimeError(f"{name}: expected {'square ' * square}matrices, but got shape {tuple(x.shape)}")
    if not (x.dtype.is_floating_point or x.dtype.is_complex) or x.dtype.is_half:
        raise RuntimeError(f"{name}: expected float32, float64 or a complex dtype, not {x.dtype.name}")


def check_system(name: str, a: Tensor, b: Tensor, left: bool = True) -> None:
    check_matrix(name, a)
    check_matrix(name, b, square=False)
    if b.shape[-2 if left else -1] != a.shape[-1] or a.dtype is not b.dtype:
        raise RuntimeError(
            f"{name}: {a.dtype.name} matrices of shape {tuple(a.shape)} do not fit a right-hand side that is "
            f"{b.dtype.name} of shape {tuple(b.shape)}"
        )


def full_precision(function: Callable[P, R]) -> Callable[P, R]:
    """A decorator that turns autocast off inside a function. Under the CPU's autocast it gets float32 operands."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> R:
        if not autocast.state.dtypes:
            return function(*args, **kwargs)
        cast = autocast.widened(*args, *kwargs.values(), on="cpu")
        args, kwargs = cast[: len(args)], dict(zip(kwargs, cast[len(args) :], strict=True))
        with without_autocast():
            return function(*args, **kwargs)

    return call


def holds_everywhere(condition: Tensor) -> bool:
    """Reads whether it is true of every element, and under `vmap` of every item."""
    with suspended():
        return bool(physical(condition).all())


def identity(like: Tensor, rows: int, columns: int | None = None) -> Tensor:
    """An identity matrix for each matrix in the batch of `like`, with its dtype and device."""
    one = eye(rows, rows if columns is None else columns, dtype=like.dtype, device=like.device)
    return one.expand(*like.shape[:-2], -1, -1)


def common_batch(a: Tensor, b: Tensor) -> Shape:
    return broadcast_shapes(a.shape[:-2], b.shape[:-2])


def over_batches(solver: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A decorator that broadcasts a solver's batches. One matrix takes a batch of right-hand sides as more columns."""

    @functools.wraps(solver)
    def call(a: Tensor, b: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        batch, (height, width) = common_batch(a, b), b.shape[-2:]
        if math.prod(a.shape[:-2]) != 1 or math.prod(batch) <= 1:
            return solver(a.expand(*batch, -1, -1), b.expand(*batch, -1, -1), *args, **kwargs)
        columns = b.movedim(-2, 0).reshape(height, math.prod(batch) * width)
        return solver(a.reshape(height, height), columns, *args, **kwargs).view(height, *batch, width).movedim(0, -2)

    return call


def unbroadcast(x: Tensor, shape: Shape) -> Tensor:
    """The inverse of broadcasting a tensor of this shape."""
    if x.numel() == math.prod(shape):
        return x if x.shape == shape else x.reshape(shape)
    if not x.numel():
        return x.new_zeros(shape)
    return x[(*[0] * (x.ndim - len(shape)), *map(slice, shape))].contiguous()


def first_failure(is_good: Value) -> Value:
    """LAPACK's `info`: 0, or the first place along the last axis that is not good, counted from one."""
    none = dtypes.int32.highest
    places = (build.iota(is_good.shape[-1]) + 1).to(dtypes.int32)
    first = build.reduce(where(is_good, none, places), Op.MIN, [is_good.ndim - 1])
    return where(first.eq(none), 0, first)


def is_differentiated(x: Tensor) -> bool:
    """Whether a gradient or a tangent may pass through it."""
    return bool(mode.levels) or mode.as_if_recorded or (mode.grad and x._is_tracked)


class _Decomposition(Node):
    """The autograd node of a decomposition. Its rule gets results that lead back to it, so higher gradients work."""

    def __init__(self, source: Tensor, results: Sequence[Tensor], rule: Rule) -> None:
        super().__init__([source._edge()], [x._spec for x in results])
        self.values, self.rule = [x._value() for x in results], rule

    def name(self) -> str:
        return (self.rule.func if isinstance(self.rule, functools.partial) else self.rule).__name__.strip("_")

    @without_autocast()
    def pull(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        return [self.rule(*gradients, *(wrap(value, (self, i)) for i, value in enumerate(self.values)))]


def with_rule(source: Tensor, results: Sequence[Tensor], rule: Rule, tangent_rule: Any = None) -> list[Tensor]:
    """Give `results`, computed from `source` without history, the gradient `rule(*gradients or None, *results)`.

    Tangents follow its transpose, unless `tangent_rule` gives them from the source's tangent and the results.
    """
    if mode.levels:
        return mode.levels[-1].with_rule(source, results, rule, tangent_rule)
    node = _Decomposition(source, results, rule) if mode.grad and source._edge() is not None else None
    if node is not None:
        probe_hooks([source, *results], [(node, i) for i in range(len(results))])
    return [wrap(x._value(), None if node is None else (node, i)) for i, x in enumerate(results)]


def or_zeros(gradient: Tensor | None, result: Tensor) -> Any:
    return result.new_zeros(result.shape) if gradient is None else gradient
