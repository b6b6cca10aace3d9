"""The recurrent layers that take a single step, and the base class of all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazygrad.nn.modules.module import Module
from lazygrad.nn.modules.rnn_formulas import CELLS
from lazygrad.nn.modules.rnn_functions import ONE_STEP
from lazygrad.nn.modules.utils import new_parameter, reset_uniform
from lazygrad.ops.creation import zeros
from lazygrad.tensors.tensor import Tensor

__all__ = ["GRUCell", "LSTMCell", "RNNCell"]


def plain_mode(nonlinearity: str) -> str:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"nonlinearity must be 'tanh' or 'relu', not '{nonlinearity}'")
    return f"RNN_{nonlinearity.upper()}"


class Recurrent(Module):
    """The base class of the cells and of the layers that run over whole sequences."""

    def __init__(self, mode: str, input_size: int, hidden_size: int, bias: bool) -> None:
        super().__init__()
        self.mode, self.input_size, self.hidden_size, self.bias = mode, input_size, hidden_size, bias

    def _add_weights(self, suffix: str, inputs: int, outputs: int, device: Any, dtype: Any) -> None:
        rows = CELLS[self.mode].gates * self.hidden_size
        self.register_parameter(f"weight_ih{suffix}", new_parameter((rows, inputs), device, dtype))
        self.register_parameter(f"weight_hh{suffix}", new_parameter((rows, outputs), device, dtype))
        for name in (f"bias_ih{suffix}", f"bias_hh{suffix}") if self.bias else ():
            self.register_parameter(name, new_parameter((rows,), device, dtype))

    def reset_parameters(self) -> None:
        reset_uniform(self.hidden_size, *self.parameters())

    def _state(self, hx: Any, input: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
        """The state as a list. `shapes` are those of h and of c, which only an LSTM has."""
        shapes = shapes[: CELLS[self.mode].state_parts]
        if hx is None:
            return [zeros(shape, dtype=input.dtype, device=input.device) for shape in shapes]
        state = [hx] if isinstance(hx, Tensor) else list(hx)
        if [x.shape for x in state] != list(shapes):
            raise RuntimeError(f"Expected a hidden state of sizes {shapes}, but got {[tuple(x.shape) for x in state]}")
        return state


class RNNCellBase(Recurrent):
    _shown = ("input_size", "hidden_size", "bias")

    def __init__(self, mode: str, input_size: int, hidden_size: int, bias: bool, device: Any, dtype: Any) -> None:
        super().__init__(mode, input_size, hidden_size, bias)
        self._add_weights("", input_size, hidden_size, device, dtype)
        for name in () if bias else ("bias_ih", "bias_hh"):
            self.register_parameter(name, None)
        self.reset_parameters()

    def _step_mode(self) -> str:
        return self.mode

    def forward(self, input: Tensor, hx: Any = None) -> Any:
        if input.ndim not in (1, 2):
            raise ValueError(f"{type(self).__name__}: expected 1D or 2D input, not {input.ndim}D")
        if input.shape[-1] != self.input_size:
            raise RuntimeError(f"an input of shape {tuple(input.shape)} must end in input_size={self.input_size}")
        state = self._state(hx, input, [(*input.shape[:-1], self.hidden_size)] * 2)
        if input.ndim == 1:
            new = RNNCellBase.forward(self, input.unsqueeze(0), [part.unsqueeze(0) for part in state])
            return tuple(part.squeeze(0) for part in new) if len(state) > 1 else new.squeeze(0)
        hx = tuple(state) if len(state) > 1 else state[0]
        return ONE_STEP[self._step_mode()](input, hx, self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)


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

    def _step_mode(self) -> str:
        return plain_mode(self.nonlinearity)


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
