"""The strides of `einsum`, which PyTorch computes from left to right as batched products of permuted operands."""

from __future__ import annotations

from collections.abc import Hashable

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


def _product(a: Geometry, b: Geometry, finished: list[int]) -> Geometry:
    """The geometry of one product. `finished` are the axes that neither the result nor a later operand needs."""
    shared = [axis for axis in finished if a.shape[axis] != 1 and b.shape[axis] != 1]
    a, b = (_summed(x, [axis for axis in finished if axis not in shared and x.shape[axis] != 1]) for x in (a, b))
    if not shared:
        return combined(a, b)
    rest = [axis for axis in range(len(a.shape)) if axis not in shared]
    batch = [axis for axis in rest if a.shape[axis] != 1 and b.shape[axis] != 1]
    rows = [axis for axis in rest if a.shape[axis] != 1 and b.shape[axis] == 1]
    columns = [axis for axis in rest if a.shape[axis] == 1]
    if rows and columns and columns[-1] < rows[0]:
        rows, columns = columns, rows
    shape = tuple(1 if axis in shared else b.shape[axis] if n == 1 else n for axis, n in enumerate(a.shape))
    return Geometry(shape, dense(shape, [*batch, *rows, *shared, *columns]))


def einsum(y: Result) -> Strides | None:
    if len(y.tensors) < 2:
        return None
    left, arrow, right = y.static["equation"].replace(" ", "").partition("->")
    labels = [_labels(subscripts, len(x.shape)) for subscripts, x in zip(left.split(","), y.tensors, strict=True)]
    right = right if arrow else "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    kept = _labels(right, len(y.shape))
    others = {label for own in labels for label in own} - set(kept)
    order = [*kept, *sorted(others, key=lambda label: (isinstance(label, str), label))]
    x, *rest = (_aligned(operand, own, order) for operand, own in zip(y.tensors, labels, strict=True))
    while rest:
        other, *rest = rest
        summed = range(len(kept), len(order))
        x = _product(x, other, [axis for axis in summed if all(later.shape[axis] == 1 for later in rest)])
    return x.reshaped(y.shape) if len(order) > len(kept) else x.strides
