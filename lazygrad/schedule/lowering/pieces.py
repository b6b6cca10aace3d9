"""Recognises a concatenation in a chain of updates, so that each piece can be written where it is made."""

from __future__ import annotations

from typing import NamedTuple

from lazygrad.graph.index import divides, hint
from lazygrad.graph.ops import VIEWS, Op
from lazygrad.graph.value import Value

MAX_PIECES = 8
MIN_PIECE = 1 << 16  # elements that are worth a loop of their own
MIN_RUN = 16  # elements. A shorter piece of a row would share its sectors of memory with the next.


class Slices(NamedTuple):
    axis: int
    slices: list[tuple[int, Value]]  # each with its start

    def cover(self, extent: object) -> bool:
        """Whether they fill the axis exactly, in order."""
        ends = [0, *(start + x.shape[self.axis] for start, x in self.slices)]
        return [*(start for start, _ in self.slices), extent] == ends


def suits_loops_apart(pieces: Slices) -> bool:
    return all(hint(x.numel) >= MIN_PIECE and divides(MIN_RUN, x.shape[pieces.axis]) for _, x in pieces.slices)


def is_zero(x: Value) -> bool:
    while x.op in VIEWS:
        x = x.inputs[0]
    return x.op is Op.CONST and repr(x.attrs[0]) in ("0", "0.0")


def pasted_slices(node: Value) -> Slices | None:
    """If the node is zeros with whole slices of one axis written over them, at places that are known now."""
    axes: set[int] = set()
    slices: list[tuple[int, Value]] = []
    while node.op is Op.UPDATE and len(slices) < MAX_PIECES:
        base, value, *starts = node.inputs
        cut = [axis for axis, (a, b) in enumerate(zip(value.shape, node.shape, strict=True)) if a != b]
        if len(cut) != 1 or set(node.attrs[0]) != {1} or any(x.op is not Op.CONST for x in starts):
            return None
        (axis,), places = cut, [x.attrs[0] for x in starts]
        sizes = value.shape[axis], node.shape[axis]
        if not all(isinstance(n, int) for n in sizes) or sum(map(abs, places)) != places[axis]:
            return None
        if places[axis] + sizes[0] > sizes[1]:
            return None
        axes.add(axis)
        slices.insert(0, (places[axis], value))
        node = base
    return Slices(axes.pop(), slices) if len(axes) == 1 and is_zero(node) else None
