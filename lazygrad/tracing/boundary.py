"""Where history crosses into or out of a jitted function, and no gradient may."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazygrad.core.base import Edge
from lazygrad.core.gradients.history import Node

CANNOT_CROSS = (
    "jit: a gradient cannot pass into or out of a jitted function. Run the forward and the backward pass "
    "inside the same function, or detach the tensor."
)


class JitBoundary(Node):
    """Its edges only let `autograd.grad` find it."""

    def __init__(self, edges: Sequence[Edge]) -> None:
        Node.__init__(self, edges, (None,))  # type: ignore[arg-type]

    def pull(self, gradients: Sequence[Any]) -> Sequence[Any]:
        raise RuntimeError(CANNOT_CROSS)


def past_of(x: Any, base: Any) -> list[Edge]:
    """Where a gradient of `x` would go on to. A write may have made its base's history the newer one."""
    return [x._result_of, None if base is None else base._result_of]


def hooks_on(history: tuple[Node, int] | None) -> dict[Any, Any] | None:
    return history[0].hooks.get(history[1]) if history and history[0].hooks else None
