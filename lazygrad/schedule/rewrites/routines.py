"""Replaces the calls of routines that the target's templates do not take."""

from __future__ import annotations

from lazygrad.graph.graph import Graph, rewrite
from lazygrad.graph.ops import Op
from lazygrad.graph.routines.base import routine_call
from lazygrad.graph.target import Target
from lazygrad.graph.value import Value


def expand_routines(graph: Graph, target: Target) -> Graph:
    def rule(node: Value) -> Value | tuple[Value, ...]:
        if node.op is not Op.ROUTINE:
            return node
        routine, call = routine_call(node)
        is_empty = any(0 in x.shape for x in (node, *call.operands)) or any(0 in x.shape for x in routine.results(call))
        if not is_empty and routine.has_template(call, target):
            return node
        results = routine.formula(call) if is_empty else routine.fallback(call, target)
        return tuple(rewrite(results, {x: x for x in call.operands}, rule))  # they may call routines too

    return graph.rewritten(rule) if any(node.op is Op.ROUTINE for node in graph.nodes) else graph
