"""Decorators for an operation that is made of other operations than PyTorch's is, so that their rules mislead."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

from lazygrad.core.base import Edge, Tensor, TensorBase, mode
from lazygrad.core.gradients.history import Doubt, cast_doubt, next_serial
from lazygrad.trees import tree_leaves, tree_map

P = ParamSpec("P")
R = TypeVar("R")


def _tensors(tree: Any) -> list[Any]:
    return [x for x in tree_leaves(tree) if isinstance(x, TensorBase) and x._entries is None]


def _edges(x: Tensor, levels: Sequence[Any]) -> Iterator[Edge]:
    """Its own, and those of what the running transforms keep for it."""
    yield x._edge()
    for part in levels[-1].parts(x) if levels else ():
        yield from _edges(part, levels[:-1])


def _with_doubt(doubt: Doubt, function: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not mode.grad:
            return function(*args, **kwargs)
        start, result = next_serial(), function(*args, **kwargs)
        cast_doubt([edge for y in _tensors(result) for edge in _edges(y, mode.levels)], start, doubt)
        return result

    return call


def unknown_gradient_strides(function: Callable[P, R]) -> Callable[P, R]:
    """Each operand gets a gradient with memory of its own, and with unknown strides."""
    return _with_doubt(Doubt.STRIDES, function)


def unknown_gradient_sharing(function: Callable[P, R]) -> Callable[P, R]:
    """As `unknown_gradient_strides`, where PyTorch's gradients may be views of the result's."""
    return _with_doubt(Doubt.SHARING, function)


def unknown_batch_sharing(function: Callable[P, R]) -> Callable[P, R]:
    """As `unknown_gradient_sharing`, under a transform alone. PyTorch's `vmap` runs such an operation as a loop."""
    in_doubt = unknown_gradient_sharing(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return (in_doubt if mode.levels else function)(*args, **kwargs)

    return call


def unknown_batch_strides(function: Callable[P, R]) -> Callable[P, R]:
    """Under `vmap`, the results have unknown strides."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        result = function(*args, **kwargs)
        if not mode.levels:
            return result
        hide = functools.partial(mode.levels[-1].hide_layout, _tensors((args, kwargs)))
        return tree_map(lambda y: hide(y) if isinstance(y, TensorBase) else y, result)

    return call
