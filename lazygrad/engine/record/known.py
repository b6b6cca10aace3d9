"""What the host can tell about a value without the device, so that a bad index raises at its call.

The host knows all that is stored on the CPU, the small arrays that it has sent to a GPU, and what follows from those in
a few steps.
"""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lazygrad.cache import BoundedCache
from lazygrad.engine.record.lazy import Lazy
from lazygrad.engine.record.structure import Node, OpStructure
from lazygrad.engine.record.traced_op import TracedOp, derived
from lazygrad.graph import dtypes
from lazygrad.graph.interpret import evaluate
from lazygrad.graph.ops import ELEMENTWISE, VIEWS, Op
from lazygrad.runtime.device import Download
from lazygrad.runtime.host_memory import array_at
from lazygrad.runtime.memory import Buffer

# Of the host's copy of what it sends to a GPU: a batch of indices, or a distribution's arguments.
MAX_INTEGER_BYTES, MAX_FLOAT_BYTES = 16 << 20, 4 << 10
MAX_NODES, MAX_ELEMENTS = 48, 1 << 16  # that the host evaluates for one check
MAX_MOVES = 4096  # calls that it follows back to the sources of an index
MAX_EVALUATIONS = 16  # whose results are kept

_EVALUATED = ELEMENTWISE | VIEWS | {Op.INPUT, Op.CONST, Op.IOTA, Op.REDUCE, Op.UPDATE, Op.GATHER, Op.COPY}
_EVALUATED |= {Op.ROUTINE, Op.RESULT}

# By the calls and the stored values that they read. Each step checks the same positions, masks and offsets again.
_evaluations: BoundedCache[Hashable, np.ndarray] = BoundedCache(MAX_EVALUATIONS)
overwrites = 0  # a serial stands for the same elements only while this count stays the same


class Extremes(NamedTuple):
    """Limits of the elements, leaving out one exempt number."""

    low: float
    high: float
    exempt: int | None


def is_worth_keeping(array: np.ndarray, dtype: dtypes.DType) -> bool:
    return array.nbytes <= (MAX_FLOAT_BYTES if dtype.is_inexact else MAX_INTEGER_BYTES)


def contents(value: Lazy) -> np.ndarray | None:
    """The elements of a stored value. On the CPU it is the buffer's own memory, so the caller holds the value."""
    if value.buffer is None or value.spec.device != "cpu":
        return None if isinstance(value.host, Download) else value.host
    return array_at(value.buffer.handle, value.spec.shape, value.spec.dtype.numpy)


def flag_on_cpu(buffer: Buffer) -> int:
    """The int32 at the start of a buffer."""
    return ctypes.c_int32.from_address(buffer.handle).value


def extremes_of(array: np.ndarray, exempt: int | None) -> Extremes:
    if not array.size:
        return Extremes(math.inf, -math.inf, exempt)
    if array.size == 1:
        low = high = array.item()
    else:
        low, high = np.minimum.reduce(array, None).item(), np.maximum.reduce(array, None).item()
    if exempt in (low, high):
        low, high, _ = extremes_of(array[array != exempt], None)
    return Extremes(low, high, exempt)


class Sources(NamedTuple):
    """The origin of integers that were only moved, as by slicing: stored values, and constants within limits."""

    stored: list[Lazy]
    low: float
    high: float


def sources(value: Lazy) -> Sources | None:
    stored, low, high, seen, reached = [], math.inf, -math.inf, {value}, [value]
    for x in reached:  # which grows
        if x.buffer is not None:
            stored.append(x)
        elif x.extremes is not None and x.extremes.exempt is None:
            low, high = min(low, x.extremes.low), max(high, x.extremes.high)
        elif len(reached) > MAX_MOVES or not (moved := x.is_call and _moved(x.traced_op.structure, x.traced_op.arity)):
            return None
        else:
            for place in moved.constants:
                constant: Any = x.traced_op.constants[place]
                low, high = min(low, constant), max(high, constant)
            for place in moved.operands:
                if (operand := x.inputs[place]) not in seen:
                    seen.add(operand)
                    reached.append(operand)
    return Sources(stored, low, high)


def bounds(value: Lazy, exempt: int | None) -> tuple[float, float] | None:
    """Limits of integers that were only moved from values that the host knows."""
    if value.extremes is not None and value.extremes.exempt == exempt:
        return value.extremes.low, value.extremes.high
    if (found := sources(value)) is None:
        return None
    stored, low, high = found
    for x in stored:
        if x.extremes is None or not _serves(x, x.extremes, exempt):
            if (array := contents(x)) is None:
                return None
            x.extremes = extremes_of(array, exempt)
        low, high = min(low, x.extremes.low), max(high, x.extremes.high)
    if value.extremes is None:
        value.extremes = Extremes(low, high, exempt)  # a flush may store it on a GPU before its next check
    return low, high


def _serves(x: Lazy, noted: Extremes, exempt: int | None) -> bool:
    """Whether its noted extremes serve this check. With nothing exempt they serve any, if only as loose limits."""
    return noted.exempt == exempt or (noted.exempt is None and x.host is None and x.spec.device != "cpu")


class _Moved(NamedTuple):
    """Where the elements of a result come from, as places among the call's operands and among its constants."""

    operands: list[int]
    constants: list[int]


@functools.lru_cache(maxsize=1024)
def _moved(structure: OpStructure, arity: int) -> _Moved | None:
    """It goes by the structure, so that an operation at a new size needs no graph."""
    moved, nodes = _Moved([], []), structure.nodes
    constants = [place for place, node in enumerate(nodes) if node.op is Op.CONST]
    places = [structure.outputs[0]]
    for place in places:  # which grows
        node = nodes[place]
        if node.dtype.is_inexact:
            return None
        if place < arity:
            moved.operands.append(place)
        elif node.op is Op.CONST:
            moved.constants.append(constants.index(place))
        elif node.op is Op.UPDATE:
            places += node.operands[:2]
        elif node.op in VIEWS or node.op in (Op.GATHER, Op.COPY) or _widens(node, nodes):
            places.append(node.operands[0])
        else:
            return None
    return moved


def _widens(node: Node, nodes: Sequence[Node]) -> bool:
    return node.op is Op.CAST and dtypes.promote_types(nodes[node.operands[0]].dtype, node.dtype) is node.dtype


def evaluated(value: Lazy) -> np.ndarray | None:
    """The elements of a small value that is a few cheap calls away from what the host knows."""
    budget, arrays, calls = MAX_NODES, {}, {value: None}
    stack = [value]
    while stack:
        x = stack.pop()
        if x.buffer is not None:
            if (array := contents(x)) is None:
                return None
            arrays[x] = array
            continue
        budget -= _cost(x.traced_op, value.spec.dtype is dtypes.bool) if x.is_call else MAX_NODES + 1
        if budget < 0:
            return None
        stack += [y for y in x.inputs if y not in calls]
        calls |= dict.fromkeys(x.inputs)
    if value in arrays:
        return arrays[value]
    steps = sorted(calls.keys() - arrays.keys(), key=lambda call: call.serial)
    names = {x: x.serial for x in arrays} | {x: ~place for place, x in enumerate(steps)}
    key = tuple([(x.traced_op, repr(x.numbers), *map(names.__getitem__, x.inputs)) for x in steps])
    if (result := _evaluations.get(key)) is None:
        for x in steps:
            (arrays[x],) = evaluate(x.traced_op.body, [*(arrays[y] for y in x.inputs), *x.numbers])
        result = _evaluations.put(key, arrays[value].copy())  # or it could be a view of a buffer
    if value.spec.device != "cpu" and value.spec.dtype.rank == 1:
        value.host = result  # as in `bounds`. Unlike a condition on floats, it is exact.
    return result


def note_overwrite() -> None:
    """For one who overwrites the buffer of a living value, whose serial then no longer stands for its elements."""
    global overwrites
    overwrites += 1
    _evaluations.clear()


@derived
def _cost(traced_op: TracedOp, is_condition: bool) -> int:
    """The call's share of `MAX_NODES`. An index may not come from floats, which the device could round otherwise."""
    if not traced_op.structure.ops <= _EVALUATED:  # which needs no graph
        return MAX_NODES + 1
    nodes = [x for x in traced_op.body.nodes if x.op is not Op.INPUT]
    is_cheap = traced_op.single and all(x.numel <= MAX_ELEMENTS for x in nodes)
    is_cheap &= all(x.attrs[0].suits_host for x in nodes if x.op is Op.ROUTINE)
    is_exact = is_condition or not any(x.dtype.is_inexact for x in traced_op.body.nodes)
    is_exact &= not any(x.dtype.is_complex for x in traced_op.body.nodes)
    return max(len(nodes), 1) if is_cheap and is_exact else MAX_NODES + 1
