"""Eigenvalues and eigenvectors of real matrices that need not be symmetric, as real and imaginary parts.

The matrix is balanced, reflected into Hessenberg's form, and brought by Francis's double shifts into the real Schur
form, which is triangular but for a 2 x 2 block for each conjugate pair.
"""

from __future__ import annotations

from dataclasses import dataclass

from lazygrad.graph import build
from lazygrad.graph import math as m
from lazygrad.graph.heavy import matmul
from lazygrad.graph.ops import Op
from lazygrad.graph.routines.base import ItemType, RoutineCall
from lazygrad.graph.routines.matrices import (
    MatrixRoutine,
    WorkArray,
    beside,
    by_columns,
    column_numbers,
    leading,
    padded,
    padded_size,
    row_numbers,
    split_columns,
    transposed,
)
from lazygrad.graph.routines.reflections import Reflections, reflected
from lazygrad.graph.routines.spectra import normalized
from lazygrad.graph.target import Target
from lazygrad.graph.value import Value, where


def eigensystem(a: Value, vectors: bool) -> list[Value]:
    """The parts of the eigenvalues, and then if asked for, those of eigenvectors of length one."""
    count, size, batch_axes = a.shape[-1], padded_size(a.shape[-1]), a.ndim - 2
    a, scale = normalized(padded(a, size, size))
    balanced, weights = Balancing(size, size)(by_columns(a), batch_axes=batch_axes)
    a, further = normalized(transposed(balanced))
    packed, tau = Hessenberg.of_padded(a)
    form = where(row_numbers(a) <= column_numbers(a) + 1, packed, 0)
    real, imaginary, *factors = Schur(size, size, vectors)(by_columns(form), batch_axes=batch_axes)
    values = [leading(x, count) * further * scale for x in (real, imaginary)]
    if not vectors:
        return values
    parts = SchurVectors(size, size)(factors[0], real, imaginary, batch_axes=batch_axes)
    basis = reflected(transposed(factors[1]), packed, tau, offset=1) * build.unsqueeze(weights, a.ndim - 1)
    x, y = (leading(part, count, count) for part in split_columns(matmul(basis, beside(*parts)), size))
    largest = build.reduce(abs(x) + abs(y), Op.MAX, [batch_axes], keepdim=True)
    x, y = x / largest, y / largest
    length = m.sqrt(build.reduce(x * x + y * y, Op.ADD, [batch_axes], keepdim=True))
    return [*values, x / length, y / length]


@dataclass(frozen=True)
class Balancing(MatrixRoutine):
    """`a * weights / weights[:, None]`, and those weights: powers of two that make each row as long as its column."""

    name = "balance"

    def arrays(self, target: Target) -> dict[str, WorkArray]:
        return {"weights": WorkArray(self.rows)} | super().arrays(target)

    def results(self, call: RoutineCall) -> list[ItemType]:
        dtype = call.operands[0].dtype
        return [ItemType(call.item_shape(0), dtype), ItemType((self.rows,), dtype)]


@dataclass(frozen=True)
class Hessenberg(Reflections):
    """`Q.mT @ a @ Q`, which is zero below the diagonal under the main one."""

    name = "hessenberg"


@dataclass(frozen=True)
class Schur(MatrixRoutine):
    """The parts of a Hessenberg matrix's eigenvalues, or NaN if they fail to converge. Its norm is near one.

    With `vectors` it also gives the Schur form, and the orthogonal matrix that leads to it.
    """

    vectors: bool

    name = "schur"

    def arrays(self, target: Target) -> dict[str, WorkArray]:
        return dict.fromkeys("az" if self.vectors else "a", WorkArray(self.rows, self.rows))

    def results(self, call: RoutineCall) -> list[ItemType]:
        shapes = [(self.rows,)] * 2 + [(self.rows, self.rows)] * 2 * self.vectors
        return [ItemType(shape, call.operands[0].dtype) for shape in shapes]


@dataclass(frozen=True)
class SchurVectors(MatrixRoutine):
    """The parts of a Schur form's eigenvectors, from it and those of its eigenvalues. They are not transposed."""

    name = "eigenvectors"
    rereads = (0, 1, 2)

    def arrays(self, target: Target) -> dict[str, WorkArray]:
        return dict.fromkeys(("real", "imaginary"), WorkArray(self.rows, self.rows))

    def results(self, call: RoutineCall) -> list[ItemType]:
        return [ItemType(call.item_shape(0), call.operands[0].dtype)] * 2
