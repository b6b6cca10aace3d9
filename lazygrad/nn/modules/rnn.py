"""Recurrent layers over whole sequences."""

from __future__ import annotations

from typing import Any

from lazygrad.nn.modules.rnn_cells import Recurrent, plain_mode
from lazygrad.nn.modules.rnn_functions import OVER_SEQUENCES
from lazygrad.nn.modules.utils import new_parameter
from lazygrad.nn.utils.rnn import PackedSequence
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

    def _weight_names(self) -> list[list[str]]:
        """The names of the weights of each layer and direction."""
        kinds = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * self.bias, *["weight_hr"] * bool(self.proj_size)]
        return [[kind + end for kind in kinds] for layer in range(self.num_layers) for end in self._suffixes(layer)]

    @property
    def all_weights(self) -> list[list[Tensor]]:
        return [[getattr(self, name) for name in names] for names in self._weight_names()]

    def flatten_parameters(self) -> None:
        """Accepted for PyTorch scripts: the compiler chooses layouts."""

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        output, final = self._run_packed(input, hx) if isinstance(input, PackedSequence) else self._run(input, hx)
        return output, tuple(final) if len(final) > 1 else final[0]

    def _run(self, input: Tensor, hx: Any) -> tuple[Tensor, list[Tensor]]:
        self._check_input(input, (2, 3))
        axis = 0 if self.batch_first else 1
        if input.ndim == 2:
            state = [part.unsqueeze(1) for part in self._first_state(hx, input)]
            output, final = self._run(input.unsqueeze(axis), state)
            return output.squeeze(axis), [part.squeeze(1) for part in final]
        arguments = self._arguments(self._first_state(hx, input, input.shape[axis]))
        output, *final = OVER_SEQUENCES[self.mode](input, *arguments, self.batch_first)
        return output, final

    def _run_packed(self, input: PackedSequence, hx: Any) -> tuple[PackedSequence, list[Tensor]]:
        data, batch_sizes, sorted_indices, unsorted_indices = input
        self._check_input(data, (2, 2))
        state = self._first_state(hx, data, batch_sizes.tolist()[0])
        state = state if hx is None else _in_order(state, sorted_indices)
        output, *final = OVER_SEQUENCES[self.mode](data, batch_sizes, *self._arguments(state))
        return input._replace(data=output), _in_order(final, unsorted_indices)

    def _first_state(self, hx: Any, input: Tensor, *batch: int) -> list[Tensor]:
        leading = (self.num_layers * (1 + self.bidirectional), *batch)
        return self._state(hx, input, [(*leading, self.proj_size or self.hidden_size), (*leading, self.hidden_size)])

    def _arguments(self, state: list[Tensor]) -> tuple[Any, ...]:
        """Those that the operation takes after the sequences."""
        weights = [x for group in self.all_weights for x in group]
        hx = tuple(state) if len(state) > 1 else state[0]
        return hx, weights, self.bias, self.num_layers, self.dropout, self.training, self.bidirectional


def _in_order(state: list[Tensor], order: Tensor | None) -> list[Tensor]:
    return state if order is None else [part.index_select(1, order) for part in state]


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
