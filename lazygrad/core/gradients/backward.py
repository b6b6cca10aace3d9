"""The backward pass: walks history from the newest node to the oldest, recording one call for each."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from heapq import heappop, heappush
from operator import attrgetter
from typing import Any, TypeAlias
from weakref import ref

from lazygrad.core.aliasing.refusals import withdrawn
from lazygrad.core.aliasing.twins import check_current
from lazygrad.core.aliasing.writes import assign, lock
from lazygrad.core.base import Edge, Storage, Tensor, mode, set_field, stored_part, wrap
from lazygrad.core.composite import composite
from lazygrad.core.conversion import clone
from lazygrad.core.deferred_checks import inheriting
from lazygrad.core.gradients.after_backward import run_watched, watchers
from lazygrad.core.gradients.checkpointing import pull_recomputed
from lazygrad.core.gradients.history import GradNode, Node
from lazygrad.core.gradients.hooks import show_none, showing_nodes, tensor_hooks, tensor_hooks_used
from lazygrad.core.gradients.layouts import as_bare, as_results, can_pull_bare, nodes_to_place, placed_sum, pull_placed
from lazygrad.core.gradients.leaf_order import leaf_hooks_used, leaf_ranks
from lazygrad.core.gradients.second_gradients import with_pytorchs_history
from lazygrad.core.gradients.whole_pass import WholePasses
from lazygrad.core.layout.strides import gradient_strides
from lazygrad.core.tracer import current_tracer, is_tracing
from lazygrad.cpython import collector
from lazygrad.engine import overlap, recorder
from lazygrad.engine.memory.recompute import Recomputation
from lazygrad.engine.record import checks
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.sites import Site, here
from lazygrad.graph.value import Value

Seeds = Sequence[tuple["Tensor", "Tensor"]]
# A gradient on its way. Between the nodes of composites it is a bare value, unless the pass must do more than pull,
# or it has other strides than row-major, or shares its memory.
Carried: TypeAlias = "Tensor | Lazy"


@composite
def _accumulate(a: Value, b: Value) -> Value:
    return a + b


whole_passes = WholePasses(_accumulate)


def _as_tensor(gradient: Any) -> Any:
    return wrap(gradient) if type(gradient) is Lazy else gradient


def _sum(a: Any, b: Any, site: Site | None) -> Carried:
    if type(a) is Lazy is type(b):
        return _accumulate.on_values(a, b, site=site)
    if a is None or b is None:
        return b if a is None else a
    a, b = _as_tensor(a), _as_tensor(b)
    return placed_sum(_accumulate(a, b), a, b) if a._entries is None is b._entries else a + b


_by_age = attrgetter("serial")


def edge_key(edge: Edge) -> Any:
    """An edge as a dictionary key. A leaf is known by its id, since tensors compare elementwise."""
    return edge if edge is None or type(edge) is tuple else id(edge)


def nodes_behind(roots: Iterable[Edge], targets: Container[Any] = (), seen: set[Node] | None = None) -> list[Node]:
    """The nodes that a pass from the roots to the targets could visit. It skips those in `seen`, and adds its own."""
    nodes = set() if seen is None else seen
    stack = [*{edge[0]: None for edge in roots if type(edge) is tuple and edge[0] not in nodes}]
    nodes.update(stack)
    for node in stack:  # which grows
        if node.is_bypass:
            node.choose_route(targets)
        for edge in node.edges:
            if type(edge) is tuple and edge[0] not in nodes:
                nodes.add(edge[0])
                stack.append(edge[0])
    return stack


def _leading_to(roots: Iterable[Edge], targets: set[Any]) -> set[Node]:
    """The nodes with a path to one of the targets."""
    useful: set[Node] = set()
    for node in sorted(nodes_behind(roots, targets), key=_by_age):
        for edge in node.edges:
            if _is_on_the_way(targets, useful, edge):
                useful.add(node)
    return useful


def _is_on_the_way(targets: Container[Any], useful: Container[Node], edge: Edge) -> bool:
    return (edge in targets or edge[0] in useful) if type(edge) is tuple else id(edge) in targets


def _pull_wanted(node: GradNode, gradients: Sequence[Tensor | None], is_wanted: Callable[[Edge], bool]) -> Any:
    """One node may be several in PyTorch, which checks the saved tensors of only those that lead to a target."""
    saved, node.saved = node.saved, node.saved_for(is_wanted)
    try:
        return node.pull(gradients)
    finally:
        node.saved = saved


def leads_to(roots: Sequence[Edge], edges: Iterable[Edge]) -> bool:
    targets = set(map(edge_key, edges))
    enabled, mode.grad = mode.grad, False  # or a bypass would prepare for a second gradient
    try:
        return not targets.isdisjoint(map(edge_key, roots)) or bool(_leading_to(roots, targets))
    finally:
        mode.grad = enabled


def _placed_nodes(roots: Sequence[Edge], nodes: Sequence[Node]) -> set[Node] | None:
    """The nodes that must lay out their gradients as PyTorch does, or None if the program will see no gradient."""
    if tensor_hooks_used and _has_hooks(roots, nodes):
        return set(nodes)
    showing = [node for node in nodes if node.hooks and node in showing_nodes]
    return nodes_to_place(sorted(nodes, key=_by_age), showing) if showing else None


def _has_hooks(roots: Sequence[Edge], nodes: Sequence[Node]) -> bool:
    """Whether a pass would call a hook that the program has put on a tensor."""
    edges = [*roots, *(edge for node in nodes for edge in node.edges)]
    tables = [{0: x._leaf_hooks} for x in edges if x is not None and not isinstance(x, tuple) and x._leaf_hooks]
    return any(map(tensor_hooks, [*tables, *(node.hooks for node in nodes if node.hooks)]))


def _hooked(gradient: Any, hooks: dict[Any, Callable[[Any], Any]] | None, shown: list[ref[Storage]] | None) -> Any:
    """The gradient after the hooks. In a pass with PyTorch's layouts, `shown` collects what they see."""
    if not hooks:
        return gradient
    if gradient is None:
        return show_none(hooks)
    if shown is None:
        gradient = _own(gradient)  # a hook may write to it
    for hook in list(hooks.values()):
        replacement = hook(gradient)
        if replacement is not None and getattr(replacement, "_spec", None) is not gradient._spec:
            raise RuntimeError("a hook must return None, or a tensor with its gradient's shape, dtype and device")
        if shown is not None:
            shown += [ref(stored_part(x)._storage) for x in (gradient, replacement) if x is not None]
        gradient = gradient if replacement is None else replacement
    return gradient


class _Leaves:
    """Gives leaves their gradients. A hook finds those that the pass has finished with in `grad`, as in PyTorch."""

    def __init__(self, has_layouts: bool, ranks: dict[int, int] | None, seed: Tensor | None) -> None:
        self.has_layouts = has_layouts
        self.seed = seed  # whose checks they inherit, if a hook or a `Function` may give gradients that ignore it
        self.ranks = ranks  # their order, if hooks can see it
        self.reached: list[Tensor] = []
        self._last_use: dict[int, int] | None = None  # for each leaf, the serial of the oldest node that leads to it

    def deliver(self, gradients: Iterable[tuple[Any, Any]]) -> None:
        if (ranks := self.ranks) is not None:
            gradients = sorted(gradients, key=lambda pair: ranks.get(id(pair[0]), -1))
        for x, gradient in gradients:
            if type(x) is tuple:  # one of the `inputs` that is no leaf, and retains its gradient by a hook
                continue
            if x._leaf_hooks:
                gradient = _hooked(_as_tensor(gradient), x._leaf_hooks, [] if self.has_layouts else None)
            if self.seed is not None and gradient is not None and (gradient := _as_tensor(gradient))._entries is None:
                gradient = inheriting(gradient, self.seed)
            if x._wants_gradient or x._is_tracked:  # or it was frozen after the forward pass
                if gradient is not None:
                    add_to_grad(x, gradient)
                    self.reached.append(x)
                for hook in list(x._after_hooks.values()) if x._after_hooks else ():
                    hook(x)

    def deliver_finished(self, found: dict[Any, tuple[Any, Tensor]], newest: Node, waiting: Iterable[Node]) -> None:
        """Take those out of `found` to which none of the waiting nodes leads."""
        if self._last_use is None:
            nodes = sorted(nodes_behind([(node, 0) for node in waiting]), key=_by_age, reverse=True)
            self._last_use = {id(x): node.serial for node in nodes for x in node.edges if type(x) is not tuple}
        self.deliver([found.pop(key) for key in [*found] if self._last_use.get(key, math.inf) > newest.serial])


def _propagate(
    seeds: Seeds,
    targets: set[Any] | None,
    retain: bool,
    leaves: _Leaves | None = None,
    shown: list[ref[Storage]] | None = None,
    placed: Container[Node] = (),
) -> dict[Any, tuple[Any, Tensor]]:
    """The edge and the gradient of each target that was reached. With no targets given, they are all leaves.

    Given `shown`, the gradients have PyTorch's strides and share memory as they do there. With no targets, that
    may be so only for those of the `placed` nodes.
    """
    useful = None if targets is None else _leading_to([x._edge() for x, _ in seeds], targets)
    observer, creates_graph, recomputation = mode.observer, mode.grad, Recomputation()
    waiting: dict[Node, list[Any]] = {}  # for each queued node, the gradient so far of each result
    queue: list[tuple[int, Node]] = []
    found: dict[Any, tuple[Any, Any]] = {}
    behind_none: set[Node] = set()  # the nodes behind an argument to which a `Function` has given no gradient
    may_be_bare = targets is None and observer is None and not (creates_graph or mode.levels)
    is_bare = may_be_bare and shown is None
    site = here(2)
    parts: Sequence[Any]
    if is_bare and len(seeds) == 1 and (whole := whole_passes.record(*seeds[0], retain, site)) is not None:
        return {id(pair[0]): pair for pair in whole}

    def send(edge: Any, gradient: Any) -> None:
        if type(edge) is tuple:
            node, position = edge
            if (sums := waiting.get(node)) is None:
                sums = waiting[node] = [None] * len(node.specs)
                heappush(queue, (-node.serial, node))
            sums[position] = gradient if sums[position] is None else _sum(sums[position], gradient, site)
        elif edge is not None and (targets is None or id(edge) in targets) and edge._cut_from is None:
            earlier = found.get(id(edge))
            found[id(edge)] = (edge, gradient if earlier is None else _sum(earlier[1], gradient, site))

    def send_none(edge: Edge) -> None:
        nodes = nodes_behind([edge], targets or (), behind_none)
        for node in nodes:
            if node.runs_without_gradients or (node.hooks and tensor_hooks(node.hooks)):
                send((node, 0), None)
        for x in (edge, *(x for node in nodes for x in node.edges)) if tensor_hooks_used or leaf_hooks_used else ():
            if x is not None and not isinstance(x, tuple) and (x._leaf_hooks or x._after_hooks):
                send(x, None)

    def pull(node: Node, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        if node.is_rematerialized:
            parts = pull_recomputed(node, gradients, recomputation)
        elif targets and useful and type(node) is GradNode:
            parts = _pull_wanted(node, gradients, partial(_is_on_the_way, targets, useful))
        else:
            parts = node.pull(gradients)
        return with_pytorchs_history(node, parts, gradients) if creates_graph else parts

    for x, gradient in seeds:
        send(x._edge(), gradient)
    while queue:
        node = heappop(queue)[1]
        if (
            may_be_bare
            and type(node) is GradNode
            and not (node.hooks or node.is_rematerialized)
            and (is_bare or can_pull_bare(node, waiting[node], node in placed))
        ):
            places, parts = node.pull_values(waiting.pop(node))
            for place, part in zip(places, parts):  # noqa: B905 (a keyword would double the cost of `zip`)
                send(node.edges[place], part)
            if node.saved and not retain:
                node.saved = None
            continue
        if hooks := node.hooks:
            if targets and node not in (useful or ()) and targets.isdisjoint((node, i) for i in range(len(node.specs))):
                hooks = None  # PyTorch does not visit the node
            elif leaves is not None and any(hooks.values()):
                leaves.deliver_finished(found, node, waiting)
        gradients = [*map(_as_tensor, waiting.pop(node))]
        for position, gradient in enumerate(gradients) if hooks or targets else ():
            if gradient is not None:
                gradients[position] = _hooked(gradient, hooks.get(position), shown) if hooks else gradient
                if targets and (node, position) in targets:
                    # PyTorch's `autograd.grad` takes it before the hooks, if the pass goes on through the node.
                    is_early = useful is not None and node in useful
                    found[node, position] = ((node, position), gradient if is_early else gradients[position])
            elif hooks and (node.runs_without_gradients or node in behind_none):
                show_none(hooks.get(position, {}))
        if behind_none and not node.runs_without_gradients and all(x is None for x in gradients):
            continue
        if useful is None and node.is_bypass:
            node.choose_route(())
        if useful is None or node in useful:
            is_placed = shown is not None and not (node.doubt and all(x is None for x in gradients))
            parts = pull_placed(node, gradients, pull) if is_placed else pull(node, gradients)
            if may_be_bare and not is_bare and type(node) is GradNode:
                parts = [as_bare(x, gradients[0]) for x in parts]
            if observer is not None:
                observer.pulled(node, parts)
            for position, edge in enumerate(node.edges):
                if edge is not None and parts[position] is not None:
                    send(edge, parts[position])
                elif edge is not None and node.runs_without_gradients:
                    send_none(edge)
            if not retain:
                node.release()
    return found


def _own(gradient: Tensor) -> Tensor:
    """A copy of a gradient, since one can reach several tensors and each may be written to."""
    return clone(gradient) if mode.grad or gradient._entries is not None else wrap(gradient._value())


def add_to_grad(x: Tensor, gradient: Any) -> None:
    """Add a tensor or a bare value to `x.grad`."""
    with lock:  # threads may add to one gradient
        if type(gradient) is Lazy and x._grad is None and not x._chain:
            total = wrap(gradient)
            total._storage.strides = x._storage.strides
            set_field(x, "_grad", total)
            return
        gradient = _as_tensor(gradient)
        if gradient._entries is not None or (x._grad is not None and x._grad._entries is not None):
            x._grad = _own(gradient) if x._grad is None else x._grad + gradient
            return
        if x._grad is not None and not mode.grad:
            assign(x._grad, _accumulate(x._grad, gradient))
            return
        if mode.levels and not mode.grad:
            gradient = gradient.detach()  # as in PyTorch, or an optimizer would give the parameter its tangent
        total = _own(gradient) if x._grad is None else _accumulate(x._grad, gradient)
        total._storage.strides = gradient_strides(x) if x._chain else x._storage.strides
        x._grad = total


def _target_keys(seeds: Seeds, inputs: Sequence[Tensor]) -> list[Any]:
    """The keys of the inputs of a pass that is about to start, of which a trace is told."""
    keys = [edge_key(x._edge()) for x in inputs]
    current_tracer(even_suspended=True).on_gradient([x._edge() for x, _ in seeds], inputs)
    return keys


def differentiate(seeds: Seeds, inputs: Sequence[Tensor], retain: bool, create_graph: bool) -> list[Tensor | None]:
    """The gradient of each input, given pairs of a result and its gradient."""
    enabled, mode.grad = mode.grad, create_graph
    try:
        keys = _target_keys(seeds, inputs)
        for x, _ in seeds:
            check_current(stored_part(x))
        shown = [ref(stored_part(seed)._storage) for _, seed in seeds]
        found = _propagate(seeds, set(keys), retain, shown=shown)
        ranks = leaf_ranks(nodes_behind([x._edge() for x, _ in seeds])) if leaf_hooks_used else {}
        for key, (edge, gradient) in sorted(found.items(), key=lambda item: ranks.get(item[0], -1)):
            if type(edge) is not tuple and edge._leaf_hooks:
                found[key] = (edge, _hooked(gradient, edge._leaf_hooks, shown))
        return as_results([found[key][1] if key in found else None for key in keys], shown)
    finally:
        mode.grad = enabled


def backpropagate(seeds: Seeds, inputs: Sequence[Tensor] | None, retain: bool, create_graph: bool) -> None:
    """Add gradients to the `grad` of the inputs, or of every leaf."""
    recorder.begin_backward()
    if not mode.levels:
        overlap.launch_forward([x._value() for x, _ in seeds])
    tape = recorder.thread.tape
    if tape.doubtful and not is_tracing():
        _withdraw_failed_gradients(tape.doubtful)
        tape.doubtful = []
    arguments = seeds, inputs, retain, create_graph
    collector.pause()
    try:
        reached = run_watched(_add_gradients, *arguments) if watchers else _add_gradients(*arguments)
    finally:
        collector.resume()
    recorder.end_backward([stored_part(x._grad)._value() for x in reached if x._grad is not None])


def _withdraw_failed_gradients(leaves: Iterable[ref[Tensor]]) -> None:
    """Clear gradients whose checks fail. A program may skip `zero_grad` with a bad batch, and go on adding to them."""
    with lock:
        for reference in leaves:
            x = reference()
            if x is None or x._grad is None:
                continue
            if x._grad._entries is not None:
                x._grad = None if withdrawn(x._grad._entries._value()) is None else x._grad
            elif not x._grad._chain and x._grad._storage.shared is None:
                if (value := withdrawn(x._grad._storage.value)) is None:
                    x._grad = None
                else:
                    x._grad._storage.value = value


def _add_gradients(seeds: Seeds, inputs: Sequence[Tensor] | None, retain: bool, create_graph: bool) -> list[Tensor]:
    enabled, mode.grad, leaves = mode.grad, create_graph, None
    try:
        placed = ranks = seed = None
        if tensor_hooks_used or showing_nodes or leaf_hooks_used:
            nodes = nodes_behind(roots := [x._edge() for x, _ in seeds])
            placed, ranks = _placed_nodes(roots, nodes), leaf_ranks(nodes) if leaf_hooks_used else None
            del roots, nodes  # or they would keep every node alive during the pass
            seed = seeds[0][1] if checks.active and len(seeds) == 1 and seeds[0][1]._entries is None else None
        leaves = _Leaves(placed is not None, ranks, seed)
        targets = None if inputs is None else set(_target_keys(seeds, inputs))
        found = _propagate(seeds, targets, retain, leaves, None if placed is None else [], placed or ())
        leaves.deliver(found.values())
    finally:
        mode.grad = enabled
        if checks.active and leaves is not None and not is_tracing():  # also if a hook has read a failed gradient
            recorder.thread.tape.doubtful += map(ref, leaves.reached)
    return leaves.reached
