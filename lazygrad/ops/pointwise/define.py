"""Turns an elementwise formula into a composite, and a composite into a function or a Python operator."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from lazygrad.core import autocast
from lazygrad.core.arguments import check_fits
from lazygrad.core.base import Tensor, TensorBase
from lazygrad.core.composite import Composite
from lazygrad.core.overriding.entries import foreign_operand
from lazygrad.graph import build, dtypes
from lazygrad.graph.dtypes import DType, Number
from lazygrad.graph.value import Value, result_type
from lazygrad.ops.creation.host import tensor
from lazygrad.ops.keywords import write_out

Operand: TypeAlias = "Tensor | Number"
Formula: TypeAlias = Callable[..., Value]
Function: TypeAlias = "Callable[..., Tensor]"


def pointwise(
    promotion: Callable[..., DType] = result_type,
    name: str | None = None,
    slope: Formula | None = None,
    *,
    round_scalars: bool = False,
) -> Callable[[Formula], Composite]:
    """A decorator that makes an elementwise formula a composite, with PyTorch's type promotion.

    The formula sees its operands in the promoted dtype, or in float32 for half precision. Its result is rounded once.
    `slope` gives the derivative from the result, for the operations of which PyTorch saves the result alone.
    A scalar keeps float32's precision beside a tensor in half precision, unless `round_scalars` is set. That is for
    the operations in which PyTorch's rounding of it shows: it decides a tie, or its error is magnified.
    """

    def define(formula: Formula) -> Composite:
        def rounded(*operands: Value, **static: Any) -> Value:
            _check_operands(operands)
            dtype = promotion(*operands)
            wide = [(x.to(dtype) if x.shape or round_scalars else x).to(dtypes.widened(dtype)) for x in operands]
            result = formula(*wide, **static).to(dtype)
            if slope is None:
                return result
            return build.with_gradient(result, lambda g, y, _: [g.wide() * slope(y.wide())], *operands)

        return Composite(rounded, name or formula.__name__.strip("_"))

    return define


def predicate(name: str, formula: Formula, promotion: Callable[..., DType] = result_type) -> Composite:
    """An operation with a boolean result. Scalars are rounded too, so that `x.fill_(0.1) == 0.1` in every dtype."""

    def test(*operands: Value) -> Value:
        _check_operands(operands)
        return formula(*(x.to(promotion(*operands)).wide() for x in operands))

    return Composite(test, name)


def _check_operands(operands: tuple[Value, ...]) -> None:
    if any(x is None for x in operands):
        raise TypeError("an operand must be a tensor or a number, not None")
    if len(operands) == 1 and operands[0].weak:
        raise TypeError("the input must be a tensor, not a number")


def unless_overflowed(name: str, result: Tensor, *operands: Any) -> Tensor:
    """Return `result`, or raise if it has an integer dtype that a Python int among the operands does not fit in."""
    if result._spec.dtype.rank == 1:
        for x in operands:
            if type(x) is int:
                check_fits(name, x, result.dtype)
    return result


def full_precision(x: Any) -> Any:
    """Cast an operand to float32 under a GPU's autocast. For operations that the CPU's autocast leaves alone."""
    if autocast.state.dtypes and isinstance(x, TensorBase) and x._spec.device != "cpu":
        return autocast.widened(x)[0]
    return x


def unary(op: Composite, widen: bool = False) -> Function:
    def function(input: Tensor, *, out: Tensor | None = None) -> Tensor:
        result = op(full_precision(input) if widen else input)
        return result if out is None else write_out(out, result)

    function.__name__ = function.__qualname__ = op.name
    return function


def binary(op: Function, name: str | None = None) -> Function:
    def function(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
        result = op(input, other)
        return result if out is None else write_out(out, result)

    function.__name__ = function.__qualname__ = name or op.name  # type: ignore[attr-defined]
    return function


def _beside_array(x: Tensor, array: np.ndarray, divides: bool) -> tuple[Tensor, Tensor]:
    """A tensor and an array as two tensors, promoted by NumPy's rules, since PyTorch leaves this to NumPy."""
    if x.dtype is dtypes.bfloat16:  # which NumPy has no rules for
        return x, tensor(array, device=x.device)
    common = np.result_type(x.dtype.numpy, array.dtype)
    other = tensor(array.astype(np.float64 if divides and common.kind in "biu" else common), device=x.device)
    return x.to(other.dtype), other


def operator(op: Function, divides: bool = False) -> Function:
    """A method such as `__add__`. It copies a NumPy array to the device, and declines operands of unknown types."""

    def method(self: Tensor, other: Operand) -> Tensor:
        try:
            return op(self, other)
        except TypeError:
            if isinstance(other, np.ndarray):
                return op(*_beside_array(self, other, divides))
            return foreign_operand(method, self, other)

    return method


def _reflected(op: Function, divides: bool = False) -> Function:
    """A method such as `__radd__`. As in PyTorch, a NumPy array may stand on the left of a division only."""

    def method(self: Tensor, other: Operand) -> Tensor:
        try:
            return op(other, self)
        except TypeError:
            if divides and isinstance(other, np.ndarray):
                return op(*reversed(_beside_array(self, other, divides)))
            return foreign_operand(method, self, other)

    return method


def _augmented(write: Function) -> Function:
    """An operator such as `+=`. With a NumPy array it makes a new tensor, as in PyTorch."""

    def method(self: Tensor, other: Operand) -> Tensor:
        return NotImplemented if isinstance(other, np.ndarray) else write(self, other)

    return method


def operators(op: Function, write: Function, divides: bool = False) -> tuple[Function, Function, Function]:
    """The methods for `x + y`, `y + x` and `x += y`, or the like. `write` is the in-place form of `op`."""
    return operator(op, divides), _reflected(op, divides), _augmented(write)


def factor_first(method: Function, keyword: str, tensors: int) -> Function:
    """Let a method take its `keyword` before its tensors too, as older optimizers do in `p.add_(-lr, grad)`."""

    @functools.wraps(method)
    def either(self: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        if len(args) == tensors + 1:
            return method(self, *args[1:], **kwargs, **{keyword: args[0]})
        return method(self, *args, **kwargs)

    return either
