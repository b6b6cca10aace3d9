"""Applies a traced operation to tensors, and keeps what its gradient will need."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from enum import Enum, auto
from typing import Any, Protocol, TypeAlias
from weakref import ref

import numpy as np

from lazygrad.core.aliasing.view_chain import ViewChain
from lazygrad.core.base import Edge, Storage, Tensor, TensorBase, mode, tracking, wrap
from lazygrad.core.gradients.compared import compared
from lazygrad.core.gradients.derivation import derive
from lazygrad.core.gradients.packing import Packed, SavedHooks, active_hooks, hooked, probe_hooks
from lazygrad.core.layout import strides
from lazygrad.core.sharing.saved_values import (
    Original,
    original_of,
    originals,
    saves_as_in_pytorch,
    set_original,
    value_for_gradient,
)
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.sites import Site, here
from lazygrad.engine.record.spec import Spec
from lazygrad.engine.record.traced_op import Gradient, TracedOp
from lazygrad.engine.recorder import record, thread
from lazygrad.graph.dtypes import Number
from lazygrad.graph.ops import Op
from lazygrad.weak import WeakKeys

_serials = itertools.count()
next_serial = _serials.__next__  # which is greater than that of every node so far
_value_of = TensorBase._value
_new = object.__new__

# `(value, storage, version)`: a saved value, and what shows a later write to it. It is a plain tuple, as an `Edge` is.
# Inside a checkpoint, the value is a `RematNode`.
Saved: TypeAlias = tuple[Any, Storage, int]
# Stands in a `Saved` for a storage whose writes need no check. Its version stays 0.
UNWATCHED = Storage(None)  # type: ignore[arg-type]
_shared_until: WeakKeys[Storage, int] = WeakKeys()  # by storage, the node serial at which its sharing last ended
_latest_end = -1  # the greatest of those, which spares later nodes the lookup


class ReadListener(Protocol):
    """A running checkpoint, which must know what its function reads."""

    def note(self, tensors: Sequence[Tensor], values: Sequence[Lazy]) -> None:
        """A call reads these values in place of the tensors."""

    def note_picked(self, x: Tensor, value: Lazy, pick: Callable[[], np.ndarray]) -> None:
        """The value has some elements of `x`, which is shared. `pick` gives what they are when it is called."""

    def note_result_read(self, x: Tensor) -> None:
        """Python is about to get its values, as from `item`."""

    def note_write(self, x: Tensor) -> None:
        """It is about to be written to."""


read_listeners: list[ReadListener] = []  # of all threads


def note_end_of_sharing(storage: Storage) -> None:
    global _latest_end
    _shared_until[storage] = _latest_end = next(_serials)


def note_reads(tensors: Sequence[Tensor], values: Sequence[Lazy]) -> None:
    for listener in tuple(read_listeners):
        listener.note(tensors, values)


def was_shared(storage: Storage) -> bool:
    return storage.shared is not None or storage in _shared_until


def was_shared_since(node: Node, storage: Storage) -> bool:
    """Whether something else, such as an array, may have written to the storage since the node was made."""
    return storage.shared is not None or (_latest_end > node.serial and _shared_until.get(storage, 0) > node.serial)


def check_original(node: Node, original: Original | None, reader: str = "a gradient") -> None:
    """Raise if an array has changed the tensor of which the node saved a copy."""
    if original is not None and was_shared_since(node, original.storage):
        original.check_unchanged(reader)


class Doubt(Enum):
    """What is unknown of the gradients that PyTorch would have in place of a node's."""

    STRIDES = auto()
    SHARING = auto()  # also whether they are views of the result's gradient


class Node:
    """One step of history. Later nodes have greater serials, which gives the backward pass its order."""

    hooks: dict[int, dict[Any, Any]] | None = None  # on the gradient of each result
    is_rematerialized = False  # whether its saved values are dropped, and must be recomputed or fetched again
    doubt: Doubt | None = None
    runs_without_gradients = False  # whether a pass pulls it even if the nodes on the way have given it None
    is_bypass = False  # whether its edges skip older nodes, as those of a fused operation do. See `choose_route`.

    def __init__(self, edges: Sequence[Edge], specs: Sequence[Spec]) -> None:
        self.edges = edges  # one for each tensor operand
        self.specs = specs  # of the results
        self.serial = next(_serials)

    def name(self) -> str:
        return type(self).__name__

    def __repr__(self) -> str:
        return f"<{self.name()}>"

    @property
    def next_functions(self) -> Any:
        """Not an `AttributeError`, or a walk that tests for it would find an empty history."""
        raise NotImplementedError("grad_fn.next_functions is not supported: history has other nodes than PyTorch's")

    def pull(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        """From a gradient or None for each result, the same for each edge."""
        raise NotImplementedError

    def choose_route(self, targets: Container[Any]) -> None:
        """Lets a bypass point its edges back at the nodes that it skips, before a pass to `targets` follows them."""

    def release(self) -> None:
        """Drop what was saved for `pull`."""

    def saved_values(self) -> list[Saved]:
        return []

    def replace_saved(self, saved: Sequence[Saved]) -> None:
        """Swap what was saved for these entries, one for each of `saved_values`."""


def cast_doubt(edges: list[Edge], since: int, doubt: Doubt) -> None:
    """Give the doubt to the nodes behind those edges whose serials are greater than `since`."""
    seen = set()
    while edges:
        if type(edge := edges.pop()) is tuple and (node := edge[0]).serial > since and node not in seen:
            seen.add(node)
            node.doubt = doubt
            edges += node.edges


class GradNode(Node):
    """The history of a composite. Its gradient is one more call, derived once for each traced operation."""

    # `remember` sets these. An `__init__` would add a third to its cost.
    traced_op: TracedOp
    gradient: Gradient  # for the case that every result gets one
    numbers: tuple[Number, ...]
    site: Site | None
    saved: dict[int, tuple[Lazy, Storage, int]] | None  # by place among the operands and results. None once freed.
    chains: Mapping[int, ViewChain] = {}  # of the saved tensors that are views
    operand_layouts: Sequence[
        tuple[ViewChain, Any]
    ] = ()  # each one's chain and storage's strides, unless all are plain

    def name(self) -> str:
        return f"{self.traced_op.name}_grad"

    def gradient_for(self, given: tuple[int, ...]) -> Gradient:
        """The gradient of a call with several results, of which these have a gradient."""
        forward, needs = self.traced_op, self.gradient.needs
        return forward.gradients.get((needs, given)) or derive(forward, needs, given)

    def _for_some(self, gradients: Sequence[Any]) -> tuple[Gradient, list[Any]]:
        given = tuple([i for i, g in enumerate(gradients) if g is not None])
        return self.gradient_for(given), [gradients[i] for i in given]

    def pull(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        gradient, seeds = (self.gradient, gradients) if self.traced_op.single else self._for_some(gradients)
        traced_op, wanted, saved = gradient.traced_op, gradient.wanted, gradient.saved
        if mode.grad or mode.levels:
            kept = [self._with_history(i) if mode.grad else wrap(self.restore(i)) for i in saved]
            if mode.grad and kept and (places := compared(traced_op)):
                kept = [x.detach() if place in places else x for place, x in enumerate(kept)]
            results = apply(traced_op, [*kept, *seeds], self.numbers, self.site)
        else:
            values = (*map(self.restore, saved), *map(_value_of, seeds))  # type: ignore[arg-type]
            results = [*map(wrap, record(traced_op, values, self.numbers, self.site))]
        if len(wanted) == len(self.edges):
            return results
        pulled: list[Tensor | None] = [None] * len(self.edges)
        for place, i in enumerate(wanted):
            pulled[i] = results[place]
        return pulled

    def pull_values(self, seeds: Sequence[Any]) -> tuple[Sequence[int], Sequence[Lazy]]:
        """As `pull`, where no one needs tensors. It takes values or tensors, and gives edges' places and values."""
        gradient = self.gradient
        if not self.traced_op.single:
            gradient, seeds = self._for_some(seeds)
        values = []
        for i in gradient.saved:
            values.append(self.restore(i))
        for x in seeds:
            values.append(x if type(x) is Lazy else x._value())
        if gradient.is_identity:
            return gradient.wanted, values * len(gradient.wanted)
        return gradient.wanted, record(gradient.traced_op, tuple(values), self.numbers, self.site)

    def restore(self, i: int) -> Lazy:
        """The saved value at that place among the operands and results. It raises if that is freed or changed."""
        if self.saved is None:
            raise RuntimeError(
                f"Trying to backward through the graph a second time: what {self.traced_op.name} saved has been "
                "freed. Pass retain_graph=True to the first backward."
            )
        value, storage, version = self.saved[i]
        if storage.version == version and storage.shared is None and self.serial > _latest_end and not originals:
            return value
        if storage.version != version and len(value.spec.shape) < self.traced_op.writable_rank:
            raise RuntimeError(
                f"a tensor of shape {tuple(value.spec.shape)} that the gradient of {self.traced_op.name} needs has "
                f"been modified by an inplace operation: it is at version {storage.version}, and was at {version}"
            )
        if originals:
            check_original(self, original_of(storage))
        if was_shared_since(self, storage) and storage.version == version:
            return value_for_gradient(self, value, storage, self.chains.get(i, ()))
        return value

    def saved_for(self, is_wanted: Callable[[Edge], bool]) -> dict[int, Saved] | None:
        """`saved`, where a write is no error if only the gradients of unwanted edges read that value."""
        saved = self.saved
        if not saved or all(storage.version == version for _, storage, version in saved.values()):
            return saved
        needs = sum(is_wanted(edge) << bit for bit, edge in enumerate(reversed(self.edges)))
        read = (self.traced_op.gradients.get(needs) or derive(self.traced_op, needs, None)).saved
        spare = {i: wrap(value)._storage for i, (value, _, _) in saved.items() if i not in read}
        return saved | {i: (saved[i][0], storage, storage.version) for i, storage in spare.items()}

    def _attached(self, i: int, value: Lazy) -> Tensor:
        edge = self.edges[i] if i < len(self.edges) else (self, i - len(self.edges))
        return wrap(value, edge if value.spec.dtype.is_inexact else None)  # type: ignore[arg-type]

    def _with_history(self, i: int) -> Tensor:
        x = self._attached(i, value := self.restore(i))
        _, storage, version = self.saved[i]  # type: ignore[index]
        # The second gradient may save `x`, and an array may change the tensor that it stands for until then.
        set_original(x._storage, original_of(storage) or Original(value, storage, version, self.chains.get(i, ())))
        return x

    def release(self) -> None:
        if self.saved:
            self.saved = None

    def saved_values(self) -> list[Saved]:
        return [*self.saved.values()] if self.saved else []

    def replace_saved(self, saved: Sequence[Saved]) -> None:
        if self.saved:
            self.saved = dict(zip(self.saved, saved, strict=True))

    def follow(self, old: Storage, new: Tensor) -> None:
        """Watch `new` for writes in place of `old`, after an in-place operation has stored a result there."""
        if new._chain or new._storage.strides:  # the call had a row-major snapshot of it
            others = self.operand_layouts[1:] or [((), None)] * (len(self.edges) - 1)
            self.operand_layouts = [(new._chain, new._storage.strides), *others]
        for i, (value, storage, _) in (self.saved or {}).items():
            if storage is old and self.saved:
                self.saved[i] = (value, new._storage, new._storage.version)
                self.chains = {**self.chains, i: new._chain}


class PackedGradNode(GradNode):
    """The history of a composite under hooks for saved tensors. As in PyTorch, no write to one of them is an error."""

    def pack(self, hooks: SavedHooks, tensors: Sequence[Tensor]) -> None:
        saved, self.saved, self.packed = self.saved or {}, {}, {}
        is_as_in_pytorch = saves_as_in_pytorch(self.traced_op.name)
        for i, (value, _, _) in saved.items():
            is_private = tensors[i].ndim >= self.traced_op.writable_rank  # so no later write may reach the gradient
            self.packed[i] = Packed(hooks, wrap(value) if is_private else tensors[i], is_as_in_pytorch)
        if not saved and Op.RANDOM in self.traced_op.structure.ops:  # PyTorch saves the mask that is drawn again here
            probe_hooks(tensors[-1:], [(self, position) for position in self.traced_op.floating])

    def restore(self, i: int) -> Lazy:
        return super().restore(i) if self.saved is None else self.packed[i].value()

    def _with_history(self, i: int) -> Tensor:
        return self._attached(i, self.restore(i))

    def release(self) -> None:
        if self.packed:
            self.saved, self.packed = None, {}


def _precedes_leaf(x: Tensor) -> bool:
    """Whether it is a view that was taken before its base was made to require grad, and has no history."""
    base = x._history_base
    return base is not None and base._wants_gradient and base._result_of is None and x._edge() is None


def as_operand(view: Tensor) -> Tensor:
    """The tensor, or if it `_precedes_leaf`, the same view as one taken under `no_grad`.

    In PyTorch work on either requires grad, and the base gets none.
    """
    if not _precedes_leaf(view):
        return view
    x = object.__new__(TensorBase.tensor_type)
    x._storage, x._spec, x._chain, x._viewed = view._storage, view._spec, view._chain, view._viewed
    x._wants_gradient, x._cut_from = True, ref(view._history_base)
    return x


def call(traced_op: TracedOp, tensors: Sequence[Tensor], numbers: tuple[Number, ...], site: Site | None = None) -> Any:
    """The result of one call, or the tuple of them, with strides and history. A gradient has its call's site."""
    site = site or thread.tape.site or here(traced_op.depth)
    if mode.levels:
        results = mode.levels[-1].apply(traced_op, tensors, numbers, site)
        return results[0] if traced_op.single else tuple(results)
    values = []
    strided, tracked = traced_op.has_layout, False
    for x in tensors:
        storage = x._storage
        if x._chain:
            values.append(x._value())
            strided = True
            if x._cut_base is not None:
                x._edge()  # a write may have made it a view of its base again
            elif not x._wants_gradient and x._history_base is not None and _precedes_leaf(x):
                return call(traced_op, [*map(as_operand, tensors)], numbers, site)
        else:
            values.append(storage.value)
            if storage.strides is not None:
                strided = True
        if not tracked:
            tracked = x._wants_gradient
    if read_listeners and traced_op.static is None:  # a view reads nothing, and its users read only their part
        note_reads(tensors, values)
    recorded = record(traced_op, tuple(values), numbers, site)
    results = (wrap(recorded[0]),) if traced_op.single else tuple(map(wrap, recorded))
    if strided and traced_op.layout is not None:
        strides.lay_out(traced_op, tensors, results)
    if tracked and traced_op.floating and mode.grad:
        node = remember(traced_op, tensors, numbers, results, site, values)
        if strided and traced_op.static is None:
            node.operand_layouts = [(x._chain, x._storage.strides) for x in tensors]
    return results[0] if traced_op.single else results


def apply(
    traced_op: TracedOp, tensors: Sequence[Tensor], numbers: tuple[Number, ...], site: Site | None = None
) -> list[Tensor]:
    """As `call`, with a list for any number of results."""
    results = call(traced_op, tensors, numbers, site)
    return [results] if traced_op.single else list(results)


def remember(
    traced_op: TracedOp,
    tensors: Sequence[Tensor],
    numbers: tuple[Any, ...],
    results: Sequence[Tensor],
    site: Site | None,
    values: Sequence[Lazy] = (),
) -> GradNode:
    """Make the `GradNode` of a call, and give it to the floating results as their history.

    `values` are those of the tensors, and spare a second snapshot of a shared one.
    """
    edges: list[Edge] = []
    needs = 0
    for x in tensors:
        needs += needs
        if x._wants_gradient:
            edge = x._result_of
            edges.append(x if edge is None else edge)
            needs += 1
        else:
            edges.append(None)
    hooks = active_hooks() if hooked else None
    node = _new(GradNode if hooks is None else PackedGradNode)
    node.edges, node.specs, node.serial = edges, traced_op.specs, next(_serials)
    node.traced_op, node.numbers, node.site = traced_op, numbers, site
    node.gradient = gradient = traced_op.gradients.get(needs) or derive(traced_op, needs, None)
    node.saved = saved = {}
    for i in gradient.saved:
        x = tensors[i] if i < traced_op.arity else results[i - traced_op.arity]
        storage = x._storage
        saved[i] = (values[i] if i < len(values) else x._value(), storage, storage.version)
        if x._chain:
            node.chains = {**node.chains, i: x._chain}
    if hooks is not None:
        node.pack(hooks, (*tensors, *results))  # type: ignore[attr-defined]
    for position in traced_op.floating:
        x = results[position]
        x._result_of, x._wants_gradient = (node, position), True
    if mode.observer is not None:
        mode.observer.recorded(node, results)
    if tracking and mode.tracked is not None:
        mode.tracked += map(ref, results)
    return node
