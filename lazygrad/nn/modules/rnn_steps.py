"""The products of a recurrent layer's time steps, and a history that sums the hidden weights' gradient in one product.

Each step has its ordinary history. In a pass that makes no graph, the steps after the first pull a gradient only to
the state before them, and `_Sequence` multiplies all their gradients by all those states.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from lazygrad import backends
from lazygrad.graph import build, heavy
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value
from lazygrad.tensors.autocast import narrowed
from lazygrad.tensors.base import Edge, mode, wrap
from lazygrad.tensors.composite import Composite, allowing_writes_to_batches, composite
from lazygrad.tensors.history import UNWATCHED, Call, Node, Saved
from lazygrad.tensors.ops import creation, shapes
from lazygrad.tensors.ops.neural import dense
from lazygrad.tensors.tensor import Tensor

_cudnn_linear = allowing_writes_to_batches(Composite(partial(dense.affine, tf32="rnn"), "linear"))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` under cuDNN's TF32 flag. PyTorch runs its layers on cuDNN, and its cells as ordinary products."""
    return _cudnn_linear(*narrowed(x, weight, bias)) if backends.cudnn.enabled else dense.linear(x, weight, bias)


@composite
def _hidden_weights_grad(g: Value, outputs: Value, *, reverse: bool, tf32: heavy.Tf32) -> tuple[Value, Value]:
    """For the weight and the bias. `g` has every step but the first, each of which read the output before it."""
    states, rows = build.narrow(outputs, 0, int(reverse), g.shape[0]), range(g.ndim - 1)
    weight = heavy.contract(g, [*rows, "out"], states.to(g.dtype), [*rows, "in"], ["out", "in"], tf32)
    return weight.to(g.dtype), build.reduce(g.wide(), Op.ADD, rows).to(g.dtype)


def _stacked(gradients: Sequence[Tensor | None]) -> Tensor:
    some = next(g for g in gradients if g is not None)
    return shapes.stack([creation.zeros_like(some) if g is None else g for g in gradients])


class _Sequence(Node):
    """Joins the gradients of all steps at once. As views, each step would add one as large as the whole sequence.

    Its results are the projections of the input. If their gradients differ, those of the hidden state follow, for
    every step but the first.
    """

    def __init__(self, edges: Sequence[Edge], steps: Sequence[Tensor], reverse: bool, are_added: bool) -> None:
        super().__init__(edges, [steps[0]._spec] * (len(steps) if are_added else 2 * len(steps) - 1))
        self.length, self.reverse, self.are_added = len(steps), reverse, are_added
        self.tf32: heavy.Tf32 = "rnn" if backends.cudnn.enabled else False
        self.saved: list[Saved] = []  # the layer's output, if the hidden weights are among the edges

    def pull(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        if mode.grad or len(self.edges) == 1:
            return [_stacked(gradients[: self.length]), None, None][: len(self.edges)]
        if not self.saved:
            raise RuntimeError("Trying to backward through a recurrent layer a second time. Pass retain_graph=True.")
        joined = _stacked(gradients)  # as one stack: two in a row would need a plan for each place where they meet
        given = joined if self.are_added else joined.narrow(0, 0, self.length)
        recalled = joined.narrow(0, int(not self.reverse) if self.are_added else self.length, self.length - 1)
        return [given, *_hidden_weights_grad(recalled, wrap(self.saved[0][0]), reverse=self.reverse, tf32=self.tf32)]

    def release(self) -> None:
        self.saved = []

    def saved_values(self) -> list[Saved]:
        return self.saved

    def replace_saved(self, saved: Sequence[Saved]) -> None:
        self.saved = list(saved)


class _Recall(Node):
    """The history of one step's projection of the hidden state. Its last edge leads to the `_Sequence`, if it must."""

    def __init__(self, call: Call, to_sequence: Edge) -> None:
        super().__init__([*call.edges, to_sequence], call.specs)
        self.call = call

    def name(self) -> str:
        return self.call.name()

    def pull(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        call, needs = self.call, self.call.needs
        if mode.grad:
            return [*call.pull(gradients), None]
        call.needs = (True, False, False)[: len(needs)]
        try:
            return [*call.pull(gradients), gradients[0]]
        finally:
            call.needs = needs

    def release(self) -> None:
        self.call.release()

    def saved_values(self) -> list[Saved]:
        return self.call.saved_values()

    def replace_saved(self, saved: Sequence[Saved]) -> None:
        self.call.replace_saved(saved)


class Steps:
    """One direction of one layer. `are_added` says that a step uses only the sum of its two projections."""

    def __init__(self, projected: Tensor, weight: Tensor, bias: Tensor | None, reverse: bool, are_added: bool) -> None:
        self.weights = narrowed(weight, bias)
        self.times = range(projected.shape[0])[:: -1 if reverse else 1]
        self.given: Sequence[Tensor] = projected.unbind(0) if mode.levels else projected.detach().unbind(0)
        self._node: _Sequence | None = None  # if it sums the gradient of the weights
        if mode.levels or not mode.grad:
            return
        edges = [None if x is None else x._edge() for x in (projected, *self.weights)]
        sums = len(self.times) > 1 and mode.observer is None and any(edge is not None for edge in edges[1:])
        if sums or edges[0] is not None:
            node = _Sequence(edges if sums else edges[:1], self.given, reverse, are_added or not sums)
            self.given = [wrap(step._value(), (node, t)) for t, step in enumerate(self.given)]
            self._node = node if sums else None

    def recall(self, t: int, h: Tensor) -> Tensor:
        """The projection of the hidden state that the step at time `t` reads."""
        recalled, node = linear(h, *self.weights), self._node
        if node is not None and t != self.times[0]:
            call: Any = recalled._result_of[0]  # type: ignore[index]
            to_sequence = None if node.are_added else (node, node.length + t - (not node.reverse))
            recalled._result_of = (_Recall(call, to_sequence), 0)
        return recalled

    def join(self, outputs: Sequence[Tensor]) -> Tensor:
        """The layer's output, from those of the steps in the order in which they ran."""
        output = shapes.stack(outputs[:: self.times.step])
        if self._node is not None:
            self._node.saved = [(output._value(), UNWATCHED, 0)]
        return output
