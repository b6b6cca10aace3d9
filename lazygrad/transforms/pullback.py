"""Runs a function so that gradients can be pulled back through it, whatever it runs inside of."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any
from weakref import ref

from lazygrad.core.aliasing.repeats import inherit_repeats
from lazygrad.core.aliasing.twins import keep_twins
from lazygrad.core.base import Tensor, TensorBase, mode
from lazygrad.core.gradients.backward import differentiate, nodes_behind
from lazygrad.core.gradients.checkpointing import NewHistories, nodes_since
from lazygrad.core.gradients.history import GradNode, Node, next_serial
from lazygrad.core.gradients.hooks import tensor_hooks_used, without_tensor_hooks
from lazygrad.core.layout.strides import strides
from lazygrad.core.layout.unknown import forget_strides
from lazygrad.core.mode_switch import ModeSwitch
from lazygrad.core.physical import is_batched
from lazygrad.ops.backward import seeds_of, takes_gradient
from lazygrad.transforms.reverse import Reverse
from lazygrad.transforms.steps import has_history, same_view, snapshot

# From the variables to the outputs, and to other tensors that it returns beside them.
Function = Callable[[list["Tensor"]], tuple[Sequence["Tensor"], Sequence["Tensor"]]]


class Pullback:
    """One run of a function outside all levels. Each primal gets an alias, so its other uses are not counted.

    PyTorch's `func` has one history for this gradient and another for the passes outside. Here they share their nodes.
    So if it `hides_hooks`, those that the function registers are in place only during `pull`. If it `is_kept`, the
    program gets the outputs before the last `pull`, which puts back what a pass outside has freed.
    """

    def __init__(self, function: Function, primals: Sequence[Tensor], hides_hooks: bool, is_kept: bool) -> None:
        first, self._tracked = next_serial(), list[ref[Tensor]]()
        with ModeSwitch(True), NewHistories(self._tracked):
            self._variables = [same_view(x) if takes_gradient(x) else x.detach().requires_grad_() for x in primals]
            for x in self._variables:
                x._history_base = None  # or after a write, its views would take a history that goes around it
            self._outputs, others = function([*self._variables])
        results, count = [*self._outputs, *others], len(self._outputs)
        are_tracked = _reach_beyond(results, self._variables) if mode.grad else [False] * len(results)
        self._is_inner, self._is_shared = any(are_tracked[:count]), any(are_tracked)
        self._own: list[tuple[Node, str, Any]] = []  # the fields of nodes that have other values outside
        if self._is_shared and is_kept:
            self._own += [(x, "saved", x.saved) for x in nodes_since(first, results) if type(x) is GradNode]
            self._outputs = [x if x._entries is not None else snapshot(x) for x in self._outputs]
        if self._is_shared and hides_hooks and (is_kept or tensor_hooks_used):
            self._hide_hooks(first, results)
        results = [x if is_tracked else x.detach() for x, is_tracked in zip(results, are_tracked, strict=True)]
        self.outputs, self.others = results[:count], results[count:]

    def _hide_hooks(self, first: int, results: Sequence[Tensor]) -> None:
        """The program's later hooks on the results are not this gradient's, and the function's are its alone."""
        edges = [x._edge() for x in results]
        nodes = {edge[0] for edge in edges if type(edge) is tuple}
        with ModeSwitch(False):  # or a bypass would prepare for a second gradient
            nodes.update(node for node in (nodes_behind(edges) if tensor_hooks_used else ()) if node.hooks)
        for node in nodes:
            if node.serial > first:
                self._own.append((node, "hooks", node.hooks))
                node.hooks = without_tensor_hooks(node.hooks) if node.hooks else None

    def pull(
        self, seeds: Sequence[Tensor | None], retain_graph: bool = True, create_graph: bool | None = None
    ) -> list[Tensor | None]:
        """From a gradient or None for each output, that of each primal. It is None for one that has no effect."""
        if create_graph is None:
            has_seed_history = any(seed is not None and has_history(seed, mode.levels) for seed in seeds)
            create_graph = mode.grad and (self._is_inner or has_seed_history)
        outside = [(node, name, getattr(node, name)) for node, name, _ in self._own]
        try:
            for field in self._own:
                setattr(*field)
            found = self._differentiate(seeds, retain_graph or self._is_shared, create_graph)
        finally:
            for field in outside:
                setattr(*field)
        if not create_graph or mode.levels:
            return found
        pairs = zip(found, _reach_beyond(found, self._variables), strict=True)
        return [x if is_tracked or x is None or x._edge() is None else x.detach() for x, is_tracked in pairs]

    def end(self) -> None:
        """After the last `pull`, drop each history that serves only this gradient, as that of a written argument."""
        self._outputs = ()
        kept = [x for reference in self._tracked if (x := reference()) is not None and type(x._result_of) is tuple]
        kept += self._variables
        for x, is_tracked in zip(kept, _reach_beyond(kept, self._variables), strict=True):
            if not is_tracked:
                x._result_of, x._wants_gradient = None, False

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
        pairs = zip((*self._outputs, *others), (*self.outputs, *self.others), strict=True)
        keep_twins({x._storage: y for x, y in pairs if x._entries is None})

    def end(self) -> None:
        """Does nothing, since the history from outside is in the level's table and not on the tensors."""

    def pull(
        self, seeds: Sequence[Tensor | None], retain_graph: bool = True, create_graph: bool | None = None
    ) -> list[Tensor | None]:
        level = self._level
        level.prune()
        level.records_outside = mode.grad if create_graph is None else create_graph
        lifted = [None if seed is None else level.lifted(seed) for seed in seeds]
        for x, seed in zip(lifted, seeds, strict=True):
            if x is not None and seed is not None and is_batched(x) and strides(x) != strides(seed):
                forget_strides(x)  # it has lost the gaps that the batch leaves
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
        dense = [(x, y) for x, y in pairs if x is not None and y is not None and x._entries is None]
        keep_twins({x._storage: y for x, y in dense})
        for x, y in dense:
            inherit_repeats(y, x)
        return results


def pullback(
    function: Function, primals: Sequence[Tensor], hides_hooks: bool = False, is_kept: bool = False
) -> Pullback:
    return _Nested(function, primals) if mode.levels else Pullback(function, primals, hides_hooks, is_kept)


def _reach_beyond(tensors: Sequence[Tensor | None], own: Sequence[Tensor]) -> list[bool]:
    """For each tensor, whether its history has a leaf other than these."""
    inside = set(map(id, own))  # and the nodes that lead only to those

    def reaches(edges: list[Any]) -> bool:
        seen = set()
        while edges:
            source = edges.pop()
            source = source[0] if isinstance(source, tuple) else source
            if source is not None and id(source) not in seen and id(source) not in inside:
                if isinstance(source, TensorBase):
                    return True
                seen.add(id(source))
                edges += source.edges
        inside.update(seen)
        return False

    return [x is not None and reaches([x._edge()]) for x in tensors]
