"""Solving and decomposing matrices. `lazygrad.linalg` has them all; these are the older names at the top level."""

from lazygrad.ops.matrices import older, powers, solve
from lazygrad.ops.matrices.older import cholesky_solve, inverse, pinverse, qr, svd, triangular_solve
from lazygrad.ops.matrices.powers import matrix_exp, matrix_power
from lazygrad.ops.matrices.solve import det, logdet, slogdet

__all__ = [
    "cholesky_solve", "det", "inverse", "logdet", "matrix_exp", "matrix_power", "pinverse", "qr", "slogdet", "svd",
    "triangular_solve",
]  # fmt: skip


class MatricesMethods:
    det = solve.det
    logdet = solve.logdet
    slogdet = solve.slogdet
    cholesky_solve = older.cholesky_solve
    inverse = older.inverse
    pinverse = older.pinverse
    qr = older.qr
    svd = older.svd
    triangular_solve = older.triangular_solve
    matrix_exp = powers.matrix_exp
    matrix_power = powers.matrix_power
