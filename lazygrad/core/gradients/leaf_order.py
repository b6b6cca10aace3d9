"""The order in which PyTorch's engine gives leaves their gradients, which their hooks can see.

A leaf is finished as soon as the oldest node that leads to it has run. The leaves of one node go from first to last,
unless PyTorch builds that operation from several of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

from lazygrad.core.gradients.history import GradNode, Node

leaf_hooks_used: set[bool] = set()  # empty until a leaf gets its first hook, so that no pass has to find the order


def _of_linear(node: GradNode) -> Sequence[int]:
    """The bias is added last, and the weight is transposed before the product. Autocast's casts come before both."""
    result = node.specs[0]
    is_cast = any(x._spec.dtype is not result.dtype for x in node.edges if x is not None and not isinstance(x, tuple))
    if is_cast or len(node.edges) < 3:
        return range(len(node.edges))
    return (2, 0, 1) if len(result.shape) == 2 else (2, 1, 0)


# By operation, the places of its operands in the order in which they are finished.
_ORDERS: dict[str, Callable[[Any], Sequence[int]]] = {
    "linear": _of_linear,
    "rms_norm": lambda node: range(len(node.edges))[::-1],
    "instance_norm": lambda node: [0, *range(len(node.edges) - 1, 0, -1)],
}


def leaf_ranks(nodes: Iterable[Node]) -> dict[int, int]:
    """By the id of each leaf that these nodes lead to, a number that is lower for one that is finished earlier."""
    edges: list[Any] = []
    for node in sorted(nodes, key=attrgetter("serial"), reverse=True):
        order = _ORDERS.get(node.traced_op.name) if isinstance(node, GradNode) else None
        edges += node.edges if order is None else [node.edges[i] for i in order(node)]
    return {id(x): rank for rank, x in enumerate(edges) if type(x) is not tuple}
