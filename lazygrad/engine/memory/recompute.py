"""Records the values of recipes again, behind barriers, and each at most once in a backward pass."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from lazygrad.engine.memory.remat import Refill, Region, RematInput, RematNode, Step, Store
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.spec import Spec
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.engine.recorder import record
from lazygrad.graph import build
from lazygrad.graph.graph import Graph
from lazygrad.graph.value import Value, placeholder

MAX_TRACED_OPS = 2048


def _signature(formula: Callable[..., Value], *specs: Spec) -> TracedOp:
    operands = tuple(placeholder(x.shape, x.dtype) for x in specs)
    return TracedOp("barrier", Graph(operands, (formula(*operands),)), specs[0].device, (), True)


_barrier = lru_cache(MAX_TRACED_OPS)(partial(_signature, build.barrier))
_first_operand = lru_cache(MAX_TRACED_OPS)(partial(_signature, lambda first, *others: first))


def _with_results(gradient: Lazy, region: Region) -> Lazy:
    """The gradient, as a call that brings the region's pending results into its plan.

    Otherwise a loss that only the region computes would stay pending, and hold the weights from before the update.
    The call does not read them, so they are computed only if the program still needs them.
    """
    device = gradient.spec.device
    waiting = [x for r in region.results if (x := r()) is not None and x.buffer is None and x.spec.device == device]
    operands = (gradient, *waiting)
    return record(_first_operand(*[x.spec for x in operands]), operands, ())[0] if waiting else gradient


def _behind_barrier(value: Lazy, after: Lazy | None) -> Lazy:
    if not value.spec.nbytes:
        return value
    if after is None or after.spec.device != value.spec.device or not after.spec.nbytes:
        after = value
    return record(_barrier(value.spec, after.spec), (value, after), ())[0]


class _Progress:
    """The recomputation of one region."""

    def __init__(self, region: Region, after: Lazy | None) -> None:
        self.after = after and _with_results(after, region)  # the first gradient that needed one of its values
        self.values: dict[RematNode, Any] = {}  # a list for a call that has several results


class Recomputation:
    """What one backward pass has recomputed. It holds only the region that the pass is in, and those around it."""

    def __init__(self) -> None:
        self._regions: dict[Region, _Progress] = {}
        self._fetched: dict[Store, Sequence[Lazy]] = {}

    def value(self, recipe: RematNode | Refill | Lazy, after: Lazy | None = None) -> Lazy:
        """No work that this records runs before `after` is computed."""
        if isinstance(recipe, Lazy):
            return recipe
        if isinstance(recipe, Refill):
            return self._refilled(recipe)
        progress = self._regions.get(recipe.region)
        if progress is None:
            progress = self._regions[recipe.region] = _Progress(recipe.region, after)
        values = progress.values
        if recipe in values:
            return values[recipe]
        for step in self._missing_steps(recipe, progress):
            if type(step.action) is int:
                values[step] = values[step.inputs[0]][step.action]
            else:
                results = record(step.action, tuple([values[x] for x in step.inputs]), step.numbers, step.site)
                values[step] = results[0] if step.action.single else results
        return values[recipe]

    def leave_regions_after(self, region: Region) -> None:
        """A backward pass goes back in time. What it went on holding, a flush on the way would store."""
        for later in [x for x in self._regions if x.start > region.start]:
            del self._regions[later]

    def leave_stores_after(self, node: int) -> None:
        for later in [x for x in self._fetched if x.first_node > node]:
            del self._fetched[later]

    def _refilled(self, refill: Refill) -> Lazy:
        if refill.store not in self._fetched:
            self._fetched[refill.store] = refill.store.fetch()
        value = self._fetched[refill.store][refill.position]
        for traced_op, numbers in refill.calls:
            (value,) = record(traced_op, (value,), numbers)
        return value

    def _missing_steps(self, recipe: RematNode, progress: _Progress) -> list[Step]:
        """In program order. The gates that they read are passed on the way."""
        steps: dict[Step, int] = {}
        stack = [recipe]
        while stack:
            x = stack.pop()
            if x in progress.values or x in steps:
                continue
            if isinstance(x, RematInput):
                progress.values[x] = _behind_barrier(self.value(x.source, progress.after), progress.after)
            else:
                steps[x] = x.serial
                stack += x.inputs
        return sorted(steps, key=steps.__getitem__)
