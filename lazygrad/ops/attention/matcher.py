"""Matrix products, which look back for a softmax and then record one attention call instead."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazygrad.core.base import Tensor, mode, wrap
from lazygrad.core.composite import Composite
from lazygrad.core.gradients.history import apply
from lazygrad.engine.flush.executor import walking
from lazygrad.engine.plans.key import Step
from lazygrad.engine.record.spec import Spec
from lazygrad.engine.record.traced_op import Role, TracedOp, derived
from lazygrad.ops.attention.chain import collect, follows_softmax
from lazygrad.ops.attention.formula import FusedAttention, build_attention
from lazygrad.ops.attention.gradient import AttentionGrad


class Product(Composite):
    """A composite that may be the last step of attention."""

    role = Role.PRODUCT

    def finish(self, traced_op: TracedOp, tensors: Sequence[Any], numbers: tuple[Any, ...]) -> Tensor:
        (result,) = apply(traced_op, tensors, numbers)
        if mode.levels:  # attention would bypass the tangents and batches that transforms keep for the plain calls
            return result
        for position, operand in enumerate(result._storage.value.inputs):
            if operand.buffer is None and follows_softmax(operand) and _recover(result, position):
                break
        return result


@walking
def _recover(result: Any, weights: int) -> bool:
    """Give a product the value and the history of one attention call, if that operand is attention's weights."""
    if result._storage.value.buffer is not None:
        return False  # a signal handler has just computed it
    if mode.observer is not None:
        return False  # anomaly mode names the very call that made a NaN
    if mode.saved_hooks is not None:
        return False  # the gradient must read what they unpack
    chain = collect(result._storage.value, result._result_of and result._result_of[0], weights)
    if not chain.hides_scores():
        return False
    specs = tuple([value.spec for value, _ in chain.leaves])
    fused = _fused(chain.steps[-1].action, tuple(chain.steps), specs)
    if fused is None:
        return False
    # These tensors are private, so no write to an operand or to the result is an error that PyTorch would not raise.
    leaves = [wrap(value, edge) for value, edge in chain.leaves]  # type: ignore[arg-type]
    numbers = tuple([number for value in chain.values for number in value.numbers])
    output: Any = apply(fused.attention, leaves, numbers)[0]
    if fused.arrange is not None:
        (output,) = apply(fused.arrange, [output], ())
    if result._result_of is not None:
        result._result_of = (AttentionGrad(output._result_of, chain), 0)
    result._storage.value = output._value()
    return True


@derived
def _fused(product: TracedOp, steps: tuple[Step[TracedOp], ...], leaves: tuple[Spec, ...]) -> FusedAttention | None:
    return build_attention(steps, leaves)
