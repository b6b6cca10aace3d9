"""Small calls and questions that all levels use."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from lazygrad.core.aliasing.view_chain import Link, ViewStep
from lazygrad.core.aliasing.views import View, view
from lazygrad.core.base import Tensor, mode, wrap
from lazygrad.core.composite import composite
from lazygrad.core.layout.geometry import is_dense
from lazygrad.core.layout.strides import laid_like, laid_out
from lazygrad.core.layout.unknown import guessed, is_unknown
from lazygrad.engine.record.spec import Spec
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.graph.value import Value


def _identity(x: Value) -> Value:
    return x


_renew = composite(_identity)
same_view = view(_identity)
primal = View(_identity, "primal")  # the innermost forward level gives it no tangent
tie = View(_identity, "tie")  # see `ties`


class _Detach(View):
    """No level gives its result a derivative."""

    def _trace(self, kinds: Sequence[Any], static: dict[str, Any]) -> TracedOp:
        traced_op = super()._trace(kinds, static)
        traced_op.floating = []
        return traced_op


detach = _Detach(_identity, "detach")


def renewed(x: Tensor) -> Tensor:
    """The same elements, strides and derivatives as a new value, to which a level may give a part of its own."""
    return laid_like(_renew(x), x)


def with_strides(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    """`x`, which is new and has no views, with strides that may leave gaps. Unknown ones stay so."""
    laid_out(x, guessed(strides) if is_unknown(x) else strides)
    if x._storage.strides is not None and not is_dense(x._spec.shape, strides):
        value = x._value()  # A copy takes a storage's strides as they are, but closes the gaps of a view's.
        x._chain, x._viewed = Link((), *step_of(same_view, x._spec)), (value, value)
    return x


def with_gaps_of(model: Tensor, x: Tensor) -> Tensor:
    """`x`, which is new, with the gaps that a batch leaves in `model`. They decide what `contiguous` copies."""
    for level in mode.levels:
        if level.interleaved and model._storage in level.interleaved:
            level.keep_gaps(model, x)
    return x


def step_of(identity: View, spec: Spec) -> ViewStep:
    """A view of the whole, for a chain. It records no call, since the level of a batched value may be off the stack."""
    if (traced_op := identity.traced_ops.get((spec,))) is None:
        traced_op = identity.traced_ops.put((spec,), identity._trace([spec], {}))
    return traced_op, ()


def viewed(x: Tensor, path: Iterable[ViewStep]) -> Tensor:
    """The view of `x` that the steps lead to. With history off it is detached, unlike a program's view."""
    for traced_op, numbers in path:
        x = same_view.finish(traced_op, [x], numbers)
        if not mode.grad:
            x._wants_gradient, x._cut_from = False, None
    return x


def snapshot(x: Tensor) -> Tensor:
    """The value and history of `x` now, in a storage of their own."""
    return laid_like(wrap(x._value(), x._edge()), x)  # type: ignore[arg-type]


def has_history(x: Tensor, levels: Sequence[Any]) -> bool:
    """Whether it, or anything that the levels keep for it, requires a gradient."""
    return x._edge() is not None or (bool(levels) and any(has_history(y, levels[:-1]) for y in levels[-1].parts(x)))


def has_tangent(x: Tensor, levels: Sequence[Any]) -> bool:
    if not levels:
        return False
    *below, level = levels
    return (level.has_tangents and level.owns(x._value())) or any(has_tangent(y, below) for y in level.parts(x))
