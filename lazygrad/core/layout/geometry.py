"""Arithmetic on shapes and strides: which are contiguous or dense, and the strides of a copy or a reshape."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

Strides: TypeAlias = tuple[int, ...]

CHANNELS_LAST = {4: (0, 2, 3, 1), 5: (0, 2, 3, 4, 1)}  # by rank


def dense(shape: Sequence[int], order: Iterable[int]) -> Strides:
    """The strides without gaps for an order of the axes, from the outermost to the innermost."""
    steps, step = [0] * len(shape), 1
    for axis in reversed([*order]):
        steps[axis] = step
        step *= max(shape[axis], 1)
    return tuple(steps)


@functools.lru_cache(maxsize=4096)
def row_major(shape: tuple[int, ...]) -> Strides:
    return dense(shape, range(len(shape)))


def packed(shape: Sequence[int], order: Iterable[int]) -> Strides:
    """As `dense`, but the axes outside an empty one have a stride of 0."""
    axes = [*order]
    return tuple(math.prod(shape[inner] for inner in axes[axes.index(axis) + 1 :]) for axis in range(len(shape)))


class Geometry(NamedTuple):
    """A shape with its strides, which count elements."""

    shape: tuple[int, ...]
    strides: Strides

    @property
    def reach(self) -> int:
        """The length of storage from the first element to the last."""
        return 0 if 0 in self.shape else 1 + sum((n - 1) * step for n, step in zip(*self, strict=True))

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from the greatest stride to the least."""
        return tuple(sorted(range(len(self.shape)), key=self.strides.__getitem__, reverse=True))

    def follows(self, order: Iterable[int]) -> bool:
        """Whether the elements lie in that order of the axes, without gaps. An axis of one element fits anywhere."""
        wanted = packed(self.shape, order)
        return all(n == 1 or have == want for n, have, want in zip(*self, wanted, strict=True))

    @property
    def is_contiguous(self) -> bool:
        return 0 in self.shape or self.follows(range(len(self.shape)))

    @property
    def is_in_order(self) -> bool:
        """Whether the strides fall from the first axis to the last, gaps or not. Repeated elements fit anywhere."""
        steps = [step for n, step in zip(*self, strict=True) if n > 1 and step]
        return steps == sorted(steps, reverse=True)

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill a stretch of storage, each with a place of its own."""
        return is_dense(*map(tuple, self))

    @property
    def is_expanded(self) -> bool:
        return 0 not in self.shape and any(step == 0 and n > 1 for n, step in zip(*self, strict=True))

    @property
    def may_overlap(self) -> bool:
        """False if each axis steps over all that the axes inside it reach, so that no two elements share a place."""
        reach = 1
        for axis in reversed(self.order):
            if self.shape[axis] > 1 and self.strides[axis] < reach:
                return 0 not in self.shape
            reach += (self.shape[axis] - 1) * self.strides[axis]
        return False

    @property
    def looks_channels_last(self) -> bool:
        """Whether the strides grow from the channels outward, gaps or not. Where that is a tie, it is false."""
        order = CHANNELS_LAST.get(len(self.shape))
        if order is None or 0 in self.shape or not self.strides[1]:
            return False
        least = 0
        for axis in reversed(order):
            if self.strides[axis] < least or (axis == 0 and least == self.strides[1]):
                return False
            least = self.strides[axis] * self.shape[axis]
        return True

    @property
    def preserved(self) -> Strides:
        """The strides of a copy under `preserve_format`."""
        return self.strides if self.is_dense else _without_gaps(*map(tuple, self))

    def broadcast(self, shape: Sequence[int]) -> Strides:
        lead = len(shape) - len(self.shape)
        kept = zip(*self, shape[lead:], strict=True)
        return (0,) * lead + tuple(step if have == want else 0 for have, step, want in kept)

    def reshaped(self, new: Sequence[int]) -> Strides | None:
        """The strides of a view with another shape, or None if the elements would have to move."""
        if 0 in self.shape:
            return self.strides if tuple(new) == self.shape else row_major(tuple(new))
        # The length and stride of each stretch that is evenly spaced, from the innermost.
        runs = [[1, self.strides[-1] if self.shape else 1]]
        for extent, step in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if step == runs[-1][0] * runs[-1][1]:
                runs[-1][0] *= extent
            elif extent != 1:
                runs.append([extent, step])
        result, (left, step) = [], runs.pop(0)
        for extent in reversed(new):
            if left == 1 and extent != 1 and runs:
                left, step = runs.pop(0)
            if extent == 0 or left % extent:
                return None
            result.append(step)
            left, step = left // extent, step * extent
        return tuple(reversed(result))

    def unsqueezed(self, axis: int) -> Geometry:
        step = self.shape[axis] * self.strides[axis] if axis < len(self.shape) else 1
        return Geometry((*self.shape[:axis], 1, *self.shape[axis:]), (*self.strides[:axis], step, *self.strides[axis:]))

    def picked(self, axes: Iterable[int]) -> Geometry:
        """The geometry of those axes alone, in that order."""
        chosen = [*axes]
        return Geometry(tuple(self.shape[axis] for axis in chosen), tuple(self.strides[axis] for axis in chosen))


def agreed_order(shape: Sequence[int], operands: Sequence[Strides]) -> list[int]:
    """The order of axes, from the outermost, that operands suggest for a result. Earlier operands decide first.

    A stride of 0 gives no opinion, so the comparison is not transitive, and the way of sorting is part of the rule:
    each axis in turn sinks inward, past the axes that it should be inside of, and over those with no verdict.
    """

    def is_outside(inner: int, outer: int) -> bool | None:
        for steps in operands:
            if steps[inner] and steps[outer]:
                if steps[inner] != steps[outer]:
                    return steps[inner] > steps[outer]
                if shape[inner] > shape[outer]:
                    return True
        return None

    order = [*range(len(shape))]
    for start in reversed(range(len(shape) - 1)):
        at = start
        for other in range(start + 1, len(shape)):
            verdict = is_outside(order[other], order[at])
            if verdict:
                order[at], order[other], at = order[other], order[at], other
            elif verdict is not None:
                break
    return order


def elementwise(shape: tuple[int, ...], operands: Sequence[Geometry]) -> Strides:
    """The strides of an elementwise result."""
    if all(x.shape == shape for x in operands):
        if all(x.is_contiguous for x in operands):
            return row_major(shape)
        if len(shape) == 4 and all(x.follows(CHANNELS_LAST[4]) for x in operands):
            return packed(shape, CHANNELS_LAST[4])
        if all(x.is_dense and x.strides == operands[0].strides for x in operands):
            return operands[0].strides
    order = agreed_order(shape, [x.broadcast(shape) for x in operands])
    return row_major(shape) if order == sorted(order) else packed(shape, order)


@functools.lru_cache(maxsize=4096)
def is_dense(shape: tuple[int, ...], strides: Strides) -> bool:
    part = Geometry(shape, strides)
    return 0 in shape or part.follows(part.order)


@functools.lru_cache(maxsize=4096)
def _without_gaps(shape: tuple[int, ...], strides: Strides) -> Strides:
    return dense(shape, agreed_order(shape, [strides]))
