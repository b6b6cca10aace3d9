"""Spreads out the loads that a kernel makes while it waits for earlier ones.

Memory serves requests in their order. A whole matrix that is asked for at once would hold up the short kernels before
this one for microseconds, though a few loads of each thread are enough to keep memory busy.
"""

from __future__ import annotations

from dataclasses import replace

from lazygrad.codegen import ir
from lazygrad.graph import dtypes
from lazygrad.graph.dtypes import DType
from lazygrad.graph.index import ceildiv, hint
from lazygrad.graph.ops import Op
from lazygrad.graph.target import Target

IN_FLIGHT_BYTES = 30 << 10  # of a multiprocessor. More would only queue.
MIN_WINDOW = 2  # loads of a thread
REGISTERS = 1 << 16  # of a multiprocessor
WORKING_REGISTERS = 20  # of a thread, beside those that its loads fill
MANY_REGISTERS = 104  # of a thread. A higher limit would only invite the compiler to take more.
MIN_HELD = 16  # registers that loads fill, from which on the compiler needs a limit

_INTEGERS = {2: dtypes.int16, 4: dtypes.int32, 8: dtypes.int64}


def registers(x: ir.Statement) -> int:
    """How many a load fills."""
    return max(x.result.lanes * x.result.dtype.itemsize // 4, 1) if isinstance(x, ir.Load) else 0


def paced(loads: list[ir.Statement], kernel: ir.KernelIR, target: Target) -> tuple[list[ir.Statement], int]:
    """The statements with few loads under way at a time, and the blocks that must fit on a multiprocessor, or 0.

    That is done only if all blocks fit at once, beside one of an earlier kernel. Those that start late must hurry.
    """
    blocks, held = hint(kernel.blocks), sum(map(registers, loads))
    resident = ceildiv(blocks, target.cores) + 1
    each = REGISTERS // (resident * kernel.threads)
    if held + WORKING_REGISTERS > each:
        return loads, 0
    window = max(IN_FLIGHT_BYTES * target.cores // (16 * max(blocks, 1) * kernel.threads), MIN_WINDOW)
    least = MIN_HELD * (2 if kernel.resident else 1)  # a template that has set a limit needs registers for its work
    return _in_windows(loads, window), resident if each <= MANY_REGISTERS and held >= least else 0


def _in_windows(loads: list[ir.Statement], window: int) -> list[ir.Statement]:
    """Make each load of 16 bytes wait for an earlier one, by adding to its place a zero that is made from that."""
    body, wide = list[ir.Statement](), list[ir.Reg]()

    def let(op: str, dtype: DType, *args: ir.Reg, attr: int | None = None) -> ir.Reg:
        body.append(ir.Let(result := ir.Reg(args[0].builder, dtype), op, args, attr))
        return result

    for x in loads:
        if isinstance(x, ir.Load) and registers(x) == 4:
            if len(wide) >= window:
                earlier, dtype = wide[-window], x.index.dtype
                bits = let(ir.EXTRACT, earlier.dtype, earlier, attr=0)
                bits = let(Op.BITCAST, _INTEGERS[bits.dtype.itemsize], bits) if bits.dtype.is_floating_point else bits
                zero = let(ir.OPAQUE, dtype, ir.Reg(bits.builder, dtype, constant=0))
                zero = let(Op.AND, dtype, bits if bits.dtype is dtype else let(Op.CAST, dtype, bits), zero)
                x = replace(x, index=let(ir.INDEX_ADD, dtype, x.index, zero))
            wide.append(x.result)
        body.append(x)
    return body
