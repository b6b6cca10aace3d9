"""A product with a few rows, whose time is that of reading the other operand once.

A warp takes a few columns, and its threads share out the sum. So it streams whole lines of memory, with no barrier.
"""

from __future__ import annotations

import itertools

from lazygrad.codegen.gpu.teams import exchanged
from lazygrad.codegen.gpu.tiles import zeros
from lazygrad.codegen.ir import Reg
from lazygrad.codegen.product import Product, fetch
from lazygrad.codegen.writer import Writer
from lazygrad.graph.index import Index, ceildiv, high, power_of_two, typical
from lazygrad.graph.ops import Op

WARPS = 4  # of a block
UNDER_WAY = 32  # elements of the long operand that a thread loads at once


def write_dots(b: Writer, product: Product) -> None:
    product = product if product.sizes.m <= product.sizes.n else product.swapped()
    warp, lanes, rows = b.target.warp, 4 if product.is_in_runs else 1, high(product.m)
    columns = 4 if rows > 4 and typical(product.batches * product.n) >= 16 * b.target.cores else 2
    b.resident = 3  # with no such bound, NVIDIA's assembler saves registers by putting loads off
    (batch, _, left), thread = product.launch(b, rows, WARPS * columns, WARPS * warp)
    left, member, turns = left + thread // warp * columns, thread % warp, UNDER_WAY // (lanes * columns)
    sums = zeros(b, product.dtype, power_of_two(rows) * columns)
    with b.loop("step", ceildiv(product.k, turns * warp * lanes)) as step:
        runs = [((step * turns + turn) * warp + member) * lanes + b.lane(lanes) for turn in range(turns)]
        streamed = [[fetch(product.b, batch, left + j, k, product.dtype) for j in range(columns)] for k in runs]
        for (k, lines), i in itertools.product(zip(runs, streamed, strict=True), range(rows)):
            row = fetch(product.a, batch, i, k, product.dtype)
            for j, line in enumerate(lines):
                total = b.load(sums, i * columns + j)
                for lane in range(lanes):
                    total = b.op(Op.FMA, *(x if isinstance(x, Reg) else x[lane] for x in (row, line)), total)
                b.store(sums, i * columns + j, total)
    values = [b.load(sums, n) for n in range(high(sums.length))]
    for first in range(0, len(values), warp):
        part = values[first : first + warp]
        total, place = _total_for_each(b, part, member), first + member
        with b.when(b.holds((len(part) - 1 - member,))):
            product.finish(product.place(batch, place // columns, left + place % columns), total)


def _total_for_each(b: Writer, values: list[Reg], member: Index) -> Reg:
    """Thread `n` of a warp gets the sum of all threads' value `n`. Each round hands half of the values over."""
    for distance in (1 << bit for bit in reversed(range(b.target.warp.bit_length() - 1))):
        if len(values) > distance:
            is_upper, pairs = b.holds((member // distance % 2 - 1,)), zip(values, values[distance:], strict=False)
            values = [b.select(is_upper, y, x) + exchanged(b, b.select(is_upper, x, y), distance) for x, y in pairs]
        else:
            values = [x + exchanged(b, x, distance) for x in values]
    return values[0]
