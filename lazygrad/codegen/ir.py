"""The kernel IR that all backends share: structured statements over typed registers and arrays.

Registers are assigned once, but for those that `Declare` makes. Half-precision registers only carry bits between
memory and casts, and no array holds bools.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from lazygrad.graph.dtypes import DType
from lazygrad.graph.index import Expr, Index, high
from lazygrad.graph.ops import Op
from lazygrad.schedule.terms import Buffer

if TYPE_CHECKING:
    from lazygrad.codegen.builder import Builder

# What `Let` computes, beside the elementwise primitives that the target has.
READ = "read"  # the present value of a declared register
INDEX_ADD, INDEX_MUL, INDEX_DIV, INDEX_REM = "+", "*", "/", "%"  # they never overflow, and divide nothing negative
SPLAT = "splat"
EXTRACT = "extract"  # vector; lane
SHUFFLE = "shuffle"  # two vectors; a position in their concatenation for each lane
PACK = "pack"  # a scalar for each lane
ADDRESS = "address"  # ; an array in CUDA's shared memory
EXCHANGE = "exchange"  # the value in the thread of this warp whose number differs by an exclusive or; its mask
UNIFORM = "uniform"  # a value that all threads of a warp have alike, in a form that tells the compiler so
OPAQUE = "opaque"  # a scalar that the compiler below cannot fold into its readers. On a GPU it is an integer.
FAST_TANH = "fast_tanh"  # one instruction of CUDA, good to 11 bits
DOT = "dot"  # two vectors of pairs of bfloat16 in int32s, and the floats that their products are added to
LOOKUP = "lookup"  # 16 int32s of AVX-512; 32 numbers. The low 5 bits of each half pick the bfloat16 that replaces it.
TF32 = "to_tf32"  # a float, rounded to the 10 bits that tensor cores read
PAIR = "pair"  # two floats, rounded into the halves of an int32; their dtype


def _operator(op: Op) -> Any:
    return lambda self, *other: self.builder.op(op, self, *other)


@dataclass(eq=False, slots=True)
class Reg:
    """A scalar or a vector. The operators add statements to its builder, and take a number for a constant."""

    builder: Builder
    dtype: DType
    lanes: int = 1
    depth: int = 0  # how many blocks enclose its definition
    name: str = ""
    constant: Any = None  # a number, or a tuple with one for each lane
    definition: Let | None = None

    __neg__ = _operator(Op.NEG)
    __add__ = _operator(Op.ADD)
    __sub__ = _operator(Op.SUB)
    __mul__ = _operator(Op.MUL)
    __truediv__ = _operator(Op.DIV)
    __and__ = _operator(Op.AND)
    __or__ = _operator(Op.OR)
    __xor__ = _operator(Op.XOR)
    __lshift__ = _operator(Op.SHL)
    __rshift__ = _operator(Op.SHR)
    __lt__ = _operator(Op.LT)

    def __gt__(self, other: Any) -> Any:
        return self.builder.op(Op.LT, other, self)

    def __repr__(self) -> str:
        return self.name or f"<{self.dtype.name} x {self.lanes}>"


@dataclass(eq=False)
class Array:
    """Memory that a kernel indexes.

    `space` is "global", "shared", "private", "scratch" (a CPU thread's own) or "map" (a tensor map).
    """

    name: str
    dtype: DType
    space: str
    length: Index
    written: bool = True
    start: int = 0  # in bytes, within shared or scratch memory
    alignment: int = 16

    @property
    def end(self) -> int:
        return self.start + high(self.length) * self.dtype.itemsize


@dataclass(slots=True)
class Let:
    result: Reg
    op: str
    args: Sequence[Reg]
    attr: Any = None


@dataclass
class Load:
    """A read of an array. A scalar index reads neighbours, and a vector gathers. A masked-out lane gives 0."""

    result: Reg
    array: Array
    index: Reg
    mask: Reg | None


@dataclass
class Store:
    array: Array
    index: Reg
    value: Reg
    mask: Reg | None = None  # a vector
    atomic: Op | None = None  # ADD, MUL, MAX or MIN, which combines the value with what is there


@dataclass
class Declare:
    result: Reg
    value: Reg


@dataclass
class Assign:
    target: Reg
    value: Reg


@dataclass
class For:
    result: Reg  # runs over range(stop)
    stop: Reg
    unrolled: bool
    body: list[Statement] = field(default_factory=list)
    rolled: bool = False  # a GPU's compiler must not unroll it


@dataclass
class If:
    condition: Reg
    body: list[Statement] = field(default_factory=list)
    otherwise: list[Statement] = field(default_factory=list)


@dataclass
class Barrier:
    scope: str  # "block", "warp", or "global": a block's, which also orders its accesses to global memory


class Element(NamedTuple):
    """An element of an array. An instruction is given its address."""

    array: Array
    place: Reg


class Span(NamedTuple):
    """Neighbouring registers of a private array."""

    first: Element
    length: int


@dataclass
class Instruction:
    """PTX, printed as a function. Its operands are numbered: the registers that it sets or updates, then the rest."""

    name: str
    text: str
    args: Sequence[Reg | Array | Element]
    results: Span | None = None
    updated: Span | None = None

    @property
    def arguments(self) -> list[Reg | Array | Element]:
        return [*(span.first for span in (self.results, self.updated) if span), *self.args]


@dataclass
class Comment:
    text: str


Statement = Let | Load | Store | Declare | Assign | For | If | Barrier | Instruction | Comment


class Number(NamedTuple):
    """A kernel argument: one of the plan's run-time numbers."""

    position: int
    dtype: DType


class TiledView(NamedTuple):
    """A kernel argument: a buffer as Hopper's copy engine sees it. Axes run from the contiguous one outward."""

    buffer: Buffer
    offset: Index
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]  # in elements, without the contiguous axis
    box: tuple[int, ...]
    exact: bool = False  # float32 is not rounded to TF32


Argument = Buffer | Number | Expr | TiledView  # an Expr is a run-time size


@dataclass
class KernelIR:
    """One kernel before it is printed: its parameters, its arrays, its statements and its launch."""

    name: str
    heading: list[str]
    parameters: dict[Argument, Reg | Array]
    arrays: list[Array]  # all but the parameters
    body: list[Statement]
    block: Reg
    thread: Reg
    blocks: Index
    threads: int
    resident: int = 0  # blocks that must fit on a multiprocessor, if that matters
    cluster: int = 1  # blocks that run together, and can write to each other's shared memory
    starts_early: bool = False  # it may start before the kernels that it depends on have ended, and waits for them

    def nbytes(self, space: str) -> int:
        return max((x.end for x in self.arrays if x.space == space), default=0)


def statements(body: Sequence[Statement]) -> Iterator[Statement]:
    stack = [iter(body)]
    while stack:
        for statement in stack[-1]:
            yield statement
            if type(statement) is not Let and (blocks := blocks_of(statement)):
                stack += map(iter, reversed(blocks))
                break
        else:
            stack.pop()


def blocks_of(statement: Statement) -> Sequence[list[Statement]]:
    if isinstance(statement, If):
        return statement.body, statement.otherwise
    return (statement.body,) if isinstance(statement, For) else ()


def operands(statement: Statement) -> Sequence[Reg]:
    if type(statement) is Let:  # most are
        return statement.args
    if isinstance(statement, Instruction):
        places = [x.place for x in statement.arguments if isinstance(x, Element)]
        return [x for x in statement.args if isinstance(x, Reg)] + places
    return [x for name, x in vars(statement).items() if isinstance(x, Reg) and name != "result"]


def prune(body: list[Statement], used: set[Reg]) -> list[Statement]:
    """Drop the computations and loads whose results nothing uses."""
    kept: list[Statement] = []
    for statement in reversed(body):
        if type(statement) is Let:
            if statement.result in used:
                used.update(statement.args)
                kept.append(statement)
            continue
        if type(statement) is Load and statement.result not in used:
            continue
        for block in blocks_of(statement):
            block[:] = prune(block, used)
        used.update(operands(statement))
        kept.append(statement)
    return kept[::-1]


def verify(kernel: KernelIR) -> None:
    """Every register is defined before it is used, in an enclosing block, and stores match their arrays."""
    _verify(kernel, kernel.body, {kernel.block, kernel.thread, *kernel.parameters.values()})


def _may_hold(array: Array, value: Reg) -> bool:
    """Half precision may also be stored as a vector of pairs."""
    made = value.definition
    first = made.args[0].definition if made and made.op == PACK else None
    return array.dtype is (first.attr if first and first.op == PAIR and array.dtype.is_half else value.dtype)


def _verify(kernel: KernelIR, body: Sequence[Statement], visible: set[Any]) -> None:
    for statement in body:
        for x in operands(statement):
            if x not in visible and x.constant is None:
                raise AssertionError(f"{kernel.name}: a {type(statement).__name__} uses a register out of scope")
        if type(statement) is Let:
            visible.add(statement.result)
            continue
        if isinstance(statement, Store) and not _may_hold(statement.array, statement.value):
            raise AssertionError(f"{kernel.name}: a store of another type to {statement.array.name}")
        for block in blocks_of(statement):
            _verify(kernel, block, visible | {getattr(statement, "result", None)})
        if isinstance(statement, (Load, Declare)):
            visible.add(statement.result)
