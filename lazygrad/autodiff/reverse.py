"""Reverse-mode differentiation of a graph."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence

from lazygrad.autodiff import rules
from lazygrad.graph import build
from lazygrad.graph.complex import conj
from lazygrad.graph.graph import Graph, reachable, rewrite
from lazygrad.graph.ops import HEAVY, TRANSCENDENTAL, Op
from lazygrad.graph.routines.base import routine_call, routine_results
from lazygrad.graph.value import Value, placeholder


def gradients(
    seeds: Sequence[tuple[Value, Value]], wanted: Sequence[Value], constants: Container[Value] = ()
) -> list[Value]:
    """The gradient of each wanted node, given pairs of a result and its gradient. It looks behind no constant."""
    nodes = reachable((result for result, _ in seeds), constants)
    active = set(wanted)
    for node in nodes:
        if node.dtype.is_inexact and not active.isdisjoint(node.inputs):
            active.add(node)
    found: dict[Value, Value] = {}

    def add(x: Value, g: Value | None) -> None:
        if g is not None and x in active:
            g = build.sum_to(g, x.shape).to(x.dtype)
            found[x] = found[x] + g if x in found else g

    for result, g in seeds:
        add(result, g)
    for node in reversed(nodes):
        if node in found and node.inputs:
            operands, pulled = pull(found[node], node)
            for x, part in zip(operands, pulled, strict=False):
                add(x, part)
    return [found[x] if x in found else build.zeros_like(x) for x in wanted]


def pull(g: Value, node: Value) -> tuple[Sequence[Value], Sequence[Value | None]]:
    """The operands that a node's gradient goes to, and what each gets. For a RESULT they are its source's."""
    if node.op is not Op.RESULT:
        return node.inputs, (_conjugated if node.dtype.is_complex else _plain)(g, node)
    (whole,), (position,) = node.inputs, node.attrs
    return whole.inputs, _RESULT_RULES[whole.op](g, whole, position)


def _plain(g: Value, node: Value) -> Sequence[Value | None]:
    return rules.RULES[node.op](g, node, *node.inputs)


def _conjugated(g: Value, node: Value) -> Sequence[Value | None]:
    """PyTorch's convention: the gradient of a complex value is that of its real part, plus i times that of the other.

    So a holomorphic function multiplies `g` by the conjugate of its derivative.
    """
    if node.op is Op.MUL or node.op in HEAVY:
        return rules.RULES[node.op](g, node, *map(conj, node.inputs))
    has_slope = node.op in _WITH_SLOPE or (node.op in (Op.REDUCE, Op.SCATTER) and node.attrs[0] is Op.MUL)
    return [None if x is None else conj(x) for x in _plain(conj(g), node)] if has_slope else _plain(g, node)


_WITH_SLOPE = TRANSCENDENTAL | {Op.FMA, Op.DIV, Op.SQRT, Op.CUSTOM}


def _routine(g: Value, node: Value, position: int) -> Sequence[Value | None]:
    """The routine's own rule, or else the gradient of its formula."""
    routine, call = routine_call(node)
    if (own := routine.gradient(call, routine_results(node), position, g)) is not None:
        return own
    apart = call.on_placeholders()  # two operands may be one node, or one may be computed from another
    found = gradients([(routine.formula(apart)[position], g)], apart.operands)
    return rewrite(found, {g: g} | dict(zip(apart.operands, call.operands, strict=True)))


_RESULT_RULES: dict[Op, Callable[[Value, Value, int], Sequence[Value | None]]] = {
    Op.ATTENTION: rules.attention,
    Op.ROUTINE: _routine,
}


def gradient_graph(graph: Graph, wanted: Sequence[int], given: Sequence[int]) -> Graph:
    """From the gradients of the `given` outputs, those of the `wanted` inputs.

    The new graph's inputs are the old inputs, the old outputs, and the given gradients. It reads an output rather
    than compute it again. It does compute again what lay between, which a plan merges with the forward pass.
    """
    outputs = [placeholder(x.shape, x.dtype) for x in graph.outputs]
    seeds = [(x, placeholder(x.shape, x.dtype)) for x in (graph.outputs[i] for i in given)]
    found = gradients(seeds, [graph.inputs[i] for i in wanted])
    cut = _same_values(dict(zip(graph.outputs, outputs, strict=True)), found)
    whole = Graph((*graph.inputs, *outputs, *(g for _, g in seeds)), tuple(found))
    return whole if cut.keys().isdisjoint(whole.nodes) else Graph(whole.inputs, tuple(rewrite(found, cut)))


def _same_values(outputs: Mapping[Value, Value], found: Sequence[Value]) -> dict[Value, Value]:
    """Map each output to its stand-in, along with the copies of it that rules made."""
    cut = {node: stand_in for node, stand_in in outputs.items() if node.op is not Op.INPUT}
    results = {(node.inputs, node.attrs): cut[node] for node in cut if node.op is Op.RESULT}
    for node in reachable(found, cut) if results else ():
        if node.op is Op.RESULT and (node.inputs, node.attrs) in results:
            cut[node] = results[node.inputs, node.attrs]
    return cut
