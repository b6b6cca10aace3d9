"""The time steps of one direction of one recurrent layer, unrolled into calls. `rnn_loop.py` runs them as a loop."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from lazygrad import backends
from lazygrad.core.autocast import narrowed
from lazygrad.core.base import mode, wrap
from lazygrad.core.composite import Composite, allowing_writes_to_batches
from lazygrad.core.gradients.history import Node
from lazygrad.graph import heavy
from lazygrad.graph.value import Value, where
from lazygrad.nn.modules.rnn_formulas import CELLS
from lazygrad.ops import creation, shapes
from lazygrad.ops.neural import dense
from lazygrad.tensors.tensor import Tensor

_linear = allowing_writes_to_batches(Composite(dense.affine, "linear"))


class StepConfig(NamedTuple):
    """The static arguments of a step."""

    mode: str
    reverse: bool
    tf32: heavy.Tf32


class StepOperands(NamedTuple):
    """The tensors that all steps read."""

    input_gates: Tensor  # at each time: the input times `weight_ih`, plus `bias_ih`
    weight: Tensor  # `weight_hh`
    bias: Tensor | None  # `bias_hh`
    projection: Tensor | None  # `weight_hr`, of an LSTM with a `proj_size`
    filled: Tensor | None  # True where a packed batch has an element. Elsewhere a sequence keeps its state.


def precision() -> heavy.Tf32:
    """Which TF32 flag the products follow: cuDNN's, on which PyTorch runs these layers, unless cuDNN is off."""
    return "rnn" if backends.cudnn.enabled else False


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, tf32: heavy.Tf32) -> Tensor:
    return _linear(*narrowed(x, weight, bias), tf32=tf32)


def advance(
    input_gates: Value,
    hidden_gates: Value,
    projection: Value | None,
    filled: Value | None,
    *state: Value,
    config: StepConfig,
) -> tuple[Value, ...]:
    """The state after one step."""
    h, *rest = CELLS[config.mode].step(input_gates, hidden_gates, *state)
    new = (h if projection is None else dense.affine(h.to(projection.dtype), projection, None, config.tf32), *rest)
    return new if filled is None else tuple(map(partial(where, filled), new, state))


_advance = Composite(advance, "rnn")


class _Unstack(Node):
    """Joins the gradients of all steps at once. As views, each step would add one as large as the whole sequence."""

    def pull(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        some = next(g for g in gradients if g is not None)
        return [shapes.stack([creation.zeros_like(some) if g is None else g for g in gradients])]


def _time_steps(x: Tensor) -> Sequence[Tensor]:
    if mode.levels or not mode.grad or x._edge() is None:
        return x.unbind(0)
    steps = x.detach().unbind(0)
    node = _Unstack([x._edge()], [step._spec for step in steps])
    return [wrap(step._value(), (node, t)) for t, step in enumerate(steps)]


def unrolled(layer: StepOperands, state: Sequence[Tensor], config: StepConfig) -> list[Sequence[Tensor]]:
    """The state after the step at each time, with calls for each step."""
    order, states = -1 if config.reverse else 1, []
    for t, input_gates in list(enumerate(_time_steps(layer.input_gates)))[::order]:
        hidden_gates = linear(state[0], layer.weight, layer.bias, config.tf32)
        filled = None if layer.filled is None else layer.filled[t]
        state = _advance(input_gates, hidden_gates, layer.projection, filled, *state, config=config)
        states.append(state)
    return states[::order]
