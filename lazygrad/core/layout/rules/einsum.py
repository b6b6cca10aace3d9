"""The strides of `einsum`, which PyTorch computes from left to right as batched products of permuted operands."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from lazygrad.core.layout.geometry import Geometry, Strides, dense
from lazygrad.core.layout.rules.common import Result, combined, fresh


def _labels(subscripts: str, rank: int) -> list[Hashable]:
    """The label of each axis: its letter, or under an ellipsis its negative position there."""
    before, _, after = subscripts.partition("...")
    return [*before, *range(len(before) + len(after) - rank, 0), *after]


def _aligned(x: Geometry, labels: list[Hashable], order: list[Hashable]) -> Geometry:
    """An operand with an axis for each label of `order`. A repeated label is a diagonal."""
    own = [label for label in order if label in labels]
    steps = (sum(step for step, other in zip(x.strides, labels, strict=True) if other == label) for label in own)
    x = Geometry(tuple(x.shape[labels.index(label)] for label in own), tuple(steps))
    for axis, label in enumerate(order):
        x = x if label in labels else x.unsqueezed(axis)
    return x


def _summed(x: Geometry, axes: list[int]) -> Geometry:
    return fresh(tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))) if axes else x


class _Product(NamedTuple):
    result: Geometry
    orders: tuple[list[int], list[int]] | None  # in which it takes the axes of each operand, unless it is elementwise


def _product(a: Geometry, b: Geometry, finished: list[int]) -> _Product:
    """One product. `finished` are the axes that neither the result nor a later operand needs."""
    shared = [axis for axis in finished if a.shape[axis] != 1 and b.shape[axis] != 1]
    a, b = (_summed(x, [axis for axis in finished if axis not in shared and x.shape[axis] != 1]) for x in (a, b))
    if not shared:
        return _Product(combined(a, b), None)
    rest = [axis for axis in range(len(a.shape)) if axis not in shared]
    batch = [axis for axis in rest if a.shape[axis] != 1 and b.shape[axis] != 1]
    rows = [axis for axis in rest if a.shape[axis] != 1 and b.shape[axis] == 1]
    columns = [axis for axis in rest if a.shape[axis] == 1]
    if is_swapped := bool(rows and columns and columns[-1] < rows[0]):
        rows, columns = columns, rows
    left, right = [*batch, *rows, *shared, *columns], [*batch, *shared, *columns, *rows]
    shape = tuple(1 if axis in shared else b.shape[axis] if n == 1 else n for axis, n in enumerate(a.shape))
    return _Product(Geometry(shape, dense(shape, left)), (right, left) if is_swapped else (left, right))


class _Plan(NamedTuple):
    labels: list[list[Hashable]]  # of each operand's axes
    order: list[Hashable]  # of the axes in the products
    products: list[_Product]


def einsum(y: Result) -> Strides | None:
    if len(y.tensors) < 2:
        return None
    x = _plan(y).products[-1].result
    return x.reshaped(y.shape) if len(x.shape) > len(y.shape) else x.strides


def gradient_order(y: Result, place: int) -> list[int] | None:
    """The order of the axes in an operand's gradient, which is that in which its product has taken them."""
    if len(y.tensors) < 2:
        return None
    labels, order, products = _plan(y)
    own, orders = labels[place], products[max(place - 1, 0)].orders
    if orders is None or len(set(own)) < len(own):
        return None
    return [own.index(order[axis]) for axis in orders[place > 0] if order[axis] in own]


def sums_an_axis_alone(equation: str) -> bool:
    """Whether an axis of one of several operands is summed by itself, which expands that operand's gradient."""
    left, arrow, right = equation.replace(" ", "").replace("...", ".").partition("->")
    return bool(arrow) and "," in left and any(c not in right and left.count(c) == 1 for c in left.replace(",", ""))


def _plan(y: Result) -> _Plan:
    left, arrow, right = y.static["equation"].replace(" ", "").partition("->")
    labels = [_labels(subscripts, len(x.shape)) for subscripts, x in zip(left.split(","), y.tensors, strict=True)]
    right = right if arrow else "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    kept = _labels(right, len(y.shape))
    others = {label for own in labels for label in own} - set(kept)
    order = [*kept, *sorted(others, key=lambda label: (isinstance(label, str), label))]
    x, *rest = (_aligned(operand, own, order) for operand, own in zip(y.tensors, labels, strict=True))
    products = []
    while rest:
        other, *rest = rest
        summed = range(len(kept), len(order))
        products.append(_product(x, other, [axis for axis in summed if all(later.shape[axis] == 1 for later in rest)]))
        x = products[-1].result
    return _Plan(labels, order, products)
