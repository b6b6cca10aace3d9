"""Constructors for contraction, convolution and attention, which stay whole through differentiation."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from lazygrad.graph import dtypes
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Operand, Shape, Value, constant

Labels = Sequence[Hashable]


class Geometry(NamedTuple):
    """A convolution's settings, with an entry for each spatial axis. Padding is (before, after)."""

    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int


def contract(a: Value, a_labels: Labels, b: Value, b_labels: Labels, labels: Labels) -> Value:
    """Einsum of two operands of one dtype. Each label stands in two or three of the lists, and once in each."""
    extents = dict(zip((*a_labels, *b_labels), a.shape + b.shape, strict=True))
    number = {label: position for position, label in enumerate(extents)}
    attrs = tuple(tuple(number[label] for label in part) for part in (a_labels, b_labels, labels))
    return Value(Op.CONTRACT, (a, b), attrs, tuple(extents[label] for label in labels), dtypes.widened(a.dtype))


def matmul(a: Value, b: Value, form: str = "mk,kn->mn") -> Value:
    """A product over the last two axes of operands that have the same batch axes."""
    batch = range(a.ndim - 2)
    left, right, result = ([*batch, *part] for part in form.replace("->", ",").split(","))
    return contract(a, left, b, right, result)


def conv(x: Value, weight: Value, geometry: Geometry) -> Value:
    """`x` is (batch, channels, *space) and `weight` is (filters, channels / groups, *kernel)."""
    axes = zip(x.shape[2:], weight.shape[2:], geometry.stride, geometry.padding, geometry.dilation, strict=True)
    space = [(extent + sum(pads) - gap * (kernel - 1) - 1) // step + 1 for extent, kernel, step, pads, gap in axes]
    return convolution(Op.CONV, x, weight, geometry, (x.shape[0], weight.shape[0], *space))


def convolution(op: Op, a: Value, b: Value, geometry: Geometry, shape: Shape) -> Value:
    """CONV, CONV_INPUT or CONV_WEIGHT, with a result of the given shape."""
    return Value(op, (a, b), (geometry,), shape, dtypes.widened(a.dtype))


def result(node: Value, position: int, shape: Shape, dtype: dtypes.DType) -> Value:
    return Value(Op.RESULT, (node,), (position,), shape, dtype)


def attention(q: Value, k: Value, v: Value, scale: Operand, bias: Value | None, causal: bool) -> tuple[Value, Value]:
    """`softmax(q @ k.T * scale + bias) @ v`, and each row's log-sum-exp. A row that sees no key gives zeros.

    The operands have the same batch axes, and the bias has the shape of the scores and takes no gradient.
    """
    wide = dtypes.widened(q.dtype)
    inputs = (q, k, v, constant(scale, wide), *(() if bias is None else (bias,)))
    node = Value(Op.ATTENTION, inputs, (causal,), (), q.dtype)
    return result(node, 0, (*q.shape[:-1], v.shape[-1]), q.dtype), result(node, 1, q.shape[:-1], wide)
