"""Views: how tensors that share a storage see each other's changes."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from weakref import ref

from lazygrad.core.aliasing import storage_formulas
from lazygrad.core.aliasing.view_chain import Link, ViewStep, chain_of
from lazygrad.core.aliasing.write_back import follow, places, reverse, written
from lazygrad.core.base import OwnVersion, Storage, Tensor, TensorBase, Unrecorded, mode, note_history, wrap
from lazygrad.core.composite import Composite, composite
from lazygrad.core.gradients.history import Node, as_operand, call
from lazygrad.core.layout.geometry import Geometry
from lazygrad.core.layout.strides import Forwarding, geometry_of, root_storage, storage_offset
from lazygrad.core.tracer import is_tracing
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.graph import build
from lazygrad.graph import complex as cx
from lazygrad.graph.dtypes import DType
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value
from lazygrad.weak import WeakKeys


class View(Composite):
    """A composite whose result shares its operand's storage. It takes one tensor, and applies only views to it."""

    only_moves = True

    def finish(self, traced_op: TracedOp, tensors: Sequence[Any], numbers: tuple[Any, ...]) -> Tensor:
        (source,) = tensors
        storage = source._storage
        if (shared := storage.shared) is not None:
            result = call(traced_op, [shared.stand_in(as_operand(source))], numbers)
            result._viewed = (shared.stamp, None)
        else:
            seen = storage.value  # first, so that a write by another thread makes the view stale
            result = call(traced_op, tensors, numbers)
            result._viewed = (seen, result._storage.value)
        if source._storage is not storage:  # to take its value has moved it to storage that has grown
            return self.finish(traced_op, tensors, numbers)
        result._storage, result._chain = storage, Link(source._chain, traced_op, numbers)
        if (counter := source._counts_writes) is not True:
            result._counts_writes = counter
        if mode.grad:
            base = source._history_base
            result._history_base = source if base is None else base
            result._history_version = storage.version if counter is True else version_of(source)
        else:
            result._cut_from = source._cut_from or ref(source if source._history_base is None else source._history_base)
            if source._wants_gradient and not mode.levels:
                result._wants_gradient = True
        return result

    def _trace(self, kinds: Sequence[Any], static: dict[str, Any]) -> TracedOp:
        traced_op = super()._trace(kinds, static)
        traced_op.layout, traced_op.has_layout, traced_op.static = None, False, static
        traced_op.depth += 1  # for `finish`
        return traced_op


def can_defer_pieces(source: Tensor) -> bool:
    """Whether views of it need no history, and no transform, tracer or shared memory has to see them being taken."""
    if mode.levels or is_tracing() or type(source._storage) is not Storage or source._storage.shared is not None:
        return False
    return source._edge() is None or not mode.grad


def deferred_pieces(source: Tensor, models: Sequence[Tensor], starts: Iterable[int]) -> tuple[Tensor, ...]:
    """Views of `source` that record no call until they are used. Each is like its model, but for where it starts."""
    storage, before, first = source._storage, source._chain, models[0]
    seen = storage.value  # first, so that a write by another thread makes the pieces stale
    viewed, new, kind = Unrecorded(seen, None, source._value()), object.__new__, TensorBase.tensor_type
    base, counts_writes, pieces = first._history_base, first._counts_writes, []
    cut_from, requires_grad, version = first._cut_from, first._wants_gradient, first._history_version
    for model, start in zip(models, starts, strict=False):
        piece = new(kind)
        piece._storage, piece._spec, piece._viewed = storage, model._spec, viewed
        piece._chain = Link(before, model._chain.traced_op, (start,))  # type: ignore[union-attr]
        if base is not None:
            piece._history_base, piece._history_version = base, version
        elif cut_from is not None or requires_grad:
            piece._cut_from, piece._wants_gradient = cut_from, requires_grad
        if counts_writes is not True:
            piece._counts_writes = counts_writes
        pieces.append(piece)
    return tuple(pieces)


def view(formula: Callable[..., Value]) -> View:
    return View(formula)


_as_strided = View(storage_formulas.as_strided)
_view_dtype = View(storage_formulas.view_dtype)
_reshaped = View(build.reshape, "view")
as_real, as_complex = View(cx.as_real, "view_as_real"), View(cx.as_complex, "view_as_complex")


def _copy(x: Value, *, shape: tuple[int, ...], dtype: DType) -> Value:
    return x.to(dtype).broadcast_to(shape)


fitted = composite(_copy)
same_view = View(lambda x: x, "alias")

TIED = (
    "a view that a custom Function or a module's backward hook has made, and it or its base is modified inplace. "
    "The gradient would bypass that Function or hook. Clone the tensor before the write."
)


def tied_view(x: Tensor, edge: tuple[Node, int]) -> Tensor:
    """A view of all of `x` with that history, which holds only until the storage is written to."""
    result = same_view(alias(x))
    result._result_of, result._wants_gradient, result._history_base = edge, True, None
    result._tied_version, result._counts_writes = x._storage.version, x._counts_writes
    result._cut_base = ref(x if (base := viewed_tensor(x)) is None else base)
    note_history(result)
    return result


def detach(input: Tensor) -> Tensor:
    result = alias(input)
    if input._wants_gradient and input._result_of is None and input._cut_from is None:
        input._storage.is_state = True  # a write through the result still goes to a parameter
    if input._counts_writes is not True:
        result._counts_writes = input._counts_writes
    return mode.levels[-1].detach(result) if mode.levels else result


_remade_bases: WeakKeys[Storage, ref[Tensor]] = WeakKeys()


def no_base(x: Tensor) -> None:
    """The `_base_of` a tensor that PyTorch would make with a storage of its own."""


def as_rows(x: Tensor) -> Tensor:
    """A `_base_of`: the matrix whose rows lie along the last axis."""
    return _reshaped(x, shape=(math.prod(x.shape[:-1]), x.shape[-1]))


def hidden_base(x: Any) -> Tensor | None:
    """The intermediate result of which PyTorch's is a view. Here it is the other way round, and made on demand."""
    known = None if x._base_of is no_base else _remade_bases.get(x._storage)
    if (base := known and known()) is None:
        enabled, mode.grad = mode.grad, True
        try:
            base = x._base_of(x)
        finally:
            mode.grad = enabled
        if base is not None:
            base._base_of, _remade_bases[x._storage] = no_base, ref(base)
    return base


def viewed_tensor(x: TensorBase) -> Tensor | None:
    """The tensor that `x` was taken from. A view without its history does not keep it alive, so it may be remade."""
    base, weak = x._history_base, x._cut_from or x._cut_base
    if base is None and weak is not None and (base := weak()) is None and x._chain:
        known = _remade_bases.get(x._storage)
        if (base := known and known()) is None:
            _remade_bases[x._storage] = ref(base := whole(x._storage))
    return base


def version_of(x: TensorBase) -> int | None:
    """`_version`, or None if that is unknown."""
    return x._counts_writes.known_count if isinstance(x._counts_writes, OwnVersion) else x._storage.version


def share(target: TensorBase, source: TensorBase) -> None:
    """Give `target` the storage of `source`, and none of its history."""
    target._storage, target._spec, target._chain = source._storage, source._spec, source._chain
    target._viewed, target._history_base = source._viewed, None


def replace_data(target: TensorBase, source: TensorBase) -> None:
    """As `share`, but `target` goes on counting its own writes."""
    if target._counts_writes is True and target._storage is not source._storage:
        target._counts_writes = OwnVersion(max(target._storage.version, 0), is_checked=True)
    share(target, source)


def alias(x: TensorBase) -> Tensor:
    """A detached tensor with the same storage."""
    result = object.__new__(TensorBase.tensor_type)
    share(result, x)
    return result


def strided_view(x: Tensor, part: Geometry, start: int) -> Tensor:
    """A view inside `x`, which is dense. `start` counts from the first element of `x`."""
    return _as_strided(x, start, order=geometry_of(x).order, shape=part.shape, strides=part.strides)


def dtype_view(x: Tensor, dtype: DType) -> Tensor:
    """The same bytes, with no history. `x` has the dtype of its storage, and no two of its elements share a place."""
    if dtype is x.dtype:
        return alias(x)
    is_complex = dtype.is_complex or x.dtype.is_complex
    return alias(_through_parts(alias(x), dtype) if is_complex else _view_dtype(alias(x), dtype=dtype))


def _through_parts(x: Tensor, dtype: DType) -> Tensor:
    """As `dtype_view`, to or from a complex dtype. On the way, a last axis runs over each element of the wider one."""
    old, new = x.dtype.itemsize, dtype.itemsize
    shape = tuple(x.shape) if old == new else (*x.shape[:-1], x.shape[-1] * old // new)
    parts = as_real(x) if x.dtype.is_complex else x
    parts = _reshaped(parts, shape=(*(x.shape if old >= new else shape), max(old, new) // parts.dtype.itemsize))
    parts = dtype_view(parts, dtype.to_real())
    return as_complex(_reshaped(parts, shape=(*shape, 2))) if dtype.is_complex else _reshaped(parts, shape=shape)


def whole(storage: Storage) -> Tensor:
    """A storage's value as a tensor that shares it."""
    result = object.__new__(TensorBase.tensor_type)
    result._storage, result._spec = storage, storage.spec
    return result


def flat_storage(x: TensorBase, dtype: DType | None = None) -> Tensor:
    """The whole storage of `x` as a vector in PyTorch's order of memory, in the dtype of `x` by default.

    It shares that storage, and has no history.
    """
    owner, dtype = whole(root_storage(x)), dtype or x.dtype
    spare = owner._spec.nbytes % dtype.itemsize // owner.dtype.itemsize
    return dtype_view(strided_view(owner, Geometry((owner.shape.numel() - spare,), (1,)), 0), dtype)


def follow_growth(x: TensorBase) -> Storage:
    """The storage of `x`. If a longer one has replaced it, `x` first becomes a view of that."""
    if isinstance(x._storage, Forwarding) and x._storage.is_for_good:
        part = x._storage.part
        x._storage, x._chain, x._viewed = part._storage, chain_of([*part._chain, *x._chain]), None
    return x._storage


def live_base(x: TensorBase) -> Tensor | None:
    """The base of `x`, or None if that has since been given other storage or another view of its storage."""
    base = x._history_base
    if base is not None and base._history_base is not None:
        base = base._history_base  # `as_strided_` has made a view of it
    if base is None or (base._storage is not x._storage and follow_growth(base) is not follow_growth(x)):
        return None
    if not base._chain or leads_to(base, x):
        return base
    return base if not x._chain or _is_by_strides(_fork(base, x)[1]) else None  # with no chain, `resize_` has grown it


def _is_by_strides(steps: Iterable[ViewStep]) -> bool:
    return any(traced_op.name == _as_strided.name for traced_op, _ in steps)


def prepare_write(x: TensorBase) -> None:
    """Have a result of `as_strided` taken again from its base, since a write may cover more of that than its input."""
    if _is_by_strides(x._chain):
        x._viewed = None


def leads_to(start: TensorBase, end: TensorBase) -> bool:
    """Whether one tensor can be taken as a view of another with the same storage."""
    return all(reverse(traced_op) for traced_op, _ in _fork(start, end)[0])


def _fork(a: TensorBase, b: TensorBase) -> tuple[list[ViewStep], list[ViewStep]]:
    """The steps of each tensor after those that they share."""
    first, second = [*a._chain], [*b._chain]
    shared = len([*itertools.takewhile(bool, map(operator.eq, first, second))])
    return first[shared:], second[shared:]


def _steps(base: TensorBase, x: TensorBase) -> list[ViewStep] | None:
    """The steps from a live base to its view. They first undo any later in-place reshaping of the base.

    None if the way leads through parts of the storage that are not the base's.
    """
    if not base._chain:
        return [*x._chain]
    since, own = _fork(base, x)
    back = [(step, numbers) for traced_op, numbers in reversed(since) if (step := reverse(traced_op))]
    return back + own if len(back) == len(since) else None


def taken_from(base: Tensor, x: TensorBase) -> Tensor:
    steps = _steps(base, x)
    if steps is None:
        return through_storage(base, x)
    # With no steps, the base has since been reshaped in place to be just this view.
    return follow(base, steps)[-1] if steps else fitted(base, shape=x.shape, dtype=x.dtype)


def written_base(base: Tensor, view: Tensor, new: Tensor) -> Tensor:
    """A live base, with `new` in the place of its view."""
    steps = _steps(base, view)
    if steps is None:
        part, start = geometry_of(view), storage_offset(view) - storage_offset(base)
        if not (geometry_of(base).is_dense and 0 <= start <= base.shape.numel() - part.reach):
            raise NotImplementedError(
                "a write that records history is not supported through a result of `as_strided` that reaches outside "
                "its base, or whose base has gaps"
            )
        steps = [_last_step(strided_view(alias(base), part, start))]
    return written(base, steps, new)


def written_storage(view: Tensor, new: Tensor) -> Tensor:
    """The value of a view's storage, with `new` in the place of the view."""
    return written(wrap(view._storage.value), [*view._chain], new)


def _last_step(x: Tensor) -> ViewStep:
    assert x._chain
    return x._chain.traced_op, x._chain.numbers


def through_storage(source: Tensor, x: TensorBase) -> Tensor:
    """The values of `x`, with a history that leads to the elements of `source` that lie in the same places."""
    line, part = flat_storage(source), geometry_of(source)
    into = [_last_step(strided_view(line, part, storage_offset(source)))]
    if part.may_overlap:
        source = _sharing_gradient(source, places(line, into), count=line.shape[0])
    out = _last_step(strided_view(line, geometry_of(x), storage_offset(x)))
    return follow(written(line, into, source), [out])[-1]


@composite
def _sharing_gradient(x: Value, places: Value, *, count: int) -> Value:
    """`x`. Elements that have one place share its gradient equally."""
    uses = build.scatter(build.full([count], 0, places.dtype), [places], build.full((), 1, places.dtype), Op.ADD)
    return build.with_gradient(x, lambda g, y, x, uses: [g / uses.to(g.dtype)], x, build.gather(uses, [places]))
