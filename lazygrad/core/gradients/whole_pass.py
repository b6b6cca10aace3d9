"""Records an ordinary backward pass as one macro call, which is looked up by the structure of its history.

The macro has exactly the calls that `backward.py` would record node by node, in the same order. Any history that needs
more than those, such as one with a hook on a node, a custom `Function` or a checkpoint, is left to that module.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

from lazygrad.cache import BoundedCache
from lazygrad.core.base import Tensor
from lazygrad.core.composite import Composite
from lazygrad.core.gradients.history import GradNode
from lazygrad.engine import recorder
from lazygrad.engine.backoff import Backoff
from lazygrad.engine.picking import picker
from lazygrad.engine.record import checks
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.macro import Macro, MacroOp
from lazygrad.engine.record.sites import Site
from lazygrad.engine.record.spec import Spec
from lazygrad.engine.record.traced_op import Gradient, TracedOp

MIN_NODES = 10  # of a history that is worth a lookup. At 6 the two ways cost the same.
MAX_ROUTES = 16

_structure, _serial = attrgetter("structure"), attrgetter("serial")


class _History(NamedTuple):
    nodes: list[GradNode]  # the root first
    leaves: list[Tensor]
    key: Hashable  # the gradient of each node, the edges, and the order of the nodes' serials


def _describe(root: Any, position: int) -> _History | None:
    """The history behind one result of a node. None unless it has only plain nodes and leaves."""
    nodes, places = [root], {root: 0}
    wiring: list[Any] = [position]
    edge: Any
    leaves: dict[int, tuple[int, Tensor]] = {}
    for node in nodes:  # which grows
        if type(node) is not GradNode or node.hooks or node.is_rematerialized:
            return None
        wiring.append(node.gradient.traced_op.structure)
        wiring.append(node.gradient.form)
        for edge in node.edges:
            if type(edge) is tuple:
                older, result = edge
                if older not in places:
                    places[older] = len(nodes)
                    nodes.append(older)
                wiring.append(places[older])
                wiring.append(result)
            elif edge is None or edge._cut_from is not None:
                wiring.append(None)
            else:
                wiring.append(leaves.setdefault(id(edge), (~len(leaves), edge))[0])
    order = map(places.__getitem__, sorted(nodes, key=_serial))
    return _History(nodes, [x for _, x in leaves.values()], (*wiring, *order))


class _Carried(NamedTuple):
    """A gradient of a pass that is only being planned."""

    value: int  # its number among the values that the macro makes, or `~n` for input `n`
    source: int  # what gives its spec: a node's place, or after those the seed and then each sum
    position: int  # among the results of that


class _Calls(NamedTuple):
    """A macro at some sizes. The fields are the first of a `MacroOp`."""

    macro: Macro
    specs: tuple[Spec, ...]
    traced_ops: tuple[TracedOp, ...]


class _Route:
    """The backward pass of all histories with one key, as places in their lists of nodes and leaves."""

    def __init__(self, history: _History, position: int, accumulate: Composite) -> None:
        nodes, self._accumulate = history.nodes, accumulate
        self._saved: list[tuple[int, int]] = []  # the inputs after the seed: a node, and a place in what it has saved
        self._partial: list[tuple[int, tuple[int, ...], str]] = []  # nodes of several results, those given, the form
        self._sums: list[tuple[_Carried, _Carried]] = []
        self._calls: list[tuple[int, list[int]]] = []  # each call's source and operands
        self._made = 0  # values so far
        places = {node: place for place, node in enumerate(nodes)}
        leaves = {id(x): place for place, x in enumerate(history.leaves)}
        waiting: dict[int, dict[int, _Carried]] = defaultdict(dict, {0: {position: _Carried(~0, len(nodes), 0)}})
        found: dict[int, _Carried] = {}
        pulled = []
        for node in sorted(nodes, key=_serial, reverse=True):
            if seeds := waiting.pop(places[node], None):
                pulled.append(places[node])
                for edge, part in self._pull(node, places[node], seeds):
                    if type(edge) is tuple:
                        self._send(waiting[places[edge[0]]], edge[1], part, len(nodes))
                    elif id(edge) in leaves:
                        self._send(found, leaves[id(edge)], part, len(nodes))
        self.is_complete = not waiting and bool(found) and all(x.value >= 0 for x in found.values())
        self._results = list(dict.fromkeys(found.values()))
        order = {x: place for place, x in enumerate(self._results)}
        self._pick_pulled, self._pick_calls = picker(pulled), picker([source for source, _ in self._calls])
        self._pick_leaves, self._pick_gradients = picker([*found]), picker([order[x] for x in found.values()])
        self.macro: Macro | None = None  # made at the first use, which finds the structures
        self._latest: tuple[list[Any], _Calls | None] = [], None  # the last seed's spec and operations, and their calls

    def _pull(self, node: GradNode, place: int, seeds: dict[int, _Carried]) -> list[tuple[Any, _Carried]]:
        gradient, given = node.gradient, tuple(sorted(seeds))
        if not node.traced_op.single:
            gradient = node.gradient_for(given)
            self._partial.append((place, given, gradient.form))
        if gradient.is_identity:
            return [(node.edges[i], seeds[0]) for i in gradient.wanted]
        saved = [~(1 + len(self._saved) + n) for n in range(len(gradient.saved))]
        self._saved += [(place, i) for i in gradient.saved]
        self._calls.append((place, saved + [seeds[i].value for i in given]))
        first = self._made + (not gradient.traced_op.single)
        self._made = first + len(gradient.wanted)
        return [(node.edges[i], _Carried(first + n, place, n)) for n, i in enumerate(gradient.wanted)]

    def _send(self, totals: dict[int, _Carried], key: int, part: _Carried, node_count: int) -> None:
        if (earlier := totals.get(key)) is not None:
            self._sums.append((earlier, part))
            self._calls.append((node_count + len(self._sums), [earlier.value, part.value]))
            part, self._made = _Carried(self._made, node_count + len(self._sums), 0), self._made + 1
        totals[key] = part

    def _make_macro(self, structures: tuple[Any, ...]) -> Macro:
        inputs = 1 + len(self._saved)
        operands = [[~n if n < 0 else inputs + n for n in values] for _, values in self._calls]
        return Macro(structures, operands, [inputs + x.value for x in self._results], inputs + self._made)

    def _calls_for(self, nodes: list[GradNode], seed: Spec) -> _Calls | None:
        """The macro's calls at the sizes of this history. None if it needs other calls after all."""
        gradients: list[Gradient] = [node.gradient for node in nodes]
        for place, given, form in self._partial:
            gradients[place] = nodes[place].gradient_for(given)
            if gradients[place].form != form:
                return None
        sources: list[Any] = [gradient.traced_op for gradient in gradients]
        specs = [x.specs for x in sources] + [(seed,)]
        sources.append(None)
        for a, b in self._sums:
            sources.append(self._accumulate.traced_for(specs[a.source][a.position], specs[b.source][b.position]))
            specs.append(sources[-1].specs)
        traced_ops = tuple(self._pick_calls(sources))
        structures = tuple(map(_structure, traced_ops))
        self.macro = self.macro or self._make_macro(structures)
        if structures != self.macro.structures:
            return None
        return _Calls(self.macro, tuple([specs[x.source][x.position] for x in self._results]), traced_ops)

    def record(self, history: _History, seed: Lazy, retain: bool, site: Site | None) -> list[Any] | None:
        """Each leaf with its gradient. None, with no change made, if this history needs other calls after all."""
        nodes, sizes = history.nodes, [seed.spec, *[node.traced_op for node in history.nodes]]
        if (latest := self._latest)[0] != sizes:
            latest = self._latest = sizes, self._calls_for(nodes, seed.spec)
        if (calls := latest[1]) is None or not calls.macro.pays or not recorder.has_room_for(calls.macro.size):
            return None
        inputs = (seed, *[nodes[place].restore(i) for place, i in self._saved])
        if checks.active and not _has_all_checks(seed, inputs):
            return None
        others = 1 + len(self._sums)
        numbers = self._pick_calls([node.numbers for node in nodes] + [()] * others)
        sites = self._pick_calls([node.site for node in nodes] + [site] * others)
        results = recorder.record(MacroOp(*calls, numbers, sites), inputs, tuple(chain.from_iterable(numbers)), site)
        for node in () if retain else self._pick_pulled(nodes):
            if node.saved:
                node.saved = None
        return list(zip(self._pick_leaves(history.leaves), self._pick_gradients(results), strict=True))


def _has_all_checks(seed: Lazy, inputs: Sequence[Lazy]) -> bool:
    """Whether no saved value adds a deferred check, which only some of the gradients would then depend on."""
    own = seed.checks or frozenset()
    return all(found & checks.active <= own for found in {x.checks for x in inputs} if found)


class WholePasses:
    """The routes of the histories seen so far. `accumulate` adds two gradients."""

    def __init__(self, accumulate: Composite) -> None:
        self._accumulate = accumulate
        self._routes: BoundedCache[Hashable, _Route] = BoundedCache(MAX_ROUTES)
        self._backoff, self._last_serial = Backoff(), 0

    def record(self, x: Tensor, seed: Tensor, retain: bool, site: Site | None) -> list[Any] | None:
        """Each leaf behind `x` with its gradient, as a bare value. None if the pass must go node by node."""
        if type(edge := x._edge()) is not tuple or seed._entries is not None or not recorder.takes_macros():
            return None
        made, self._last_serial = edge[0].serial - self._last_serial, edge[0].serial
        if 0 < made < MIN_NODES:  # so few nodes since the last pass's root need no walk to be found too few
            return None
        if self._backoff.skips():
            return None
        found, is_hit = None, False
        if (history := _describe(*edge)) is not None:
            if len(history.nodes) < MIN_NODES:
                return None
            is_hit = (route := self._routes.get(history.key)) is not None
            route = route or self._routes.put(history.key, _Route(history, edge[1], self._accumulate))
            found = route.record(history, seed._value(), retain, site) if route.is_complete else None
        self._backoff.note(is_hit and found is not None)
        return found
