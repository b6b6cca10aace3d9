"""Sliding windows over the last axes of a tensor, which pooling and unfolding share."""

from __future__ import annotations

from dataclasses import dataclass

from lazygrad.graph import build, dtypes
from lazygrad.graph import math as m
from lazygrad.graph.value import Operand, Value
from lazygrad.ops.neural.common import Sizes, per_axis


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


def windows(x: Value, slides: list[Slide], fill: Operand) -> Value:
    """From (..., *space), the padded windows as (..., *count, *tap)."""
    x = build.pad(x, [(slide.before, slide.after) for slide in slides], fill)
    for axis, slide in enumerate(slides, x.ndim - len(slides)):
        x = build.window(x, axis, slide.length, slide.step, slide.dilation, slide.count)
    return x


def folded(x: Value, slides: list[Slide]) -> Value:
    """The transpose of `windows`."""
    axes = list(enumerate(slides, x.ndim - 2 * len(slides)))
    for axis, slide in reversed(axes):
        x = build.fold(x, axis, slide.before + slide.extent + slide.after, slide.step, slide.dilation)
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
