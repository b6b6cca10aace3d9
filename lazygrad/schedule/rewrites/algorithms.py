"""Chooses how the target computes the heavy operations: as contractions, or as attention that stores no scores."""

from __future__ import annotations

from lazygrad.graph import dtypes
from lazygrad.graph.graph import Graph, decomposed
from lazygrad.graph.heavy import MAX_HEAD, keeps_matrices
from lazygrad.graph.index import hint, product
from lazygrad.graph.ops import ELEMENTWISE, Op
from lazygrad.graph.target import MAX_CLUSTER, Target
from lazygrad.graph.value import Value
from lazygrad.schedule.rewrites.convolution import IMPLICIT_PRODUCTS
from lazygrad.schedule.rewrites.depthwise import depthwise, favours_channels_last, is_depthwise

MAX_SCORES = 2  # in one kernel. Only higher derivatives have more.
MAX_UNSHARED = 1 << 16  # elements of a head's keys that one block soon gets through


def choose_algorithms(graph: Graph, target: Target) -> Graph:
    """The SCORES nodes that are left are read only by attention and by products, through elementwise nodes."""
    channels_last = favours_channels_last(graph, target)
    graph = graph.rewritten(lambda node: _as_products(node, target, channels_last))
    if not any(node.op in (Op.SCORES, Op.ATTENTION) for node in graph.nodes):
        return graph
    return graph.rewritten(decomposed) if target.emulates_threads else _keep_scores_in_registers(graph, target)


def _as_products(node: Value, target: Target, channels_last: bool) -> Value:
    if node.op in IMPLICIT_PRODUCTS:
        return (
            depthwise(node, target, channels_last)
            if is_depthwise(node, target)
            else IMPLICIT_PRODUCTS[node.op](node, target)
        )
    if node.op is Op.CONTRACT:
        is_allowed = target.numerics.tf32_rnn if node.attrs[3] == "rnn" else target.numerics.tf32_matmul
        return Value(node.op, node.inputs, (*node.attrs[:3], is_allowed and target.has_mma), node.shape, node.dtype)
    return node


def _is_head(x: Value, may_be_one_row: bool = False) -> bool:
    """Whether it is a batch of matrices that attention's templates take."""
    length, size = x.shape[-2:]
    fits = isinstance(size, int) and 1 < size <= MAX_HEAD
    fits = fits and (may_be_one_row or length != 1)
    return fits and 0 not in x.shape and x.dtype.is_floating_point and x.dtype is not dtypes.float64


def _takes_heads(scores: Value, target: Target) -> bool:
    """Whether a template takes those queries and keys. A single query has few scores, so they may also be stored.

    That shares its keys among all multiprocessors, where the template would have a block or a cluster for each head.
    """
    queries, keys = scores.inputs
    heads, length = hint(product(keys.shape[:-2])), keys.shape[-2]
    is_short = isinstance(length, int) and length * hint(keys.shape[-1]) <= MAX_UNSHARED
    has_blocks = heads * (MAX_CLUSTER if target.has_clusters else 1) * 4 >= target.cores
    return _is_head(keys) and _is_head(queries, target.runs_threads and (is_short or has_blocks))


def _mixes_rows(node: Value) -> bool:
    """Whether it is attention, `a @ b` or `a.mT @ b`, with a head as its second operand."""
    if node.op is Op.CONTRACT:
        a, b, result, _ = node.attrs
        is_batched = len(a) == len(b) == len(result) >= 2 and a[:-2] == b[:-2] == result[:-2]
        is_batched = is_batched and 1 not in node.inputs[0].shape[-2:]  # only the forward pass takes a single query
        return is_batched and {b[-2], result[-2]} == set(a[-2:]) and b[-1] == result[-1] and _is_head(node.inputs[1])
    return node.op is Op.ATTENTION and _is_head(node.inputs[1])


def _keep_scores_in_registers(graph: Graph, target: Target) -> Graph:
    """A reader that cannot compute scores for itself, such as the gradient of a bias, gets a stored twin of them."""
    sources: dict[Value, frozenset[Value]] = {}
    twins: dict[Value, Value] = {}

    def twin(node: Value) -> Value:
        return node.with_inputs([twins.get(x, x) for x in node.inputs]) if node.op is not Op.INPUT else node

    def rule(node: Value) -> Value | tuple[Value, ...]:
        found = frozenset[Value]().union(*(sources[x] for x in node.inputs if x in sources))
        if node.op is Op.SCORES and not found and _takes_heads(node, target):
            sources[node], twins[node] = frozenset({node}), decomposed(node)  # type: ignore[assignment]
        elif found and (node.op in ELEMENTWISE or keeps_matrices(node)):
            sources[node], twins[node] = found, twin(node)
        elif not (found and _mixes_rows(node) and _fits_one_kernel(node, sources, found)):
            return decomposed(twin(node) if found else node)
        return node

    outputs = graph.rewritten(rule).outputs
    return Graph(graph.inputs, tuple(twins.get(x, x) for x in outputs))


def _fits_one_kernel(node: Value, sources: dict[Value, frozenset[Value]], found: frozenset[Value]) -> bool:
    weights, values = node.inputs[:2]
    one_type = all(x.inputs[0].dtype is values.dtype for x in found)
    most = 1 if weights.shape[-2] == 1 else MAX_SCORES
    return weights in sources and values not in sources and len(found) <= most and one_type


def functions_of_scores(graph: Graph) -> set[Value]:
    """The scores and the nodes that are computed from them, none of which may be stored."""
    found: set[Value] = set()
    for node in graph.nodes:
        if node.op is Op.SCORES or (node.op not in (Op.CONTRACT, Op.ATTENTION) and not found.isdisjoint(node.inputs)):
            found.add(node)
    return found
