"""Summaries of a checkpoint's gradient nodes, by which two runs of its function are compared.

PyTorch keeps the nodes of the first run, and takes what they saved from the second. So the gradient is the one that
lazygrad gives if both runs make the same nodes and save the same values.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import ref

from lazygrad.core.gradients.history import GradNode, Node, Saved
from lazygrad.engine import recorder
from lazygrad.engine.memory.remat import RematCall, RematInput
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.runtime.host_memory import same_bytes


class NodeSummary(NamedTuple):
    action: TracedOp | type
    numbers: tuple[Any, ...]
    saved: list[ref[Any]]  # its `RematNode`s. One that has died is no part of any gradient.


def summary_of(node: Node, saved: Sequence[Saved]) -> NodeSummary:
    references = [ref(x[0]) for x in saved]
    if isinstance(node, GradNode):
        return NodeSummary(node.traced_op, node.numbers, references)
    return NodeSummary(type(node), (), references)


def are_equivalent(first: Sequence[NodeSummary], second: Sequence[NodeSummary]) -> bool:
    """Values that the runs compute in different ways, as with a cache, are computed here and compared bit by bit."""
    if len(first) != len(second):
        return False
    pairs = []
    for a, b in zip(first, second, strict=True):
        if not _same_call(a, b) or len(a.saved) != len(b.saved):
            return False
        pairs += [(x(), y()) for x, y in zip(a.saved, b.saved, strict=True) if x() is not None]
    return all(_same_values(*x) for x in _where_they_part(pairs)) or all(_same_values(*x) for x in pairs)


def _same_call(a: NodeSummary | RematCall, b: NodeSummary | RematCall) -> bool:
    x, y = a.action, b.action
    if isinstance(x, TracedOp) and isinstance(y, TracedOp) and x is not y:  # an operation may be traced again
        return x.parts == y.parts and x.specs == y.specs and a.numbers == b.numbers
    return x == y and a.numbers == b.numbers


def _source(x: Any) -> Any:
    while type(x) is RematInput:
        x = x.source
    return x


def _where_they_part(pairs: Sequence[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    """The first pairs, on the way back from these, that are neither one value nor the same call."""
    queue, seen, found = [*pairs], set(), []
    for pair in queue:  # which grows
        a, b = map(_source, pair)
        if a is not b and (id(a), id(b)) not in seen:
            seen.add((id(a), id(b)))
            if type(a) is type(b) is RematCall and _same_call(a, b):
                queue += zip(a.inputs, b.inputs, strict=True)
            else:
                found.append((a, b))
    return found


def _same_values(a: Any, b: Any) -> bool:
    first, second = _recorded(a), _recorded(b)
    return [x.spec for x in first] == [x.spec for x in second] and all(
        same_bytes(recorder.download(x), recorder.download(y)) for x, y in zip(first, second, strict=True)
    )


def _recorded(node: Any) -> Sequence[Lazy]:
    """The results of a copied call, recorded again."""
    results: dict[Any, Sequence[Lazy]] = {}
    stack = [root := _source(node)]
    while stack:
        x = stack.pop()
        if type(x) is not RematCall:
            results[x] = [x]
        elif missing := [y for y in map(_source, x.inputs) if y not in results]:
            stack += [x, *missing]
        elif isinstance(x.action, int):
            results[x] = [results[x.inputs[0]][x.action]]
        elif x not in results:
            results[x] = recorder.record(x.action, tuple(results[_source(y)][0] for y in x.inputs), x.numbers, x.site)
    return results[root]
