"""Collects the pending calls between two products, by walking values and their gradient history side by side."""

from __future__ import annotations

from lazygrad.core.base import Edge
from lazygrad.core.gradients.history import GradNode
from lazygrad.engine.plans.key import Step
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.traced_op import Role, TracedOp, derived
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value
from lazygrad.ops.creation import zeros

MAX_CALLS = 64  # in a chain
MAX_CALLS_ON_WEIGHTS = 8  # every product looks this far back for a softmax


@derived
def role_of(traced_op: TracedOp) -> Role:
    if traced_op.structure.is_pointwise:
        return Role.POINTWISE
    if traced_op.role is Role.PRODUCT and sum(x.op is Op.CONTRACT for x in traced_op.structure.nodes) != 1:
        return Role.OTHER  # such as an einsum of three operands
    return traced_op.role


@derived
def _is_just(traced_op: TracedOp, op: Op, *attrs: object) -> bool:
    """Whether its first result is that one primitive of its inputs, in their order, apart from casts and reshapes."""

    def bare(x: Value) -> Value:
        return bare(x.inputs[0]) if x.op in (Op.CAST, Op.BROADCAST, Op.RESHAPE) else x

    node, inputs = bare(traced_op.body.outputs[0]), traced_op.body.inputs
    return node.op is op and node.attrs == attrs and [id(bare(x)) for x in node.inputs] == list(map(id, inputs))


def follows_softmax(value: Lazy) -> bool:
    """Whether a softmax is a few pointwise calls behind the value. This spares ordinary products the whole walk."""
    found = [value]
    for x in found:
        if type(x.action) is TracedOp:
            role = role_of(x.traced_op)
            if role is Role.SOFTMAX:
                return True
            if (role is Role.POINTWISE or role is Role.DROPOUT) and len(found) <= 2 * MAX_CALLS_ON_WEIGHTS:
                found += x.inputs
    return False


class Chain:
    """The calls from the scores to the last product, as steps in order. Any other value that they read is a leaf.

    A value that is used both with and without its history, as after `detach`, is a step for each.
    """

    def __init__(self, product: Lazy, node: GradNode | None, weights: int, scores: Lazy | None = None) -> None:
        self.steps: list[Step[TracedOp]] = []
        self.values: list[Lazy] = []  # of each step
        self.nodes: list[GradNode | None] = []  # of each step that has a history
        self.leaves: list[tuple[Lazy, Edge]] = []
        self.scores = scores  # unless given, the first product under the softmax
        self._matrix = product.inputs[weights].spec.shape[-2:]
        self._places: dict[tuple[Lazy, GradNode | None], int] = {}
        self._budget = MAX_CALLS
        operands = [
            self._visit(x, edge, in_logits=False) if position == weights else self._leaf(x, edge)
            for position, (x, edge) in enumerate(_operands(product, node))
        ]
        self._step(product, node, operands)

    def _visit(self, value: Lazy, edge: Edge, in_logits: bool, feeds_softmax: bool = False) -> int:
        node = edge[0] if type(edge) is tuple and type(edge[0]) is GradNode else None
        if type(value.action) is not TracedOp or not (edge is None or (node and _describes(node, value))):
            return self._leaf(value, edge)
        if (value, node) in self._places:
            return self._places[value, node]
        role = role_of(value.traced_op)
        if not self._takes(value, role, in_logits):
            return self._leaf(value, edge)
        self._budget -= 1
        if role is Role.PRODUCT:
            self.scores = value
            operands = [self._leaf(x, to) for x, to in _operands(value, node)]
        elif feeds_softmax and _subtracts_peak(value, node):
            # The softmax is the same without the peak. Other readers would differ, so they do not share this step.
            logits, (peak, _) = _operands(value, node)
            return self._step(value, node, [self._visit(*logits, in_logits), self._leaf(_zeros_like(peak), None)])
        else:
            is_softmax = role is Role.SOFTMAX
            operands = [self._visit(x, to, in_logits or is_softmax, is_softmax) for x, to in _operands(value, node)]
        self._places[value, node] = place = self._step(value, node, operands)
        return place

    def _takes(self, value: Lazy, role: Role, in_logits: bool) -> bool:
        """Whether a call becomes a step. Masks and biases do, so that the gradient recomputes them and saves none."""
        if not self._budget:
            return False
        if value.spec.shape[-2:] != self._matrix:
            return role is Role.POINTWISE and not value.spec.dtype.is_floating_point
        if role is Role.PRODUCT:
            return in_logits and self.scores in (None, value)
        return not in_logits if role is Role.SOFTMAX else role is not Role.OTHER

    def _leaf(self, value: Lazy, edge: Edge) -> int:
        self.leaves.append((value, edge))
        return -len(self.leaves)

    def _step(self, value: Lazy, node: GradNode | None, operands: list[int]) -> int:
        self.steps.append(Step(value.traced_op, tuple(operands)))
        self.values.append(value)
        self.nodes.append(node)
        return len(self.steps) - 1

    def hides_scores(self) -> bool:
        """Whether the chain has scores, and no leaf is computed from them.

        Such a leaf, like a top-k threshold, needs the scores stored, and may be compared with them bit for bit.
        """
        if self.scores is None or self.scores not in self.values:
            return False
        first = self.scores.serial
        later = {x for x, _ in self.leaves if x.serial >= first}
        stack = list(later)
        while stack:
            fresh = {x for x in stack.pop().inputs if x.serial >= first} - later
            later |= fresh
            stack += fresh
        return self.scores not in later


def collect(product: Lazy, node: GradNode | None, weights: int) -> Chain:
    """The chain behind operand `weights`. A shared bias may be a product too, so the scores are one of full size."""
    chain = Chain(product, node, weights)
    shape = product.inputs[weights].spec.shape
    if chain.scores is not None and chain.scores.spec.shape.numel() < shape.numel():
        for x, _ in chain.leaves:
            if x.spec.shape == shape and x.is_call and role_of(x.traced_op) is Role.PRODUCT:
                return Chain(product, node, weights, x)
    return chain


def _operands(value: Lazy, node: GradNode | None) -> list[tuple[Lazy, Edge]]:
    return [(x, None) for x in value.inputs] if node is None else list(zip(value.inputs, node.edges, strict=True))


def _subtracts_peak(value: Lazy, node: GradNode | None) -> bool:
    """Whether it is `x - x.amax(-1, keepdim=True).detach()`, or that with `max`."""
    if value.numbers or not _is_just(value.traced_op, Op.SUB) or (node is not None and node.edges[1] is not None):
        return False
    x, peak = value.inputs
    call = peak.inputs[0] if peak.action == 0 else peak
    is_maximum = call.is_call and _is_just(call.traced_op, Op.REDUCE, Op.MAX, (len(x.spec.shape) - 1,))
    return is_maximum and call.inputs == (x,) and peak.spec.shape == (*x.spec.shape[:-1], 1)


def _zeros_like(value: Lazy) -> Lazy:
    return zeros(value.spec.shape, dtype=value.spec.dtype, device=value.spec.device)._value()


def is_intact(node: GradNode) -> bool:
    """Whether the values that the node saved have been neither freed nor written to."""
    return node.saved is not None and all(storage.version == version for _, storage, version in node.saved.values())


def _describes(node: GradNode, value: Lazy) -> bool:
    """Whether the node is the history of this very call. After a write under `no_grad`, for one, it is not."""
    if node.traced_op is not value.action or node.numbers != value.numbers or not is_intact(node):
        return False
    given = (*value.inputs, value)
    return all(saved[0] is given[position] for position, saved in (node.saved or {}).items())
