"""A signature is one operation, traced for one set of operand types. Recording a call of it is one lookup."""

from __future__ import annotations

import math
import struct
from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from lazygrad.engine.record.structure import OpStructure, Parts, split
from lazygrad.graph.dtypes import DType
from lazygrad.graph.graph import Graph, without_rules
from lazygrad.graph.ops import Op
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


class TracedOp:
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
        """The graph without its rules for gradients."""
        return self.graph.rewritten(without_rules) if any(x.op is Op.CUSTOM for x in self.graph.nodes) else self.graph

    @cached_property
    def is_identity(self) -> bool:
        return self.single and self.arity > 0 and self.body.outputs[0] is self.body.inputs[0]

    @cached_property
    def permutes(self) -> bool:
        return Op.PERMUTE in self.structure.ops

    @cached_property
    def _parts(self) -> Parts:
        return split(self.graph, (self.name, self.device, self.changing), self.single)

    @cached_property
    def structure(self) -> OpStructure:
        return self._parts.structure

    @cached_property
    def size_bits(self) -> bytes:
        """The shapes of the structure's nodes, 8 bytes a size."""
        return array("q", self._parts.sizes).tobytes()

    @property
    def constants(self) -> tuple[Any, ...]:
        return self._parts.constants

    @cached_property
    def changing_constants(self) -> list[bool]:
        """Where the parts of a long concatenation start, and the slices of its gradient."""
        nodes = self.structure.nodes
        numbers = dict(zip((n for n, x in enumerate(nodes) if x.op is Op.CONST), self.constants, strict=True))
        starts = {n for x in nodes if x.op in (Op.UPDATE, Op.SLICE) for n in x.operands[1 + (x.op is Op.UPDATE) :]}
        starts = {n for n in starts if numbers.get(n)}
        is_long = len({numbers[n] for n in starts}) > MAX_VARIETY
        return [is_long and n in starts for n in numbers]

    @cached_property
    def number_format(self) -> str:
        """For `struct`: the numbers of a call, 8 bytes each."""
        return "".join("d" if x.dtype.is_floating_point else "q" for x in self.graph.inputs[self.arity :])

    @cached_property
    def constant_bits(self) -> bytes:
        return b"".join(struct.pack("<d" if isinstance(x, float) else "<q", x) for x in self.constants)
