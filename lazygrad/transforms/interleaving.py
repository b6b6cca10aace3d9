"""The strides of results under `vmap`, where the batch is not the outermost axis in PyTorch's memory.

PyTorch lays out an elementwise result as its whole operands lie, batch included. So its items have gaps.
They also do where it folds the batch into another axis, such as the channels of a convolution.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from lazygrad.core.layout.geometry import Geometry, Strides, dense, row_major
from lazygrad.core.layout.rules.common import NUMBER, Result
from lazygrad.core.layout.rules.doubts import CONVOLUTIONS, is_batch_known
from lazygrad.core.layout.rules.results import KEEPING_ORDER
from lazygrad.engine.record.spec import Spec
from lazygrad.engine.record.traced_op import TracedOp

Operand = tuple[int | None, Strides]  # the stride of its batch, if it has one, and those of an item

# PyTorch runs these on the whole batch, so the rules for their strides hold for that, beside those in `KEEPING_ORDER`.
_ON_THE_WHOLE = frozenset({"diff", "dropout", "glu", "normalize", "prelu", "rot90"})
_FLATTENING = frozenset({"huber_loss", "mse_loss", "smooth_l1_loss"})  # elementwise, but on flattened items

# By operation: from which tensors are batched and from their ranks, how many of an item's axes lie outside the batch.
_Folding = Callable[[Sequence[bool], Sequence[int], int], int]
_FOLDINGS: dict[str, _Folding] = {
    **dict.fromkeys(
        CONVOLUTIONS.split(),
        lambda batched, ranks, rank: batched[1] and ranks[0] == ranks[1],
    ),
    **dict.fromkeys(["batch_norm", "batch_norm_eval"], lambda batched, ranks, rank: batched[0]),
    **dict.fromkeys(["matmul", "mv"], lambda batched, ranks, rank: rank * (ranks[1] == 1 and not batched[0])),
    "embedding": lambda batched, ranks, rank: (rank - 1) * (batched[1] and not batched[0]),
}
# By operation, how many of the first tensors PyTorch copies as it folds them, wherever their batch lies.
_FOLDED_OPERANDS = {**dict.fromkeys(CONVOLUTIONS.split(), 2), "batch_norm": 1, "matmul": 2}


def folded_strides(traced_op: TracedOp, size: int, batched: Sequence[bool], ranks: Sequence[int]) -> Strides | None:
    """As `whole_strides`, for the first result of an operation that folds the batch into an inner axis."""
    shape = traced_op.specs[0].shape
    outside = _FOLDINGS[traced_op.name](batched, ranks, len(shape)) if traced_op.name in _FOLDINGS else 0
    if not outside:
        return None
    whole = Geometry(
        (size, *shape), dense((size, *shape), [*range(1, outside + 1), 0, *range(outside + 1, len(shape) + 1)])
    )
    return whole.strides if is_interleaved(whole) and size > 1 and 0 not in shape else None


def _shifted(static: Mapping[str, Any]) -> Mapping[str, Any]:
    """Static arguments for the whole batch, which is one more axis in front."""

    def shift(dim: Any) -> Any:
        return tuple(map(shift, dim)) if isinstance(dim, tuple) else dim if dim is None or dim < 0 else dim + 1

    return {name: shift(x) if name in ("dim", "dims") else x for name, x in static.items()}


def _rule_holds(traced_op: TracedOp, operands: tuple[Operand, ...]) -> bool:
    """Whether the rule for the strides of an item holds for the whole batch too."""
    if traced_op.name in _FLATTENING:
        return len(set(operands)) == 1 and operands[0][0] == 1
    if traced_op.name == "diff" and len(operands) > 1:  # it joins them first
        return False
    rule = traced_op.layout and traced_op.layout.rule
    return rule in KEEPING_ORDER or (traced_op.name in _ON_THE_WHOLE and operands[0][0] is not None)


@functools.lru_cache(maxsize=1024)
def whole_strides(traced_op: TracedOp, size: int, operands: tuple[Operand, ...]) -> list[Strides | None]:
    """For each result, the stride of the batch and then those of an item. None if the batch is outermost."""
    layout: Any = traced_op.layout
    found: list[Strides | None] = []
    for spec in traced_op.specs:
        given, rank = iter(operands), len(spec.shape)
        parts = tuple(
            _whole(kind, size, rank, *next(given)) if isinstance(kind, Spec) else (None if kind is None else NUMBER)
            for kind in layout.kinds
        )
        kinds = [
            Spec.of(part.shape, kind.dtype, kind.device) if part and isinstance(kind, Spec) else kind
            for kind, part in zip(layout.kinds, parts, strict=True)
        ]
        whole = Spec.of((size, *spec.shape), spec.dtype, spec.device)
        result = Result(whole, parts, _shifted(layout.static), (), kinds)
        steps = layout.rule(result) if _rule_holds(traced_op, operands) else None
        found.append(steps if steps is not None and is_interleaved(Geometry(result.shape, steps)) else None)
    return found


class Order(NamedTuple):
    in_order: tuple[bool, ...]  # for each operand, with its batch in front
    is_known: bool  # whether the strides of the results are


@functools.lru_cache(maxsize=1024)
def order_of(traced_op: TracedOp, size: int, operands: tuple[Operand, ...], unknown: tuple[bool, ...]) -> Order:
    """For a call whose operands have those strides, of which some may be `unknown`."""
    is_sure, in_order, are_copied = [], [], []
    for place, (x, (step, steps)) in enumerate(zip(traced_op.graph.inputs, operands, strict=False)):
        item = Geometry(tuple(x.shape), steps)
        is_sure.append(not unknown[place] and (step is None or not item.is_expanded))  # for which PyTorch has no rule
        in_order.append(is_sure[-1] and Geometry((size, *item.shape), (step or 0, *steps)).is_in_order)
        is_flattened = traced_op.name in _FLATTENING and item.reshaped((x.numel,)) is None
        is_folded = place < _FOLDED_OPERANDS.get(traced_op.name, 0)
        is_factor = traced_op.name == "linear" and place == 0 and traced_op.graph.inputs[1].ndim == 2
        are_copied.append(is_factor or (is_sure[-1] and item.is_in_order and (is_flattened or is_folded)))
    holds = all(is_sure) and _rule_holds(traced_op, operands)
    is_known = is_batch_known(traced_op, all(map(operator.or_, in_order, are_copied)), holds)
    return Order(tuple(in_order), is_known or traced_op.static is not None)


def _whole(item: Spec, size: int, rank: int, step: int | None, steps: Strides) -> Geometry:
    whole = Geometry(tuple(item.shape), steps)
    if step is not None:
        whole = Geometry((size, *item.shape), (step, *steps))
        if rank > len(steps):
            shape = (size, *(1,) * (rank - len(steps)), *item.shape)
            whole = Geometry(shape, whole.reshaped(shape) or row_major(shape))
    return whole


def is_interleaved(whole: Geometry) -> bool:
    """Whether the batch, which is the first axis, steps by anything but the size of an item."""
    return whole.strides[0] != math.prod(whole.shape[1:])
