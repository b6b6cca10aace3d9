"""Reshapes a fused loop to suit its memory: split where offsets divide, sorted by stride, merged where contiguous."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lazygrad.graph import index
from lazygrad.graph.index import Expr, Index
from lazygrad.graph.ops import Op
from lazygrad.schedule.kinds import Kind
from lazygrad.schedule.loop import Loop, Roles, in_memory_order, spread

SHORT = 8  # an innermost variable with fewer values cannot fill a vector


def reshape_loop(loop: Loop) -> Loop:
    if loop.traits.is_product and not loop.find(Op.CONTRACT, Op.ATTENTION):
        loop = loop.changed(
            kind=Kind.MAP, inner=(), roles=Roles((), (), ()), part=None
        )  # the product was never selected
    if not loop.traits.is_plain_nest:
        return loop
    loop = split_digits(loop)
    divided = {x.offset for x in loop.loads if loop.kind is Kind.MAP and list(_divisions(x.offset))}
    offsets = sorted((offset for _, offset in loop.places), key=divided.__contains__)  # those have no one order
    loop = loop.changed(outer=in_memory_order(loop.outer, offsets), inner=in_memory_order(loop.inner, offsets))
    return _merge_neighbours(_merge_neighbours(loop, "outer"), "inner")


def _divisions(x: Index) -> Iterator[Expr]:
    for monomial in index.terms(x):
        for atom in monomial:
            if atom.kind in ("div", "mod"):
                yield atom
                yield from _divisions(atom.args[0])


def _with(variables: Sequence[Expr], old: Expr, *new: Expr) -> tuple[Expr, ...]:
    return tuple(y for x in variables for y in (new if x is old else (x,)))


def split_digits(loop: Loop) -> Loop:
    """A variable that offsets divide, as a reshape of a transposed tensor does, becomes two."""
    while True:
        digits = (atom.args for _, offset in loop.places for atom in _divisions(offset))
        for x, base in digits:
            if x in loop.outer + loop.inner and index.low(base) >= SHORT and index.divides(base, x.extent):
                high, low = index.loop(f"{x}h", x.extent // base), index.loop(f"{x}l", base)
                loop = loop.rewritten({x: high * base + low})
                loop = loop.changed(outer=_with(loop.outer, x, high, low), inner=_with(loop.inner, x, high, low))
                break
        else:
            return loop


def _contiguous(loop: Loop, slow: Expr, fast: Expr) -> bool:
    strides = ((index.stride(x, slow), index.stride(x, fast)) for x in loop.indices)
    return all(a is not None and b is not None and a == b * fast.extent for a, b in strides)


def _merge_neighbours(loop: Loop, side: str) -> Loop:
    variables = list(getattr(loop, side))
    for position in range(len(variables) - 1, 0, -1):
        slow, fast = variables[position - 1 : position + 1]
        if (fast is variables[-1] and index.high(fast.extent) < SHORT) or _contiguous(loop, slow, fast):
            both = index.loop(f"{slow}{fast}", slow.extent * fast.extent)
            loop = loop.rewritten(spread([slow, fast], both))
            variables[position - 1 : position + 1] = [both]
    return loop.changed(outer=tuple(variables)) if side == "outer" else loop.changed(inner=tuple(variables))
