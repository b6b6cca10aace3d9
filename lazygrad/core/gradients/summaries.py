"""Summaries of a checkpoint's gradient nodes, by which two runs of its function are compared.

PyTorch keeps the nodes of the first run, and takes what they saved from the second. So the gradient is the one that
lazygrad gives if the nodes that save anything are the same in both runs, and save the same values. A reentrant
checkpoint takes the *whole* history from the second run, so there all nodes count, and where their edges lead.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import repeat
from operator import attrgetter
from types import CodeType, FunctionType, MethodType
from typing import Any, NamedTuple, cast
from weakref import ref

from lazygrad.core.base import Edge, Storage, TensorBase, stored_part
from lazygrad.core.gradients.history import GradNode, Node, Saved
from lazygrad.core.gradients.hooks import tensor_hooks
from lazygrad.engine import recorder
from lazygrad.engine.memory.recompute import Recomputation
from lazygrad.engine.memory.remat import Refill, RematCall, RematInput
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.graph.ops import Op
from lazygrad.runtime.host_memory import same_bytes


class NodeSummary(NamedTuple):
    action: TracedOp | str
    numbers: tuple[Any, ...]
    saved: list[ref[Any]]  # its `RematNode`s. One that has died is no part of any gradient.
    edges: Sequence[Any] = ()
    hooks: Sequence[Any] = ()  # those that the function has put on its results


def draws_again(node: Node) -> bool:
    """Whether its gradient may repeat random numbers, such as the mask of a dropout, which PyTorch saves."""
    return isinstance(node, GradNode) and Op.RANDOM in node.traced_op.structure.ops


def summaries_of(
    nodes: Mapping[Node, Sequence[Saved]], ends: Sequence[Edge], start: int, is_whole: bool
) -> list[NodeSummary]:
    """From a run's nodes with what they have saved, the edges of its results, and the serial of its first value."""
    ordered = sorted(nodes, key=attrgetter("serial"))
    if not is_whole:
        return [_summary(x, nodes[x]) for x in ordered if nodes[x] or draws_again(x)]
    # Others only pass gradients on, and a sharded model's may fall before or after the start of a run.
    ordered = [x for x in ordered if nodes[x] or isinstance(x, GradNode) or hasattr(x, "settings")]
    places = {x: -n for n, x in enumerate(ordered)}

    def target(edge: Edge) -> Any:
        if not isinstance(edge, tuple):  # each run has its own of a leaf that the function makes
            is_new = edge is not None and type(edge._storage) is Storage and edge._storage.value.serial >= start
            return None if is_new else id(edge)
        node, position = edge
        return places.get(node, node.serial if isinstance(node, GradNode) else type(node)), position

    summaries = [_summary(x, nodes[x], getattr(x, "settings", ()), [*map(target, x.edges)]) for x in ordered]
    hooks = [hook for x in ordered if x.hooks for hook in tensor_hooks(x.hooks)]
    return [*summaries, NodeSummary("results", (), [], [*map(target, ends)], hooks)]


def _summary(node: Node, saved: Sequence[Saved], settings: Sequence[Any] = (), edges: Any = ()) -> NodeSummary:
    references = [ref(x[0]) for x in saved]
    if isinstance(node, GradNode):
        return NodeSummary(node.traced_op, node.numbers, references, edges)
    references += [ref(x._storage.value) for x in settings if isinstance(x, TensorBase) and x._entries is None]
    return NodeSummary(node.name(), tuple(x for x in settings if isinstance(x, int | float | str)), references, edges)


def are_equivalent(first: Sequence[NodeSummary], second: Sequence[NodeSummary], is_whole: bool) -> bool:
    """Values that the runs compute in different ways, as with a cache, are computed here and compared bit by bit."""
    if not is_whole:
        second = second[: len(first)]  # PyTorch stops once it has all that was saved
    if len(first) != len(second):
        return False
    pairs: list[tuple[Any, Any]] = []
    for a, b in zip(first, second, strict=True):
        if not _same_call(a, b) or len(a.saved) != len(b.saved) or a.edges != b.edges:
            return False
        if not _same_captures(a.hooks, b.hooks, set()):
            return False
        pairs += [(x(), y()) for x, y in zip(a.saved, b.saved, strict=True) if x() is not None]
    again = Recomputation()
    return any(all(_same_values(*map(again.value, x)) for x in some) for some in (_where_they_part(pairs), pairs))


def _same_captures(a: Any, b: Any, seen: set[int]) -> bool:
    """Whether the hooks of two runs have the same code, numbers and tensors. Each run has its own of other objects."""
    if a is b or id(a) in seen:
        return True
    if isinstance(a, TensorBase) and isinstance(b, TensorBase):
        return _same_values(*(stored_part(x)._value() for x in cast(Any, (a, b))))
    if isinstance(a, int | float | str | CodeType) or type(a) is not type(b):
        return type(a) is type(b) and a == b
    first, second = _captured(a), _captured(b)
    return len(first) == len(second) and all(map(_same_captures, first, second, repeat(seen | {id(a)})))


def _captured(x: Any) -> Sequence[Any]:
    if isinstance(x, FunctionType):
        cells = [cell.cell_contents for cell in x.__closure__ or ()]
        return [x.__code__, *cells, x.__defaults__, x.__kwdefaults__]
    if isinstance(x, partial):
        return [x.func, x.args, x.keywords]
    if isinstance(x, MethodType):
        return [x.__func__, x.__self__]
    if isinstance(x, dict | list | tuple):
        return [*x.values()] if isinstance(x, dict) else x
    return [getattr(x, "__dict__", None)] if callable(x) else ()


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
            elif not (type(a) is type(b) is Refill and a.store.unit is b.store.unit and a[1:] == b[1:]):
                found.append((a, b))
    return found


def _same_values(a: Lazy | Sequence[Lazy], b: Lazy | Sequence[Lazy]) -> bool:
    """Each is a value, or the results of a call."""
    first, second = ([x] if isinstance(x, Lazy) else x for x in (a, b))
    return [x.spec for x in first] == [x.spec for x in second] and all(
        same_bytes(recorder.download(x), recorder.download(y)) for x, y in zip(first, second, strict=True)
    )
