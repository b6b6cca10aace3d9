"""Depthwise convolution and its gradients as routines. They have no channels to sum over, so they are no products."""

from __future__ import annotations

import math

from lazygrad.graph import build
from lazygrad.graph.decompose import grouped
from lazygrad.graph.graph import Graph
from lazygrad.graph.index import ceildiv, hint, power_of_two, product, typical
from lazygrad.graph.ops import Op
from lazygrad.graph.routines.depthwise import Depthwise, DepthwiseWeight, Sweep
from lazygrad.graph.target import Target
from lazygrad.graph.value import Value

MAX_MULTIPLIER = 4  # filters for each channel. More fill the tiles of a product.
MAX_STRIDE = 16  # a strip of the input's gradient has a sum in registers for each place between two windows
MIN_SIDE_BY_SIDE = 8  # channels or columns that are worth a vector
_CONVOLUTIONS = (Op.CONV, Op.CONV_INPUT, Op.CONV_WEIGHT)


def _weight(node: Value) -> Value:
    return node if node.op is Op.CONV_WEIGHT else node.inputs[1]


def is_depthwise(node: Value) -> bool:
    """Whether a convolution, or a gradient of one, is one that the routines take."""
    (geometry,), shape = node.attrs, _weight(node).shape
    if not all(isinstance(n, int) for n in shape) or any(0 in x.shape for x in (node, *node.inputs)):
        return False
    has_few_filters = shape[1] == 1 and shape[0] <= MAX_MULTIPLIER * geometry.groups
    return has_few_filters and max(geometry.stride) <= MAX_STRIDE and node.dtype.is_floating_point


def favours_channels_last(graph: Graph) -> bool:
    """Whether its images are likely to be channels-last: it has products, or it moves a last axis to the channels."""
    return any(
        node.op is Op.CONTRACT
        or (node.op in _CONVOLUTIONS and not is_depthwise(node))
        or (node.op is Op.PERMUTE and node.ndim > 2 and node.attrs[0][1] == node.ndim - 1)
        for node in graph.nodes
    )


def depthwise(node: Value, target: Target, favours_channels_last: bool) -> Value:
    (a, b), (geometry,), (filters, _, *kernel) = node.inputs, node.attrs, _weight(node).shape
    width = typical((b if node.op is Op.CONV_WEIGHT else node).shape[-1])
    channels_last = filters >= MIN_SIDE_BY_SIDE and (favours_channels_last or width < MIN_SIDE_BY_SIDE)
    befores = [before for before, _ in geometry.padding]
    sweeps = tuple(map(Sweep, kernel, geometry.stride, geometry.dilation, befores))
    if node.op is Op.CONV_INPUT:
        sweeps = tuple(Sweep(n, 1, gap, gap * (n - 1) - before, step) for n, step, gap, before, _ in sweeps)
    if len(sweeps) == 1:  # a signal is an image of one row
        sweeps = (Sweep(1, 1, 1, 0), *sweeps)
    image = _stored_image(a if node.op is Op.CONV_INPUT else _repeated(a, filters), channels_last)
    if node.op is Op.CONV_WEIGHT:
        total = _weight_gradient(image, _stored_image(b, channels_last), sweeps, channels_last, target)
        return build.reshape(total, node.shape)
    weight = build.reshape(b.wide(), (filters, *(sweep.taps for sweep in sweeps)))
    weight = build.stored(build.move_axis(weight, 0, len(sweeps)))
    weight = build.flip(weight, range(len(sweeps))) if node.op is Op.CONV_INPUT else weight
    (y,) = Depthwise(sweeps, channels_last)(image, weight, batch_axes=0, sizes=(1, *node.shape[2:])[-len(sweeps) :])
    y = build.move_axis(y, y.ndim - 1, 1) if channels_last else y
    y = build.reshape(y, build.replaced(node.shape, 1, filters))
    if node.op is Op.CONV_INPUT and filters > geometry.groups:
        return build.reduce(grouped(y, 1, geometry.groups), Op.ADD, [2])
    return y


def _repeated(x: Value, filters: int) -> Value:
    """The image with each channel once for each of its filters."""
    batch, channels, *space = x.shape
    repeats = build.unsqueeze(x, 2).broadcast_to((batch, channels, filters // channels, *space))
    return x if channels == filters else build.reshape(repeats, (batch, filters, *space))


def _stored_image(x: Value, channels_last: bool) -> Value:
    x = build.stored(x, (0, *range(2, x.ndim), 1) if channels_last else None)
    x = build.unsqueeze(x, 2) if x.ndim == 3 else x
    return build.move_axis(x, 1, x.ndim - 1) if channels_last else x


def _weight_gradient(x: Value, g: Value, sweeps: tuple[Sweep, ...], channels_last: bool, target: Target) -> Value:
    """As (channel, *tap). The image is cut into enough shares to fill the device, and to keep each sum short."""
    side_by_side = target.lockstep if target.is_gpu else target.vector_bytes // 4
    columns = 1 if channels_last else min(power_of_two(typical(g.shape[-1])), side_by_side)
    channels = g.shape[-1 if channels_last else 1]
    terms = hint(product(g.shape)) // (channels * columns)
    shares = ceildiv(terms, 2048 if target.runs_threads else 512)
    if target.runs_threads:  # a thread has about a row of taps, for four channels or for one column
        taps = math.prod(sweep.taps for sweep in sweeps)
        threads = ceildiv(channels * columns * taps, min(sweeps[-1].taps, 8) * (4 if channels_last else 1))
        shares = max(shares, min(ceildiv(768 * target.cores, threads), terms // 32))
    routine = DepthwiseWeight(sweeps, channels_last, max(shares, 1), columns)
    total = build.reduce(routine(x, g, batch_axes=0)[0], Op.ADD, routine.partial_axes)
    return build.move_axis(total, total.ndim - 1, 0) if channels_last else total
