"""Exact rewrites of the graph: none changes a bit of any result."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from lazygrad.graph import build, dtypes
from lazygrad.graph.graph import Graph, without_rules
from lazygrad.graph.index import hint
from lazygrad.graph.ops import VIEWS, Op
from lazygrad.graph.value import Value
from lazygrad.schedule.lowering.pieces import is_zero, pasted_slices

MAX_VIEW_DEPTH = 64
MAX_EXPANDED = 1 << 22  # elements of a view that is stored though it is larger than its source


def simplify(graph: Graph) -> Graph:
    """Apply the rules, and merge nodes that compute the same thing."""
    seen: dict[Any, Value] = {}
    chains: dict[Value, tuple[int, Value]] = {}  # for each view: how many views lead to it, and from where

    def rule(node: Value) -> Value:
        if node.op is Op.INPUT:
            return node
        if 0 in node.shape or any(0 in x.shape for x in node.inputs):
            node = _without_empties(node)
        elif node.op in _RULES:
            node = _RULES[node.op](node)
        if node.op is Op.INPUT:
            return node
        attrs = repr(node.attrs) if node.op is Op.CONST else node.attrs  # as a key, 0.0 would equal -0.0
        key = (node.op, node.inputs, attrs, node.shape, node.dtype)
        if key not in seen:
            seen[key] = _cut_if_deep(node, chains) if node.op in VIEWS else node
        return seen[key]

    return graph.rewritten(rule)


def _cut_if_deep(view: Value, chains: dict[Value, tuple[int, Value]]) -> Value:
    """The view, stored if it ends a long chain. Each reader goes through the whole chain, which would be quadratic."""
    depth, source = chains.get(view.inputs[0], (0, view.inputs[0]))
    if depth >= MAX_VIEW_DEPTH and 0 < hint(view.numel) <= max(hint(source.numel), MAX_EXPANDED):
        return build.stored_anyhow(view)
    chains[view] = depth + 1, source
    return view


def _without_empties(node: Value) -> Value:
    """A constant or an operand in place of work on empty values, so that no kernel has an empty loop or buffer."""
    if 0 not in node.shape and node.op in (Op.UPDATE, Op.SCATTER):
        return node.inputs[0]
    fill = build.identity(node.attrs[0], node.dtype) if node.op is Op.REDUCE else 0
    return build.full(node.shape, fill, node.dtype)


def _cast(node: Value) -> Value:
    (x,) = node.inputs
    if x.op is Op.CAST and dtypes.holds(x.dtype, x.inputs[0].dtype):
        x = x.inputs[0]
    return x if x.dtype is node.dtype else node.with_inputs([x])


def _same_shape(node: Value) -> Value:
    """For the views that change nothing if they keep the shape."""
    x = node.inputs[0]
    if node.op is x.op and node.op is not Op.SLICE:
        x = x.inputs[0]
    return x if x.shape == node.shape else node.with_inputs([x, *node.inputs[1:]])


def _permute(node: Value) -> Value:
    (x,), (order,) = node.inputs, node.attrs
    if x.op is Op.PERMUTE:
        x, order = x.inputs[0], tuple(x.attrs[0][axis] for axis in order)
    return x if order == tuple(range(x.ndim)) else build.permute(x, order)


def _reduce(node: Value) -> Value:
    (x,) = node.inputs
    return build.reshape(x, node.shape) if all(x.shape[axis] == 1 for axis in node.attrs[1]) else node


def _update(node: Value) -> Value:
    value, starts = node.inputs[1], node.inputs[2:]
    from_origin = all(x.op is Op.CONST and x.attrs[0] == 0 for x in starts) and set(node.attrs[0]) <= {1}
    return value if from_origin and value.shape == node.shape else node


def _add(node: Value) -> Value:
    """Slices that are laid side by side on zeros and added, as the gradient of a split does, are a concatenation."""
    found = [pasted_slices(x) for x in node.inputs]
    if found[0] is None or found[1] is None or found[0].axis != found[1].axis:
        return node
    axis, slices = found[0].axis, sorted(found[0].slices + found[1].slices, key=lambda piece: piece[0])
    if any(a + x.shape[axis] > b for (a, x), (b, _) in itertools.pairwise(slices)):
        return node
    result = build.zeros_like(node)
    for start, x in slices:
        result = build.update_axis(result, x if _has_no_negative_zero(x) else x + 0, axis, start)
    return result


def _has_no_negative_zero(x: Value) -> bool:
    return not x.dtype.is_floating_point or (x.op is Op.ADD and is_zero(x.inputs[1]))


_RULES: dict[Op, Callable[[Value], Value]] = {
    Op.CUSTOM: without_rules,
    Op.CAST: _cast,
    Op.ADD: _add,
    Op.RESHAPE: _same_shape,
    Op.BROADCAST: _same_shape,
    Op.SLICE: _same_shape,
    Op.PERMUTE: _permute,
    Op.REDUCE: _reduce,
    Op.UPDATE: _update,
}
