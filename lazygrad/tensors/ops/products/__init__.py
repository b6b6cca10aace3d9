"""Products of vectors, matrices and tensors."""

from lazygrad.tensors.base import TensorBase
from lazygrad.tensors.ops.products import general, matrices
from lazygrad.tensors.ops.products.distances import cdist
from lazygrad.tensors.ops.products.einstein import einsum
from lazygrad.tensors.ops.products.general import addr, cross, inner, kron, outer, tensordot
from lazygrad.tensors.ops.products.matrices import addmm, addmv, baddbmm, bmm, dot, matmul, mm, mv
from lazygrad.tensors.writes import inplace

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
