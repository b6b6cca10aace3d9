"""Ends a trace: computes what the function recorded, and describes its effects as a `Replay`."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from lazygrad.core import deferred_checks
from lazygrad.core.aliasing.twins import twins_of
from lazygrad.core.base import Storage, TensorBase
from lazygrad.core.layout.strides import Forwarding
from lazygrad.engine import recorder
from lazygrad.engine.flush import gather, liveness
from lazygrad.engine.picking import picker
from lazygrad.engine.record.checks import Check
from lazygrad.runtime.backends import open_device
from lazygrad.tracing.checks import ReplayedChecks
from lazygrad.tracing.conditions import Conditions, sharing
from lazygrad.tracing.flattening import Flattened
from lazygrad.tracing.numbers import TracedNumber, plain
from lazygrad.tracing.outputs import OutputHistory
from lazygrad.tracing.replay import Job, NewStorage, Numbers, PlainGradient, Replay, TensorState, Writes
from lazygrad.tracing.snapshots import SnapshotStorage, is_shared
from lazygrad.tracing.sources import Source, base_of, is_cut, proxy_of
from lazygrad.tracing.tracer import JitTracer


class ReplayBuilder:
    """Gives each tensor, storage and buffer of a trace the place that it has in a replay's lists."""

    def __init__(self, trace: JitTracer, results: Flattened) -> None:
        self.trace = trace
        self.sources = _in_replay_order(list(trace.sources.values()))
        self.tensors = [source.tensor for source in self.sources]  # and then those that a replay makes
        self.storages = [source.storage for source in self.sources]  # likewise
        self._tensor_places = {id(x._instance_dict): place for place, x in enumerate(self.tensors)}
        self._storage_places = {storage: place for place, storage in reversed(list(enumerate(self.storages)))}
        self._origins = {id(x): origin for origin, x in enumerate(trace.fed) if x is not None}
        self._origins |= {id(x): origin for origin, x in enumerate(trace.numbers) if type(x) is TracedNumber}
        tracked = [source for source in self.sources if source.metadata.requires_grad]
        past = [source.history or source.original for source in tracked]
        is_fixed = all(x.is_leaf and x.is_captured for x in tracked)
        self.replay = Replay(
            self._conditions(),
            [partial(_offsets, x.index) if isinstance(x, Source) else x for x in trace.feeds],
            results.rebuild,
            self._numbers(results.numbers),
            picker([source.index for source in tracked]),
            past if is_fixed else None,
        )
        self._plain_gradients: dict[int, Storage] = {}  # by the place of their tensor
        self._describe_tensors(results.tensors)
        self._cut_history(past, results.tensors)
        self._check_storage()

    def _numbers(self, traced: Sequence[Any]) -> Numbers:
        picks = {place: self._origins[id(x)] for place, x in enumerate(traced) if id(x) in self._origins}
        return Numbers(list(map(plain, traced)), picks)

    def _conditions(self) -> Conditions:
        sources, numbers = self.sources, list(enumerate(self.trace.numbers))
        traced = {place: x for place, x in numbers if type(x) is TracedNumber and not x.is_used}
        views = [x for x in sources if x.chain and x.gradient_of is None]
        uses = Counter(self.storages)
        aliases = [x.index for x in sources if uses[x.storage] > 1]
        return Conditions(
            self.trace.guards,
            fixed={place: plain(x) for place, x in numbers if place not in traced},
            comparisons={place: list(x.comparisons) for place, x in traced.items() if x.comparisons},
            captured=[x.tensor for x in sources if x.is_captured],
            captured_places={x.index for x in sources if x.is_captured},
            under=[x.index for x in sources if x.brought_base],
            gradients={x.index: x.had_grad for x in sources if x.had_grad is not None},
            bases={x.index: x.view_of.index if x.view_of else None for x in views},
            also_captured={x.index: x.captured for x in sources if x.captured is not None},
            plain={x.index: x.metadata for x in sources if x.is_plain},
            unusual={x.index: x.metadata for x in sources if not x.is_plain},
            strides=[x.metadata.strides for x in sources],
            aliases=aliases,
            sharing=sharing([self.storages[place] for place in aliases]),
            storage_count=len(uses),
            unhooked=[x.index for x in self.trace.asked],
            unrelated={x.index: [y.index for y in others] for x, others in self.trace.unrelated.items()},
            own_storage=set(),
        )

    def _check_storage(self) -> None:
        trace, count = self.trace, len(self.sources)
        needed = {*trace.written, *trace.pinned, *(self.storages[x.storage] for x in self.replay.states)}
        self.replay.conditions.own_storage = {x.index for x in self.sources if x.storage in needed}
        made = [*self.storages[count:], *self._plain_gradients.values()]
        if any(type(storage) is SnapshotStorage for storage in needed) or any(map(is_shared, made)):
            trace.refuse("it gave out a view of shared memory, or asked where one starts")
        if any(isinstance(storage, Forwarding) and type(storage) is not SnapshotStorage for storage in trace.storages):
            trace.refuse("it made the storage of an older tensor grow")
        if any(twin in self._storage_places for storage in made for twin in twins_of(storage)):
            trace.refuse("it gave out a tensor that may be a view of another in PyTorch, whose strides are unknown")

    def _describe_tensors(self, results: list[Any]) -> None:
        for source in self.sources:
            if not source.is_unchanged:
                self._add_state(source.index, source.tensor)
        self.replay.result_tensors = list(map(self._place, results))
        owners = [source for source in self.sources if source.grad_is_written]
        uses = Counter(x.tensor._grad._storage for x in owners if x.tensor._grad is not None)
        for source in owners:
            if self._has_plain_gradient(source) and uses[source.tensor._grad._storage] == 1:
                self._plain_gradients[source.index] = source.tensor._grad._storage
                source.tensor._grad = proxy_of(source.tensor._grad)
            else:
                self._add_gradient(source.index)

    def _has_plain_gradient(self, source: Source) -> bool:
        """Whether its `grad` is new, no view and no result. A replay can reuse the last such tensor and its buffer."""
        x = source.tensor._grad
        if x is None or x._storage in self._storage_places or source.had_grad or not source.is_unchanged:
            return False
        return x._spec is source.tensor._spec and not (x._chain or x._wants_gradient or x._grad is not None)

    def _add_gradient(self, place: int) -> None:
        gradient = self.tensors[place]._grad
        self.replay.gradients[place] = None if gradient is None else self._place(gradient)

    def _place(self, x: Any) -> int:
        if id(x._instance_dict) not in self._tensor_places:
            self._tensor_places[id(x._instance_dict)] = len(self.tensors)
            self.tensors.append(x)
            self._add_state(type(x), x)
            if x._grad is not None:
                self._add_gradient(len(self.tensors) - 1)
        return self._tensor_places[id(x._instance_dict)]

    def _add_state(self, target: type | int, x: Any) -> None:
        if x._storage not in self._storage_places:
            self._storage_places[x._storage] = len(self.storages)
            self.storages.append(x._storage)
        chain = [(step, self._numbers(offsets)) for step, offsets in x._chain]
        state = TensorState(target, self._storage_places[x._storage], x._spec, chain, x._wants_gradient, is_cut(x))
        self.replay.states.append(state)
        if (base := base_of(x)) is not None:
            self.replay.bases[self._tensor_places[id(x._instance_dict)]] = self._place(base)

    def _cut_history(self, past: list[Any], results: list[Any]) -> None:
        """Replace the history that was made inside by boundary nodes, which frees what it saved."""
        others = [x for x in self.trace.living() if id(x._instance_dict) not in self._tensor_places]
        others = [x for x in others if not isinstance(x._result_of, TensorBase)]  # a transform's snapshot of a leaf
        outputs = self.replay.outputs = OutputHistory(self.sources, self.tensors + others)
        self.trace.restore_sources()
        self._drop_results(results)
        outputs.attach(self._outer_tensors() + others, past)
        outputs.keep_first(len(self.tensors))

    def _drop_results(self, results: list[Any]) -> None:
        """Swap the new results and gradients for proxies. An original that still lives is held by Python's state."""
        results.clear()
        self.tensors[len(self.sources) :] = map(proxy_of, self.tensors[len(self.sources) :])
        for place, gradient in self.replay.gradients.items():
            if gradient is not None and gradient >= len(self.sources):
                self.tensors[place]._grad = self.tensors[gradient]
        for place, base in self.replay.bases.items():
            if base >= len(self.sources):
                self.tensors[place]._history_base = self.tensors[base]

    def _outer_tensors(self) -> list[Any]:
        return [source.original for source in self.sources] + self.tensors[len(self.sources) :]

    def result(self, arguments: list[Any]) -> Any:
        tensors = arguments + self._outer_tensors()[len(arguments) :]
        results = [tensors[place] for place in self.replay.result_tensors]
        return self.replay.rebuild_result(results, self.replay.result_numbers.traced)

    def compute(self) -> None:
        """Run the recorded calls, and keep their plans. The caller holds the locks against other threads.

        Values are named by serial, because a reference to one would keep its buffer from being overwritten.
        """
        trace, replay, count = self.trace, self.replay, len(self.sources)
        places = {serial: self._storage_places[storage] for storage, (serial, _) in trace.storages.items()}
        written = trace.written
        finished = [*written, *self.storages[count:], *self._plain_gradients.values()]
        made = deferred_checks.made_by(trace)
        kept = {storage.value.serial for storage in finished}
        spent = {self._storage_places[storage] for storage in written if trace.storages[storage].serial not in kept}
        if threading.active_count() > 1 and self._is_disturbed(_roots(finished, made), places):
            trace.refuse("another thread used its tensors while it was traced")
        if trace.refusal is None:
            constants = {x.serial: x.buffer for x in gather.leaves(_roots(finished, made)) if x.serial not in places}
            replay.constants = list(constants.values())
            places |= {serial: place for place, serial in enumerate(constants, count)}
        first = count + len(replay.constants)
        for device, roots in recorder.by_device(_roots(finished, made)).items():
            job = gather.gather(roots, traced=True)
            recorder.run(job, device)
            if trace.refusal is None:
                leaves, numbers = [places[x.serial] for x in job.leaves], self._numbers(job.numbers)
                replay.jobs.append(Job(open_device(device), job, numbers, leaves))
                places |= {x.serial: place for place, x in enumerate(job.outputs, first)}
                first += len(job.outputs)
        if trace.refusal is None:
            self._describe_storages(written, places, spent)
            replay.checks = ReplayedChecks(made, places, [storage.value for storage in finished], count)
            replay.writes_state = any(storage.is_state for storage in written)
        deferred_checks.decide(made)  # while any check is open, each replay has to look for it

    def _is_disturbed(self, roots: list[Any], places: dict[int, int]) -> bool:
        """Whether another thread has added to the work or computed a part of it, which a replay must not repeat."""
        tape = recorder.thread.tape
        recorded = {x.serial for reference in tape.recent if (x := reference()) is not None}
        for x in liveness.take(roots, ())[0]:
            if x.buffer is None:
                if not x.results and x.serial > self.trace.start and x.serial not in recorded:
                    return True
            elif x.serial > self.trace.start and x.serial not in places and x.serial not in self.trace.uploads:
                return True
        return False

    def _describe_storages(self, written: list[Storage], places: dict[int, int], spent: set[int]) -> None:
        replay, increases = self.replay, [x.version - self.trace.storages[x].version for x in written]
        storages, buffers = [self._storage_places[x] for x in written], [places[x.value.serial] for x in written]
        replay.writes = Writes(storages, buffers, increases, spent)
        for owner, x in self._plain_gradients.items():
            replay.plain_gradients.append(PlainGradient(owner, places[x.value.serial], x.strides))
        for x in self.storages[len(self.sources) :]:
            replay.new_storages.append(NewStorage(places[x.value.serial], x.spec, x.strides, x.version))


def _roots(storages: list[Storage], made: list[Check]) -> list[Any]:
    """The values to compute. They include every collective and every check, whether or not its result is used."""
    return recorder.with_effect_token(
        [*(storage.value for storage in storages), *(x.flag for x in made if x.flag is not None)]
    )


def _offsets(place: int, tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
    return [offset for _, offsets in tensors[place]._chain for offset in offsets]


def _in_replay_order(sources: list[Source]) -> list[Source]:
    """Number the sources in the order in which `Conditions.match` finds them: bases and gradients come last."""
    gradients = {source.gradient_of: source for source in sources if source.gradient_of is not None}
    bases = {source: source.view_of for source in sources if source.brought_base and source.view_of is not None}
    later = {*bases.values(), *gradients.values()}
    ordered = [source for source in sources if source not in later]
    for source in ordered:  # which grows
        if source in bases:
            ordered.append(bases[source])
    for index, source in enumerate(ordered):  # likewise
        source.index = index
        if source in gradients:
            ordered.append(gradients[source])
    return ordered
