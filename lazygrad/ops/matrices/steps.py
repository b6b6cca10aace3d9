"""What the decompositions share. Each repeats one step over the whole matrix, and has a rule for its gradient."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeVar

from lazygrad.core import autocast
from lazygrad.core.arguments import check_tensors
from lazygrad.core.autocast import without_autocast
from lazygrad.core.base import Tensor, mode, wrap
from lazygrad.core.composite import ChangingInt, Composite
from lazygrad.core.gradients.history import Node
from lazygrad.core.physical import physical, suspended
from lazygrad.engine import recorder
from lazygrad.graph import build
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value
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
    if not x.dtype.is_floating_point or x.dtype.is_half:
        raise RuntimeError(f"{name}: expected float32 or float64, not {x.dtype.name}")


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


def repeat(step: Composite, state: Sequence[Tensor], numbers: Iterable[int], *fixed: Tensor) -> list[Tensor]:
    """Run `state = step(*state, *fixed, k)` for each number `k`. It flushes after each, so that all share one plan."""
    recorder.flush([physical(x)._value() for x in (*state, *fixed)])
    for number in numbers if state[0].numel() else ():
        state = step(*state, *fixed, ChangingInt(number))
        recorder.flush([physical(x)._value() for x in state])
    return [x.detach() for x in state]


def row_numbers(x: Value) -> Value:
    return build.unsqueeze(build.iota(x.shape[-2]), 1)


def row(x: Value, k: Value) -> Value:
    return build.narrow(x, x.ndim - 2, k, 1)


def column(x: Value, k: Value) -> Value:
    return build.narrow(x, x.ndim - 1, k, 1)


def transposed(x: Value) -> Value:
    return build.move_axis(x, x.ndim - 1, x.ndim - 2)


def down(x: Value, combine: Op = Op.ADD) -> Value:
    """Each column reduced, as one row."""
    return build.reduce(x, combine, [x.ndim - 2], keepdim=True)


class _Decomposition(Node):
    """The autograd node of a decomposition. Its rule gets results that lead back to it, so higher gradients work."""

    def __init__(self, source: Tensor, results: Sequence[Tensor], rule: Rule) -> None:
        super().__init__([source._edge()], [x._spec for x in results])
        self.values, self.rule = [x._value() for x in results], rule

    def name(self) -> str:
        return self.rule.__name__.strip("_")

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
    return [wrap(x._value(), None if node is None else (node, i)) for i, x in enumerate(results)]


def or_zeros(gradient: Tensor | None, result: Tensor) -> Any:
    return result.new_zeros(result.shape) if gradient is None else gradient
