"""The time steps of a recurrent layer as a loop that the engine repeats, forward and backward.

One plan serves every length, and a step costs the host one launch. Each part of the state is a *trail* with one more
slot than there are steps. The step at time `t` reads slot `t` and writes slot `t + 1`, or in reverse the other way
round. The time is a counter on the device, so that every turn has the same arguments.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lazygrad.autodiff.reverse import gradients
from lazygrad.core.autocast import without_autocast
from lazygrad.core.base import mode, wrap
from lazygrad.core.composite import Composite, composite
from lazygrad.core.gradients.backward import differentiate
from lazygrad.core.gradients.history import Node
from lazygrad.engine import recorder
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.sites import here
from lazygrad.engine.record.spec import Spec
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.engine.repeat import can_repeat, repeat
from lazygrad.graph import build, dtypes, heavy
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value
from lazygrad.nn.modules.rnn_steps import Kind, Layer, advance, unrolled
from lazygrad.ops import shapes
from lazygrad.ops.neural import dense
from lazygrad.tensors.tensor import Tensor


class _Turn(Composite):
    """The body of a loop. Its first operand is the time, and it turns once for each place of its last operand."""

    def finish(self, traced_op: TracedOp, tensors: Sequence[Any], numbers: tuple[Any, ...]) -> list[Tensor]:
        site = recorder.thread.tape.site or here(3)
        return list(map(wrap, repeat(traced_op, [x._value() for x in tensors], len(tensors[-1]), site)))


def _at(sequence: Value, t: Value | int) -> Value:
    return build.reshape(build.narrow(sequence, 0, t, 1), sequence.shape[1:])


def _put(sequence: Value, t: Value | int, x: Value) -> Value:
    return build.update_axis(sequence, build.unsqueeze(x, 0), 0, t)


def _next(t: Value, counts_down: bool) -> Value:
    """Unlike `t + 1`, which names a slot, it is computed last, and so overwrites the counter."""
    return t - (1 if counts_down else -1)


def _forward_turn(t: Value, recalls: Value | None, *operands: Any, kind: Kind) -> tuple[Value, ...]:
    """`recalls` keeps each projection of the hidden state for the gradient."""
    *trails, weight, bias, projection, filled, given = operands
    before, after = (t + 1, t) if kind.reverse else (t, t + 1)
    state = [_at(x, before) for x in trails]
    recalled = dense.affine(state[0], weight, bias, kind.tf32)
    new = advance(_at(given, t), recalled, projection, None if filled is None else _at(filled, t), *state, kind=kind)
    kept = [] if recalls is None else [_put(recalls, t, recalled)]
    kept += [_put(x, after, y) for x, y in zip(trails, new, strict=True)]
    return _next(t, kind.reverse), *kept


def _backward_turn(
    t: Value, of_given: Value, of_recalls: Value | None, of_projection: Value | None, *operands: Any, kind: Kind
) -> tuple[Value, ...]:
    """The gradients of the state after the step come next, then those of the trails, and then the trails."""
    *parts, transposed, projection, filled, recalls, given = operands
    count = len(parts) // 3
    of_state, of_trails, trails = parts[:count], parts[count:-count], parts[-count:]
    before, after = (t + 1, t) if kind.reverse else (t, t + 1)
    now, recalled, state = _at(given, t), _at(recalls, t), [_at(x, before) for x in trails]
    new = advance(now, recalled, projection, None if filled is None else _at(filled, t), *state, kind=kind)
    seeds = [g if more is None else g + _at(more, after) for g, more in zip(of_state, of_trails, strict=True)]
    wanted = [now, recalled, *state, *([] if projection is None else [projection])]
    to_given, to_recalled, to_h, *others = gradients(list(zip(new, seeds, strict=True)), wanted, wanted)
    to_recalled = to_given if of_recalls is None else to_recalled
    results = [_put(of_given, t, to_given)]
    results += [] if of_recalls is None else [_put(of_recalls, t, to_recalled)]
    results += [] if of_projection is None else [of_projection + others.pop()]
    to_h = dense.affine(to_recalled, transposed, to_h, kind.tf32)
    return _next(t, not kind.reverse), *results, to_h, *others


_forward, _backward = _Turn(_forward_turn, "rnn"), _Turn(_backward_turn, "rnn_grad")


@composite
def _begun(trail: Value, state: Value, slot: Value) -> Value:
    return _put(trail, slot, state)


@composite
def _outputs(trail: Value, *, reverse: bool) -> Value:
    return build.narrow(trail, 0, int(not reverse), trail.shape[0] - 1)


@composite
def _final(trail: Value, slot: Value) -> Value:
    return _at(trail, slot)


@composite
def _hidden_weights_grad(g: Value, trail: Value, *, kind: Kind) -> tuple[Value, Value]:
    """For the weight and the bias, over all steps at once."""
    states, rows = build.narrow(trail, 0, int(kind.reverse), g.shape[0]), range(g.ndim - 1)
    weight = heavy.contract(g, [*rows, "out"], states, [*rows, "in"], ["out", "in"], kind.tf32)
    return weight.to(g.dtype), build.reduce(g.wide(), Op.ADD, rows).to(g.dtype)


def _unwritten(shape: Sequence[int], like: Tensor) -> Tensor:
    spec = Spec.of(shape, like.dtype, like._spec.device)
    return wrap(recorder.stored(spec, lambda device: device.allocate(spec.nbytes)))


def _wrapped(value: Lazy | None) -> Any:
    return None if value is None else wrap(value)


def _counter(start: int, like: Tensor) -> Tensor:
    return wrap(recorder.upload(np.array(start), dtypes.int64, like._spec.device))


def _is_plain(device: str) -> bool:
    return can_repeat(device) and not mode.levels and mode.observer is None


def suits_loop(layer: Layer, state: Sequence[Tensor]) -> bool:
    """A single step fuses with its neighbours. Unrolled steps also name an operand of the wrong type."""
    given = layer.given._spec
    kinds = {(x.dtype, x._spec.device) for x in (*layer[:4], *state) if x is not None}
    return given.shape[0] > 1 and given.nbytes > 0 and len(kinds) == 1 and _is_plain(given.device)


def looped(layer: Layer, state: Sequence[Tensor], kind: Kind) -> tuple[Tensor, Sequence[Tensor]]:
    """The output at each time, and the last state."""
    operands, length = [*layer, *state], len(layer.given)
    edges = [None if x is None or not mode.grad else x._edge() for x in operands]
    has_history = any(edge is not None for edge in edges)
    values = [None if x is None else x._value() for x in operands]
    given, *fixed = map(_wrapped, values[: len(layer)])
    trails = [
        _begun(_unwritten((length + 1, *x.spec.shape), layer.given), wrap(x), length * kind.reverse)
        for x in filter(None, values[len(layer) :])
    ]
    recalls = _unwritten(layer.given.shape, layer.given) if has_history else None
    _, *trails = _forward(
        _counter((length - 1) * kind.reverse, layer.given), recalls, *trails, *fixed, given, kind=kind
    )
    if has_history:
        node = _Loop(edges, values, [x._value() for x in trails], kind)
        trails = [wrap(x._value(), (node, n)) for n, x in enumerate(trails[1:])]
    return _outputs(trails[0], reverse=kind.reverse), [_final(x, length * (not kind.reverse)) for x in trails]


class _Loop(Node):
    """The history of the trails. Its edges are those of the layer's operands and then of the first state."""

    def __init__(self, edges: Sequence[Any], operands: Sequence[Lazy | None], kept: Sequence[Lazy], kind: Kind) -> None:
        """`kept` has the projections of the hidden state, and then the trails."""
        super().__init__(edges, [x.spec for x in kept[1:]])
        self.operands, self.kept, self.kind = operands, kept, kind

    def name(self) -> str:
        return "rnn_grad"

    def release(self) -> None:
        self.operands = self.kept = ()

    @without_autocast()
    def pull(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        if not self.kept:
            raise RuntimeError("Trying to backward through a recurrent layer a second time. Pass retain_graph=True.")
        if mode.grad or not _is_plain(self.specs[0].device):
            return self._pull_unrolled(gradients)
        given, weight, bias, projection, filled = map(_wrapped, self.operands[: len(Layer._fields)])
        (recalls, *trails), kind = map(wrap, self.kept), self.kind
        carried = [
            _unwritten(recalls.shape, recalls),
            _unwritten(recalls.shape, recalls) if kind.mode == "GRU" else None,
        ]
        carried.append(None if projection is None else wrap(recorder.zeros(projection._spec)))
        carried += [wrap(recorder.zeros(Spec.of(x.shape[1:], x.dtype, x._spec.device))) for x in trails]
        counter = _counter((len(recalls) - 1) * (not kind.reverse), recalls)
        _, of_given, *rest = _backward(
            counter, *carried, *gradients, *trails, weight.T, projection, filled, recalls, given, kind=kind
        )
        of_recalls = rest.pop(0) if kind.mode == "GRU" else of_given  # the others use only the sum of the projections
        of_projection = None if projection is None else rest.pop(0)
        return [of_given, *_hidden_weights_grad(of_recalls, trails[0], kind=kind), of_projection, None, *rest]

    def _pull_unrolled(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """Through the steps again as calls, whose gradients can be differentiated, batched and traced."""
        creates_graph, mode.grad = mode.grad, True
        try:
            # Clones, so that operands that follow from each other each get their own part.
            pairs = zip(self.operands, self.edges, strict=True)
            operands: list[Any] = [x and wrap(x, edge).clone() for x, edge in pairs]  # type: ignore[arg-type]
            first = operands[len(Layer._fields) :]
            states = unrolled(Layer(*operands[: len(Layer._fields)]), first, self.kind)
            states.insert(len(states) * self.kind.reverse, first)
            trails = [shapes.stack(parts) for parts in zip(*states, strict=True)]
        finally:
            mode.grad = creates_graph
        seeds = [(x, g) for x, g in zip(trails, gradients, strict=True) if g is not None]
        inputs = [x for x, edge in zip(operands, self.edges, strict=True) if edge is not None]
        found = iter(differentiate(seeds, inputs, creates_graph, creates_graph))
        return [None if edge is None else next(found) for edge in self.edges]
