"""What a call must be like, for a trace to be replayed on it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lazygrad.core.aliasing.views import whole
from lazygrad.core.base import Storage
from lazygrad.core.gradients.backward import leads_to
from lazygrad.core.layout.strides import Forwarding
from lazygrad.engine.record.spec import Spec
from lazygrad.tracing.borrowing import is_shared, snapshot
from lazygrad.tracing.boundary import hooks_on, past_of
from lazygrad.tracing.guards import Guards
from lazygrad.tracing.numbers import same_number
from lazygrad.tracing.trace import base_of, kind_of

_ORDINARY = frozenset({Storage})


def sharing(storages: list[Storage]) -> list[int]:
    """For each cell, the first place that has it."""
    first: dict[Storage, int] = {}
    return [first.setdefault(storage, place) for place, storage in enumerate(storages)]


@dataclass
class Conditions:
    """What a call must be like. Its tensors are the arguments, the captured ones, their bases, and gradients."""

    guards: Guards
    fixed: list[tuple[int, Any]]  # number arguments that Python went by
    questions: list[tuple[int, Callable[[Any, Any], Any], Any, bool]]  # and comparisons of the others
    captured: list[Any]
    under: list[int]  # the views whose bases come next
    bases: list[tuple[int, int | None]]  # each view, and its base
    also_captured: list[tuple[int, Any]]
    gradients: list[tuple[int, bool]]  # tensors whose `grad` is read, and whether there is one
    plain: list[tuple[int, Spec, bool]]  # row-major tensors with no view or history, and whether they require grad
    unusual: list[tuple[int, tuple[Any, ...]]]  # the others, with their kinds
    aliases: list[int]  # the tensors that share a cell with another
    sharing: list[int]  # of their cells
    storage_count: int
    unhooked: list[int]  # tensors with history whose gradients are asked for
    unrelated: list[tuple[int, list[int]]]  # a tensor with history, and those that it must not be computed from
    own_storage: set[int]  # tensors for which no snapshot will do: they are written or viewed, or their offset is read

    def match(self, arguments: list[Any], numbers: list[Any]) -> tuple[list[Any], list[Storage]] | None:
        """The tensors and their cells."""
        for place, number in self.fixed:
            if not same_number(numbers[place], number):
                return None
        for place, compare, other, answer in self.questions:
            if compare(numbers[place], other) != answer:
                return None
        for x in arguments:
            if not x.__dict__.keys().isdisjoint(self.guards.unexpected):
                return None
        tensors = arguments + self.captured
        for place in self.under:
            if (base := base_of(tensors[place])) is None:
                return None
            tensors.append(base)
        for place, tensor in self.also_captured:
            if tensors[place] is not tensor:
                return None
        for place, is_present in self.gradients:
            gradient = tensors[place]._grad
            if (gradient is not None) != is_present:
                return None
            if is_present:
                tensors.append(gradient)
        storages = [x._storage for x in tensors]
        for place, spec, requires_grad in self.plain:
            x, storage = tensors[place], storages[place]
            if x._spec is not spec or x._requires_grad is not requires_grad or x._chain or x._result_of:
                return None
            if storage.strides is not None:
                return None
        for place, kind in self.unusual:
            if kind_of(x := tensors[place], kind[-1]) != kind:
                return None
            if not x._requires_grad:
                x._viewed = None  # which would keep the cell's value from being overwritten
        if len(set(storages)) != self.storage_count or (
            (self.aliases or self.bases) and not self._alias_alike(tensors)
        ):
            return None
        if (self.unhooked or self.unrelated) and self._needs_history(tensors):
            return None
        if not self.guards.hold():
            return None
        return (
            (tensors, storages) if _ORDINARY.issuperset(map(type, storages)) or self._take_snapshots(storages) else None
        )

    def allow_snapshots(self, tensors: list[Any], arguments: list[Any]) -> bool:
        """Whether the tensors that stand for arguments will do."""
        return all(x is arguments[place] or place not in self.own_storage for place, x in enumerate(tensors))

    def _take_snapshots(self, storages: list[Storage]) -> bool:
        """Put ordinary cells in place of the shared ones, if the replay only reads those."""
        shared = {place: storage for place, storage in enumerate(storages) if is_shared(storage)}
        if not self.own_storage.isdisjoint(shared) or any(isinstance(storage, Forwarding) for storage in storages):
            return False
        snapshots = {storage: snapshot(whole(storage)) for storage in set(shared.values())}
        for place, storage in shared.items():
            storages[place] = snapshots[storage]
        return True

    def _needs_history(self, tensors: list[Any]) -> bool:
        """Whether a gradient that the function asks for depends on how its tensors were made."""
        for place, others in self.unrelated:
            x = tensors[place]
            if leads_to(past_of(x, base_of(x)), [tensors[i]._result_of or tensors[i] for i in others]):
                return True
        return any(hooks_on(tensors[place]._result_of) for place in self.unhooked)

    def _alias_alike(self, tensors: list[Any]) -> bool:
        """Tensors are told apart by their dictionaries, which twins share."""
        for view, place in self.bases:
            base = base_of(tensors[view])
            if (None if base is None else base.__dict__) is not (None if place is None else tensors[place].__dict__):
                return False
        aliases = [tensors[place] for place in self.aliases]
        is_each_apart = len({id(x.__dict__) for x in aliases}) == len(aliases)
        return is_each_apart and sharing([x._storage for x in aliases]) == self.sharing
