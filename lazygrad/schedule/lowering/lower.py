"""Gives each stored node a loop, a buffer and a layout."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from lazygrad.graph import index
from lazygrad.graph.build import BLANK, FILLS_PART, replaced
from lazygrad.graph.graph import Graph
from lazygrad.graph.index import Expr, Index
from lazygrad.graph.ops import Op
from lazygrad.graph.routines.base import routine_call
from lazygrad.graph.target import Target
from lazygrad.graph.value import Origin, Value
from lazygrad.schedule import terms
from lazygrad.schedule.fusion.barriers import barrier_loop
from lazygrad.schedule.fusion.collectives import collective_loop, packed
from lazygrad.schedule.kinds import Kind
from lazygrad.schedule.loop import Loop, Roles, Store, extents, footprint, in_memory_order, pace
from lazygrad.schedule.lowering.inline import Inliner, Layout, merged, offset, start_of
from lazygrad.schedule.lowering.pieces import Slices, pasted_slices, suits_loops_apart
from lazygrad.schedule.lowering.storage import StorageChoice, is_unrolled, viewed
from lazygrad.schedule.lowering.views import Coordinates
from lazygrad.schedule.routines import RoutineResult, item_coordinates
from lazygrad.schedule.terms import Buffer, Term
from lazygrad.schedule.tuning.tiling import suits_tiles

# For each output that is not row-major: its position, and the order of its axes in memory.
Orders = tuple[tuple[int, tuple[int, ...]], ...]


@dataclass(frozen=True)
class LoopProgram:
    """A graph as loops in the order that they run, before memory is assigned."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]  # several may be one buffer, or an input
    loops: tuple[Loop, ...]
    orders: Orders = ()


def lower(graph: Graph, storage: StorageChoice, target: Target, any_order: Collection[int] = ()) -> LoopProgram:
    lowering = _Lowering(graph, {x for position, x in enumerate(graph.outputs) if position not in any_order})
    for node in graph.nodes:
        if node in storage.stored and node.op is not Op.INPUT and 0 in node.shape:
            lowering.layouts[node] = Layout(Buffer("empty", node.dtype, 0), ())
        elif node in storage.in_place:
            lowering.write_in_place(node)
        elif node.op is Op.COPY and BLANK in node.attrs:
            lowering.blank(node)
        elif node.op is Op.CONTRACT:
            lowering.contraction(node, target)
        elif node.op is Op.ATTENTION:
            lowering.attention(node)
        elif node.op is Op.ROUTINE:
            lowering.routine(node, target)
        elif node.op is Op.BARRIER:
            lowering.barrier(node)
        elif node.op is Op.COLLECTIVE:
            lowering.collective(node)
        elif node in storage.stored and (pieces := lowering.pieces(node, target)):
            lowering.concatenation(node, pieces)
        elif node in storage.stored and node.op not in (Op.INPUT, Op.RESULT):
            lowering.map_or_reduce(node)
    inputs, outputs = (tuple(lowering.layouts[x].buffer for x in part) for part in (graph.inputs, graph.outputs))
    orders = ((position, lowering.layouts[graph.outputs[position]].order) for position in any_order)
    permuted = tuple((n, order) for n, order in orders if not _is_row_major(graph.outputs[n].shape, order))
    return LoopProgram(inputs, outputs, tuple(lowering.loops), permuted)


def _is_row_major(shape: Sequence[Index], order: Sequence[int]) -> bool:
    moving = [axis for axis in order if shape[axis] != 1]
    return moving == sorted(moving)


def _point(prefix: str, shape: Sequence[Index]) -> Coordinates:
    return tuple(0 if extent == 1 else index.loop(f"{prefix}{axis}", extent) for axis, extent in enumerate(shape))


def _variables(at: Sequence[Index]) -> tuple[Expr, ...]:
    return tuple(x for x in at if isinstance(x, Expr))


def _offsets(*values: Term) -> list[Index]:
    """The offsets that the terms load from, those that move the most memory first."""
    return [x.offset for x in sorted(terms.accesses(values), key=lambda x: -footprint(x.buffer, x.offset))]


def _origins(inliner: Inliner, node: Value) -> tuple[Origin, ...]:
    origins = inliner.origins if node.op is Op.RESHAPE else [*inliner.origins, node.origin]
    return tuple(filter(None, dict.fromkeys(origins)))


def _own_origin(node: Value) -> tuple[Origin]:
    return (node.origin or Origin(node.op),)


class _Lowering:
    def __init__(self, graph: Graph, row_major: set[Value]) -> None:
        self.row_major, self.numbers = row_major, itertools.count()
        self.results = {(x.inputs[0], x.attrs[0]): x for x in graph.nodes if x.op is Op.RESULT}
        products = (x for x in graph.nodes if x.op in (Op.CONTRACT, Op.SCORES, Op.ATTENTION))
        self.multiplied = {viewed(x) for node in products for x in node.inputs[:2]}
        self.loops: list[Loop] = []
        self.after_products: set[Buffer] = set()  # results of products, and of what is likely to be their epilogues
        self.layouts = {
            x: Layout(Buffer(f"in{position}", x.dtype, x.numel), tuple(range(x.ndim)))
            for position, x in enumerate(graph.inputs)
        }

    def buffer(self, node: Value) -> Buffer:
        return Buffer(f"b{next(self.numbers)}", node.dtype, node.numel)

    def store(self, node: Value, order: Sequence[int], at: Coordinates, value: Term) -> tuple[Store]:
        self.layouts[node] = Layout(self.buffer(node), tuple(order))
        return (Store(self.layouts[node].buffer, offset(node, order, at), value),)

    def order(self, node: Value, at: Coordinates, value: Term) -> tuple[int, ...]:
        """The order of a result's axes in memory. It follows most of what it reads, so channels-last carries on."""
        if node in self.row_major:
            return tuple(range(node.ndim))
        if node.op is Op.COPY and node.attrs[0] is not None:
            return node.attrs[0]
        moving = [at.index(x) for x in in_memory_order(_variables(at), _offsets(value))]
        return (*(axis for axis in range(node.ndim) if axis not in moving), *moving)

    def map_or_reduce(self, node: Value) -> None:
        inliner, at, inner = Inliner(self.layouts), _point("i", node.shape), tuple[Expr, ...]()
        if node.op is Op.REDUCE and not is_unrolled(node):
            (x,), (combine, axes) = node.inputs, node.attrs
            across = _point("r", [x.shape[axis] for axis in axes])
            value = Term.of(Op.REDUCE, [inliner.element(x, merged(at, across, axes))], combine, node.dtype)
            inner = in_memory_order(_variables(across), _offsets(value))
        else:
            value = inliner.element(node, at)
        order = self.order(node, at, value)
        read = value.attr if value.op == terms.LOAD else None
        if read and not read.mask and (read.offset, read.buffer.numel) == (offset(node, order, at), node.numel):
            self.layouts[node] = Layout(read.buffer, order)  # the same elements in the same places need no copy
            return
        origins, outer = _origins(inliner, node), _variables([at[axis] for axis in order])
        self.loops.append(
            Loop(Kind.REDUCE if inner else Kind.MAP, outer, inner, self.store(node, order, at, value), origins)
        )
        if not inner and self.follows_product(value) and len(self.loops[-1].loads) <= 2:
            self.after_products.add(self.layouts[node].buffer)

    def blank(self, node: Value) -> None:
        """Every buffer needs a loop that writes it, so this one gets its first element."""
        stores = self.store(node, range(node.ndim), (0,) * node.ndim, terms.constant(0, node.dtype))
        stores[0].buffer.in_pieces = True
        self.loops.append(Loop(Kind.MAP, (), (), stores, _own_origin(node)))

    def pieces(self, node: Value, target: Target) -> Slices | None:
        """The pieces of a concatenation, if each is best written by a loop of its own.

        That is so if the kernel of a product could write it. On a GPU it is also so for a large operand of a product:
        no reader could fuse with that, and one loop that selects among the pieces waits for each masked load in turn.
        """
        found = pasted_slices(node)
        if found is None or not found.cover(node.shape[found.axis]):
            return None
        if target.runs_threads and node in self.multiplied and suits_loops_apart(found):
            return found
        values = (Inliner(self.layouts).element(x, _point("i", x.shape)) for _, x in found.slices)
        return found if all(self.follows_product(value) for value in values) else None

    def follows_product(self, value: Term) -> bool:
        return any(x.buffer in self.after_products for x in terms.accesses([value]))

    def concatenation(self, node: Value, pieces: Slices) -> None:
        whole = _point("i", node.shape)
        order, buffer = self.order(node, whole, Inliner(self.layouts).element(node, whole)), self.buffer(node)
        for start, x in pieces.slices:
            inliner, at = Inliner(self.layouts), _point("i", x.shape)
            place = offset(node, order, replaced(at, pieces.axis, at[pieces.axis] + start))
            store, outer = Store(buffer, place, inliner.element(x, at)), _variables([at[axis] for axis in order])
            self.loops.append(Loop(Kind.MAP, outer, (), (store,), _origins(inliner, node)))
        self.layouts[node], buffer.in_pieces = Layout(buffer, order), True

    def contraction(self, node: Value, target: Target) -> None:
        inliner, (*operand_labels, labels, tf32) = Inliner(self.layouts), node.attrs
        a, b = node.inputs
        extents = dict(zip(operand_labels[0] + operand_labels[1], a.shape + b.shape, strict=True))
        summed = [label for label in extents if label not in labels]
        at, across = _point("i", node.shape), _point("r", [extents[label] for label in summed])
        of = dict(zip((*labels, *summed), at + across, strict=True))
        sides = [tuple(of[label] for label in part) for part in operand_labels]
        operands = list(map(inliner.element, node.inputs, sides))
        outer = _variables(at)
        alone = [[x for x in outer if x not in other] for other in reversed(sides)]  # the rows, and the columns
        if alone[0] and alone[1] and outer.index(alone[0][-1]) > outer.index(alone[1][-1]):
            operands, alone = operands[::-1], alone[::-1]  # columns are what the result is contiguous along
        offsets = sorted(_offsets(*operands), key=lambda place: all(pace(place, x) != 1 for x in _variables(across)))
        inner = in_memory_order(_variables(across), offsets)  # as an operand that is contiguous along the sum has them
        batch = tuple(x for x in outer if x not in alone[0] + alone[1])
        roles = Roles(batch, tuple(alone[0]), tuple(alone[1]))
        if any(term.op is Op.SCORES for term in terms.walk(operands)):
            kind, value = Kind.ATTENTION, Term.of(Op.CONTRACT, operands, None, node.dtype)
        elif inner and suits_tiles(roles, inner, node.dtype, target):
            kind, value = Kind.CONTRACT, Term.of(Op.CONTRACT, operands, "tf32" if tf32 else None, node.dtype)
        else:
            kind, value = Kind.MAP, terms.operate(Op.MUL, [terms.cast(x, node.dtype) for x in operands], node.dtype)
            if inner:
                kind, value = Kind.REDUCE, Term.of(Op.REDUCE, [value], Op.ADD, node.dtype)
        stores = self.store(node, range(node.ndim), at, value)
        self.loops.append(Loop(kind, outer, inner, stores, _own_origin(node), roles))
        if self.loops[-1].traits.is_product:
            self.after_products.add(stores[0].buffer)

    def attention(self, node: Value) -> None:
        (logits, v, *factor), inliner = node.inputs, Inliner(self.layouts)
        *batch, row, feature = at = _point("i", (*logits.shape[:-1], v.shape[-1]))
        (key,) = _point("r", logits.shape[-1:])
        operands = [inliner.element(x, (*batch, row, key)) for x in (logits, *factor)]
        operands.insert(1, inliner.element(v, (*batch, key, feature)))
        stores: tuple[Store, ...] = ()
        for position, place in enumerate((at, at[:-1], at[:-1])):  # the output, and two statistics of each row
            if (result := self.results.get((node, position))) is not None:
                value = Term.of(Op.ATTENTION, operands, (position, *node.attrs), logits.dtype)
                order = range(result.ndim) if position or result in self.row_major else _as_queries(at, value)
                stores += self.store(result, order, place, terms.cast(value, result.dtype))
        roles = Roles(_variables(batch), _variables([row]), _variables([feature]))
        self.loops.append(Loop(Kind.ATTENTION, _variables(at), _variables([key]), stores, _own_origin(node), roles))

    def routine(self, node: Value, target: Target) -> None:
        (routine, call), inliner = routine_call(node), Inliner(self.layouts)
        item, shapes = _point("i", call.batch), tuple(map(call.item_shape, range(len(call.operands))))
        operands = [inliner.element(x, item + item_coordinates(s)) for x, s in zip(call.operands, shapes, strict=True)]
        result_shapes = tuple(x.shape for x in routine.results(call))
        stores: tuple[Store, ...] = ()
        for position, shape in enumerate(result_shapes):
            if (result := self.results.get((node, position))) is not None:
                at, which = (
                    item + item_coordinates(shape),
                    RoutineResult(routine, position, shapes, result_shapes, call.sizes),
                )
                order = self.order(result, at, operands[0]) if shape == shapes[0] else range(result.ndim)
                stores += self.store(result, order, at, Term.of(Op.ROUTINE, operands, which, result.dtype))
        outer = in_memory_order(_variables(item), [*_offsets(*operands), stores[0].offset])
        workspace = []
        for shape, dtype in routine.workspace(call, target):
            buffer = Buffer(f"b{next(self.numbers)}", dtype, index.product((*call.batch, *shape)))
            workspace.append((buffer, index.flatten(outer, extents(outer)) * index.product(shape)))
        inner, origins = _variables(item_coordinates(shapes[0])), _origins(inliner, node)
        self.loops.append(Loop(Kind.ROUTINE, outer, inner, stores, origins, workspace=tuple(workspace)))

    def barrier(self, node: Value) -> None:
        (x, after), alias = node.inputs, self.buffer(node)
        buffer, order = self.layouts[x]
        self.loops.append(barrier_loop(buffer, alias, Inliner(self.layouts).element(after, _point("i", after.shape))))
        self.layouts[node] = Layout(alias, order)

    def collective(self, node: Value) -> None:
        parts = [(self.layouts[x].buffer, x.shape) for x in node.inputs if x.ndim]
        sent, copies = packed(parts, f"b{next(self.numbers)}")
        self.layouts[node] = Layout(self.buffer(node), (0, 1))
        step = node.origin.step if node.origin else None
        self.loops += [*copies, collective_loop(node.attrs[0], sent, self.layouts[node].buffer, step)]
        if (token := self.results.get((node, 0))) is not None:
            self.layouts[token] = Layout(Buffer("token", token.dtype, 0), ())

    def write_in_place(self, node: Value) -> None:
        """Copy the base and write into the copy. The memory planner drops the copy if the base is dead by then."""
        base, value, *places = node.inputs
        order, copy = range(node.ndim), self.buffer(node)
        inliner, whole = Inliner(self.layouts), _point("i", node.shape)
        copied = Store(copy, offset(node, order, whole), inliner.element(base, whole))
        self.loops.append(
            Loop(Kind.MAP, _variables(whole), (), (copied,), _origins(inliner, base) or (Origin("copy"),))
        )

        inliner, at = Inliner(self.layouts), _point("i", value.shape)
        if node.op is Op.SCATTER:
            target = tuple(terms.position(inliner.element(x, at), n) for x, n in zip(places, node.shape, strict=True))
            outer = tuple(x for x in _variables(at) if x in target)
        else:
            axes = zip(places, node.shape, value.shape, node.attrs[0], at, strict=True)
            target = tuple(start_of(inliner.element(x, ()), n, k, step) + i * step for x, n, k, step, i in axes)
            outer = _variables(at)
        written = inliner.element(value, at)
        inner, origins = tuple(x for x in _variables(at) if x not in outer), _origins(inliner, node)
        stores, combine = self.store(node, order, target, written), node.attrs[0] if node.op is Op.SCATTER else None
        loop = Loop(Kind.SCATTER, outer, inner, stores, origins, base=copy, combine=combine)
        self.loops.append(replace(loop, fills_part=FILLS_PART in node.attrs))


def _as_queries(at: Coordinates, value: Term) -> tuple[int, ...]:
    """The order in memory of the queries, for attention's output. Joining its heads again then needs no copy."""
    offsets = _offsets(*(term for term in terms.walk([value]) if term.op is Op.SCORES))
    moving = [at.index(x) for x in in_memory_order(_variables(at[:-1]), offsets)]
    return (*(axis for axis in range(len(at) - 1) if axis not in moving), *moving, len(at) - 1)
