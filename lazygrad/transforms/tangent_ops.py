"""Derives the tangent of a traced operation, with the history and the items that PyTorch's formula would give it.

The history decides whether a backward pass through a tangent gives a parameter zeros or None.
"""

from __future__ import annotations

from typing import NamedTuple

from lazygrad.autodiff.forward import tangents
from lazygrad.core.base import Tensor, mode
from lazygrad.core.gradients.compared import behind_floats, compared
from lazygrad.core.gradients.second_gradients import also_zero_tangents, also_zeros
from lazygrad.core.layout.unknown import forget_strides
from lazygrad.core.physical import is_batched
from lazygrad.engine.record.traced_op import TracedOp, derived
from lazygrad.graph import build
from lazygrad.graph.graph import Graph, reachable
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, placeholder
from lazygrad.transforms.steps import has_history
from lazygrad.transforms.writing import batched_like

_PRODUCTS = (Op.MUL, Op.DIV, Op.CONTRACT, Op.CONV, Op.CONV_INPUT)
_SCALING = ("mul", "div", "dropout")  # products of tensors in PyTorch, even where one factor is a number or a mask here
_OVERWRITING = ("overwrite", "spread")  # in PyTorch these write into the old tangent, which stays in the history


class TangentOp(NamedTuple):
    traced_op: TracedOp
    read: tuple[int, ...]  # what it takes of the operands, and then of their tangents
    detached: tuple[int, ...]  # those to which it has no history
    results: tuple[int, ...]  # those whose tangents it gives


@derived
def tangent_op(primal: TracedOp, operands: tuple[bool, ...]) -> TangentOp | None:
    """The tangent as a `TracedOp` of its own, unless no result has one. `operands` says which tensors have tangents.

    It reads no result, which its entry in the table would then keep alive. A plan merges the work that it repeats.
    """
    tensors, numbers = primal.graph.inputs[: primal.arity], primal.graph.inputs[primal.arity :]
    seeds = [placeholder(x.shape, x.dtype) for x in tensors]
    given = {x: seed for x, seed, has_tangent in zip(tensors, seeds, operands, strict=True) if has_tangent}
    found = tangents([primal.graph.outputs[i] for i in primal.floating], given)
    if primal.single and found and found[0] is None:  # PyTorch's zeros, which make a NaN with an infinity
        found = [build.zeros_like(primal.graph.outputs[0])]
    outputs = {i: tangent for i, tangent in zip(primal.floating, found, strict=True) if tangent is not None}
    if not outputs:
        return None
    used = {*reachable(outputs.values()), *(tensors[i] for i in _factors(primal))}
    if primal.name in _OVERWRITING or primal.name == also_zero_tangents.name:
        used.update(given.values())
    read = {i: x for i, x in enumerate((*tensors, *seeds)) if x in used}
    graph = Graph((*read.values(), *numbers), tuple(outputs.values()))
    traced_op = TracedOp(f"{primal.name}_tangent", graph, primal.device, primal.changing, len(outputs) == 1)
    traced_op.writable_rank = 0
    detached = tuple(i for place, i in enumerate(read) if place in compared(traced_op) and i not in _factors(primal))
    return TangentOp(traced_op, tuple(read), detached, tuple(outputs))


@derived
def _factors(primal: TracedOp) -> tuple[int, ...]:
    """The operands of products of tensors. PyTorch's tangent reads them, even to multiply them by missing tangents."""
    if primal.name.endswith("_grad") or primal.name.rpartition("batched_")[2] in _SCALING:
        return tuple(range(primal.arity))
    tensors, found = primal.body.inputs[: primal.arity], set[Value]()
    for node in primal.body.nodes:
        if node.op in _PRODUCTS and all(sources := [behind_floats([x]).intersection(tensors) for x in node.inputs]):
            found.update(*sources)
    return tuple(i for i, x in enumerate(tensors) if x in found)


def as_in_pytorch(tangent: Tensor, result: Tensor, primal: TracedOp) -> Tensor:
    """The tangent of a result, with the history and the items that PyTorch's formula would give it."""
    if primal.name == "relu" and has_history(result, mode.levels):
        tangent = also_zero_tangents(tangent, result)  # PyTorch's reads the result, and so has derivatives of any order
    if not is_batched(result) or (batched := batched_like(result, tangent)) is tangent:
        return tangent
    if primal.name.endswith("_grad") or primal.name in (also_zeros.name, also_zero_tangents.name):
        forget_strides(result)  # whether PyTorch's tangent ignores the batch too depends on its formula
        return batched
    return batched if primal.name == "beside" or _factors(primal) else tangent
