"""Applies a signature to tensors, and keeps what its gradient will need."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from lazygrad.autodiff.reverse import gradient_graph
from lazygrad.engine.lazy import Lazy
from lazygrad.engine.recorder import record
from lazygrad.engine.signature import Signature, Spec
from lazygrad.graph.dtypes import Number
from lazygrad.graph.graph import Graph
from lazygrad.tensors.base import Cell, Edge, mode, wrap

if TYPE_CHECKING:
    from lazygrad.tensors.tensor import Tensor

_serials = itertools.count()


class Node:
    """One step of history. Later nodes have greater serials, which gives the backward pass its order."""

    hooks: dict[int, dict[Any, Any]] | None = None  # on the gradient of each result

    def __init__(self, edges: Sequence[Edge], specs: Sequence[Spec]) -> None:
        self.edges = edges  # one for each tensor operand
        self.specs = specs  # of the results
        self.serial = next(_serials)

    def name(self) -> str:
        return type(self).__name__

    def __repr__(self) -> str:
        return f"<{self.name()}>"

    def pull(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """From a gradient or None for each result, the same for each edge."""
        raise NotImplementedError

    def release(self) -> None:
        """Drop what was saved for `pull`."""


class _Gradient(NamedTuple):
    signature: Signature
    wanted: tuple[int, ...]  # the operands whose gradients it gives
    saved: tuple[int, ...]  # what it reads of the operands and then the results


def _derive(forward: Signature, needs: tuple[bool, ...], given: tuple[int, ...] | None) -> _Gradient:
    """The gradient as a signature of its own. `given` lists the results that have gradients; None means all."""
    seeds = [i for i, spec in enumerate(forward.specs) if spec.dtype.is_floating_point] if given is None else given
    wanted = tuple(i for i, need in enumerate(needs) if need)
    whole = gradient_graph(forward.graph, wanted, seeds)
    operands, results = len(forward.graph.inputs), len(forward.specs)
    candidates = whole.inputs[: forward.arity] + whole.inputs[operands : operands + results]
    saved = tuple(i for i, x in enumerate(candidates) if x in whole.uses)
    numbers = whole.inputs[forward.arity : operands]
    graph = Graph((*(candidates[i] for i in saved), *whole.inputs[operands + results :], *numbers), whole.outputs)
    signature = Signature(f"{forward.name}_grad", graph, forward.device, forward.changing, len(wanted) == 1)
    forward.derived[needs, given] = gradient = _Gradient(signature, wanted, saved)
    return gradient


class Call(Node):
    """The history of a composite. Its gradient is one more call, derived once for each signature."""

    def __init__(
        self, signature: Signature, edges: Sequence[Edge], numbers: tuple[Number, ...], tensors: Sequence[Tensor]
    ) -> None:
        super().__init__(edges, signature.specs)
        self.signature, self.numbers = signature, numbers
        self.needs = tuple([edge is not None for edge in edges])
        gradient = signature.derived.get((self.needs, None)) or _derive(signature, self.needs, None)
        self.saved: dict[int, tuple[Lazy, Cell, int]] | None = {
            i: (x._value(), x._cell, x._cell.version) for i in gradient.saved for x in (tensors[i],)
        }

    def name(self) -> str:
        return f"{self.signature.name}_grad"

    def pull(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        forward, seeds = self.signature, [g for g in gradients if g is not None]
        given = None if forward.single else tuple([i for i, g in enumerate(gradients) if g is not None])
        gradient = forward.derived.get((self.needs, given)) or _derive(forward, self.needs, given)
        results = apply(gradient.signature, [*map(self._restore, gradient.saved), *seeds], self.numbers)
        pulled: list[Tensor | None] = [None] * len(self.edges)
        for i, result in zip(gradient.wanted, results, strict=True):
            pulled[i] = result
        return pulled

    def _restore(self, i: int) -> Tensor:
        if self.saved is None:
            raise RuntimeError(
                f"Trying to backward through the graph a second time: what {self.signature.name} saved has been "
                "freed. Pass retain_graph=True to the first backward."
            )
        value, cell, version = self.saved[i]
        if cell.version != version:
            raise RuntimeError(
                f"a tensor of shape {tuple(value.spec.shape)} that the gradient of {self.signature.name} needs has "
                f"been modified by an inplace operation: it is at version {cell.version}, and was at {version}"
            )
        if not mode.grad:
            return wrap(value)
        edge = self.edges[i] if i < len(self.edges) else (self, i - len(self.edges))
        return wrap(value, edge if value.spec.dtype.is_floating_point else None)  # type: ignore[arg-type]

    def release(self) -> None:
        if self.saved:
            self.saved = None

    def follow(self, old: Cell, new: Cell) -> None:
        """A result has moved into another tensor's storage, so that is where to watch for writes."""
        for i, (value, cell, _) in (self.saved or {}).items():
            if cell is old and self.saved:
                self.saved[i] = (value, new, new.version)


def apply(signature: Signature, tensors: Sequence[Tensor], numbers: tuple[Number, ...]) -> list[Tensor]:
    values = tuple([x._value() if x._chain else x._cell.value for x in tensors])
    results = list(map(wrap, record(signature, values, numbers)))
    for x in tensors:
        if x._cell.maybe_permuted or (x._chain and any(step.permutes for step, _ in x._chain)):
            results[0]._cell.maybe_permuted = True
            break
    if mode.grad:
        for x in tensors:
            if x._requires_grad:
                _remember(signature, tensors, numbers, results)
                break
    return results


def _remember(signature: Signature, tensors: Sequence[Tensor], numbers: tuple[Any, ...], results: list[Tensor]) -> None:
    node = None
    for position, result in enumerate(results):
        if result._spec.dtype.is_floating_point:
            edges = [(x if x._result_of is None else x._result_of) if x._requires_grad else None for x in tensors]
            node = node or Call(signature, edges, numbers, (*tensors, *results))
            result._result_of, result._requires_grad = (node, position), True
    if mode.observer is not None and node is not None:
        mode.observer.recorded(node, results)
