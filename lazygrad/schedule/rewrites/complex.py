"""Splits each complex value into its two parts, so that no later pass and no kernel sees a complex dtype.

In memory the parts alternate, as in PyTorch. So a complex64 input or output becomes an int64, with the real part in its
low half: its loads and stores stay contiguous, and taking it apart is elementwise work that fuses. A complex128 one
becomes float64 with a last axis of two.
"""

from __future__ import annotations

from collections.abc import Callable

from lazygrad.graph import build, dtypes, pairs
from lazygrad.graph.complex import from_parts
from lazygrad.graph.graph import Graph, rewrite
from lazygrad.graph.index import high
from lazygrad.graph.math import bitcast
from lazygrad.graph.ops import VIEWS, Op
from lazygrad.graph.pairs import Pair
from lazygrad.graph.routines.base import routine_call
from lazygrad.graph.value import Value, placeholder


def split_complex(graph: Graph) -> Graph:
    if not any(node.dtype.is_complex for node in (*graph.nodes, *graph.inputs)):
        return graph
    splitter = _Splitter()
    inputs = {x: _in_memory(x) if x.dtype.is_complex else x for x in graph.inputs}
    given = {x: splitter.unpacked(bits) if x.dtype.is_complex else x for x, bits in inputs.items()}
    outputs = [splitter.packed(x) if x.dtype.is_complex else x for x in rewrite(graph.outputs, given, splitter.rule)]
    return Graph(tuple(inputs.values()), tuple(outputs))


def _in_memory(z: Value) -> Value:
    is_narrow = z.dtype is dtypes.complex64
    return placeholder(z.shape, dtypes.int64) if is_narrow else placeholder((*z.shape, 2), dtypes.float64)


class _Splitter:
    """Rewrites each complex node as a COMPLEX of two real ones, which its readers then look through."""

    def __init__(self) -> None:
        self.bits: dict[Value, Value] = {}  # of the values that are at hand as they lie in memory

    def unpacked(self, bits: Value) -> Value:
        if bits.dtype is dtypes.int64:
            z = from_parts(*(bitcast(half.to(dtypes.int32), dtypes.float32) for half in (bits, bits >> 32)))
        else:
            z = from_parts(*_apart(bits))
        self.bits[z] = bits
        return z

    def packed(self, z: Value) -> Value:
        if z not in self.bits:
            if z.dtype is dtypes.complex64:
                low, top = (bitcast(part, dtypes.int32).to(dtypes.int64) for part in z.inputs)
                self.bits[z] = low & 0xFFFFFFFF | top << 32
            else:
                self.bits[z] = pairs.side_by_side(_parts(z))
            self.bits[z].origin = z.origin
        return self.bits[z]

    def rule(self, node: Value) -> Value | tuple[Value, ...]:
        if node.op is Op.COMPLEX or not any(x.dtype.is_complex for x in (node, *node.inputs)):
            return node
        if node.op is Op.ROUTINE:  # its templates are for real numbers
            routine, call = routine_call(node)
            return tuple(rewrite(routine.formula(call), {x: x for x in call.operands}, self.rule))
        if self._overwrites_bits(node):
            inputs = [self.packed(x) if x.dtype.is_complex else x for x in node.inputs]
            return self.unpacked(Value(node.op, inputs, node.attrs, node.shape, dtypes.int64))
        result = _RULES.get(node.op, _refuse)(node)
        return from_parts(*result) if isinstance(result, Pair) else result

    def _overwrites_bits(self, node: Value) -> bool:
        """Whether it replaces elements of a stored tensor. Left whole, that is written in place and not copied."""
        replaces = node.op is Op.UPDATE or (node.op is Op.SCATTER and node.attrs[0] is None)
        return replaces and node.dtype is dtypes.complex64 and node.inputs[0] in self.bits


def _parts(z: Value) -> Pair:
    return Pair(*z.inputs)


def _apart(x: Value) -> Pair:
    return Pair(*(build.reshape(build.narrow(x, x.ndim - 1, part, 1), x.shape[:-1]) for part in (0, 1)))


def _refuse(node: Value) -> Pair:
    raise NotImplementedError(f"{node.origin.name if node.origin else node.op} does not support complex tensors")


def _each_part(node: Value) -> Pair:
    """For a primitive that moves or adds elements, and so keeps the parts apart."""
    sides = ([x.inputs[part] if x.dtype.is_complex else x for x in node.inputs] for part in (0, 1))
    return Pair(*(Value(node.op, side, node.attrs, node.shape, node.dtype.to_real()) for side in sides))


def _bilinear(node: Value) -> Pair:
    def times(a: Value, b: Value) -> Value:
        return Value(node.op, (a, b), node.attrs, node.shape, a.dtype)

    return pairs.product(times, *map(_parts, node.inputs))


def _cast(node: Value) -> Value | Pair:
    (x,), dtype = node.inputs, node.dtype.to_real()
    z = _parts(x) if x.dtype.is_complex else Pair(x, build.full(x.shape, 0, dtype))
    if dtype is dtypes.bool:
        return ~pairs.is_zero(z)
    return z.map(lambda part: part.to(dtype)) if node.dtype.is_complex else z.re.to(dtype)


def _equal(node: Value) -> Value:
    a, b = map(_parts, node.inputs)
    return a.re.eq(b.re) & a.im.eq(b.im)


def _conjugate(node: Value) -> Pair:
    re, im = _parts(node.inputs[0])
    return Pair(re, im.inputs[0] if im.op is Op.NEG else -im)


def _reduce(node: Value) -> Pair:
    """A sum is that of each part. A product multiplies neighbours until one is left."""
    (x,), (combine, axes) = node.inputs, node.attrs
    if combine is not Op.MUL:
        return _each_part(node) if combine is Op.ADD else _refuse(node)
    length = build.product(x.shape[axis] for axis in axes)
    if length == 0:
        return Pair(1, 0).map(lambda fill: build.full(node.shape, fill, node.dtype.to_real()))
    order = [*(axis for axis in range(x.ndim) if axis not in axes), *axes]
    z = _parts(x).map(lambda part: build.reshape(build.permute(part, order), (*node.shape, length)))
    for _ in range((high(length) - 1).bit_length()):
        re, im = _apart(build.in_blocks(z.re, 2, 1)), _apart(build.in_blocks(z.im, 2, 0))
        z = (Pair(re.re, im.re) * Pair(re.im, im.im)).map(build.stored_anyhow)
    return z.map(lambda part: build.reshape(build.narrow(part, node.ndim, 0, 1), node.shape))


_RULES: dict[Op, Callable[[Value], Value | Pair]] = {
    **dict.fromkeys((*VIEWS, Op.UPDATE, Op.GATHER, Op.COPY, Op.WHERE, Op.NEG, Op.ADD, Op.SUB), _each_part),
    **dict.fromkeys((Op.CONTRACT, Op.CONV, Op.CONV_INPUT, Op.CONV_WEIGHT), _bilinear),
    **dict.fromkeys(pairs.FUNCTIONS, lambda node: pairs.FUNCTIONS[node.op](*map(_parts, node.inputs))),
    Op.BARRIER: lambda node: _each_part(node) if node.dtype.is_complex else _each_part(node).re,
    Op.SCATTER: lambda node: _each_part(node) if node.attrs[0] in (Op.ADD, None) else _refuse(node),
    Op.REDUCE: _reduce,
    Op.CAST: _cast,
    Op.EQ: _equal,
    Op.NE: lambda node: ~_equal(node),
    Op.REAL: lambda node: _parts(node.inputs[0]).re,
    Op.IMAG: lambda node: _parts(node.inputs[0]).im,
    Op.CONJ: _conjugate,
    Op.AS_REAL: lambda node: pairs.side_by_side(_parts(node.inputs[0])),
    Op.AS_COMPLEX: lambda node: _apart(node.inputs[0]),
    Op.CUSTOM: lambda node: node.inputs[0],
}
