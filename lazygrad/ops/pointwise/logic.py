"""Comparisons, tests for special values, and logical and bitwise operations."""

from __future__ import annotations

import math

from lazygrad.core.aliasing.overlap import ELEMENTWISE
from lazygrad.core.base import Tensor
from lazygrad.core.composite import composite
from lazygrad.graph import build, dtypes
from lazygrad.graph import complex as cx
from lazygrad.graph import math as m
from lazygrad.graph.dtypes import DType
from lazygrad.graph.value import Value, float_type, where
from lazygrad.ops.exports import with_inplace
from lazygrad.ops.pointwise.define import Formula, Function, binary, operator, operators, pointwise, predicate, unary

__all__ = [
    "bitwise_and", "bitwise_left_shift", "bitwise_not", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "eq", "ge",
    "greater", "greater_equal", "gt", "isclose", "isfinite", "isinf", "isnan", "isneginf", "isposinf", "le", "less",
    "less_equal", "logical_and", "logical_not", "logical_or", "logical_xor", "lt", "ne", "not_equal", "signbit",
    "_LogicMethods",
]  # fmt: skip

equal_to = predicate("eq", Value.eq)
unequal_to = predicate("ne", Value.ne)
below = predicate("lt", lambda a, b: a < b)
at_most = predicate("le", lambda a, b: a <= b)
above = predicate("gt", lambda a, b: a > b)
at_least = predicate("ge", lambda a, b: a >= b)
eq, ne, lt, le, gt, ge = map(binary, (equal_to, unequal_to, below, at_most, above, at_least))


def finite(x: Value) -> Value:
    return finite(cx.real(x)) & finite(cx.imag(x)) if x.dtype.is_complex else abs(x) < math.inf


def _infinite(x: Value) -> Value:
    return _infinite(cx.real(x)) | _infinite(cx.imag(x)) if x.dtype.is_complex else abs(x).eq(math.inf)


def _float_test(name: str, formula: Formula, for_integers: bool = False) -> Function:
    def test(x: Value) -> Value:
        return formula(x) if x.dtype.is_inexact else build.full(x.shape, for_integers, dtypes.bool)

    return unary(predicate(name, test))


isnan = _float_test("isnan", m.isnan)
isinf = _float_test("isinf", _infinite)
isposinf = _float_test("isposinf", lambda x: x.eq(math.inf))
isneginf = _float_test("isneginf", lambda x: x.eq(-math.inf))
isfinite = _float_test("isfinite", finite, for_integers=True)
signbit = unary(predicate("signbit", lambda x: (m.copysign(1, x) if x.dtype.is_floating_point else x) < 0))


@composite
def _isclose(a: Value, b: Value, rtol: Value, atol: Value, *, equal_nan: bool) -> Value:
    if a.dtype is not b.dtype:
        raise RuntimeError(f"{a.dtype.name} did not match {b.dtype.name}")
    same = a.eq(b) | (m.isnan(a) & m.isnan(b)) if equal_nan else a.eq(b)
    a, b = a.to(float_type(a)).wide(), b.to(float_type(b)).wide()
    error = cx.magnitude(a - b)
    has_tolerance = (rtol + atol).ne(0)  # unequal integers can round to one float
    return same | (finite(error) & has_tolerance & (error <= atol + cx.magnitude(rtol * b)))


def isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    if rtol < 0 or atol < 0:
        raise RuntimeError(f"isclose: rtol and atol must not be negative, but are {rtol} and {atol}")
    return _isclose(input, other, rtol, atol, equal_nan=equal_nan)


def _truth(*operands: Value) -> DType:
    return dtypes.bool


logical_not = unary(predicate("logical_not", lambda x: ~x, _truth))
logical_and = binary(predicate("logical_and", lambda a, b: a & b, _truth))
logical_or = binary(predicate("logical_or", lambda a, b: a | b, _truth))
logical_xor = binary(predicate("logical_xor", lambda a, b: a ^ b, _truth))

both = pointwise(name="bitwise_and")(lambda a, b: a & b)
either = pointwise(name="bitwise_or")(lambda a, b: a | b)
one_of = pointwise(name="bitwise_xor")(lambda a, b: a ^ b)
bitwise_and, bitwise_or, bitwise_xor = map(binary, (both, either, one_of))
bitwise_not = unary(pointwise(name="bitwise_not")(lambda x: ~x))


def _shift_count(count: Value) -> tuple[Value, Value]:
    """Whether a count is within the width of its type, and the count or else the largest that is."""
    last = 8 * count.dtype.itemsize - 1
    within = (count >= 0) & (count <= last)
    return within, where(within, count, last).to(count.dtype)


@binary
@pointwise()
def bitwise_left_shift(x: Value, count: Value) -> Value:
    within, count = _shift_count(count)
    return where(within, x << count, 0)


@binary
@pointwise()
def bitwise_right_shift(x: Value, count: Value) -> Value:
    within, count = _shift_count(count)
    return x >> count if x.dtype.is_signed else where(within, x >> count, 0)


greater_equal, greater, less_equal, less, not_equal = ge, gt, le, lt, ne


class _LogicMethods:
    bitwise_and, bitwise_and_ = with_inplace(bitwise_and, ELEMENTWISE)
    bitwise_left_shift, bitwise_left_shift_ = with_inplace(bitwise_left_shift, ELEMENTWISE)
    bitwise_not, bitwise_not_ = with_inplace(bitwise_not, ELEMENTWISE)
    bitwise_or, bitwise_or_ = with_inplace(bitwise_or, ELEMENTWISE)
    bitwise_right_shift, bitwise_right_shift_ = with_inplace(bitwise_right_shift, ELEMENTWISE)
    bitwise_xor, bitwise_xor_ = with_inplace(bitwise_xor, ELEMENTWISE)
    eq, eq_ = with_inplace(eq, ELEMENTWISE)
    ge, ge_ = greater_equal, greater_equal_ = with_inplace(ge, ELEMENTWISE)
    gt, gt_ = greater, greater_ = with_inplace(gt, ELEMENTWISE)
    isclose = isclose
    isfinite = isfinite
    isinf = isinf
    isnan = isnan
    isneginf = isneginf
    isposinf = isposinf
    le, le_ = less_equal, less_equal_ = with_inplace(le, ELEMENTWISE)
    logical_and, logical_and_ = with_inplace(logical_and, ELEMENTWISE)
    logical_not, logical_not_ = with_inplace(logical_not, ELEMENTWISE)
    logical_or, logical_or_ = with_inplace(logical_or, ELEMENTWISE)
    logical_xor, logical_xor_ = with_inplace(logical_xor, ELEMENTWISE)
    lt, lt_ = less, less_ = with_inplace(lt, ELEMENTWISE)
    ne, ne_ = not_equal, not_equal_ = with_inplace(ne, ELEMENTWISE)
    signbit = signbit
    __invert__ = bitwise_not
    __and__, __rand__, __iand__ = operators(both, bitwise_and_)
    __or__, __ror__, __ior__ = operators(either, bitwise_or_)
    __xor__, __rxor__, __ixor__ = operators(one_of, bitwise_xor_)
    __lshift__, __rlshift__, __ilshift__ = operators(bitwise_left_shift, bitwise_left_shift_)
    __rshift__, __rrshift__, __irshift__ = operators(bitwise_right_shift, bitwise_right_shift_)
    __eq__, __ne__ = operator(equal_to), operator(unequal_to)  # type: ignore[assignment]
    __lt__, __le__, __gt__, __ge__ = operator(below), operator(at_most), operator(above), operator(at_least)
