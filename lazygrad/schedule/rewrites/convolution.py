"""Convolution and its gradients as implicit matrix products: the windows of an image are an index, never a buffer.

Images are stored channels-last. On a GPU their padding is a mask on the loads, so one buffer serves a layer's
product, its weight's gradient and its other readers. A CPU reads single elements in place, and stores the padding.

Among the labels of axes, "n" is the batch and "g" the group. "c" is a channel of the windows, and "o" the other one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lazygrad.graph import build
from lazygrad.graph.decompose import channels_last, grouped, spatial_labels
from lazygrad.graph.heavy import Geometry, contract
from lazygrad.graph.index import ceildiv, typical
from lazygrad.graph.ops import Op
from lazygrad.graph.target import Target
from lazygrad.graph.value import Value

RUN = 8  # half-precision channels that tensor cores' copies move at once


class _Axis(NamedTuple):
    """How windows slide along one spatial axis."""

    before: Any  # padding, which may be negative
    taps: Any
    step: int
    dilation: int
    windows: Any


def _in_whole_runs(x: Value, axis: int, geometry: Geometry, target: Target) -> Value:
    """`x` with channels of zeros added up to a multiple of `RUN`, as for the three of a photograph."""
    channels = x.shape[axis]
    if not (x.dtype.is_half and target.has_mma) or geometry.groups > 1 or not isinstance(channels, int):
        return x
    return build.pad(x, [(0, -channels % RUN)] + [(0, 0)] * (x.ndim - 1 - axis))


def _patches(x: Value, axes: Sequence[_Axis], geometry: Geometry, target: Target) -> Value:
    """The windows of the padded image, as (batch, group, channel, *place, *tap)."""
    x = channels_last(_in_whole_runs(x, 1, geometry, target)) if target.runs_threads else x
    space = [(axis.windows - 1) * axis.step + (axis.taps - 1) * axis.dilation + 1 for axis in axes]
    x = build.update(build.full((*x.shape[:2], *space), 0, x.dtype), x, (0, 0, *(axis.before for axis in axes)))
    x = grouped(x if target.runs_threads else channels_last(x), 1, geometry.groups)
    for position, axis in enumerate(axes, 3):
        x = build.window(x, position, axis.taps, axis.step, axis.dilation, axis.windows)
    return x


def _tf32(target: Target) -> bool:
    return target.numerics.tf32_convolution and target.has_mma


def _forward_axes(kernel: Sequence[Any], space: Sequence[Any], geometry: Geometry) -> list[_Axis]:
    befores = [before for before, _ in geometry.padding]
    return list(map(_Axis, befores, kernel, geometry.stride, geometry.dilation, space))


def _stored(x: Value, labels: Sequence[str], order: Sequence[str]) -> Value:
    return build.stored(x, [labels.index(label) for label in order])


def _as_image(x: Value, batch: Any, space: Sequence[Any], channels: Any) -> Value:
    return build.move_axis(build.reshape(x, (batch, *space, channels)), len(space) + 1, 1)


def conv(node: Value, target: Target) -> Value:
    (x, weight), (geometry,), (batch, channels, *space) = node.inputs, node.attrs, node.shape
    places, taps = spatial_labels("place", geometry), spatial_labels("tap", geometry)
    patches = _patches(x, _forward_axes(weight.shape[2:], space, geometry), geometry, target)
    weight, labels = grouped(_in_whole_runs(weight, 1, geometry, target), 0, geometry.groups), [*"goc", *taps]
    weight = _stored(weight, labels, ["o", *taps, *"gc"])
    out = contract(patches, [*"ngc", *places, *taps], weight, labels, ["n", *places, *"go"], _tf32(target))
    return _as_image(out, batch, space, channels)


def conv_weight(node: Value, target: Target) -> Value:
    (x, g), (geometry,) = node.inputs, node.attrs
    places, taps = spatial_labels("place", geometry), spatial_labels("tap", geometry)
    patches = _patches(x, _forward_axes(node.shape[2:], g.shape[2:], geometry), geometry, target)
    g = grouped(channels_last(g), 1, geometry.groups)
    out = contract(g, [*"ngo", *places], patches, [*"ngc", *places, *taps], [*"go", *taps, "c"], _tf32(target))
    out = build.narrow(build.move_axis(out, out.ndim - 1, 2), 2, 0, node.shape[1])
    return build.reshape(out, node.shape)


def _by_phase(weight: Value, at: int, forward: _Axis, extent: Any) -> tuple[Value, _Axis]:
    """Split the kernel's axis `at` into taps and phases, and say how the taps slide over the gradient.

    With a stride of s, the input's places fall into s phases, and each phase is reached by a kernel of its own.
    """
    before, length, step, dilation, _ = forward
    reach = (length - 1) * dilation
    if step == 1:
        mirrored = build.unsqueeze(build.flip(weight, [at]), at + 1)
        return mirrored, _Axis(reach - before, length, 1, dilation, extent)
    back, ahead = (reach - before) // step, (before + step - 1) // step
    taps = back + ahead + 1
    canvas = build.full(build.replaced(weight.shape, at, taps * step), 0, weight.dtype)
    spread = build.update_axis(canvas, weight, at, ahead * step - before, dilation)
    mirrored = build.flip(build.reshape(spread, build.replaced(weight.shape, at, taps, step)), [at])
    return mirrored, _Axis(back, taps, 1, 1, ceildiv(extent, step))


def _lead(forward: _Axis, extent: Any) -> int:
    """How many places of the padding to compute too, so that the phases' kernels need one tap less.

    With 4 taps, a stride of 2 and a padding of 1, the two phases read other pairs of the gradient, and so 3 taps
    between them. Counted from one place earlier, they read the same pair.
    """
    before, length, step, dilation, _ = forward
    if not isinstance(length, int):
        return 0
    reach, lead = (length - 1) * dilation, before % step
    plain = ((reach - before) // step + ceildiv(before, step) + 1) * ceildiv(typical(extent), step)
    led = (reach // step + 1) * ceildiv(typical(extent) + lead, step)
    return lead if led < 0.9 * plain else 0  # cutting them off again takes a pass


def conv_input(node: Value, target: Target) -> Value:
    """One product gives all phases, as more columns."""
    (g, weight), (geometry,), (batch, channels, *space) = node.inputs, node.attrs, node.shape
    places, taps, phases = (spatial_labels(name, geometry) for name in ("place", "tap", "phase"))
    forward, axes = _forward_axes(weight.shape[2:], g.shape[2:], geometry), []
    weight = grouped(_in_whole_runs(weight, 0, geometry, target), 0, geometry.groups)
    # A CPU packs the weight anyway, so the forward pass's copy serves as well as one of its own.
    shares_layout = not target.runs_threads and set(geometry.stride) == {1}
    if shares_layout:
        weight = _stored(weight, [*"goc", *taps], ["o", *taps, *"gc"])
    leads = list(map(_lead, forward, space))
    for position, (axis, extent, lead) in enumerate(zip(forward, space, leads, strict=True)):
        weight, axis = _by_phase(weight, 3 + 2 * position, axis._replace(before=axis.before - lead), extent + lead)
        axes.append(axis)
    labels, result = [*"gco", *_interleaved(taps, phases)], ["n", *_interleaved(places, phases), *"go"]
    if not shares_layout:
        order = [*phases, "o", *taps, *"gc"] if target.runs_threads else ["c", *taps, *phases, *"go"]
        weight = _stored(weight, labels, order)
    out = contract(_patches(g, axes, geometry, target), [*"ngc", *places, *taps], weight, labels, result, _tf32(target))
    out = _as_image(out, batch, [x.windows * step for x, step in zip(axes, geometry.stride, strict=True)], channels)
    for position, (lead, extent) in enumerate(zip(leads, space, strict=True), 2):
        out = build.narrow(out, position, lead, extent)
    return out


def _interleaved(first: Sequence[str], second: Sequence[str]) -> list[str]:
    return [label for pair in zip(first, second, strict=True) for label in pair]


IMPLICIT_PRODUCTS: dict[Op, Callable[[Value, Target], Value]] = {
    Op.CONV: conv,
    Op.CONV_INPUT: conv_input,
    Op.CONV_WEIGHT: conv_weight,
}
