"""Solving and decomposing matrices. `lazygrad.linalg` has them all; these are the older names at the top level."""

from lazygrad.tensors.ops.matrices import elimination, older, powers
from lazygrad.tensors.ops.matrices.elimination import det, logdet, slogdet
from lazygrad.tensors.ops.matrices.older import cholesky_solve, inverse, pinverse, qr, svd, triangular_solve
from lazygrad.tensors.ops.matrices.powers import matrix_exp, matrix_power

__all__ = [
    "cholesky_solve", "det", "inverse", "logdet", "matrix_exp", "matrix_power", "pinverse", "qr", "slogdet", "svd",
    "triangular_solve",
]  # fmt: skip


class MatricesMethods:
    det = elimination.det
    logdet = elimination.logdet
    slogdet = elimination.slogdet
    cholesky_solve = older.cholesky_solve
    inverse = older.inverse
    pinverse = older.pinverse
    qr = older.qr
    svd = older.svd
    triangular_solve = older.triangular_solve
    matrix_exp = powers.matrix_exp
    matrix_power = powers.matrix_power
