"""One step of each kind of recurrent network."""

from __future__ import annotations

from typing import NamedTuple

from lazygrad.core.composite import Composite, composite
from lazygrad.graph import build
from lazygrad.graph import math as m
from lazygrad.graph.value import Value, result_type, where
from lazygrad.ops.neural.activations import logistic


def by_gate(x: Value, count: int) -> Value:
    """With an axis for the gates before the last. A gate's place on that does not depend on the layer's width."""
    return build.reshape(x, (*x.shape[:-1], count, x.shape[-1] // count))


def _gates(x: Value, count: int) -> list[Value]:
    x = by_gate(x, count)
    return [build.reshape(build.narrow(x, x.ndim - 2, n, 1), (*x.shape[:-2], x.shape[-1])) for n in range(count)]


# A step takes the gates from the input (x W_ih + b_ih), those from the hidden state (h W_hh + b_hh), and the state.
# It returns the new state.
@composite
def _rnn_tanh(input_gates: Value, hidden_gates: Value, h: Value) -> tuple[Value]:
    return (m.tanh(input_gates.wide() + hidden_gates.wide()).to(input_gates.dtype),)


@composite
def _rnn_relu(input_gates: Value, hidden_gates: Value, h: Value) -> tuple[Value]:
    total = input_gates + hidden_gates
    return (where(total <= 0, 0, total),)


@composite
def _lstm(input_gates: Value, hidden_gates: Value, h: Value, c: Value) -> tuple[Value, Value]:
    admit, keep, candidate, emit = _gates(input_gates.wide() + hidden_gates.wide(), 4)
    cell = logistic(keep) * c.wide() + logistic(admit) * m.tanh(candidate)
    dtype = result_type(input_gates, c)
    return (logistic(emit) * m.tanh(cell)).to(dtype), cell.to(dtype)


@composite
def _gru(input_gates: Value, hidden_gates: Value, h: Value) -> tuple[Value]:
    reset, keep, new = _gates(input_gates.wide(), 3)
    old_reset, old_keep, old = _gates(hidden_gates.wide(), 3)
    candidate = m.tanh(new + logistic(reset + old_reset) * old)
    return ((candidate + logistic(keep + old_keep) * (h.wide() - candidate)).to(result_type(input_gates, h)),)


class _Cell(NamedTuple):
    step: Composite
    gates: int
    state_parts: int


CELLS = {
    "RNN_TANH": _Cell(_rnn_tanh, gates=1, state_parts=1),
    "RNN_RELU": _Cell(_rnn_relu, gates=1, state_parts=1),
    "LSTM": _Cell(_lstm, gates=4, state_parts=2),
    "GRU": _Cell(_gru, gates=3, state_parts=1),
}
