"""Sliding windows over the last axes of a tensor, which pooling and unfolding share."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lazygrad.graph import build, dtypes
from lazygrad.graph import math as m
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Operand, Value, elementwise, where
from lazygrad.ops.neural.common import Sizes, per_axis

FEW_TAPS = 9  # that one pass takes at less cost than a pass for each axis


@dataclass(frozen=True)
class Slide:
    """How a window moves along one axis."""

    extent: int  # of the axis, without padding
    length: int
    step: int
    before: int  # padding, which is also added after the axis
    dilation: int
    overhangs: bool  # whether a last window may reach past the padding

    @property
    def span(self) -> int:
        return self.dilation * (self.length - 1) + 1

    @property
    def count(self) -> int:
        room = self.extent + 2 * self.before - self.span
        if not self.overhangs:
            return room // self.step + 1
        count = -(-room // self.step) + 1
        return count - ((count - 1) * self.step >= self.extent + self.before)  # none starts in the far padding

    @property
    def after(self) -> int:
        return max(self.before, (self.count - 1) * self.step + self.span - self.extent - self.before)

    def starts(self, trailing: int) -> Value:
        """Where each window starts in the unpadded axis, followed by `trailing` axes of size one."""
        starts = build.iota(self.count).to(dtypes.int32) * self.step - self.before
        return build.reshape(starts, (self.count, *[1] * trailing))


def slides(
    x: Value, rank: int, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, overhangs: bool = False
) -> list[Slide]:
    settings = zip(
        x.shape[-rank:],
        per_axis("kernel_size", kernel, rank),
        per_axis("stride", stride, rank),
        per_axis("padding", padding, rank, least=0),
        per_axis("dilation", dilation, rank),
        strict=True,
    )
    found = [Slide(*setting, overhangs) for setting in settings]
    if any(slide.count < 1 for slide in found):
        raise RuntimeError(f"an input of shape {x.shape} is too small for a window of size {kernel}")
    return found


def in_passes(slides: list[Slide]) -> list[list[Slide]]:
    """The slides of each pass of a reduction over windows. Large ones that overlap go by axis, from the last.

    A window of 5 by 5 then takes 10 elements for each result, and not 25.
    """
    if math.prod(x.length for x in slides) <= FEW_TAPS or all(x.step >= x.length for x in slides):
        return [slides]
    passes, rest = [], [Slide(x.extent, 1, 1, 0, 1, False) for x in slides]
    for axis in reversed(range(len(slides))):
        passes.append([*rest[:axis], slides[axis], *rest[axis + 1 :]])
        rest[axis] = Slide(slides[axis].count, 1, 1, 0, 1, False)
    return passes


def intermediate(x: Value) -> Value:
    """What a pass along one axis hands to the next. It and its gradient are stored, or each tap would repeat them."""
    return build.with_gradient(build.stored_anyhow(x), lambda g, *_: [build.stored_anyhow(g)], x, tangent="linear")


def over_taps(patches: Value, combine: Op, taps: Sequence[int]) -> Value:
    """A reduction over the axes of the taps.

    A line of a few dozen is taken in pieces that are short enough to be written out. Vectors then run across windows.
    """
    axis = max(taps, key=lambda axis: patches.shape[axis])
    length = patches.shape[axis]
    if not FEW_TAPS < length <= 4 * FEW_TAPS or math.prod(patches.shape[axis] for axis in taps) > length:
        return build.reduce(patches, combine, taps)
    pieces = (build.narrow(patches, axis, n, min(FEW_TAPS, length - n)) for n in range(0, length, FEW_TAPS))
    return functools.reduce(lambda a, b: elementwise(combine, a, b), (build.reduce(x, combine, taps) for x in pieces))


def winner_of(
    patches: Value,
    peak: Value,
    numbers: Value,
    count: int,
    taps: Sequence[int],
    reduce: Callable[[Value, Op, Sequence[int]], Value] = build.reduce,
) -> Value:
    """Which element (tap) of each window max pooling takes: the first maximum, or as in PyTorch the last NaN."""
    ranks = where(patches.eq(build.reshape(peak, build.kept_shape(patches.shape, taps))), numbers, count)
    return abs(reduce(where(m.isnan(patches), -numbers, ranks), Op.MIN, taps))


def reduction_for(slides: list[Slide]) -> Callable[[Value, Op, Sequence[int]], Value]:
    """How to reduce the windows. Those that lie far apart are rows, which vectors should run along."""
    return over_taps if slides[-1].step <= 2 else build.reduce


def windows(x: Value, slides: list[Slide], fill: Operand) -> Value:
    """From (..., *space), the padded windows as (..., *count, *tap)."""
    x = build.pad(x, [(slide.before, slide.after) for slide in slides], fill)
    for axis, slide in enumerate(slides, x.ndim - len(slides)):
        x = build.window(x, axis, slide.length, slide.step, slide.dilation, slide.count)
    return x


def _fold(x: Value, axis: int, slide: Slide) -> Value:
    """As `build.fold`, in pieces like those of `over_taps` where a few dozen windows overlap."""
    extent, each = slide.before + slide.extent + slide.after, FEW_TAPS * slide.step
    if slide.dilation > 1 or not each < slide.length <= 4 * each:
        return build.fold(x, axis, extent, slide.step, slide.dilation)
    zeros, pieces = build.full(build.replaced(x.shape[:-1], axis, extent), 0, x.dtype), []
    for first in range(0, slide.length, each):
        taps = build.narrow(x, x.ndim - 1, first, min(each, slide.length - first))
        pieces.append(build.update_axis(zeros, build.fold(taps, axis, extent - first, slide.step), axis, first))
    return functools.reduce(operator.add, pieces)


def folded(x: Value, slides: list[Slide]) -> Value:
    """The transpose of `windows`."""
    axes = list(enumerate(slides, x.ndim - 2 * len(slides)))
    for axis, slide in reversed(axes):
        x = _fold(x, axis, slide)
    for axis, slide in axes:
        if slide.before or slide.after:
            x = build.narrow(x, axis, slide.before, slide.extent)
    return x


def first_tap_inside(slides: list[Slide]) -> Value:
    """The number of each window's first tap that is not padding. Taps are numbered in row-major order."""
    tap = build.full((), 0, dtypes.int32)
    for trailing, slide in zip(reversed(range(len(slides))), slides, strict=True):
        outside = m.maximum(-slide.starts(trailing), 0)
        tap = tap * slide.length + m.quotient(outside + (slide.dilation - 1), slide.dilation)
    return tap


def place_of_tap(tap: Value, slides: list[Slide]) -> Value:
    """From the number of one tap in each window, its row-major place in the unpadded space."""
    tap, place, pitch = tap.to(dtypes.int64), build.full((), 0, dtypes.int64), 1
    for trailing, slide in enumerate(reversed(slides)):
        place = place + (slide.starts(trailing) + m.fmod(tap, slide.length) * slide.dilation) * pitch
        tap, pitch = m.quotient(tap, slide.length), pitch * slide.extent
    return place
