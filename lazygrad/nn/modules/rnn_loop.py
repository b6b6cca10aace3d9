"""The time steps of a recurrent layer as a loop that the engine repeats, forward and backward.

The same plans serve every length. Each part of the state (h, and an LSTM's c) is kept for all times, in a *series* with
one more slot than there are steps. The step at time `t` reads slot `t` and writes slot `t + 1`, or in reverse the other
way round. The time is a counter on the device, so that every launch has the same arguments.

A step is two kernels: the product, and a map over the state's elements. For that it writes the gates one by one,
each as large as the state, and only after its arithmetic.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lazygrad.autodiff.reverse import gradients
from lazygrad.core.autocast import without_autocast
from lazygrad.core.base import Storage, mode, wrap
from lazygrad.core.composite import ChangingInt, Composite, composite
from lazygrad.core.gradients.backward import differentiate
from lazygrad.core.gradients.history import Node, check_original
from lazygrad.core.sharing.saved_values import Original
from lazygrad.engine import recorder
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.sites import here
from lazygrad.engine.record.spec import Spec
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.engine.repeat import can_repeat, repeat
from lazygrad.graph import build, dtypes, heavy
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value
from lazygrad.nn.modules.rnn_formulas import CELLS, by_gate
from lazygrad.nn.modules.rnn_steps import StepConfig, StepOperands, advance, unrolled
from lazygrad.ops import shapes
from lazygrad.ops.neural import dense
from lazygrad.tensors.tensor import Tensor


class _ForwardCarry(NamedTuple):
    """What each forward step overwrites. The fields are `Value`s inside the step, and tensors outside."""

    t: Any
    hidden_gates: Any  # at each time, for the gradient. None if no gradient is wanted.
    h_series: Any
    c_series: Any  # None except in an LSTM


class _BackwardCarry(NamedTuple):
    """What each backward step overwrites: the time, and gradients."""

    t: Any
    input_gates_grad: Any
    hidden_gates_grad: Any  # None where it equals the field above. Only a GRU uses more than the two gates' sum.
    projection_grad: Any  # summed over the steps so far
    h_grad: Any  # of the state after the step at `t`, from the steps that follow it
    c_grad: Any


Carry = TypeVar("Carry", _ForwardCarry, _BackwardCarry)


def _present(*items: Any) -> list[Any]:
    return [x for x in items if x is not None]


class _LoopBody(Composite):
    """A formula that runs once for each time of its last tensor. Its results replace its first operands."""

    def run(self, carry: Carry, *fixed: Tensor | None, config: StepConfig) -> Carry:
        """The carry after the last step."""
        results = iter(self(*carry, *fixed, ChangingInt(0), config=config))
        return type(carry)(*(None if x is None else next(results) for x in carry))

    def finish(self, traced_op: TracedOp, tensors: Sequence[Any], numbers: tuple[Any, ...]) -> list[Tensor]:
        site = recorder.thread.tape.site or here(3)
        return list(map(wrap, repeat(traced_op, [x._value() for x in tensors], len(tensors[-1]), site)))


def _at(sequence: Any, t: Value | int) -> Any:
    return None if sequence is None else build.reshape(build.narrow(sequence, 0, t, 1), sequence.shape[1:])


def _put(sequence: Any, t: Value | int, x: Value) -> Any:
    return None if sequence is None else build.update_axis(sequence, build.unsqueeze(x, 0), 0, t)


def _put_gates(sequence: Any, t: Value, gates: Value, config: StepConfig) -> Any:
    if sequence is None:
        return None
    count = CELLS[config.mode].gates
    result, gates = by_gate(sequence, count), build.unsqueeze(by_gate(gates, count), 0)
    axis = gates.ndim - 2
    for n in range(count):
        result = build.update(result, build.narrow(gates, axis, n, 1), (t, *[0] * (axis - 1), n, 0))
    return build.reshape(result, sequence.shape)


def _next(t: Value, counts_down: bool) -> Value:
    """The next time, spelled so that it is not merged with the slot `t + 1`.

    It can then be computed last, and overwrite the counter in place.
    """
    return t - (1 if counts_down else -1)


def _forward_step(
    t: Value,
    kept_gates: Value | None,
    h_series: Value,
    c_series: Value | None,
    weight: Value,
    bias: Value | None,
    projection: Value | None,
    filled: Value | None,
    input_gates: Value,
    behind: Value,
    *,
    config: StepConfig,
) -> list[Value]:
    """From a `_ForwardCarry` and the layer's operands to the next carry."""
    t = t - behind if config.reverse else t + behind
    before, after = (t + 1, t) if config.reverse else (t, t + 1)
    state = _present(_at(h_series, before), _at(c_series, before))
    hidden_gates = dense.affine(state[0], weight, bias, config.tf32)
    new = advance(_at(input_gates, t), hidden_gates, projection, _at(filled, t), *state, config=config)
    kept_gates = _put_gates(kept_gates, t, hidden_gates, config)
    series = _put(h_series, after, new[0]), _put(c_series, after, new[-1])
    return _present(_next(t, config.reverse), kept_gates, *series)


def _backward_step(
    t: Value,
    input_gates_grad: Value,
    hidden_gates_grad: Value | None,
    projection_grad: Value | None,
    h_grad: Value,
    c_grad: Value | None,
    h_series_grad: Value | None,
    c_series_grad: Value | None,
    h_series: Value,
    c_series: Value | None,
    transposed_weight: Value,
    projection: Value | None,
    filled: Value | None,
    hidden_gates: Value,
    input_gates: Value,
    behind: Value,
    *,
    config: StepConfig,
) -> list[Value]:
    """From a `_BackwardCarry` and what the forward loop kept to the next carry. It computes the step again."""
    t = t + behind if config.reverse else t - behind
    before, after = (t + 1, t) if config.reverse else (t, t + 1)
    gates, state = (_at(input_gates, t), _at(hidden_gates, t)), _present(_at(h_series, before), _at(c_series, before))
    new = advance(*gates, projection, _at(filled, t), *state, config=config)
    sources = zip(_present(h_grad, c_grad), (h_series_grad, c_series_grad), strict=False)
    seeds = [g if direct is None else g + _at(direct, after) for g, direct in sources]
    wanted = _present(*gates, *state, projection)
    found = iter(gradients(list(zip(new, seeds, strict=True)), wanted, wanted))
    to_input, to_hidden, to_h = next(found), next(found), next(found)
    input_gates_grad = _put_gates(input_gates_grad, t, to_input, config)
    hidden_gates_grad = _put_gates(hidden_gates_grad, t, to_hidden, config)
    to_hidden = _at(input_gates_grad if hidden_gates_grad is None else hidden_gates_grad, t)
    return _present(
        *_BackwardCarry(
            input_gates_grad=input_gates_grad,
            hidden_gates_grad=hidden_gates_grad,
            h_grad=dense.affine(to_hidden, transposed_weight, to_h, config.tf32),
            c_grad=None if c_grad is None else next(found),
            projection_grad=None if projection_grad is None else projection_grad + next(found),
            t=_next(t, not config.reverse),
        )
    )


_forward, _backward = _LoopBody(_forward_step, "rnn"), _LoopBody(_backward_step, "rnn_grad")


@composite
def _begun(series: Value, state: Value, slot: Value) -> Value:
    return _put(series, slot, state)


@composite
def _outputs(series: Value, *, reverse: bool) -> Value:
    return build.narrow(series, 0, int(not reverse), series.shape[0] - 1)


@composite
def _final(series: Value, slot: Value) -> Value:
    return _at(series, slot)


@composite
def _hidden_weights_grad(g: Value, h_series: Value, *, config: StepConfig) -> tuple[Value, Value]:
    """The gradients of `weight_hh` and `bias_hh` from that of the hidden gates, over all steps at once."""
    states, rows = build.narrow(h_series, 0, int(config.reverse), g.shape[0]), range(g.ndim - 1)
    weight = heavy.contract(g, [*rows, "out"], states, [*rows, "in"], ["out", "in"], config.tf32)
    return weight.to(g.dtype), build.reduce(g.wide(), Op.ADD, rows).to(g.dtype)


def _unwritten(shape: Sequence[int], like: Tensor) -> Tensor:
    spec = Spec.of(shape, like.dtype, like._spec.device)
    return wrap(recorder.stored(spec, lambda device: device.allocate(spec.nbytes)))


def _wrapped(value: Lazy | None) -> Any:
    return None if value is None else wrap(value)


def _zeros(shape: Sequence[int], like: Tensor) -> Tensor:
    return wrap(recorder.zeros(Spec.of(shape, like.dtype, like._spec.device)))


def _counter(start: int, like: Tensor) -> Tensor:
    return wrap(recorder.upload(np.array(start), dtypes.int64, like._spec.device))


def _may_loop(device: str) -> bool:
    return can_repeat(device) and not mode.levels and mode.observer is None


def _h_and_c(parts: Sequence[Any]) -> tuple[Any, Any]:
    return parts[0], parts[1] if len(parts) > 1 else None


def suits_loop(layer: StepOperands, state: Sequence[Tensor]) -> bool:
    """Whether the steps run as a loop. Otherwise they are unrolled.

    A single step is unrolled so that it fuses with its neighbours, and mixed dtypes or devices so that the call that
    meets them raises. Hooks for saved tensors get those of unrolled steps.
    """
    gates = layer.input_gates._spec
    tensors = _present(layer.input_gates, layer.weight, layer.bias, layer.projection, *state)
    is_uniform = len({(x.dtype, x._spec.device) for x in tensors}) == 1
    is_plain = is_uniform and mode.saved_hooks is None
    return gates.shape[0] > 1 and gates.nbytes > 0 and is_plain and _may_loop(gates.device)


def looped(layer: StepOperands, state: Sequence[Tensor], config: StepConfig) -> tuple[Tensor, Sequence[Tensor]]:
    """The output at each time, and the last state."""
    operands, like, length = [*layer, *state], layer.input_gates, len(layer.input_gates)
    edges = [None if x is None or not mode.grad else x._edge() for x in operands]
    has_history = any(edge is not None for edge in edges)
    values = [None if x is None else x._value() for x in operands]
    input_gates, *fixed = map(_wrapped, values[: len(layer)])
    series = [
        _begun(_unwritten((length + 1, *x.spec.shape), like), wrap(x), length * config.reverse)
        for x in _present(*values[len(layer) :])
    ]
    kept_gates = _unwritten(like.shape, like) if has_history else None
    carry = _ForwardCarry(_counter((length - 1) * config.reverse, like), kept_gates, *_h_and_c(series))
    carry = _forward.run(carry, *fixed, input_gates, config=config)
    series = _present(carry.h_series, carry.c_series)
    if has_history:
        read = set(map(id, _present(layer.weight, layer.projection, *state)))
        originals = [Original.of(x, value) for x, value in zip(operands, values, strict=True) if id(x) in read]  # type: ignore[arg-type]
        hidden_gates, versions = carry.hidden_gates._value(), _versions(layer, state)
        kept = _Kept(values, hidden_gates, [x._value() for x in series], versions, originals)
        node = _LoopGrad(edges, kept, config)
        series = [wrap(x, (node, n)) for n, x in enumerate(kept.series)]
    return _outputs(series[0], reverse=config.reverse), [_final(x, length * (not config.reverse)) for x in series]


def _versions(layer: StepOperands, state: Sequence[Tensor]) -> dict[Storage, int]:
    """The version of each operand that PyTorch saves for the gradient, and that so must not change until then."""
    saved, (h, c) = [layer.weight, layer.projection], _h_and_c(state)
    if layer.filled is None:  # PyTorch may copy the first state of a packed batch, to sort it
        gates_have_history = any(x._wants_gradient for x in _present(layer.input_gates, layer.weight, layer.bias, h))
        saved += [h if layer.weight._wants_gradient else None, c if gates_have_history else None]
    return {x._storage: x._storage.version for x in _present(*saved)}


class _Kept(NamedTuple):
    """What the forward loop keeps for the gradient."""

    operands: Sequence[Lazy | None]  # the `StepOperands`, and then the first state
    hidden_gates: Lazy
    series: Sequence[Lazy]
    versions: dict[Storage, int]
    originals: Sequence[Original]  # the hidden weights and the first state, which an array must not change


class _LoopGrad(Node):
    """The autograd node of a loop. Its results are the series, and it has an edge for each of `_Kept.operands`."""

    def __init__(self, edges: Sequence[Any], kept: _Kept, config: StepConfig) -> None:
        super().__init__(edges, [x.spec for x in kept.series])
        self.kept: _Kept | None = kept
        self.config = config

    def name(self) -> str:
        return "rnn_grad"

    def release(self) -> None:
        self.kept = None

    @without_autocast()
    def pull(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        if (kept := self.kept) is None:
            raise RuntimeError("Trying to backward through a recurrent layer a second time. Pass retain_graph=True.")
        if any(storage.version != version for storage, version in kept.versions.items()):
            raise RuntimeError(
                "a weight or a first state that the gradient of a recurrent layer needs has been modified by an "
                "inplace operation"
            )
        for original in kept.originals:
            check_original(self, original, "the gradient of a recurrent layer")
        if mode.grad or not _may_loop(self.specs[0].device):
            return self._pull_unrolled(kept, gradients)
        layer, config = StepOperands._make(map(_wrapped, kept.operands[: len(StepOperands._fields)])), self.config
        gates, (h_series, c_series) = wrap(kept.hidden_gates), _h_and_c([*map(wrap, kept.series)])
        carry = _BackwardCarry(
            t=_counter((len(gates) - 1) * (not config.reverse), gates),
            input_gates_grad=_unwritten(gates.shape, gates),
            hidden_gates_grad=_unwritten(gates.shape, gates) if config.mode == "GRU" else None,
            projection_grad=None if layer.projection is None else _zeros(layer.projection.shape, gates),
            h_grad=_zeros(h_series.shape[1:], gates),
            c_grad=None if c_series is None else _zeros(c_series.shape[1:], gates),
        )
        fixed = layer.weight.T, layer.projection, layer.filled, gates, layer.input_gates
        carry = _backward.run(carry, *_h_and_c(gradients), h_series, c_series, *fixed, config=config)
        of_hidden_gates = carry.input_gates_grad if carry.hidden_gates_grad is None else carry.hidden_gates_grad
        weight_grad, bias_grad = _hidden_weights_grad(of_hidden_gates, h_series, config=config)
        of_layer = StepOperands(carry.input_gates_grad, weight_grad, bias_grad, carry.projection_grad, filled=None)
        return [*of_layer, *_present(carry.h_grad, carry.c_grad)]

    def _pull_unrolled(self, kept: _Kept, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """Run the steps again as ordinary calls, whose gradients can be differentiated, batched and traced."""
        creates_graph, mode.grad = mode.grad, True
        try:
            # One operand may be computed from another. Clones keep the gradient for each from counting both paths.
            pairs = zip(kept.operands, self.edges, strict=True)
            operands: list[Any] = [x and wrap(x, edge).clone() for x, edge in pairs]  # type: ignore[arg-type]
            first = operands[len(StepOperands._fields) :]
            states = unrolled(StepOperands(*operands[: len(StepOperands._fields)]), first, self.config)
            states.insert(len(states) * self.config.reverse, first)
            series = [shapes.stack(parts) for parts in zip(*states, strict=True)]
        finally:
            mode.grad = creates_graph
        seeds = [(x, g) for x, g in zip(series, gradients, strict=True) if g is not None]
        inputs = [x for x, edge in zip(operands, self.edges, strict=True) if edge is not None]
        found = iter(differentiate(seeds, inputs, creates_graph, creates_graph))
        return [None if edge is None else next(found) for edge in self.edges]
