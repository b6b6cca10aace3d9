"""Records the calls that `remat.py` copied again, each at most once in a backward pass.

A region's inputs pass through barriers that wait for the gradient. Without them the compiler would merge the new calls
with the old ones, or run them early, and no memory would be saved.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from lazygrad.engine.memory.remat import Refill, Region, RematCall, RematInput, RematNode, Store
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.spec import Spec
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.engine.recorder import record
from lazygrad.graph import build
from lazygrad.graph.graph import Graph
from lazygrad.graph.value import Value, placeholder

MAX_TRACED_OPS = 2048


def _traced(formula: Callable[..., Value], *specs: Spec) -> TracedOp:
    operands = tuple(placeholder(x.shape, x.dtype) for x in specs)
    return TracedOp("barrier", Graph(operands, (formula(*operands),)), specs[0].device, (), True)


_barrier = lru_cache(MAX_TRACED_OPS)(partial(_traced, build.barrier))
_first_operand = lru_cache(MAX_TRACED_OPS)(partial(_traced, lambda first, *others: first))


def _with_results(gradient: Lazy, region: Region) -> Lazy:
    """The gradient, passed through a call whose other operands are the region's pending results.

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

    def value(self, node: RematNode | Refill | Lazy, after: Lazy | None = None) -> Lazy:
        """The value that a node stands for. No call that this records runs before `after` is computed."""
        if isinstance(node, Lazy):
            return node
        if isinstance(node, Refill):
            return self._refilled(node)
        progress = self._regions.get(node.region)
        if progress is None:
            progress = self._regions[node.region] = _Progress(node.region, after)
        values = progress.values
        if node in values:
            return values[node]
        for step in self._missing_steps(node, progress):
            if isinstance(step.action, int):
                values[step] = values[step.inputs[0]][step.action]
            else:
                results = record(step.action, tuple([values[x] for x in step.inputs]), step.numbers, step.site)
                values[step] = results[0] if step.action.single else results
        return values[node]

    def leave_regions_after(self, region: Region) -> None:
        """Drop the values of later regions. The pass is done with them, and a flush would store them if held."""
        for later in [x for x in self._regions if x.start > region.start]:
            del self._regions[later]

    def leave_stores_after(self, node: int) -> None:
        """Drop the fetched weights that no gradient node with that serial, or an older one, can need."""
        for later in [x for x in self._fetched if x.first_node > node]:
            del self._fetched[later]

    def _refilled(self, refill: Refill) -> Lazy:
        if refill.store not in self._fetched:
            self._fetched[refill.store] = refill.store.fetch()
        value = self._fetched[refill.store][refill.position]
        for traced_op, numbers in refill.calls:
            (value,) = record(traced_op, (value,), numbers)
        return value

    def _missing_steps(self, node: RematNode, progress: _Progress) -> list[RematCall]:
        """The calls still to record for a node, in program order. It records their inputs' barriers on the way."""
        steps: dict[RematCall, int] = {}
        stack = [node]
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
