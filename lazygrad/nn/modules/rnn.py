"""Recurrent layers over whole sequences. The input is projected at once, and the steps follow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazygrad.core.autocast import narrowed
from lazygrad.core.overriding.entries import one_operation
from lazygrad.nn import functional as F
from lazygrad.nn.modules.rnn_cells import Recurrent, plain_mode
from lazygrad.nn.modules.rnn_loop import looped, suits_loop
from lazygrad.nn.modules.rnn_steps import StepConfig, StepOperands, linear, precision, unrolled
from lazygrad.nn.modules.utils import new_parameter
from lazygrad.nn.utils.rnn import PackedSequence, filled_places, packed_like, pad_packed_sequence
from lazygrad.ops import shapes
from lazygrad.ops.neural.dropouts import check_probability
from lazygrad.tensors.tensor import Tensor

__all__ = ["GRU", "LSTM", "RNN", "RNNBase"]


class RNNBase(Recurrent):
    _shown = ("input_size", "hidden_size", "num_layers", "bias", "batch_first", "dropout", "bidirectional")

    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(mode, input_size, hidden_size, bias)
        if hidden_size <= 0 or num_layers <= 0:
            raise ValueError(f"hidden_size and num_layers must be positive, not {hidden_size} and {num_layers}")
        check_probability(dropout)
        if not 0 <= proj_size < (hidden_size if mode == "LSTM" else 1):
            raise ValueError(f"proj_size={proj_size}: only an LSTM takes one, and it must be below hidden_size")
        self.num_layers, self.batch_first, self.dropout = num_layers, batch_first, float(dropout)
        self.bidirectional, self.proj_size = bidirectional, proj_size
        width = proj_size or hidden_size
        for layer in range(num_layers):
            for suffix in self._suffixes(layer):
                self._add_weights(suffix, width * (1 + bidirectional) if layer else input_size, width, device, dtype)
                if proj_size:
                    self.register_parameter(f"weight_hr{suffix}", new_parameter((width, hidden_size), device, dtype))
        self.reset_parameters()

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def flatten_parameters(self) -> None:
        """Accepted for PyTorch scripts: the compiler chooses layouts."""

    @one_operation
    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        x, filled = input, None
        if isinstance(input, PackedSequence):
            x, filled = pad_packed_sequence(input)[0], filled_places(input).unsqueeze(2)
        self._check_input(x, (2, 3))
        transposed = self.batch_first and x.ndim == 3 and filled is None
        x = x.transpose(0, 1) if transposed else x
        if not x.shape[0]:
            raise RuntimeError(f"{type(self).__name__}: a sequence must have at least one step")
        leading = (self.num_layers * (1 + self.bidirectional), *x.shape[1:-1])
        state = self._state(hx, x, [(*leading, self.proj_size or self.hidden_size), (*leading, self.hidden_size)])
        x, final = self._run_layers(x, state, filled)
        output = packed_like(input, x) if filled is not None else x.transpose(0, 1) if transposed else x
        return output, final if len(final) > 1 else final[0]

    def _run_layers(self, x: Tensor, state: list[Tensor], filled: Tensor | None) -> tuple[Tensor, tuple[Tensor, ...]]:
        finals: list[Sequence[Tensor]] = []
        for layer in range(self.num_layers):
            x = F.dropout(x, self.dropout, self.training) if layer and self.dropout else x
            outputs = []
            for suffix in self._suffixes(layer):
                output, final = self._run(suffix, x, [part[len(finals)] for part in state], filled)
                outputs.append(output)
                finals.append(final)
            x = shapes.cat(outputs, -1) if self.bidirectional else outputs[0]
        return x, tuple(shapes.stack(parts) for parts in zip(*finals, strict=True))

    def _run(
        self, suffix: str, x: Tensor, state: Sequence[Tensor], filled: Tensor | None
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """Run one direction of one layer, and return its outputs and its last state."""
        w_ih, b_ih, w_hh, b_hh = (getattr(self, x + suffix) for x in ("weight_ih", "bias_ih", "weight_hh", "bias_hh"))
        w_hh, b_hh, w_hr = narrowed(w_hh, b_hh, getattr(self, f"weight_hr{suffix}") if self.proj_size else None)
        config = StepConfig(self.mode, suffix.endswith("reverse"), precision())
        layer = StepOperands(linear(x, w_ih, b_ih, config.tf32), w_hh, b_hh, w_hr, filled)
        if suits_loop(layer, state):
            return looped(layer, state, config)
        states = unrolled(layer, state, config)
        return shapes.stack([parts[0] for parts in states]), states[0 if config.reverse else -1]


class RNN(RNNBase):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """The other arguments are those of `RNNBase`, from `bias` on."""
        super().__init__(plain_mode(nonlinearity), input_size, hidden_size, num_layers, *args, **kwargs)
        self.nonlinearity = nonlinearity


class LSTM(RNNBase):
    def __init__(self, input_size: int, hidden_size: int, *args: Any, **kwargs: Any) -> None:
        """The other arguments are those of `RNNBase`, from `num_layers` on."""
        super().__init__("LSTM", input_size, hidden_size, *args, **kwargs)


class GRU(RNNBase):
    def __init__(self, input_size: int, hidden_size: int, *args: Any, **kwargs: Any) -> None:
        """The other arguments are those of `RNNBase`, from `num_layers` on."""
        super().__init__("GRU", input_size, hidden_size, *args, **kwargs)
