"""An operation traced for one set of operand types, and the memo of what is derived from it."""

from __future__ import annotations

import math
import struct
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast

from lazygrad.cache import BoundedCache
from lazygrad.engine.record.spec import Spec
from lazygrad.engine.record.structure import split
from lazygrad.graph.graph import Graph, without_rules
from lazygrad.graph.ops import Op

if TYPE_CHECKING:
    from lazygrad.engine.record.general_op import Instance

MAX_VARIETY = 64  # values of one number within a plan. With more it is an argument, so that its kernels are one.
MAX_DERIVED = 256  # results that are remembered for one traced operation

F = TypeVar("F", bound=Callable[..., Any])


class Role(Enum):
    """What an operation is, for code that matches patterns of calls."""

    POINTWISE = auto()
    DROPOUT = auto()
    SOFTMAX = auto()
    PRODUCT = auto()  # of matrices, perhaps scaled and added to a tensor
    OTHER = auto()


@dataclass(slots=True)
class Gradient:
    """The gradient of a traced operation, which is a traced operation too."""

    traced_op: TracedOp
    needs: int  # a bit for each operand that needs a gradient. The lowest is the last operand's.
    wanted: tuple[int, ...]  # the operands whose gradients it gives
    saved: tuple[int, ...]  # what it reads, as positions among the operands followed by the results
    is_identity: bool  # whether it only passes the result's gradient on, as that of a sum of equal shapes does
    form: str  # the last three as one interned word, which is quick to hash


class TracedOp:
    """One operation as a graph of primitives, for one set of operand shapes, dtypes and static arguments.

    The graph's inputs are the tensors and then the Python numbers. `changing` says of each number whether it is a
    kernel argument from the start. The others are constants until they are seen to change. `single` says that the
    operation returns one tensor and not a tuple.
    """

    # Every call reads several, which is quickest from slots. The dictionary has the cached properties.
    __slots__ = (
        *("name", "device", "changing", "single", "known_graph", "instance", "specs", "parts", "structure"),
        *("constants", "floating", "arity", "state_updates", "writable_rank", "role", "layout", "has_layout"),
        *("static", "unbatched", "gradients", "depth", "__dict__", "__weakref__"),
    )

    def __init__(self, name: str, graph: Graph | Instance, device: str, changing: Sequence[bool], single: bool) -> None:
        """Given an `Instance` of a general operation, it makes its graph only when that is asked for."""
        self.name, self.device, self.changing, self.single = name, device, tuple(changing), single
        self.known_graph = graph if isinstance(graph, Graph) else None
        self.instance = None if isinstance(graph, Graph) else graph
        if isinstance(graph, Graph):
            self.specs = tuple([Spec.of(x.shape, x.dtype, device) for x in graph.outputs])
            self.parts, input_count = split(graph, (name, device, self.changing), single), len(graph.inputs)
        else:
            self.specs, self.parts, input_count = graph.specs, graph.parts, graph.input_count
        self.structure, _, self.constants = self.parts
        self.floating = [i for i, spec in enumerate(self.specs) if spec.dtype.is_inexact]  # results' positions
        self.arity = input_count - len(self.changing)  # the number of tensor operands
        self.state_updates: dict[int, int] = {}  # by result: the operand whose next state it is
        self.writable_rank = math.inf  # saved tensors of at least this rank skip the version check
        self.role = Role.OTHER  # as its composite declares
        self.depth = 3  # how many frames the search for a call's site may skip, since they are the library's
        self.layout: Any = None  # the rule for the strides of its results
        self.has_layout = False  # whether PyTorch's results may not be row-major even if all operands are
        self.static: dict[str, Any] | None = None  # of a view: the keyword arguments that it was traced with
        self.unbatched: TracedOp | None = None  # of a view of a batch: the view of one item
        # By `needs`, paired with the results that have a gradient unless all do. Recording has no time for `derived`.
        self.gradients: dict[int | tuple[int, tuple[int, ...]], Gradient] = {}

    @property
    def graph(self) -> Graph:
        if self.known_graph is None:
            instance = cast("Instance", self.instance)
            graph = instance.general.graph_of(instance)
            if self.known_graph is None:  # or another thread has been faster, and its nodes are in use
                self.known_graph = graph
        return self.known_graph

    @cached_property
    def _derived(self) -> BoundedCache[Any, Any]:
        return BoundedCache(MAX_DERIVED)

    @cached_property
    def operands(self) -> tuple[Spec, ...]:
        """The specs of the tensor operands. Unlike `graph`, this never runs a formula."""
        sizes, inputs = iter(self.parts.sizes), self.structure.nodes[: self.arity]
        return tuple([Spec.of([next(sizes) for _ in x.axes], x.dtype, self.device) for x in inputs])

    @cached_property
    def body(self) -> Graph:
        """The graph without its rules for gradients."""
        return self.graph.rewritten(without_rules) if any(x.op is Op.CUSTOM for x in self.graph.nodes) else self.graph

    @cached_property
    def is_identity(self) -> bool:
        return self.single and self.arity > 0 and self.body.outputs[0] is self.body.inputs[0]

    @cached_property
    def size_bits(self) -> bytes:
        """The shapes of the structure's nodes, 8 bytes a size."""
        return array("q", self.parts.sizes).tobytes()

    @cached_property
    def changing_constants(self) -> list[bool]:
        """Which constants are kernel arguments from the start: the offsets in a long concatenation or its gradient."""
        nodes = self.structure.nodes
        numbers = dict(zip((n for n, x in enumerate(nodes) if x.op is Op.CONST), self.constants, strict=True))
        starts = {n for x in nodes if x.op in (Op.UPDATE, Op.SLICE) for n in x.operands[1 + (x.op is Op.UPDATE) :]}
        starts = {n for n in starts if numbers.get(n)}
        is_long = len({numbers[n] for n in starts}) > MAX_VARIETY
        return [is_long and n in starts for n in numbers]

    @cached_property
    def number_format(self) -> str:
        """The `struct` format of a call's numbers, 8 bytes each."""
        numbers = self.structure.nodes[self.arity : self.arity + len(self.changing)]
        return "".join("d" if x.dtype.is_floating_point else "q" for x in numbers)

    @cached_property
    def constant_bits(self) -> bytes:
        return b"".join(struct.pack("<d" if isinstance(x, float) else "<q", x) for x in self.constants)


def derived(function: F) -> F:
    """Memoize a function of a traced operation and of further hashable, positional arguments.

    The results are kept on the operation, so they die with it.
    """

    @wraps(function)
    def memoized(traced_op: TracedOp, *arguments: Any) -> Any:
        try:
            return traced_op._derived[function, arguments]
        except KeyError:
            pass
        return traced_op._derived.put((function, arguments), function(traced_op, *arguments))

    return cast(F, memoized)
