"""Gives the gradients of a pass the strides that they have in PyTorch, and lets them share memory where they do there.

For `a + b` both operands get the result's own gradient, and for `x.T` the operand gets a view of that. A program can
tell only from `autograd.grad`, a hook or a `Function`, so a plain `backward` skips all this.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple
from weakref import ref

from lazygrad.core.aliasing.repeats import doubt_repeats, inherit_repeats
from lazygrad.core.aliasing.twins import twinned, twins_of
from lazygrad.core.aliasing.views import same_view
from lazygrad.core.base import Storage, Tensor, mode, wrap
from lazygrad.core.conversion import cast, in_order
from lazygrad.core.gradients.history import Doubt, GradNode, Node, cast_doubt, next_serial
from lazygrad.core.gradients.second_gradients import kept_operands
from lazygrad.core.layout import strides
from lazygrad.core.layout.geometry import Geometry, Strides, is_dense, row_major
from lazygrad.core.layout.rules import doubts, shared_gradients
from lazygrad.core.layout.rules import gradients as rules
from lazygrad.core.layout.rules.common import NUMBER, Result
from lazygrad.core.layout.rules.views import is_view_for
from lazygrad.core.layout.unknown import (
    KINDS_OF_LAYOUT,
    Unknown,
    address_alike,
    alternative,
    alternatives,
    forget_strides,
    guessed,
    is_unknown,
)
from lazygrad.core.physical import is_batched, physical
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.spec import Spec
from lazygrad.engine.record.traced_op import TracedOp, derived
from lazygrad.graph import dtypes
from lazygrad.graph.dtypes import DType
from lazygrad.graph.graph import Graph
from lazygrad.graph.ops import COMPLEX_VIEWS, Op
from lazygrad.graph.value import Value

MAX_OPERANDS = 8  # a call with more only joins them, and its gradients are views

_REARRANGING = frozenset({Op.RESHAPE, Op.PERMUTE, Op.BROADCAST, Op.SLICE, *COMPLEX_VIEWS})


def _source(x: Value) -> Value:
    """The value that `x` only rearranges."""
    dtype = x.dtype
    while (x.op in _REARRANGING and all(y.op is Op.CONST for y in x.inputs[1:])) or _is_idle_cast(x, dtype):
        x = x.inputs[0]
    return x


def _is_idle_cast(x: Value, dtype: DType) -> bool:
    """Whether it changes nothing, or is part of a round trip from that half-precision dtype through float32."""
    kinds = {x.dtype, x.inputs[0].dtype} if x.op is Op.CAST else set()
    return len(kinds) == 1 or (dtype.is_half and kinds == {dtype, dtypes.float32})


def _without_casts(x: Value) -> Value:
    if x.op is Op.INPUT:
        return x
    operand = _without_casts(x.inputs[0])
    if x.op is Op.CAST:
        return operand
    dtype = x.dtype if x.op in COMPLEX_VIEWS else operand.dtype
    return Value(x.op, (operand, *x.inputs[1:]), x.attrs, x.shape, dtype)


def _views(forward: TracedOp, needs: int) -> dict[int, TracedOp | None]:
    """By operand, the view of the result's gradient that it gets, if any. None stands for that gradient itself."""
    gradient, may_be_view = forward.gradients[needs], partial(shared_gradients.may_be_view, forward)
    if gradient.is_identity and may_be_view(tuple(forward.specs[0].shape)):
        return dict.fromkeys(gradient.wanted)
    shapes = [tuple(spec.shape) for spec in gradient.traced_op.specs]
    if not forward.single or not any(map(may_be_view, shapes)):
        return {}
    body, views = gradient.traced_op.body, dict[int, TracedOp | None]()
    seed = body.inputs[len(gradient.saved)]
    for place, output, shape in zip(gradient.wanted, body.outputs, shapes, strict=True):
        is_narrowed = output.dtype.is_half and output.dtype is not seed.dtype
        if _source(output) is seed and not is_narrowed and may_be_view(shape):
            graph = Graph((seed,), (_without_casts(output),))
            is_same = graph.outputs[0] is seed
            views[place] = None if is_same else TracedOp("view_grad", graph, forward.device, (), True)
            if (view := views[place]) is not None:
                view.static = {}
    return views


class _Layout(NamedTuple):
    """What is known of the strides of an operand or of a result's gradient."""

    strides: Strides | None  # None is row-major
    is_unknown: bool = False
    has_gaps: bool = False  # whether its storage has, which under `vmap` are for the other items


_PLAIN = _Layout(None)


def _layout(chain: Any, of_storage: Strides | None) -> _Layout:
    return _Layout(strides.strides_along(chain, of_storage), type(of_storage) is Unknown, of_storage is not None)


def _passes_for_row_major(node: GradNode, place: int, x: _Layout) -> bool:
    """Whether higher gradients lie as they would for a row-major operand, which is how the node has saved this one."""
    if x.is_unknown or not x.strides:
        return not x.is_unknown
    part = Geometry(tuple(node.traced_op.operands[place].shape), x.strides)
    is_factor = node.edges[place] is not None and node.traced_op.name.startswith("linear")
    return part.is_contiguous if is_factor else part.is_in_order


def _by_rule(forward: TracedOp, needs: int, parts: Sequence[Geometry]) -> list[Strides | None]:
    """The strides of each operand's gradient, from the geometries of the operands and then the results' gradients."""
    rule, layout = rules.rule_for(forward), forward.layout
    if rule is None:
        return [None] * forward.arity
    kinds = [*forward.operands] if layout is None else layout.kinds
    given = iter(parts)
    operands = tuple(next(given) if isinstance(kind, Spec) else kind and NUMBER for kind in kinds)
    tracked = tuple(bool(needs >> bit & 1) for bit in reversed(range(forward.arity)))
    call = Result(forward.specs[0], operands, {} if layout is None else layout.static, tracked, kinds)
    return [
        rules.strides_for(rule, rules.Pull(forward, call, place, parts[forward.arity]))
        if tracked[place] and x.shape and x.shape.numel()
        else None
        for place, x in enumerate(forward.operands)
    ]


@derived
def _strides(
    forward: TracedOp,
    needs: int,
    layouts: tuple[_Layout, ...],
    under_vmap: bool,
    is_recorded: bool,
    how: doubts.Seeding | None,
) -> list[tuple[int, Strides]]:
    """The place and strides of each operand's gradient that is not known to be row-major."""
    shapes = [tuple(x.shape) for x in (*forward.operands, *forward.specs)]
    parts = [Geometry(shape, tuple(x.strides or row_major(shape))) for shape, x in zip(shapes, layouts, strict=True)]
    in_order = all(x.is_in_order for x in parts) and not any(
        x.is_unknown or (under_vmap and x.has_gaps) for x in layouts
    )
    is_known = doubts.is_gradient_known(forward, in_order, under_vmap, is_recorded)
    is_row_major = tuple(
        part.is_contiguous and not (x.is_unknown or (under_vmap and x.has_gaps))
        for part, x in zip(parts, layouts, strict=True)
    )
    outcomes = [_by_rule(forward, needs, parts)]
    for kind in range(KINDS_OF_LAYOUT) if any(x.is_unknown for x in layouts) else ():
        others = [alternative(part, kind) if x.is_unknown else part for part, x in zip(parts, layouts, strict=True)]
        outcomes.append(_by_rule(forward, needs, others))
    found: list[tuple[int, Strides]] = []
    for place, (shape, steps, *rest) in enumerate(zip(shapes, *outcomes, strict=False)):
        is_usual = how and doubts.USUAL_GRADIENTS[forward.name](
            doubts.Asked(forward, place, how, is_row_major, in_order)
        )
        is_settled = (is_known or is_usual) and all(
            type(x) is not Unknown and address_alike(shape, steps, x) for x in (steps, *rest)
        )
        if not is_settled and (under_vmap or max(shape, default=0) > 1):
            found.append((place, guessed(steps or row_major(shape))))
        elif steps and steps != row_major(shape):
            found.append((place, steps))
    return found


class _Plan(NamedTuple):
    views: dict[int, TracedOp | None]
    formulas: dict[int, shared_gradients.Formula]
    # The operands whose gradients may or may not share memory with the result's, by whether any operand is strided.
    twins: dict[bool, list[int]]
    shares: bool  # whether any gradient may share memory with the result's
    is_plain: bool  # whether each gradient is new and row-major, if all that it comes from is row-major


@derived
def _plan(forward: TracedOp, needs: int) -> _Plan:
    views, wanted = _views(forward, needs), forward.gradients[needs].wanted
    formulas = {place: view for place in wanted if (view := shared_gradients.formula_for(forward, place))}
    others = [i for i in wanted if i not in views and i not in formulas]
    twins = {
        is_strided: [i for i in others if shared_gradients.may_share(forward, i, is_strided)]
        for is_strided in (False, True)
    }
    layouts = (_PLAIN,) * (forward.arity + len(forward.specs))
    shares = bool(views or formulas or twins[True]) or shared_gradients.passes_on(forward, (1,))
    is_plain = not shares and not _strides(forward, needs, layouts, False, False, None)
    return _Plan(views, formulas, twins, shares, is_plain)


def _hands_layout_on(node: Node) -> bool:
    """Whether the strides or the memory of the gradients that it gets can show in those that it gives."""
    if not isinstance(node, GradNode) or node.doubt or _plan(node.traced_op, node.gradient.needs).shares:
        return True
    operands = tuple([_layout(*x) for x in node.operand_layouts])
    return _follows_seeds(node.traced_op, node.gradient.needs, operands)


@derived
def _follows_seeds(forward: TracedOp, needs: int, operands: tuple[_Layout, ...]) -> bool:
    layouts = (*(operands or [_PLAIN] * forward.arity), *[_Layout(None, True)] * len(forward.specs))
    return any(type(steps) is Unknown for _, steps in _strides(forward, needs, layouts, False, False, None))


def nodes_to_place(nodes: Sequence[Node], showing: Iterable[Node]) -> set[Node]:
    """Of the nodes, oldest first, those whose layouts can reach one that shows its gradients to the program."""
    placed, reaching = set(), set(showing)
    for node in nodes:
        for edge in node.edges:
            if type(edge) is tuple and edge[0] in reaching:
                placed.add(node)
                if _hands_layout_on(node):
                    reaching.add(node)
                break
    return placed


def can_pull_bare(node: GradNode, seeds: Sequence[Any], is_placed: bool) -> bool:
    """Whether bare values will do for its gradients. They stand for new row-major tensors, if anyone can tell."""
    are_bare = not [x for x in seeds if x is not None and type(x) is not Lazy]
    if not is_placed:
        return are_bare or not (node.doubt or _plan(node.traced_op, node.gradient.needs).shares)
    return are_bare and not (node.operand_layouts or node.doubt) and _plan(node.traced_op, node.gradient.needs).is_plain


def as_bare(part: Tensor | None, seed: Tensor | None) -> Any:
    """What a composite's node has pulled back from the seed, as a bare value if it is new and row-major."""
    if part is None or part is seed or part._chain or part._storage.strides or type(part._storage) is not Storage:
        return part
    return part._storage.value


def _is_view(view: TracedOp, g: Tensor) -> bool | None:
    """Whether PyTorch can take the view of `g`. None if that depends on strides that are unknown."""
    if not (g._chain or g._storage.strides):
        return True
    if is_unknown(g):
        return all(is_view_for(view, steps) for steps in alternatives(tuple(g.shape))[:4]) or None
    return is_view_for(view, strides.strides(g))


def pull_placed(node: Node, seeds: Sequence[Tensor | None], pull: Callable[..., Any]) -> Sequence[Tensor | None]:
    """What `pull(node, seeds)` gives, laid out as in PyTorch. It is not called if views of the seed are all of that."""
    if node.doubt:
        start, given = next_serial(), next(x for x in seeds if x is not None)
        parts = [x if x is None else _in_doubt(x, node.doubt, given) for x in pull(node, seeds)]
        cast_doubt([x._result_of for x in parts if x is not None], start, Doubt.STRIDES)
        return parts
    if not isinstance(node, GradNode):
        return pull(node, seeds)
    plan = _plan(node.traced_op, node.gradient.needs)
    g: Any = seeds[0]  # None only for a call with several results, whose gradients are never views
    taken = {place: formula(g) for place, formula in plan.formulas.items()}
    twins = [*plan.twins[bool(node.operand_layouts)]]
    for place, view in plan.views.items():
        if view is None:
            taken[place] = g
        elif is_view := _is_view(view, g):
            taken[place] = same_view.finish(view, [g], ())
        elif is_view is None:
            twins.append(place)
    if len(taken) == len(node.gradient.wanted) and (plan.views or not node.saved):
        return [*map(taken.get, range(len(node.edges)))]
    parts = _with_strides(node, seeds, pull, plan.is_plain)
    for place in twins:
        if (part := parts[place]) is not None:
            twinned(forget_strides(part), next(x for x in seeds if x is not None))
    for place, part in taken.items():
        parts[place] = part
    if shared_gradients.passes_on(node.traced_op, node.numbers):
        return [g if part is not None and part._spec is g._spec else part for part in parts]
    return parts


def _with_strides(
    node: GradNode, seeds: Sequence[Tensor | None], pull: Callable[..., Any], is_plain: bool
) -> list[Any]:
    """What `pull` gives, as new tensors with the strides that the rules give."""
    forward, start, parts = node.traced_op, next_serial(), [*pull(node, seeds)]
    given = [_PLAIN if x is None or x._entries is not None else _layout(x._chain, x._storage.strides) for x in seeds]
    under_vmap = bool(mode.levels) and _is_under_vmap()
    if is_plain and not (under_vmap or node.operand_layouts) and given.count(_PLAIN) == len(given):
        return parts
    operands = [_layout(*x) for x in node.operand_layouts] or [_PLAIN] * forward.arity
    layouts, how = (*operands, *given), _seeding(node, seeds)
    for place, steps in _strides(forward, node.gradient.needs, layouts, under_vmap, mode.grad, how):
        if parts[place] is not None:
            parts[place] = _laid_out(parts[place], steps)
            if doubts.may_be_expanded(forward):
                doubt_repeats(parts[place])
    if under_vmap:  # PyTorch's may have items though it does not depend on them, as a gradient of zeros has
        sources = [x for x in (*seeds, *kept_operands(node)) if x is not None]
        hide = partial(mode.levels[-1].hide_layout, sources, is_guess=True)
        parts = [x if x is None or is_batched(x) else strides.as_guess(hide(x)) for x in parts]
    if mode.grad and not all(map(partial(_passes_for_row_major, node), range(forward.arity), operands)):
        cast_doubt([x._result_of for x in parts if x is not None], start, Doubt.STRIDES)
    _doubt_order_of_sums(node, parts)
    return parts


def _laid_out(x: Tensor, steps: Strides) -> Tensor:
    """`x`, which is new, with those strides. The only gaps that rules give are those between real parts."""
    if is_dense(tuple(x.shape), tuple(steps)):
        x._storage.strides = steps
        return x
    return strides.laid_out(cast(x, dtypes.complex_of(x.dtype)), type(steps)(step // 2 for step in steps)).real


def _seeding(node: GradNode, seeds: Sequence[Tensor | None]) -> doubts.Seeding | None:
    """None unless the gradient may be one of `doubts.USUAL_GRADIENTS`."""
    if node.traced_op.name not in doubts.USUAL_GRADIENTS or type(node) is not GradNode:
        return None
    saved, vmaps = node.saved or {}, sum(level.has_items for level in mode.levels)
    operands = tuple([_vmaps_of(wrap(saved[i][0])) if vmaps and i in saved else 0 for i in range(len(node.edges))])
    is_for_bias, of_seed = all(x is None for x in seeds[:-1] or seeds), 0 if seeds[0] is None else _vmaps_of(seeds[0])
    return doubts.Seeding(is_for_bias, vmaps, of_seed, operands)


def _vmaps_of(x: Tensor) -> int:
    return physical(x).ndim - x.ndim if mode.levels else 0


def placed_sum(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The sum of two gradients. What has made the strides of one unknown may change which comes first, too."""
    return forget_strides(total) if is_unknown(a) or is_unknown(b) else total


def _doubt_order_of_sums(node: Node, parts: Sequence[Tensor | None]) -> None:
    """An operand that is used twice gets the strides of its first gradient, and PyTorch may have them in any order."""
    pairs = [(edge, x) for edge, x in zip(node.edges, parts, strict=True) if x is not None]
    for (first, a), (second, b) in combinations(pairs, 2) if len(pairs) <= MAX_OPERANDS else ():
        is_same = first is second or (type(first) is tuple is type(second) and first == second)
        if is_same and a._storage.strides != b._storage.strides:
            forget_strides(a)


def _in_doubt(part: Tensor, doubt: Doubt, seed: Tensor) -> Tensor:
    if part._entries is not None:
        return part
    copy = (strides.as_guess if _is_under_vmap() else forget_strides)(in_order(part, range(part.ndim)))
    if doubt is Doubt.SHARING:
        inherit_repeats(twinned(copy, seed), part)
    return copy


def _is_under_vmap() -> bool:
    return any(level.has_items for level in mode.levels)


def as_results(gradients: Sequence[Tensor | None], shown: Sequence[ref[Storage]]) -> list[Tensor | None]:
    """The gradients, where one that is the only view of a whole storage has become a plain tensor with its strides.

    A view would keep its storage's value alive, and so have it computed too. The program has seen `shown`.
    """
    if not any(x._chain for x in gradients if x is not None):
        return [*gradients]
    users = Counter(
        [*(storage() for storage in shown), *(x._storage for x in gradients if x is not None and x._entries is None)]
    )
    results = [*gradients]
    for position, x in enumerate(gradients):
        if x is None or not x._chain or users[x._storage] > 1:
            continue
        if x._spec.nbytes != x._storage.spec.nbytes:
            if any(level.has_tangents for level in mode.levels):
                forget_strides(x)  # its tangent has them too, and PyTorch's has no gaps if it is made of zeros
            continue
        if strides.geometry_of(x).is_dense and not strides.is_flipped(x) and not twins_of(x._storage):
            results[position] = strides.laid_like(wrap(x._value(), x._edge()), x)  # type: ignore[arg-type]
    return results
