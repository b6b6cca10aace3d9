"""Writes kernel IR. It shares equal computations, and puts each in the outermost block that has its operands."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from lazygrad.codegen import ir
from lazygrad.codegen.ir import Array, Reg
from lazygrad.graph import dtypes
from lazygrad.graph.dtypes import DType
from lazygrad.graph.index import round_up
from lazygrad.graph.ops import COMPARISONS, Op
from lazygrad.graph.target import Target


class Lanes(tuple[Reg, ...]):
    """A vector on a GPU, where only loads and stores are wide: a scalar register for each lane."""


Val = Any  # a Reg, or Lanes

_WHERE = Op.WHERE  # a member of an enum is slow to look up


class Builder:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.blocks: list[list[ir.Statement]] = [[]]
        self.known: list[dict[Any, Reg]] = [{}]  # what each open block has computed
        self.floor = 0  # the outermost open block that computations may move to
        self.arrays: list[Array] = []
        self._names: Counter[str] = Counter()
        self._defined: list[Reg] = []

    def close(self) -> None:
        """Break the cycles among its objects once the kernel is printed. Collecting them would take far longer."""
        for x in self._defined:
            x.definition = None
        vars(self).clear()

    def fresh(self, name: str, numbered: bool = False) -> str:
        self._names[name] += 1
        return f"{name}{self._names[name] - 1}" if numbered or self._names[name] > 1 else name

    def add(self, statement: ir.Statement) -> None:
        self.blocks[-1].append(statement)

    def register(self, dtype: DType, lanes: int = 1, name: str = "") -> Reg:
        return Reg(self, dtype, lanes, len(self.blocks) - 1, name and self.fresh(name))

    def const(self, number: Any, dtype: DType, lanes: int = 1) -> Reg:
        key = ("const", repr(number), dtype, lanes)
        if (result := self.known[0].get(key)) is None:
            exact = number if isinstance(number, tuple) else dtype.convert(number)
            self.known[0][key] = result = Reg(self, dtype, lanes, constant=exact)
        return result

    def once(self, key: Any, depth: int, dtype: DType, lanes: int, make: Callable[[Reg], ir.Statement]) -> Reg:
        """The register for a pure statement, which is added to the open block at `depth` unless it is known."""
        for known in self.known:
            if key in known:
                return known[key]
        depth = max(depth, self.floor)
        self.known[depth][key] = result = Reg(self, dtype, lanes, depth)
        self.blocks[depth].append(make(result))
        return result

    def let(self, op: str, args: Sequence[Reg], dtype: DType, lanes: int = 1, attr: Any = None) -> Reg:
        """As `once` for a `Let`, in the outermost block that has its operands. Most statements are made here."""
        key = (op, *args, attr, dtype, lanes)
        for known in self.known:
            if key in known:
                return known[key]
        depth = self.floor
        for x in args:
            if x.depth > depth:
                depth = x.depth
        self.known[depth][key] = result = Reg(self, dtype, lanes, depth)
        result.definition = statement = ir.Let(result, op, args, attr)
        self.blocks[depth].append(statement)
        self._defined.append(result)
        return result

    def here(self, op: str, x: Reg, attr: Any = None) -> Reg:
        """A `Let` that depends on when it runs, and so stays where it is asked for."""
        result = self.register(x.dtype, x.lanes)
        self.add(ir.Let(result, op, (x,), attr))
        return result

    def each(self, function: Callable[..., Reg], *args: Any) -> Val:
        """Apply a function of registers to values that may be `Lanes`."""
        for first in args:
            if type(first) is Lanes:
                return Lanes(map(function, *[x if type(x) is Lanes else [x] * len(first) for x in args]))
        return function(*args)

    def op(self, op: str, *args: Any, dtype: DType | None = None) -> Val:
        """An elementwise operation. Scalars meet vectors, and numbers take the type of the other operands."""
        selects, lanes, has_numbers = op is _WHERE, 1, False
        for x in args:
            if type(x) is Lanes:
                return self.each(partial(self.op, op, dtype=dtype), *args)
            if type(x) is not Reg:
                has_numbers = True
            elif x.lanes > lanes:
                lanes = x.lanes
        like = next((x.dtype for x in args[selects:] if type(x) is Reg), dtype) if has_numbers else args[selects].dtype
        assert like is not None
        registers = [x if type(x) is Reg else self.const(x, like) for x in args] if has_numbers else args
        if selects and isinstance(registers[0].constant, bool):
            return registers[1 if registers[0].constant else 2]
        result = dtypes.bool if op in COMPARISONS else dtype or like
        return self.let(op, [self.splat(x, lanes) for x in registers] if lanes > 1 else registers, result, lanes)

    def splat(self, x: Reg, lanes: int) -> Reg:
        if x.lanes == lanes:
            return x
        if x.constant is not None:
            return self.const(x.constant, x.dtype, lanes)
        return self.let(ir.SPLAT, (x,), x.dtype, lanes)

    def select(self, condition: Val | None, a: Any, b: Any) -> Val:
        """`a` where the condition holds, and otherwise `b`. A condition of None always holds."""
        return a if condition is None else self.op(Op.WHERE, condition, a, b)

    def cast(self, x: Val, dtype: DType) -> Val:
        if isinstance(x, Lanes):
            return self.each(self.cast, x, dtype)
        if x.definition and x.definition.op is Op.CAST and x.dtype is dtypes.int64:
            source = x.definition.args[0]
            x = source if source.dtype is dtypes.int32 else x
        if x.dtype is dtype:
            return x
        if x.constant is not None and x.dtype.rank == dtype.rank == 1:
            return self.const(x.constant, dtype, x.lanes)
        return self.op(Op.CAST, x, dtype=dtype)

    def before_rounding(self, x: Reg) -> Any:
        """The float32 that a half-precision value was rounded from, if CUDA can round two at once. Otherwise None."""
        made = x.definition
        if not (made and made.op is Op.CAST and x.dtype.is_half and made.args[0].dtype is dtypes.float32):
            return None
        return made.args[0] if self.target.backend == "cuda" and self.target.converts_bfloat16 else None

    def bitcast(self, x: Val, dtype: DType) -> Val:
        return self.op(Op.BITCAST, x, dtype=dtype)

    def shuffle(self, a: Reg, b: Reg, picks: Sequence[int]) -> Reg:
        if len(picks) == 1:
            return self.let(ir.EXTRACT, (a,), a.dtype, 1, picks[0])
        return self.let(ir.SHUFFLE, (a, b), a.dtype, len(picks), tuple(picks))

    def variable(self, name: str, value: Reg) -> Reg:
        result = self.register(value.dtype, value.lanes, name)
        self.add(ir.Declare(result, value))
        return result

    def read(self, variable: Reg) -> Reg:
        return self.here(ir.READ, variable)

    def assign(self, variable: Reg, value: Reg) -> None:
        self.add(ir.Assign(variable, self.splat(value, variable.lanes)))

    def array(self, name: str, dtype: DType, space: str, length: int, alignment: int = 16) -> Array:
        end, step = max((x.end for x in self.arrays if x.space == space), default=0), max(alignment, 64)
        self.arrays.append(Array(self.fresh(name), dtype, space, length, True, round_up(end, step), alignment))
        return self.arrays[-1]

    def comment(self, text: str) -> None:
        self.add(ir.Comment(text))

    def barrier(self, scope: str = "block") -> None:
        self.add(ir.Barrier(scope))

    @contextmanager
    def inside(self, body: list[ir.Statement]) -> Iterator[None]:
        self.blocks.append(body)
        self.known.append({})
        yield
        self.blocks.pop()
        self.known.pop()

    @contextmanager
    def when(self, condition: Reg | None) -> Iterator[None]:
        if condition is None:
            yield
            return
        statement = ir.If(condition)
        with self.inside(statement.body):
            yield
        self.add(statement)  # last, so that what was hoisted out of it comes first

    def branches(self, condition: Reg | None) -> Iterator[bool]:
        """An `if` with an `else`. The caller writes each branch when its truth is yielded."""
        if condition is None:
            yield True
            return
        statement = ir.If(condition)
        for truth, body in ((True, statement.body), (False, statement.otherwise)):
            with self.inside(body):
                yield truth
        self.add(statement)
