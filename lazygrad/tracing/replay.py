"""Repeats what a traced function did, on the tensors and numbers of a new call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from lazygrad.core import deferred_checks, kept_casts
from lazygrad.core.aliasing.view_chain import chain_of
from lazygrad.core.aliasing.writes import lock
from lazygrad.core.base import Edge, Storage, wrap
from lazygrad.core.layout.geometry import Strides
from lazygrad.engine import recorder
from lazygrad.engine.flush.gather import Flush
from lazygrad.engine.picking import Picker, picker
from lazygrad.engine.plans.key import PlanKey
from lazygrad.engine.record import checks, known
from lazygrad.engine.record.checks import Checks
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.spec import Spec
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.graph.dtypes import Number
from lazygrad.runtime.device import Device
from lazygrad.runtime.memory import Buffer
from lazygrad.runtime.process import interrupt
from lazygrad.tracing.checks import ReplayedChecks
from lazygrad.tracing.conditions import Conditions
from lazygrad.tracing.flattening import Rebuild
from lazygrad.tracing.outputs import OutputHistory
from lazygrad.tracing.ownership import owns_plain_gradient, references_of, sole_owners
from lazygrad.tracing.tracer import Feed


class Numbers(NamedTuple):
    """Numbers as they were traced, some of which each replay replaces."""

    traced: Sequence[Number]
    picks: dict[int, int]  # from a replaced number's place to its place among the number arguments and feeds' numbers

    def given(self, fed: list[Any]) -> list[Number]:
        numbers = list(self.traced)
        for place, origin in self.picks.items():
            numbers[place] = fed[origin]
        return numbers


class Job:
    """A replay's work on one device. Like a `Flush`, it finds its plan in the plan cache, but it holds no values."""

    def __init__(self, device: Device, work: Flush, numbers: Numbers, leaves: list[int]) -> None:
        self.device, self.key, self.traced_ops, self.numbers = device, work.key, work.traced_ops, list(numbers.traced)
        self.provenance = work.provenance and work.provenance._replace(serials=())
        self.picks = numbers.picks
        self.leaves, self.pick_leaves = leaves, picker(leaves)  # places among the buffers

    def donate(self, places: set[int]) -> None:
        """Let the plan overwrite these buffers."""
        donated = tuple(place in places for place in self.leaves)
        self.key = PlanKey.of(self.key.steps, self.key.outputs, donated)


class Writes:
    """The storages from outside that the function writes to, and the buffers that hold their new values."""

    def __init__(self, storages: list[int], buffers: list[int], increases: list[int], spent: set[int]) -> None:
        self.pick_storages, self.pick_buffers = picker(storages), picker(buffers)
        self.increases = increases  # of their versions
        self.spent = [x if x in spent else None for x in storages]  # those whose old values no result keeps
        self.references: list[int] | None = None  # the old values' reference counts, when donations were last chosen


class NewStorage(NamedTuple):
    """A storage that the function makes, and that outlives the call."""

    buffer: int  # its place among the buffers
    spec: Spec
    strides: Strides | None
    version: int


class PlainGradient(NamedTuple):
    """A new `grad` that is no view and no result."""

    owner: int
    buffer: int
    strides: Strides | None


class TensorState(NamedTuple):
    """The state in which the function leaves a tensor that it makes or changes."""

    target: type | int  # the class of a new tensor, or the place of a source
    storage: int
    spec: Spec
    chain: list[tuple[TracedOp, Numbers]]
    requires_grad: bool
    is_cut: bool  # whether it is a view taken under `no_grad`


def _no_tensor() -> None:
    """Stands for a weak reference to a tensor that is gone."""


@dataclass
class Replay:
    """A traced call as plain data, which names tensors, storages and buffers by their places in three lists.

    Each list starts with an entry for each source. The tensors and storages go on with those that the function made,
    and the buffers with the constants that it uploaded and then the jobs' outputs.
    """

    conditions: Conditions
    feeds: list[Feed]
    rebuild_result: Rebuild
    result_numbers: Numbers
    tracked: Picker  # selects the sources that require grad
    past: list[Edge] | None  # their history from before the call, or None if that differs between calls
    outputs: OutputHistory = field(init=False)
    checks: ReplayedChecks = field(init=False)
    writes_state: bool = False  # whether it writes to a parameter or a buffer
    constants: list[Any] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)
    writes: Writes = field(init=False)
    new_storages: list[NewStorage] = field(default_factory=list)
    states: list[TensorState] = field(default_factory=list)
    bases: dict[int, int] = field(default_factory=dict)  # of the views among the `states`
    gradients: dict[int, int | None] = field(default_factory=dict)  # each tensor's new `grad`, unless it is plain
    plain_gradients: list[PlainGradient] = field(default_factory=list)
    result_tensors: list[int] = field(default_factory=list)

    def run(self, tensors: list[Any], storages: list[Storage], numbers: list[Any], arguments: list[Any]) -> Any:
        """Run on the lists from `Conditions.match`, in which a snapshot may stand for one of the `arguments`."""
        given = self._checks_given(storages) if checks.active else None
        fed, count = [*numbers], len(storages)
        for feed in self.feeds:
            fed += feed(tensors, numbers)
        for owner, name, switch in self.conditions.guards.switches:  # flags that the function sets, as `train()` does
            setattr(owner, name, switch)
        try:
            with lock, recorder.lock:  # another thread may be writing to other elements of a storage
                are_met = self.checks.are_met(storages)
                buffers = self._compute(storages, fed, self._retire_gradients(tensors))
            for place, spec, strides, version in self.new_storages:
                storages.append(storage := Storage(Lazy.holding(spec, buffers[place])))
                storage.strides, storage.version = strides, version
            self._finish_tensors(tensors, storages, fed)
            self._set_gradients(tensors, buffers)
            may_fail = not are_met and self.checks.may_fail(buffers)
            if may_fail or checks.active:
                self._pass_checks_on(tensors, storages, count, self.checks.again(buffers) if may_fail else None, given)
        except KeyboardInterrupt:
            for place, _, _ in self.plain_gradients:  # their buffers may be half written
                tensors[place]._grad = None
            raise
        finally:
            if interrupt.handler is not None:
                interrupt.release()
        if interrupt.held:
            interrupt.deliver()
        tensors[: len(arguments)] = arguments
        results = [tensors[place] for place in self.result_tensors]
        return self.rebuild_result(results, self.result_numbers.traced and self.result_numbers.given(fed))

    def _checks_given(self, storages: list[Storage]) -> Checks:
        """The inputs' open checks. The plan cannot undo its writes if they fail, so it waits if it writes state."""
        given = checks.pruned(checks.inherited([storage.value for storage in storages]))
        if given and self.writes_state:
            deferred_checks.verify(given)
            return None
        return given

    def _pass_checks_on(
        self, tensors: list[Any], storages: list[Storage], first_new: int, made: list[Checks] | None, given: Checks
    ) -> None:
        """Make each result depend on the inputs' checks, and on those of the function that it came through."""
        gradients = [tensors[place]._grad._storage for place, _, _ in self.plain_gradients]
        finished = [*self.writes.pick_storages(storages), *storages[first_new:], *gradients]
        for storage, own in zip(finished, made or [None] * len(finished), strict=True):
            if (found := checks.union(own, given)) is not storage.value.checks:
                # A new value, since a write that changed nothing has left the one that views and clones have too.
                storage.value = Lazy.holding(storage.value.spec, cast(Buffer, storage.value.buffer))
                storage.value.checks = found

    def _retire_gradients(self, tensors: list[Any]) -> dict[Any, Any]:
        """Drop the old gradients that others hold. The rest are reused, and their buffers are returned by handle."""
        spare = {}
        for place, _, _ in self.plain_gradients:
            x = tensors[place]
            if owns_plain_gradient(x) and x._grad._spec is x._spec:
                buffer = x._grad._storage.value.buffer
                spare[buffer.handle] = buffer
            else:
                x._grad = None
        return spare

    def _compute(self, storages: list[Storage], fed: list[Any], spare: dict[Any, Any]) -> list[Any]:
        """Run the plans, point the written storages at their results, and return all buffers. Needs the locks."""
        writes = self.writes
        written = writes.pick_storages(storages)
        references = references_of(written)
        buffers: list[Any] = [storage.value.buffer for storage in storages]
        if not all(buffers):
            del buffers
            recorder.flush([storage.value for storage in storages])
            return self._compute(storages, fed, spare)
        if references != writes.references:
            self._choose_donations(references)
        for storage in written if kept_casts.copies else ():
            kept_casts.forget(storage.value)
        if written or spare:
            known.note_overwrite()
        buffers += self.constants
        for job in self.jobs:
            numbers = job.numbers
            for place, origin in job.picks.items():
                numbers[place] = fed[origin]
            bound = recorder.executor.plans.find(job, job.device)
            if bound.plan.holds_ctrl_c:
                interrupt.hold()
            buffers += bound.run(job.pick_leaves(buffers), numbers, spare, job.provenance)
        new = writes.pick_buffers(buffers)
        for storage, increase in zip(written, writes.increases):  # noqa: B905
            storage.version += increase
            storage.value.host = storage.value.extremes = None  # its buffer may have been overwritten
        if new != writes.pick_storages(buffers):  # if not, all were overwritten in place
            for storage, buffer in zip(written, new, strict=True):
                if buffer is not storage.value.buffer:
                    storage.value = Lazy.holding(storage.value.spec, buffer)
        return buffers

    def _choose_donations(self, references: list[int]) -> None:
        """Let the plans overwrite each written storage's old buffer, if by these counts nothing else holds it."""
        owned = zip(self.writes.spent, sole_owners(references), strict=True)
        free = {place for place, is_owned in owned if is_owned and place is not None}
        for job in self.jobs:
            job.donate(free)
        self.writes.references = references

    def _finish_tensors(self, tensors: list[Any], storages: list[Storage], fed: list[Any]) -> None:
        """Make the function's new tensors, and give those and the ones that it changed their views and history."""
        past = self.past or [x._result_of or x for x in self.tracked(tensors)]
        for target, storage, spec, chain, requires_grad, is_cut in self.states:
            if type(target) is int:
                x = tensors[target]
                x._chain, x._viewed, x._history_base, x._result_of, x._wants_gradient = (), None, None, None, False
            else:
                tensors.append(x := object.__new__(target))  # type: ignore[arg-type]
            x._storage, x._spec = storages[storage], spec
            if chain:
                x._chain = chain_of([(step, tuple(offsets.given(fed))) for step, offsets in chain])
            if requires_grad:
                x._wants_gradient, x._cut_from = True, _no_tensor if is_cut else None
        for place, base in self.bases.items():
            tensors[place]._history_base = tensors[base]
        if self.outputs.boundaries:
            self.outputs.attach(tensors, past)

    def _set_gradients(self, tensors: list[Any], buffers: list[Any]) -> None:
        for place, gradient in self.gradients.items():
            tensors[place]._grad = None if gradient is None else tensors[gradient]
        for place, buffer, strides in self.plain_gradients:
            x = tensors[place]
            if x._grad is None:
                x._grad = wrap(Lazy.holding(x._spec, buffers[buffer]))
            else:
                value = x._grad._storage.value
                value.buffer, value.host = buffers[buffer], None
            x._grad._storage.strides = strides
