"""The gradient of each primitive, as more primitives.

A rule takes the gradient of a node, the node and its operands. It gives a gradient or None for each operand. One for a
holomorphic function multiplies by the plain derivative, and `reverse.pull` conjugates that.
"""

from __future__ import annotations

import math

from lazygrad.graph import build, heavy
from lazygrad.graph import complex as cx
from lazygrad.graph import math as m
from lazygrad.graph.build import Rule
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, where


def _power(g: Value, y: Value, base: Value, exponent: Value) -> list[Value]:
    """With an exponent of 0 the base gets 0, whatever `g` is. The unused slope stays finite for second gradients."""
    is_flat = exponent.eq(0)
    slope = exponent * m.power(base, where(is_flat, 0, exponent - 1))
    is_natural = (cx.real(exponent) >= 0) & cx.imag(exponent).eq(0) if y.dtype.is_complex else exponent >= 0
    return [where(is_flat, 0, g * slope), g * where(base.eq(0) & is_natural, 0, y * m.log(base))]


def _extremum(g: Value, first_loses: Value, second_loses: Value, tied: Value) -> list[Value]:
    share = where(tied, g * 0.5, g)
    return [where(first_loses, 0, share), where(second_loses, 0, share)]


def _reduce(g: Value, y: Value, x: Value) -> list[Value]:
    combine, axes = y.attrs
    kept = build.kept_shape(x.shape, axes)
    g = build.reshape(g, kept)
    if combine is Op.ADD:
        return [g.broadcast_to(x.shape)]
    if combine is Op.MUL:
        return [g * _product_of_others(x, axes)]
    winners = x.eq(build.reshape(y, kept)).to(x.dtype)
    return [g / build.reduce(winners, Op.ADD, axes, keepdim=True) * winners]


def _product_of_others(x: Value, axes: tuple[int, ...]) -> Value:
    """Divides by no zero. Zeros enter as a sum of the zeros themselves, which keeps second derivatives right."""
    zero = x.eq(0)
    safe, zeros, marks = where(zero, 1, x), where(zero, x, 0), zero.to(x.dtype.to_real())
    other_zeros = build.reduce(marks, Op.ADD, axes, keepdim=True) - marks
    lone_zero = build.reduce(zeros, Op.ADD, axes, keepdim=True) - zeros
    factor = where(other_zeros.eq(0), 1, where(other_zeros.eq(1), lone_zero, 0))
    result = build.reduce(safe, Op.MUL, axes, keepdim=True) / safe * factor
    # An element's own infinity or NaN must not reach its zero, nor may an overflow.
    wild = (m.isnan(x) | cx.magnitude(x).eq(math.inf)).to(marks.dtype)
    is_zero = (other_zeros > 0) & build.reduce(wild, Op.ADD, axes, keepdim=True).eq(wild)
    if len(axes) == x.ndim:  # PyTorch then looks no further than two zeros
        is_zero = is_zero | (other_zeros + marks > 1)
    return where(is_zero & m.isnan(result), 0, result)


def _diagonal(g: Value, y: Value, x: Value) -> list[Value]:
    on_diagonal = build.positions(x.shape, x.ndim - 1).eq(build.positions(x.shape, x.ndim - 2))
    return [where(on_diagonal, build.unsqueeze(g, g.ndim), 0)]


def _update(g: Value, y: Value, base: Value, value: Value, *starts: Value) -> list[Value]:
    steps = y.attrs[0]
    return [build.update(g, build.zeros_like(value), starts, steps), build.updated_part(g, value.shape, starts, steps)]


def _scatter(g: Value, y: Value, base: Value, value: Value, *at: Value) -> list[Value]:
    (combine,) = y.attrs
    if combine is Op.ADD:
        return [g, build.gather(g, at)]
    if combine is None:
        return [build.scatter(g, at, build.zeros_like(value)), build.gather(g, at)]
    if combine is Op.MUL:
        zero = value.eq(0)
        safe, ones = where(zero, 1, value), build.full(base.shape, 1, base.dtype)
        other_zeros = build.gather(build.scatter(ones - 1, at, zero, Op.ADD), at) - zero.to(base.dtype)
        others = where(other_zeros > 0, 0, build.gather(g * build.scatter(base, at, safe, Op.MUL), at) / safe)
        return [g * build.scatter(ones, at, value, Op.MUL), others]
    kept, won = base.eq(y).to(y.dtype), value.eq(build.gather(y, at)).to(y.dtype)
    share = g / build.scatter(kept, at, won, Op.ADD)
    return [share * kept, build.gather(share, at) * won]


def _contract(g: Value, y: Value, a: Value, b: Value) -> list[Value]:
    left, right, result, tf32 = y.attrs
    g = g.to(a.dtype)
    return [heavy.contract(g, result, b, right, left, tf32), heavy.contract(g, result, a, left, right, tf32)]


CONVOLUTION_ROLES = {  # of each one's two operands, and of its result
    Op.CONV: ("image", "weight", "output"),
    Op.CONV_INPUT: ("output", "weight", "image"),
    Op.CONV_WEIGHT: ("image", "output", "weight"),
}


def _convolution(g: Value, y: Value, a: Value, b: Value) -> list[Value]:
    """The three convolutions are the partial derivatives of one trilinear form of image, weight and output."""
    roles = CONVOLUTION_ROLES
    given = dict(zip(roles[y.op], (a, b, g.to(a.dtype)), strict=True))
    made = {
        result: heavy.convolution(op, given[first], given[second], y.attrs[0], given[result].shape)
        for op, (first, second, result) in roles.items()
    }
    return [made[role] for role in roles[y.op][:2]]


def _scores(g: Value, y: Value, a: Value, b: Value) -> list[Value]:
    g = g.to(a.dtype)
    return [heavy.matmul(g, b), heavy.matmul(g, a, "qk,qd->kd")]


def attention_weights(node: Value) -> Value:
    """The softmax of its logits, from what it has found out about each row."""
    logits, (_, peak, log_total) = node.inputs[0], heavy.attention_results(node)
    return m.exp(logits - build.unsqueeze(peak, logits.ndim - 1) - build.unsqueeze(log_total, logits.ndim - 1))


def attention(g: Value, node: Value, position: int) -> list[Value]:
    """For the gradient of one of its results. Any shift would do as the peak, so that counts as a constant."""
    logits, v, *factor = node.inputs
    output, weights, last = heavy.attention_results(node)[0], attention_weights(node), logits.ndim - 1
    if position:
        return [weights * build.unsqueeze(g, last)] if position == 2 else []
    pull, mean_pull = heavy.scores(g, v), build.reduce(g.wide() * output.wide(), Op.ADD, [last], keepdim=True)
    kept_weights, kept_pull = (x * factor[0] if factor else x for x in (weights, pull))
    by_v = heavy.matmul(kept_weights.to(v.dtype), g, "qk,qd->kd")
    return [weights * (kept_pull - mean_pull), by_v, weights * pull]


def _flat(g: Value, y: Value, x: Value) -> list[Value]:
    return [build.zeros_like(x)]


RULES: dict[Op, Rule] = {
    Op.CAST: lambda g, y, x: [g],
    Op.BITCAST: lambda g, y, x: [],
    Op.WHERE: lambda g, y, c, a, b: [None, where(c, g, 0), where(c, 0, g)],
    Op.NEG: lambda g, y, x: [-g],
    Op.ABS: lambda g, y, x: [g * m.sign(x)],
    Op.ADD: lambda g, y, a, b: [g, g],
    Op.SUB: lambda g, y, a, b: [g, -g],
    Op.MUL: lambda g, y, a, b: [g * b, g * a],
    Op.FMA: lambda g, y, a, b, c: [g * b, g * a, g],
    Op.DIV: lambda g, y, a, b: [g / b, -g * (a / b / b)],
    Op.REM: lambda g, y, a, b: [g, -g * m.trunc(a / b)],
    Op.MAX: lambda g, y, a, b: _extremum(g, a < b, b < a, a.eq(b)),
    Op.MIN: lambda g, y, a, b: _extremum(g, a > b, b > a, a.eq(b)),
    Op.FLOOR: _flat,
    Op.CEIL: _flat,
    Op.TRUNC: _flat,
    Op.RINT: _flat,
    Op.COPYSIGN: lambda g, y, a, b: [g * m.sign(a) * m.copysign(1, b), None],
    Op.SQRT: lambda g, y, x: [g / (2 * y)],
    Op.FAST_EXP2: lambda g, y, x: [g * y * math.log(2)],
    Op.FAST_RECIPROCAL: lambda g, y, x: [-g * y * y],
    Op.EXP: lambda g, y, x: [g * y],
    Op.EXPM1: lambda g, y, x: [g * (y + 1)],
    Op.LOG: lambda g, y, x: [g / x],
    Op.LOG2: lambda g, y, x: [g / (x * math.log(2))],
    Op.LOG10: lambda g, y, x: [g / (x * math.log(10))],
    Op.LOG1P: lambda g, y, x: [g / (x + 1)],
    Op.POW: _power,
    Op.HYPOT: lambda g, y, a, b: [g * (a / y), g * (b / y)],
    Op.SIN: lambda g, y, x: [g * m.cos(x)],
    Op.COS: lambda g, y, x: [-g * m.sin(x)],
    Op.TAN: lambda g, y, x: [g * (1 + y * y)],
    Op.ASIN: lambda g, y, x: [g * m.rsqrt(1 - x * x)],
    Op.ACOS: lambda g, y, x: [-g * m.rsqrt(1 - x * x)],
    Op.ATAN: lambda g, y, x: [g / (1 + x * x)],
    Op.ATAN2: lambda g, y, a, b: [g * b / (a * a + b * b), -g * a / (a * a + b * b)],
    Op.SINH: lambda g, y, x: [g * m.cosh(x)],
    Op.COSH: lambda g, y, x: [g * m.sinh(x)],
    Op.TANH: lambda g, y, x: [g * (1 - y * y)],
    Op.ASINH: lambda g, y, x: [g * m.rsqrt(x * x + 1)],
    Op.ACOSH: lambda g, y, x: [g * (m.rsqrt(x - 1) * m.rsqrt(x + 1) if x.dtype.is_complex else m.rsqrt(x * x - 1))],
    Op.ATANH: lambda g, y, x: [g / (1 - x * x)],
    Op.ERF: lambda g, y, x: [g * m.exp(-(x * x)) * (2 / math.sqrt(math.pi))],
    Op.ERFC: lambda g, y, x: [g * m.exp(-(x * x)) * (-2 / math.sqrt(math.pi))],
    Op.RESHAPE: lambda g, y, x: [build.reshape(g, x.shape)],
    Op.BROADCAST: lambda g, y, x: [g],
    Op.PERMUTE: lambda g, y, x: [build.permute(g, build.inverse(y.attrs[0]))],
    Op.FLIP: lambda g, y, x: [build.flip(g, y.attrs[0])],
    Op.SLICE: lambda g, y, x, start: [build.update_axis(build.zeros_like(x), g, y.attrs[0], start, y.attrs[1])],
    Op.DIAGONAL: _diagonal,
    Op.WINDOW: lambda g, y, x: [build.fold(g, y.attrs[0], x.shape[y.attrs[0]], *y.attrs[1:])],
    Op.COMPLEX: lambda g, y, re, im: [cx.real(g), cx.imag(g)],
    Op.REAL: lambda g, y, z: [g],
    Op.IMAG: lambda g, y, z: [cx.from_parts(build.zeros_like(g), g)],
    Op.CONJ: lambda g, y, z: [cx.conj(g)],
    Op.AS_REAL: lambda g, y, z: [cx.as_complex(g)],
    Op.AS_COMPLEX: lambda g, y, x: [cx.as_real(g)],
    Op.UPDATE: _update,
    Op.GATHER: lambda g, y, x, *at: [build.scatter(build.zeros_like(x), at, g, Op.ADD)],
    Op.SCATTER: _scatter,
    Op.REDUCE: _reduce,
    Op.CONTRACT: _contract,
    Op.CONV: _convolution,
    Op.CONV_INPUT: _convolution,
    Op.CONV_WEIGHT: _convolution,
    Op.SCORES: _scores,
    Op.COPY: lambda g, y, x: [g],
    Op.CUSTOM: lambda g, y, result, *operands: [None, *y.attrs[0](g, y, *operands)],
}
