"""A signature is one operation, traced for one set of operand types. Recording a call of it is one lookup."""

from __future__ import annotations

import hashlib
import itertools
import math
import struct
from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from lazygrad.graph.dtypes import DType
from lazygrad.graph.graph import Graph, without_rules
from lazygrad.graph.ops import ELEMENTWISE, HEAVY, VIEWS, Op
from lazygrad.graph.value import Value
from lazygrad.settings import settings
from lazygrad.weak import Interned

MAX_VARIETY = 64  # values of one number within a plan. With more it is an argument, so that its kernels are one.


class Size(tuple[int, ...]):
    """A tensor's shape."""

    __slots__ = ()

    def numel(self) -> int:
        return math.prod(self)

    def __getitem__(self, key: Any) -> Any:
        item = tuple.__getitem__(self, key)
        return Size(item) if isinstance(key, slice) else item

    def __add__(self, other: Any) -> Any:
        """It stays a shape, which `Tensor(...)` does not take for data."""
        return Size((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return Size((*other, *self)) if isinstance(other, tuple) else NotImplemented

    def __repr__(self) -> str:
        return f"{settings.package}.Size({list(self)})"


class Spec:
    """A shape, a dtype and a device's name. Specs are interned, so that they hash by identity."""

    __slots__ = ("shape", "dtype", "device", "nbytes", "__weakref__")
    _interned: Interned[Spec] = Interned()

    def __init__(self, shape: Sequence[int], dtype: DType, device: str) -> None:
        if max((*shape, math.prod(shape))) >= 1 << 63:
            raise RuntimeError(f"a tensor of shape {tuple(shape)} is too large: its size overflows 64 bits")
        self.shape, self.dtype, self.device = Size(shape), dtype, device
        self.nbytes = math.prod(shape) * dtype.itemsize

    @classmethod
    def of(cls, shape: Sequence[int], dtype: DType, device: str) -> Spec:
        key = (tuple(shape), dtype, device)
        return cls._interned.get(key) or cls._interned.setdefault(key, cls(*key))


_FREE = VIEWS | {Op.INPUT, Op.CONST}
_POINTWISE = _FREE | ELEMENTWISE | {Op.IOTA}
_letters = itertools.cycle(range(0x100, 0xD800))


class OpStructure:
    """Stands for all signatures that differ only in their sizes and constants. It is interned."""

    _interned: Interned[OpStructure] = Interned()

    def __init__(self, description: tuple[Any, ...], nodes: Sequence[Value], single: bool) -> None:
        self._description = description
        self.letter = chr(next(_letters))  # spells a call, in the search for loops
        # Its result costs nothing to read without storing it.
        self.is_free = single and all(x.op in _FREE or (x.op is Op.CAST and x.inputs[0].weak) for x in nodes)
        # Its result has the same bits in whichever kernel it is computed.
        self.is_pointwise = single and all(x.op in _POINTWISE for x in nodes)
        self.is_effect = any(x.op is Op.COLLECTIVE for x in nodes)  # it must run exactly once
        self.is_heavy = any(x.op in HEAVY for x in nodes)

    @classmethod
    def of(cls, signature: Signature) -> OpStructure:
        nodes = signature.nodes
        place = {node: position for position, node in enumerate(nodes)}.__getitem__
        body = [
            (x.op, x.dtype, x.op is Op.CONST or x.attrs, (*map(place, x.inputs),), (*map(bool, x.shape),), x.weak)
            for x in nodes
        ]
        outputs = tuple(map(place, signature.template.outputs))
        key = (signature.name, signature.device, signature.changing, signature.single, outputs, *body)
        return cls._interned.get(key) or cls._interned.setdefault(key, cls(key, nodes, signature.single))

    @cached_property
    def digest(self) -> str:
        """The same in every process."""
        return hashlib.sha256(repr(self._description).encode()).hexdigest()


def _bare(x: Value) -> Value:
    while x.op is Op.BROADCAST:
        x = x.inputs[0]
    return x


def _explicit(x: Value) -> Value:
    return Value(Op.BROADCAST, (_bare(x),), (), x.shape, x.dtype) if x.shape else _bare(x)


def _with_regular_broadcasts(node: Value) -> Value:
    if node.op in (Op.INPUT, Op.BROADCAST, Op.CUSTOM):
        return without_rules(node)
    return node.with_inputs([_bare(x) if node.op in ELEMENTWISE else _explicit(x) for x in node.inputs])


class Signature:
    """The graph's inputs are the tensors, then the Python numbers, for which `changing` has an entry each.

    A changing number is a kernel argument from the start. The others are constants until they are seen to change.
    """

    def __init__(self, name: str, graph: Graph, device: str, changing: Sequence[bool], single: bool) -> None:
        self.name, self.graph, self.device, self.changing, self.single = name, graph, device, tuple(changing), single
        self.specs = tuple(Spec.of(x.shape, x.dtype, device) for x in graph.outputs)
        self.floating = [i for i, spec in enumerate(self.specs) if spec.dtype.is_floating_point]  # of the results
        self.arity = len(graph.inputs) - len(self.changing)
        self.revises: dict[int, int] = {}  # by result, the operand that it replaces
        self.writable_rank = math.inf  # what its gradient reads may change first, if it has so many dimensions
        self.layout: Any = None  # the rule for the strides of its results
        self.has_layout = False  # PyTorch may give its results other strides than row-major, whatever its operands have
        self.derived: dict[Any, Any] = {}  # what higher floors work out from it once, such as its gradient

    @cached_property
    def body(self) -> Graph:
        return self.graph.rewritten(without_rules)

    @cached_property
    def template(self) -> Graph:
        """The body in a form that is the same whether or not a size happens to be 1.

        Operands of elementwise primitives broadcast implicitly here, and all others explicitly.
        """
        graph = self.graph.rewritten(_with_regular_broadcasts)
        return Graph(graph.inputs, tuple(map(_explicit, graph.outputs)))

    @cached_property
    def nodes(self) -> list[Value]:
        """Every input, used or not, and then the template."""
        return [*self.template.inputs, *(x for x in self.template.nodes if x.op is not Op.INPUT)]

    @cached_property
    def is_identity(self) -> bool:
        return self.single and self.arity > 0 and self.body.outputs[0] is self.body.inputs[0]

    @cached_property
    def permutes(self) -> bool:
        return any(x.op is Op.PERMUTE for x in self.nodes)

    @cached_property
    def structure(self) -> OpStructure:
        return OpStructure.of(self)

    @cached_property
    def size_bits(self) -> bytes:
        """The shapes of the nodes, 8 bytes a size."""
        return array("q", [extent for x in self.nodes for extent in x.shape]).tobytes()

    @cached_property
    def constants(self) -> tuple[Any, ...]:
        return tuple(x.attrs[0] for x in self.nodes if x.op is Op.CONST)

    @cached_property
    def changing_constants(self) -> list[bool]:
        """Where the parts of a long concatenation start, and the slices of its gradient."""
        starts = {y for x in self.nodes if x.op in (Op.UPDATE, Op.SLICE) for y in x.inputs[1 + (x.op is Op.UPDATE) :]}
        starts = {x for x in starts if x.op is Op.CONST and x.attrs[0]}
        is_long = len({x.attrs[0] for x in starts}) > MAX_VARIETY
        return [is_long and x in starts for x in self.nodes if x.op is Op.CONST]

    @cached_property
    def number_format(self) -> str:
        """For `struct`: the numbers of a call, 8 bytes each."""
        return "".join("d" if x.dtype.is_floating_point else "q" for x in self.graph.inputs[self.arity :])

    @cached_property
    def constant_bits(self) -> bytes:
        return b"".join(struct.pack("<d" if isinstance(x, float) else "<q", x) for x in self.constants)
