"""Products of vectors, matrices and batches of matrices."""

from __future__ import annotations

from typing import Any

from lazygrad.core.autocast import narrowed, promoted
from lazygrad.core.base import Tensor, TensorBase
from lazygrad.core.composite import Composite, allowing_writes_to_batches
from lazygrad.core.overriding.entries import foreign_operand
from lazygrad.core.unknown_layouts import unknown_gradient_strides
from lazygrad.engine.record.traced_op import Role
from lazygrad.graph.value import Value, constant, where
from lazygrad.ops.attention.matcher import Product
from lazygrad.ops.exports import with_inplace
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.products.contraction import Term, check_dtypes, contract

__all__ = ["addbmm", "addmm", "addmv", "baddbmm", "bmm", "dot", "matmul", "mm", "mv", "vdot", "_MatricesMethods"]


def _wide_matmul(a: Value, b: Value) -> Value:
    check_dtypes(a, b)
    if not a.ndim or not b.ndim:
        raise RuntimeError(f"both operands need at least 1 dimension, but got shapes {a.shape} and {b.shape}")
    depth = b.shape[-min(b.ndim, 2)]
    if a.shape[-1] != depth:
        raise RuntimeError(f"shapes {a.shape} and {b.shape} do not fit: {a.shape[-1]} != {depth}")
    for left, right in zip(a.shape[-3::-1], b.shape[-3::-1], strict=False):
        if left != right and 1 not in (left, right):
            raise RuntimeError(f"shapes {a.shape} and {b.shape} do not fit: {left} != {right}")
    rows, columns = ["row"] if a.ndim > 1 else [], ["column"] if b.ndim > 1 else []
    first = Term(a, [*range(2 - a.ndim, 0), *rows, "depth"])
    second = Term(b, [*range(2 - b.ndim, 0), "depth", *columns])
    return contract(first, second, [*range(2 - max(a.ndim, b.ndim), 0), *rows, *columns])


@allowing_writes_to_batches
@Product
def _matmul(a: Value, b: Value) -> Value:
    return _wide_matmul(a, b).to(a.dtype)


def _with_base(y: Tensor, a: Tensor, b: TensorBase) -> Tensor:
    """`y`, which is `a @ b` for a batch `b`.

    For one matrix `a` that requires grad, PyTorch computes the transpose, and copies that only if it has to.
    """
    is_matrix = a.ndim == 2 or (a.ndim == b.ndim == 3 and a.shape[0] == 1 != b.shape[0])
    if is_matrix and (1 in y.shape[-2:] or 0 in y.shape):
        y._base_of = lambda x: x.mT
    return y


@common_keywords
def matmul(input: Tensor, other: Tensor) -> Tensor:
    y = _matmul(*narrowed(input, other))
    return _with_base(y, input, other) if len(other._spec.shape) > 2 and input._wants_gradient else y


def matmul_operator(self: Tensor, other: Any) -> Tensor:
    if isinstance(other, TensorBase):
        y = _matmul(*narrowed(self, other))
        return _with_base(y, self, other) if len(other._spec.shape) > 2 and self._wants_gradient else y
    return foreign_operand(matmul_operator, self, other)


def _of_ranks(a: Value, b: Value, ranks: tuple[int, int]) -> Value:
    """The product of operands that have just these numbers of dimensions, and do not broadcast."""
    if (a.ndim, b.ndim) != ranks:
        raise RuntimeError(f"expected {ranks[0]} and {ranks[1]} dimensions, but got shapes {a.shape} and {b.shape}")
    if a.shape[:-2] != b.shape[:-2]:
        raise RuntimeError(f"shapes {a.shape} and {b.shape} do not fit: {a.shape[0]} != {b.shape[0]}")
    return _wide_matmul(a, b)


def _plain(name: str, ranks: tuple[int, int]) -> Composite:
    return Product(lambda a, b: _of_ranks(a, b, ranks).to(a.dtype), name)


_dot, _mv, _mm, _bmm = _plain("dot", (1, 1)), _plain("mv", (2, 1)), _plain("mm", (2, 2)), _plain("bmm", (3, 3))


@common_keywords
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    return _dot(*promoted(input, tensor))


@common_keywords
def vdot(input: Tensor, other: Tensor) -> Tensor:
    """As `dot`, with the conjugate of the first vector."""
    return dot(input.conj(), other)


@common_keywords
def mv(input: Tensor, vec: Tensor) -> Tensor:
    return _mv(*narrowed(input, vec, on="gpu"))


@common_keywords
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    return _mm(*narrowed(input, mat2))


@common_keywords
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    return _bmm(*narrowed(input, mat2))


def _blas_takes(a: Value, b: Value) -> bool:
    """Whether PyTorch leaves this product to BLAS. Its own loops take half precision and small batched matrices."""
    return not a.dtype.is_half and (a.ndim < 3 or a.shape[1] * a.shape[2] * b.shape[2] >= 400)


def _accumulating(name: str, ranks: tuple[int, int]) -> Composite:
    def formula(x: Value, a: Value, b: Value, beta: Value | None, alpha: Value | None, idle: bool = False) -> Value:
        check_dtypes(x, a, b)
        product = _of_ranks(a, b, ranks)
        start = x.wide().broadcast_to(product.shape)
        if alpha is not None:
            product = product * alpha.to(product.dtype)
        if idle and _blas_takes(a, b):  # which skips the product, and so its NaNs
            product = where(constant(True), 0, product)
        if beta is not None:
            start = where(beta.eq(0), 0, start * beta.to(start.dtype))  # a beta of 0 hides NaNs
        return (product + start).to(x.dtype)

    return Composite(formula, name)


_addmv, _addmm = _accumulating("addmv", (2, 1)), _accumulating("addmm", (2, 2))
_baddbmm = _accumulating("baddbmm", (3, 3))
_addmm.role = _baddbmm.role = Role.PRODUCT


def _accumulated(operation: Composite, operands: tuple[Tensor, ...], beta: float, alpha: float) -> Tensor:
    if not isinstance(alpha, TensorBase) and alpha == 0:
        return operation(*operands, _factor(beta), alpha, idle=True)
    return operation(*operands, _factor(beta), _factor(alpha))


def _factor(number: float) -> float | None:
    """`alpha` or `beta` as an operand, or None for the default of 1, which needs no multiplication."""
    return None if type(number) is int and number == 1 else number


@common_keywords
def addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _accumulated(_addmv, narrowed(input, mat, vec, on="gpu"), beta, alpha)


@common_keywords
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _accumulated(_addmm, narrowed(input, mat1, mat2), beta, alpha)


@common_keywords
def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return _accumulated(_baddbmm, narrowed(input, batch1, batch2), beta, alpha)


@common_keywords
def addbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """One `addmm`, whose sums run over the batch too."""
    if (batch1.ndim, batch2.ndim) != (3, 3) or batch1.shape[::2] != batch2.shape[:2]:
        raise RuntimeError(f"addbmm: shapes {tuple(batch1.shape)} and {tuple(batch2.shape)} cannot be multiplied")
    return addmm(input, *_as_matrices(batch1, batch2), beta=beta, alpha=alpha)


@unknown_gradient_strides
def _as_matrices(batch1: Tensor, batch2: Tensor) -> tuple[Tensor, Tensor]:
    return batch1.transpose(0, 1).flatten(1), batch2.flatten(0, 1)


def _reflected_matmul(self: Tensor, other: Any) -> Tensor:
    return matmul(other, self) if isinstance(other, TensorBase) else NotImplemented  # type: ignore[arg-type]


class _MatricesMethods:
    addbmm, addbmm_ = with_inplace(addbmm)
    __rmatmul__ = _reflected_matmul
    matmul = matmul
    dot = dot
    vdot = vdot
    mv = mv
    mm = mm
    bmm = bmm
    addmv, addmv_ = with_inplace(addmv)
    addmm, addmm_ = with_inplace(addmm)
    baddbmm, baddbmm_ = with_inplace(baddbmm)
    __matmul__ = matmul_operator
