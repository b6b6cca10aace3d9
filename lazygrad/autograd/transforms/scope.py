"""The innermost running `func` derivative. In PyTorch, `requires_grad`, `grad_fn` and `.data` mind no other one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lazygrad.autograd.function import Function
from lazygrad.core.base import Edge, mode
from lazygrad.core.gradients.backward import edge_key, leads_to
from lazygrad.core.gradients.history import Node
from lazygrad.core.mode_switch import ModeSwitch
from lazygrad.tensors.tensor import Tensor
from lazygrad.transforms.steps import has_history, has_tangent, same_view, snapshot

_MESSAGE = (
    "a second derivative through a func transform whose function uses `.data` is not supported, since in PyTorch "
    "`.data` stops only the innermost one, as detach_() does. Use detach(), which stops them all."
)


class Scope:
    """One run of the function of `grad`, `vjp` or `jvp`. It is `mode.scope` meanwhile."""

    def __init__(self, variables: Sequence[Tensor] = ()) -> None:
        """`variables` are what a gradient is taken for. Forward mode has none."""
        self._variables, self._levels = [x._edge() for x in variables], mode.levels
        self.stopped: list[Tensor] = []  # the differentiated tensors whose `.data` the function took
        self._outer: Scope | None = mode.scope
        self._first_serial = Node((), ()).serial  # the function's nodes have greater ones
        # Its variables and the leaves that the function makes, by key. They are held, so that no id is reused.
        self._starts = {edge_key(edge): edge for edge in self._variables}
        self._is_shown: dict[int, bool] = {}  # by serial, whether a node of the function leads to one of those
        if self._outer is not None:
            for key in self._starts:  # this transform has made its leaves, and not the function around it
                self._outer._starts.pop(key, None)

    def run(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        outer, mode.scope = mode.scope, self
        try:
            return function(*arguments)
        finally:
            mode.scope = outer

    def tracks(self, x: Tensor) -> bool:
        """Whether this gradient flows through `x`."""
        return bool(self._variables) and leads_to([x._edge()], self._variables)

    def note_leaf(self, x: Tensor) -> None:
        """Note that the function has made a tensor require grad."""
        self._starts[id(x)] = x

    def hides(self, edge: Edge) -> bool:
        """Whether it is the history of a tensor that a running function has computed from outside tensors alone."""
        if type(edge) is not tuple or edge in self._starts:
            return False
        if edge[0].serial < self._first_serial:
            return self._outer is not None and self._outer.hides(edge)
        return not self._leads_to_start(edge[0])

    def as_computed(self, x: Tensor) -> Tensor:
        """`x` as the result of a call. One from outside becomes a view, whose history `hides` covers."""
        edge = x._edge()
        if edge is None or edge_key(edge) in self._starts:
            return x
        if type(edge) is tuple and edge[0].serial > self._first_serial:
            return x
        with ModeSwitch(True):
            return same_view(x)

    def shows_node(self, edge: Edge) -> bool:
        """Whether a tensor with that history has a `grad_fn`. A variable has none, whatever it was computed from."""
        return not (self.hides(edge) or self._is_variable(edge))

    def _is_variable(self, edge: Edge) -> bool:
        return edge_key(edge) in self._starts or (self._outer is not None and self._outer._is_variable(edge))

    def _leads_to_start(self, last: Node) -> bool:
        """Each node is judged once, so a function that asks after every call still takes linear time."""
        known, nodes, seen = self._is_shown, [last] * (last.serial not in self._is_shown), {last}
        for node in nodes:  # which grows
            if node.is_bypass:
                with ModeSwitch(False):  # or it would prepare for a second gradient
                    node.choose_route(self._starts)
            earlier = {edge[0] for edge in node.edges if type(edge) is tuple} - seen
            seen |= earlier
            nodes += [x for x in earlier if x.serial > self._first_serial and x.serial not in known]
        for node in sorted(nodes, key=lambda node: node.serial):
            known[node.serial] = any(
                edge_key(edge) in self._starts or (type(edge) is tuple and known.get(edge[0].serial, False))
                for edge in node.edges
            )
        return known[last.serial]

    def note_data(self, x: Tensor) -> None:
        if mode.levels == self._levels and (self.tracks(x) if self._variables else self._levels[-1].owns(x._value())):
            self.stopped.append(snapshot(x))


class _Undifferentiable(Function):
    """Its first argument, with derivatives that lead to the others and raise."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, *stopped: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise NotImplementedError(_MESSAGE)

    jvp = backward


def guarded(results: Sequence[Tensor], stopped: Sequence[Tensor]) -> list[Tensor]:
    """The results of a transform, made to raise at an outer derivative that PyTorch passes through a `.data`."""
    live = [x for x in stopped if has_tangent(x, mode.levels) or (mode.grad and has_history(x, mode.levels))]
    return [_Undifferentiable.apply(y, *live) if live and y.dtype.is_inexact else y for y in results]
