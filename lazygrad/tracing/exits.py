"""The histories that a jitted call leaves on its tensors. Each is a border that leads to what it was computed from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from lazygrad.core.base import Edge
from lazygrad.core.gradients.history import GradNode, Node
from lazygrad.engine.picking import Picker, picker
from lazygrad.tracing.boundary import JitBoundary
from lazygrad.tracing.trace import Source, base_of

History = tuple[Node, int]


class _Owner(NamedTuple):
    place: int  # among the tensors
    is_view: bool  # and not due for a new history
    follows_base: bool  # its history is no more than the taking of the view, so it needs no border


class Exits:
    """It holds only places, among a call's tensors and its edges: those of the tracked sources, and then the exits."""

    def __init__(self, sources: list[Source], tensors: Sequence[Any]) -> None:
        """From the tensors of a trace, with the sources first, while they have the history that was made inside."""
        tracked = [source for source in sources if source.kind[1]]
        kept = {source.index for source in sources if source.is_unchanged}
        owners: dict[History, list[int]] = {}
        late: dict[Any, int] = {}  # a new leaf, or a view that takes a new history from its base after the call
        for place, x in enumerate(tensors):
            if x._result_of and place not in kept:
                owners.setdefault(x._result_of, []).append(place)
            elif _is_current_view(x) if place in kept else x._requires_grad:
                late[x._result_of or id(x)] = place
        exits = sorted(owners, key=lambda edge: (edge[0].serial, edge[1]))
        reach, count = _Reach(tracked, exits, [*late]), len(tracked) + len(exits)
        self.borders: list[tuple[Picker, list[_Owner]]] = [
            (picker([i for i in reach.behind(edge) if i < count]), [reach.owner(i, tensors[i]) for i in owners[edge]])
            for edge in exits
        ]
        places = [*late.values()]
        self.late = [  # an exit's edge, and a tensor that it must also lead to
            (origin, places[i - count])
            for origin, edge in enumerate(exits, len(tracked))
            for i in reach.behind(edge)
            if i >= count
        ]

    def keep_first(self, count: int) -> None:
        """Forget the other tensors, which a replay does not have."""
        self.borders = [(pick, [x for x in owners if x.place < count]) for pick, owners in self.borders]
        self.late = [(origin, place) for origin, place in self.late if place < count]

    def attach(self, tensors: Sequence[Any], past: Sequence[Edge]) -> None:
        edges: list[Any] = [*past]
        for pick, owners in self.borders:
            edges.append((JitBoundary(pick(edges)), 0))
            for place, is_view, follows_base in owners:
                x = tensors[place]
                if is_view:
                    x._value()  # which gives it a history from its base now, and not at its next use
                if follows_base:
                    edges[-1] = x._result_of
                x._result_of, x._requires_grad = edges[-1], True
        for origin, place in self.late:
            border = edges[origin][0]
            border.edges = [*border.edges, tensors[place]._edge()]


def _is_current_view(x: Any) -> bool:
    """One with history, whose storage has not been written since it was last read."""
    return bool(x._result_of and base_of(x) is not None and x._viewed and x._viewed[0] is x._storage.value)


class _Reach:
    """What the history inside a trace leads to, with a bit for each source, exit and late edge.

    A path ends at the first source or exit on it.
    """

    def __init__(self, tracked: list[Source], exits: list[History], late: list[Any]) -> None:
        bits = {source: 1 << i for i, source in enumerate(tracked)}
        self.sources: dict[Any, int] = {
            x.border or id(x.tensor): bit | bits.get(x.view_of or x, 0) for x, bit in bits.items()
        }
        self.exits = {edge: 1 << i for i, edge in enumerate(exits, len(tracked))}
        self.late = {key: 1 << i for i, key in enumerate(late, len(tracked) + len(exits))}
        self.nodes: dict[Node, int] = {}
        for node in sorted(self._nodes_inside(), key=lambda node: node.serial):
            self.nodes[node] = self._from_node(node)

    def behind(self, edge: History) -> list[int]:
        bits = self.sources.get(edge) or self.nodes[edge[0]]
        return [i for i in range(bits.bit_length()) if bits >> i & 1]

    def owner(self, place: int, x: Any) -> _Owner:
        is_view = _is_current_view(x)
        return _Owner(place, is_view, is_view and self._only_views(x._result_of, x._base._result_of))

    def _only_views(self, edge: Any, base: History | None) -> bool:
        """Whether a view's history is plain calls, that nothing watches, back to a base that is a result too."""
        while type(edge) is tuple and type(edge[0]) is GradNode and not edge[0].hooks and edge not in self.late:
            edge = edge[0].edges[0]
            if type(edge) is tuple and edge in self.exits:
                return edge == base
        return False

    def _nodes_inside(self) -> set[Node]:
        nodes: set[Node] = set()
        stack: list[Any] = [*self.exits]
        while stack:
            edge = stack.pop()
            if type(edge) is tuple and edge not in self.sources and edge[0] not in nodes:
                nodes.add(edge[0])
                stack += edge[0].edges
        return nodes

    def _from_node(self, node: Node) -> int:
        bits = 0
        for edge in node.edges:
            key = edge if type(edge) is tuple else id(edge)
            bits |= self.late.get(key, 0) | self.sources.get(key, 0)
            if type(edge) is tuple and edge not in self.sources:
                bits |= self.exits.get(edge) or self.nodes[edge[0]]
        if node.is_bypass:  # the nodes that it skips, such as attention's weights, may be those of results
            bits |= sum(bit for (earlier, _), bit in self.exits.items() if earlier.serial < node.serial)
        return bits
