"""The history of recovered attention. It skips the plain calls' nodes, unless the program could tell."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import ref

from lazygrad.core.aliasing.view_chain import ViewChain
from lazygrad.core.base import Edge, Storage, Tensor, mode, wrap
from lazygrad.core.gradients.history import UNWATCHED, GradNode, Node, Saved, apply, was_shared_since
from lazygrad.core.layout.unknown import forget_strides
from lazygrad.core.sharing.saved_values import has_changed
from lazygrad.engine.memory.recompute import Recomputation
from lazygrad.engine.plans.key import Step
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.graph.dtypes import Number
from lazygrad.ops.attention.chain import Chain, is_intact
from lazygrad.weak import WeakKeys


class _Bypassed:
    """A weak record of a skipped node. Holding the node would hold the scores that it saved, and so compute them."""

    def __init__(self, node: GradNode) -> None:
        self.node, self.serial = ref(node), node.serial
        self.hooks = node.hooks = node.hooks or {0: {}}  # shared, so that later hooks show here

    def is_watched(self, targets: Container[Any]) -> bool:
        node = self.node()
        return bool(self.hooks[0]) or (node is not None and ((node, 0) in targets or not is_intact(node)))

    def revive(self, replacement: GradNode) -> GradNode:
        """The node if the program still holds it, or else the replacement in its place."""
        node = self.node()
        if node is None:
            node, self.node = replacement, ref(replacement)
            node.serial, node.hooks = self.serial, self.hooks
        return node


_bypassed: WeakKeys[GradNode, _Bypassed] = WeakKeys()  # two products may share their weights


class _PlainCall(NamedTuple):
    step: Step[TracedOp]
    numbers: tuple[Number, ...]
    history: _Bypassed | None
    saved: dict[int, tuple[Lazy, Storage, int]]  # those leaves that its node saved, with their version counters
    chains: Mapping[int, ViewChain]  # of those that are views


def _plain_call(step: Step[TracedOp], value: Lazy, node: GradNode | None) -> _PlainCall:
    if node is None:
        return _PlainCall(step, value.numbers, None, {}, {})
    history = _bypassed.get(node) or _bypassed.setdefault(node, _Bypassed(node))
    saved = {i: x for i, x in (node.saved or {}).items() if i < len(step.operands) and step.operands[i] < 0}
    return _PlainCall(step, value.numbers, history, saved, node.chains)


class AttentionGrad(Node):
    """The node of recovered attention. It passes its gradient to the attention call, or to the plain product.

    Gradients add up, so those that reach the scores or the weights from elsewhere can take the plain nodes anyway.
    """

    is_bypass = True

    def __init__(self, attention: Edge, chain: Chain) -> None:
        super().__init__([attention], [chain.values[-1].spec])
        self.leaves = chain.leaves
        self.plain = list(map(_plain_call, chain.steps, chain.values, chain.nodes))

    def name(self) -> str:
        return "attention_grad"

    def pull(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        return gradients

    def release(self) -> None:
        self.leaves, self.plain = [], []

    def saved_values(self) -> list[Saved]:
        leaves = [(value, UNWATCHED, 0) for value, _ in self.leaves]
        return leaves + [x for call in self.plain for x in call.saved.values()]

    def replace_saved(self, saved: Sequence[Saved]) -> None:
        entries = iter(saved)
        self.leaves = [(next(entries)[0], edge) for _, edge in self.leaves]
        for call in self.plain:
            call.saved.update({i: next(entries) for i in call.saved})

    def choose_route(self, targets: Container[Any]) -> None:
        """Go back to the plain calls if the program could tell the difference.

        It could if a skipped call has a hook or is a target, if this pass creates a graph for a later one, or if a
        saved tensor was written to, which must raise.
        """
        for call in self.plain:
            is_stale = any(self._has_changed(*saved, call.chains.get(i, ())) for i, saved in call.saved.items())
            if mode.grad or is_stale or (call.history and call.history.is_watched(targets)):
                return self._record_plain_calls()

    def _has_changed(self, value: Lazy, storage: Storage, version: int, chain: ViewChain) -> bool:
        if storage.version != version:
            return True
        return was_shared_since(self, storage) and not self.is_rematerialized and has_changed(value, storage, chain)

    def _record_plain_calls(self) -> None:
        again = Recomputation()  # inside a checkpoint, the saved values have to be recomputed
        self.replace_saved([(again.value(x), storage, version) for x, storage, version in self.saved_values()])
        leaves = [forget_strides(wrap(value, edge)) for value, edge in self.leaves]  # type: ignore[arg-type]
        results: list[Any] = []
        enabled = mode.grad
        try:
            for step, numbers, history, saved, chains in self.plain:
                mode.grad = history is not None
                results += apply(step.action, [results[i] if i >= 0 else leaves[~i] for i in step.operands], numbers)
                if history is not None:
                    node = results[-1]._result_of[0]
                    node.saved.update(saved)
                    node.chains = {i: chains.get(i, ()) for i in saved}
                    results[-1]._result_of = (history.revive(node), 0)
        finally:
            mode.grad = enabled
        self.edges, self.leaves, self.plain = [results[-1]._result_of], [], []
