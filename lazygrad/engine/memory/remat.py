"""Recipes stand for values that the program lets go of, and say how to record them again.

They are no part of the recorded program, so no flush counts a value as held because it has a recipe.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple, Protocol, TypeAlias
from weakref import ref

from lazygrad.engine.record.lazy import Lazy, next_serial
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.graph.dtypes import Number
from lazygrad.weak import WeakKeys


class Store(Protocol):
    """Where some values can be had again without computing them, as sharded weights can from the other ranks."""

    first_node: int  # no history from before this serial needs them

    def fetch(self) -> Sequence[Lazy]: ...


class Refill(NamedTuple):
    """One of a store's values, after some calls that each take just the value before."""

    store: Store
    position: int
    calls: tuple[tuple[TracedOp, tuple[Number, ...]], ...] = ()


refills: WeakKeys[Lazy, Refill] = WeakKeys()  # of the values that no recipe should hold


class Region:
    """A stretch of the program whose values are recomputed together, from values that come from outside it."""

    def __init__(self) -> None:
        self.start = next_serial()
        self.gates: list[ref[RematInput]] = []
        self.results: list[ref[Lazy]] = []  # as they were first computed


class RematInput:
    """Where a value enters a region. Once an enclosing region has ended, the source is a recipe of that one."""

    __slots__ = ("region", "spec", "source", "__weakref__")

    def __init__(self, region: Region, source: Lazy) -> None:
        self.region, self.spec = region, source.spec
        self.source: Lazy | RematNode | Refill = refills.get(source, source)
        region.gates.append(ref(self))


class Step:
    """A call, or one result of a call, with the fields of the `Lazy` that it was."""

    __slots__ = ("region", "spec", "action", "inputs", "numbers", "serial", "site")

    def __init__(self, region: Region, value: Lazy, inputs: list[RematNode]) -> None:
        self.region, self.spec, self.inputs = region, value.spec, inputs
        self.action, self.numbers, self.serial = value.action, value.numbers, value.serial
        self.site = value.site if value.is_call else None


RematNode: TypeAlias = RematInput | Step


class RematRecorder:
    """The recipes of a region that has not ended. It knows values by serial, since a reference would hold them."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self._recipes: dict[int, RematNode] = {}

    def computes(self, value: Lazy) -> bool:
        """Whether the region made the value, and could make it again. It could not repeat an upload."""
        if value.serial < self.region.start:
            return False
        return value.buffer is None or type(self._recipes.get(value.serial)) is Step

    def recipe(self, value: Lazy) -> RematNode:
        recipes, stack = self._recipes, [value]
        while stack:
            x = stack[-1]
            if x.serial in recipes:
                stack.pop()
            elif not self._repeats(x):
                recipes[x.serial] = RematInput(self.region, x)
            elif missing := [y for y in x.inputs if y.serial not in recipes]:
                stack += missing
            else:
                recipes[x.serial] = Step(self.region, x, [recipes[y.serial] for y in x.inputs])
        return recipes[value.serial]

    def _repeats(self, value: Lazy) -> bool:
        """A view from outside is taken again too, because what passes through a gate is stored."""
        if value.buffer is not None or (value if value.is_call else value.inputs[0]).action.structure.is_effect:
            return False
        return value.serial >= self.region.start or (value.is_call and value.action.structure.is_free)

    def note_pending(self, recent: list[ref[Lazy]], older: list[ref[Lazy]]) -> None:
        """A flush inside the region is about to put buffers in place of the calls that the recipes need."""
        for value in reversed(list(self._unknown(chain(reversed(recent), reversed(older))))):
            self.recipe(value)

    def _unknown(self, newest_first: Iterable[ref[Lazy]]) -> Iterator[Lazy]:
        for reference in newest_first:
            if (value := reference()) is not None:
                if value.serial < self.region.start:
                    return
                if value.buffer is None and value.serial not in self._recipes:
                    yield value

    def enclose(self, inner: Region) -> None:
        """What an inner region starts from is recomputed too."""
        for reference in inner.gates:
            if (gate := reference()) is not None and type(gate.source) is Lazy:
                gate.source = self.recipe(gate.source)
