"""What formulas count on and a GPU's library does not promise: bounds, limits, and results that are exact.

OpenCL and CUDA bound a function's error in units in the last place. So `tanh` may never reach 1, and a gradient
multiplies `1 - tanh(x)**2` by a large `x`. OpenCL may also give 0.99999994 for `3 / 3`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from lazygrad.codegen.builder import Builder
from lazygrad.codegen.ir import Reg
from lazygrad.graph.dtypes import float32, int32, int64
from lazygrad.graph.ops import Op

# By function: the limit that it tends to, and from where on it rounds to that in float32 and in float64.
_ODD = {Op.TANH: (1, 9.011, 19.07), Op.ERF: (1, 3.92, 5.922)}  # at both ends
_LEFTWARD = {Op.ERFC: (2, -3.833, -5.864), Op.EXPM1: (-1, -17.33, -37.43)}


def within_promises(b: Builder, op: str, args: Sequence[Reg], y: Reg) -> Reg:
    """`y`, which the device's library has computed, corrected where its error would matter."""
    x = args[0]
    if op in _ODD or op in _LEFTWARD:
        limit, single, double = (_ODD | _LEFTWARD)[Op(op)]
        edge = single if y.dtype is float32 else double
        if op in _ODD:
            is_flat = (b.op(Op.ABS, x) > edge) | (b.op(Op.ABS, y) > limit)
            return b.select(is_flat, b.op(Op.COPYSIGN, limit, x), y)
        return b.select((x < edge) | (y > limit if limit > 0 else y < limit), limit, y)
    if op in (Op.SIN, Op.COS):
        return b.select(b.op(Op.ABS, y) > 1, b.op(Op.COPYSIGN, 1, y), y)
    if op is Op.POW and x.constant == 2:
        return _power_of_two(b, args[1], y)
    if y.dtype is float32 and not b.target.rounds_division:
        if op is Op.DIV:
            return _refined(b, y, b.op(Op.FMA, -y, args[1], x), args[1])
        if op is Op.SQRT:
            return _refined(b, y, b.op(Op.FMA, -y, y, x), y + y)
    return y


def _power_of_two(b: Builder, exponent: Reg, y: Reg) -> Reg:
    """A whole power is put together from its bits, so that scaling by it rounds nothing."""
    integer, bias, digits = (int32, 127, 23) if y.dtype is float32 else (int64, 1023, 52)
    is_whole = b.op(Op.EQ, b.op(Op.RINT, exponent), exponent) & (b.op(Op.ABS, exponent) < bias)
    return b.select(is_whole, b.bitcast((b.cast(exponent, integer) + bias) << digits, y.dtype), y)


def _refined(b: Builder, y: Reg, residual: Reg, slope: Reg) -> Reg:
    """A step of Newton's method. It is left out where it would lose an infinity, or the sign of a zero."""
    step = b.op(Op.DIV, residual, slope)
    size = b.op(Op.ABS, step)
    return b.select((size > 0) & (size < math.inf), y + step, y)
