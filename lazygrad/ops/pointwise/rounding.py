"""Rounding to whole numbers, and signs. Integers keep their dtype."""

from __future__ import annotations

from lazygrad.core.aliasing.overlap import ELEMENTWISE
from lazygrad.core.base import Tensor
from lazygrad.graph import dtypes
from lazygrad.graph import math as m
from lazygrad.graph.value import Value
from lazygrad.ops.exports import with_inplace
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.pointwise.define import Formula, Function, pointwise, unary

__all__ = ["ceil", "fix", "floor", "frac", "round", "sign", "trunc", "_RoundingMethods"]


def _rounding(name: str, formula: Formula) -> Function:
    return unary(pointwise(name=name)(lambda x: formula(x) if x.dtype.is_floating_point else x))


floor = _rounding("floor", m.floor)
ceil = _rounding("ceil", m.ceil)
trunc = fix = _rounding("trunc", m.trunc)
frac = unary(pointwise(name="frac")(lambda x: x - m.trunc(x)))
sign = unary(pointwise(name="sign")(lambda x: x if x.dtype is dtypes.bool else m.sign(x)))


@pointwise()
def _round(x: Value, *, decimals: int) -> Value:
    if not decimals:
        return m.rint(x) if x.dtype.is_floating_point else x
    if not x.dtype.is_floating_point:
        raise NotImplementedError(f"decimals is not supported for {x.dtype.name}")
    scale = 10.0 ** abs(decimals)
    return m.rint(x * scale) / scale if decimals > 0 else m.rint(x / scale) * scale


@common_keywords
def round(input: Tensor, decimals: int = 0) -> Tensor:
    return _round(input, decimals=decimals)


class _RoundingMethods:
    ceil, ceil_ = with_inplace(ceil, ELEMENTWISE)
    floor, floor_ = with_inplace(floor, ELEMENTWISE)
    frac, frac_ = with_inplace(frac, ELEMENTWISE)
    round, round_ = with_inplace(round, ELEMENTWISE)
    sign, sign_ = with_inplace(sign, ELEMENTWISE)
    trunc, trunc_ = fix, fix_ = with_inplace(trunc, ELEMENTWISE)
