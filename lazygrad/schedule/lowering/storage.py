"""Decides which nodes get a loop and a buffer of their own. All others are computed where they are read.

Storing too much costs little, since fusion drops a buffer that only its own group reads.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass

from lazygrad.graph.graph import Graph
from lazygrad.graph.hashes import QUICK
from lazygrad.graph.index import hint, product
from lazygrad.graph.ops import ELEMENTWISE, TRANSCENDENTAL, VIEWS, Op
from lazygrad.graph.value import Value
from lazygrad.schedule.rewrites.algorithms import functions_of_scores

MAX_UNROLLED = 9  # a reduction this short is written out, as a pooling window is
MAX_SHARED_COST = 20  # of a value that is computed again for each of its readers
MAX_BROADCAST_COST = 4  # of a value that is computed again for each element that it is broadcast to
MAX_REPEATED_COST = 24  # of all the repeats of an element, where they are few, as under overlapping windows
FEW_REPEATS = 1 << 14  # of all elements together, which cost less than a kernel to store them would
MANY_READERS = 16  # of a small value, such as the rotation that all layers share. It is then a table.
MAX_TABLE_COST = 7  # of a table that is computed again for each of its readers
MAX_PASTED = 8  # slices that are pasted together by selection, and not by writing each in its place
MIN_RELEASED = 1 << 22  # elements of a temporary that is worth a kernel to let go of sooner
MAX_STAGE_NODES = 256
MAX_STAGE_READS = 40

_COSTS = dict.fromkeys(ELEMENTWISE, 1) | dict.fromkeys(TRANSCENDENTAL, 8) | {Op.CAST: 0, Op.RANDOM: 40, Op.UPDATE: 1}
_COSTS |= {Op.FAST_EXP2: 4, Op.FAST_RECIPROCAL: 4, Op.DIV: 5, Op.SQRT: 5}
_QUICK_HASH_COST = 7
_RELABELS = (Op.RESHAPE, Op.PERMUTE)
_ALWAYS_STORED = (Op.INPUT, Op.COPY, Op.CONTRACT, Op.SCATTER, Op.ATTENTION, Op.ROUTINE, Op.RESULT, Op.COLLECTIVE)


@dataclass
class StorageChoice:
    stored: set[Value]
    in_place: set[Value]  # the updates and scatters that write into a copy of their base


@dataclass
class _Cone:
    """What computing one element of a node takes, back to the nearest stored nodes."""

    cost: int
    reads: frozenset[Value]
    fresh: bool = False  # it is still the single use of a contraction's result
    pasted: int = 0  # how many updates in a row it ends


def is_unrolled(node: Value) -> bool:
    width = product(node.inputs[0].shape[axis] for axis in node.attrs[1])
    return isinstance(width, int) and width <= MAX_UNROLLED


def choose_storage(graph: Graph) -> StorageChoice:
    storage, scores = StorageChoice(set(graph.outputs), set()), functions_of_scores(graph)
    for node in graph.nodes:
        if node.op in _ALWAYS_STORED or (node.op is Op.REDUCE and not is_unrolled(node)):
            storage.stored.add(node)
        if node.op is Op.COPY and node.inputs[0].op in ELEMENTWISE and graph.uses[node.inputs[0]] > 1:
            storage.stored.add(node.inputs[0])  # it usually has the right layout, and then all can read the one buffer
        if node.op is Op.BARRIER:
            storage.stored.update((node, node.inputs[0]))
        if node.op in (Op.CONTRACT, Op.SCORES, Op.ATTENTION):  # each element of an operand is read many times
            storage.stored.update(_to_read_often(x) for x in node.inputs[:2] if x not in scores)
        if node.op is Op.ROUTINE:
            storage.stored.update(_to_read_often(node.inputs[n]) for n in node.attrs[0].rereads)
    inlined = _as_large_as_scores(graph, scores)
    dear = _too_dear_to_repeat(graph, storage, inlined)
    _store_where_needed(graph, storage.stored, dear, inlined)
    return storage


def viewed(node: Value) -> Value:
    """The node behind any views."""
    while node.op in VIEWS:
        node = node.inputs[0]
    return node


def _to_read_often(operand: Value) -> Value:
    """The node to store for an operand that is read many times. Views and the padding of a stored image are free."""
    base = viewed(operand)
    if base.op is Op.UPDATE and base.inputs[1].op is Op.COPY and viewed(base.inputs[0]).op is Op.CONST:
        return base.inputs[1]
    return operand if base.numel == 1 else base


def _as_large_as_scores(graph: Graph, scores: set[Value]) -> set[Value]:
    """The scores, and the masks and dropout factors beside them. Storing one would undo the point of attention."""
    found = set(scores)
    for node in reversed(graph.nodes) if scores else ():
        if node.op is Op.ATTENTION:
            found.update(node.inputs[2:])
        elif node in found and (node.op in ELEMENTWISE or node.op in VIEWS):
            found.update(x for x in node.inputs if x.shape[-2:] == node.shape[-2:])
    return found


def _widens(node: Value) -> bool:
    return node.op is Op.CAST and node.dtype.itemsize > node.inputs[0].dtype.itemsize


def _is_free(node: Value) -> bool:
    """Whether it is a view or a widening cast, whose operand would be the better one to store."""
    return node.op in VIEWS or _widens(node)


def _cut_into_slices(graph: Graph) -> set[Value]:
    """The nodes whose only readers are slices that do not overlap, as a recurrent cell's gates are."""
    spans: dict[tuple[Value, int], list[tuple[int, int]]] = defaultdict(list)  # by node and axis
    for node in graph.nodes:
        if node.op is Op.SLICE and node.inputs[1].op is Op.CONST:
            (x, start), (axis, step) = node.inputs, node.attrs
            if isinstance(length := node.shape[axis], int) and step == 1:
                spans[x, axis].append((start.attrs[0], start.attrs[0] + length))
    return {
        x
        for (x, _), found in spans.items()
        if len(found) == graph.uses[x] <= MAX_PASTED and all(a[1] <= b[0] for a, b in itertools.pairwise(sorted(found)))
    }


def _how_read(graph: Graph) -> tuple[set[Value], dict[Value, float], set[Value]]:
    """Through any views: the nodes with several readers, how often elements are read, and which end a chain."""
    shared = {node for node, count in graph.uses.items() if count > 1} - _cut_into_slices(graph)
    repeats: dict[Value, float] = {}
    ends: set[Value] = set()
    for node in reversed(graph.nodes):
        if _is_free(node) or node.op is Op.GATHER:
            source = node.inputs[0]
            if _is_free(node) and node in shared:
                shared.add(source)
            own = max(hint(node.numel) / max(hint(source.numel), 1), 1)
            repeats[source] = max(repeats.get(source, 1), own * repeats.get(node, 1) if _is_free(node) else own)
        if _widens(node) or (node in ends if node.op in _RELABELS else node.op not in ELEMENTWISE):
            ends.update(node.inputs)
    return shared, repeats, ends


def _small_tables(graph: Graph) -> set[Value]:
    """The small nodes that have many readers, through any views."""
    readers = Counter(graph.uses)
    for node in filter(_is_free, reversed(graph.nodes)):
        readers[node.inputs[0]] += readers[node] - 1
    return {x for x, count in readers.items() if count >= MANY_READERS and x.shape and hint(x.numel) <= FEW_REPEATS}


def _too_dear_to_repeat(graph: Graph, storage: StorageChoice, inlined: set[Value]) -> set[Value]:
    """Add the nodes that must be stored, and return those that should be if they are read in several ways."""
    shared, repeats, ends = _how_read(graph)
    cones: dict[Value, _Cone] = {}
    dear: set[Value] = set()
    tables = _small_tables(graph)
    for node in graph.nodes:
        cone = _cone(node, [cones[x] for x in node.inputs])
        if node.op is Op.SCATTER or (node.op is Op.UPDATE and not _is_pasted(node, cones)):
            storage.in_place.add(node)
            storage.stored.add(node)
            if not cones[node.inputs[1]].reads.isdisjoint(cones[node.inputs[0]].reads):
                storage.stored.add(node.inputs[1])  # or the base could not be overwritten
        elif not _is_free(node) and node not in inlined:
            again = repeats.get(node, 1) - 1
            limit = MAX_BROADCAST_COST if hint(node.numel) * again > FEW_REPEATS else MAX_SHARED_COST
            limit = limit if node.shape else MAX_STAGE_NODES
            most_shared = MAX_TABLE_COST if node in tables else MAX_SHARED_COST
            is_wasteful = cone.cost > limit and cone.cost * again > MAX_REPEATED_COST
            if (cone.fresh and (node in shared or node in ends)) or is_wasteful or _picks_few(node, cone):
                storage.stored.add(node)
            elif node in shared and (cone.cost > most_shared or _reads_more_than_it_holds(node, cone)):
                dear.add(node)
        cones[node] = _Cone(0, frozenset({node}), _takes_epilogue(node)) if node in storage.stored else cone
        if node in dear:
            cones[node] = _Cone(0, frozenset({node}))
        elif len(cone.reads) > MAX_STAGE_READS and node not in inlined:
            storage.stored.add(node)
            cones[node] = _Cone(0, frozenset({node}))
    return dear


def _takes_epilogue(node: Value) -> bool:
    """Whether it is computed in tiles, so that the work after it is better done there than by each of its readers."""
    source = node.inputs[0] if node.op is Op.RESULT else node
    return source.op is Op.CONTRACT or (source.op is Op.ROUTINE and source.attrs[0].is_tiled)


def _cone(node: Value, operands: list[_Cone]) -> _Cone:
    own = _QUICK_HASH_COST if node.op is Op.RANDOM and node.attrs[0] == QUICK else _COSTS.get(node.op, 0)
    cost = own + sum(cone.cost for cone in operands)
    if node.op is Op.REDUCE and is_unrolled(node):
        cost = (cost + 1) * product(node.inputs[0].shape[axis] for axis in node.attrs[1])  # type: ignore[assignment]
    reads = frozenset[Value]().union(*(cone.reads for cone in operands))
    fresh = (node.op in ELEMENTWISE or node.op in _RELABELS) and any(cone.fresh for cone in operands)
    return _Cone(cost, reads, fresh, operands[0].pasted + 1 if node.op is Op.UPDATE else 0)


def _is_pasted(update: Value, cones: dict[Value, _Cone]) -> bool:
    """Whether an update is computed by selection. Padding and short concatenations have no base worth keeping."""
    base = update.inputs[0]
    return 0 < cones[base].pasted < MAX_PASTED or viewed(base).shape == ()


def _picks_few(node: Value, cone: _Cone) -> bool:
    """Whether it gathers a few elements of a large temporary, which a late reader would keep alive as a whole."""
    least = max(MIN_RELEASED, 1024 * hint(node.numel))
    return node.op is Op.GATHER and any(x.op is not Op.INPUT and hint(x.numel) >= least for x in cone.reads)


def _reads_more_than_it_holds(node: Value, cone: _Cone) -> bool:
    """Whether computing it again would read far more bytes than loading it.

    A float32 sum of a float32 and a half-precision matrix does not, even with a row's statistics beside them.
    """
    own = hint(node.numel)
    if node.op is Op.BITCAST and len(cone.reads) == 1:  # one part of a complex number, whose other is read too
        return False
    return own > 1 and sum(hint(x.numel) * x.dtype.itemsize for x in cone.reads) > 1.6 * own * node.dtype.itemsize


def _store_where_needed(graph: Graph, stored: set[Value], dear: set[Value], inlined: set[Value]) -> None:
    """Store the dear nodes that would indeed be computed twice, and cut stages that grow too large.

    A path is a stored reader together with the views on the way to it. Reads along one path share their work.
    """
    paths: dict[Value, set[tuple[Value, int]]] = defaultdict(set)
    routes: dict[tuple[int, Value], int] = {}
    sizes: Counter[Value] = Counter()
    reads: dict[Value, set[Value]] = defaultdict(set)
    for node in reversed(graph.nodes):
        here = paths.pop(node, set())
        full = any(sizes[root] > MAX_STAGE_NODES or len(reads[root]) > MAX_STAGE_READS for root, _ in here)
        is_trivial = node.op in VIEWS or not node.inputs or (node.op is Op.CAST and not node.shape)
        if (node in dear and len(here) > 1) or (full and not is_trivial and node not in inlined):
            stored.add(node)
        if node in stored:
            here = {(node, 0)}
        for root, _ in here:
            sizes[root] += node.op not in VIEWS and node.op is not Op.CONST
            reads[root].update(y for y in map(viewed, node.inputs) if y in stored or y.op is Op.PARAM)
        if node.op not in ELEMENTWISE:
            here = {(root, routes.setdefault((route, node), len(routes) + 1)) for root, route in here}
        for x in node.inputs:
            paths[x] |= here
