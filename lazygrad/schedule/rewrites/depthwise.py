"""Depthwise convolution and its gradients as routines. They have too few channels to sum over to be products."""

from __future__ import annotations

import math
from dataclasses import replace

from lazygrad.graph import build
from lazygrad.graph.graph import Graph
from lazygrad.graph.index import ceildiv, hint, power_of_two, product, typical
from lazygrad.graph.ops import Op
from lazygrad.graph.routines.depthwise import Depthwise, DepthwiseWeight, Sweep
from lazygrad.graph.target import Target
from lazygrad.graph.value import Value

MAX_STRIDE = 16  # a strip of the input's gradient has a sum in registers for each place between two windows
MIN_SIDE_BY_SIDE = 8  # channels or columns that are worth a vector
FEW_FILTERS = 4
_CONVOLUTIONS = (Op.CONV, Op.CONV_INPUT, Op.CONV_WEIGHT)


def _weight(node: Value) -> Value:
    return node if node.op is Op.CONV_WEIGHT else node.inputs[1]


def _fans(node: Value) -> tuple[int, int]:
    """How many channels each group reads, and how many it gives. The input's gradient runs the other way."""
    filters, channels = _weight(node).shape[:2]
    fans = channels, filters // node.attrs[0].groups
    return fans[::-1] if node.op is Op.CONV_INPUT else fans


def is_depthwise(node: Value, target: Target) -> bool:
    """Whether a convolution, or a gradient of one, has groups that are too narrow for the tiles of a product."""
    (geometry,), shape = node.attrs, _weight(node).shape
    if not all(isinstance(n, int) for n in shape) or any(0 in x.shape for x in (node, *node.inputs)):
        return False
    if max(geometry.stride) > MAX_STRIDE or not node.dtype.is_floating_point:
        return False
    # Tensor cores take half precision in runs of 8 channels. Other widths would straddle the vectors of filters.
    widths = (1, 2, 4) if node.inputs[0].dtype.is_half and target.has_mma else (1, 2, 4, 8)
    fan_in, fan_out = _fans(node)
    if geometry.groups > 1 or fan_in == fan_out == 1:
        return fan_in in widths and fan_out in widths
    # The last layer of a generator, or the gradient of a photograph, has long rows and next to no filters.
    has_rows = node.op is not Op.CONV_WEIGHT and typical(node.shape[-1]) >= 4 * MIN_SIDE_BY_SIDE
    return not target.is_gpu and has_rows and fan_out <= FEW_FILTERS and math.prod(shape[2:]) > 1


def favours_channels_last(graph: Graph, target: Target) -> bool:
    """Whether its images are likely to be channels-last: it has products, or it moves a last axis to the channels."""
    return any(
        node.op is Op.CONTRACT
        or (node.op in _CONVOLUTIONS and not is_depthwise(node, target))
        or (node.op is Op.PERMUTE and node.ndim > 2 and node.attrs[0][1] == node.ndim - 1)
        for node in graph.nodes
    )


def depthwise(node: Value, target: Target, favours_channels_last: bool) -> Value:
    (a, b), (geometry,), (fan_in, fan_out) = node.inputs, node.attrs, _fans(node)
    width = typical((b if node.op is Op.CONV_WEIGHT else node).shape[-1])
    has_channels = geometry.groups * fan_out >= MIN_SIDE_BY_SIDE
    channels_last = has_channels and (favours_channels_last or width < MIN_SIDE_BY_SIDE)
    settings = _sweeps(node), channels_last, geometry.groups, fan_in, fan_out
    image = _stored_image(a, channels_last)
    if node.op is Op.CONV_WEIGHT:
        total = _weight_gradient(DepthwiseWeight(*settings, 1, 1), image, _stored_image(b, channels_last), target)
        return build.reshape(total, node.shape)
    routine = Depthwise(*settings)
    rank = len(routine.sweeps)
    weight = _stored_weight(b, routine, node.op is Op.CONV_INPUT)
    (y,) = routine(image, weight, batch_axes=0, sizes=(1, *node.shape[2:])[-rank:])
    return build.reshape(build.move_axis(y, rank + 1, 1) if channels_last else y, node.shape)


def _sweeps(node: Value) -> tuple[Sweep, ...]:
    """At least two, since a signal is an image of one row. The input's gradient is a filter over a spaced image."""
    (geometry,), kernel = node.attrs, _weight(node).shape[2:]
    sweeps = tuple(map(Sweep, kernel, geometry.stride, geometry.dilation, [before for before, _ in geometry.padding]))
    if node.op is Op.CONV_INPUT:
        sweeps = tuple(Sweep(n, 1, gap, gap * (n - 1) - before, step) for n, step, gap, before, _ in sweeps)
    return sweeps if len(sweeps) > 1 else (Sweep(1, 1, 1, 0), *sweeps)


def _stored_image(x: Value, channels_last: bool) -> Value:
    x = build.stored(x, (0, *range(2, x.ndim), 1) if channels_last else None)
    x = build.unsqueeze(x, 2) if x.ndim == 3 else x
    return build.move_axis(x, 1, x.ndim - 1) if channels_last else x


def _stored_weight(weight: Value, routine: Depthwise, is_transposed: bool) -> Value:
    """The weight with the filters last. Where the groups have one channel, both directions share that copy."""
    *taps, _ = routine.kernel
    weight = build.reshape(weight.wide(), (routine.groups, weight.shape[0] // routine.groups, weight.shape[1], *taps))
    is_turned = is_transposed and routine.fan_in * routine.fan_out > 1
    weight = build.permute(weight, (*range(3, weight.ndim), *((1, 0, 2) if is_turned else (2, 0, 1))))
    weight = build.stored(build.reshape(weight, (*routine.kernel, routine.filters)))
    return build.flip(weight, range(len(taps))) if is_transposed else weight


def _weight_gradient(routine: DepthwiseWeight, x: Value, g: Value, target: Target) -> Value:
    """As (filter, channel, *tap). The batch is cut into enough shares to fill the device and keep each sum short."""
    side_by_side = target.lockstep if target.is_gpu else target.vector_bytes // 4
    columns = 1 if routine.channels_last else min(power_of_two(typical(g.shape[-1])), side_by_side)
    terms = hint(product(g.shape)) // (routine.filters * columns)
    shares = ceildiv(terms, 2048 if target.runs_threads else 512)
    if target.runs_threads:  # a thread has about a row of taps, for four filters or for one column
        each = min(routine.sweeps[-1].taps, 8) * (4 if routine.channels_last else 1)
        threads = ceildiv(routine.filters * columns * math.prod(routine.kernel), each)
        shares = max(shares, min(ceildiv(768 * target.cores, threads), terms // 32))
    routine = replace(routine, shares=max(shares, 1), columns=columns)
    total = build.reduce(routine(x, g, batch_axes=0)[0], Op.ADD, routine.partial_axes)
    total = build.move_axis(total, total.ndim - 1, 0) if routine.channels_last else total
    return build.move_axis(total, total.ndim - 1, 1)
