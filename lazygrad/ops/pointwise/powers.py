"""Powers. The common exponents are products and roots, and integer powers wrap as products do."""

from __future__ import annotations

import numpy as np

from lazygrad.core.aliasing.overlap import ELEMENTWISE
from lazygrad.core.base import Tensor, TensorBase
from lazygrad.core.complex_support import has_complex
from lazygrad.core.composite import Composite, allowing_writes
from lazygrad.graph import build, dtypes
from lazygrad.graph import math as m
from lazygrad.graph.dtypes import Number
from lazygrad.graph.value import Value, float_type, result_type, where
from lazygrad.ops.exports import with_inplace
from lazygrad.ops.keywords import common_keywords, write_out
from lazygrad.ops.pointwise.define import Formula, Operand, full_precision, operators, pointwise, unless_overflowed

__all__ = ["float_power", "ldexp", "pow", "square", "_PowersMethods"]

_WHOLE = (int, np.integer)
_SMALL: dict[Number, Formula] = {
    0: lambda x: build.full(x.shape, 1, x.dtype),
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: m.sqrt,
    -0.5: m.rsqrt,
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}


def fixed_power(x: Value, exponent: Number) -> Value:
    """`x` to an exponent that is known when tracing. The gradient reads `x` and not the result."""

    def gradient(g: Value, _: Value, x: Value) -> list[Value]:
        return [g * (exponent * fixed_power(x, exponent - 1))] if exponent else []

    return build.with_gradient(_SMALL[exponent](x) if exponent in _SMALL else m.power(x, exponent), gradient, x)


def _small_power(x: Value, *, exponent: Number) -> Value:
    dtype = result_type(x, exponent)
    return fixed_power(x.to(dtype).wide(), exponent).to(dtype)


def _integer_power(base: Value, exponent: Value) -> Value:
    """An integer power, by repeated squaring. A negative exponent gives 0, except for the bases 1 and -1."""
    result, square = where((exponent & 1).ne(0), base, 1), base
    for bit in range(1, 8 * base.dtype.itemsize - base.dtype.is_signed):
        square = square * square
        result = where((exponent & (1 << bit)).ne(0), result * square, result)
    return where((exponent < 0) & abs(base).ne(1), 0, result)


@pointwise(round_scalars=True)
def _pow(base: Value, exponent: Value) -> Value:
    if base.dtype is dtypes.bool:
        raise RuntimeError("powers are not defined on bool")
    return m.power(base, exponent) if base.dtype.is_inexact else _integer_power(base, exponent)


_small_pow = Composite(_small_power, "pow")


def pow(input: Operand, exponent: Operand, *, out: Tensor | None = None) -> Tensor:
    input, is_negative = full_precision(input), isinstance(exponent, _WHOLE) and exponent < 0
    if is_negative and isinstance(input, TensorBase) and not input.dtype.is_inexact:
        raise RuntimeError("pow: Integers to negative integer powers are not allowed")
    if type(exponent) in (int, float, bool) and exponent in _SMALL:
        result = _small_pow(input, exponent=exponent)
    else:
        result = unless_overflowed("pow", _pow(input, full_precision(exponent)), exponent)
    return result if out is None else write_out(out, result)


def square(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    return pow(input, 2, out=out)


@common_keywords
def float_power(input: Operand, exponent: Operand) -> Tensor:
    is_complex = has_complex([input, exponent]) or complex in (type(input), type(exponent))
    dtype = dtypes.complex128 if is_complex else dtypes.float64
    base, power = (x.to(dtype) if hasattr(x, "to") else x for x in (input, exponent))
    return base**power  # type: ignore[return-value]


@allowing_writes
@pointwise(float_type)
def _ldexp(x: Value, exponent: Value, *, whole: bool) -> Value:
    """`x * 2 ** exponent`. An integer exponent is applied in thirds, since the power alone can overflow."""
    if not whole:
        return x * m.power(2, exponent)
    reach = 3000 if x.dtype is dtypes.float64 else 360  # enough to take any number to zero or to infinity
    exponent = m.minimum(m.maximum(exponent, -reach), reach)
    third = m.trunc(exponent / 3)
    return x * m.power(2, third) * m.power(2, third) * m.power(2, exponent - 2 * third)


def ldexp(input: Operand, other: Operand, *, out: Tensor | None = None) -> Tensor:
    result = _ldexp(input, other, whole=isinstance(other, TensorBase) and not other.dtype.is_floating_point)
    return result if out is None else write_out(out, result)


class _PowersMethods:
    float_power, float_power_ = with_inplace(float_power, ELEMENTWISE)
    ldexp, ldexp_ = with_inplace(ldexp, ELEMENTWISE)
    pow, pow_ = with_inplace(pow, ELEMENTWISE)
    square, square_ = with_inplace(square, ELEMENTWISE)
    __pow__, __rpow__, __ipow__ = operators(pow, pow_)
