"""Depthwise convolution, computed directly. It has no channels to sum over, so it keeps the image's layout."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from lazygrad.graph import build
from lazygrad.graph.decompose import spatial_labels
from lazygrad.graph.heavy import Geometry, contract
from lazygrad.graph.math import fma
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value

MAX_TAPS = 49  # each is written out


def is_depthwise(node: Value) -> bool:
    weight = node if node.op is Op.CONV_WEIGHT else node.inputs[1]
    is_small = all(isinstance(n, int) for n in weight.shape[2:]) and math.prod(weight.shape[2:]) <= MAX_TAPS
    return is_small and weight.shape[:2] == (node.attrs[0].groups, 1) and node.dtype.is_floating_point


def _windows(
    x: Value,
    starts: Sequence[Any],
    spacing: Sequence[int],
    kernel: Sequence[int],
    space: Sequence[Any],
    geometry: Geometry,
) -> Value:
    """The windows of the image laid out on a canvas of zeros, as (batch, channel, *place, *tap)."""
    axes = list(zip(kernel, geometry.stride, geometry.dilation, space, strict=True))
    canvas = [(windows - 1) * step + (taps - 1) * gap + 1 for taps, step, gap, windows in axes]
    x = build.update(
        build.full((*x.shape[:2], *canvas), 0, x.dtype), build.stored_anyhow(x), (0, 0, *starts), (1, 1, *spacing)
    )
    for position, axis in enumerate(axes, 2):
        x = build.window(x, position, *axis)
    return x


def _weighted_sum(windows: Value, weight: Value) -> Value:
    kernel = weight.shape[2:]
    shape, total = windows.shape[: -len(kernel)], None
    for tap in itertools.product(*map(range, kernel)):
        x, w = windows, weight
        for axis, place in enumerate(tap):
            x, w = build.narrow(x, len(shape) + axis, place, 1), build.narrow(w, 2 + axis, place, 1)
        x, w = build.reshape(x, shape).wide(), build.reshape(w, (weight.shape[0], *[1] * len(kernel))).wide()
        total = x * w if total is None else fma(x, w, total)
    assert total is not None
    return total


def depthwise(node: Value) -> Value:
    (a, b), (geometry,) = node.inputs, node.attrs
    befores, ones = [before for before, _ in geometry.padding], (1,) * len(geometry.stride)
    if node.op is Op.CONV:
        return _weighted_sum(_windows(a, befores, ones, b.shape[2:], node.shape[2:], geometry), b)
    if node.op is Op.CONV_INPUT:
        starts = [gap * (taps - 1) - n for gap, taps, n in zip(geometry.dilation, b.shape[2:], befores, strict=True)]
        windows = _windows(a, starts, geometry.stride, b.shape[2:], node.shape[2:], geometry._replace(stride=ones))
        return _weighted_sum(windows, build.flip(b, range(2, b.ndim)))
    places, taps = spatial_labels("place", geometry), spatial_labels("tap", geometry)
    windows = _windows(a, befores, ones, node.shape[2:], b.shape[2:], geometry)
    return build.reshape(contract(windows, [*"ng", *places, *taps], b, [*"ng", *places], ["g", *taps]), node.shape)
