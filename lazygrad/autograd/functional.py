"""Jacobians, Hessians and their products with vectors, of a function of tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lazygrad import func as transforms
from lazygrad.autograd.grad_mode import set_grad_enabled
from lazygrad.tensors.ops.creation import ones_like

__all__ = ["hessian", "hvp", "jacobian", "jvp", "vhp", "vjp"]

Function = Callable[..., Any]


def _of_one(func: Function, strict: bool) -> Function:
    """The function with one argument, which is a tensor or a tuple of them."""
    if strict:
        raise NotImplementedError("autograd.functional: strict=True is not supported")
    return lambda inputs: func(*inputs) if isinstance(inputs, tuple) else func(inputs)


def _or_one(v: Any, like: Any) -> Any:
    if v is None and (isinstance(like, tuple) or like.numel() != 1):
        raise RuntimeError("the vector v can be left out only for a single tensor of one element")
    return ones_like(like) if v is None else v


def vjp(func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> Any:
    with set_grad_enabled(create_graph):
        result, pull = transforms.vjp(_of_one(func, strict), inputs)
        return result, pull(_or_one(v, result))[0]


def jvp(func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> Any:
    with set_grad_enabled(create_graph):
        return transforms.jvp(_of_one(func, strict), (inputs,), (_or_one(v, inputs),))


def jacobian(
    func: Function,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    with set_grad_enabled(create_graph):
        return transforms.jacrev(_of_one(func, strict))(inputs)


def hessian(
    func: Function,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    with set_grad_enabled(create_graph):
        return transforms.jacrev(transforms.grad(lambda x: _of_one(func, strict)(x).reshape(())))(inputs)


def vhp(func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> Any:
    def with_value(x: Any) -> Any:
        return (value := _of_one(func, strict)(x)).reshape(()), value

    with set_grad_enabled(create_graph):
        _, pull, value = transforms.vjp(transforms.grad(with_value, has_aux=True), inputs, has_aux=True)
        return value, pull(_or_one(v, inputs))[0]


hvp = vhp  # a Hessian is symmetric
