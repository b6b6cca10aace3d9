"""The level of `vmap`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from lazygrad.autodiff import batching
from lazygrad.core.aliasing.repeats import doubt_repeats, repeating_axes
from lazygrad.core.aliasing.writes import assign
from lazygrad.core.base import Storage, Tensor, mode, wrap
from lazygrad.core.gradients.history import apply
from lazygrad.core.layout import strides
from lazygrad.core.layout.geometry import Geometry, Strides, row_major
from lazygrad.core.layout.rules.doubts import is_batch_known
from lazygrad.core.layout.unknown import Unknown, any_unknown, forget_strides, is_unknown
from lazygrad.core.mode_switch import ModeSwitch
from lazygrad.core.physical import Batched
from lazygrad.core.sharing.saved_values import note_copy, pass_original_on
from lazygrad.core.unknown_layouts import unknown_gradient_sharing
from lazygrad.engine.record.sites import Site
from lazygrad.engine.record.traced_op import TracedOp, derived
from lazygrad.graph.dtypes import Number
from lazygrad.graph.graph import Graph
from lazygrad.graph.ops import COMPLEX_VIEWS, VIEWS, Op
from lazygrad.graph.value import placeholder
from lazygrad.transforms.interleaving import Operand, folded_strides, is_interleaved, order_of, whole_strides
from lazygrad.transforms.level import Level
from lazygrad.transforms.opaque import Opaque, Outputs
from lazygrad.transforms.proxy import Proxy
from lazygrad.transforms.steps import has_history, snapshot, viewed, with_strides
from lazygrad.transforms.ties import is_tie, tied
from lazygrad.transforms.unlinked import Unlinked, unlinked
from lazygrad.weak import WeakKeys


class _Derived(NamedTuple):
    traced_op: TracedOp
    is_batched: tuple[bool, ...]  # for each result
    folded: Strides | None  # what `folded_strides` gives for the first, if that is batched
    is_known: bool  # whether the strides of the results are, if the operands are in order


@derived
def _derive(single: TracedOp, operands: tuple[bool, ...], batch: batching.Batch) -> _Derived:
    """The operation for a batch. `operands` says which of the tensors are batched."""
    graph = single.graph
    chosen = [x for x, is_batched in zip(graph.inputs, operands, strict=False) if is_batched]
    given = {x: placeholder((batch.size, *x.shape), x.dtype) for x in chosen}
    outputs = batching.batched(graph.outputs, given, batch)
    many = Graph(tuple(given.get(x, x) for x in graph.inputs), tuple(outputs))
    traced_op = TracedOp(f"batched_{single.name}", many, single.device, single.changing, single.single)
    traced_op.floating, traced_op.writable_rank = single.floating, single.writable_rank
    is_batched = tuple(y.ndim > x.ndim for x, y in zip(graph.outputs, outputs, strict=True))
    folded = folded_strides(single, batch.size, operands, [x.ndim for x in graph.inputs[: len(operands)]])
    if single.static is not None or single.unbatched is not None:
        traced_op.unbatched = single  # which gives its strides
    return _Derived(traced_op, is_batched, folded if is_batched[0] else None, is_batch_known(single, True, True))


def _strides_of(storage: Storage) -> Strides:
    return storage.strides or row_major(storage.spec.shape)


class Batch(Level):
    has_items = True
    keeps_derivatives = False
    has_guessed_items = False  # whether `hide_layout` has given items to a tensor that may have none in PyTorch

    def __init__(self, size: int, randomness: str = "error") -> None:
        self.size, self.randomness = size, randomness
        self._keys: set[int] = set()  # of the draws that differ between items. Derivatives draw with them again.
        self.interleaved: WeakKeys[Storage, Strides] = WeakKeys()

    def owns(self, value: Any) -> bool:
        return type(value) is Batched and value.level is self

    def items(self, x: Tensor) -> Tensor:
        """The tensor with all items of a batched one, or else that one."""
        value: Any = x._value()
        return value.items if type(value) is Batched and value.level is self else x

    def all_items(self, x: Tensor) -> Tensor:
        """As `items`, but one that is not batched is repeated."""
        return self.lowered(x) if self.owns(x._value()) else x.expand(self.size, *x.shape)

    def lowered(self, x: Tensor) -> Tensor:
        return snapshot(self.items(x))

    def raised(self, x: Tensor) -> Tensor:
        return wrap(Batched(self, x))  # type: ignore[arg-type]

    def drew(self, key: int) -> None:
        if self.randomness == "error":
            raise RuntimeError(
                "vmap: a random operation was called in randomness error mode. Pass randomness='different' or 'same', "
                "or draw outside the function."
            )
        if self.randomness == "different":
            self._keys.add(key)

    def call(
        self, traced_op: TracedOp, tensors: Sequence[Tensor], numbers: tuple[Number, ...], site: Site | None
    ) -> list[Tensor]:
        operands = [*map(pass_original_on, tensors, map(self.items, tensors))]
        are_batched = tuple(map(operator.is_not, operands, tensors))
        draws_differ = not self._keys.isdisjoint(numbers)
        if not (draws_differ or True in are_batched):
            results = apply(traced_op, tensors, numbers, site)
            if any_unknown and any(map(is_unknown, tensors)):  # which may have items in PyTorch, as these then have
                return [*map(strides.as_guess, results)]
            return results
        derived = _derive(traced_op, are_batched, batching.Batch(self.size, draws_differ))
        layouts: tuple[Operand, ...] = ()
        is_known = derived.is_known
        if [x for x in tensors if x._chain or x._storage.strides is not None or x._storage in self.interleaved]:
            layouts = tuple(map(self._operand, tensors))
            in_order, is_known = order_of(traced_op, self.size, layouts, tuple(map(is_unknown, tensors)))
            for x, items, is_in_order in zip(tensors, operands, in_order, strict=True):
                if not is_in_order and items is not x and items._storage.strides is None:
                    forget_strides(items)  # which its gradient would take to be row-major
        results = apply(derived.traced_op, operands, numbers, site)
        for n, is_batched in enumerate(derived.is_batched):
            if is_batched:
                results[n] = self.raised(results[n])
        if traced_op.layout is not None:
            strides.lay_out(traced_op, tensors, results)
            if layouts:
                self._interleave(traced_op, layouts, results)
        if derived.folded is not None and results[0]._storage.strides is None:
            self.interleaved[results[0]._storage] = derived.folded
            with_strides(results[0], derived.folded[1:])
        for y, is_batched in () if is_known else zip(results, derived.is_batched, strict=True):
            if is_batched:
                forget_strides(y)
        return results

    def _operand(self, x: Tensor) -> Operand:
        return self._batch_stride(x._storage) if self.owns(x._value()) else None, strides.strides(x)

    def _batch_stride(self, storage: Storage) -> int:
        steps = self.interleaved.get(storage)
        return steps[0] if steps and steps[1:] == _strides_of(storage) else storage.spec.shape.numel()

    def _interleave(self, traced_op: TracedOp, operands: tuple[Operand, ...], results: Sequence[Tensor]) -> None:
        for y, whole in zip(results, whole_strides(traced_op, self.size, operands), strict=True):
            if whole is not None and self.owns(y._value()):
                self.interleaved[y._storage] = whole
                with_strides(y, whole[1:])

    def lay_out_like(self, model: Tensor, x: Tensor) -> None:
        if is_unknown(model):
            forget_strides(x)
        elif model._storage in self.interleaved and self.owns(x._value()):
            shape = (self.size, *model.shape)
            if strides.geometry_of(model).is_expanded:
                forget_strides(x)
            whole = Geometry(shape, (self._batch_stride(model._storage), *strides.strides(model))).preserved
            if is_interleaved(Geometry(shape, whole)):
                self.interleaved[x._storage] = whole
                with_strides(x, whole[1:])

    def keep_gaps(self, model: Tensor, x: Tensor) -> None:
        if (steps := self.interleaved.get(model._storage)) and steps[1:] == _strides_of(model._storage):
            self.interleaved[x._storage] = (steps[0], *(own := strides.strides(model)))
            with_strides(x, own)

    def call_opaque(self, operation: Opaque, given: Sequence[Any], lowered: Sequence[Any]) -> tuple[Outputs, Outputs]:
        with self.below():
            in_dims = [None if x is y else 0 for x, y in zip(given, lowered, strict=True)]
            outputs, dims = operation.map(self, lowered, in_dims)
            pairs = zip(outputs, dims, strict=True)
            return outputs, tuple(y if dim is None else self.raised(snapshot(y.movedim(dim, 0))) for y, dim in pairs)

    def enter(self, source: Tensor) -> Tensor:
        """One item of a tensor whose first axis is the batch. This is the innermost level."""

        def write(old: Batched, new: Batched) -> None:
            assign(source, new.items)
            if source._edge() is not None:
                new.items = snapshot(source)  # so that what follows has the source in its history

        storage = Proxy(source, lambda: Batched(self, snapshot(source)), write)
        if is_interleaved(whole := strides.geometry_of(source)):
            self.interleaved[storage] = whole.strides
        item = storage.tensor(strides.strides(source)[1:])
        is_inside = any(source._storage in level.interleaved for level in mode.levels[:-1])  # an outer batch's place
        return forget_strides(item) if is_inside else item

    def leave(self, x: Tensor, storages: dict[Storage, Tensor]) -> Tensor:
        """All items of a batched tensor whose view is not stale. Views of one storage stay so, through `storages`."""
        storage, items = x._storage, self.items(x)
        if isinstance(storage, Proxy) and storage.level is not self:
            return snapshot(items)  # the input of a transform that has ended
        if isinstance(storage, Unlinked):
            return unlinked(items, storage.source)
        if storage not in storages:
            storages[storage] = storage.source if isinstance(storage, Proxy) else self._storage(storage)
        path = []
        for traced_op, numbers in x._chain:
            if not all(
                node.op in VIEWS | COMPLEX_VIEWS or not node.ndim or node.op is Op.INPUT
                for node in traced_op.body.nodes
            ):
                # A view as another dtype has no batched form that is a view.
                return unlinked(items, storage) if isinstance(storage, Proxy) else snapshot(items)
            path.append((self._view_of_all(traced_op), numbers))
        if not path:
            return storages[storage]
        if any(is_tie(traced_op) for traced_op, _ in path):
            return tied(storages[storage], path, snapshot(items))
        with ModeSwitch(mode.grad and has_history(items, mode.levels)):
            take = unknown_gradient_sharing(viewed) if storage.version else viewed  # as in `Aliasing._replay`
            return take(storages[storage], path)

    def _view_of_all(self, view: TracedOp) -> TracedOp:
        batched = _derive(view, (True,), batching.Batch(self.size, False)).traced_op
        batched.unbatched = view  # also for the inverse of a view, which has no static arguments
        return batched

    def _storage(self, storage: Storage) -> Tensor:
        items = self.items(wrap(storage.value))
        result = snapshot(items)
        note_copy(result, items._storage, result._value())  # a gradient may have saved `items`
        strides.laid_out(result, (self._batch_stride(storage), *_strides_of(storage)))
        if type(storage.strides) is Unknown:
            batch_axis = [-result.ndim] if self.has_guessed_items else []
            doubt_repeats(forget_strides(result), [*batch_axis, *repeating_axes(storage)])
        return result
