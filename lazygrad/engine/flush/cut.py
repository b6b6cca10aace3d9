"""Save or recompute, as a minimum cut: the fewest bytes to keep, so that the wanted values can be recomputed."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import TypeAlias, TypeVar

V = TypeVar("V", bound=Hashable)
Operands: TypeAlias = Mapping[V, Sequence[V]]  # of each value that may be computed again


def cheapest_cut(wanted: Collection[V], operands: Operands[V], costs: Mapping[V, float]) -> set[V]:
    """The values to keep, leaving out those of cost 0. Of equal cuts, it takes the one that recomputes least."""
    kept = {x for x in wanted if x not in operands and costs[x]}
    needs: dict[V, list[V]] = {}
    stack = [x for x in wanted if x in operands and costs[x]]
    while stack:
        x = stack.pop()
        if x not in needs:
            needs[x] = [y for y in dict.fromkeys(operands.get(x, ())) if costs[y] and y not in kept]
            stack += needs[x]
    for region in _regions(needs):
        sources, sinks = [x for x in region if x not in operands], [x for x in region if x in wanted]
        if not sources:
            continue
        part = {x: needs[x] for x in region}
        is_tree = len(sinks) == 1 and sum(map(len, part.values())) == len(part) - 1
        kept.update(
            _cut_tree(part, sinks[0], operands, costs) if is_tree else _minimum_cut(part, sources, sinks, costs)
        )
    return kept


def _regions(needs: Operands[V]) -> Iterator[list[V]]:
    """The connected parts, each of which is a problem of its own."""
    neighbours = {x: list(inputs) for x, inputs in needs.items()}
    for x, inputs in needs.items():
        for y in inputs:
            neighbours[y].append(x)
    while neighbours:
        region, stack = [], [next(reversed(neighbours))]
        while stack:
            x = stack.pop()
            if x in neighbours:
                region.append(x)
                stack += neighbours.pop(x)
        yield region


def _cut_tree(needs: Operands[V], sink: V, operands: Operands[V], costs: Mapping[V, float]) -> list[V]:
    """The minimum cut of a tree, such as a sum of gradients. Most regions are trees, and need not import networkx."""
    order = [sink]
    for x in order:  # which grows
        order += needs[x]
    best: dict[V, list[V]] = {}
    for x in reversed(order):
        earlier = [z for y in needs[x] for z in best.pop(y)]
        best[x] = earlier if x in operands and sum(costs[z] for z in earlier) < costs[x] else [x]
    return best[sink]


def _minimum_cut(needs: Operands[V], sources: list[V], sinks: list[V], costs: Mapping[V, float]) -> list[V]:
    """The cut by maximum flow. Each value is an edge whose capacity is its cost, and no other edge can be cut."""
    import networkx

    network = networkx.DiGraph()
    network.add_edges_from(("source", (x, "in")) for x in sources)
    network.add_edges_from(((x, "out"), "sink") for x in sinks)
    for x, inputs in needs.items():
        network.add_edge((x, "in"), (x, "out"), capacity=costs[x])
        network.add_edges_from(((y, "out"), (x, "in")) for y in inputs)
    _, (before, after) = networkx.minimum_cut(network, "source", "sink")
    return [x for x in needs if (x, "in") in before and (x, "out") in after]
