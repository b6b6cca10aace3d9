"""Inlines recorded calls into one graph of primitives, with variables for the sizes and numbers that change."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from lazygrad.engine.lazy import Lazy
from lazygrad.engine.work import Work
from lazygrad.graph import dtypes
from lazygrad.graph.dtypes import DType, Number
from lazygrad.graph.graph import Graph
from lazygrad.graph.index import Index
from lazygrad.graph.ops import ELEMENTWISE, Op
from lazygrad.graph.value import Shape, Value, constant


def assemble(work: Work, sizes: Sequence[Index] | None = None, changing: Sequence[bool] | None = None) -> Graph:
    """`sizes` has an entry for each size of each call. `changing` has one for each number, then for each constant.

    By default sizes are the recorded ones, and only the numbers that were declared as changing are parameters.
    """
    signatures = [x.action for x in work.calls if x.is_call]
    extents = iter([n for s in signatures for n in s.sizes.tolist()] if sizes is None else sizes)
    flags = declared_changing(work) if changing is None else changing
    numbers, constants = itertools.count(), itertools.count(len(work.numbers))
    values: dict[Lazy, Any] = {}

    def scalar(number: Number, dtype: DType, positions: Iterator[int]) -> Value:
        position = next(positions)
        if not flags[position]:
            return constant(number, dtype)
        return Value(Op.PARAM, (), (position,), (), dtypes.float64 if dtype.is_floating_point else dtypes.int64).to(
            dtype
        )

    for call in work.calls:
        if not call.is_call:
            values[call] = values[call.inputs[0]][call.action]
            continue
        signature, copies = call.action, dict[Value, Value]()
        for position, node in enumerate(signature.nodes):
            shape = tuple(itertools.islice(extents, node.ndim))
            if position < signature.arity:
                operand = call.inputs[position]
                if operand not in values:
                    values[operand] = Value(Op.INPUT, (), (), shape, node.dtype)
                copies[node] = values[operand]
            elif node.op is Op.INPUT:
                copies[node] = scalar(call.numbers[position - signature.arity], node.dtype, numbers)
            elif node.op is Op.CONST:
                copies[node] = scalar(node.attrs[0], node.dtype, constants)
            else:
                copies[node] = _instance(node, [copies[x] for x in node.inputs], shape)
                copies[node].origin = copies[node].origin or signature.name
        results = [copies[x] for x in signature.template.outputs]
        values[call] = results[0] if signature.single else results
    return Graph(tuple(values[x] for x in work.leaves), tuple(values[x] for x in work.outputs))


def _instance(node: Value, operands: list[Value], shape: Shape) -> Value:
    def spread(x: Value) -> Value:
        return x if x.shape == shape else Value(Op.BROADCAST, (x,), (), shape, x.dtype)

    if node.op is Op.BROADCAST:
        return spread(operands[0])
    return Value(
        node.op, list(map(spread, operands)) if node.op in ELEMENTWISE else operands, node.attrs, shape, node.dtype
    )


def declared_changing(work: Work) -> list[bool]:
    signatures = [x.action for x in work.calls if x.is_call]
    return [flag for s in signatures for flag in s.changing] + [False for s in signatures for _ in s.constants]
