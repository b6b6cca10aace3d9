"""Batching of a graph: from a formula for one item, the formula for many, which lie along a new first axis.

A rule takes a node, the size of the batch, and the node's new operands. Some of them are batched, and so have one more
axis than the node's own. It gives the batched node. Work that depends on no batched value is still done once.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from lazygrad.autodiff.rules import CONVOLUTION_ROLES
from lazygrad.graph import build, heavy
from lazygrad.graph.graph import reachable
from lazygrad.graph.ops import COMPLEX_VIEWS, ELEMENTWISE, Op
from lazygrad.graph.value import Value, placeholder


class Batch(NamedTuple):
    size: int
    draws_differ: bool  # whether each item gets random numbers of its own


def batched(results: Sequence[Value], given: Mapping[Value, Value], batch: Batch) -> list[Value]:
    """A copy of the results with `given` in place of some nodes. Those with one more axis than theirs are batched."""
    copies = dict(given)
    varying = {x for x, new in given.items() if new.ndim > x.ndim}
    for node in reachable(results, given):
        if node in given:
            continue
        inputs = [copies[x] for x in node.inputs]
        if varying.isdisjoint(node.inputs) and not (node.op is Op.RANDOM and batch.draws_differ):
            copies[node] = node if node.op is Op.INPUT else node.with_inputs(inputs)
        elif node.op in RULES:
            copies[node] = RULES[node.op](node, batch, *inputs)
            varying.add(node)
        else:
            raise NotImplementedError(f"vmap: there is no batching rule for {node.op}")
    return [copies[x] for x in results]


def _all_batched(node: Value, batch: Batch, inputs: Sequence[Value]) -> list[Value]:
    return [new.broadcast_to((batch.size, *old.shape)) for old, new in zip(node.inputs, inputs, strict=False)]


def _like(node: Value, batch: Batch, inputs: Sequence[Value], *attrs: object) -> Value:
    """The same primitive, with a batched result."""
    return Value(node.op, inputs, attrs or node.attrs, (batch.size, *node.shape), node.dtype)


def _shifted(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in axes)


def _same(node: Value, batch: Batch, *inputs: Value) -> Value:
    """For a primitive that treats leading axes as a batch already."""
    return _like(node, batch, _all_batched(node, batch, inputs))


def _padded(x: Value, ndim: int) -> Value:
    """A batched value with ones after its first axis, so that its items broadcast against `ndim` axes."""
    return x if x.ndim > ndim else build.reshape(x, (x.shape[0], *(1,) * (ndim + 1 - x.ndim), *x.shape[1:]))


def _along_axis(node: Value, batch: Batch, *inputs: Value) -> Value:
    axis, *rest = node.attrs
    return _like(node, batch, inputs, axis + 1, *rest)


def _check_shared(*starts: Value) -> None:
    if any(start.ndim for start in starts):
        raise NotImplementedError("vmap: a slice cannot start at another place for each item")


def _slice(node: Value, batch: Batch, x: Value, start: Value) -> Value:
    _check_shared(start)
    return _along_axis(node, batch, x, start)


def _update(node: Value, batch: Batch, base: Value, value: Value, *starts: Value) -> Value:
    _check_shared(*starts)
    (base, value), steps = _all_batched(node, batch, (base, value)), node.attrs[0]
    return build.update(base, value, (0, *starts), (1, *steps))


def _gather(node: Value, batch: Batch, x: Value, *at: Value) -> Value:
    shape = (batch.size, *node.shape)
    item = [build.positions(shape, 0)] if x.ndim > len(at) else []
    return build.gather(x, [c.broadcast_to(shape) for c in (*item, *at)])


def _scatter(node: Value, batch: Batch, *inputs: Value) -> Value:
    base, value, *at = _all_batched(node, batch, inputs)
    return build.scatter(base, [build.positions(value.shape, 0), *at], value, node.attrs[0])


def _contract(node: Value, batch: Batch, a: Value, b: Value) -> Value:
    left, right, result, tf32 = node.attrs
    left, right = (("item", *labels) if x.ndim > len(labels) else labels for x, labels in ((a, left), (b, right)))
    return heavy.contract(a, left, b, right, ("item", *result), tf32)


# The axis of each role that a batch joins, by the roles that have one. It stands there inside each group of channels,
# unless that is the images' own batch. A batch that all three have makes groups of its own.
_JOINED_AXES: dict[frozenset[str], dict[str, int]] = {
    frozenset(axes): axes
    for axes in (
        {"image": 0, "output": 0},
        {"weight": 0, "output": 1},
        {"image": 1, "weight": 1},
        {"image": 1, "weight": 0, "output": 1},
    )
}


def _convolution(node: Value, batch: Batch, *inputs: Value) -> Value:
    """One larger convolution. See `_JOINED_AXES`."""
    if not batch.size:
        return build.full((0, *node.shape), 0, node.dtype)
    (geometry,), (*roles, made) = node.attrs, CONVOLUTION_ROLES[node.op]
    axes = _JOINED_AXES[frozenset([made, *(r for r, x in zip(roles, inputs, strict=True) if x.ndim > node.ndim)])]

    def parts(role: str, shape: Sequence[int]) -> tuple[int, ...]:
        """An item's shape, with the batch's place marked by the axis that follows the groups."""
        has_groups = len(axes) == 2 and (axes[role] == 0) == (role == "weight")
        groups = geometry.groups if has_groups else 1
        return build.replaced(tuple(shape), axes[role], groups, shape[axes[role]] // groups)

    def joined_shape(role: str, shape: Sequence[int]) -> tuple[int, ...]:
        return build.replaced(tuple(shape), axes[role], batch.size * shape[axes[role]])

    def joined(role: str, x: Value) -> Value:
        split = build.reshape(x, (batch.size, *parts(role, x.shape[1:])))
        return build.reshape(build.move_axis(split, 0, axes[role] + 1), joined_shape(role, x.shape[1:]))

    a, b = (joined(role, x) if role in axes else x for role, x in zip(roles, inputs, strict=True))
    larger = geometry._replace(groups=geometry.groups * batch.size) if len(axes) == 3 else geometry
    result = heavy.convolution(node.op, a, b, larger, joined_shape(made, node.shape))
    place, split = axes[made] + 1, parts(made, node.shape)
    result = build.reshape(result, (*split[:place], batch.size, *split[place:]))
    return build.reshape(build.move_axis(result, place, 0), (batch.size, *node.shape))


def _routine(node: Value, batch: Batch, *inputs: Value) -> Value:
    routine, batch_axes = node.attrs
    return _like(node, batch, _all_batched(node, batch, inputs), routine, batch_axes + 1)


def _copy(node: Value, batch: Batch, x: Value) -> Value:
    (order,) = node.attrs
    return build.stored_anyhow(x) if order is None else build.stored(x, (0, *_shifted(order)))


def _custom(node: Value, batch: Batch, result: Value, *operands: Value) -> Value:
    """The rule is traced for one item and then batched. `gradients` sums what it gives an operand that is shared."""
    (rule, tangent), originals = node.attrs, node.inputs[1:]

    def batched_rule(g: Value, y: Value, *operands: Value) -> list[Value | None]:
        seed = placeholder(node.shape, g.dtype)
        pairs = zip(rule(seed, node, *originals), originals, strict=False)
        parts = [None if part is None else build.sum_to(part, x.shape) for part, x in pairs]
        given = dict(zip((seed, node, *originals), (g, y, *operands), strict=True))
        found = iter(batched([x for x in parts if x is not None], given, batch))
        return [None if x is None else next(found).broadcast_to((batch.size, *x.shape)) for x in parts]

    result = result.broadcast_to((batch.size, *node.shape))
    return build.with_gradient(result, batched_rule, *operands, tangent=tangent)


RULES: dict[Op, Callable[..., Value]] = {
    Op.RANDOM: lambda node, batch, key: _like(node, batch, [key]),
    Op.RESULT: lambda node, batch, whole: _like(node, batch, [whole]),
    Op.WINDOW: _along_axis,
    Op.UNWINDOW: _along_axis,
    Op.BROADCAST: lambda node, batch, x: _padded(x, node.ndim).broadcast_to((batch.size, *node.shape)),
    Op.PERMUTE: lambda node, batch, x: build.permute(x, (0, *_shifted(node.attrs[0]))),
    Op.FLIP: lambda node, batch, x: build.flip(x, _shifted(node.attrs[0])),
    Op.REDUCE: lambda node, batch, x: _like(node, batch, [x], node.attrs[0], _shifted(node.attrs[1])),
    Op.ATTENTION: lambda node, batch, *inputs: node.with_inputs(_all_batched(node, batch, inputs)),
    Op.ROUTINE: _routine,
    Op.SLICE: _slice,
    Op.UPDATE: _update,
    Op.GATHER: _gather,
    Op.SCATTER: _scatter,
    Op.CONTRACT: _contract,
    Op.COPY: _copy,
    Op.CUSTOM: _custom,
}
RULES |= dict.fromkeys((*ELEMENTWISE, *COMPLEX_VIEWS, Op.COMPLEX, Op.RESHAPE, Op.DIAGONAL, Op.SCORES), _same)
RULES |= dict.fromkeys(CONVOLUTION_ROLES, _convolution)
