"""Convolution and its gradients as implicit matrix products: the windows of an image are an index, never a buffer.

Images are stored channels-last. On a GPU their padding is a mask on the loads, so one buffer serves a layer's
product, its weight's gradient and its other readers. A CPU reads single elements in place, and stores the padding.

Among the labels of axes, "n" is the batch and "g" the group. "c" is a channel of the windows, and "o" the other one.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lazygrad.graph import build
from lazygrad.graph.decompose import channels_last, grouped, spatial_labels
from lazygrad.graph.heavy import Geometry, contract
from lazygrad.graph.index import ceildiv, hint, typical
from lazygrad.graph.ops import Op
from lazygrad.graph.routines.depthwise import Sweep
from lazygrad.graph.routines.winograd import Tiling
from lazygrad.graph.target import Target
from lazygrad.graph.value import Value
from lazygrad.schedule.rewrites import winograd

RUN = 8  # half-precision channels that tensor cores' copies move at once
MIN_SPARED = 48  # multiplications for each element, which repay the pass that joins several products
MAX_PRODUCTS = 9


class _Axis(NamedTuple):
    """How windows slide along one spatial axis."""

    before: Any  # padding, which may be negative
    taps: Any
    step: int
    dilation: int
    windows: Any


def _is_copied_in_runs(x: Value, axis: int, geometry: Geometry, target: Target) -> bool:
    return x.dtype.is_half and target.has_mma and geometry.groups == 1 and isinstance(x.shape[axis], int)


def _in_whole_runs(x: Value, axis: int, geometry: Geometry, target: Target) -> Value:
    """`x` with channels of zeros added up to a multiple of `RUN`, as for the three of a photograph."""
    if not _is_copied_in_runs(x, axis, geometry, target):
        return x
    return build.pad(x, [(0, -x.shape[axis] % RUN)] + [(0, 0)] * (x.ndim - 1 - axis))


def _patches(x: Value, axes: Sequence[_Axis], geometry: Geometry, target: Target) -> Value:
    """The windows of the padded image, as (batch, group, channel, *place, *tap)."""
    x = channels_last(_in_whole_runs(x, 1, geometry, target)) if target.runs_threads else x
    space = [(axis.windows - 1) * axis.step + (axis.taps - 1) * axis.dilation + 1 for axis in axes]
    x = build.update(build.full((*x.shape[:2], *space), 0, x.dtype), x, (0, 0, *(axis.before for axis in axes)))
    x = grouped(x if target.runs_threads else channels_last(x), 1, geometry.groups)
    for position, axis in enumerate(axes, 3):
        x = build.window(x, position, axis.taps, axis.step, axis.dilation, axis.windows)
    return x


def _tiling(x: Value, filters: Any, axes: Sequence[_Axis], geometry: Geometry, target: Target) -> Tiling | None:
    """Winograd's tiles, if they beat a product."""
    sweeps = [Sweep(axis.taps, axis.step, axis.dilation, axis.before) for axis in axes]
    return winograd.choose_tiling(x, filters, sweeps, tuple(axis.windows for axis in axes), geometry.groups, target)


def _tf32(target: Target) -> bool:
    return target.numerics.tf32_convolution and target.has_mma


def _forward_axes(kernel: Sequence[Any], space: Sequence[Any], geometry: Geometry) -> list[_Axis]:
    befores = [before for before, _ in geometry.padding]
    return list(map(_Axis, befores, kernel, geometry.stride, geometry.dilation, space))


def _stored(x: Value, labels: Sequence[str], order: Sequence[str]) -> Value:
    return build.stored(x, [labels.index(label) for label in order])


def _permuted(x: Value, labels: Sequence[str], order: Sequence[str]) -> Value:
    return build.permute(x, [labels.index(label) for label in order])


def _as_image(x: Value, batch: Any, space: Sequence[Any], channels: Any) -> Value:
    return build.move_axis(build.reshape(x, (batch, *space, channels)), len(space) + 1, 1)


def _joined_taps(x: Value, axes: Sequence[_Axis], geometry: Geometry, target: Target) -> list[int] | None:
    """For each axis, how many neighbouring taps to store as channels of one pixel, if the channels fill no run.

    Those within a stride are stored once each. With a stride of 1, the last axis repeats some.
    """
    channels, last = x.shape[1], axes[-1]
    is_fixed = all(isinstance(axis.taps, int) for axis in axes)
    if not (_is_copied_in_runs(x, 1, geometry, target) and is_fixed and 0 < channels < RUN):
        return None
    joined = [min(axis.step, axis.taps) if axis.dilation == 1 else 1 for axis in axes]
    if last.step == last.dilation == 1:
        joined[-1] = last.taps if last.taps * channels <= 2 * RUN else RUN // channels
    taps = math.prod(ceildiv(axis.taps, n) for axis, n in zip(axes, joined, strict=True))
    return joined if taps * ceildiv(math.prod(joined) * channels, RUN) < math.prod(x.taps for x in axes) else None


def _joined_axis(axis: _Axis, joined: int) -> _Axis:
    """How the windows slide over pixels that each hold so many taps, and have their padding stored."""
    if joined == 1:
        return axis._replace(before=0)
    return _Axis(0, ceildiv(axis.taps, joined), 1, ceildiv(joined, axis.step), axis.windows)


def _flat_channels(x: Value, labels: Sequence[str], outer: Sequence[str], inner: Sequence[str]) -> Value:
    """`x` with the axes `outer`, and then one of whole runs for all of `inner`."""
    x = _permuted(x, labels, [*outer, *inner])
    x = build.reshape(x, (*x.shape[: len(outer)], math.prod(x.shape[len(outer) :])))
    return build.pad(x, [(0, -x.shape[-1] % RUN)])


def _joined_patches(x: Value, axes: Sequence[_Axis], joined: Sequence[int], geometry: Geometry) -> Value:
    """As `_patches`, from a padded copy of the image whose pixels also hold their neighbours."""
    places, taps = spatial_labels("place", geometry), spatial_labels("tap", geometry)
    new = list(map(_joined_axis, axes, joined))
    pixels = [(axis.windows - 1) * axis.step + (axis.taps - 1) * axis.dilation + 1 for axis in new]
    steps = [axis.step if n > 1 else 1 for axis, n in zip(axes, joined, strict=True)]
    space = [(extent - 1) * step + n for extent, step, n in zip(pixels, steps, joined, strict=True)]
    x = build.update(build.full((*x.shape[:2], *space), 0, x.dtype), x, (0, 0, *(axis.before for axis in axes)))
    for position, (n, step, extent) in enumerate(zip(joined, steps, pixels, strict=True), 2):
        x = build.window(x, position, n, step, 1, extent)
    x = build.stored(_flat_channels(x, [*"nc", *places, *taps], ["n", *places], [*taps, "c"]))
    x = grouped(build.move_axis(x, x.ndim - 1, 1), 1, 1)
    for position, axis in enumerate(new, 3):
        x = build.window(x, position, axis.taps, axis.step, axis.dilation, axis.windows)
    return x


def _joined_weight(weight: Value, joined: Sequence[int], geometry: Geometry) -> Value:
    """The weight for `_joined_patches`, with zeros for the taps and channels that were added."""
    taps, within = spatial_labels("tap", geometry), spatial_labels("within", geometry)
    weight = build.pad(weight, [(0, -extent % n) for extent, n in zip(weight.shape[2:], joined, strict=True)])
    split = (x for extent, n in zip(weight.shape[2:], joined, strict=True) for x in (extent // n, n))
    weight = build.reshape(weight, (*weight.shape[:2], *split))
    weight = _flat_channels(weight, [*"oc", *_interleaved(taps, within)], ["o", *taps], [*within, "c"])
    return build.move_axis(weight, weight.ndim - 1, 1)


def _parted_weight(weight: Value, joined: Sequence[int], shape: Sequence[Any], geometry: Geometry) -> Value:
    """The inverse of `_joined_weight`, from (filter, *tap, channel)."""
    taps, within = spatial_labels("tap", geometry), spatial_labels("within", geometry)
    weight = build.narrow(weight, weight.ndim - 1, 0, math.prod(joined) * shape[1])
    padded = list(map(operator.mul, weight.shape[1:-1], joined))
    weight = build.reshape(weight, (*weight.shape[:-1], *joined, shape[1]))
    weight = _permuted(weight, ["o", *taps, *within, "c"], [*"oc", *_interleaved(taps, within)])
    weight = build.reshape(weight, (*shape[:2], *padded))
    for position, extent in enumerate(shape[2:], 2):
        weight = build.narrow(weight, position, 0, extent)
    return weight


def conv(node: Value, target: Target) -> Value:
    (x, weight), (geometry,), (batch, channels, *space) = node.inputs, node.attrs, node.shape
    places, taps = spatial_labels("place", geometry), spatial_labels("tap", geometry)
    axes = _forward_axes(weight.shape[2:], space, geometry)
    if tiling := _tiling(x, channels, axes, geometry, target):
        weight = _permuted(grouped(weight, 0, geometry.groups), [*"goc", *taps], ["g", *taps, *"co"])
        return _as_image(winograd.convolve(x, weight, tiling, tuple(space), target), batch, space, channels)
    if joined := _joined_taps(x, axes, geometry, target):
        patches, weight = _joined_patches(x, axes, joined, geometry), _joined_weight(weight, joined, geometry)
    else:
        patches = _patches(x, axes, geometry, target)
    weight, labels = grouped(_in_whole_runs(weight, 1, geometry, target), 0, geometry.groups), [*"goc", *taps]
    weight = _stored(weight, labels, ["o", *taps, *"gc"])
    out = contract(patches, [*"ngc", *places, *taps], weight, labels, ["n", *places, *"go"], _tf32(target))
    return _as_image(out, batch, space, channels)


def conv_weight(node: Value, target: Target) -> Value:
    (x, g), (geometry,) = node.inputs, node.attrs
    places, taps = spatial_labels("place", geometry), spatial_labels("tap", geometry)
    axes = _forward_axes(node.shape[2:], g.shape[2:], geometry)
    if tiling := _tiling(x, node.shape[0], axes, geometry, target):
        return winograd.weight_gradient(x, g, tiling, target)
    joined = _joined_taps(x, axes, geometry, target)
    patches = _joined_patches(x, axes, joined, geometry) if joined else _patches(x, axes, geometry, target)
    g = grouped(channels_last(g), 1, geometry.groups)
    out = contract(g, [*"ngo", *places], patches, [*"ngc", *places, *taps], [*"go", *taps, "c"], _tf32(target))
    if joined:
        return _parted_weight(build.reshape(out, out.shape[1:]), joined, node.shape, geometry)
    out = build.narrow(build.move_axis(out, out.ndim - 1, 2), 2, 0, node.shape[1])
    return build.reshape(out, node.shape)


def _backward_axis(forward: _Axis, extent: Any) -> _Axis:
    """How the taps slide over the gradient.

    With a stride of s, the input's places fall into s phases, and each phase is reached by a kernel of its own.
    """
    before, length, step, dilation, _ = forward
    reach = (length - 1) * dilation
    if step == 1:
        return _Axis(reach - before, length, 1, dilation, extent)
    back = (reach - before) // step
    return _Axis(back, back + ceildiv(before, step) + 1, 1, 1, ceildiv(extent, step))


def _by_phase(weight: Value, at: int, forward: _Axis, backward: _Axis) -> Value:
    """The kernel, mirrored, with its axis `at` split into the taps of the backward axis and phases."""
    before, _, step, dilation, _ = forward
    if step == 1:
        return build.unsqueeze(build.flip(weight, [at]), at + 1)
    canvas = build.full(build.replaced(weight.shape, at, backward.taps * step), 0, weight.dtype)
    spread = build.update_axis(canvas, weight, at, -before % step, dilation)
    return build.flip(build.reshape(spread, build.replaced(weight.shape, at, backward.taps, step)), [at])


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


class _Run(NamedTuple):
    """Neighbouring phases along one axis, and the taps that they need."""

    first_phase: int
    phases: int
    first_tap: int
    taps: Any


def _runs(forward: _Axis, backward: _Axis) -> list[_Run]:
    """The phases that `_by_phase` gives, grouped by which of their taps are not just padding."""
    needed: list[list[int]] = [[] for _ in range(forward.step)]
    for tap in range(forward.taps):
        distance, phase = divmod(tap * forward.dilation - forward.before, forward.step)
        needed[phase].append(backward.before - distance)
    spans, runs = [(min(x), max(x) + 1 - min(x)) if x else (0, 0) for x in needed], list[_Run]()
    for span, phases in itertools.groupby(spans):
        runs.append(_Run(sum(run.phases for run in runs), len(list(phases)), *span))
    return runs


def _choose_runs(forward: Sequence[_Axis], backward: Sequence[_Axis], depth: Any, target: Target) -> list[list[_Run]]:
    """For each axis, the runs that get products of their own. On a CPU that pays if it spares enough empty taps."""
    whole = [[_Run(0, a.step, 0, b.taps)] for a, b in zip(forward, backward, strict=True)]
    if target.is_gpu or not all(isinstance(axis.taps, int) for axis in forward):
        return whole
    apart = [_runs(a, b) if a.step > 1 else one for a, b, one in zip(forward, backward, whole, strict=True)]
    before, after = (math.prod(sum(run.phases * run.taps for run in runs) for runs in x) for x in (whole, apart))
    spared = (before - after) * hint(depth) / math.prod(axis.step for axis in forward)
    return apart if spared >= MIN_SPARED and math.prod(map(len, apart)) <= MAX_PRODUCTS else whole


def conv_input(node: Value, target: Target) -> Value:
    """One product gives all phases, as more columns, or else one gives each run of them."""
    (g, weight), (geometry,), (batch, channels, *space) = node.inputs, node.attrs, node.shape
    places, taps, phases = (spatial_labels(name, geometry) for name in ("place", "tap", "phase"))
    forward = _forward_axes(weight.shape[2:], g.shape[2:], geometry)
    weight = grouped(_in_whole_runs(weight, 0, geometry, target), 0, geometry.groups)
    leads = list(map(_lead, forward, space))
    forward = [axis._replace(before=axis.before - lead) for axis, lead in zip(forward, leads, strict=True)]
    axes = [_backward_axis(*x) for x in zip(forward, map(operator.add, space, leads), strict=True)]
    choices, rank = _choose_runs(forward, axes, weight.shape[1], target), len(space)
    is_whole = all(len(runs) == 1 for runs in choices)
    tiling = _tiling(g, channels * math.prod(geometry.stride), axes, geometry, target) if is_whole else None
    # A CPU packs the weight anyway, so the forward pass's copy serves as well as one of its own.
    shares_layout = not target.runs_threads and set(geometry.stride) == {1} and not tiling
    if shares_layout:
        weight = _stored(weight, [*"goc", *taps], ["o", *taps, *"gc"])
    for position in range(rank):
        weight = _by_phase(weight, 3 + 2 * position, forward[position], axes[position])
    labels, result = [*"gco", *_interleaved(taps, phases)], ["n", *_interleaved(places, phases), *"go"]
    order = [*phases, "o", *taps, *"gc"] if target.runs_threads else ["c", *taps, *phases, *"go"]

    def product(patches: Value, weight: Value, position: int) -> Value:
        """The phases of the runs that have been picked on the axes before that position."""
        if position == rank:
            weight = weight if shares_layout else _stored(weight, labels, order)
            return contract(patches, [*"ngc", *places, *taps], weight, labels, result, _tf32(target))
        parts = []
        for run in choices[position]:
            own = build.narrow(weight, 3 + 2 * position, run.first_tap, run.taps)
            own = build.narrow(own, 4 + 2 * position, run.first_phase, run.phases)
            parts.append(
                product(build.narrow(patches, 3 + rank + position, run.first_tap, run.taps), own, position + 1)
            )
        return build.concat(parts, 2 + 2 * position) if len(parts) > 1 else parts[0]

    if tiling:
        weight = _permuted(weight, labels, ["g", *taps, "c", *phases, "o"])
        weight, windows = (
            build.reshape(weight, (tiling.groups, *tiling.kernel, tiling.channels, tiling.filters)),
            tuple(x.windows for x in axes),
        )
        out = winograd.convolve(g, weight, tiling, windows, target)
        out = build.reshape(out, (batch, *windows, tiling.groups, *geometry.stride, channels // tiling.groups))
        out = _permuted(out, ["n", *places, "g", *phases, "o"], result)
    else:
        out = product(_patches(g, axes, geometry, target), weight, 0)
    out = out if out.op is Op.CONTRACT else build.stored(out)  # or each reader would pick among the products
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
