"""On a device without float64, does the arithmetic among Python numbers in float32.

Formulas compute such things as `1 - momentum` in float64. While the numbers are constants, the host does that.
Once one has become a kernel's argument, the device must.
"""

from __future__ import annotations

from lazygrad.graph.dtypes import float32, float64
from lazygrad.graph.graph import Graph
from lazygrad.graph.ops import COMPARISONS, ELEMENTWISE, Op
from lazygrad.graph.target import Target
from lazygrad.graph.value import Value

_ARITHMETIC = ELEMENTWISE - {Op.BITCAST} | {Op.BROADCAST}


def narrow_numbers(graph: Graph, target: Target) -> Graph:
    """What becomes an integer or a float64 tensor is left as it is, and refused later: float32 could change it."""
    if target.float64:
        return graph
    changes: dict[Value, bool] = {}  # for each node that is computed from numbers alone, whether they can change
    narrowed: dict[Value, Value] = {}

    def narrow(x: Value) -> Value:
        return x if x.dtype is not float64 else narrowed[x] if x in narrowed else x.to(float32)

    def rule(node: Value) -> Value:
        if node.op in (Op.CONST, Op.PARAM, Op.SIZE):
            changes[node] = node.op is not Op.CONST
        elif node.op in _ARITHMETIC and all(x in changes for x in node.inputs):
            can_change = any(changes[x] for x in node.inputs)
            if can_change and node.dtype is float64:
                narrowed[node] = Value(node.op, list(map(narrow, node.inputs)), node.attrs, node.shape, float32)
            elif can_change and (node.op in COMPARISONS or node.dtype.is_floating_point):
                node = node.with_inputs(list(map(narrow, node.inputs)))
            changes[node] = can_change
        return node

    return graph.rewritten(rule)
