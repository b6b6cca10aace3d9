"""Recurrent layers over whole sequences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from lazygrad.core.overriding.helpers import refuse_overrides
from lazygrad.nn.modules.rnn_cells import Recurrent, plain_mode
from lazygrad.nn.modules.rnn_formulas import CELLS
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

    # Subclasses call and override the next six methods, as in PyTorch.
    def check_input(self, input: Tensor, batch_sizes: Tensor | None) -> None:
        rank = 3 if batch_sizes is None else 2
        if input.ndim != rank or input.shape[-1] != self.input_size:
            raise RuntimeError(
                f"an input of shape {tuple(input.shape)} must have {rank} dimensions, and end in "
                f"input_size={self.input_size}"
            )

    def get_expected_hidden_size(self, input: Tensor, batch_sizes: Tensor | None) -> tuple[int, ...]:
        return self._state_shapes(input, batch_sizes)[0]

    def get_expected_cell_size(self, input: Tensor, batch_sizes: Tensor | None) -> tuple[int, ...]:
        return self._state_shapes(input, batch_sizes)[1]

    def check_hidden_size(
        self, hx: Tensor, expected_hidden_size: tuple[int, ...], msg: str = "Expected hidden size {}, got {}"
    ) -> None:
        if hx.shape != expected_hidden_size:
            raise RuntimeError(msg.format(expected_hidden_size, list(hx.shape)))

    def check_forward_args(self, input: Tensor, hidden: Any, batch_sizes: Tensor | None) -> None:
        self.check_input(input, batch_sizes)
        parts = [hidden] if isinstance(hidden, Tensor) else hidden
        expected = [self.get_expected_hidden_size, self.get_expected_cell_size][: CELLS[self.mode].state_parts]
        if len(parts) != len(expected):
            raise RuntimeError(f"Expected a hidden state of {len(expected)} tensors, but got {len(parts)}")
        for part, size_of in zip(parts, expected, strict=True):
            self.check_hidden_size(part, size_of(input, batch_sizes))

    def permute_hidden(self, hx: Any, permutation: Tensor | None) -> Any:
        return hx if permutation is None else _mapped(lambda part: part.index_select(1, permutation), hx)

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        refuse_overrides(self, "_update_flat_weights", "_init_flat_weights")
        if isinstance(input, PackedSequence):
            output, final = self._run(input.data, hx, input.batch_sizes, input.sorted_indices)
            return input._replace(data=output), self.permute_hidden(final, input.unsorted_indices)
        if input.ndim not in (2, 3):
            raise ValueError(f"{type(self).__name__}: expected 2D or 3D input, not {input.ndim}D")
        if input.ndim == 3:
            output, final = self._run(input, hx)
        else:
            axis, hx = 0 if self.batch_first else 1, hx if hx is None else _mapped(lambda part: part.unsqueeze(1), hx)
            output, final = self._run(input.unsqueeze(axis), hx)
            output, final = output.squeeze(axis), _mapped(lambda part: part.squeeze(1), final)
        return output, self.permute_hidden(final, None)

    def _run(
        self, input: Tensor, hx: Any, batch_sizes: Tensor | None = None, order: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        """The output and the final state of a batch. `order` is that of packed sequences."""
        if hx is None:
            hx = _as_state(self._state(None, input, self._state_shapes(input, batch_sizes)))
            self.check_forward_args(input, hx, batch_sizes)
        else:
            self.check_forward_args(input, hx, batch_sizes)
            hx = self.permute_hidden(hx, order)
        weights = [getattr(self, name) for names in self._weight_names() for name in names]
        rest = hx, weights, self.bias, self.num_layers, self.dropout, self.training, self.bidirectional
        arguments = (*rest, self.batch_first) if batch_sizes is None else (batch_sizes, *rest)
        output, *final = OVER_SEQUENCES[self.mode](input, *arguments)
        return output, _as_state(final)

    def _state_shapes(self, input: Tensor, batch_sizes: Tensor | None) -> list[tuple[int, ...]]:
        """The shapes of h and of c."""
        batch = input.shape[0 if self.batch_first else 1] if batch_sizes is None else batch_sizes.tolist()[0]
        leading = self.num_layers * (1 + self.bidirectional), batch
        return [(*leading, self.proj_size or self.hidden_size), (*leading, self.hidden_size)]


def _as_state(parts: Sequence[Tensor]) -> Any:
    """A state as the program sees it: one tensor, or an LSTM's pair."""
    return tuple(parts) if len(parts) > 1 else parts[0]


def _mapped(function: Callable[[Tensor], Tensor], state: Any) -> Any:
    return function(state) if isinstance(state, Tensor) else tuple(map(function, state))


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
