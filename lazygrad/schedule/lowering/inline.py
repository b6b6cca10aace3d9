"""Computes one element of a node as a term, through every node that is not stored."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Generator, Sequence
from functools import reduce
from typing import NamedTuple

from lazygrad.graph import index
from lazygrad.graph.build import replaced
from lazygrad.graph.index import Index
from lazygrad.graph.ops import ELEMENTWISE, VIEWS, Op
from lazygrad.graph.value import Origin, Value
from lazygrad.schedule import terms
from lazygrad.schedule.lowering import views
from lazygrad.schedule.lowering.views import Coordinates
from lazygrad.schedule.terms import Buffer, Conditions, Term

# A rule yields the elements that it needs and is sent their terms, so that a deep graph needs no deep stack.
Request = tuple[Value, Coordinates, Conditions]
Steps = Generator[Request, Term, Term]


class Layout(NamedTuple):
    """Where a stored node lives. `order` lists its axes from the outermost to the contiguous one."""

    buffer: Buffer
    order: tuple[int, ...]


def offset(node: Value, order: Sequence[int], at: Coordinates) -> Index:
    return index.flatten([at[axis] for axis in order], [node.shape[axis] for axis in order])


class Inliner:
    def __init__(self, layouts: dict[Value, Layout]) -> None:
        self.layouts = layouts
        self.known: dict[Request, Term] = {}

    @property
    def origins(self) -> list[Origin | None]:
        """The user's calls whose arithmetic has been inlined. Constants do not count, since calls share them."""
        computed = (node for (node, _, _), term in self.known.items() if term.op is not Op.CONST)
        nodes = {node for node in computed if node not in self.layouts and node.inputs}
        return [node.origin for node in sorted(nodes, key=lambda node: node.serial) if node.op not in VIEWS]

    def element(self, node: Value, at: Coordinates) -> Term:
        first: Request = (node, at, ())
        stack: list[tuple[Request, Steps]] = [(first, self._steps(*first))]
        answer: Term | None = None
        while stack:
            request, steps = stack[-1]
            try:
                needed = steps.send(answer)  # type: ignore[arg-type]
            except StopIteration as finished:
                answer = self.known[request] = finished.value
                stack.pop()
                continue
            answer = self.known.get(needed)
            if answer is None:
                stack.append((needed, self._steps(*needed)))
        return self.known[first]

    def _steps(self, node: Value, at: Coordinates, mask: Conditions) -> Steps:
        # A number stays known even if it is also a result, since `start_of` clamps a start that it must load.
        if node in self.layouts and node.op not in (Op.CONST, Op.SIZE):
            buffer, order = self.layouts[node]
            return terms.load(buffer, offset(node, order, at), mask)
        if node.op in (Op.CONST, Op.PARAM):
            return Term.of(node.op, (), node.attrs[0], node.dtype)
        if node.op in (Op.IOTA, Op.SIZE):
            return terms.of_index(at[0] if node.op is Op.IOTA else node.attrs[0])
        if node.op in views.SOURCES:
            return (yield node.inputs[0], views.SOURCES[node.op](node, at), mask)
        return (yield from (_elementwise if node.op in ELEMENTWISE else _RULES[node.op])(node, at, mask))


def _each(nodes: Sequence[Value], at: Coordinates, mask: Conditions) -> Generator[Request, Term, list[Term]]:
    found = []
    for node in nodes:
        found.append((yield node, at, mask))
    return found


def _elementwise(node: Value, at: Coordinates, mask: Conditions) -> Steps:
    return terms.operate(node.op, (yield from _each(node.inputs, at, mask)), node.dtype)


def _random(node: Value, at: Coordinates, mask: Conditions) -> Steps:
    key = yield node.inputs[0], (), ()
    return Term.of(Op.RANDOM, (key, terms.of_index(index.flatten(at, node.shape))), node.attrs[0], node.dtype)


def start_of(start: Term, extent: Index, length: Index, step: int) -> Index:
    """Where a slice starts. One that is known only at launch lies where the slice fits."""
    known = terms.as_index(start)
    return known if known is not None else terms.position(start, extent - (length - 1) * step)


def _slice(node: Value, at: Coordinates, mask: Conditions) -> Steps:
    (x, start), (axis, step) = node.inputs, node.attrs
    first = start_of((yield start, (), ()), x.shape[axis], node.shape[axis], step)
    return (yield x, replaced(at, axis, first + at[axis] * step), mask)


def _where_inside(x: Value, at: Coordinates, mask: Conditions, conditions: Conditions, otherwise: Term) -> Steps:
    conditions = terms.undecided(conditions)
    if terms.never(conditions):
        return otherwise
    return terms.select(terms.inside(conditions), (yield x, at, terms.undecided(mask + conditions)), otherwise)


def _unwindow(node: Value, at: Coordinates, mask: Conditions) -> Steps:
    source, conditions = views.unwindow(node, at)
    return (yield from _where_inside(node.inputs[0], source, mask, conditions, terms.constant(0, node.dtype)))


def _update(node: Value, at: Coordinates, mask: Conditions) -> Steps:
    base, value, *starts = node.inputs
    source: list[Index] = []
    conditions: list[Index] = []
    for axis, start in enumerate((yield from _each(starts, (), ()))):
        step, length = node.attrs[0][axis], value.shape[axis]
        coordinate, needs = views.landing(at[axis] - start_of(start, node.shape[axis], length, step), step, length)
        source.append(0 if length == 1 else coordinate)  # so that interleaved pieces are read at plain offsets
        conditions += needs
    return (yield from _where_inside(value, tuple(source), mask, tuple(conditions), (yield base, at, mask)))


def _gather(node: Value, at: Coordinates, mask: Conditions) -> Steps:
    x, *coordinates = node.inputs
    found = yield from _each(coordinates, at, mask)
    return (yield x, tuple(map(terms.position, found, x.shape)), ())


def merged(kept: Sequence[Index], reduced: Sequence[Index], axes: Sequence[int]) -> Coordinates:
    """The coordinates in the operand of a reduction."""
    sources = iter(kept), iter(reduced)
    return tuple(next(sources[axis in axes]) for axis in range(len(kept) + len(reduced)))


def _unrolled(node: Value, at: Coordinates, mask: Conditions) -> Steps:
    (x,), (combine, axes) = node.inputs, node.attrs
    parts = []
    for point in itertools.product(*(range(x.shape[axis]) for axis in axes)):
        parts.append((yield x, merged(at, point, axes), mask))
    return reduce(lambda a, b: terms.operate(combine, (a, b), node.dtype), parts)


def _scores(node: Value, at: Coordinates, mask: Conditions) -> Steps:
    (a, b), (*batch, row, column) = node.inputs, at
    feature = terms.feature_variable(a.shape[-1])
    operands = (yield a, (*batch, row, feature), ()), (yield b, (*batch, column, feature), ())
    return Term.of(Op.SCORES, operands, feature, node.dtype)


_RULES: dict[Op, Callable[[Value, Coordinates, Conditions], Steps]] = {
    Op.RANDOM: _random,
    Op.SLICE: _slice,
    Op.UNWINDOW: _unwindow,
    Op.UPDATE: _update,
    Op.GATHER: _gather,
    Op.REDUCE: _unrolled,
    Op.SCORES: _scores,
}
