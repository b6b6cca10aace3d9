"""Rematerialization: a copy of recorded calls, from which values that the program has dropped are recorded again.

    recorded    x ──> matmul ──> relu         a `Lazy` holds its inputs, so a flush would have to store them
    copy        RematInput(x) ──> RematCall(matmul) ──> RematCall(relu)        only `x` is held

`RematRecorder` makes the copy during the forward pass, and `recompute.py` records it again in the backward pass.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, Protocol, TypeAlias
from weakref import ref

from lazygrad.engine.flush.executor import walking
from lazygrad.engine.record.lazy import Lazy, next_serial
from lazygrad.engine.record.traced_op import TracedOp
from lazygrad.graph.dtypes import Number
from lazygrad.weak import WeakKeys


class Store(Protocol):
    """A source of values that are fetched again and not recomputed, as sharded weights are from the other ranks."""

    first_node: int  # the serial of the first gradient node that can need them
    unit: Any  # two stores of one unit have the same values

    def fetch(self) -> Sequence[Lazy]: ...


class Refill(NamedTuple):
    """How to get a value again: fetch one of a store's values, and apply a chain of one-operand calls to it."""

    store: Store
    position: int
    calls: tuple[tuple[TracedOp, tuple[Number, ...]], ...] = ()


refills: WeakKeys[Lazy, Refill] = WeakKeys()  # for the values that a `RematInput` must not keep alive


class Region:
    """A stretch of the program whose values are recomputed together, from values that come from outside it."""

    def __init__(self) -> None:
        self.start = next_serial()
        self.entries: list[ref[RematInput]] = []
        self.results: list[ref[Lazy]] = []  # its outputs in the forward pass


class RematInput:
    """A value that enters a region. Once an enclosing region has ended, the source is a node of that region."""

    __slots__ = ("region", "spec", "source", "__weakref__")

    def __init__(self, region: Region, source: Lazy) -> None:
        self.region, self.spec = region, source.spec
        self.source: Lazy | RematNode | Refill = refills.get(source, source)
        region.entries.append(ref(self))


class RematCall:
    """The copy of a call, or of one result of a call. Unlike a `Lazy`, it keeps its inputs after a flush."""

    __slots__ = ("region", "spec", "action", "inputs", "numbers", "serial", "site", "__weakref__")

    def __init__(self, region: Region, value: Lazy, inputs: list[RematNode]) -> None:
        self.region, self.spec, self.inputs = region, value.spec, inputs
        self.action: TracedOp | int = value.traced_op if value.is_call else value.position
        self.numbers, self.serial = value.numbers, value.serial
        self.site = value.site if value.is_call else None


RematNode: TypeAlias = RematInput | RematCall


class RematRecorder:
    """Copies the calls of a running region. It knows values by serial, since a reference would keep them alive."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self._nodes: dict[int, RematNode] = {}

    def computes(self, value: Lazy) -> bool:
        """Whether the region made the value, and could make it again. It could not repeat an upload."""
        if value.serial < self.region.start:
            return False
        return value.buffer is None or type(self._nodes.get(value.serial)) is RematCall

    def copies_of(self, serials: Iterable[int]) -> list[RematNode]:
        """The nodes that the copy so far has for the values with those serials."""
        return [self._nodes[serial] for serial in serials if serial in self._nodes]

    @walking
    def nodes_for(self, values: Sequence[Lazy]) -> list[RematNode]:
        """The copies of values, and of the calls back to the region's inputs. Each call has a cost, so pass many."""
        return [*map(self._copy, values)]

    def _copy(self, value: Lazy) -> RematNode:
        nodes, stack = self._nodes, [value]
        while stack:
            x = stack[-1]
            if x.serial in nodes:
                stack.pop()
            elif not self._repeats(x):
                nodes[x.serial] = RematInput(self.region, x)
            elif missing := [y for y in x.inputs if y.serial not in nodes]:
                stack += missing
            else:
                nodes[x.serial] = RematCall(self.region, x, [nodes[y.serial] for y in x.inputs])
        return nodes[value.serial]

    def _repeats(self, value: Lazy) -> bool:
        """Whether the value is recomputed. A view from outside is, because a `RematInput`'s value must be stored."""
        if value.buffer is not None or (value if value.is_call else value.inputs[0]).traced_op.structure.is_effect:
            return False
        return value.serial >= self.region.start or (value.is_call and value.traced_op.structure.is_free)

    def note_pending(self, recent: list[ref[Lazy]], older: list[ref[Lazy]]) -> None:
        """Copy the region's pending calls now, because a flush is about to replace them with buffers."""
        for value in reversed(list(self._unknown(chain(reversed(recent), reversed(older))))):
            self._copy(value)

    def _unknown(self, newest_first: Iterable[ref[Lazy]]) -> Iterator[Lazy]:
        for reference in newest_first:
            if (value := reference()) is not None:
                if value.serial < self.region.start:
                    return
                if value.buffer is None and value.serial not in self._nodes:
                    yield value

    def enclose(self, inner: Region) -> None:
        """Let the inputs of a nested region be recomputed by this one, so that they are not kept either."""
        found = [(x, x.source) for entry in inner.entries if (x := entry()) is not None and type(x.source) is Lazy]
        for (x, _), node in zip(found, self.nodes_for([source for _, source in found]), strict=True):
            x.source = node
