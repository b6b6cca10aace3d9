"""Joins the products of narrow layers that share an input, such as attention's queries, keys and values.

Weights that must be cast anyway are written one below the other, and one product gives all the layers' results.

The gradients of those results are written side by side, as `g = [gq gk gv]`. One product `g.T @ x` then gives those of
all the weights, and one sum those of the biases. The input's gradients stay apart, since each is rounded on its own.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from lazygrad.graph import build, dtypes
from lazygrad.graph.graph import Graph
from lazygrad.graph.index import hint, product
from lazygrad.graph.ops import ELEMENTWISE, VIEWS, Op
from lazygrad.graph.target import Target
from lazygrad.graph.value import Value
from lazygrad.schedule.lowering.pieces import MAX_PIECES
from lazygrad.schedule.rewrites.algorithms import functions_of_scores
from lazygrad.schedule.rewrites.copier import Copier, is_gradient, readers_of, resized, side_by_side

MIN_ROWS = 2048
TILE = 128 * 128  # a weight with one of these for each multiprocessor fills the GPU by itself
ALIGNMENT = 8  # elements, so that each layer's columns start on 16 bytes

_HEAVY = frozenset({Op.CONTRACT, Op.ATTENTION, Op.ROUTINE, Op.SCATTER, Op.BARRIER, Op.COLLECTIVE})
Readers = Mapping[Value, list[Value]]


class _Projection(NamedTuple):
    """A layer's forward pass."""

    product: Value
    bias: Value | None  # in float32
    result: Value  # their sum, rounded to half precision


class _Layer(NamedTuple):
    """The gradient of a layer's result, and all that reads it."""

    result: Value
    weight: Value  # the product, rounded to half precision
    bias: Value | None  # the sum over the rows
    input: Value | None  # the product with the weight

    @property
    def first(self) -> Value:
        """The first of the nodes that the joined ones replace."""
        return self.bias if self.bias is not None and self.bias.serial < self.weight.serial else self.weight


def join_projections(graph: Graph, target: Target) -> Graph:
    if target.numerics.deterministic:  # whether it pays depends on the sizes that a plan was first made for
        return graph
    return _with_gradients_joined(_with_results_joined(graph, target), target)


def pays(rows: Value, weight: Value, target: Target) -> bool:
    """Whether a layer takes many rows on tensor cores, and its weight has too few tiles to fill them."""
    is_long = hint(product(rows.shape[:-1])) >= MIN_ROWS
    return target.has_mma and is_long and hint(weight.numel) <= TILE * target.cores


def _siblings(graph: Graph, operand: int, is_wanted: Callable[[Value], bool]) -> list[list[Value]]:
    """The groups of wanted products that have that operand in common."""
    found = defaultdict(list)
    for node in graph.nodes:
        if node.op is Op.CONTRACT and is_wanted(node):
            found[node.inputs[operand], node.attrs].append(node)
    return [products for products in found.values() if len(products) > 1]


def _with_results_joined(graph: Graph, target: Target) -> Graph:
    shared = _siblings(graph, 0, lambda x: _reads_cast_weight(x) and pays(x.inputs[0], x.inputs[1], target))
    if not shared:
        return graph
    readers = readers_of(graph)
    edits: dict[Value, Callable[[Copier], None]] = {}
    stacks: dict[tuple[Value, ...], Value] = {}
    for products in shared:
        projections = [x for node in products if (x := _projection(node, graph, readers))][:MAX_PIECES]
        if len(projections) > 1:
            edits[projections[0].product] = functools.partial(_join_results, projections, stacks)
    return Copier(graph).run(edits) if edits else graph


def _is_cast_input(node: Value) -> bool:
    while node.op is Op.CAST:
        node = node.inputs[0]
    return node.op is Op.INPUT


def _reads_cast_weight(node: Value) -> bool:
    (_, weight), (left, right, result, _) = node.inputs, node.attrs
    if len(left) < 2 or right != (result[-1:] + left[-1:]) or result[:-1] != left[:-1]:
        return False
    is_aligned = isinstance(weight.shape[0], int) and weight.shape[0] % ALIGNMENT == 0
    return is_aligned and weight.op is Op.CAST and weight.dtype.is_half and _is_cast_input(weight)


def _projection(product: Value, graph: Graph, readers: Readers) -> _Projection | None:
    """The product's layer, if its result is only viewed, as a split into heads does, and so has no work to fuse."""
    bias, result = None, _only_reader(product, graph, readers)
    if result is not None and result.op is Op.ADD and result.inputs[1].op is Op.BROADCAST:
        (bias,), result = result.inputs[1].inputs, _only_reader(result, graph, readers)
        if bias.shape != product.shape[-1:] or not _is_cast_input(bias):
            return None
    if result is None or result.op is not Op.CAST or result.dtype is not product.inputs[0].dtype:
        return None
    views = [result]
    for view in views:  # which grows
        if graph.uses[view] > len(readers[view]):  # an output would need a copy
            return None
        views += [x for x in readers[view] if x.op in VIEWS]
    return _Projection(product, bias, result) if all(x.op in VIEWS for x in readers[result]) else None


def _join_results(projections: Sequence[_Projection], stacks: dict[tuple[Value, ...], Value], new: Copier) -> None:
    """`stacks` has the joined weights so far, for layers that run more than once."""
    first, weights = projections[0], tuple(x.product.inputs[1] for x in projections)
    if weights not in stacks:
        stacks[weights] = side_by_side([new[x] for x in weights], 0)
    axis, width = first.product.ndim - 1, stacks[weights].shape[0]
    total = resized(first.product, [new[first.product.inputs[0]], stacks[weights]], axis, width)
    if any(x.bias is not None for x in projections):
        biases = [  # adding -0.0 changes nothing, not even the sign of a zero
            build.full(x.result.shape[-1:], -0.0, total.dtype) if x.bias is None else new[x.bias] for x in projections
        ]
        total = total + build.stored(side_by_side(biases, 0)).broadcast_to(total.shape)
    results, start = resized(first.result, [total], axis, width), 0
    for projection, weight in zip(projections, weights, strict=True):
        own = weight.shape[0]
        new[weight] = build.narrow(stacks[weights], 0, start, own)
        new[projection.result] = build.narrow(results, axis, start, own)
        start += own


def _with_gradients_joined(graph: Graph, target: Target) -> Graph:
    shared = _siblings(graph, 1, lambda x: _is_weight_gradient(x) and pays(x.inputs[0], x, target))
    if not shared:
        return graph
    readers, scores = readers_of(graph), functions_of_scores(graph)
    edits: dict[Value, Callable[[Copier], None]] = {}
    for products in shared:
        plain = (x for x in products if x.inputs[0] not in scores)  # attention's own weights are never written
        for layers in _ready_together([x for node in plain if (x := _layer(node, graph, readers))]):
            edits[layers[0].first] = functools.partial(_join_gradients, layers)
    return Copier(graph).run(edits) if edits else graph


def _is_weight_gradient(node: Value) -> bool:
    (g, _), (left, right, result, _) = node.inputs, node.attrs
    sums_rows = len(left) > 1 and left[:-1] == right[:-1] and sorted(result) == [left[-1], right[-1]]
    is_aligned = sums_rows and isinstance(g.shape[-1], int) and g.shape[-1] % ALIGNMENT == 0
    return is_aligned and g.dtype.is_half and is_gradient(node)


def _only_reader(node: Value, graph: Graph, readers: Readers) -> Value | None:
    return readers[node][0] if graph.uses[node] == len(readers[node]) == 1 else None


def _layer(product: Value, graph: Graph, readers: Readers) -> _Layer | None:
    """The layer of a weight's gradient, if its result's gradient can be written elsewhere with no copy."""
    g = source = product.inputs[0]
    while source.op in (Op.RESHAPE, Op.PERMUTE) and graph.uses[source.inputs[0]] == 1:
        source = source.inputs[0]
    weight, bias, input = _only_reader(product, graph, readers), None, None
    for reader in readers[g]:
        total = _only_reader(reader, graph, readers) if reader.op is Op.CAST else None
        if total is not None and total.op is Op.REDUCE and total.attrs == (Op.ADD, tuple(range(g.ndim - 1))):
            bias = total if total.dtype is dtypes.float32 else None
        elif reader.op is Op.CONTRACT and reader.inputs[0] is g and _sums_columns(reader) and is_gradient(reader):
            input = reader
    is_private = source.op in ELEMENTWISE and graph.uses[g] == 1 + (bias is not None) + (input is not None)
    if weight is None or weight.op is not Op.CAST or weight.dtype is not g.dtype or not is_private:
        return None
    return _Layer(g, weight, bias, input)


def _sums_columns(node: Value) -> bool:
    left, right, result, _ = node.attrs
    return len(right) == 2 and left[-1] in right and result[:-1] == left[:-1] and result[-1] not in left


def _ready_together(layers: Sequence[_Layer]) -> Iterator[list[_Layer]]:
    """Runs of layers whose results' gradients need no heavy work once the first of them has its own."""
    run: list[_Layer] = []
    for layer in layers:
        if run and (len(run) == MAX_PIECES or not _is_ready(layer.result, run[0].first.serial)):
            yield from [run] * (len(run) > 1)
            run = []
        run.append(layer)
    yield from [run] * (len(run) > 1)


def _is_ready(node: Value, time: int) -> bool:
    stack, seen = [node], {node}
    while stack:
        if (x := stack.pop()).serial >= time:
            if x.op in _HEAVY:
                return False
            stack += [y for y in x.inputs if y not in seen]
            seen.update(x.inputs)
    return True


def _join_gradients(layers: Sequence[_Layer], new: Copier) -> None:
    g = side_by_side([new[x.result] for x in layers], layers[0].result.ndim - 1)
    rounded, width = layers[0].weight, g.shape[-1]
    (contraction,) = rounded.inputs
    axis = contraction.attrs[2].index(contraction.attrs[0][-1])
    weights = resized(rounded, [resized(contraction, [g, new[contraction.inputs[1]]], axis, width)], axis, width)
    biases = next((resized(x.bias, [g.wide()], 0, width) for x in layers if x.bias is not None), None)
    start = 0
    for layer in layers:
        own = layer.result.shape[-1]
        new[layer.result] = build.narrow(g, g.ndim - 1, start, own)
        new[layer.weight] = build.narrow(weights, axis, start, own)
        if layer.bias is not None and biases is not None:
            new[layer.bias] = build.narrow(biases, 0, start, own)
        start += own
