"""One direction of one recurrent layer, as its time steps. They are unrolled here, and a loop in `rnn_loop.py`."""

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
from lazygrad.nn.modules.rnn_cells import MODES
from lazygrad.ops import creation, shapes
from lazygrad.ops.neural import dense
from lazygrad.tensors.tensor import Tensor

_linear = allowing_writes_to_batches(Composite(dense.affine, "linear"))


class Kind(NamedTuple):
    """What a layer's steps depend on, beside its tensors."""

    mode: str
    reverse: bool
    tf32: heavy.Tf32


class Layer(NamedTuple):
    """The operands of all steps."""

    given: Tensor  # the projection of the input at each time
    weight: Tensor  # of the hidden state
    bias: Tensor | None
    projection: Tensor | None
    filled: Tensor | None  # where a packed batch has elements. A sequence keeps its state through the other places.


def precision() -> heavy.Tf32:
    """PyTorch runs its layers on cuDNN, and so under its TF32 flag. Its cells are ordinary products."""
    return "rnn" if backends.cudnn.enabled else False


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, tf32: heavy.Tf32) -> Tensor:
    return _linear(*narrowed(x, weight, bias), tf32=tf32)


def advance(
    given: Value, recalled: Value, projection: Value | None, filled: Value | None, *state: Value, kind: Kind
) -> tuple[Value, ...]:
    """The state after one step, from the projections of the input and of the hidden state."""
    h, *rest = MODES[kind.mode][0](given, recalled, *state)
    new = (h if projection is None else dense.affine(h.to(projection.dtype), projection, None, kind.tf32), *rest)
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


def unrolled(layer: Layer, state: Sequence[Tensor], kind: Kind) -> list[Sequence[Tensor]]:
    """The state after the step at each time, with calls for each step."""
    order, states = -1 if kind.reverse else 1, []
    for t, given in list(enumerate(_time_steps(layer.given)))[::order]:
        recalled = linear(state[0], layer.weight, layer.bias, kind.tf32)
        filled = None if layer.filled is None else layer.filled[t]
        state = _advance(given, recalled, layer.projection, filled, *state, kind=kind)
        states.append(state)
    return states[::order]
