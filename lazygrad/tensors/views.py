"""Views: how tensors that share a cell see each other's changes."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from lazygrad.engine.lazy import Lazy
from lazygrad.engine.signature import Signature, Spec
from lazygrad.graph import build
from lazygrad.graph.dtypes import DType, int64
from lazygrad.graph.graph import Graph, rewrite
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, placeholder
from lazygrad.tensors.base import TensorBase, mode, wrap
from lazygrad.tensors.composite import Composite, composite
from lazygrad.tensors.history import apply
from lazygrad.tensors.strides import view_nodes
from lazygrad.tensors.view_chain import Link, ViewStep

if TYPE_CHECKING:
    from lazygrad.tensors.tensor import Tensor


class View(Composite):
    """A composite whose result shares its operand's storage. It takes one tensor, and applies only views to it."""

    def finish(self, signature: Signature, tensors: Sequence[Any], numbers: tuple[Any, ...]) -> Tensor:
        (source,) = tensors
        (result,) = apply(signature, tensors, numbers)
        result._viewed = (source._cell.value, result._cell.value)
        result._cell, result._chain = source._cell, Link(source._chain, (signature, numbers))
        result._counts_writes = source._counts_writes
        if mode.grad:
            result._base = source if source._base is None else source._base
        return result


def view(formula: Callable[..., Value]) -> View:
    return View(formula)


class Aliasing(TensorBase):
    def _replay(self) -> Lazy:
        """Take the view again, of what the cell holds now."""
        base = live_base(self)
        start, steps = (wrap(self._cell.value), [*self._chain]) if base is None else (base, steps_between(base, self))
        enabled, mode.grad = mode.grad, True
        try:
            # With no steps, the base has since been reshaped in place to be just this view.
            fresh = _follow(start, steps)[-1] if steps else fitted(start, shape=self.shape, dtype=self.dtype)
        finally:
            mode.grad = enabled
        if base is not None:
            self._result_of, self._requires_grad = fresh._result_of, fresh._requires_grad
        self._viewed = (self._cell.value, fresh._cell.value)
        return self._viewed[1]


def live_base(x: TensorBase) -> Tensor | None:
    """A base that was given other storage, or another view of its storage, is a base no longer."""
    base = x._base
    if base is not None and base._base is not None:
        base = base._base  # `as_strided_` has made a view of it
    if base is None or base._cell is not x._cell:
        return None
    return base if not base._chain or leads_to(base, x) else None


def leads_to(start: TensorBase, end: TensorBase) -> bool:
    """Whether one tensor can be taken as a view of another with the same cell."""
    return all(_reverse(signature) for signature, _ in _fork(start, end)[0])


def _fork(a: TensorBase, b: TensorBase) -> tuple[list[ViewStep], list[ViewStep]]:
    """The steps of each tensor after those that they share."""
    first, second = [*a._chain], [*b._chain]
    shared = len([*itertools.takewhile(bool, map(operator.eq, first, second))])
    return first[shared:], second[shared:]


def steps_between(base: TensorBase, x: TensorBase) -> list[ViewStep]:
    """From a live base to its view. They first undo what has reshaped the base in place since the view was taken."""
    since, own = _fork(base, x)
    return [(back, numbers) for signature, numbers in reversed(since) if (back := _reverse(signature))] + own


def _follow(start: Tensor, steps: Sequence[ViewStep]) -> list[Tensor]:
    trail = [start]
    for signature, numbers in steps:
        trail += apply(signature, trail[-1:], numbers)
    return trail


def share(target: TensorBase, source: TensorBase) -> None:
    """Give `target` the storage of `source`, and none of its history."""
    target._cell, target._spec, target._chain = source._cell, source._spec, source._chain
    target._viewed, target._base = source._viewed, None


def alias(x: TensorBase) -> Tensor:
    """A detached tensor with the same storage."""
    result = object.__new__(TensorBase.tensor_type)
    share(result, x)
    return result


_UNDO: dict[Op, Callable[[Value, Value], Value]] = {
    Op.RESHAPE: lambda node, new: build.reshape(new, node.inputs[0].shape),
    Op.PERMUTE: lambda node, new: build.permute(new, build.inverse(node.attrs[0])),
    Op.SLICE: lambda node, new: build.update_axis(node.inputs[0], new, node.attrs[0], node.inputs[1], node.attrs[1]),
}


def _write_back(signature: Signature) -> Signature | None:
    """From a view's operand and a new value for its result, the new operand. None if it has no plain inverse."""
    if "write" not in signature.derived:
        nodes, (old, *numbers), result = view_nodes(signature), signature.body.inputs, signature.body.outputs[0]
        new = given = placeholder(result.shape, result.dtype)
        signature.derived["write"] = None
        if all(node.op in _UNDO for node in nodes):
            for node in reversed(nodes):
                new = _UNDO[node.op](node, new)
            graph = Graph((old, given, *numbers), tuple(rewrite([new], {})))
            signature.derived["write"] = Signature("write", graph, signature.device, signature.changing, True)
    return signature.derived["write"]


def _reverse(signature: Signature) -> Signature | None:
    """The view that leads back from a view's result to its operand. None if it drops or repeats elements."""
    if "reverse" not in signature.derived:
        signature.derived["reverse"] = None
        if all(node.op is not Op.SLICE for node in view_nodes(signature)) and (write := _write_back(signature)):
            graph = Graph(write.graph.inputs[1:], write.graph.outputs)  # nothing of the old operand is left
            signature.derived["reverse"] = Signature(signature.name, graph, signature.device, signature.changing, True)
    return signature.derived["reverse"]


@composite
def _places(*, shape: tuple[int, ...]) -> Value:
    return build.reshape(build.iota(build.product(shape)), shape)


@composite
def _write(old: Value, places: Value, new: Value) -> Value:
    return build.reshape(build.scatter(build.reshape(old, [old.numel]), [places], new), old.shape)


def written(old: Tensor, steps: Sequence[ViewStep], new: Tensor) -> Tensor:
    """`old`, with `new` where the steps lead."""
    if not steps:
        return new
    inverses = [inverse for signature, _ in steps if (inverse := _write_back(signature))]
    if len(inverses) < len(steps):
        return _write(old, _places_of(old._spec, steps), new)
    for inverse, before, (_, numbers) in reversed(list(zip(inverses, _follow(old, steps[:-1]), steps, strict=True))):
        (new,) = apply(inverse, [before, new], numbers)
    return new


def written_base(base: Tensor, view: Tensor, new: Tensor) -> Tensor:
    """A live base, with `new` in the place of its view."""
    return written(base, steps_between(base, view), new)


def written_storage(view: Tensor, new: Tensor) -> Tensor:
    """The value of a view's cell, with `new` in the place of the view."""
    return written(wrap(view._cell.value), [*view._chain], new)


def _places_of(whole: Spec, steps: Sequence[ViewStep]) -> Tensor:
    places = _places(shape=tuple(whole.shape), device=whole.device)
    for signature, numbers in steps:
        (places,) = apply(_on_places(signature), [places], numbers)
    return places


def places_in_storage(x: TensorBase) -> Tensor:
    """The row-major position of each element."""
    return _places_of(x._cell.value.spec, [*x._chain])


def _on_places(signature: Signature) -> Signature:
    """The same view, of integers."""
    if "places" not in signature.derived:
        old, *numbers = signature.body.inputs
        result = given = placeholder(old.shape, int64)
        for node in view_nodes(signature):
            result = Value(node.op, (result, *node.inputs[1:]), node.attrs, node.shape, given.dtype)
        graph = Graph((given, *numbers), (result,))
        signature.derived["places"] = Signature(signature.name, graph, signature.device, signature.changing, True)
    return signature.derived["places"]


def _copy(x: Value, *, shape: tuple[int, ...], dtype: DType) -> Value:
    return x.to(dtype).broadcast_to(shape)


fitted = composite(_copy)
