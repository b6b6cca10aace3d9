"""Joins the graphs of a chain of calls into one traced operation around the attention primitive."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from lazygrad.engine.plans.key import Step
from lazygrad.engine.record.spec import Spec
from lazygrad.engine.record.traced_op import Role, TracedOp
from lazygrad.graph import build, dtypes, heavy
from lazygrad.graph.graph import Graph, rewrite
from lazygrad.graph.ops import ELEMENTWISE, Op
from lazygrad.graph.value import Value, placeholder
from lazygrad.ops.attention.chain import role_of
from lazygrad.ops.products.contraction import Term


class FusedAttention(NamedTuple):
    attention: TracedOp  # of the chain's leaves, and the numbers of all its steps
    arrange: TracedOp | None  # puts the output's axes in the order that an einsum asked for


class _Weights(NamedTuple):
    """Stands for `softmax(logits) * factor`."""

    logits: Value
    factor: Value | None


class _NotAttention(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _NotAttention


def build_attention(steps: Sequence[Step[TracedOp]], leaves: Sequence[Spec]) -> FusedAttention | None:
    """The steps as one operation, or None if they are not attention or the primitive would not help."""
    tensors = [placeholder(spec.shape, spec.dtype) for spec in leaves]
    numbers: list[Value] = []
    results: list[Value] = []

    def bound(step: Step[TracedOp]) -> dict[Value, Value]:
        graph, arity = step.action.graph, step.action.arity
        own = [x.with_inputs(()) for x in graph.inputs[arity:]]
        numbers.extend(own)
        operands = [results[at] if at >= 0 else tensors[~at] for at in step.operands]
        return dict(zip(graph.inputs, operands + own, strict=True))

    inliner, last = _Inliner(), steps[-1].action
    try:
        for step in steps[:-1]:
            results.append(inliner.inline(step.action, bound(step)))
        outputs, order = inliner.finish(last, bound(steps[-1]))
    except _NotAttention:
        return None
    changing = [flag for step in steps for flag in step.action.changing]
    attention = TracedOp("attention", Graph((*tensors, *numbers), outputs), last.device, changing, False)
    return FusedAttention(attention, None if order == sorted(order) else _permutation(outputs[0], order, last.device))


def _permutation(like: Value, order: Sequence[int], device: str) -> TracedOp:
    x = placeholder(like.shape, like.dtype)
    return TracedOp("permute", Graph((x,), (build.permute(x, order),)), device, (), True)


class _Inliner:
    """Copies the steps' graphs in order, and tracks which nodes come from the scores and which from the softmax."""

    def __init__(self) -> None:
        self.scored: set[Value] = set()
        self.weights: dict[Value, _Weights] = {}
        self.is_half = False  # whether the queries and keys are

    def inline(self, traced_op: TracedOp, operands: dict[Value, Value]) -> Value:
        (result,) = traced_op.graph.outputs
        if role_of(traced_op) is not Role.SOFTMAX:
            return rewrite([result], operands, self._copy)[0]
        _require(result.op is Op.CUSTOM)
        _require(all(x.attrs[1] == (result.ndim - 1,) for x in traced_op.structure.nodes if x.op is Op.REDUCE))
        (logits,) = rewrite(result.inputs[1:], operands, self._copy)  # the operand of its gradient rule
        _require(logits in self.scored)
        stand_in = placeholder(result.shape, result.dtype)
        self.weights[stand_in] = _Weights(logits, None)
        return stand_in

    def _copy(self, node: Value) -> Value:
        if any(x in self.weights for x in node.inputs):
            self.weights[node] = self._reweighted(node)
        elif not self.scored.isdisjoint(node.inputs):
            node = _unrounded(node)
            if self.is_half and node.op is Op.DIV and node.dtype.is_floating_point:
                # Tensor cores' templates divide so. Stored scores must too, or a row that -1e9 masks misses its peak.
                node = node.inputs[0] * _reciprocal(node.inputs[1])
            self.scored.add(node)
        elif node.op is Op.CONTRACT:
            self.is_half = node.inputs[0].dtype.is_half
            self.scored.add(node := _scores(node))
        return node

    def _reweighted(self, node: Value) -> _Weights:
        """Fold a view, cast, product or quotient of the weights into their logits and factor.

        A `where` cannot be folded: it hides the NaN of a fully masked row, which a factor of 0 keeps.
        """
        source, *others = sorted(node.inputs, key=lambda x: x not in self.weights)
        logits, factor = self.weights[source]
        if heavy.keeps_matrices(node):
            return _Weights(_viewed(node, logits), None if factor is None else _viewed(node, factor))
        _require(dtypes.widened(node.dtype) is logits.dtype)
        if node.op is Op.CAST:
            return _Weights(logits, factor)
        _require(node.op is Op.MUL or (node.op is Op.DIV and source is node.inputs[0]))
        _require(others[0] not in self.weights)
        scale = _wide(others[0]) if node.op is Op.MUL else 1 / _wide(others[0])
        return _Weights(logits, scale if factor is None else factor * scale)

    def finish(self, product: TracedOp, operands: dict[Value, Value]) -> tuple[tuple[Value, ...], list[int]]:
        """The primitive's results, and the permutation that gives the first of them the product's order of axes."""
        (node,) = product.body.outputs
        node = node.inputs[0] if node.op is Op.CAST else node
        _require(node.op is Op.CONTRACT and role_of(product) is Role.PRODUCT)  # another would be taken for scores
        terms = map(Term, rewrite(node.inputs, operands, self._copy), node.attrs[:2])
        p, v = sorted(terms, key=lambda term: term.value not in self.weights)
        _require(p.value in self.weights and len(p.labels) > 1)
        (logits, factor), (row, key), result = self.weights[p.value], p.labels[-2:], node.attrs[2]
        features = [label for label in result if label not in p.labels]
        _require(features and row not in v.labels and _summed(p, result) == [key])
        _require(logits.numel and 0 < v.extents[features[-1]] <= heavy.MAX_HEAD)
        _require(logits.dtype is dtypes.widened(v.value.dtype))
        batch = {label: n for label, n in zip(result, node.shape, strict=True) if label not in (row, features[-1])}
        logits = _matrices(Term(logits, p.labels), batch, row, key)
        factor = None if factor is None else _matrices(Term(factor, p.labels), batch, row, key)
        outputs = heavy.attention(logits, _matrices(v, batch, key, features[-1]), factor, zero_if_blind=False)
        return outputs, [[*batch, row, features[-1]].index(label) for label in result]


def _scores(node: Value) -> Value:
    """A contraction as the product of queries and keys."""
    result = node.attrs[2]
    _require(len(result) > 1)
    row, key = result[-2:]
    q, k = sorted(map(Term, node.inputs, node.attrs[:2]), key=lambda term: row not in term.labels)
    depth = _summed(q, result)
    _require(node.dtype.is_floating_point and row not in k.labels and key not in q.labels)
    _require(len(depth) == 1 and 0 < q.extents[depth[0]] <= heavy.MAX_HEAD)
    batch = dict(zip(result[:-2], node.shape, strict=False))
    return heavy.scores(_matrices(q, batch, row, depth[0]), _matrices(k, batch, key, depth[0]))


def _summed(term: Term, result: Sequence[Hashable]) -> list[Hashable]:
    return [label for label in term.labels if label not in result]


def _matrices(term: Term, batch: dict[Hashable, int], rows: Hashable, columns: Hashable) -> Value:
    """The term as a batch of matrices, broadcast along the batch axes that it lacks."""
    labels = [*batch, rows, columns]
    if list(term.labels) == labels:
        return term.value
    return term.arranged(labels).broadcast_to([*batch.values(), term.extents[rows], term.extents[columns]])


def _viewed(view: Value, x: Value) -> Value:
    return Value(view.op, (x,), view.attrs, view.shape, x.dtype)


def _unrounded(node: Value) -> Value:
    """A node that is computed from the scores, with float32 in place of half precision."""
    is_arithmetic = node.op in ELEMENTWISE and node.op is not Op.BITCAST
    _require(is_arithmetic or node.op is Op.CUSTOM or heavy.keeps_matrices(node))
    dtype = dtypes.widened(node.dtype)
    if node.op is Op.CAST:
        return node.inputs[0].to(dtype)
    return Value(node.op, list(map(_wide, node.inputs)), node.attrs, node.shape, dtype)


def _reciprocal(x: Value) -> Value:
    """`1 / x`, taken before any broadcast."""
    return _reciprocal(x.inputs[0]).broadcast_to(x.shape) if x.op is Op.BROADCAST else 1 / x


def _wide(x: Value) -> Value:
    """`x` in float32. It is widened before any broadcast, so that its gradient is summed before it is rounded."""
    return x.inputs[0].wide().broadcast_to(x.shape) if x.op is Op.BROADCAST and x.dtype.is_half else x.wide()
