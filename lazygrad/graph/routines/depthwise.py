"""Depthwise convolution and its weight's gradient, as routines. The scheduler makes them after differentiation.

They also take groups of a few channels, which are as poor a fit for a product's tiles.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from lazygrad.graph import build, dtypes
from lazygrad.graph.decompose import grouped
from lazygrad.graph.heavy import contract
from lazygrad.graph.routines.base import ItemType, Routine, RoutineCall
from lazygrad.graph.value import Shape, Value

T = TypeVar("T")


class Sweep(NamedTuple):
    """How a filter moves along one axis. Tap `t` of window `i` lies at `i * step + t * dilation - before`."""

    taps: int
    step: int
    dilation: int
    before: int  # padding, which may be negative
    spacing: int = 1  # of the image's elements, with zeros between them, as under a transposed convolution


@dataclass(frozen=True)
class _Windowed(Routine):
    """A routine over the windows of an image, which is (batch, *space, channel) or else (batch, channel, *space).

    Each group of `fan_in` channels has `fan_out` filters. A weight is (*tap, channel in the group, filter).
    """

    sweeps: tuple[Sweep, ...]
    channels_last: bool
    groups: int
    fan_in: int
    fan_out: int

    @property
    def filters(self) -> int:
        return self.groups * self.fan_out

    @property
    def kernel(self) -> tuple[int, ...]:
        """The shape of one filter."""
        return (*(sweep.taps for sweep in self.sweeps), self.fan_in)

    def arranged(self, batch: T, channel: T, space: Sequence[T]) -> tuple[T, ...]:
        """The extents or coordinates of an image, in the order of its axes."""
        return (batch, *space, channel) if self.channels_last else (batch, channel, *space)

    def space(self, shape: Shape) -> Shape:
        return shape[1:-1] if self.channels_last else shape[2:]

    def _labels(self, member: str) -> tuple[list[str], list[str]]:
        """For `contract`: those of an image whose channels are split into groups, and those of the taps."""
        places, taps = ([f"{name}{axis}" for axis in range(len(self.sweeps))] for name in ("place", "tap"))
        return ["n", *places, "g", member] if self.channels_last else ["n", "g", member, *places], taps

    def _grouped(self, x: Value) -> Value:
        return grouped(x, len(self.sweeps) + 1 if self.channels_last else 1, self.groups)

    def _windows(self, x: Value, counts: Shape) -> Value:
        """The image's windows in groups, with the taps as new last axes."""
        pairs = list(zip(self.sweeps, counts, strict=True))
        space = [(count - 1) * s.step + (s.taps - 1) * s.dilation + 1 for s, count in pairs]
        canvas = build.full(self.arranged(x.shape[0], self.groups * self.fan_in, space), 0, dtypes.widened(x.dtype))
        starts, spacings = [s.before for s in self.sweeps], [s.spacing for s in self.sweeps]
        x = build.update(canvas, x, self.arranged(0, 0, starts), self.arranged(1, 1, spacings))
        for axis, (sweep, count) in enumerate(pairs, 1 if self.channels_last else 2):
            x = build.window(x, axis, sweep.taps, sweep.step, sweep.dilation, count)
        return self._grouped(x)


@dataclass(frozen=True)
class Depthwise(_Windowed):
    """An image filtered by a weight, which has the precision of the sums. The sizes are the result's space."""

    name = "depthwise"
    is_tiled = True

    def results(self, call: RoutineCall) -> list[ItemType]:
        x, weight = call.operands
        return [ItemType(self.arranged(x.shape[0], self.filters, call.sizes), weight.dtype)]

    def formula(self, call: RoutineCall) -> list[Value]:
        (x, weight), (image, taps) = call.operands, self._labels("c")
        windows, weight = self._windows(x, call.sizes), grouped(weight, weight.ndim - 1, self.groups)
        y = contract(windows, [*image, *taps], weight, [*taps, *"cgo"], self._labels("o")[0])
        return [build.reshape(y, self.results(call)[0].shape)]


@dataclass(frozen=True)
class DepthwiseWeight(_Windowed):
    """Partial sums of the weight's gradient, from the image and the result's gradient. Only their total is defined.

    They are (share, *kernel, filter) if channels are last. Otherwise neighbouring columns of the image have sums of
    their own, so that they can be summed side by side, and the result is (filter, *kernel, share, column).
    """

    name = "depthwise_weight"
    shares: int
    columns: int

    @property
    def partial_axes(self) -> tuple[int, ...]:
        return (0,) if self.channels_last else (len(self.kernel) + 1, len(self.kernel) + 2)

    def arranged_sums(self, share: T, column: T, channel: T, tap: Sequence[T]) -> tuple[T, ...]:
        return (share, *tap, channel) if self.channels_last else (channel, *tap, share, column)

    def results(self, call: RoutineCall) -> list[ItemType]:
        shape = self.arranged_sums(self.shares, self.columns, self.filters, self.kernel)
        return [ItemType(shape, dtypes.widened(call.operands[0].dtype))]

    def formula(self, call: RoutineCall) -> list[Value]:
        (x, g), (image, taps), ((shape, dtype),) = call.operands, self._labels("c"), self.results(call)
        windows, labels = (
            self._windows(x, self.space(g.shape)),
            [*taps, *"cgo"] if self.channels_last else [*"go", *taps, "c"],
        )
        total = contract(windows, [*image, *taps], self._grouped(g.wide()), self._labels("o")[0], labels)
        first = build.reshape(total, build.kept_shape(shape, self.partial_axes))
        return [build.update(build.full(shape, 0, dtype), first, [0] * len(shape))]
