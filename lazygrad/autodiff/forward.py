"""Forward-mode differentiation of a graph.

A rule takes a node and a tangent or None for each of its operands, at least one of which has a tangent. It gives the
node's tangent, or None for zeros. Where a gradient rule is all that is known, as for one that a formula attaches with
`with_gradient`, the tangent is its transpose, and so is just as stable.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence

from lazygrad.autodiff import reverse, rules
from lazygrad.graph import build, heavy
from lazygrad.graph.graph import reachable, rewrite
from lazygrad.graph.ops import COMPLEX_VIEWS, ELEMENTWISE, VIEWS, Op
from lazygrad.graph.value import Value, placeholder, where

Tangents = Sequence[Value | None]


def tangents(results: Sequence[Value], given: Mapping[Value, Value]) -> list[Value | None]:
    """The tangent of each result, from those of some inputs. It is None where it does not depend on them."""
    nodes, needed = reachable(results), set(results)
    for node in reversed(nodes):
        if node in needed and node.dtype.is_inexact:
            needed.update(_operands(node))
    found = dict(given)
    for node in nodes:
        pushed = [found.get(x) for x in _operands(node)]
        if node in needed and node.dtype.is_inexact and any(t is not None for t in pushed):
            if node.op not in RULES:
                raise NotImplementedError(f"forward-mode differentiation of {node.op} is not supported")
            if (tangent := RULES[node.op](node, pushed)) is not None:
                found[node] = tangent.to(node.dtype).broadcast_to(node.shape)
    return [found.get(x) for x in results]


def _operands(node: Value) -> Sequence[Value]:
    """The operands that a node's tangent comes from."""
    if node.op is Op.RESULT:
        return node.inputs[0].inputs
    if node.op is Op.CUSTOM:
        return node.inputs[:1] if node.attrs[1] == "formula" else node.inputs[1:]
    return node.inputs


def _total(terms: Iterable[Value | None]) -> Value | None:
    present = [x for x in terms if x is not None]
    return functools.reduce(operator.add, present) if present else None


def _or_zeros(x: Value, tangent: Value | None) -> Value:
    """The tangent of `x`, or zeros if it has none. Positions and conditions stay as they are."""
    return tangent if tangent is not None else build.zeros_like(x) if x.dtype.is_inexact else x


def _linear(node: Value, pushed: Tangents) -> Value:
    return node.with_inputs([*map(_or_zeros, node.inputs, pushed)])


def _bilinear(node: Value, pushed: Tangents) -> Value | None:
    (a, b), (da, db) = node.inputs, pushed
    return _total(node.with_inputs(pair) for pair in ((da, b), (a, db)) if None not in pair)  # type: ignore[arg-type]


def _elementwise(node: Value, pushed: Tangents) -> Value | None:
    """A diagonal Jacobian is its own transpose."""
    rule = rules.RULES[node.op]
    return _total(rule(t, node, *node.inputs)[i] for i, t in enumerate(pushed) if t is not None)


def _quotient(node: Value, pushed: Tangents) -> Value:
    """It divides last, as PyTorch does, so the two terms make one infinity and not a NaN."""
    (da, db), b = pushed, node.inputs[1]
    return _total([da, None if db is None else -(db * node)]) / b  # type: ignore[operator]


def _extremum(node: Value, pushed: Tangents) -> Value:
    """As in PyTorch, a NaN takes the tangent of the second operand, though both get its gradient."""
    (a, b), (da, db) = node.inputs, map(_or_zeros, node.inputs, pushed)
    return db + where(a.eq(b), 0.5, (a > b if node.op is Op.MAX else a < b).to(da.dtype)) * (da - db)


def _transposed(node: Value, pushed: Tangents) -> Value | None:
    """The gradient rule is linear in its gradient, so differentiating it by that gives its transpose."""
    g = placeholder(node.shape, node.dtype)
    operands, parts = reverse.pull(g, node)
    parts = parts[node.op is Op.CUSTOM :]
    pairs = [(part, t) for part, t in zip(parts, pushed, strict=False) if part is not None and t is not None]
    if not pairs:
        return None
    constants = {node, *node.inputs, *operands}
    (tangent,) = reverse.gradients([(part, t.broadcast_to(part.shape)) for part, t in pairs], [g], constants)
    return rewrite([tangent], {x: x for x in (*constants, *(t for _, t in pairs))} | {g: build.zeros_like(g)})[0]


def _combining(node: Value, pushed: Tangents) -> Value | None:
    return _linear(node, pushed) if node.attrs[0] in (Op.ADD, None) else _transposed(node, pushed)


def _reduction(node: Value, pushed: Tangents) -> Value | None:
    """An extreme takes the mean tangent of the elements that reach it, even if another's is infinite."""
    (x,), (combine, axes) = node.inputs, node.attrs
    if combine not in (Op.MAX, Op.MIN):
        return _combining(node, pushed)
    wins = x.eq(build.reshape(node, build.kept_shape(x.shape, axes)))
    total, count = (build.reduce(y, Op.ADD, axes) for y in (where(wins, _or_zeros(x, *pushed), 0), wins.to(x.dtype)))
    return total / count


def _custom(node: Value, pushed: Tangents) -> Value | None:
    if node.attrs[1] != "linear":
        return pushed[0] if node.attrs[1] == "formula" else _transposed(node, pushed)
    return rewrite([node], {x: _or_zeros(x, t) for x, t in zip(node.inputs[1:], pushed, strict=True)})[0]


def _attention(node: Value, pushed: Tangents) -> Value | None:
    """For one of its results. As in the gradient, the peak counts as a constant."""
    (whole,), (position,) = node.inputs, node.attrs
    (_, v, *factor), (by_logits, by_v, *by_factor) = whole.inputs, pushed
    weights, last = rules.attention_weights(whole), whole.inputs[0].ndim - 1
    shift = None if by_logits is None else build.reduce(weights * by_logits, Op.ADD, [last])
    if position:
        return shift if position == 2 else None
    kept = weights * factor[0] if factor else weights
    changes = [None if by_logits is None else kept * by_logits, *(weights * t for t in by_factor if t is not None)]
    pairs = ((_total(changes), v), (kept, by_v))
    terms = [heavy.matmul(a.to(v.dtype), b) for a, b in pairs if a is not None and b is not None]
    return _total([*terms, None if shift is None else -build.unsqueeze(shift, last) * node.wide()])


_RESULT_RULES = {Op.ATTENTION: _attention, Op.ROUTINE: _transposed}
RULES: dict[Op, Callable[[Value, Tangents], Value | None]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys((*VIEWS, *COMPLEX_VIEWS, Op.COMPLEX, Op.UPDATE, Op.GATHER, Op.COPY), _linear),
    **dict.fromkeys((Op.CONTRACT, Op.CONV, Op.CONV_INPUT, Op.CONV_WEIGHT, Op.SCORES), _bilinear),
    **dict.fromkeys((Op.MAX, Op.MIN), _extremum),
    Op.DIV: _quotient,
    Op.BITCAST: lambda node, pushed: None,
    Op.SCATTER: _combining,
    Op.REDUCE: _reduction,
    Op.RESULT: lambda node, pushed: _RESULT_RULES[node.inputs[0].op](node, pushed),
    Op.CUSTOM: _custom,
}
