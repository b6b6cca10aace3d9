"""What a call must be like, for a trace to be replayed on it."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any

from lazygrad.core.aliasing.views import whole
from lazygrad.core.base import Storage
from lazygrad.core.gradients.backward import leads_to
from lazygrad.core.layout.geometry import Strides
from lazygrad.cpython import DictMemo
from lazygrad.tracing.guards import Guards
from lazygrad.tracing.numbers import Comparison, same_number
from lazygrad.tracing.snapshots import is_shared, snapshot
from lazygrad.tracing.sources import Metadata, base_of, hooks_on, metadata_of, past_of

_attributes = attrgetter("_instance_dict")


def sharing(storages: list[Storage]) -> list[int]:
    """For each storage, the first place that has it."""
    first: dict[Storage, int] = {}
    return [first.setdefault(storage, place) for place, storage in enumerate(storages)]


def _are_plain(tensors: list[Any], expected: dict[int, Metadata]) -> bool:
    """Whether the tensors at these places have their specs and `requires_grad`, and neither views nor history."""
    for place, known in expected.items():
        x = tensors[place]
        if x._spec is not known.spec or x._wants_gradient is not known.requires_grad or x._chain or x._result_of:
            return False
    return True


@dataclass
class Conditions:
    """The tests that a call must pass to use one replay.

    Tensors are named by their place in one list: the arguments, the captured tensors, views' bases, and gradients.
    """

    guards: Guards
    fixed: dict[int, Any]  # the number arguments that must keep their values
    comparisons: dict[int, list[Comparison]]  # what Python has asked of the others
    captured: list[Any]  # the tensors that the function reaches other than as arguments, such as weights
    captured_places: set[int]
    under: list[int]  # the places of views, whose bases follow the captured tensors in the list
    gradients: dict[int, bool]  # the tensors whose `grad` is read, and whether they have one
    bases: dict[int, int | None]  # the base of each view
    also_captured: dict[int, Any]  # the arguments and bases that the function also reaches by another route
    plain: dict[int, Metadata]  # the tensors that are `Source.is_plain`
    unusual: dict[int, Metadata]  # the others
    strides: list[Strides | None]  # of each tensor's storage
    aliases: list[int]  # the tensors that share a storage with another
    sharing: list[int]  # `sharing` of their storages
    storage_count: int
    unhooked: list[int]  # the tensors with history whose gradients are asked for, which must have no hooks
    unrelated: dict[int, list[int]]  # for a tensor with history, those that it must not be computed from
    own_storage: set[int]  # tensors for which no snapshot will do: they are written or viewed, or their offset is read

    def __post_init__(self) -> None:
        self._plain_captured = {place: x for place, x in self.plain.items() if place in self.captured_places}
        self._plain_given = {place: x for place, x in self.plain.items() if place not in self.captured_places}
        self._memo = DictMemo(map(_attributes, self.captured))

    def match(self, arguments: list[Any], numbers: list[Any]) -> tuple[list[Any], list[Storage]] | None:
        """The list of tensors and their storages, or None if the call fails a test."""
        for place, number in self.fixed.items():
            if not same_number(numbers[place], number):
                return None
        for place, comparisons in self.comparisons.items():
            for compare, other, answer in comparisons:
                if compare(numbers[place], other) != answer:
                    return None
        if arguments and not self.guards.unexpected.isdisjoint(chain.from_iterable(map(_attributes, arguments))):
            return None
        tensors = arguments + self.captured
        for place in self.under:
            if (base := base_of(tensors[place])) is None:
                return None
            tensors.append(base)
        for place, tensor in self.also_captured.items():
            if tensors[place] is not tensor:
                return None
        for place, is_present in self.gradients.items():
            gradient = tensors[place]._grad
            if (gradient is not None) != is_present:
                return None
            if is_present:
                tensors.append(gradient)
        storages = [x._storage for x in tensors]
        if not (
            _are_plain(tensors, self._plain_given) and self._memo.passes(_are_plain, tensors, self._plain_captured)
        ):
            return None
        are_ordinary = [storage.strides for storage in storages if type(storage) is Storage] == self.strides
        if not are_ordinary and [storage.strides for storage in storages] != self.strides:
            return None
        for place, known in self.unusual.items():
            if metadata_of(x := tensors[place], known.has_offsets) != known:
                return None
            if not x._wants_gradient:
                x._viewed = None  # which would keep the storage's value from being overwritten
        if len(set(storages)) != self.storage_count:
            return None
        if (self.aliases or self.bases) and not self._alias_alike(tensors):
            return None
        if ((self.unhooked or self.unrelated) and self._needs_history(tensors)) or not self.guards.hold():
            return None
        return (tensors, storages) if are_ordinary or self._take_snapshots(storages) else None

    def allow_snapshots(self, tensors: list[Any], arguments: list[Any]) -> bool:
        """Whether the replay can run on `tensors`, in which snapshots stand for some of the arguments."""
        return all(x is arguments[place] or place not in self.own_storage for place, x in enumerate(tensors))

    def _take_snapshots(self, storages: list[Storage]) -> bool:
        """Put ordinary storages in place of the shared ones, if the replay only reads those."""
        shared = {place: storage for place, storage in enumerate(storages) if is_shared(storage)}
        if not self.own_storage.isdisjoint(shared) or any(storage.is_indirect for storage in storages):
            return False
        snapshots = {storage: snapshot(whole(storage)) for storage in set(shared.values())}
        for place, storage in shared.items():
            storages[place] = snapshots[storage]
        return True

    def _needs_history(self, tensors: list[Any]) -> bool:
        """Whether a gradient that the function asks for depends on how its tensors were made."""
        for place, others in self.unrelated.items():
            x = tensors[place]
            if leads_to(past_of(x, base_of(x)), [tensors[i]._result_of or tensors[i] for i in others]):
                return True
        return any(hooks_on(tensors[place]._result_of) for place in self.unhooked)

    def _alias_alike(self, tensors: list[Any]) -> bool:
        """Whether the tensors are views of each other, and share storage, just as in the trace."""
        for view, place in self.bases.items():
            base = base_of(tensors[view])
            if (None if base is None else base._instance_dict) is not (
                None if place is None else tensors[place]._instance_dict
            ):
                return False
        aliases = [tensors[place] for place in self.aliases]
        is_each_apart = len({id(x._instance_dict) for x in aliases}) == len(aliases)
        return is_each_apart and sharing([x._storage for x in aliases]) == self.sharing
