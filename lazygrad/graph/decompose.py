"""Convolution and attention in terms of contraction. These say what the primitives mean."""

from __future__ import annotations

import math
from collections.abc import Callable

from lazygrad.graph import build
from lazygrad.graph.heavy import Geometry, contract, matmul
from lazygrad.graph.math import exp, log
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Shape, Value, where


def grouped(x: Value, axis: int, groups: int) -> Value:
    return build.reshape(x, build.replaced(x.shape, axis, groups, x.shape[axis] // groups))


def channels_last(x: Value) -> Value:
    return build.stored(x, (0, *range(2, x.ndim), 1))


def _patches(x: Value, kernel: Shape, counts: Shape, geometry: Geometry) -> Value:
    """The windows of a padded image, as (batch, group, channel, *position, *tap). Only the image is stored."""
    x = grouped(channels_last(x), 1, geometry.groups)
    for axis, (length, count) in enumerate(zip(kernel, counts, strict=True)):
        x = build.window(x, axis + 3, length, geometry.stride[axis], geometry.dilation[axis], count)
    return x


def spatial_labels(name: str, geometry: Geometry) -> list[str]:
    return [f"{name}{axis}" for axis in range(len(geometry.stride))]


def _filter(patches: Value, weight: Value, channels: str, geometry: Geometry, shape: Shape) -> Value:
    """Contract patches with a weight whose channel axes are labelled "oc" or "co"; "c" is summed over."""
    places, taps = spatial_labels("place", geometry), spatial_labels("tap", geometry)
    weight, labels = grouped(weight, 0, geometry.groups), ["g", *channels, *taps]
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
    places, taps = spatial_labels("place", geometry), spatial_labels("tap", geometry)
    patches = _patches(build.pad(x, geometry.padding), node.shape[2:], g.shape[2:], geometry)
    labels = ["g", *taps, *"co"]
    out = contract(patches, [*"ngc", *places, *taps], grouped(g, 1, geometry.groups), [*"ngo", *places], labels)
    return build.reshape(build.permute(out, [labels.index(label) for label in (*"goc", *taps)]), node.shape)


def scores(node: Value) -> Value:
    return matmul(node.inputs[0], node.inputs[1], "qd,kd->qk")


def attention(node: Value) -> tuple[Value, ...]:
    (logits, v, *factor), (zero_if_blind,) = node.inputs, node.attrs
    last = logits.ndim - 1
    peak = build.reduce(logits, Op.MAX, [last], keepdim=True)
    blind = peak.eq(-math.inf) & zero_if_blind
    peak = where(blind, 0, peak)
    weights = exp(logits - peak)
    total = where(blind, 1, build.reduce(weights, Op.ADD, [last], keepdim=True))
    weights = weights / total * factor[0] if factor else weights / total
    output = matmul(weights.to(v.dtype), v).to(v.dtype)
    return output, build.reshape(peak, logits.shape[:-1]), build.reshape(log(total), logits.shape[:-1])


DECOMPOSITIONS: dict[Op, Callable[[Value], Value | tuple[Value, ...]]] = {
    Op.CONV: conv,
    Op.CONV_INPUT: conv_input,
    Op.CONV_WEIGHT: conv_weight,
    Op.SCORES: scores,
    Op.ATTENTION: attention,
}
