"""The steps from a real matrix to its Schur form, and the eigenvectors of that."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

from lazygrad.codegen.arithmetic import compute
from lazygrad.codegen.ir import Reg
from lazygrad.codegen.matrices.crew import Crew, Memory, Span, minus_product, template
from lazygrad.codegen.matrices.reflections import reflect_columns, reflect_rows, reflector
from lazygrad.codegen.matrices.spectra import SWEEPS, limits
from lazygrad.graph import index
from lazygrad.graph.dtypes import int32
from lazygrad.graph.index import Index
from lazygrad.graph.ops import Op
from lazygrad.graph.routines.spectra import EXPONENTS

BALANCING_PASSES = 12  # at most. Each brings every row and its column within a factor of two for the moment.
PATIENCE = 10  # sweeps without a new eigenvalue, after which the shifts may be caught in a cycle

Triple = tuple[Reg, Reg, Reg]


def _size(*values: Reg) -> Reg:
    """The sum of their absolute values."""
    return reduce(lambda x, y: x + y, (x.builder.op(Op.ABS, x) for x in values))


def _nonzero(x: Reg) -> Reg:
    return x.builder.select(x.builder.op(Op.EQ, x, 0), 1, x)


def _lengths(crew: Crew, a: Memory, k: Index) -> list[Reg]:
    """Of column `k` and of row `k`."""
    lines = (lambda i: _size(a[i, k])), (lambda j: _size(a[k, j]))
    return [crew.reduce(Op.ADD, crew.const(0), 0, crew.routine.rows, line) for line in lines]


@template
def write_balancing(crew: Crew) -> None:
    b, a, weights, size = crew.b, crew.memory["a"], crew.memory["weights"], crew.routine.rows
    (integer, exponent), bound = EXPONENTS[crew.dtype], limits(crew.dtype)[1] ** -0.5
    for i in crew.rows(0, size):
        weights[i] = crew.const(1)
    crew.load(a)
    changes = b.variable("changes", b.const(1, int32))
    with b.loop("round", BALANCING_PASSES), b.when(b.read(changes) > 0):
        b.assign(changes, b.const(0, int32))
        for k in crew.steps(Span.since(0, size)):
            weight, (column, row) = weights[k], _lengths(crew, a, k)
            exact = b.op(Op.SQRT, row * 2) / b.op(Op.SQRT, column)
            factor = b.bitcast(b.bitcast(exact, integer) & exponent, crew.dtype)
            weight = weight * factor
            helps = (column * factor + row / factor < (column + row) * 0.95) & (weight < bound) & (weight > 1 / bound)
            factor = b.select(helps, factor, 1)
            for i in crew.singly(Span.since(0, size)):
                a[i, k] = a[i, k] * factor
                a[k, i] = a[k, i] / factor
            with crew.leader():
                weights[k] = weights[k] * factor
            b.assign(changes, b.read(changes) + b.cast(helps, int32))
            crew.sync()
    crew.give_matrix(0, a)
    for i in crew.rows(0, size):
        crew.give(1, i, weights[i])


@template
def write_hessenberg(crew: Crew) -> None:
    (a, v, w), size = (crew.memory[name] for name in "avw"), crew.routine.rows
    crew.load(a)
    for k in crew.steps(Span(1, size, size)):
        tau = reflector(crew, a.column(k - 1), v, k, size)
        with crew.leader():
            crew.give(1, k - 1, tau)
        reflect_columns(crew, a, v, w, tau, k, Span.since(k, size))
        reflect_rows(crew, a, v, w, tau, 0, Span.since(k, size))
    with crew.leader():
        crew.give(1, size - 1, crew.const(0))
    crew.give_matrix(0, a)


class Roots(NamedTuple):
    """The eigenvalues of a 2 x 2 matrix."""

    real: Reg  # the real part of a conjugate pair, or else the eigenvalue nearer to the last element
    imaginary: Reg  # not negative
    offset: Reg  # if they are real, the other one less the last element


def _roots(first: Reg, above: Reg, below: Reg, last: Reg) -> Roots:
    b, half = first.builder, (first - last) * 0.5
    scale = _nonzero(_size(half, above, below))
    product = (above / scale) * (below / scale)
    discriminant = b.op(Op.FMA, half / scale, half / scale, product)
    root = b.op(Op.SQRT, _size(discriminant)) * scale
    offset = half + b.op(Op.COPYSIGN, root, half)
    nearer = last - above * (below / _nonzero(offset))
    return Roots(b.select(discriminant < 0, last + half, nearer), b.select(discriminant < 0, root, 0), offset)


def _roots_at(a: Memory, top: Index, bottom: Index) -> Roots:
    return _roots(a[top, top], a[top, bottom], a[bottom, top], a[bottom, bottom])


@template
def write_schur(crew: Crew) -> None:
    """Each turn splits off the last block if it has one or two rows, and otherwise sweeps it."""
    b, a, size = crew.b, crew.memory["a"], crew.routine.rows
    if crew.routine.vectors:
        crew.set_identity(crew.memory["z"])
    crew.load(a)
    end, stalls = b.variable("end", b.const(size - 1, int32)), b.variable("stalls", b.const(0, int32))
    with b.loop("sweep", 2 * SWEEPS * size), b.when(b.read(end) > 0):
        last = b.read(end)
        first = _block_start(crew, b.name(last, size), b.read(stalls))
        top, bottom, before = (b.name(x, size) for x in (first, last, last - 1))
        is_short, roots = last - first < 2, _roots_at(a, before, bottom)
        is_done = b.op(Op.EQ, first, last) | (is_short & (roots.imaginary > 0))
        eigenvector = roots.offset, a[bottom, before], crew.const(0)  # which makes two real rows triangular
        shifted = _first_column(crew, top, bottom, before, roots, b.read(stalls))
        x, y, z = (b.select(is_short, *pair) for pair in zip(eigenvector, shifted, strict=True))
        crew.sync()
        with crew.leader(), b.when(first > 0):
            a[top, top - 1] = crew.const(0)
        _chase(crew, Span(top, b.name(b.select(is_done, first, last), size), size), (x, y, z))
        with crew.leader(), b.when(is_short & b.op(Op.NOT, is_done)):
            a[bottom, before] = crew.const(0)
        b.assign(end, b.select(is_short, first - 1, last))
        b.assign(stalls, b.select(is_short, 0, b.read(stalls) + 1))
        crew.sync()
    for i in crew.singly(Span.since(0, size)):
        is_first, is_second = _couples(crew, a, i), _couples(crew, a, i - 1)
        top = b.name(b.index(i, int32) - b.cast(is_second, int32), size)
        roots = _roots_at(a, top, b.clamped(top + 1, size))
        real = b.select(is_first | is_second, roots.real, a[i, i])
        crew.give(0, i, b.select(b.read(end) > 0, math.nan, real))
        crew.give(1, i, b.select(is_first, roots.imaginary, b.select(is_second, -roots.imaginary, 0)))
    if crew.routine.vectors:
        crew.give_matrix(2, a)
        crew.give_matrix(3, crew.memory["z"])


def _couples(crew: Crew, a: Any, k: Index) -> Reg:
    """Whether rows `k` and `k + 1` of a Schur form are one block. Either may lie outside it."""
    size = crew.routine.rows
    top = crew.b.clamped(index.maximum(k, 0), size)
    below = crew.where(k, crew.where(size - 2 - k, a[crew.b.clamped(top + 1, size), top], 0), 0)
    return crew.b.op(Op.NE, below, 0)


def _block_start(crew: Crew, end: Index, stalls: Reg) -> Reg:
    """The last row up to `end` whose element left of the diagonal is negligible, or 0."""
    b, a, (eps, tiny) = crew.b, crew.memory["a"], limits(crew.dtype)
    floor = b.select(stalls < PATIENCE, crew.const(tiny / eps), eps)
    first = b.variable("first", b.const(0, int32))
    for k in crew.steps(Span(1, end + 1, crew.routine.rows)):
        matters = _size(a[k, k - 1]) > b.op(Op.FMA, _size(a[k - 1, k - 1], a[k, k]), eps, floor)
        b.assign(first, b.select(matters, b.read(first), b.index(k, int32)))
    return b.read(first)


def _first_column(crew: Crew, top: Index, bottom: Index, before: Index, roots: Roots, stalls: Reg) -> Triple:
    """Of the product of the block less each shift, up to a factor. A block of under three rows gives any numbers."""
    b, a, size = crew.b, crew.memory["a"], crew.routine.rows
    second, third = b.clamped(top + 1, size), b.clamped(top + 2, size)
    is_stuck = b.op(Op.EQ, b.op(Op.REM, stalls, PATIENCE), PATIENCE - 1)
    nudge = _size(a[bottom, before], a[second, top])
    real = b.select(is_stuck, a[bottom, bottom] + nudge * 0.75, roots.real)
    imaginary, gap = b.select(is_stuck, nudge * 0.66, roots.imaginary), a[top, top] - real
    scale = _nonzero(_size(gap, imaginary, a[second, top]))
    below = a[second, top] / scale
    head = below * a[top, second] + gap * (gap / scale) + imaginary * (imaginary / scale)
    return head, below * (gap + (a[second, second] - real)), below * a[third, second]


def _chase(crew: Crew, span: Span, start: Triple) -> None:
    """Reflect three rows and columns at a time, from those that `start` gives to the end of the block."""
    b, a, size, zero = crew.b, crew.memory["a"], crew.routine.rows, crew.const(0)
    for k in crew.steps(span):
        lines, left = (k, k + 1, b.clamped(k + 2, size)), b.clamped(index.maximum(k - 1, 0), size)
        x, y, z = (crew.where(k - span.start - 1, a[i, left], own) for i, own in zip(lines, start, strict=True))
        z = crew.where(span.stop - k - 2, z, 0)
        scale, is_done = _nonzero(_size(x, y, z)), b.op(Op.EQ, _size(y, z), 0)
        x, y, z = x / scale, y / scale, z / scale
        image = b.select(is_done, x, -b.op(Op.COPYSIGN, b.op(Op.SQRT, x * x + y * y + z * z), x))
        reflection = b.select(is_done, 0, (image - x) / image), y / _nonzero(x - image), z / _nonzero(x - image)
        crew.sync()
        with crew.leader(), b.when(b.holds((k - span.start - 1,))):
            a[lines[2], left], a[k + 1, left], a[k, left] = zero, zero, image * scale
        for j in crew.singly(Span(k, size if crew.routine.vectors else span.stop + 1, size)):
            _reflect_three(a, [(i, j) for i in lines], reflection)
        crew.sync()
        for i in crew.rows(0 if crew.routine.vectors else span.start, size, index.minimum(k + 4, size)):
            _reflect_three(a, [(i, j) for j in lines], reflection)
        for i in crew.rows(0, size) if crew.routine.vectors else ():
            _reflect_three(crew.memory["z"], [(i, j) for j in lines], reflection)
        crew.sync()


def _reflect_three(a: Memory, places: list[tuple[Index, Index]], reflection: Triple) -> None:
    """At the matrix's edge the third place repeats the second, and so is stored before it."""
    (x, y, z), (tau, second, third) = (a[place] for place in places), reflection
    share = a.b.op(Op.FMA, z, third, a.b.op(Op.FMA, y, second, x)) * tau
    a[places[2]] = minus_product(z, share, third)
    a[places[1]] = minus_product(y, share, second)
    a[places[0]] = x - share


@dataclass(frozen=True)
class Complex:
    real: Reg
    imaginary: Reg

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imaginary - other.imaginary)

    def __mul__(self, other: Complex | Reg) -> Complex:
        if isinstance(other, Reg):
            return Complex(self.real * other, self.imaginary * other)
        x, y = self.real, self.imaginary
        return Complex(x * other.real - y * other.imaginary, x * other.imaginary + y * other.real)

    @property
    def size(self) -> Reg:
        return _size(self.real, self.imaginary)

    def reciprocal(self) -> Complex:
        x, y = self.real / self.size, self.imaginary / self.size
        divisor = (x * x + y * y) * self.size
        return Complex(x / divisor, -y / divisor)

    def where(self, condition: Reg | None, other: Complex) -> Complex:
        b = self.real.builder
        return Complex(b.select(condition, self.real, other.real), b.select(condition, self.imaginary, other.imaginary))


@dataclass(frozen=True)
class _SchurForm:
    """The first operand, indexed as a matrix."""

    crew: Crew

    def __getitem__(self, at: Any) -> Reg:
        return self.crew.items.read(self.crew.item, 0, at[::-1])


@template
def write_schur_vectors(crew: Crew) -> None:
    """Back substitution, a block of the form at a time. Each eigenvector is a row of the crew's matrices."""
    b, size, form = crew.b, crew.routine.rows, _SchurForm(crew)
    for part in crew.memory.values():
        for j, i in crew.grid(0, size, Span.since(0, size)):
            part[j, i] = crew.const(0)
    crew.sync()
    for step in crew.steps(Span.since(0, size)):
        bottom = size - 1 - step
        with b.when(b.op(Op.NOT, _couples(crew, form, bottom))):
            is_pair = _couples(crew, form, bottom - 1)
            top = b.name(b.index(bottom, int32) - b.cast(is_pair, int32), size)
            for j in crew.rows(top, size):
                _substitute_block(crew, j, top, bottom, is_pair)
        crew.sync()
    for position, part in enumerate(crew.memory.values()):
        crew.give_matrix(position, part)


def _substitute_block(crew: Crew, j: Index, top: Index, bottom: Index, is_pair: Reg) -> None:
    """Find one or two elements of eigenvector `j`. A divisor is kept from zero, and the vector from growing."""
    b, form, parts = crew.b, _SchurForm(crew), list(crew.memory.values())
    (eps, tiny), later = limits(crew.dtype), Span.since(bottom + 1, crew.routine.rows)
    zero, one = (Complex(crew.const(n), crew.const(0)) for n in (0, 1))
    sums = [[b.variable("sum", b.const(0, crew.dtype, b.width(j))) for _ in parts] for _ in (top, bottom)]
    for k in crew.steps(later):
        for i, totals in zip((top, bottom), sums, strict=True):
            for total, part in zip(totals, parts, strict=True):
                b.assign(total, minus_product(b.read(total), form[i, k], part[j, k]))
    value = Complex(*(crew.items.read(crew.item, n, [j]) for n in (1, 2)))
    first, last = (Complex(form[i, i], zero.real) - value for i in (top, bottom))
    above, below = (b.select(is_pair, x, 0) for x in (form[top, bottom], form[bottom, top]))
    shrink = b.select(is_pair, one.real / (first.size + last.size + _size(above, below) + tiny), 1)
    first, last, above, below = (first * shrink).where(is_pair, one), last * shrink, above * shrink, below * shrink
    upper, lower = (Complex(*map(b.read, totals)) for totals in sums)
    determinant = first * last - Complex(above * below, zero.real)
    least = compute(b, Op.MAX, (value.size * (2 * eps), crew.const(math.sqrt(tiny))), crew.dtype) * shrink
    inverse = Complex(least, zero.real).where(determinant.size < least, determinant).reciprocal() * shrink
    solved = [(upper * last - lower * above) * inverse, (lower * first - upper * below) * inverse]
    own = [zero - last, Complex(below, zero.real).where(is_pair, one)]
    is_past, is_reached = b.holds((j - bottom - 1,)), b.holds((j - top,))
    found = [x.where(is_past, y.where(is_reached, zero)) for x, y in zip(solved, own, strict=True)]
    growth = found[1].size + b.select(is_pair, found[0].size, 0)
    damping = b.select(growth > 2, one.real / growth, 1)
    for k in crew.steps(later):
        for part in parts:
            part[j, k] = part[j, k] * damping
    for i, x in zip((top, bottom), found, strict=True):  # a single row is stored twice, and the second counts
        parts[0][j, i], parts[1][j, i] = x.real * damping, x.imaginary * damping
