"""Jacobians, Hessians and their products with vectors, of a function of tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lazygrad.autograd.transforms.jacobians import jacfwd, rows_of, unit_vectors
from lazygrad.core.base import mode
from lazygrad.core.mode_switch import ModeSwitch
from lazygrad.ops.creation import ones_like, zeros_like
from lazygrad.ops.shapes import stack
from lazygrad.tensors.tensor import Tensor
from lazygrad.transforms.pullback import pullback

__all__ = ["hessian", "hvp", "jacobian", "jvp", "vhp", "vjp"]

Function = Callable[..., Any]


def _listed(given: Any, what: str) -> list[Tensor]:
    tensors = [*given] if isinstance(given, tuple) else [given]
    for x in tensors:
        if not isinstance(x, Tensor):
            raise TypeError(f"{what} must be a tensor or a tuple of tensors, but has a {type(x).__name__}")
    return tensors


def _like(model: Any, items: Sequence[Any]) -> Any:
    return tuple(items) if isinstance(model, tuple) else items[0]


def _vector(v: Any, like: Sequence[Tensor]) -> list[Tensor]:
    if v is None:
        if len(like) != 1 or like[0].numel() != 1:
            raise RuntimeError("the vector v can be left out only for a single tensor of one element")
        return [ones_like(like[0])]
    parts = _listed(v, "v")
    if [x.shape for x in parts] != [x.shape for x in like]:
        raise RuntimeError(f"v must have the shapes {[tuple(x.shape) for x in like]}")
    return parts


def _prepared(x: Tensor) -> Tensor:
    """As in PyTorch, an input keeps its history only under `create_graph`, where one without any becomes a leaf."""
    return x if mode.grad and x._is_tracked else x.detach().requires_grad_(mode.grad)


class _Run:
    """One run of a function, ready for gradients to be pulled back through."""

    def __init__(self, func: Function, inputs: Any, strict: bool) -> None:
        self.inputs, self._strict = _listed(inputs, "inputs"), strict

        def flat(variables: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            self._returned = func(*variables)
            return _listed(self._returned, "the function's result"), []

        self._pullback = pullback(flat, self.inputs if mode.levels else [*map(_prepared, self.inputs)])
        self.outputs = self._pullback.outputs

    def shaped(self, items: Sequence[Any]) -> Any:
        """One item for each output, in a tuple if the function returned one."""
        return _like(self._returned, items)

    def pull(self, seeds: Sequence[Tensor | None]) -> list[Tensor]:
        found = self._pullback.pull(seeds)
        if self._strict and any(g is None for g in found):
            raise RuntimeError("a result is independent of one of the inputs, which strict=True does not allow")
        return [zeros_like(x) if g is None else g for x, g in zip(self.inputs, found, strict=True)]

    def push(self, tangents: Sequence[Tensor]) -> list[Tensor]:
        """The outputs' tangents. As in PyTorch they transpose `pull`, and so use a `Function`'s `backward`."""
        zeros = tuple(map(zeros_like, self.outputs))
        return _Run(lambda *seeds: tuple(self.pull(seeds)), zeros, self._strict).pull(tangents)

    def rows(self, position: int) -> list[Tensor]:
        """The Jacobians of one output, from a backward pass for each of its elements."""
        y = self.outputs[position]
        seeds = [[unit if i == position else None for i in range(len(self.outputs))] for unit in unit_vectors([y])[0]]
        if not seeds:
            return [x.new_zeros(y.shape + x.shape) for x in self.inputs]
        return [stack(parts).view(y.shape + parts[0].shape) for parts in zip(*map(self.pull, seeds), strict=True)]


def vjp(func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> Any:
    """The result, and the product of `v` with its Jacobian."""
    with ModeSwitch(bool(create_graph)):
        run = _Run(func, inputs, strict)
        return run.shaped(run.outputs), _like(inputs, run.pull(_vector(v, run.outputs)))


def jvp(func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> Any:
    """The result, and the product of its Jacobian with `v`, from two backward passes. `func.jvp` needs none."""
    with ModeSwitch(bool(create_graph)):
        run = _Run(func, inputs, strict)
        return run.shaped(run.outputs), run.shaped(run.push(_vector(v, run.inputs)))


def jacobian(
    func: Function,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """The Jacobian. Unless it is vectorized, it takes a backward pass for each row."""
    if strategy not in ("forward-mode", "reverse-mode"):
        raise AssertionError(f"the strategy must be 'forward-mode' or 'reverse-mode', not {strategy!r}")
    if strategy == "forward-mode" and (create_graph or not vectorize):
        raise NotImplementedError("jacobian: the forward-mode strategy needs vectorize=True and create_graph=False")
    if strict and vectorize:
        raise RuntimeError("jacobian: strict=True cannot be combined with vectorize=True")
    if strategy == "forward-mode":
        parts = _listed(inputs, "inputs")
        return jacfwd(func, tuple(range(len(parts))) if isinstance(inputs, tuple) else 0)(*parts)
    with ModeSwitch(bool(create_graph)):
        run = _Run(func, inputs, strict)
        rows = rows_of(run.pull, run.outputs) if vectorize else map(run.rows, range(len(run.outputs)))
        return run.shaped([_like(inputs, row) for row in rows])


class _Gradient:
    """The gradient of a function that gives one element. It keeps that as its `value`."""

    def __init__(self, func: Function, inputs: Any, strict: bool) -> None:
        self._func, self._model, self._strict = func, inputs, strict

    def __call__(self, *inputs: Tensor) -> Any:
        run = _Run(self._func, inputs, self._strict)
        self.value = run.shaped(run.outputs)
        if not isinstance(self.value, Tensor) or self.value.numel() != 1:
            raise RuntimeError("for a Hessian, the function must return one tensor of a single element")
        return _like(self._model, run.pull([ones_like(self.value)]))


def hessian(
    func: Function,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    """The Jacobian of the gradient."""
    return jacobian(_Gradient(func, inputs, strict), inputs, create_graph, strict, vectorize, outer_jacobian_strategy)


def _with_value(product: Function, func: Function, inputs: Any, v: Any, create_graph: bool, strict: bool) -> Any:
    gradient = _Gradient(func, inputs, strict)
    found = product(gradient, inputs, v, create_graph, strict)[1]
    return gradient.value if create_graph else gradient.value.detach(), found


def vhp(func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> Any:
    """The result, and the product of `v` with its Hessian."""
    return _with_value(vjp, func, inputs, v, create_graph, strict)


def hvp(func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False) -> Any:
    """The result, and the product of its Hessian with `v`. `vhp` is faster, and equal if the Hessian is symmetric."""
    return _with_value(jvp, func, inputs, v, create_graph, strict)
