"""The strides and storage offset that PyTorch would give a tensor. They decide what is a view and what is a copy.

They say nothing of memory, which the compiler lays out as it likes. A storage has the dense strides of its value, and
each view in a tensor's chain leads on from there.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from lazygrad.cache import BoundedCache
from lazygrad.core.aliasing.view_chain import ViewChain
from lazygrad.core.base import Storage, TensorBase, mode
from lazygrad.core.layout.geometry import Geometry, Strides, row_major
from lazygrad.core.layout.rules.common import NUMBER, Result, Rule
from lazygrad.core.layout.rules.results import DEPENDING_ON_HISTORY, REORDERING, REORDERING_ON_CUDA, rule_for
from lazygrad.core.layout.rules.views import placement
from lazygrad.core.layout.unknown import (
    KINDS_OF_LAYOUT,
    Unknown,
    address_alike,
    alternatives,
    any_unknown,
    guessed,
    is_unknown,
)
from lazygrad.core.physical import physical
from lazygrad.core.tracer import current_tracer
from lazygrad.engine.record.spec import Spec
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.graph.ops import Op

Kind = TypeVar("Kind", bound=TensorBase)

MAX_KNOWN = 64  # sets of operand strides that are remembered for one traced operation


class Forwarding(Storage):
    """A storage that stands for a dense part of a larger one. Its `owner` is that part, as a view."""

    __slots__ = ()

    is_indirect = True
    is_for_good = False  # whether it always will, so that its tensors may move to the larger one

    @property
    def part(self) -> TensorBase:
        return self.owner


def root_storage(x: TensorBase) -> Storage:
    """The storage behind any `Forwarding` ones. Two tensors share memory only if they have the same one."""
    storage = x._storage
    while isinstance(storage, Forwarding):
        storage = storage.owner._storage
    return storage


def strides(x: TensorBase) -> Strides:
    link = x._chain
    if not link:
        return tuple(x._storage.strides or row_major(x._spec.shape))  # and never an `Unknown`
    if link.strides is None:
        if link.before and link.before.strides is None:
            _fill_in(link.before, x._storage.strides)
        link.strides = placement(link.traced_op, link.before.strides if link.before else x._storage.strides).strides
    return link.strides


def strides_along(chain: ViewChain, of_storage: Strides | None) -> Strides | None:
    """The strides that a chain leads to. None is row-major."""
    if not chain:
        return of_storage
    _fill_in(chain, of_storage)
    return chain.strides


def _fill_in(known: ViewChain, of_storage: Strides | None) -> None:
    """Give each link its strides. A loop, since a chain may be longer than Python's stack."""
    unknown = []
    while known and known.strides is None:
        unknown.append(known)
        known = known.before
    steps = known.strides if known else of_storage
    for link in reversed(unknown):
        link.strides = steps = placement(link.traced_op, steps).strides


def is_flipped(x: TensorBase) -> bool:
    """Whether its values differ in sign from its storage's: it is a conjugate, or the imaginary part of one."""
    flipped = False
    for view, _ in x._chain:
        if Op.CONJ in view.structure.ops:
            flipped = not flipped
        elif flipped and Op.REAL in view.structure.ops:
            flipped = False
    return flipped


def storage_offset(x: TensorBase) -> int:
    """The `plain_offset`, for code that goes on to find the tensor's values in its storage."""
    if x._chain and is_flipped(x):
        raise NotImplementedError(
            "this is not supported on a tensor whose conjugate bit or negative bit is set: call resolve_conj() or "
            "resolve_neg() first"
        )
    return plain_offset(x)


def plain_offset(x: TensorBase) -> int:
    """Where the tensor starts in its root storage, in elements of its own dtype."""
    storage, total = x._storage, _bytes_before(x)
    while isinstance(storage, Forwarding):
        storage, total = storage.owner._storage, total + _bytes_before(storage.owner)
    return total // x._spec.dtype.itemsize


def _bytes_before(x: TensorBase) -> int:
    """The offset in bytes from the start of its own storage, which may be a `Forwarding` one."""
    current_tracer(even_suspended=True).on_offset_read(x)
    steps, total = x._storage.strides, 0
    for view, numbers in x._chain:
        steps, offset, per_number = placement(view, steps)
        total += offset + sum(int(number) * width for number, width in zip(numbers, per_number, strict=False))
    return total


def geometry_of(x: TensorBase) -> Geometry:
    return Geometry(tuple(x._spec.shape), strides(x))


def is_contiguous(x: TensorBase) -> bool:
    return not (x._chain or x._storage.strides) or _is_contiguous(x._spec.shape, strides(x))


@functools.lru_cache(maxsize=4096)
def _is_contiguous(shape: tuple[int, ...], steps: Strides) -> bool:
    return Geometry(shape, steps).is_contiguous


def repeats_elements(x: TensorBase) -> bool:
    return 0 in strides(x) and geometry_of(x).is_expanded and _has_items(x)


def may_overlap(x: TensorBase) -> bool:
    return _may_overlap(x._spec.shape, strides(x)) and _has_items(x)


def _has_items(x: Any) -> bool:
    """False under a `vmap` over an empty batch, where no elements can overlap."""
    return not mode.levels or 0 not in physical(x).shape


@functools.lru_cache(maxsize=4096)
def _may_overlap(shape: tuple[int, ...], steps: Strides) -> bool:
    return Geometry(shape, steps).may_overlap


def preserved_strides(x: TensorBase) -> Strides | None:
    """The strides of a copy under `preserve_format`. None is row-major."""
    if not x._chain:
        return x._storage.strides
    return guessed(geometry_of(x).preserved) if is_unknown(x) else geometry_of(x).preserved


def gradient_strides(x: TensorBase) -> Strides | None:
    """The strides of its `grad`: its own if they are dense. None is row-major."""
    if not (x._chain or x._storage.strides):
        return None
    part = geometry_of(x)
    if is_unknown(x):
        return guessed(part.strides if part.is_dense else row_major(part.shape))
    return part.strides if part.is_dense and part.strides != row_major(part.shape) else None


def laid_out(x: Kind, steps: Strides | None) -> Kind:
    """`x`, which is new and has no views, with these dense strides. None is row-major. Its values stay as they are."""
    is_plain = steps is None or (steps == row_major(x._spec.shape) and type(steps) is not Unknown)
    x._storage.strides = None if is_plain else steps
    return x


def as_guess(x: Kind) -> Kind:
    """As `forget_strides`, also for a lone element, which `vmap` will repeat for each item."""
    return laid_out(x, guessed(strides(x)))


def laid_like(x: Kind, model: TensorBase) -> Kind:
    """`x`, which is new and has no views, with the strides of a copy of `model`."""
    x._storage.strides = model._storage.strides
    return laid_out(x, preserved_strides(model)) if model._chain else x


class ResultLayout:
    """A traced operation's rule for strides, and what it gave for each set of operand strides."""

    __slots__ = ("rule", "kinds", "static", "minds_history", "known")

    def __init__(self, rule: Rule, kinds: Sequence[Any], static: Mapping[str, Any], minds_history: bool) -> None:
        self.rule, self.kinds, self.static, self.minds_history = rule, kinds, static, minds_history
        self.known: BoundedCache[tuple[Any, ...], list[tuple[int, Strides]]] = BoundedCache(MAX_KNOWN)

    def work_out(self, traced_op: TracedOp, key: tuple[Any, ...]) -> list[tuple[int, Strides]]:
        """The place and strides of each result that is not row-major."""
        given = iter(key)
        operands = tuple(
            Geometry(tuple(kind.shape), next(given) or row_major(kind.shape))
            if isinstance(kind, Spec)
            else (None if kind is None else NUMBER)
            for kind in self.kinds
        )
        found, tracked = [], tuple(given)
        for place, spec in enumerate(traced_op.specs):
            steps = self.rule(Result(spec, operands, self.static, tracked, self.kinds)) if spec.shape else None
            if steps is not None and steps != row_major(spec.shape):
                found.append((place, tuple(steps)))  # a rule may hand on an operand's `Unknown`
        return self.known.put(key, found)

    def guess(self, traced_op: TracedOp, key: tuple[Any, ...], unknown: tuple[bool, ...]) -> list[tuple[int, Strides]]:
        """As `work_out`, where those tensors have unknown strides. So has each result that depends on them."""
        if (found := self.known.get((key, unknown))) is not None:
            return found
        shapes = [tuple(kind.shape) for kind in self.kinds if isinstance(kind, Spec)]
        best, others = dict(self.work_out(traced_op, key)), []
        for kind in range(KINDS_OF_LAYOUT):
            operands = zip(shapes, key, unknown, strict=False)
            varied = [alternatives(shape)[kind] if is_free else steps for shape, steps, is_free in operands]
            others.append(dict(self.work_out(traced_op, (*varied, *key[len(shapes) :]))))
        for place, spec in enumerate(traced_op.specs):
            if not all(address_alike(spec.shape, best.get(place), other.get(place)) for other in others):
                best[place] = guessed(best.get(place) or row_major(spec.shape))
        return self.known.put((key, unknown), [*best.items()])


def attach_layout(traced_op: TracedOp, kinds: Sequence[Any], static: Mapping[str, Any]) -> None:
    """Give a new `TracedOp` its rule for strides. `kinds` has a `Spec` for a tensor, a type for a number, or None."""
    if (rule := rule_for(traced_op)) is not None:
        traced_op.layout = ResultLayout(rule, kinds, static, traced_op.name in DEPENDING_ON_HISTORY)
        reordering = REORDERING_ON_CUDA if traced_op.device.startswith("cuda") else REORDERING
        traced_op.has_layout = traced_op.name in reordering or any(0 in spec.shape for spec in traced_op.specs)


def lay_out(traced_op: TracedOp, tensors: Sequence[TensorBase], results: Sequence[TensorBase]) -> None:
    """Give the results of a call the strides that PyTorch would."""
    layout = traced_op.layout
    key: tuple[Any, ...] = tuple(
        [(x._chain.strides or strides(x)) if x._chain else x._storage.strides for x in tensors]
    )
    if layout.minds_history:
        key += tuple([mode.grad and x._wants_gradient for x in tensors])
    if any_unknown and True in (unknown := tuple(map(is_unknown, tensors))):
        found = layout.guess(traced_op, key, unknown)
    else:
        found = layout.known.get(key)
    for place, steps in layout.work_out(traced_op, key) if found is None else found:
        results[place]._storage.strides = steps
