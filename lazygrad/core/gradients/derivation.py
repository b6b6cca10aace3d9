"""Derives the gradient of a traced operation, which is a traced operation too."""

from __future__ import annotations

import sys

from lazygrad.autodiff.reverse import gradient_graph
from lazygrad.engine.record.general_op import Example, GeneralOp, Traced
from lazygrad.engine.record.traced_op import Gradient, TracedOp
from lazygrad.graph.graph import Graph, reachable
from lazygrad.graph.ops import Op


def derive(forward: TracedOp, needs: int, given: tuple[int, ...] | None) -> Gradient:
    """The gradient for the operands that need one. `given` lists the results that have gradients; None means all.

    That of a general operation is derived once, for all its sizes.
    """
    key, instance, outline = needs if given is None else (needs, given), forward.instance, _Outline(forward)
    general = None if instance is None else instance.general.derived.get(key)
    if instance is not None and general is not None:
        known = forward.known_graph

        def retrace() -> Graph:
            return outline.derived(known or instance.general.graph_of(instance), needs, given).graph

        if (resized := general.instance(instance.sizes, retrace)) is not None:
            return forward.gradients.setdefault(key, _gradient(forward, resized, needs, *general.facts))
    graph, facts = outline.derived(forward.graph, needs, given)
    wanted, saved = facts
    traced_op = TracedOp(f"{forward.name}_grad", graph, forward.device, forward.changing, len(wanted) == 1)
    if instance is not None and key not in (source := instance.general).derived:
        example = Example(instance.sizes, traced_op, facts)
        source.derived[key] = GeneralOp.checked(
            source.arithmetic, lambda: outline.derived(source.graph, needs, given), [example]
        )
    return forward.gradients.setdefault(key, _gradient(forward, traced_op, needs, wanted, saved))


def _gradient(
    forward: TracedOp, traced_op: TracedOp, needs: int, wanted: tuple[int, ...], saved: tuple[int, ...]
) -> Gradient:
    only_copies = forward.single and not saved and traced_op.structure.ops <= {Op.INPUT, Op.BROADCAST}
    is_identity = only_copies and {*traced_op.specs} == {*forward.specs}
    return Gradient(traced_op, needs, wanted, saved, is_identity, sys.intern(f"{wanted}{saved}{is_identity}"))


class _Outline:
    """What the derivation needs to know of an operation, besides its graph.

    A gradient keeps this in place of the operation, which refers to the gradient, so that there is no cycle.
    """

    def __init__(self, forward: TracedOp) -> None:
        self.arity, self.floating = forward.arity, forward.floating

    def derived(self, forward: Graph, needs: int, given: tuple[int, ...] | None) -> Traced:
        """The gradient's graph. Its facts are the `wanted` and `saved` of a `Gradient`."""
        wanted = tuple(i for i in range(self.arity) if needs >> (self.arity - 1 - i) & 1)
        if given is not None:  # so a norm's mean gives its bias None, as the gradient of `a * b` for `b` does `b`
            read = set(reachable(forward.outputs[i] for i in given))
            wanted = tuple(i for i in wanted if forward.inputs[i] in read) or wanted
        whole = gradient_graph(forward, wanted, self.floating if given is None else given)
        operands, results = len(forward.inputs), len(forward.outputs)
        candidates = whole.inputs[: self.arity] + whole.inputs[operands : operands + results]
        used = set(whole.nodes)
        saved = tuple(i for i, x in enumerate(candidates) if x in used)
        numbers = whole.inputs[self.arity : operands]
        graph = Graph((*(candidates[i] for i in saved), *whole.inputs[operands + results :], *numbers), whole.outputs)
        return Traced(graph, (wanted, saved))
