"""What a call must be like, for a trace to be replayed on it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lazygrad.engine.signature import Spec
from lazygrad.tensors.base import Cell
from lazygrad.tensors.jit.guards import Guards
from lazygrad.tensors.jit.numbers import same_number
from lazygrad.tensors.jit.trace import kind_of


def sharing(cells: list[Cell]) -> list[int]:
    """For each cell, the first place that has it."""
    first: dict[Cell, int] = {}
    return [first.setdefault(cell, place) for place, cell in enumerate(cells)]


@dataclass
class Conditions:
    """What a call must be like. Its tensors are the arguments, the captured ones, and then gradients of those."""

    guards: Guards
    fixed: list[tuple[int, Any]]  # number arguments that Python went by
    questions: list[tuple[int, Callable[[Any, Any], Any], Any, bool]]  # and comparisons of the others
    captured: list[Any]
    also_captured: list[tuple[int, Any]]
    gradients: list[tuple[int, bool]]  # tensors whose `grad` is read, and whether there is one
    plain: list[tuple[int, Spec, bool]]  # the tensors with no view and no history, and whether they require grad
    unusual: list[tuple[int, tuple[Any, ...]]]  # the others, with their kinds
    sharing: list[int] | None  # None if no two tensors share a cell

    def match(self, arguments: list[Any], numbers: list[Any]) -> tuple[list[Any], list[Cell]] | None:
        """The tensors and their cells."""
        for place, number in self.fixed:
            if not same_number(numbers[place], number):
                return None
        for place, compare, other, answer in self.questions:
            if compare(numbers[place], other) != answer:
                return None
        tensors = arguments + self.captured
        for place, tensor in self.also_captured:
            if tensors[place] is not tensor:
                return None
        for place, is_present in self.gradients:
            gradient = tensors[place]._grad
            if (gradient is not None) != is_present:
                return None
            if is_present:
                tensors.append(gradient)
        cells = [x._cell for x in tensors]
        for place, spec, requires_grad in self.plain:
            x = tensors[place]
            if x._spec is not spec or x._requires_grad is not requires_grad or x._chain or x._result_of:
                return None
        for place, kind in self.unusual:
            if kind_of(x := tensors[place]) != kind:
                return None
            if not x._requires_grad:
                x._viewed = None  # which would keep the cell's value from being overwritten
        is_shared_alike = len(set(cells)) == len(cells) if self.sharing is None else sharing(cells) == self.sharing
        return (tensors, cells) if is_shared_alike and self.guards.hold() else None
