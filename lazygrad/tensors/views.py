"""Views and writes: how tensors that share a cell see each other's changes."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

from lazygrad.engine.lazy import Lazy
from lazygrad.engine.recorder import record
from lazygrad.engine.signature import Signature, Spec
from lazygrad.engine.sites import here
from lazygrad.graph import build
from lazygrad.graph.dtypes import DType, int64
from lazygrad.graph.graph import Graph, rewrite
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, placeholder
from lazygrad.tensors.base import TensorBase, mode, wrap
from lazygrad.tensors.composite import Composite, composite
from lazygrad.tensors.history import Call, apply
from lazygrad.tensors.strides import repeats_elements, view_nodes
from lazygrad.tensors.view_chain import Link, ViewStep

if TYPE_CHECKING:
    from lazygrad.tensors.tensor import Tensor

P = ParamSpec("P")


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


class Update(Composite):
    """A composite that gives bare values, for `store`. It records no history."""

    def finish(self, signature: Signature, tensors: Sequence[Any], numbers: tuple[Any, ...]) -> Sequence[Lazy]:
        return record(signature, tuple([x._value() if x._chain else x._cell.value for x in tensors]), numbers, here(3))


def view(formula: Callable[..., Value]) -> View:
    return View(formula)


class Aliasing(TensorBase):
    def _replay(self) -> Lazy:
        """Take the view again, of what the cell holds now."""
        base = _live_base(self)
        start, steps = (wrap(self._cell.value), [*self._chain]) if base is None else (base, _steps(base, self))
        enabled, mode.grad = mode.grad, True
        try:
            # With no steps, the base has since been reshaped in place to be just this view.
            fresh = _follow(start, steps)[-1] if steps else _copy(start, shape=self.shape, dtype=self.dtype)
        finally:
            mode.grad = enabled
        if base is not None:
            self._result_of, self._requires_grad = fresh._result_of, fresh._requires_grad
        self._viewed = (self._cell.value, fresh._cell.value)
        return self._viewed[1]


def _live_base(x: TensorBase) -> Tensor | None:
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


def _steps(base: TensorBase, x: TensorBase) -> list[ViewStep]:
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


def _written(old: Tensor, steps: Sequence[ViewStep], new: Tensor) -> Tensor:
    """`old`, with `new` where the steps lead."""
    if not steps:
        return new
    inverses = [inverse for signature, _ in steps if (inverse := _write_back(signature))]
    if len(inverses) < len(steps):
        return _write(old, _places_of(old._spec, steps), new)
    for inverse, before, (_, numbers) in reversed(list(zip(inverses, _follow(old, steps[:-1]), steps, strict=True))):
        (new,) = apply(inverse, [before, new], numbers)
    return new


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


@composite
def _copy(x: Value, *, shape: tuple[int, ...], dtype: DType) -> Value:
    return x.to(dtype).broadcast_to(shape)


def check_writable(target: Tensor) -> None:
    owner = target if (base := _live_base(target)) is None else base
    if mode.grad and owner._requires_grad and owner._result_of is None:
        kind = "a leaf Variable" if owner is target else "a view of a leaf Variable"
        raise RuntimeError(f"{kind} that requires grad is being used in an in-place operation")


def assign(target: Tensor, source: Tensor | bool | int | float) -> Tensor:
    """Write `source`, cast and broadcast, into the storage of `target`. Every mutation ends here."""
    check_writable(target)
    spec, cell, base = target._spec, target._cell, _live_base(target)
    new: Any = source
    tracked = mode.grad and (getattr(new, "_requires_grad", False) or target._edge() is not None)
    if getattr(new, "_spec", None) is not spec or (tracked and not isinstance(new._edge(), tuple)):
        if tracked and not getattr(new, "_requires_grad", False):
            new = _overwrite(_snapshot(target), new)
        else:
            new = _copy(new, shape=spec.shape, dtype=spec.dtype, device=spec.device)
    owner = target
    if base is not None and tracked:
        new, owner = _written(base, _steps(base, target), new), base
    cell.value = _written(wrap(cell.value), [*owner._chain], new)._value() if owner._chain else new._value()
    cell.version += target._counts_writes
    target._viewed = None
    if tracked:
        owner._result_of, owner._requires_grad = new._result_of, new._requires_grad
        if owner._retains_grad:
            owner.retain_grad()
    return target


def renew_history(x: Tensor) -> None:
    """As after a write, the views of its storage take their history from their base again."""
    spec = x._cell.value.spec
    x._cell.value = _copy(wrap(x._cell.value), shape=spec.shape, dtype=spec.dtype)._value()
    if x._retains_grad:
        x.retain_grad()


def store(targets: Sequence[Tensor], values: Sequence[Lazy]) -> None:
    """As `assign` with history off, for many values that have their targets' shapes and dtypes."""
    for position, target in enumerate(targets):
        if target._chain:
            assign(target, wrap(values[position]))
        else:
            cell = target._cell
            cell.value = values[position]
            cell.version += target._counts_writes


@composite
def _overwrite(old: Value, new: Value) -> Value:
    """Keeps the old value in the history, with a gradient of zero."""
    return new.to(old.dtype).broadcast_to(old.shape)


def _snapshot(x: Tensor) -> Tensor:
    """The value and history of `x` now, which a later write to `x` leaves alone."""
    return wrap(x._value(), x._edge())  # type: ignore[arg-type]


def overwrite(target: Tensor, source: Tensor | bool | int | float) -> Tensor:
    """As `assign`, for a source that was not computed from `target`, whose old history then gets zeros."""
    check_writable(target)
    return assign(target, _overwrite(_snapshot(target), source) if mode.grad and target._edge() is not None else source)


def inplace(function: Callable[Concatenate[Tensor, P], Tensor]) -> Callable[Concatenate[Tensor, P], Tensor]:
    """The in-place form of an operation: compute it, and write the result into the first argument."""

    @functools.wraps(function)
    def method(self: Tensor, /, *args: P.args, **kwargs: P.kwargs) -> Tensor:
        check_writable(self)
        old = _snapshot(self) if mode.grad else self
        result = function(old, *(old if x is self else x for x in args), **kwargs)  # type: ignore[arg-type]
        if result._spec is not self._spec:
            _check_fits(method.__name__, self, result)
        if self._chain and repeats_elements(self):
            raise RuntimeError(f"{method.__name__}: several elements of an expanded tensor share one place; clone it")
        assign(self, result)
        if type(result._result_of) is tuple and isinstance(node := result._result_of[0], Call) and result is not old:
            node.follow(result._cell, self._cell)
        return self

    method.__name__ = f"{function.__name__}_"
    return method


def _check_fits(name: str, target: Tensor, result: Tensor) -> None:
    if result.shape != target.shape:
        raise RuntimeError(f"{name}: a result of shape {tuple(result.shape)} does not fit in {tuple(target.shape)}")
    if result.dtype.rank > target.dtype.rank:
        raise RuntimeError(f"{name}: result type {result.dtype.name} can't be cast to {target.dtype.name}")
