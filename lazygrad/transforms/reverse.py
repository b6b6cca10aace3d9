"""The level of a gradient that is taken inside another transform.

A tensor has one history. Where this level owns its value, that is the history of this gradient, and the level keeps the
one from outside. So an item of a batch can have a gradient of its own for a weight that all items share.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import ref

from lazygrad.core.aliasing.views import alias, whole
from lazygrad.core.aliasing.writes import assign
from lazygrad.core.base import Edge, Storage, Tensor, TensorBase, mode, wrap
from lazygrad.core.gradients.history import apply, remember
from lazygrad.core.gradients.second_gradients import keep_operands, leads_to_zeros
from lazygrad.core.layout import strides
from lazygrad.core.mode_switch import ModeSwitch
from lazygrad.core.physical import is_batched, running
from lazygrad.core.sharing.saved_values import note_copy, pass_original_on
from lazygrad.engine.record.sites import Site
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.graph.dtypes import Number
from lazygrad.transforms.level import Level
from lazygrad.transforms.opaque import Opaque, Outputs
from lazygrad.transforms.proxy import Proxy
from lazygrad.transforms.steps import has_history, renewed, snapshot, viewed, with_gaps_of


class Reverse(Level):
    def __init__(self) -> None:
        self.records_outside = mode.grad
        self._outside: dict[ref[Any], Edge] = {}  # by value. Callbacks would make a cycle that holds all history.
        self._storages: dict[ref[Any], list[ref[Storage]]] = {}  # by value, those under which a node may have saved it

    def prune(self) -> None:
        self._outside = {value: edge for value, edge in self._outside.items() if value() is not None}
        self._storages = {value: storages for value, storages in self._storages.items() if value() is not None}

    def owns(self, value: Any) -> bool:
        return ref(value) in self._outside

    def lowered(self, x: Tensor) -> Tensor:
        key = ref(value := x._value())
        result = wrap(value, self._outside[key])  # type: ignore[arg-type]
        self._storages[key].append(ref(result._storage))
        return strides.laid_like(result, x)

    def lifted(self, x: Any) -> Tensor:
        """A tensor from outside, as a constant of this gradient. The level is off the stack."""
        return self._adopted(renewed(x))

    def enter(self, source: Tensor) -> Tensor:
        """As `lifted`, but it shares the storage. This is the innermost level."""

        def write(old: Any, new: Any) -> None:
            target = alias(source)
            target._counts_writes = False
            with ModeSwitch(False):  # which is the only way to write to a leaf
                assign(target, wrap(new))

        def read() -> Any:
            with ModeSwitch(self.records_outside):
                return self.lifted(source)._value()

        return with_gaps_of(source, Proxy(source, read, write).tensor(strides.strides(source)))

    def leave(self, x: Tensor) -> Tensor:
        """A result of the function, as a tensor of the levels below."""
        result = self.parts(x)[0]
        if isinstance(x._storage, Proxy) and x._storage.level is self:
            return snapshot(x) if result is x else result
        if result is not x:  # in PyTorch it has the memory that gradients read
            for value in {x._value(), x._storage.value}:
                for storage in [reference() for reference in self._storages.get(ref(value), ())]:
                    if storage is not None and storage is not result._storage:
                        note_copy(result, storage, result._value())
        return result

    def leave_together(self, gradients: Sequence[Tensor | None], given: dict[Storage, Tensor]) -> list[Tensor | None]:
        """As `leave`, but views of one storage stay so. `given` has, by storage, the tensors that were `lifted`."""
        owners, results = dict(given), list[Any]()
        for x in gradients:
            if x is None or x._entries is not None or type(x._storage) is not Storage:
                results.append(None if x is None else self.leave(x))
                continue
            if x._storage not in owners:
                owners[x._storage] = self.leave(whole(x._storage))
            if not x._chain:
                results.append(owners[x._storage])
                continue
            with self.below():
                results.append(viewed(owners[x._storage], x._chain))
        return results

    def _adopted(self, x: Tensor) -> Tensor:
        """Move the history of `x`, whose value is new, into this level's table, and give a tensor with none."""
        key, result = ref(value := x._value()), wrap(value)
        self._outside[key], self._storages[key] = x._edge(), [ref(x._storage), ref(result._storage)]
        return strides.laid_like(result, x)

    def _constant(self, x: Any) -> Any:
        """An operand as a constant of this gradient, which can be saved and still lead to its history outside."""
        if not isinstance(x, TensorBase) or x._edge() is None or self.owns(value := x._value()):
            return x
        constant = self.lifted(x)
        note_copy(x, constant._storage, value)  # type: ignore[arg-type]
        return constant

    @contextlib.contextmanager
    def below(self) -> Iterator[None]:
        with running(mode.levels[:-1]), ModeSwitch(mode.grad and self.records_outside):
            yield

    def call(
        self, traced_op: TracedOp, tensors: Sequence[Tensor], numbers: tuple[Number, ...], site: Site | None
    ) -> list[Tensor]:
        enabled, lowered, is_tracked = mode.grad, [], False
        mode.grad = enabled and self.records_outside
        try:
            for x in tensors:
                if self.owns(x._value()):
                    x, is_tracked = pass_original_on(x, with_gaps_of(x, self.lowered(x))), enabled
                lowered.append(x)
            results = apply(traced_op, lowered, numbers, site)
            if not (is_tracked and traced_op.floating):
                return results
            operands = [*map(self._constant, tensors)]
        finally:
            mode.grad = enabled
        for i in traced_op.floating:
            results[i] = with_gaps_of(results[i], self._adopted(results[i]))
        if [x for x in operands if x._wants_gradient]:
            node = remember(traced_op, operands, numbers, results, site)
            if [x for x in tensors if x._chain or x._storage.strides]:
                node.operand_layouts = [(x._chain, x._storage.strides) for x in tensors]
            if leads_to_zeros(traced_op, numbers) and any(
                is_batched(x) or has_history(x, mode.levels) for x in lowered
            ):
                keep_operands(node, operands)
        return results

    def call_opaque(self, operation: Opaque, given: Sequence[Any], lowered: Sequence[Any]) -> tuple[Outputs, Outputs]:
        is_tracked = mode.grad
        with self.below():
            plain = operation.run(lowered)
            if not is_tracked:
                return plain, plain
            operands = [*map(self._constant, given)]
            outputs = [self.lifted(y) if isinstance(y, TensorBase) and y.dtype.is_inexact else y for y in plain]
        edges = [x._edge() if isinstance(x, TensorBase) else None for x in operands]
        written = {id(x): y for x, y in zip(plain, outputs, strict=True)}
        operands = [written.get(id(low), x) for low, x in zip(lowered, operands, strict=True)]
        return plain, operation.attach(edges, operands, tuple(outputs))
