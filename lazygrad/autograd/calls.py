"""One call of an `autograd.Function`, and what it does under each kind of transform."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lazygrad.autograd.context import FunctionCtx, FunctionNode, among, as_tuple, summed_to
from lazygrad.autograd.grad_mode import no_grad
from lazygrad.core.aliasing.view_chain import ViewStep
from lazygrad.core.aliasing.views import alias
from lazygrad.core.aliasing.writes import assign
from lazygrad.core.base import Edge, mode
from lazygrad.core.conversion import convert
from lazygrad.core.layout.strides import geometry_of, storage_offset
from lazygrad.ops.creation import zeros_like
from lazygrad.tensors.tensor import Tensor
from lazygrad.transforms import ties
from lazygrad.transforms.batch import Batch
from lazygrad.transforms.opaque import Dims, Opaque, Outputs
from lazygrad.transforms.steps import detach, has_history, has_tangent, renewed, same_view, step_of, tie, viewed
from lazygrad.transforms.unlinked import unlinked
from lazygrad.trees import TreeSpec, tree_flatten, tree_map


class VmapInfo(NamedTuple):
    batch_size: int
    randomness: str


class _View(NamedTuple):
    """An output that shares the storage of an argument."""

    argument: int
    path: list[ViewStep] | None  # from the argument to the output, if there is one


class FunctionCall(Opaque):
    """One call of a `Function`, or of an object like one. If `separate`, its `setup_context` fills the context."""

    is_tuple = False  # whether the function returned one

    def __init__(self, function: Any, separate: bool) -> None:
        self.function, self.separate, self.is_transformed = function, separate, bool(mode.levels)
        self._contexts: list[FunctionCtx] = []
        self._views: dict[int, _View] = {}  # by output
        self._views_tangent: dict[int, bool] = {}  # by output: whether `jvp` has returned a view too

    def __call__(self, arguments: Sequence[Any]) -> Any:
        try:
            outputs = [*self.run(arguments)]
            for i, (place, path) in self._views.items():
                if path is None:
                    outputs[i] = unlinked(outputs[i], arguments[place]._storage)
                elif outputs[i] is not arguments[place]:
                    outputs[i] = _as_view(arguments[place], path, outputs[i], self._views_tangent.get(i, False))
            return self._shaped(tuple(outputs))
        finally:
            for ctx in self._contexts:  # an output that its own context held would be a cycle
                ctx._for_forward = ctx._dirty = ctx._constant = ()

    def run(self, arguments: Sequence[Any]) -> Outputs:
        if not (mode.levels and mode.levels[-1].has_items):
            return super().run(arguments)
        leaves, structure = tree_flatten(tuple(arguments))
        return mode.levels[-1].apply_opaque(_ByLeaves(self, arguments, structure), leaves)

    def note_views(self, arguments: Sequence[Any], outputs: Outputs) -> None:
        """Remember the outputs that are views of arguments, before the levels give each storage of its own."""
        for (i, y), (place, x) in itertools.product(enumerate(outputs), enumerate(arguments)):
            if isinstance(x, Tensor) and isinstance(y, Tensor) and x._storage is y._storage:
                path = ties.steps_between(x, y)
                self._note_view(
                    i, _View(place, path and [(op, numbers) for op, numbers in path if op.name != detach.name])
                )

    def _note_view(self, output: int, view: _View) -> None:
        if output not in self._views or self._views[output].path is None:
            self._views[output] = view

    def _shaped(self, outputs: Outputs) -> Any:
        return outputs if self.is_tuple else outputs[0]

    def _listed(self, output: Any) -> Outputs:
        self.is_tuple = isinstance(output, tuple)
        return as_tuple(output)

    def _context(self, edges: Sequence[Edge]) -> FunctionCtx:
        self._contexts.append(ctx := FunctionCtx(tuple(edge is not None for edge in edges)))
        return ctx

    def _set_up(self, edges: Sequence[Edge], arguments: Sequence[Any], outputs: Outputs) -> FunctionCtx:
        """A context of its own, for a level at which `forward` has not run."""
        self._check_separate()
        ctx = self._context(edges)
        with no_grad():
            self.function.setup_context(ctx, tuple(arguments), self._shaped(outputs))
        ctx._dirty = ()  # the level makes the write
        return ctx

    def _check_separate(self) -> None:
        if not self.separate:
            raise RuntimeError(
                f"{self.function.__name__}: an autograd.Function under vmap, or under func.grad inside another "
                "transform, must have a setup_context staticmethod, and take no ctx in forward"
            )

    def record(self, arguments: Sequence[Any]) -> Outputs:
        function, edges = self.function, _edges(arguments)
        ctx = self._context(edges)
        with no_grad():
            output = function.forward(*arguments) if self.separate else function.forward(ctx, *arguments)
            if self.separate:
                function.setup_context(ctx, tuple(arguments), output)
            outputs = self._listed(output)
            if self.is_transformed:
                self.note_views(arguments, outputs)
                outputs = _renewed(ctx, arguments, outputs)
        if not (mode.grad and any(ctx.needs_input_grad)):
            return tuple(_without_history(y, arguments, ctx) for y in outputs)
        return FunctionNode(function, ctx, edges, arguments, outputs).record(arguments, outputs)

    def attach(self, edges: Sequence[Edge], arguments: Sequence[Any], outputs: Outputs) -> Outputs:
        if all(edge is None for edge in edges):
            return outputs
        node = FunctionNode(self.function, self._set_up(edges, arguments, outputs), edges, arguments, outputs)
        return node.record((), outputs)

    def push(self, arguments: Sequence[Any], outputs: Outputs, tangents: Sequence[Tensor | None]) -> Sequence[Any]:
        is_below = self.separate and bool(mode.levels)
        ctx = self._set_up(_edges(arguments), arguments, outputs) if is_below else self._contexts[0]
        given = [_own_tangent(x, tangent, ctx._materialize) for x, tangent in zip(arguments, tangents, strict=True)]
        with ctx._showing(ctx._for_forward):
            pushed = as_tuple(self.function.jvp(ctx, *given))
        if len(pushed) != len(outputs):
            raise RuntimeError(
                f"{self.function.__name__}.jvp returned {len(pushed)} tangents for {len(outputs)} outputs"
            )
        for i, (place, path) in self._views.items():
            source, view = given[place], pushed[i]
            if isinstance(view, Tensor) and source is not None and path is not None and not source._storage.version:
                self._views_tangent[i] = _is_same_view(view, viewed(source, path))
        return [self._fitted(y, tangent, ctx) for y, tangent in zip(outputs, pushed, strict=True)]

    def _fitted(self, y: Any, tangent: Any, ctx: FunctionCtx) -> Tensor | None:
        if tangent is None or not (isinstance(y, Tensor) and y.dtype.is_inexact) or among(y, ctx._constant):
            return None
        if not isinstance(tangent, Tensor):
            raise TypeError(f"{self.function.__name__}.jvp returned {type(tangent).__name__}, not a tensor or None")
        if tangent.shape != y.shape:
            shapes = f"{tuple(tangent.shape)} for an output of shape {tuple(y.shape)}"
            raise RuntimeError(f"{self.function.__name__}.jvp returned a tangent of shape {shapes}")
        return convert(renewed(tangent), y._spec.device, y.dtype)

    def map(self, level: Batch, arguments: Sequence[Any], dims: Dims) -> tuple[Outputs, Dims]:
        self._check_separate()
        if self.function.generate_vmap_rule:
            outputs = self._listed(FunctionCall(_ForBatch(self, level, dims), True)(arguments))
            return outputs, [0 if isinstance(y, Tensor) else None for y in outputs]
        result = self.function.vmap(VmapInfo(level.size, level.randomness), tuple(dims), *arguments)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise RuntimeError(f"{self.function.__name__}.vmap must return a tuple (output, out_dims)")
        outputs, places = self._listed(result[0]), result[1]
        places = places if isinstance(places, tuple) else (places,) * len(outputs)
        if len(places) != len(outputs):
            raise RuntimeError(f"{self.function.__name__}.vmap must give one out_dim for each of its outputs")
        for (i, y), (place, x) in itertools.product(enumerate(outputs), enumerate(arguments)):
            if isinstance(x, Tensor) and isinstance(y, Tensor) and x._storage is y._storage:
                self._note_view(i, _View(place, [] if places[i] == dims[place] and _is_same_view(x, y) else None))
        return outputs, [dim if isinstance(y, Tensor) else None for y, dim in zip(outputs, places, strict=True)]


class _ByLeaves(Opaque):
    """A call as `vmap` sees it, which also maps the tensors inside lists and other containers."""

    def __init__(self, call: FunctionCall, arguments: Sequence[Any], structure: TreeSpec) -> None:
        self._call, self._arguments, self._structure = call, arguments, structure

    def run(self, leaves: Sequence[Any]) -> Outputs:
        """The call below a level that maps none of the leaves."""
        return self._call.run(self._arguments)

    def map(self, level: Batch, leaves: Sequence[Any], dims: Dims) -> tuple[Outputs, Dims]:
        return self._call.map(level, self._structure.unflatten(leaves), self._structure.unflatten(dims))


def _where_batched(function: Callable[[Tensor], Tensor], items: Sequence[Any], dims: Sequence[Any]) -> list[Any]:
    """The items, with the function of each tensor that has a dimension. A container has a container of those."""

    def each(x: Any, dim: Any) -> Any:
        if x is None or dim is None:
            return x
        return tree_map(each, x, dim) if not isinstance(dim, int) else function(x) if isinstance(x, Tensor) else x

    return [each(x, dim) for x, dim in zip(items, dims, strict=True)]


def _is_same_view(a: Tensor, b: Tensor) -> bool:
    return a._storage is b._storage and geometry_of(a) == geometry_of(b) and storage_offset(a) == storage_offset(b)


def _as_view(x: Tensor, path: Sequence[ViewStep], y: Tensor, views_tangent: bool) -> Tensor:
    """An output as a view of the argument `x`. It is an ordinary one if that has the same derivatives."""
    pair, levels = (x, y), mode.levels
    has_own_tangent = not views_tangent and any(has_tangent(z, levels) for z in pair)
    if has_own_tangent or any(has_history(z, levels) for z in pair):
        return ties.tied(x, [*path, step_of(tie, y._spec)], y)
    return viewed(x, path or [step_of(same_view, y._spec)])


def _edges(arguments: Sequence[Any]) -> list[Edge]:
    return [x._edge() if isinstance(x, Tensor) else None for x in arguments]


def _without_history(y: Any, arguments: Sequence[Any], ctx: FunctionCtx) -> Any:
    """An output of a call that records none. An argument must keep its own, so it is returned as another tensor."""
    is_argument = isinstance(y, Tensor) and among(y, arguments)
    return alias(y) if is_argument and (y._wants_gradient or not among(y, ctx._dirty)) else y


def _own_tangent(x: Any, tangent: Tensor | None, materialize: bool) -> Tensor | None:
    """The tangent to pass to `jvp` for an argument. It is a copy, since `jvp` may write to it."""
    if tangent is not None:
        return renewed(tangent)
    return zeros_like(x) if materialize and isinstance(x, Tensor) and x.dtype.is_inexact else None


def _renewed(ctx: FunctionCtx, arguments: Sequence[Any], outputs: Outputs) -> Outputs:
    """The outputs with new values, here and in the context, since a level is about to hang its part on those."""
    for x in ctx._dirty:
        assign(x, renewed(x))
    results = tuple(renewed(y) if isinstance(y, Tensor) and not among(y, ctx._dirty) else y for y in outputs)
    new = {id(y): result for y, result in zip(outputs, results, strict=True)}
    ctx._constant = tuple(new.get(id(x), x) for x in ctx._constant)
    new = {key: result for key, result in new.items() if key not in map(id, arguments)}
    ctx._to_save, ctx._for_forward = (tuple(new.get(id(x), x) for x in xs) for xs in (ctx._to_save, ctx._for_forward))
    vars(ctx).update({name: new[id(x)] for name, x in vars(ctx).items() if isinstance(x, Tensor) and id(x) in new})
    return results


class _ForBatch:
    """A function for a whole batch, whose methods run those of another under `vmap`. All its outputs are batched."""

    generate_vmap_rule = True

    def __init__(self, call: FunctionCall, level: Batch, dims: Dims) -> None:
        self._function, self._level, self._dims, self.__name__ = call.function, level, dims, call.function.__name__
        self._call = weakref.ref(call)  # a history holds this function, and must not hold the call's contexts

    def _raised(self, items: Sequence[Any], dims: Dims | None = None) -> list[Any]:
        return _where_batched(self._level.raised, items, [0] * len(items) if dims is None else dims)

    def _lowered(self, items: Sequence[Any]) -> Outputs:
        return tuple(self._level.all_items(x) if isinstance(x, Tensor) else x for x in items)

    def forward(self, *arguments: Any) -> Any:
        level = self._level
        with level.opened():
            items = _where_batched(level.enter, arguments, self._dims)
            output = self._function.forward(*items)
            if (call := self._call()) is not None:
                call.note_views(items, as_tuple(output))
            given = {id(item): x for item, x, dim in zip(items, arguments, self._dims, strict=True) if dim == 0}
            values = [renewed(y) if isinstance(y, Tensor) else y for y in as_tuple(output)]
        outputs = tuple(
            given.get(id(y), whole) for y, whole in zip(as_tuple(output), self._lowered(values), strict=True)
        )
        return outputs if isinstance(output, tuple) else outputs[0]

    def setup_context(self, ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        level, ctx.inner = self._level, FunctionCtx(ctx.needs_input_grad)
        inner, outputs = ctx.inner, tuple(self._raised(as_tuple(output)))
        with level.opened():
            given = tuple(self._raised(inputs, self._dims))
            self._function.setup_context(inner, given, outputs if isinstance(output, tuple) else outputs[0])
            for name in ("_to_save", "_for_forward", "_dirty", "_constant"):
                tensors = getattr(inner, name)
                setattr(ctx, name, tuple(None if x is None else level.items(x) for x in tensors))
                setattr(ctx, f"dims{name}", [0 if x is not None and level.owns(x._value()) else None for x in tensors])
                setattr(inner, name, ())
        ctx.set_materialize_grads(inner._materialize)
        ctx.item_shapes = [x.shape if isinstance(x, Tensor) else None for x in given]

    def backward(self, ctx: Any, *gradients: Any) -> Any:
        """The gradients for each item. For an argument that is not batched, the node then sums them."""
        saved = self._raised(ctx.saved_tensors, ctx.dims_to_save)
        with self._level.opened(), ctx.inner._showing(saved):
            pulled = [*as_tuple(self._function.backward(ctx.inner, *self._raised(gradients)))]
            for i, (gradient, shape) in enumerate(zip(pulled, ctx.item_shapes, strict=False)):
                if isinstance(gradient, Tensor) and shape is not None:
                    pulled[i] = summed_to(gradient, shape=shape)
        return self._lowered(pulled)

    def jvp(self, ctx: Any, *tangents: Any) -> Any:
        saved = self._raised(ctx.saved_tensors, ctx.dims_for_forward)
        with self._level.opened(), ctx.inner._showing(saved):
            pushed = as_tuple(self._function.jvp(ctx.inner, *self._raised(tangents, self._dims)))
            pushed = tuple(renewed(x) if isinstance(x, Tensor) else x for x in pushed)
        return self._lowered(pushed)
