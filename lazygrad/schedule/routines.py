"""A routine as a loop: its outer variables number the items, and a ROUTINE term stands for each result.

Such a term's arguments are one element of each operand, at `item_coordinates`. It stands for the result's element at
its own `item_coordinates`. A template gives those variables values whenever it reads or writes.
"""

from __future__ import annotations

from typing import NamedTuple

from lazygrad.graph import index
from lazygrad.graph.index import Index
from lazygrad.graph.ops import Op
from lazygrad.graph.routines.base import Routine
from lazygrad.graph.value import Shape
from lazygrad.schedule import terms
from lazygrad.schedule.loop import Store


class RoutineResult(NamedTuple):
    """The attribute of a ROUTINE term. The shapes are those of one item."""

    routine: Routine
    position: int
    operand_shapes: tuple[Shape, ...]
    result_shapes: tuple[Shape, ...]
    sizes: Shape

    @property
    def shape(self) -> Shape:
        return self.result_shapes[self.position]

    def __str__(self) -> str:
        return f"result {self.position} of {self.routine}"


def item_coordinates(shape: Shape) -> tuple[Index, ...]:
    """A variable for each axis of an item, or 0 where the axis has one element."""
    return tuple(0 if extent == 1 else index.loop(f"e{axis}", extent) for axis, extent in enumerate(shape))


def results_behind(store: Store) -> list[RoutineResult]:
    """The results of a routine that a store's value is computed from."""
    return [term.attr for term in terms.walk([store.value]) if term.op is Op.ROUTINE]
