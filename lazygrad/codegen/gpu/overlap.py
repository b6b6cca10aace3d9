"""Lets a kernel start while those before it are ending, which hides its launch, its set-up and its weights' loads."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from lazygrad.codegen import ir
from lazygrad.codegen.gpu.pacing import paced, registers
from lazygrad.codegen.writer import Writer
from lazygrad.graph.index import hint
from lazygrad.graph.target import Target
from lazygrad.schedule.fusion.chains import multiplies_vectors
from lazygrad.schedule.fusion.forwarding import has_single_query
from lazygrad.schedule.kinds import Kind
from lazygrad.schedule.loop import Loop, footprint
from lazygrad.schedule.terms import Buffer

MAX_BYTES = 24 << 20  # a longer kernel gains nothing that can be measured, and loses its read-only loads
MAX_AHEAD = 64  # registers of a thread that loads may fill before their turn
_WAIT = ir.Instruction("wait_for_earlier_kernels", "griddepcontrol.wait;", ())


def wait_for_earlier_kernels(b: Writer) -> None:
    """For a template that places the wait itself. Until then it may touch only `Loop.steady` buffers."""
    if b.target.overlaps_kernels:
        b.add(_WAIT)


def starts_early(loop: Loop, target: Target) -> bool:
    if has_single_query(loop):
        return target.overlaps_kernels
    if not target.overlaps_kernels or loop.traits.is_product:
        return False
    if loop.bases:  # it touches only slices of its buffers
        return sum(footprint(*x) for x in set(loop.places)) <= MAX_BYTES
    return hint(loop.nbytes) <= MAX_BYTES or multiplies_vectors(loop)


def start_early(kernel: ir.KernelIR, loop: Loop, target: Target) -> ir.KernelIR:
    """Every thread waits for the earlier kernels before it touches any buffer that is not in `Loop.steady`.

    So a kernel never ends before those that it waits for, and its own followers need not wait for them too.
    """
    steady = {array for x, array in kernel.parameters.items() if isinstance(x, Buffer) and x in loop.steady}
    room = MAX_AHEAD if multiplies_vectors(loop) or loop.kind is Kind.CHAIN or loop.steady else 0
    resident = [kernel.resident]

    def with_wait(body: list[ir.Statement]) -> list[ir.Statement]:
        before, body = _loads_first(body, steady.__contains__, room)
        before, blocks = paced(before, kernel, target)
        resident.append(blocks)
        after, body = _loads_first(body, lambda x: not x.written, room - sum(map(registers, before)))
        if loop.kind is Kind.CHAIN and loop.outer:  # its few blocks would all wait for device memory
            before += [y for x in after for y in _prefetched(x)]
            after = [x for x in after if isinstance(x, ir.Load)]
        body = after + body
        first = next((n for n, x in enumerate(body) if any(map(_touches_memory, ir.statements([x])))), 0)
        return [*before, *body[:first], _WAIT, *body[first:]]

    if any(x is _WAIT for x in ir.statements(kernel.body)):
        body = kernel.body
    elif loop.kind is Kind.BUNDLE and room:  # each block takes one branch
        body = [replace(x, body=with_wait(x.body)) if isinstance(x, ir.If) else x for x in kernel.body]
    else:
        body = with_wait(kernel.body)
    allow = ir.Instruction("let_later_kernels_start", "griddepcontrol.launch_dependents;", ())
    return replace(kernel, body=[allow, *body], starts_early=True, resident=max(resident))


def _loads_first(
    body: list[ir.Statement], is_wanted: Callable[[ir.Array], bool], room: int
) -> tuple[list[ir.Statement], list[ir.Statement]]:
    """The loads whose places follow from no other load, with the work for those places, and then all the rest."""
    late: set[ir.Reg] = set()
    needed: set[ir.Reg] = set()
    for x in body if room > 0 else ():
        if isinstance(x, ir.Load) and is_wanted(x.array) and late.isdisjoint(ir.operands(x)) and registers(x) <= room:
            needed.add(x.result)
            room -= registers(x)
        if isinstance(x, ir.Load | ir.Declare) or (isinstance(x, ir.Let) and not late.isdisjoint(x.args)):
            late.add(x.result)
    first: list[ir.Statement] = []
    rest: list[ir.Statement] = []
    for x in reversed(body):
        if isinstance(x, ir.Let | ir.Load) and x.result in needed:
            needed.update(ir.operands(x))
            first.append(x)
        else:
            rest.append(x)
    return first[::-1], rest[::-1]


def _prefetched(x: ir.Statement) -> list[ir.Statement]:
    """The statement, or for a load a request that its memory be brought into L2."""
    if not isinstance(x, ir.Load):
        return [x]
    request = ir.Instruction("prefetch", "prefetch.global.L2 [%0];", [ir.Element(x.array, x.index)])
    return [request] if x.mask is None and x.result.lanes > 1 else []


def _touches_memory(statement: ir.Statement) -> bool:
    """A prefetch does not count: it reaches only L2, which every write goes through."""
    arrays = [statement.array] if isinstance(statement, ir.Load | ir.Store) else []
    if isinstance(statement, ir.Instruction) and statement.name != "prefetch":
        named = (x.array if isinstance(x, ir.Element) else x for x in statement.arguments)
        arrays = [x for x in named if isinstance(x, ir.Array)]
    return any(array.space in ("global", "map") for array in arrays)
