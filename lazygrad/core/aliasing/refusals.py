"""Writes that depend on a deferred check. If the check fails, the device keeps the old values."""

from __future__ import annotations

from lazygrad.core import deferred_checks
from lazygrad.core.base import wrap
from lazygrad.core.composite import composite
from lazygrad.engine.flush.executor import walking
from lazygrad.engine.record import checks
from lazygrad.engine.record.checks import Checks
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.traced_op import TracedOp, derived
from lazygrad.engine.recorder import record
from lazygrad.graph import build, dtypes
from lazygrad.graph.graph import Graph
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, placeholder, where


@composite
def _unless_failed(flag: Value, new: Value, old: Value) -> Value:
    return where(flag.eq(0), new, old)


@composite
def _zero_if_failed(flag: Value, x: Value) -> Value:
    return where(flag.eq(0), x, build.full((), 0, x.dtype))


def refusable(new: Lazy, old: Lazy, is_state: bool, also: Checks = None) -> Lazy:
    """`new`, or `old` if a check fails. State then stays readable, and others raise until the error is seen."""
    open_checks = checks.union(gained_checks(new, old), also)
    if (flag := deferred_checks.flag_of(open_checks)) is None:
        return new
    result = _in_few_places(new, old, flag._value()) or _unless_failed(flag, wrap(new), wrap(old))._value()
    mark(result, _outlasting(old, new), open_checks, is_state)
    return result


def _outlasting(old: Lazy, new: Lazy) -> Checks:
    """The old value's checks, without the marks of refused writes that the new value does not depend on."""
    return frozenset([x for x in old.checks or () if x is x.check or x in (new.checks or ())]) or None


def gained_checks(new: Lazy, old: Lazy) -> Checks:
    """The checks that can still raise, and that only the new value depends on."""
    return checks.pruned(new.checks - old.checks if new.checks and old.checks else new.checks)


def mark(result: Lazy, kept: Checks, open_checks: Checks, is_state: bool) -> None:
    """Set the checks of a result that keeps the old values if one of the open checks fails. `kept` are theirs."""
    marks = None if is_state else frozenset([x.refusal for x in checks.oldest_first(open_checks)])
    result.checks = checks.union(kept, marks or None)


def withdrawn(gradient: Lazy) -> Lazy | None:
    """A gradient that later ones can be added to: if a check fails, it counts as a refused write to zeros.

    None if the program has caught such an error already, since PyTorch would then have made no gradient.
    """
    open_checks = checks.oldest_first(frozenset(x for x in gradient.checks or () if x is x.check))
    if not open_checks:
        return gradient
    if any(x.is_seen for x in open_checks):
        return None
    flag = 1 if any(x.failure for x in open_checks) else deferred_checks.flag_of(frozenset(open_checks))
    if flag is None:  # another thread has seen them pass
        return gradient
    result = _zero_if_failed(flag, wrap(gradient))._value()
    result.checks = frozenset(x.refusal for x in checks.oldest_first(gradient.checks))
    return result


@walking
def _in_few_places(new: Lazy, old: Lazy, flag: Lazy) -> Lazy | None:
    """A scatter into `old` again, with the choice made for each element that it writes, so that it stays in place."""
    while new.is_call and new.traced_op.is_identity:
        new = new.inputs[0]
    traced_op, operands, numbers = new.action, new.inputs, new.numbers
    if not (isinstance(traced_op, TracedOp) and operands and operands[0] is old):
        return None
    guarded = _refusable_scatter(traced_op)
    return None if guarded is None else record(guarded, (*operands, flag), numbers, new.site)[0]


def _without_reshapes(x: Value) -> Value:
    while x.op is Op.RESHAPE:
        x = x.inputs[0]
    return x


def _neutral(combine: Op, dtype: dtypes.DType) -> dtypes.Number:
    """The operand with which `combine` changes no bit. For a sum that is -0.0, since -0.0 + 0.0 is 0.0."""
    return -0.0 if combine is Op.ADD and dtype.is_floating_point else build.identity(combine, dtype)


@derived
def _refusable_scatter(traced_op: TracedOp) -> TracedOp | None:
    """The same call with a flag after its tensors. None unless it is one scatter into its first operand."""
    body, flag = traced_op.body, placeholder((), dtypes.int32)
    scatter = _without_reshapes(body.outputs[0])
    if scatter.op is not Op.SCATTER or _without_reshapes(scatter.inputs[0]) is not body.inputs[0]:
        return None
    (base, values, *coordinates), (combine,) = scatter.inputs, scatter.attrs
    idle = (
        build.gather(base, coordinates)
        if combine is None
        else build.full((), _neutral(combine, base.dtype), base.dtype)
    )
    guarded = scatter.with_inputs([base, where(flag.eq(0), values, idle), *coordinates])
    inputs = (*body.inputs[: traced_op.arity], flag, *body.inputs[traced_op.arity :])
    graph = Graph(inputs, (build.reshape(guarded, body.outputs[0].shape),))
    return TracedOp(traced_op.name, graph, traced_op.device, traced_op.changing, True)
