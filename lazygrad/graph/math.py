"""Elementwise functions on graph values. Operands promote and broadcast as in PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable

from lazygrad.graph.dtypes import DType
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Operand, Value, elementwise


def _function(op: Op) -> Callable[..., Value]:
    def apply(*operands: Operand) -> Value:
        return elementwise(op, *operands)

    return apply


fma = _function(Op.FMA)
quotient = _function(Op.DIV)  # of integers: rounded toward zero
fmod = _function(Op.REM)
maximum = _function(Op.MAX)
minimum = _function(Op.MIN)
floor = _function(Op.FLOOR)
ceil = _function(Op.CEIL)
trunc = _function(Op.TRUNC)
rint = _function(Op.RINT)
copysign = _function(Op.COPYSIGN)
sqrt = _function(Op.SQRT)
fast_exp2 = _function(Op.FAST_EXP2)
fast_reciprocal = _function(Op.FAST_RECIPROCAL)
exp = _function(Op.EXP)
expm1 = _function(Op.EXPM1)
log = _function(Op.LOG)
log2 = _function(Op.LOG2)
log10 = _function(Op.LOG10)
log1p = _function(Op.LOG1P)
power = _function(Op.POW)
hypot = _function(Op.HYPOT)
sin = _function(Op.SIN)
cos = _function(Op.COS)
tan = _function(Op.TAN)
asin = _function(Op.ASIN)
acos = _function(Op.ACOS)
atan = _function(Op.ATAN)
atan2 = _function(Op.ATAN2)
sinh = _function(Op.SINH)
cosh = _function(Op.COSH)
tanh = _function(Op.TANH)
asinh = _function(Op.ASINH)
acosh = _function(Op.ACOSH)
atanh = _function(Op.ATANH)
erf = _function(Op.ERF)
erfc = _function(Op.ERFC)


def fast_exp(x: Value) -> Value:
    """An exponential for the terms of a softmax. Its error grows with `x`, like that of the subtraction before."""
    return exp(x) if x.dtype.itemsize > 4 else fast_exp2(x * math.log2(math.e))


def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x)


def isnan(x: Value) -> Value:
    return x.ne(x)


def sign(x: Value) -> Value:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def bitcast(x: Value, dtype: DType) -> Value:
    if dtype.itemsize != x.dtype.itemsize or 0 in (dtype.rank, x.dtype.rank):
        raise NotImplementedError(f"the bits of {x.dtype.name} cannot be read as {dtype.name}")
    return Value(Op.BITCAST, (x,), (), x.shape, dtype)
