"""Convolution and attention in terms of contraction. These say what the primitives mean."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from lazygrad.graph import build
from lazygrad.graph.heavy import Geometry, contract, matmul
from lazygrad.graph.math import exp, log
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Shape, Value, where


def _grouped(x: Value, axis: int, groups: int) -> Value:
    return build.reshape(x, build.replaced(x.shape, axis, groups, x.shape[axis] // groups))


def _channels_last(x: Value) -> Value:
    return build.stored(x, (0, *range(2, x.ndim), 1))


def _patches(x: Value, kernel: Shape, counts: Shape, geometry: Geometry) -> Value:
    """The windows of a padded image, as (batch, group, channel, *position, *tap). Only the image is stored."""
    x = _grouped(_channels_last(x), 1, geometry.groups)
    for axis, (length, count) in enumerate(zip(kernel, counts, strict=True)):
        x = build.window(x, axis + 3, length, geometry.stride[axis], geometry.dilation[axis], count)
    return x


def _labels(name: str, geometry: Geometry) -> list[str]:
    return [f"{name}{axis}" for axis in range(len(geometry.stride))]


def _filter(patches: Value, weight: Value, channels: str, geometry: Geometry, shape: Shape) -> Value:
    """Contract patches with a weight whose channel axes are labelled "oc" or "co"; "c" is summed over."""
    places, taps = _labels("place", geometry), _labels("tap", geometry)
    weight, labels = _grouped(weight, 0, geometry.groups), ["g", *channels, *taps]
    weight = build.stored(weight, [labels.index(label) for label in ("g", *taps, "c", "o")])
    out = contract(patches, [*"ngc", *places, *taps], weight, labels, ["n", *places, *"go"])
    return build.move_axis(build.reshape(out, (shape[0], *shape[2:], shape[1])), len(shape) - 1, 1)


def conv(node: Value) -> Value:
    (x, weight), (geometry,) = node.inputs, node.attrs
    patches = _patches(build.pad(x, geometry.padding), weight.shape[2:], node.shape[2:], geometry)
    return _filter(patches, weight, "oc", geometry, node.shape)


def conv_input(node: Value) -> Value:
    """Spread the gradient out by the stride, then convolve it with the mirrored kernel."""
    (g, weight), (geometry,) = node.inputs, node.attrs
    kernel, space = weight.shape[2:], node.shape[2:]
    reach = [gap * (length - 1) for gap, length in zip(geometry.dilation, kernel, strict=True)]
    canvas = build.full((*g.shape[:2], *(n + r for n, r in zip(space, reach, strict=True))), 0, g.dtype)
    starts = [r - before for r, (before, _) in zip(reach, geometry.padding, strict=True)]
    spread = build.update(canvas, g, (0, 0, *starts), (1, 1, *geometry.stride))  # what falls outside is dropped
    patches = _patches(spread, kernel, space, geometry._replace(stride=(1,) * len(space)))
    return _filter(patches, build.flip(weight, range(2, weight.ndim)), "co", geometry, node.shape)


def conv_weight(node: Value) -> Value:
    (x, g), (geometry,) = node.inputs, node.attrs
    places, taps = _labels("place", geometry), _labels("tap", geometry)
    patches = _patches(build.pad(x, geometry.padding), node.shape[2:], g.shape[2:], geometry)
    labels = ["g", *taps, *"co"]
    out = contract(patches, [*"ngc", *places, *taps], _grouped(g, 1, geometry.groups), [*"ngo", *places], labels)
    return build.reshape(build.permute(out, [labels.index(label) for label in (*"goc", *taps)]), node.shape)


def attention_weights(q: Value, k: Value, scale: Value, bias: Sequence[Value], causal: bool) -> tuple[Value, Value]:
    """The softmax of the scores, and each row's log-sum-exp."""
    scores = matmul(q, k, "qd,kd->qk") * scale
    last = scores.ndim - 1
    for extra in bias:
        scores = scores + extra.to(scores.dtype)
    if causal:
        hidden = build.positions(scores.shape, last - 1) < build.positions(scores.shape, last)
        scores = where(hidden, -math.inf, scores)
    peak = build.stop_gradient(build.reduce(scores, Op.MAX, [last], keepdim=True))
    blind = peak.eq(-math.inf)
    weights = exp(scores - where(blind, 0, peak))
    total = where(blind, 1, build.reduce(weights, Op.ADD, [last], keepdim=True))
    return weights / total, build.reshape(peak + log(total), scores.shape[:-1])


def attention(node: Value) -> tuple[Value, ...]:
    q, k, v, scale, *bias = node.inputs
    weights, log_sum = attention_weights(q, k, scale, bias, *node.attrs)
    return matmul(weights.to(v.dtype), v).to(v.dtype), log_sum


def attention_grad(node: Value) -> tuple[Value, ...]:
    g, _, _, q, k, v, scale, *bias = node.inputs
    weights, _ = attention_weights(q, k, scale, bias, *node.attrs)
    pull = matmul(g, v, "qd,kd->qk") * weights
    scores = ((pull - weights * build.reduce(pull, Op.ADD, [pull.ndim - 1], keepdim=True)) * scale).to(q.dtype)
    gradients = matmul(scores, k), matmul(scores, q, "qk,qd->kd"), matmul(weights.to(v.dtype), g, "qk,qd->kd")
    return tuple(x.to(q.dtype) for x in gradients)


DECOMPOSITIONS: dict[Op, Callable[[Value], Value | tuple[Value, ...]]] = {
    Op.CONV: conv,
    Op.CONV_INPUT: conv_input,
    Op.CONV_WEIGHT: conv_weight,
    Op.ATTENTION: attention,
    Op.ATTENTION_GRAD: attention_grad,
}
