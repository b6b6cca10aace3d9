"""Runs a function so that gradients can be pulled back through it, whatever it runs inside of."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lazygrad.core.aliasing.twins import keep_twins
from lazygrad.core.base import Tensor, TensorBase, mode
from lazygrad.core.gradients.backward import differentiate
from lazygrad.core.layout.strides import strides
from lazygrad.core.mode_switch import ModeSwitch
from lazygrad.ops.backward import seeds_of, takes_gradient
from lazygrad.transforms.reverse import Reverse
from lazygrad.transforms.steps import has_history, same_view

# From the variables to the outputs, and to other tensors that it returns beside them.
Function = Callable[[list["Tensor"]], tuple[Sequence["Tensor"], Sequence["Tensor"]]]


class Pullback:
    """One run of a function outside all levels. Each primal gets an alias, so its other uses are not counted."""

    def __init__(self, function: Function, primals: Sequence[Tensor]) -> None:
        with ModeSwitch(True):
            self._variables = [same_view(x) if takes_gradient(x) else x.detach().requires_grad_() for x in primals]
            for x in self._variables:
                x._history_base = None  # or after a write, its views would take a history that goes around it
            self._outputs, others = function([*self._variables])
        self._is_inner = mode.grad and _reaches_beyond([*self._outputs, *others], self._variables)
        self.outputs, self.others = (
            [x if self._is_inner else x.detach() for x in xs] for xs in (self._outputs, others)
        )

    def pull(
        self, seeds: Sequence[Tensor | None], retain_graph: bool = True, create_graph: bool | None = None
    ) -> list[Tensor | None]:
        """From a gradient or None for each output, that of each primal. It is None for one that has no effect."""
        if create_graph is None:
            has_seed_history = any(seed is not None and has_history(seed, mode.levels) for seed in seeds)
            create_graph = mode.grad and (self._is_inner or has_seed_history)
        return self._differentiate(seeds, retain_graph, create_graph)

    def _differentiate(self, seeds: Sequence[Tensor | None], retain: bool, create_graph: bool) -> list[Tensor | None]:
        pairs = [(y, g) for y, g in zip(self._outputs, seeds, strict=True) if g is not None and takes_gradient(y)]
        if not pairs:
            return [None] * len(self._variables)
        return differentiate(seeds_of(*zip(*pairs, strict=True)), self._variables, retain, create_graph)


class _Nested(Pullback):
    """One run of a function inside other transforms, where the gradient needs a `Reverse` level of its own."""

    def __init__(self, function: Function, primals: Sequence[Tensor]) -> None:
        self._level = level = Reverse()
        with level.opened():
            self._variables = [*map(level.enter, primals)]
        for x in self._variables:
            if not x.dtype.is_inexact:
                raise RuntimeError(f"only Tensors of floating point dtype can require gradients, not {x.dtype.name}")
            x._wants_gradient, x._cut_from = True, None
        with level.opened(), ModeSwitch(True):
            self._outputs, others = function([*self._variables])
            level.check_inputs()
            self.outputs, self.others = ([*map(level.leave, xs)] for xs in (self._outputs, others))

    def pull(
        self, seeds: Sequence[Tensor | None], retain_graph: bool = True, create_graph: bool | None = None
    ) -> list[Tensor | None]:
        level = self._level
        level.prune()
        level.records_outside = mode.grad if create_graph is None else create_graph
        lifted = [None if seed is None else level.lifted(seed) for seed in seeds]
        # A gradient may be a view of a seed, unless that has gaps, or a history which the gradient must not get.
        given = {
            x._storage: seed
            for x, seed in zip(lifted, seeds, strict=True)
            if x is not None and seed is not None and strides(x) == strides(seed)
            if level.records_outside or not has_history(seed, mode.levels)
        }
        with level.opened():
            inner = self._differentiate(lifted, retain_graph, level.records_outside)
            results = level.leave_together(inner, given)
        pairs = zip((*lifted, *inner), (*seeds, *results), strict=True)
        keep_twins({x._storage: y for x, y in pairs if x is not None and y is not None and x._entries is None})
        return results


def pullback(function: Function, primals: Sequence[Tensor]) -> Pullback:
    return (_Nested if mode.levels else Pullback)(function, primals)


def _reaches_beyond(tensors: Sequence[Tensor], own: Sequence[Tensor]) -> bool:
    """Whether their history has a leaf other than these."""
    seen = set(map(id, own))
    edges: list[Any] = [x._edge() for x in tensors]
    while edges:
        source = edges.pop()
        source = source[0] if isinstance(source, tuple) else source
        if source is not None and id(source) not in seen:
            if isinstance(source, TensorBase):
                return True
            seen.add(id(source))
            edges += source.edges
    return False
