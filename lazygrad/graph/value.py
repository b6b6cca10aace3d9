"""The graph's node, with the arithmetic that makes a formula look like its mathematics."""

from __future__ import annotations

import builtins
import itertools
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

from lazygrad.graph import dtypes
from lazygrad.graph.dtypes import DType, Number
from lazygrad.graph.index import product
from lazygrad.graph.ops import COMPARISONS, FLOAT_ONLY, ON_COMPLEX, Op

# Operations are traced with ints. A plan turns the sizes that change into index expressions afterwards.
Shape: TypeAlias = tuple[Any, ...]
Operand: TypeAlias = "Value | Number"

_serials = itertools.count()


class Origin(NamedTuple):
    """The public call that some work is part of."""

    name: str
    step: int | None = None  # its position among the plan's calls, or None for work that the compiler added


class Value:
    """One immutable node. `==` is identity, so elementwise equality is spelled `eq`.

    A weak value stands for a Python number: it takes the dtype of the tensor that it meets.
    `serial` is the order of creation, which is both a topological order and the order of the user's program.
    """

    __slots__ = ("op", "inputs", "attrs", "shape", "dtype", "weak", "origin", "serial")

    def __init__(
        self, op: Op, inputs: Sequence[Value], attrs: tuple[Any, ...], shape: Shape, dtype: DType, weak: bool = False
    ) -> None:
        self.op, self.inputs, self.attrs = op, tuple(inputs), attrs
        self.shape, self.dtype, self.weak = shape, dtype, weak
        self.origin: Origin | None = None
        self.serial = next(_serials)

    def with_inputs(self, inputs: Sequence[Value]) -> Value:
        node = Value(self.op, inputs, self.attrs, self.shape, self.dtype, self.weak)
        node.origin = self.origin
        return node

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Any:
        return product(self.shape)

    def to(self, dtype: DType) -> Value:
        if dtype is self.dtype and not self.weak:
            return self
        if self.weak and self.dtype.is_complex and dtype.rank in (1, 2):
            raise RuntimeError(f"a complex number cannot be converted to type {dtype.name} without overflow")
        return Value(Op.CAST, (self,), (), self.shape, dtype)

    def wide(self) -> Value:
        """In float32 if it is in half precision."""
        return self.to(dtypes.float32) if self.dtype.is_half else self

    def broadcast_to(self, shape: Sequence[Any]) -> Value:
        shape = tuple(shape)
        if shape == self.shape:
            return self
        pairs = zip(reversed(self.shape), reversed(shape), strict=False)
        if len(shape) < self.ndim or any(have != want and have != 1 for have, want in pairs):
            raise RuntimeError(f"shape {self.shape} does not broadcast to {shape}")
        return Value(Op.BROADCAST, (self,), (), shape, self.dtype)

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype.name}{list(self.shape)}>"

    def __bool__(self) -> builtins.bool:
        raise TypeError("a traced value has no truth: make the argument keyword-only, so that it is static")

    def __neg__(self) -> Value:
        return elementwise(Op.NEG, self)

    def __abs__(self) -> Value:
        return elementwise(Op.ABS, self)

    def __invert__(self) -> Value:
        return elementwise(Op.NOT, self)

    def __add__(self, other: Operand) -> Value:
        return elementwise(Op.ADD, self, other)

    def __radd__(self, other: Number) -> Value:
        return elementwise(Op.ADD, other, self)

    def __sub__(self, other: Operand) -> Value:
        return elementwise(Op.SUB, self, other)

    def __rsub__(self, other: Number) -> Value:
        return elementwise(Op.SUB, other, self)

    def __mul__(self, other: Operand) -> Value:
        return elementwise(Op.MUL, self, other)

    def __rmul__(self, other: Number) -> Value:
        return elementwise(Op.MUL, other, self)

    def __truediv__(self, other: Operand) -> Value:
        return elementwise(Op.DIV, self, other, dtype=float_type(self, other))

    def __rtruediv__(self, other: Number) -> Value:
        return elementwise(Op.DIV, other, self, dtype=float_type(self, other))

    def __and__(self, other: Operand) -> Value:
        return elementwise(Op.AND, self, other)

    def __or__(self, other: Operand) -> Value:
        return elementwise(Op.OR, self, other)

    def __xor__(self, other: Operand) -> Value:
        return elementwise(Op.XOR, self, other)

    def __lshift__(self, other: Operand) -> Value:
        return elementwise(Op.SHL, self, other)

    def __rshift__(self, other: Operand) -> Value:
        return elementwise(Op.SHR, self, other)

    def __lt__(self, other: Operand) -> Value:
        return elementwise(Op.LT, self, other)

    def __le__(self, other: Operand) -> Value:
        return elementwise(Op.LE, self, other)

    def __gt__(self, other: Operand) -> Value:
        return elementwise(Op.LT, other, self)

    def __ge__(self, other: Operand) -> Value:
        return elementwise(Op.LE, other, self)

    def eq(self, other: Operand) -> Value:
        return elementwise(Op.EQ, self, other)

    def ne(self, other: Operand) -> Value:
        return elementwise(Op.NE, self, other)


def placeholder(shape: Sequence[Any], dtype: DType) -> Value:
    """A new input of a graph."""
    return Value(Op.INPUT, (), (), tuple(shape), dtype)


def constant(x: Operand, dtype: DType | None = None) -> Value:
    """`x` as a node of the dtype. A number given no dtype is weak."""
    if isinstance(x, Value):
        return x if dtype is None else x.to(dtype)
    exact = dtype or dtypes.of_number(x)
    if exact.is_complex:
        parts = [constant(part, exact.to_real()) for part in (x.real, x.imag)]
        return Value(Op.COMPLEX, parts, (), (), exact, weak=dtype is None)
    return Value(Op.CONST, (), (exact.convert(x),), (), exact, weak=dtype is None)


def _is_weak(x: Operand) -> bool:
    return not isinstance(x, Value) or x.weak


def _common_type(operands: Sequence[Operand]) -> DType | None:
    """The dtype that all tensors among the operands have, if it is floating-point. It spares most promotions."""
    found = None
    for x in operands:
        if type(x) is Value and not x.weak:
            if found is not None and x.dtype is not found:
                return None
            found = x.dtype
        elif x.dtype.is_complex if type(x) is Value else isinstance(x, complex):
            return None
    return found if found is not None and found.is_floating_point else None


def result_type(*operands: Operand) -> DType:
    """PyTorch's promotion: zero-dimensional tensors, and after them numbers, count only if of a higher kind."""
    if (common := _common_type(operands)) is not None:
        return common
    tiers: tuple[list[DType], ...] = ([], [], [])
    for x in operands:
        dtype = x.dtype if isinstance(x, Value) else dtypes.of_number(x)
        if _is_weak(x):
            tiers[2].append(dtypes.default_for(dtype))
        else:
            tiers[0 if isinstance(x, Value) and x.shape else 1].append(dtype)
    result, *weaker = (reduce(dtypes.promote_types, tier) for tier in tiers if tier)
    for dtype in weaker:
        if dtype.is_complex and result.is_floating_point:  # which keeps its precision
            result = dtypes.complex_of(result)
        elif dtype.rank > result.rank:
            result = dtype
    return result


def float_type(*operands: Operand) -> DType:
    """The dtype of an operation that gives floats for integers, as division does."""
    dtype = result_type(*operands)
    return dtype if dtype.is_inexact else dtypes.Defaults.floating


def broadcast_shapes(*shapes: Shape) -> Shape:
    longest = max(shapes, key=len, default=())
    if all(not shape or shape == longest for shape in shapes):
        return tuple(longest)
    result = [1] * len(longest)
    for shape in shapes:
        for axis, extent in enumerate(shape, len(result) - len(shape)):
            if extent != 1 and extent != result[axis]:
                if result[axis] != 1:
                    listed = " and ".join(map(str, shapes))
                    raise RuntimeError(f"shapes {listed} do not broadcast: {result[axis]} != {extent}")
                result[axis] = extent
    return tuple(result)


_ON_BOOLS = {Op.ADD: Op.OR, Op.MAX: Op.OR, Op.MUL: Op.AND, Op.MIN: Op.AND}
_LOGICAL = (Op.NOT, Op.AND, Op.OR, Op.XOR)


def _is_defined(op: Op, dtype: DType) -> bool:
    if dtype is dtypes.bool:
        return op in COMPARISONS or op in _LOGICAL
    return not (dtype.is_floating_point and op in (*_LOGICAL, Op.SHL, Op.SHR))


def elementwise(op: Op, *operands: Operand, dtype: DType | None = None) -> Value:
    """Promote and broadcast the operands, then apply a primitive. Arithmetic among Python numbers stays weak."""
    dtype = dtype or (float_type(*operands) if op in FLOAT_ONLY else result_type(*operands))
    weak = all(map(_is_weak, operands))
    if weak and dtype.is_floating_point:
        dtype = dtypes.float64
    elif dtype.is_complex:
        dtype = dtypes.complex128 if weak else dtype
        if op not in ON_COMPLEX:
            raise NotImplementedError(f"{op} is not defined on complex numbers")
    if dtype is dtypes.bool:
        op = _ON_BOOLS.get(op, op)
    if not _is_defined(op, dtype):
        raise RuntimeError(f"{op} is not defined on {dtype.name}")
    values = [constant(x, dtype) for x in operands]
    shape = broadcast_shapes(*(x.shape for x in values))
    result = dtypes.bool if op in COMPARISONS else dtype
    return Value(op, [x.broadcast_to(shape) for x in values], (), shape, result, weak)


def where(condition: Value, a: Operand, b: Operand) -> Value:
    dtype = result_type(a, b)
    values = [condition.to(dtypes.bool), constant(a, dtype), constant(b, dtype)]
    shape = broadcast_shapes(*(x.shape for x in values))
    return Value(Op.WHERE, [x.broadcast_to(shape) for x in values], (), shape, dtype)
