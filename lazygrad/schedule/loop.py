"""The scheduler's unit of work: a loop nest and what it stores. It starts as one node and ends as one kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from lazygrad.graph import index
from lazygrad.graph.index import Expr, Index
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Origin
from lazygrad.schedule import terms
from lazygrad.schedule.kinds import TRAITS, Kind, Traits
from lazygrad.schedule.terms import Access, Buffer, Place, Term, load


class Store(NamedTuple):
    buffer: Buffer
    offset: Index
    value: Term

    @property
    def place(self) -> Place:
        return self.buffer, self.offset


class Split(NamedTuple):
    """Why a loop is not fused with the one that writes a buffer that it reads."""

    buffer: Buffer
    reason: str


class Roles(NamedTuple):
    """A contraction's outer variables: those of both operands, of the first alone, and of the second alone."""

    batch: tuple[Expr, ...]
    rows: tuple[Expr, ...]
    columns: tuple[Expr, ...]


_CACHED_FROM = {  # the cached properties of a `Loop` that depend on each field
    "stores": ("terms", "loads", "reads", "parameters", "places"),
    "origins": ("names",),
    "base": ("reads",),
    "bases": ("reads",),
    "local": ("reads",),
}


@dataclass(frozen=True, eq=False)
class Loop:
    """A nest of variables, and the stores that are made at its points. `Kind` says what the variables mean.

    With a `part`, the sums that are stored at an offset with that variable are partial. The kernel may share their
    terms out among the parts as it likes.
    """

    kind: Kind
    outer: tuple[Expr, ...]
    inner: tuple[Expr, ...]
    stores: tuple[Store, ...]
    origins: tuple[Origin, ...]
    roles: Roles = Roles((), (), ())
    base: Buffer | None = None
    bases: tuple[Buffer, ...] = ()  # of a map: those of the writes into slices that were merged into it
    combine: Op | None = None  # of a scatter
    fills_part: bool = False  # of a scatter: no other such one into the same memory writes to its places
    part: Expr | None = None
    members: tuple[Loop, ...] = ()
    splits: tuple[Split, ...] = ()
    workspace: tuple[Place, ...] = ()  # a routine's own buffers, each with the start of an item's part
    local: tuple[Buffer, ...] = ()  # what its members hand on in a block's shared memory, and so have no other
    steady: frozenset[Buffer] = frozenset()  # what no earlier loop writes, so it may be loaded before they end
    candidate: int = 0  # which of those that its template offers. The first is the cost model's choice.

    def changed(self, **fields: Any) -> Loop:
        """As `dataclasses.replace`, but faster, and it keeps the cached properties that those fields do not affect."""
        result = object.__new__(Loop)
        state = vars(result)
        state.update(vars(self), **fields)
        for name in fields:
            for stale in _CACHED_FROM.get(name, ()):
                state.pop(stale, None)
        return result

    @property
    def traits(self) -> Traits:
        return TRAITS[self.kind]

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(x.name for x in self.origins))

    @cached_property
    def terms(self) -> list[Term]:
        return terms.walk([s.value for s in self.stores] + terms.sources_of([s.offset for s in self.stores]))

    @cached_property
    def loads(self) -> list[Access]:
        return [term.attr for term in self.terms if term.op == terms.LOAD]

    @property
    def updated(self) -> tuple[Buffer, ...]:
        """The buffers that it writes a part of, and whose other elements its results keep."""
        return (self.base,) if self.base else self.bases

    @cached_property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys([*(x.buffer for x in self.loads if x.buffer not in self.local), *self.updated]))

    @cached_property
    def parameters(self) -> list[Term]:
        return self.find(Op.PARAM)

    @property
    def writes(self) -> list[Buffer]:
        return [x.buffer for x in self.stores if x.buffer not in self.local] + [buffer for buffer, _ in self.workspace]

    @property
    def parts(self) -> int:
        return 1 if self.part is None else index.high(self.part.extent)

    @property
    def is_partial(self) -> bool:
        """Whether a point of its outer variables is shared among the parts."""
        return any(self.part in index.variables(x.offset) and x.value.op != terms.COLUMN_SUM for x in self.stores)

    @property
    def score_stores(self) -> list[Store]:
        """Those of attention's stores that are made for every score."""
        axes = {*self.roles.rows, *self.inner}
        return [x for x in self.stores if axes <= index.variables(x.offset)] if self.kind is Kind.ATTENTION else []

    def find(self, *ops: str) -> list[Term]:
        return [term for term in self.terms if term.op in ops]

    @property
    def is_copy(self) -> bool:
        return self.kind is Kind.MAP and len(self.stores) == len(self.terms) == len(self.loads) == 1

    @property
    def indices(self) -> list[Index]:
        return [*(store.offset for store in self.stores), *(x for term in self.terms for x in term.indices)]

    @cached_property
    def places(self) -> list[Place]:
        """Every store and load, those that move the most memory first."""
        places = [x[:2] for x in self.stores] + [x[:2] for x in self.loads]
        return sorted(places, key=lambda place: -footprint(*place))

    @property
    def flops(self) -> Index:
        if self.members:
            return index.total(member.flops for member in self.members)
        if self.kind is Kind.ATTENTION:
            products = len({term.args for term in self.find(Op.SCORES, Op.CONTRACT, Op.ATTENTION, terms.CROSS_SUM)})
            return count(self.outer + self.inner) * 2 * products
        return count(self.outer + self.inner) * (2 if self.kind is Kind.CONTRACT else len(self.terms) - len(self.loads))

    @property
    def nbytes(self) -> Index:
        return index.total(buffer.nbytes for buffer in (*self.reads, *self.writes))

    def rewritten(self, values: Mapping[Expr, Index], on_load: Callable[..., Term] = load) -> Loop:
        if on_load is load and all(x is y for x, y in values.items()):
            return self
        rewriter = terms.Rewriter(values, on_load)
        stores = [Store(s.buffer, rewriter.index(s.offset), rewriter.term(s.value)) for s in self.stores]
        return self.changed(stores=tuple(stores))

    def __str__(self) -> str:
        def ranges(variables: Sequence[Expr]) -> str:
            return ", ".join(f"{x} < {x.extent}" for x in variables)

        if self.members:
            return "\n".join([f"{self.kind} of", *map(str, self.members)]).replace("\n", "\n    ")
        lines, values = terms.describe([store.value for store in self.stores])
        lines += [
            f"{store.buffer}[{store.offset}] <- {value}" for store, value in zip(self.stores, values, strict=True)
        ]
        shares = f" in {self.parts} parts" if self.part else ""
        head = f"{self.kind} ({ranges(self.outer)}) ({ranges(self.inner)}){shares}  # {' '.join(self.names)}"
        notes = [
            f"# not fused with the writer of {x.buffer}: {x.reason}" for x in self.splits if x.buffer in self.reads
        ]
        return "\n    ".join([head, *dict.fromkeys(notes), *lines])


def arguments(*loops: Loop) -> int:
    """How many buffers and run-time numbers one kernel for them all would take."""
    found: set[object] = set()
    for loop in loops:
        found.update(loop.reads, loop.writes, loop.parameters)
    return len(found)


def extents(variables: Sequence[Expr]) -> list[Index]:
    return [x.extent for x in variables]


def count(variables: Sequence[Expr]) -> Index:
    return index.product([x.args[1] for x in variables])


def spread(variables: Sequence[Expr], position: Index) -> dict[Expr, Index]:
    """The value of each variable at a row-major position."""
    return dict(_spread(tuple(variables), position))


@lru_cache(maxsize=1 << 14)
def _spread(variables: tuple[Expr, ...], position: Index) -> dict[Expr, Index]:
    return dict(zip(variables, index.unflatten(position, extents(variables)), strict=True))


def footprint(buffer: Buffer, offset: Index) -> int:
    """About how many bytes an access touches."""
    return min(_points(offset), index.hint(buffer.numel)) * buffer.dtype.itemsize


@lru_cache(maxsize=1 << 14)
def _points(offset: Index) -> int:
    return index.hint(count([x for x in index.variables(offset) if x.kind == "loop"]))


@lru_cache(maxsize=1 << 14)
def pace(offset: Index, variable: Expr) -> float:
    """About how far the first steps of the variable move the offset. Unlike a stride, every offset has one."""
    if variable not in index.variables(offset):
        return 0
    start = {x: index.hint(x) if x.kind == "size" else 0 for x in index.variables(offset)}
    first, last = index.evaluate(offset, start), max(index.hint(variable.extent) - 1, 1)
    for steps in (min(1 << bit, last) for bit in range(last.bit_length() + 1)):
        if moved := abs(index.evaluate(offset, start | {variable: steps}) - first):
            return moved / steps
    return 0


def in_memory_order(variables: Sequence[Expr], offsets: Sequence[Index]) -> tuple[Expr, ...]:
    """Sort the variables so that the last moves least in the first offset that has them all."""
    for offset in offsets:
        if index.variables(offset).issuperset(variables):
            return tuple(sorted(variables, key=lambda variable: -pace(offset, variable)))
    return tuple(variables)


def bulk(loop: Loop) -> list[Place]:
    """The places that make up most of its traffic: those with about an element for each point."""
    points = index.hint(count(loop.outer if loop.kind is Kind.CONTRACT else loop.outer + loop.inner))
    return [
        (buffer, offset)
        for buffer, offset in loop.places
        if 4 * footprint(buffer, offset) >= points * buffer.dtype.itemsize
    ]


def runs_along_rows(loop: Loop) -> bool:
    """Whether the bulk of a reduction's memory is contiguous along its inner variables."""
    for _, offset in loop.places:
        paces = {x: step for x in (*loop.inner, *loop.outer) if (step := pace(offset, x))}
        if any(x in paces for x in loop.inner):
            return min(paces, key=paces.__getitem__) in loop.inner
    return True
