"""Products of vectors, matrices and tensors."""

from lazygrad.core.aliasing.writes import inplace
from lazygrad.core.base import TensorBase
from lazygrad.ops.products import general, matrices
from lazygrad.ops.products.distances import cdist
from lazygrad.ops.products.einsum import einsum
from lazygrad.ops.products.general import addr, cross, inner, kron, outer, tensordot
from lazygrad.ops.products.matrices import addmm, addmv, baddbmm, bmm, dot, matmul, mm, mv

ger = outer

__all__ = [
    "addmm",
    "addmv",
    "addr",
    "baddbmm",
    "bmm",
    "cdist",
    "cross",
    "dot",
    "einsum",
    "ger",
    "inner",
    "kron",
    "matmul",
    "mm",
    "mv",
    "outer",
    "tensordot",
]


class ProductsMethods(TensorBase):
    matmul = matrices.matmul
    dot = matrices.dot
    mv = matrices.mv
    mm = matrices.mm
    bmm = matrices.bmm
    addmv = matrices.addmv
    addmv_ = inplace(matrices.addmv)
    addmm = matrices.addmm
    addmm_ = inplace(matrices.addmm)
    baddbmm = matrices.baddbmm
    baddbmm_ = inplace(matrices.baddbmm)
    inner = general.inner
    addr = general.addr
    addr_ = inplace(general.addr)
    outer = ger = general.outer
    kron = general.kron
    cross = general.cross
    __matmul__ = matrices.matmul_operator
