"""Depthwise convolution and its weight's gradient, as routines. The scheduler makes them after differentiation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from lazygrad.graph import build, dtypes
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
    """A routine over the windows of an image, which is (batch, *space, channel) or else (batch, channel, *space)."""

    sweeps: tuple[Sweep, ...]
    channels_last: bool

    def arranged(self, batch: T, channel: T, space: Sequence[T]) -> tuple[T, ...]:
        """The extents or coordinates of an image, in the order of its axes."""
        return (batch, *space, channel) if self.channels_last else (batch, channel, *space)

    def space(self, shape: Shape) -> Shape:
        return shape[1:-1] if self.channels_last else shape[2:]

    def channels(self, shape: Shape) -> int:
        return shape[-1 if self.channels_last else 1]

    def _labels(self) -> tuple[tuple[str, ...], list[str]]:
        """For `contract`: those of an image, and those of the taps."""
        axes = range(len(self.sweeps))
        return self.arranged("n", "c", [f"place{axis}" for axis in axes]), [f"tap{axis}" for axis in axes]

    def _windows(self, x: Value, counts: Shape) -> Value:
        """The image's windows, with the taps as new last axes."""
        pairs = list(zip(self.sweeps, counts, strict=True))
        space = [(count - 1) * s.step + (s.taps - 1) * s.dilation + 1 for s, count in pairs]
        canvas = build.full(self.arranged(x.shape[0], self.channels(x.shape), space), 0, dtypes.widened(x.dtype))
        starts, spacings = [s.before for s in self.sweeps], [s.spacing for s in self.sweeps]
        x = build.update(canvas, x, self.arranged(0, 0, starts), self.arranged(1, 1, spacings))
        for axis, (sweep, count) in enumerate(pairs, 1 if self.channels_last else 2):
            x = build.window(x, axis, sweep.taps, sweep.step, sweep.dilation, count)
        return x


@dataclass(frozen=True)
class Depthwise(_Windowed):
    """Each channel of an image, filtered by a weight of (*tap, channel). The sizes are the result's space."""

    name = "depthwise"
    is_tiled = True

    def results(self, call: RoutineCall) -> list[ItemType]:
        x, weight = call.operands
        return [ItemType(self.arranged(x.shape[0], self.channels(x.shape), call.sizes), weight.dtype)]

    def formula(self, call: RoutineCall) -> list[Value]:
        (x, weight), (image, taps) = call.operands, self._labels()
        return [contract(self._windows(x, call.sizes), [*image, *taps], weight, [*taps, "c"], image)]


@dataclass(frozen=True)
class DepthwiseWeight(_Windowed):
    """Partial sums of the weight's gradient, from the image and the result's gradient. Only their total is defined.

    They are (share, *tap, channel) if channels are last. Otherwise neighbouring columns of the image have sums of
    their own, so that they can be summed side by side, and the result is (channel, *tap, share, column).
    """

    name = "depthwise_weight"
    shares: int
    columns: int

    @property
    def partial_axes(self) -> tuple[int, ...]:
        return (0,) if self.channels_last else (len(self.sweeps) + 1, len(self.sweeps) + 2)

    def arranged_sums(self, share: T, column: T, channel: T, taps: Sequence[T]) -> tuple[T, ...]:
        return (share, *taps, channel) if self.channels_last else (channel, *taps, share, column)

    def results(self, call: RoutineCall) -> list[ItemType]:
        x, taps = call.operands[0], [sweep.taps for sweep in self.sweeps]
        shape = self.arranged_sums(self.shares, self.columns, self.channels(x.shape), taps)
        return [ItemType(shape, dtypes.widened(x.dtype))]

    def formula(self, call: RoutineCall) -> list[Value]:
        (x, g), (image, taps), ((shape, dtype),) = call.operands, self._labels(), self.results(call)
        labels = [*taps, "c"] if self.channels_last else ["c", *taps]
        total = contract(self._windows(x, self.space(g.shape)), [*image, *taps], g.wide(), image, labels)
        first = build.reshape(total, build.kept_shape(shape, self.partial_axes))
        return [build.update(build.full(shape, 0, dtype), first, [0] * len(shape))]
