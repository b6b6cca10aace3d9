"""One step of each kind of recurrent network, and the layers that take a single step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazygrad.core.autocast import narrowed
from lazygrad.core.composite import Composite, composite
from lazygrad.core.overriding.entries import one_operation
from lazygrad.graph import build
from lazygrad.graph import math as m
from lazygrad.graph.value import Value, result_type, where
from lazygrad.nn import functional as F
from lazygrad.nn.modules.module import Module
from lazygrad.nn.modules.utils import new_parameter, reset_uniform
from lazygrad.ops.neural.activations import logistic
from lazygrad.tensors.tensor import Tensor

__all__ = ["GRUCell", "LSTMCell", "RNNCell"]


def _gates(x: Value, count: int) -> list[Value]:
    axis, width = x.ndim - 1, x.shape[-1] // count

    def gate(start: int) -> Value:
        def gradient(g: Value, _: Value, x: Value) -> list[Value]:
            """Stored, so that one kernel computes those of all gates, and they share their activations."""
            return [build.update_axis(build.zeros_like(x), build.stored_anyhow(g), x.ndim - 1, start)]

        return build.with_gradient(build.narrow(x, axis, start, width), gradient, x, tangent="linear")

    return [gate(i * width) for i in range(count)]


# A step takes the projections of the input and of the hidden state, and then the state. It returns the new state.
@composite
def _rnn_tanh(given: Value, recalled: Value, h: Value) -> tuple[Value]:
    return (m.tanh(given.wide() + recalled.wide()).to(given.dtype),)


@composite
def _rnn_relu(given: Value, recalled: Value, h: Value) -> tuple[Value]:
    total = given + recalled
    return (where(total <= 0, 0, total),)


@composite
def _lstm(given: Value, recalled: Value, h: Value, c: Value) -> tuple[Value, Value]:
    admit, keep, candidate, emit = _gates(given.wide() + recalled.wide(), 4)
    cell = logistic(keep) * c.wide() + logistic(admit) * m.tanh(candidate)
    dtype = result_type(given, c)
    return (logistic(emit) * m.tanh(cell)).to(dtype), cell.to(dtype)


@composite
def _gru(given: Value, recalled: Value, h: Value) -> tuple[Value]:
    (reset, keep, new), (old_reset, old_keep, old) = _gates(given.wide(), 3), _gates(recalled.wide(), 3)
    candidate = m.tanh(new + logistic(reset + old_reset) * old)
    return ((candidate + logistic(keep + old_keep) * (h.wide() - candidate)).to(result_type(given, h)),)


# For each mode: its step, its number of gates, and the number of tensors in its state.
MODES: dict[str, tuple[Composite, int, int]] = {
    "RNN_TANH": (_rnn_tanh, 1, 1),
    "RNN_RELU": (_rnn_relu, 1, 1),
    "LSTM": (_lstm, 4, 2),
    "GRU": (_gru, 3, 1),
}


def plain_mode(nonlinearity: str) -> str:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"nonlinearity must be 'tanh' or 'relu', not '{nonlinearity}'")
    return f"RNN_{nonlinearity.upper()}"


class Recurrent(Module):
    """What cells share with the layers that run over whole sequences."""

    def __init__(self, mode: str, input_size: int, hidden_size: int, bias: bool) -> None:
        super().__init__()
        self.mode, self.input_size, self.hidden_size, self.bias = mode, input_size, hidden_size, bias

    def _add_weights(self, suffix: str, inputs: int, outputs: int, device: Any, dtype: Any) -> None:
        rows = MODES[self.mode][1] * self.hidden_size
        self.register_parameter(f"weight_ih{suffix}", new_parameter((rows, inputs), device, dtype))
        self.register_parameter(f"weight_hh{suffix}", new_parameter((rows, outputs), device, dtype))
        for name in (f"bias_ih{suffix}", f"bias_hh{suffix}"):
            self.register_parameter(name, new_parameter((rows,), device, dtype) if self.bias else None)

    def reset_parameters(self) -> None:
        reset_uniform(self.hidden_size, *self.parameters())

    def _check_input(self, input: Tensor, ranks: tuple[int, int]) -> None:
        if input.ndim not in ranks:
            raise ValueError(f"{type(self).__name__}: expected {ranks[0]}D or {ranks[1]}D input, not {input.ndim}D")
        if input.shape[-1] != self.input_size:
            raise RuntimeError(f"an input of shape {tuple(input.shape)} must end in input_size={self.input_size}")

    def _state(self, hx: Any, input: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
        """The state as a list. `shapes` are those of h and of c, which only an LSTM has."""
        shapes = shapes[: MODES[self.mode][2]]
        if hx is None:
            return list(narrowed(*(input.new_zeros(shape) for shape in shapes), on="gpu"))
        state = [hx] if isinstance(hx, Tensor) else list(hx)
        if [x.shape for x in state] != list(shapes):
            raise RuntimeError(f"Expected a hidden state of sizes {shapes}, but got {[tuple(x.shape) for x in state]}")
        return list(narrowed(*state, on="gpu"))


class RNNCellBase(Recurrent):
    _shown = ("input_size", "hidden_size", "bias")

    def __init__(self, mode: str, input_size: int, hidden_size: int, bias: bool, device: Any, dtype: Any) -> None:
        super().__init__(mode, input_size, hidden_size, bias)
        self._add_weights("", input_size, hidden_size, device, dtype)
        self.reset_parameters()

    @one_operation
    def forward(self, input: Tensor, hx: Any = None) -> Any:
        self._check_input(input, (1, 2))
        state = self._state(hx, input, [(*input.shape[:-1], self.hidden_size)] * 2)
        given, recalled = (
            F.linear(input, self.weight_ih, self.bias_ih),
            F.linear(state[0], self.weight_hh, self.bias_hh),
        )
        new = MODES[self.mode][0](given, recalled, *state)
        return new if len(new) > 1 else new[0]


class RNNCell(RNNCellBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(plain_mode(nonlinearity), input_size, hidden_size, bias, device, dtype)
        self.nonlinearity = nonlinearity


class LSTMCell(RNNCellBase):
    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__("LSTM", input_size, hidden_size, bias, device, dtype)


class GRUCell(RNNCellBase):
    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__("GRU", input_size, hidden_size, bias, device, dtype)
