"""Where a gradient is zero, as second ones often are, PyTorch gives zeros, None or an error.

A gradient here has a history to what it reads, except the `compared`. For these operations PyTorch's has more.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazygrad.core.base import Tensor, mode, wrap
from lazygrad.core.composite import composite
from lazygrad.core.gradients.history import Doubt, GradNode, Node
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.graph import build
from lazygrad.graph.dtypes import DType, Number
from lazygrad.graph.value import Value
from lazygrad.weak import WeakKeys

# The gradient has a history to operands that it does not read.
_ZEROS = frozenset(
    [f"{kind}_pool{n}d" for kind in ("avg", "max", "adaptive_avg", "adaptive_max") for n in (1, 2, 3)]
    + [f"{kind}_pool{n}d_tangent" for kind in ("avg", "adaptive_avg") for n in (1, 2, 3)]
    + ["interpolate", "nll_loss", "nll_loss_tangent", "pad", "prelu"]
)
_OTHER_MODES = frozenset(["circular", "nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic"])
_operands: WeakKeys[Node, list[Tensor]] = WeakKeys()


@composite
def _zeros(*, shape: tuple[int, ...], dtype: DType) -> Value:
    return build.full(shape, 0, dtype)


class _AlsoZeros(Node):
    """Passes a gradient on, and sends zeros to the operands of the call that it came from."""

    def __init__(self, gradient: Tensor, call: GradNode) -> None:
        super().__init__([gradient._edge(), *call.edges], [gradient._spec])
        self.traced_op = call.traced_op
        if call.operand_layouts or mode.levels:  # PyTorch's zeros lie as the operands do
            self.doubt = Doubt.STRIDES

    def pull(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        operands, device = self.traced_op.operands, self.traced_op.device
        return [*gradients, *(_zeros(shape=tuple(x.shape), dtype=x.dtype, device=device) for x in operands)]


@composite
def also_zeros(gradient: Value, *operands: Value) -> Value:
    """As `_AlsoZeros`, for every transform that is running."""
    return gradient


@composite
def also_zero_tangents(gradient: Value, *operands: Value) -> Value:
    """As `also_zeros`, and its tangent has such a history to those of the operands."""
    return gradient


class _GivesNone(Node):
    def pull(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        return [None] * len(self.edges)


def giving_none(y: Tensor) -> Tensor:
    """A new result, with a history that gives its operands None in place of zeros."""
    if y._result_of is not None:
        y._result_of = _GivesNone(y._result_of[0].edges, [y._spec]), 0
    return y


def as_constant(operand: Any) -> Any:
    """An operand that is only compared, and to which PyTorch's result has no history."""
    return operand.detach() if getattr(operand, "_wants_gradient", False) else operand


def leads_to_zeros(traced_op: TracedOp, numbers: Sequence[Number]) -> bool:
    name = traced_op.name.rpartition("batched_")[2]
    if name not in _ZEROS or (traced_op.layout and traced_op.layout.static.get("mode") in _OTHER_MODES):
        return False
    if name.startswith("adaptive_avg") and name.endswith("d"):  # to one element, PyTorch takes a mean
        return set(traced_op.specs[0].shape[-int(name[-2]) :]) != {1}
    return not (name == "pad" and numbers)  # padding with a constant does not


def keep_operands(node: Node, operands: Sequence[Tensor]) -> None:
    """Keep the operands of a `leads_to_zeros` call inside nested transforms, for their outer history and items."""
    _operands[node] = [wrap(x._value(), x._edge()) for x in operands]  # type: ignore[arg-type]


def kept_operands(node: Node) -> Sequence[Tensor]:
    return _operands.get(node) or ()


def with_pytorchs_history(node: Node, parts: Sequence[Any], seeds: Sequence[Tensor | None]) -> Sequence[Any]:
    """The `parts` that a node has pulled back under `create_graph`, with the history that PyTorch would give them."""
    if not isinstance(node, GradNode):
        return parts
    if (operands := _operands.get(node)) is not None:
        linked = also_zero_tangents if "max_pool" in node.traced_op.name else also_zeros
        return [None if x is None else linked(x, *operands) for x in parts]
    if leads_to_zeros(node.traced_op, node.numbers) and all(level.has_tangents for level in mode.levels):
        return [None if x is None else wrap(x._value(), (_AlsoZeros(x, node), 0)) for x in parts]
    return parts
