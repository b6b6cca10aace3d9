"""Adds the gradients of many small slices into their places, so that their cost is not quadratic.

Each is a tensor of zeros with one piece written over it. A few are best added by selection, in one fused kernel.
"""

from __future__ import annotations

from lazygrad.graph import build
from lazygrad.graph.graph import Graph
from lazygrad.graph.index import hint
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value
from lazygrad.schedule.lowering.pieces import is_zero

MAX_SELECTED = 16  # pieces of one sum
MIN_SKIPPED = 1 << 20  # elements beside a piece. Going through fewer costs less than the piece's own two kernels.


def accumulate_in_place(graph: Graph) -> Graph:
    """As any reordering of a sum may, it can change the sign of a zero."""
    pieces: dict[Value, int] = {}  # for a running sum: how many have been added

    def rule(node: Value) -> Value:
        if node.op is not Op.ADD:
            return node
        total, padded = node.inputs
        count = pieces.get(total, 0) + _is_small_piece(padded)
        if count > MAX_SELECTED and _is_small_piece(padded):
            _, piece, *starts = padded.inputs
            steps = padded.attrs[0]
            node = build.update(total, build.updated_part(total, piece.shape, starts, steps) + piece, starts, steps)
        pieces[node] = count
        return node

    return graph.rewritten(rule) if sum(map(_is_small_piece, graph.nodes)) > MAX_SELECTED else graph


def _is_small_piece(x: Value) -> bool:
    if x.op is not Op.UPDATE or not is_zero(x.inputs[0]):
        return False
    size = hint(x.inputs[1].numel)
    return hint(x.numel) - size >= max(MIN_SKIPPED, size * MAX_SELECTED)
