"""Operations whose result is, at each place, one of their operands."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes

from lazygrad.core.aliasing.overlap import ELEMENTWISE, WriteEffect
from lazygrad.core.arguments import check_fill
from lazygrad.core.base import Tensor
from lazygrad.core.composite import composite
from lazygrad.graph import build, dtypes, value
from lazygrad.graph import complex as cx
from lazygrad.graph import math as m
from lazygrad.graph.value import Value
from lazygrad.ops.exports import with_inplace
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.pointwise.define import Operand, binary, pointwise, unless_overflowed
from lazygrad.ops.pointwise.logic import finite

__all__ = [
    "clamp", "clamp_max", "clamp_min", "clip", "fmax", "fmin", "masked_fill", "maximum", "minimum", "nan_to_num",
    "where", "_SelectionMethods",
]  # fmt: skip

maximum = binary(pointwise(name="maximum", round_scalars=True)(m.maximum))
minimum = binary(pointwise(name="minimum", round_scalars=True)(m.minimum))


@binary
@pointwise(round_scalars=True)
def fmax(a: Value, b: Value) -> Value:
    return value.where((a >= b) | m.isnan(b), a, b)


@binary
@pointwise(round_scalars=True)
def fmin(a: Value, b: Value) -> Value:
    return value.where((a <= b) | m.isnan(b), a, b)


def _routed(g: Value, *conditions: Value) -> list[Value]:
    return [value.where(condition, g, 0) for condition in conditions]


@pointwise(round_scalars=True)
def _clamp_min(x: Value, low: Value) -> Value:
    return build.with_gradient(m.maximum(x, low), lambda g, _, x, low: _routed(g, x >= low, x < low), x, low)


@pointwise(round_scalars=True)
def _clamp_max(x: Value, high: Value) -> Value:
    return build.with_gradient(m.minimum(x, high), lambda g, _, x, high: _routed(g, x <= high, x > high), x, high)


@pointwise(round_scalars=True)
def _clamp(x: Value, low: Value, high: Value) -> Value:
    def gradient(g: Value, _: Value, x: Value, low: Value, high: Value) -> list[Value]:
        return _routed(g, (x >= low) & (x <= high), (x < low) & (low < high), (x > high) | (high < low))

    return build.with_gradient(m.minimum(m.maximum(x, low), high), gradient, x, low, high)


@common_keywords
def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    if min is None and max is None:
        raise RuntimeError("clamp: At least one of 'min' or 'max' must not be None")
    if min is None:
        result = _clamp_max(input, max)
    else:
        result = _clamp_min(input, min) if max is None else _clamp(input, min, max)
    return unless_overflowed("clamp", result, min, max)


@common_keywords
def clamp_min(input: Tensor, min: Operand) -> Tensor:
    return unless_overflowed("clamp_min", _clamp_min(input, min), min)


@common_keywords
def clamp_max(input: Tensor, max: Operand) -> Tensor:
    return unless_overflowed("clamp_max", _clamp_max(input, max), max)


@composite
def _where(condition: Value, a: Value | None, b: Value | None) -> Value:
    if a is None or b is None:
        raise TypeError("give both input and other, or neither")
    if condition.dtype not in (dtypes.bool, dtypes.uint8):
        raise RuntimeError(f"the condition must be a boolean tensor, not {condition.dtype.name}")
    return value.where(condition, a, b)


@common_keywords
def where(condition: Tensor, input: Operand | None = None, other: Operand | None = None) -> Any:
    """`input` where the condition holds, and else `other`. Without those two, the coordinates at which it holds."""
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    return unless_overflowed("where", _where(condition, input, other), input, other)


def where_method(self: Tensor, condition: Tensor, other: Operand) -> Tensor:
    return unless_overflowed("where", _where(condition, self, other), other)


@composite
def _masked_fill(x: Value, mask: Value, fill: Value) -> Value:
    if mask.dtype is not dtypes.bool:
        raise RuntimeError(f"the mask must be a boolean tensor, not {mask.dtype.name}")
    if fill.shape:
        raise RuntimeError(f"the value must be a number or have no dimensions, but has shape {fill.shape}")
    return value.where(mask, fill.to(x.dtype), x)


def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    check_fill("masked_fill", value, input)
    return _masked_fill(input, mask, value)


@composite
def _nan_to_num(x: Value, nan: Value | None, posinf: Value | None, neginf: Value | None) -> Value:
    if x.dtype.is_complex:
        return cx.by_parts(lambda part: _nan_to_num(part, nan, posinf, neginf), x)
    if not x.dtype.is_floating_point:
        return x
    largest = float(ml_dtypes.finfo(x.dtype.numpy).max)
    result = value.where(m.isnan(x), 0 if nan is None else nan, x)
    result = value.where(x.eq(math.inf), largest if posinf is None else posinf, result)
    result = value.where(x.eq(-math.inf), -largest if neginf is None else neginf, result)
    return build.with_gradient(result.to(x.dtype), lambda g, _, x: [g * finite(x).to(g.dtype)], x)


@common_keywords
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    return _nan_to_num(input, nan, posinf, neginf)


clip = clamp


class _SelectionMethods:
    clamp, clamp_ = clip, clip_ = with_inplace(clamp, ELEMENTWISE)
    clamp_max, clamp_max_ = with_inplace(clamp_max, ELEMENTWISE)
    clamp_min, clamp_min_ = with_inplace(clamp_min, ELEMENTWISE)
    fmax = fmax
    fmin = fmin
    masked_fill, masked_fill_ = with_inplace(masked_fill, WriteEffect.MASKED)
    maximum = maximum
    minimum = minimum
    nan_to_num, nan_to_num_ = with_inplace(nan_to_num, ELEMENTWISE)
    where = where_method
