"""The strides that PyTorch would give a view. They decide whether a reshape is a view or a copy."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lazygrad.engine.signature import Signature
from lazygrad.graph import build
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value
from lazygrad.tensors.base import TensorBase


def view_nodes(signature: Signature) -> list[Value]:
    """The primitives of a view, from the operand to the result."""
    nodes, node = [], signature.body.outputs[0]
    while node.op is not Op.INPUT:
        nodes.append(node)
        node = node.inputs[0]
    return nodes[::-1]


def repeats_elements(x: TensorBase) -> bool:
    return any(step == 0 and extent > 1 for step, extent in zip(strides(x), x.shape, strict=True))


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    steps = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        steps[axis - 1] = steps[axis] * max(shape[axis], 1)
    return tuple(steps)


def reshaped_strides(shape: Sequence[int], steps: Sequence[int], new: Sequence[int]) -> tuple[int, ...] | None:
    """The strides of a reshaped view, or None where PyTorch would have to copy."""
    if 0 in shape:
        return row_major(new)
    runs: list[list[int]] = []  # (length, stride) of each stretch that is evenly spaced, innermost first
    for extent, step in zip(reversed(shape), reversed(steps), strict=True):
        if runs and step == runs[-1][0] * runs[-1][1]:
            runs[-1][0] *= extent
        elif extent != 1:
            runs.append([extent, step])
    result, (left, step) = [], runs.pop(0) if runs else (1, 1)
    for extent in reversed(new):
        if left == 1 and extent != 1 and runs:
            left, step = runs.pop(0)
        if extent == 0 or left % extent:
            return None
        result.append(step)
        left, step = left // extent, step * extent
    return tuple(reversed(result))


def _broadcast_strides(node: Value, steps: tuple[int, ...]) -> tuple[int, ...]:
    lead = node.ndim - len(steps)
    kept = zip(steps, node.inputs[0].shape, node.shape[lead:], strict=True)
    return (0,) * lead + tuple(step if have == want else 0 for step, have, want in kept)


def _stepped(node: Value, steps: tuple[int, ...]) -> tuple[int, ...]:
    return build.replaced(steps, node.attrs[0], steps[node.attrs[0]] * node.attrs[1])


_STRIDES: dict[Op, Callable[[Value, tuple[int, ...]], tuple[int, ...]]] = {
    Op.RESHAPE: lambda node, steps: reshaped_strides(node.inputs[0].shape, steps, node.shape) or row_major(node.shape),
    Op.BROADCAST: _broadcast_strides,
    Op.PERMUTE: lambda node, steps: tuple(steps[axis] for axis in node.attrs[0]),
    Op.SLICE: _stepped,
    Op.DIAGONAL: lambda node, steps: (*steps[:-2], steps[-2] + steps[-1]),
    Op.WINDOW: lambda node, steps: (*_stepped(node, steps), steps[node.attrs[0]] * node.attrs[2]),
}


def strides(x: TensorBase) -> tuple[int, ...]:
    """They say nothing of memory, which the compiler lays out as it likes."""
    unknown, known = [], x._chain
    while known and known.strides is None:
        unknown.append(known)
        known = known.before
    steps = known.strides if known and known.strides is not None else row_major(x._cell.value.spec.shape)
    for link in reversed(unknown):
        link.strides = steps = _after(link.step[0], steps)
    return steps


def _after(view: Signature, steps: tuple[int, ...]) -> tuple[int, ...]:
    if ("strides", steps) not in view.derived:
        after = steps
        for node in view_nodes(view):
            after = _STRIDES[node.op](node, after)
        view.derived["strides", steps] = after
    return view.derived["strides", steps]


def attach_layout(signature: Signature, kinds: Sequence[object], static: dict[str, object]) -> None:
    """Give a new signature its rule for strides."""


def lay_out(signature: Signature, tensors: Sequence[TensorBase], results: Sequence[TensorBase]) -> None:
    """Give the results of a call the strides that PyTorch would."""
