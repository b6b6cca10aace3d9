"""Adds gradients that are mostly zeros into their places in a sum, and so never makes the zeros.

That of a slice is zeros with one piece written over it. A few are best added by selection, in one fused kernel, but the
cost of many would be quadratic. That of a lookup is a scatter into zeros.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from lazygrad.graph import build
from lazygrad.graph.graph import Graph
from lazygrad.graph.index import hint
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value
from lazygrad.schedule.lowering.pieces import is_zero
from lazygrad.schedule.rewrites.copier import Copier, is_gradient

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


def scatter_into_sums(graph: Graph) -> Graph:
    """Adds a lookup's gradient straight into its table's other gradient, as an embedding that is tied has one."""
    edits: dict[Value, Callable[[Copier], None]] = {}
    for node in (x for x in graph.nodes if x.op is Op.ADD):
        for total, scatter in (node.inputs, node.inputs[::-1]):
            if _is_sparse_gradient(scatter) and graph.uses[scatter] == 1:
                edits.setdefault(node, functools.partial(_scatter_into, total, scatter, node))
    return Copier(graph).run(edits) if edits else graph


def _is_sparse_gradient(x: Value) -> bool:
    if x.op is not Op.SCATTER or x.attrs[0] is not Op.ADD or not is_zero(x.inputs[0]) or not is_gradient(x):
        return False
    size = hint(x.inputs[1].numel)
    return hint(x.numel) - size >= max(MIN_SKIPPED, size)


def _scatter_into(total: Value, scatter: Value, node: Value, new: Copier) -> None:
    new[node] = scatter.with_inputs([new[x] for x in (total, *scatter.inputs[1:])])


def _is_small_piece(x: Value) -> bool:
    if x.op is not Op.UPDATE or not is_zero(x.inputs[0]):
        return False
    size = hint(x.inputs[1].numel)
    return hint(x.numel) - size >= max(MIN_SKIPPED, size * MAX_SELECTED)
