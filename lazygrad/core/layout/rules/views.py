"""Where a view lies in its storage: its strides and its offset, from those of its operand."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from lazygrad.core.layout.geometry import Geometry, Strides, row_major
from lazygrad.engine.record.traced_op import TracedOp, derived
from lazygrad.graph import build
from lazygrad.graph.ops import COMPLEX_VIEWS, Op
from lazygrad.graph.value import Shape, Value


class Placement(NamedTuple):
    """Where a view lies. Its offset is in bytes from its operand's, so that it holds across a change of dtype."""

    strides: Strides
    offset: int
    offset_per_number: tuple[int, ...]  # for each of the view's numbers, such as the start of a slice


def view_nodes(traced_op: TracedOp) -> list[Value]:
    """The primitives of a view, from the operand to the result."""
    nodes, node = [], traced_op.body.outputs[0]
    while node.op is not Op.INPUT:
        nodes.append(node)
        node = node.inputs[0]
    return nodes[::-1]


def _stepped(node: Value, x: Geometry) -> Strides:
    return build.replaced(x.strides, node.attrs[0], x.strides[node.attrs[0]] * node.attrs[1])


_BY_PRIMITIVE: dict[Op, Callable[[Value, Geometry], Strides]] = {
    Op.RESHAPE: lambda node, x: x.reshaped(node.shape) or row_major(node.shape),
    Op.BROADCAST: lambda node, x: x.broadcast(node.shape),
    Op.PERMUTE: lambda node, x: x.picked(node.attrs[0]).strides,
    Op.SLICE: _stepped,
    Op.DIAGONAL: lambda node, x: (*x.strides[:-2], x.strides[-2] + x.strides[-1]),
    Op.WINDOW: lambda node, x: (*_stepped(node, x), x.strides[node.attrs[0]] * node.attrs[2]),
    Op.REAL: lambda node, x: tuple(2 * step for step in x.strides),
    Op.IMAG: lambda node, x: tuple(2 * step for step in x.strides),
    Op.CONJ: lambda node, x: x.strides,
    Op.AS_REAL: lambda node, x: (*(2 * step for step in x.strides), 1),
    Op.AS_COMPLEX: lambda node, x: tuple(step // 2 for step in x.strides[:-1]),
}


def _subscripted(x: Geometry, shape: Shape, /, *, pattern: tuple[Any, ...]) -> Strides:
    steps, at = [], 0
    for item in pattern:
        if item == "new":
            steps.append(x.unsqueezed(at).strides[at])
            continue
        if item != "pick":
            steps.append(x.strides[at] * (1 if item == "keep" else item[1]))
        at += 1
    return (*steps, *x.strides[at:])


def _squeezed(x: Geometry, shape: Shape, /, *, dims: tuple[int, ...] | None) -> Strides:
    rank = len(x.shape)
    over = range(rank) if dims is None else [dim % max(rank, 1) for dim in dims]
    return x.picked(axis for axis in range(rank) if x.shape[axis] != 1 or axis not in over).strides


def _expanded(x: Geometry, shape: Shape, /, **_: Any) -> Strides:
    steps = [*x.broadcast(shape)]
    for axis in reversed(range(len(shape) - len(x.shape))) if x.shape else ():
        steps[axis] = steps[axis + 1] * shape[axis + 1] if shape[axis] == 1 else 0
    return tuple(steps)


# A reshape cannot tell which axis of one element is which, so the views that add or drop such axes have rules of
# their own. Those strides address nothing, but they decide whether a tensor counts as channels-last.
_BY_NAME: dict[str, Callable[..., Strides]] = {
    "as_strided": lambda x, shape, /, *, strides, **_: strides,
    "expand": _expanded,
    "select": lambda x, shape, /, *, dim: build.replaced(x.strides, dim),
    "slice": _subscripted,
    "squeeze": _squeezed,
    "unsqueeze": lambda x, shape, /, *, dim: x.unsqueezed(dim % len(shape)).strides,
}


def _rescaled(view: TracedOp, steps: Strides) -> Strides:
    old, new = view.graph.inputs[0].dtype.itemsize, view.specs[0].dtype.itemsize
    return steps if old == new else (*(step * old // new for step in steps[:-1]), 1)


@derived
def placement(view: TracedOp, steps: Strides | None) -> Placement:
    """Where a view lies, for an operand with those strides. None is row-major."""
    return _place(view, row_major(view.graph.inputs[0].shape) if steps is None else tuple(steps))


@derived
def is_view_for(view: TracedOp, steps: Strides) -> bool:
    """Whether PyTorch can take it of an operand with those strides. Otherwise one of its reshapes has to copy."""
    x = Geometry(view.graph.inputs[0].shape, steps)
    for node in view_nodes(view):
        if node.op is Op.RESHAPE and x.reshaped(node.shape) is None:
            return False
        if node.op in (Op.AS_COMPLEX, Op.AS_REAL) and not x.is_contiguous:
            return False
        x = Geometry(node.shape, _BY_PRIMITIVE[node.op](node, x))
    return True


def _place(view: TracedOp, steps: Strides) -> Placement:
    operand, *numbers = view.body.inputs
    if operand.dtype is not view.specs[0].dtype and COMPLEX_VIEWS.isdisjoint(view.structure.ops):
        return Placement(_rescaled(view, steps), 0, ())
    x = first = Geometry(operand.shape, steps)
    offset, per_number = 0, [0] * len(numbers)
    for node in view_nodes(view):
        if node.op is Op.SLICE:
            start, width = node.inputs[1], x.strides[node.attrs[0]] * operand.dtype.itemsize
            while start.inputs:  # a cast
                start = start.inputs[0]
            if start.op is Op.CONST:
                offset += start.attrs[0] * width
            else:
                per_number[numbers.index(start)] += width
        elif node.op is Op.IMAG:
            offset += node.dtype.itemsize
        x = Geometry(node.shape, _BY_PRIMITIVE[node.op](node, x))
    item = view.unbatched  # the view of each item of a batch, which is the first axis
    if item is not None and view.name.rpartition("batched_")[2] in _BY_NAME:
        return Placement((steps[0], *placement(item, steps[1:]).strides), offset, tuple(per_number))
    rule, static = _BY_NAME.get(view.name), view.static
    steps = x.strides if rule is None or static is None else rule(first, x.shape, **static)
    return Placement(steps, offset, tuple(per_number))
