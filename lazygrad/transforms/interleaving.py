"""The strides of results under `vmap`, where the batch is not the outermost axis in PyTorch's memory.

PyTorch lays out an elementwise result as its whole operands lie, batch included. So its items have gaps.
"""

from __future__ import annotations

import functools
import math
from typing import Any

from lazygrad.core.layout.geometry import Geometry, Strides, row_major
from lazygrad.core.layout.rules.common import NUMBER, Result
from lazygrad.core.layout.rules.results import KEEPING_ORDER
from lazygrad.engine.record.spec import Spec
from lazygrad.engine.record.traced_op import TracedOp

Operand = tuple[int | None, Strides]  # the stride of its batch, if it has one, and those of an item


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
        result = Result(Spec.of((size, *spec.shape), spec.dtype, spec.device), parts, layout.static, (), kinds)
        steps = layout.rule(result) if layout.rule in KEEPING_ORDER else None
        found.append(steps if steps is not None and is_interleaved(Geometry(result.shape, steps)) else None)
    return found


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
