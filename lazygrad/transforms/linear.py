"""The level of `linearize`. It lies below a forward level, and records the calls that compute the tangents."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from lazygrad.core.base import Storage, Tensor, TensorBase, wrap
from lazygrad.core.gradients.history import apply
from lazygrad.core.layout.strides import laid_like
from lazygrad.engine.record.sites import Site
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.graph.dtypes import Number
from lazygrad.transforms.level import Level
from lazygrad.transforms.opaque import Opaque, Outputs
from lazygrad.transforms.steps import renewed, snapshot
from lazygrad.weak import WeakKeys


class _Variable(NamedTuple):
    """Stands for a value that depends on the tangents. They are numbered in the order in which they are made."""

    number: int


class _Step(NamedTuple):
    run: Callable[[list[Any]], Sequence[Any]]
    operands: list[Any]  # variables and constants


class Linear(Level):
    keeps_derivatives = False

    def __init__(self, seeds: Sequence[Tensor]) -> None:
        """The seeds have new values, and hold the places of the tangents."""
        self._variables: WeakKeys[Any, _Variable] = WeakKeys()  # by value
        self._numbers, self._steps = count(), list[_Step]()
        self._note(seeds)

    def owns(self, value: Any) -> bool:
        return value in self._variables

    def holds_back(self, storage: Storage) -> bool:
        """Work on an array of a tangent would be missing from the record."""
        return storage.shared is None and self.owns(storage.value)

    def lowered(self, x: Tensor) -> Tensor:
        return snapshot(x)

    def operand(self, x: Any) -> Any:
        """A variable, or else the present value. As in PyTorch, that is a leaf of its own."""
        if not isinstance(x, TensorBase):
            return x
        if (variable := self._variables.get(value := x._value())) is not None:
            return variable
        constant = laid_like(wrap(value), x)
        constant._wants_gradient = x._wants_gradient
        return constant

    def _note(self, results: Sequence[Any]) -> None:
        for y, number in zip(results, self._numbers, strict=False):
            if isinstance(y, TensorBase):
                self._variables[y._value()] = _Variable(number)

    def _run(self, run: Callable[[Any], Sequence[Any]], given: Sequence[Any]) -> Sequence[Any]:
        self._steps.append(_Step(run, [*map(self.operand, given)]))
        self._note(results := run(given))
        return results

    def call(
        self, traced_op: TracedOp, tensors: Sequence[Tensor], numbers: tuple[Number, ...], site: Site | None
    ) -> list[Tensor]:
        run = partial(apply, traced_op, numbers=numbers, site=site)
        return [*self._run(run, tensors)] if any(self.owns(x._value()) for x in tensors) else run(tensors)

    def call_opaque(self, operation: Opaque, given: Sequence[Any], lowered: Sequence[Any]) -> tuple[Outputs, Outputs]:
        with self.below():
            outputs = tuple(self._run(operation.run, lowered))
        return outputs, outputs

    def replay(self, tangents: Sequence[Tensor], results: Sequence[Any]) -> list[Tensor]:
        """The tensors that some `operand`s stand for, with these tangents in place of the seeds."""
        values = [*tangents]

        def filled(operands: Sequence[Any]) -> list[Any]:
            return [values[x.number] if type(x) is _Variable else x for x in operands]

        for run, operands in self._steps:
            values += run(filled(operands))
        return [*map(renewed, filled(results))]
