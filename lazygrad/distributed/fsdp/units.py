"""Puts whole weights into a model's modules while they run, and the shards back afterwards."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from lazygrad.core.base import mode
from lazygrad.core.gradients.after_backward import identities, watch
from lazygrad.core.gradients.checkpointing import surroundings
from lazygrad.core.gradients.history import Node
from lazygrad.core.gradients.shards import whole_shapes
from lazygrad.core.overriding.protocol import disabled_handler
from lazygrad.distributed.fsdp.pieces import gathered, scattered
from lazygrad.distributed.fsdp.visit import Visit, note_derived
from lazygrad.engine import recorder
from lazygrad.engine.record.spec import Spec
from lazygrad.nn.modules.module import Module
from lazygrad.ops.collectives import share_faults
from lazygrad.ops.creation import zeros
from lazygrad.runtime.distributed.group import job
from lazygrad.tensors.state import tensors_in
from lazygrad.tensors.tensor import Tensor


class Slot(NamedTuple):
    """Where a unit's shard is a parameter of a module. A tied one has several slots."""

    module: Module
    name: str
    position: int  # among the unit's shards


class Sharding:
    """The units of one model."""

    def __init__(self) -> None:
        self.units: list[Unit] = []
        self.depth = 0  # how many of their modules are running
        self.is_summoned = False
        self.allows_prefetch = True
        self._latest: tuple[int, Any] | None = None  # when this pass's latest visit began, and under which trace

    @classmethod
    def joining(cls, inner: Iterable[Sharding]) -> Sharding:
        """One sharding that takes over the units of others, so that layers join the model around them."""
        sharding = cls()
        sharding.units = [unit for other in dict.fromkeys(inner) for unit in other.units]
        for unit in sharding.units:
            unit.sharding = sharding
        return sharding

    @property
    def prefetches(self) -> bool:
        """Whether to gather a unit while the one before it runs. Only NCCL repays the memory that this takes."""
        return self.allows_prefetch and job.group()._backend == "nccl"

    def delay_reduction(self, visit: Visit) -> None:
        """Put off the reduction of a visit's gradients until the backward pass has gone through the visit before it.

        Collectives keep their order. That visit's gather then comes first, and need not wait for these gradients.
        """
        if not (self.depth and self.prefetches) or mode.levels or mode.scope is not None:
            return
        trace = recorder.thread.tape.trace
        if self._latest is not None and self._latest[1] is trace:
            visit.reduce_after(self._latest[0])
        self._latest = Node((), ()).serial, trace

    def enter(self) -> None:
        if not self.depth:
            if self.is_summoned:
                raise RuntimeError("FullyShardedDataParallel: the model cannot run inside summon_full_params")
            for unit in self.units:
                unit.check_idle()
            # The next backward pass would compute these, and with them all of this pass's gathers at once.
            tape = recorder.thread.tape
            if pending := [x for r in tape.gradients if (x := r()) is not None and x.buffer is None]:
                recorder.flush(pending)
            tape.before_flush.append(note_derived)
            if mode.grad:
                watch(self)
            for unit in self.units:
                unit.show(unit.stand_ins)
        self.depth += 1

    def leave(self) -> None:
        self.depth -= 1
        if self.depth:
            return
        recorder.thread.tape.before_flush.remove(note_derived)
        visits, self._latest = [unit.visit for unit in self.units if unit.visit is not None], None
        for unit in self.units:
            unit.visit = None
            unit.show(unit.parameters)
        for visit in visits:
            visit.end(())

    def _after_backward(self, reached: Collection[int]) -> None:
        shards = [x for unit in self.units for x in unit.shards]
        if any(identity in reached for identity in identities(shards)):
            for unit in self.units:
                unit.finish_backward()
            for device in dict.fromkeys(x._spec.device for x in shards):
                share_faults(device, [x._grad for x in shards if x._grad is not None])


class Unit:
    """Parameters that are gathered together, whenever a module runs. Subclasses say how they are sharded."""

    def __init__(self, sharding: Sharding, label: str) -> None:
        self.sharding, self.label = sharding, label
        self.shards: list[Tensor] = []  # the leaves that hold this rank's values
        self.parameters: list[Tensor] = []  # what the modules show outside a forward pass
        self.stand_ins: list[Tensor] = []  # what they show while other units run
        self.slots: list[Slot] = []
        self.visit: Visit | None = None
        self.reshards: bool | None = None  # whether the backward pass gathers again. None: unless it is outermost.
        self._opened: list[bool] = []  # whether each running call of a module began the visit

    def attach(self, module: Module) -> None:
        module.register_forward_pre_hook(self.before, prepend=True)
        module.register_forward_hook(self.after, always_call=True)

    def check_idle(self) -> None:
        """Raise if a forward pass cannot start."""
        raise NotImplementedError

    def gather(self, shards: Sequence[Tensor], purpose: str) -> list[Tensor]:
        raise NotImplementedError

    def leaves(self, positions: Sequence[int]) -> list[Tensor]:
        """Where the gradients of the weights at these positions go."""
        return [self.shards[n] for n in positions]

    def reduce(
        self, positions: Sequence[int], gradients: Sequence[Tensor | None], specs: Sequence[Spec]
    ) -> Sequence[Tensor | None]:
        """From the gradients of whole weights, one for each of `leaves`."""
        raise NotImplementedError

    def finish_backward(self) -> None:
        """Called after a backward pass that has reached the model."""

    def show(self, tensors: list[Tensor]) -> None:
        for module, name, position in self.slots:
            module._parameters[name] = tensors[position]  # not by `setattr`, which would mark a whole weight as state

    def open(self) -> list[Tensor]:
        """The whole weights, which are gathered and put into the modules unless they are there."""
        if self.visit is None:
            self.visit = Visit(self)
            self.show(self.visit.weights)
            if self.shards:
                self.sharding.delay_reduction(self.visit)
        return self.visit.weights

    def before(self, module: Module | None, args: Any) -> None:
        self.sharding.enter()
        self._opened.append(self.visit is None)
        surroundings.append(self._running)
        self.open()

    def after(self, module: Module | None, args: Any, output: Any) -> None:
        """Release the whole weights. By default the outermost unit keeps them, as the backward pass starts there."""
        if not self._opened:  # `before`, or a hook before it, has raised
            return
        try:
            surroundings.remove(self._running)
            if self._opened.pop() and self.visit is not None:
                visit, self.visit = self.visit, None
                self.show(self.stand_ins)
                reshards = self.sharding.depth > 1 if self.reshards is None else self.reshards
                visit.end(tensors_in(output) if reshards else ())
        finally:
            self.sharding.leave()

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """As in a call of its module, for a checkpointed function from inside it that runs a second time."""
        try:
            self.before(None, ())
            yield
        finally:
            self.after(None, (), ())

    def __reduce__(self) -> NoReturn:
        raise RuntimeError("a sharded model cannot be copied or pickled: take its state_dict")


class FlatUnit(Unit):
    """A unit of `FullyShardedDataParallel`. Its parameters are the shards: equal pieces of the flattened weights."""

    def add(self, shard: Tensor) -> int:
        self.stand_ins.append(_StandIn(self, len(self.shards)))
        self.shards.append(shard)
        self.parameters.append(shard)
        return len(self.shards) - 1

    def check_idle(self) -> None:
        for module, name, position in self.slots:
            if module._parameters.get(name) is not self.shards[position]:
                raise RuntimeError(
                    f"FullyShardedDataParallel: the {name} of a {type(module).__name__} in {self.label} has been "
                    "replaced since the model was wrapped. Write to it inside summon_full_params instead."
                )

    def gather(self, shards: Sequence[Tensor], purpose: str) -> list[Tensor]:
        shapes = [whole_shapes[id(x)] for x in shards]
        return gathered(shards, shapes, purpose, is_prefetched=self.sharding.prefetches)

    def reduce(
        self, positions: Sequence[int], gradients: Sequence[Tensor | None], specs: Sequence[Spec]
    ) -> list[Tensor]:
        """A weight that is unused on this rank gets zeros, since another may have used it."""
        filled = [
            zeros(spec.shape, dtype=spec.dtype, device=spec.device) if gradient is None else gradient
            for gradient, spec in zip(gradients, specs, strict=True)
        ]
        return scattered(filled, [tuple(self.shards[n].shape) for n in positions], f"the gradients of {self.label}")

    def weights(self) -> list[Tensor]:
        if self.visit is None and not self.sharding.depth:
            raise RuntimeError(f"a sharded parameter of {self.label} was kept from a forward pass that has ended")
        return self.open()


class _StandIn(Tensor):
    """A placeholder for a weight whose module is not running. If the model reads it anyway, its unit is gathered."""

    __torch_function__ = disabled_handler

    _unit: FlatUnit
    _position: int
    _chain, _history_base, _grad = (), None, None  # its own, so that `jit` does not take it for a tensor with a value

    def __new__(cls, unit: FlatUnit, position: int) -> _StandIn:
        made = object.__new__(cls)
        made._unit, made._position = unit, position
        return made

    @property
    def _spec(self) -> Spec:  # type: ignore[override]
        shard = self._unit.shards[self._position]
        return Spec.of(whole_shapes[id(shard)], shard._spec.dtype, shard._spec.device)

    @property
    def _wants_gradient(self) -> bool:  # type: ignore[override]
        return self._unit.shards[self._position]._wants_gradient

    @property
    def _storage(self) -> Any:  # type: ignore[override]
        return self._unit.weights()[self._position]._storage

    @property
    def _result_of(self) -> Any:  # type: ignore[override]
        return self._unit.weights()[self._position]._result_of
