"""Carries a new value back through a chain of views, to the value that they were taken of."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from lazygrad.engine.signature import Signature
from lazygrad.graph import build, dtypes
from lazygrad.graph.dtypes import DType, int64
from lazygrad.graph.graph import Graph, rewrite
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, placeholder
from lazygrad.tensors.base import mode
from lazygrad.tensors.composite import composite
from lazygrad.tensors.faults import check_range, depend
from lazygrad.tensors.history import apply
from lazygrad.tensors.storage_formulas import INTEGERS, view_dtype
from lazygrad.tensors.stride_rules.views import view_nodes
from lazygrad.tensors.view_chain import ViewStep

if TYPE_CHECKING:
    from lazygrad.tensors.tensor import Tensor

_UNDO: dict[Op, Callable[[Value, Value], Value]] = {
    Op.RESHAPE: lambda node, new: build.reshape(new, node.inputs[0].shape),
    Op.PERMUTE: lambda node, new: build.permute(new, build.inverse(node.attrs[0])),
    Op.SLICE: lambda node, new: build.update_axis(node.inputs[0], new, node.attrs[0], node.inputs[1], node.attrs[1]),
}


def follow(start: Tensor, steps: Sequence[ViewStep]) -> list[Tensor]:
    """`start`, and the result of each step in turn."""
    trail = [start]
    for signature, numbers in steps:
        trail += apply(signature, trail[-1:], numbers)
    return trail


def _inverse(signature: Signature) -> Signature | None:
    """From a view's operand and a new value for its result, the new operand. None if it has no plain inverse."""
    if "write" not in signature.derived:
        nodes, (old, *numbers), result = view_nodes(signature), signature.body.inputs, signature.body.outputs[0]
        new = given = placeholder(result.shape, result.dtype)
        inverse = None
        if all(node.op in _UNDO for node in nodes):
            for node in reversed(nodes):
                new = _UNDO[node.op](node, new)
            graph = Graph((old, given, *numbers), tuple(rewrite([new], {})))
            inverse = Signature("write", graph, signature.device, signature.changing, True)
        signature.derived["write"] = inverse
    return signature.derived["write"]


def reverse(signature: Signature) -> Signature | None:
    """The view that leads back from a view's result to its operand. None if it drops or repeats elements."""
    if "reverse" not in signature.derived:
        back = None
        if all(node.op is not Op.SLICE for node in view_nodes(signature)) and (write := _inverse(signature)):
            graph = Graph(write.graph.inputs[1:], write.graph.outputs)  # nothing of the old operand is left
            back = Signature(signature.name, graph, signature.device, signature.changing, True)
        signature.derived["reverse"] = back
    return signature.derived["reverse"]


def _retyped(steps: Sequence[ViewStep], dtype: DType) -> list[ViewStep]:
    """The same views, of another dtype."""
    for signature, _ in steps:
        if ("retyped", dtype) not in signature.derived:
            old, *numbers = signature.body.inputs
            result = given = placeholder(old.shape, dtype)
            for node in view_nodes(signature):
                result = Value(node.op, (result, *node.inputs[1:]), node.attrs, node.shape, dtype)
            graph = Graph((given, *numbers), (result,))
            retyped = Signature(signature.name, graph, signature.device, signature.changing, True)
            signature.derived["retyped", dtype] = retyped
    return [(signature.derived["retyped", dtype], numbers) for signature, numbers in steps]


@composite
def _places(*, shape: tuple[int, ...]) -> Value:
    return build.reshape(build.iota(build.product(shape)), shape)


def places(whole: Tensor, steps: Sequence[ViewStep]) -> Tensor:
    """The row-major position in `whole` of each element that the steps lead to."""
    return follow(_places(shape=tuple(whole.shape), device=whole._spec.device), _retyped(steps, int64))[-1]


@composite
def _write(old: Value, places: Value, new: Value) -> Value:
    return build.reshape(build.scatter(build.reshape(old, [old.numel]), [places], new), old.shape)


_as_dtype = composite(view_dtype)


def written(old: Tensor, steps: Sequence[ViewStep], new: Tensor) -> Tensor:
    """`old`, with `new` where the steps lead."""
    if not steps:
        return new
    if old._spec.dtype is not new._spec.dtype:
        return _written_as_bits(old, steps, new)
    inverses = [inverse for signature, _ in steps if (inverse := _inverse(signature))]
    if len(inverses) < len(steps):
        return _write(old, places(old, steps), new)
    # A write that covers all must let go of the old value, unless that is owed a gradient of zeros or is a batch.
    may_drop = not (mode.levels or old._requires_grad or new._requires_grad)
    trail = zip(inverses, follow(old, steps[:-1]), steps, strict=True)
    for inverse, before, (signature, numbers) in reversed(list(trail)):
        back = reverse(signature) if may_drop else None
        (new,) = apply(inverse, [before, new], numbers) if back is None else apply(back, [new], numbers)
    return new


def _written_as_bits(old: Tensor, steps: Sequence[ViewStep], new: Tensor) -> Tensor:
    """For steps of which one changes the dtype. They go on in integers, which keep every bit that is not written."""
    at = next(at for at, (signature, _) in enumerate(steps) if signature.specs[0].dtype is new.dtype)
    before, integer = steps[:at], INTEGERS[new.dtype.itemsize]
    bits = _as_dtype(follow(old, before)[-1], dtype=integer)
    bits = written(bits, _retyped(steps[at + 1 :], integer), _as_dtype(new, dtype=integer))
    result = _as_dtype(bits, dtype=old.dtype)
    if old.dtype is dtypes.bool:
        message = "storage that was made as bool cannot hold bytes other than 0 and 1; make it as uint8"
        result = depend(result, check_range(_as_dtype(bits, dtype=dtypes.uint8), 0, 2, message, NotImplementedError))
    return written(old, before, result)
