"""Does again what a traced function did, to the tensors and numbers of a new call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from sys import getrefcount
from typing import Any, NamedTuple

from lazygrad.engine import recorder
from lazygrad.engine.lazy import Lazy
from lazygrad.engine.outline import Outline
from lazygrad.engine.picking import Picker, picker
from lazygrad.engine.signature import Signature, Spec
from lazygrad.graph.dtypes import Number
from lazygrad.runtime.device import Device
from lazygrad.tensors.base import Cell
from lazygrad.tensors.jit import trees
from lazygrad.tensors.jit.guards import Guards
from lazygrad.tensors.jit.numbers import same_number
from lazygrad.tensors.jit.trace import Border, Feed, kind_of


def _references(cells: Sequence[Cell]) -> list[int]:
    """The reference counts of the cells' values, and then of their buffers."""
    return [getrefcount(x.value) for x in cells] + [getrefcount(x.value.buffer) for x in cells]


_SOLE_OWNER = tuple(_references([Cell(Lazy.holding(None, object()))]))  # type: ignore[arg-type]


def sharing(cells: list[Cell]) -> list[int]:
    """For each cell, the first place that has it."""
    first: dict[Cell, int] = {}
    return [first.setdefault(cell, place) for place, cell in enumerate(cells)]


class Numbers(NamedTuple):
    """Numbers as they were traced, and the places among them that are fed anew."""

    traced: Sequence[Number]
    picks: list[tuple[int, int]]

    def given(self, fed: list[Any]) -> list[Number]:
        numbers = list(self.traced)
        for place, origin in self.picks:
            numbers[place] = fed[origin]
        return numbers


class Job:
    """The work on one device. As `Calls`, it has the outline and the numbers of its latest run."""

    def __init__(self, device: Device, outline: Outline, numbers: Numbers, leaves: list[int], spent: list[int]) -> None:
        self.device, self.outline, self.numbers = device, outline, list(numbers.traced)
        self._picks = numbers.picks
        self._leaves = leaves  # places among the buffers
        self._spent = spent  # those of them that the step replaces
        self._pick_leaves, self._pick_spent = picker(leaves), picker(spent)
        self._references: list[int] | None = None

    def choose_donations(self, cells: list[Cell]) -> None:
        """A buffer is overwritten only if nothing else, such as an earlier result or a clone, still shows it."""
        references = _references(self._pick_spent(cells))
        if references != self._references:
            counts = zip(references, references[len(self._spent) :], strict=False)
            free = {place for place, count in zip(self._spent, counts, strict=True) if count == _SOLE_OWNER}
            donated = tuple(place in free for place in self._leaves)
            self.outline, self._references = Outline.of(self.outline.steps, self.outline.outputs, donated), references

    def run(self, buffers: list[Any], fed: list[Any]) -> Sequence[Any]:
        numbers = self.numbers
        for place, origin in self._picks:
            numbers[place] = fed[origin]
        return recorder.plans.find(self, self.device).run(self._pick_leaves(buffers), numbers)


class Recipe(NamedTuple):
    """How a tensor ends up: a new one of a class, or the one at a place among the tensors."""

    target: type | int
    cell: int
    spec: Spec
    chain: list[tuple[Signature, Numbers]]
    requires_grad: bool
    has_history: bool


@dataclass
class Conditions:
    """What a call must be like. Its tensors are the arguments, the captured ones, and then gradients of those."""

    guards: Guards
    fixed: list[tuple[int, Any]]  # number arguments that Python went by
    questions: list[tuple[int, Callable[[Any, Any], Any], Any, bool]]  # and comparisons of the others
    captured: list[Any]
    also_captured: list[tuple[int, Any]]
    gradients: list[tuple[int, bool]]  # tensors whose `grad` is read, and whether there is one
    kinds: list[tuple[Any, ...]]
    unusual: list[int]  # views, and tensors with history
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
        kinds = [(x._spec, x._requires_grad, x._chain, x._result_of) for x in tensors]
        for place in self.unusual:
            kinds[place] = kind_of(tensors[place])
        is_shared_alike = len(set(cells)) == len(cells) if self.sharing is None else sharing(cells) == self.sharing
        return (tensors, cells) if is_shared_alike and kinds == self.kinds and self.guards.hold() else None


@dataclass
class Replay:
    """Its buffers are those of the cells, the constants that the function uploaded, and then the jobs' outputs."""

    conditions: Conditions
    feeds: list[Feed]
    result: trees.Form
    result_numbers: Numbers
    tracked: Picker  # of the tensors that require grad
    constants: list[Any] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)
    writes: list[tuple[int, int, Spec, int]] = field(default_factory=list)  # cell, buffer, spec, version's increase
    new_cells: list[tuple[int, Spec]] = field(default_factory=list)
    recipes: list[Recipe] = field(default_factory=list)
    gradients: list[tuple[int, int | None]] = field(default_factory=list)  # a tensor, and its new `grad`
    result_tensors: list[int] = field(default_factory=list)

    def run(self, tensors: list[Any], cells: list[Cell], numbers: list[Any]) -> Any:
        fed = list(numbers)
        for feed in self.feeds:
            fed += feed(tensors, numbers)
        for owner, name, switch in self.conditions.guards.switches:
            setattr(owner, name, switch)
        for cell in cells:
            if cell.value.buffer is None:
                recorder.flush([x.value for x in cells])
        for place, _ in self.gradients:
            if place < len(tensors):
                tensors[place]._grad = None  # so that the new one can have its memory
        buffers = self._compute(cells, fed)
        for place, spec in self.new_cells:
            cells.append(Cell(Lazy(spec, None, (), (), buffers[place])))
        self._finish_tensors(tensors, cells, fed)
        results = [tensors[place] for place in self.result_tensors]
        return trees.build(self.result, results, self.result_numbers.traced and self.result_numbers.given(fed))

    def _compute(self, cells: list[Cell], fed: list[Any]) -> list[Any]:
        with recorder.lock:
            for job in self.jobs:
                job.choose_donations(cells)
            buffers: list[Any] = [x.value.buffer for x in cells] + self.constants
            for job in self.jobs:
                buffers += job.run(buffers, fed)
        for place, new, spec, increase in self.writes:
            cell = cells[place]
            cell.version += increase
            if buffers[new] is not buffers[place]:  # or else it was overwritten, which only this cell can see
                cell.value = Lazy.holding(spec, buffers[new])
        return buffers

    def _finish_tensors(self, tensors: list[Any], cells: list[Cell], fed: list[Any]) -> None:
        history = None
        for target, cell, spec, chain, requires_grad, has_history in self.recipes:
            if has_history and history is None:
                history = (Border([x._result_of or x for x in self.tracked(tensors)]), 0)
            if isinstance(target, int):
                x = tensors[target]
                x._chain, x._viewed, x._base, x._result_of, x._requires_grad = (), None, None, None, False
            else:
                tensors.append(x := object.__new__(target))
            x._cell, x._spec = cells[cell], spec
            if chain:
                x._chain = tuple([(step, tuple(offsets.given(fed))) for step, offsets in chain])
            if requires_grad:
                x._requires_grad, x._result_of = True, history if has_history else None
        for place, gradient in self.gradients:
            tensors[place]._grad = None if gradient is None else tensors[gradient]
