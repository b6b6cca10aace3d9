"""Sums, products, quotients and remainders."""

from __future__ import annotations

import builtins

import numpy as np

from lazygrad.core import deferred_checks
from lazygrad.core.aliasing.overlap import ELEMENTWISE
from lazygrad.core.aliasing.writes import inplace
from lazygrad.core.base import Tensor, TensorBase
from lazygrad.core.complex_support import has_complex
from lazygrad.core.composite import Composite
from lazygrad.core.conversion import unchanged
from lazygrad.graph import build, dtypes
from lazygrad.graph import complex as cx
from lazygrad.graph import math as m
from lazygrad.graph.dtypes import DType, Number
from lazygrad.graph.value import Value, float_type, result_type, where
from lazygrad.ops.exports import with_inplace
from lazygrad.ops.keywords import common_keywords, write_out
from lazygrad.ops.pointwise.define import Function, Operand, binary, factor_first, operators, pointwise, unary
from lazygrad.settings import settings

__all__ = [
    "abs", "absolute", "add", "addcdiv", "addcmul", "div", "divide", "floor_divide", "fmod", "lerp", "mul", "multiply",
    "neg", "negative", "positive", "remainder", "rsub", "sub", "subtract", "true_divide", "_ArithmeticMethods",
]  # fmt: skip


def _difference_type(a: Value, b: Value) -> DType:
    if dtypes.bool in (a.dtype, b.dtype):
        raise RuntimeError("subtraction is not defined on bool: use ^, or ~ to invert a mask")
    return result_type(a, b)


def _scaled_type(dtype: DType, factor: Value) -> DType:
    if factor.dtype.is_floating_point and not dtype.is_inexact:
        raise RuntimeError(f"the factor of {dtype.name} tensors must not be a floating point number")
    return dtype


def _floats_only(*operands: Value) -> DType:
    dtype = result_type(*operands)
    if not dtype.is_inexact:
        raise RuntimeError(f"the operands must be floating point, not {dtype.name}")
    return dtype


plus = pointwise(name="add")(lambda a, b: a + b)
minus = pointwise(_difference_type, "sub")(lambda a, b: a - b)
times = pointwise(name="mul")(lambda a, b: a * b)
over = pointwise(float_type, "div")(lambda a, b: a / b)
_plus_scaled = pointwise(lambda a, b, k: _scaled_type(result_type(a, b), k), "add")(lambda a, b, k: a + k * b)
_minus_scaled = pointwise(lambda a, b, k: _scaled_type(_difference_type(a, b), k), "sub")(lambda a, b, k: a - k * b)

neg = negative = unary(pointwise(name="neg")(lambda x: -x))
_real_abs = pointwise(name="abs")(builtins.abs).formula
absolute = abs = unary(Composite(lambda x: cx.magnitude(x) if has_complex([x]) else _real_abs(x), "abs"))
mul = multiply = binary(times)
true_divide = binary(over, "true_divide")


def positive(input: Tensor) -> Tensor:
    if input.dtype is dtypes.bool:
        raise RuntimeError("positive: + is not defined on bool")
    return unchanged(input)


def add(input: Operand, other: Operand, *, alpha: Number | None = None, out: Tensor | None = None) -> Tensor:
    result = plus(input, other) if alpha is None else _plus_scaled(input, other, alpha)
    return result if out is None else write_out(out, result)


def sub(input: Operand, other: Operand, *, alpha: Number | None = None, out: Tensor | None = None) -> Tensor:
    result = minus(input, other) if alpha is None else _minus_scaled(input, other, alpha)
    return result if out is None else write_out(out, result)


def rsub(input: Tensor, other: Operand, *, alpha: Number | None = None) -> Tensor:
    return sub(other, input, alpha=alpha)


def _signs_differ(rest: Value, divisor: Value) -> Value:
    return rest.ne(0) & ((rest < 0) ^ (divisor < 0))


@pointwise()
def _floor_divide(a: Value, b: Value) -> Value:
    rest = m.fmod(a, b)
    borrow = _signs_differ(rest, b).to(a.dtype)
    if not a.dtype.is_floating_point:
        return m.quotient(a, b) - borrow
    # floor(a / b) is one too high where the division rounds up to a whole number, as in 1 // 0.1.
    near = (a - rest) / b - borrow
    whole = m.floor(near) + (near - m.floor(near) > 0.5).to(a.dtype)
    return build.stop_gradient(where(b.eq(0), a / b, m.copysign(whole, a / b)))


@pointwise(name="div")
def _trunc_divide(a: Value, b: Value) -> Value:
    return build.stop_gradient(m.trunc(a / b)) if a.dtype.is_inexact else m.quotient(a, b)


@pointwise(round_scalars=True)
def _remainder(a: Value, b: Value) -> Value:
    def gradient(g: Value, _: Value, a: Value, b: Value) -> list[Value]:
        """The gradient for `a` reads no operand, so a program that wants only that may overwrite them first."""
        return [g, g * (_signs_differ(m.fmod(a, b), b).to(g.dtype) - m.trunc(a / b))]

    rest = m.fmod(a, b)
    return build.with_gradient(where(_signs_differ(rest, b), rest + b, rest), gradient, a, b)


def _refusing_zero(op: Composite) -> Function:
    """A division that raises on an integer zero. Under `lazygrad run` a GPU tensor is unchecked, as in PyTorch."""
    message = f"{op.name}: ZeroDivisionError: integer division by zero"

    def divide(a: Operand, b: Operand) -> Tensor:
        result = op(a, b)
        if result.dtype.is_floating_point or 0 in result.shape:
            return result
        if isinstance(b, int | np.integer) and int(b) % (1 << 8 * result.dtype.itemsize) == 0:
            raise RuntimeError(message)
        if isinstance(b, TensorBase) and (result.is_cpu or not settings.as_torch):
            return deferred_checks.depend(result, deferred_checks.check_nonzero(b.to(result.dtype), message))
        return result

    return binary(divide, op.name)


floor_divide = _refusing_zero(_floor_divide)
remainder = _refusing_zero(_remainder)
fmod = _refusing_zero(pointwise(name="fmod", round_scalars=True)(m.fmod))
_DIVISIONS: dict[str | None, Function] = {None: over, "floor": floor_divide, "trunc": _refusing_zero(_trunc_divide)}


def div(input: Operand, other: Operand, *, rounding_mode: str | None = None, out: Tensor | None = None) -> Tensor:
    if rounding_mode not in _DIVISIONS:
        raise RuntimeError(f"div: rounding_mode must be None, 'trunc' or 'floor', not {rounding_mode!r}")
    result = _DIVISIONS[rounding_mode](input, other)
    return result if out is None else write_out(out, result)


@pointwise(lambda x, a, b, value: result_type(x, a, b))
def _addcmul(x: Value, a: Value, b: Value, value: Value) -> Value:
    return x + value * a * b


def _addcdiv_type(x: Value, a: Value, b: Value, value: Value) -> DType:
    _floats_only(a, b)
    return result_type(x, a, b)


@pointwise(_addcdiv_type)
def _addcdiv(x: Value, a: Value, b: Value, value: Value) -> Value:
    return x + value * a / b


def interpolated(start: Value, end: Value, weight: Value) -> Value:
    """Linear interpolation. It measures from the nearer end, so that weights of 0 and 1 are exact."""
    result = where(cx.magnitude(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))
    return build.with_gradient(result, lambda g, _, a, b, w: [g * (1 - w), g * w, g * (b - a)], start, end, weight)


_lerp = pointwise(lambda start, end, weight: _floats_only(start, end), "lerp")(interpolated)


@common_keywords
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    return _addcmul(input, tensor1, tensor2, value)


@common_keywords
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    return _addcdiv(input, tensor1, tensor2, value)


@common_keywords
def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    return _lerp(input, end, weight)


divide, subtract = div, sub


class _ArithmeticMethods:
    absolute, absolute_ = abs, abs_ = with_inplace(absolute, ELEMENTWISE)
    add, add_ = add, factor_first(inplace(add, ELEMENTWISE), "alpha", 1)
    addcdiv, addcdiv_ = addcdiv, factor_first(inplace(addcdiv, ELEMENTWISE), "value", 2)
    addcmul, addcmul_ = addcmul, factor_first(inplace(addcmul, ELEMENTWISE), "value", 2)
    div, div_ = divide, divide_ = with_inplace(div, ELEMENTWISE)
    floor_divide, floor_divide_ = with_inplace(floor_divide, ELEMENTWISE)
    fmod, fmod_ = with_inplace(fmod, ELEMENTWISE)
    lerp, lerp_ = with_inplace(lerp, ELEMENTWISE)
    mul, mul_ = multiply, multiply_ = with_inplace(mul, ELEMENTWISE)
    neg, neg_ = negative, negative_ = with_inplace(neg, ELEMENTWISE)
    positive = __pos__ = positive
    remainder, remainder_ = with_inplace(remainder, ELEMENTWISE)
    sub, sub_ = subtract, subtract_ = sub, factor_first(inplace(sub, ELEMENTWISE), "alpha", 1)
    true_divide, true_divide_ = with_inplace(true_divide, ELEMENTWISE)
    __abs__, __neg__ = absolute, neg
    __add__, __radd__, __iadd__ = operators(plus, inplace(add, ELEMENTWISE))
    __sub__, __rsub__, __isub__ = operators(minus, inplace(sub, ELEMENTWISE))
    __mul__, __rmul__, __imul__ = operators(times, mul_)
    __truediv__, __rtruediv__, __itruediv__ = operators(over, true_divide_, divides=True)
    __floordiv__, __rfloordiv__, __ifloordiv__ = operators(floor_divide, floor_divide_)
    __mod__, __rmod__, __imod__ = operators(remainder, remainder_)
