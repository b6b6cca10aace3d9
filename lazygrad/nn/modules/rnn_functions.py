"""`lstm`, `gru` and their like: the operations that the recurrent layers call, as a `__torch_function__` sees them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from lazygrad.core.autocast import narrowed
from lazygrad.core.overriding.entries import publish_functions
from lazygrad.nn import functional as F
from lazygrad.nn.modules.rnn_formulas import CELLS
from lazygrad.nn.modules.rnn_loop import looped, suits_loop
from lazygrad.nn.modules.rnn_steps import StepConfig, StepOperands, linear, precision, unrolled
from lazygrad.nn.utils.rnn import PackedSequence, filled_places, packed_like, pad_packed_sequence
from lazygrad.ops import shapes
from lazygrad.tensors.tensor import Tensor

__all__ = ["gru", "gru_cell", "lstm", "lstm_cell", "rnn_relu", "rnn_relu_cell", "rnn_tanh", "rnn_tanh_cell"]


class _Stack(NamedTuple):
    """The arguments that follow the sequences."""

    hx: Any
    params: Sequence[Tensor]  # of each direction of each layer: two weights, two biases if any, a projection if any
    has_biases: bool
    num_layers: int
    dropout: float
    train: bool
    bidirectional: bool


def _is_packed(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    second = args[1] if len(args) > 1 else None
    return "batch_sizes" in kwargs or (isinstance(second, Tensor) and second.ndim == 1)


def _over_padded(mode: str, input: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    *rest, batch_first = (*args, kwargs.pop("batch_first")) if "batch_first" in kwargs else args
    output, *final = _run_stack(mode, input.transpose(0, 1) if batch_first else input, None, _Stack(*rest, **kwargs))
    return output.transpose(0, 1) if batch_first else output, *final


def _over_packed(mode: str, data: Tensor, batch_sizes: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    packed = PackedSequence(data, batch_sizes)
    x, filled = pad_packed_sequence(packed)[0], filled_places(packed).unsqueeze(2)
    output, *final = _run_stack(mode, x, filled, _Stack(*args, **kwargs))
    return packed_like(packed, output).data, *final


def _run_stack(mode: str, x: Tensor, filled: Tensor | None, stack: _Stack) -> tuple[Tensor, ...]:
    """The last layer's outputs, and each part of the final state. Time is the first axis."""
    state, directions = _parts(stack.hx), 1 + stack.bidirectional
    count, left = divmod(len(stack.params), stack.num_layers * directions)
    if left or count - 2 * stack.has_biases not in (2, 3):
        raise RuntimeError(f"{mode}: got an incorrect number of parameters, {len(stack.params)}")
    if not x.shape[0]:
        raise RuntimeError(f"{mode}: a sequence must have at least one step")
    finals: list[Sequence[Tensor]] = []
    for layer in range(stack.num_layers):
        x = F.dropout(x, stack.dropout, stack.train) if layer and stack.dropout else x
        outputs = []
        for place in range(layer * directions, (layer + 1) * directions):
            w_ih, w_hh, *rest = stack.params[place * count : (place + 1) * count]
            b_ih, b_hh = rest[:2] if stack.has_biases else (None, None)
            w_hh, b_hh, w_hr = narrowed(w_hh, b_hh, rest[-1] if count % 2 else None)
            config = StepConfig(mode, place % directions == 1, precision())
            operands = StepOperands(linear(x, w_ih, b_ih, config.tf32), w_hh, b_hh, w_hr, filled)
            output, final = _run_direction(operands, [part[place] for part in state], config)
            outputs.append(output)
            finals.append(final)
        x = shapes.cat(outputs, -1) if stack.bidirectional else outputs[0]
    return x, *(shapes.stack(parts) for parts in zip(*finals, strict=True))


def _run_direction(layer: StepOperands, state: list[Tensor], config: StepConfig) -> tuple[Tensor, Sequence[Tensor]]:
    """The outputs and the last state of one direction of one layer."""
    if suits_loop(layer, state):
        return looped(layer, state, config)
    states = unrolled(layer, state, config)
    return shapes.stack([parts[0] for parts in states]), states[0 if config.reverse else -1]


def _parts(hx: Any) -> tuple[Tensor, ...]:
    return narrowed(*([hx] if isinstance(hx, Tensor) else hx), on="gpu")


def _over_sequences(mode: str) -> Any:
    def layers(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        """A stack of recurrent layers. It gives the outputs, and each part of the final state.

        It takes `input, hx, params, has_biases, num_layers, dropout, train, bidirectional, batch_first`. For packed
        sequences, `data, batch_sizes` stand for `input`, and there is no `batch_first`.
        """
        return (_over_packed if _is_packed(args, kwargs) else _over_padded)(mode, *args, **kwargs)

    return layers


def _one_step(mode: str) -> Any:
    def cell(
        input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None
    ) -> Any:
        """The state of a recurrent cell after one step."""
        state = _parts(hx)
        new = CELLS[mode].step(F.linear(input, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), *state)
        return new if len(new) > 1 else new[0]

    return cell


rnn_tanh, rnn_relu, lstm, gru = map(_over_sequences, CELLS)
rnn_tanh_cell, rnn_relu_cell, lstm_cell, gru_cell = map(_one_step, CELLS)
publish_functions(globals(), "")
OVER_SEQUENCES = dict(zip(CELLS, (rnn_tanh, rnn_relu, lstm, gru), strict=True))
ONE_STEP = dict(zip(CELLS, (rnn_tanh_cell, rnn_relu_cell, lstm_cell, gru_cell), strict=True))
