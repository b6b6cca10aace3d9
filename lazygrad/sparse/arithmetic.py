"""Elementwise operations, sums and products of sparse tensors, as gathers and scatters of their entries."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from lazygrad.core.arguments import axes, axis
from lazygrad.core.base import mode
from lazygrad.core.layout.layouts import sparse_coo, sparse_csr
from lazygrad.core.typeinfo import result_type
from lazygrad.ops.creation import arange
from lazygrad.ops.reductions import searchsorted
from lazygrad.ops.shapes import cat, stack
from lazygrad.sparse.formats import densified, in_layout, transposed
from lazygrad.sparse.tensor import SparseTensor, rule
from lazygrad.tensors.tensor import Tensor

# These act on each entry, and so on a sum of entries.
_LINEAR = "bfloat16 clone cpu cuda detach double float half neg to type_as".split()  # noqa: SIM905
# These keep zeros, and need the entries of each place summed first.
_ZERO_PRESERVING = """
    abs asin atan bool ceil erf expm1 floor int isinf isnan log1p long relu round sign sin sinh sqrt square tan
    tanh trunc
""".split()  # noqa: SIM905


def _is_sparse(x: Any) -> bool:
    return isinstance(x, SparseTensor)


def _summed(x: SparseTensor) -> SparseTensor:
    return x if x._is_ordered else x._coalesced()


def _on_entries(name: str, prepare: Callable[[SparseTensor], SparseTensor]) -> Callable[..., Tensor]:
    def apply(x: SparseTensor, *args: Any, **kwargs: Any) -> Tensor:
        if not _is_sparse(x):  # as in `dense.to(sparse)`
            return getattr(x, name)(*(y._entries if _is_sparse(y) else y for y in args), **kwargs)
        x = prepare(x)
        entries = getattr(x._entries, name)(*(y._entries if _is_sparse(y) else y for y in args), **kwargs)
        return x if entries is x._entries else x._with(entries)

    return apply


SparseTensor.rules.update({name: _on_entries(name, lambda x: x) for name in _LINEAR})
SparseTensor.rules.update({name: _on_entries(name, _summed) for name in _ZERO_PRESERVING})


@rule("pow", "__pow__")
def _power(x: SparseTensor, exponent: Any) -> Tensor:
    if not (isinstance(exponent, int | float) and exponent > 0):
        raise NotImplementedError("pow: a sparse tensor takes only a positive number as its exponent")
    x = _summed(x)
    return x._with(x._entries**exponent)


def _check_same_shape(a: Tensor, b: Any) -> None:
    if getattr(b, "shape", None) != a.shape:
        raise RuntimeError(f"a sparse operand needs a tensor of its own shape beside it, which is {tuple(a.shape)}")


@rule("add")
def _add(a: Any, b: Any, *, alpha: Any = 1) -> Any:
    _check_same_shape(*((a, b) if _is_sparse(a) else (b, a)))
    dtype = result_type(*(x.new_empty(1) for x in (a, b)))
    if not (_is_sparse(a) and _is_sparse(b)):
        _check_untracked("add", a, b)
        return b._added_to(a.to(dtype), alpha) if _is_sparse(b) else a._added_to((b * alpha).to(dtype))
    if len(a._places) != len(b._places):
        raise RuntimeError(f"add: the operands have {len(a._places)} and {len(b._places)} sparse dimensions")
    _check_untracked("add", a, b)
    entries = cat([a._entries.to(dtype), b._entries.to(dtype) * alpha if alpha != 1 else b._entries.to(dtype)])
    total = a.of(cat([a._places, b._places], 1), entries, a.shape)
    if a.layout != sparse_coo:
        return in_layout(total, layout=a.layout)
    is_crowded = len(entries) > math.prod(a._sparse_shape)  # so that a running sum does not grow for ever
    return total._coalesced() if is_crowded or (a._is_ordered and b._is_ordered) else total


@rule("sub")
def _subtract(a: Any, b: Any, *, alpha: Any = 1) -> Tensor:
    return _add(a, b, alpha=-alpha)


@rule("mul")
def _multiply(a: Any, b: Any) -> SparseTensor:
    a, b = (a, b) if _is_sparse(a) else (b, a)
    if not getattr(b, "ndim", None):
        return a._with(a._entries * b)
    _check_untracked("mul", a, b)
    if not _is_sparse(b):
        return a._with(a._entries * a._picked_from(b))
    _check_same_shape(a, b)
    kind, a, b = a.layout, a._coalesced(), b._coalesced()
    theirs = cat([b._offsets(), b._places.new_full([1], -1)])
    at = searchsorted(theirs[:-1], a._offsets())
    shared = (theirs[at] == a._offsets()).nonzero()[:, 0]
    return in_layout(
        a.of(a._places[:, shared], a._entries[shared] * b._entries[at[shared]], a.shape, True), layout=kind
    )


@rule("div", "true_divide")
def _divide(a: Any, b: Any) -> SparseTensor:
    if _is_sparse(b) or getattr(b, "ndim", None):
        raise RuntimeError("div: a sparse tensor can only be divided by a number")
    return a._with(a._entries / b)


def _in_place(function: Callable[..., Any]) -> Callable[..., Tensor]:
    def write(x: Any, *args: Any, **kwargs: Any) -> Tensor:
        result = function(x, *args, **kwargs)
        if _is_sparse(x) != _is_sparse(result):
            raise RuntimeError("an operation in place cannot change a tensor between dense and sparse")
        if result.dtype.rank > x.dtype.rank:
            raise RuntimeError(f"result type {result.dtype.name} can't be cast to {x.dtype.name}")
        if not _is_sparse(x):
            return x.copy_(result)
        if result._places is not x._places:
            return x._become(result)
        x._entries.copy_(result._entries)  # which `values()` shares
        return x

    return write


@rule("zero_")
def _clear(x: SparseTensor) -> Tensor:
    return x._become(x.of(x._places[:, :0], x._entries[:0].detach(), x.shape))


for _name in ("add", "sub", "mul", "div", "neg"):
    SparseTensor.rules[f"{_name}_"] = _in_place(SparseTensor.rules[_name])


@rule("sparse_mask")
def masked(input: Tensor, mask: SparseTensor) -> Tensor:
    _check_same_shape(mask, input)
    return mask._with(mask._picked_from(densified(input) if isinstance(input, SparseTensor) else input))


def _check_untracked(name: str, *operands: Any) -> None:
    """PyTorch gives a sparse leaf of these operations a gradient at places where it has no entries."""
    if mode.grad and any(_is_sparse(x) and x._is_leaf_with_grad() for x in operands):
        raise NotImplementedError(
            f"{name} does not support a sparse leaf that requires grad. Use sparse.mm, or make it from values that do."
        )


def _check_product(a: Tensor, b: Tensor) -> None:
    if a.ndim != 2 or b.ndim != 2 or any(isinstance(x, SparseTensor) and len(x._places) != 2 for x in (a, b)):
        raise NotImplementedError(f"a sparse product takes matrices, not shapes {tuple(a.shape)} and {tuple(b.shape)}")
    if a.shape[1] != b.shape[0] or a.dtype is not b.dtype:
        raise RuntimeError(f"{a.dtype.name}{list(a.shape)} and {b.dtype.name}{list(b.shape)} cannot be multiplied")


def _sparse_product(a: SparseTensor, b: SparseTensor) -> Tensor:
    """Pairs each entry of `a` with those in the row of `b` that its column names, and sums by place."""
    b = b._coalesced()
    first, end = (searchsorted(b._places[0], a._places[1], right=right) for right in (False, True))
    counts = end - first
    left = arange(len(counts), device=a.device).repeat_interleave(counts)
    right = arange(len(left), device=a.device) + (end - counts.cumsum(0))[left]
    places = stack([a._places[0][left], b._places[1][right]])
    pairs = a.of(places, a._entries[left] * b._entries[right], (a.shape[0], b.shape[1]))
    return in_layout(pairs._coalesced(), layout=a.layout)


def mm(sparse: Any, dense: Any, reduce: str = "sum") -> Tensor:
    """A product in which either matrix or both are sparse. A sparse leaf gets a gradient only at its own places."""
    a, b = sparse, dense
    _check_product(a, b)
    if not _is_sparse(a):
        return mm(transposed(b, 0, 1), a.T).T.contiguous() if _is_sparse(b) else a @ b
    if _is_sparse(b):
        return _sparse_product(a, b)
    if reduce != "sum" and a.layout != sparse_csr:
        raise NotImplementedError(f"sparse.mm: reduce={reduce!r} needs the layout sparse_csr")
    rows, columns = a._places
    terms, zeros = a._entries[:, None] * b.index_select(0, columns), b.new_zeros(a.shape[0], b.shape[1])
    if reduce == "sum":
        return zeros.index_add(0, rows, terms)
    how = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    return zeros.scatter_reduce(0, rows[:, None].expand_as(terms), terms, how, include_self=False)


@rule("mm", "matmul", "mv")
def _matmul(a: Any, b: Any) -> Tensor:
    _check_untracked("matmul", a, b)
    if b.ndim == 1 and not _is_sparse(b):
        return mm(a, b[:, None])[:, 0]
    if a.ndim != 2 and not _is_sparse(a):
        return mm(a.reshape(-1, a.shape[-1]), b).reshape(*a.shape[:-1], b.shape[-1])
    return mm(a, b)


def addmm(mat: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    product = mm(mat1, mat2) * alpha
    return product if beta == 0 else product + mat * beta


@rule("addmm")
def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, **factors: Any) -> Tensor:
    _check_untracked("addmm", mat1, mat2)
    return addmm(input, mat1, mat2, **factors)


def sampled_addmm(input: Any, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """`beta * input + alpha * mat1 @ mat2`, at the places of `input` alone."""
    _check_product(mat1, mat2)
    if input.layout != sparse_csr or input.shape != (mat1.shape[0], mat2.shape[1]):
        raise RuntimeError("sampled_addmm: the input must have the layout sparse_csr, and the shape of the product")
    rows, columns = input._places
    products = (mat1.index_select(0, rows) * mat2.T.index_select(0, columns)).sum(1) * alpha
    return input._with(products if beta == 0 else products + input._entries * beta)


def sum(input: Any, dim: Any = None, dtype: Any = None) -> Tensor:
    """The sum over some dimensions. It is dense if no sparse one is left."""
    over, count = axes(dim, input.ndim), len(input._places)
    within = [at - count + 1 for at in over if at >= count]
    entries = input._entries.to(dtype or input.dtype)
    entries, kept = entries.sum(within) if within else entries, [at for at in range(count) if at not in over]
    if not kept:
        return entries.sum(0)
    shape = [extent for at, extent in enumerate(input.shape) if at not in over]
    return input.of(input._places[kept], entries, shape)._coalesced()


@rule("sum")
def _sum(x: SparseTensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    _check_untracked("sum", x)
    if keepdim or (dim is not None and (not x.is_sparse or set(axes(dim, x.ndim)) >= set(range(len(x._places))))):
        raise NotImplementedError("sum: this reduction of a sparse tensor is not supported. Try sparse.sum.")
    return sum(x, dim, dtype)


def log_softmax(input: Any, dim: int, *, dtype: Any = None) -> Tensor:
    """As the dense one, with minus infinity where there is no entry."""
    x, at = input._coalesced(), axis(dim, input.ndim)
    entries, count = x._entries.to(dtype or x.dtype), len(x._places)
    if at >= count:
        return x._with(entries.log_softmax(at - count + 1))
    others = x.of(x._places.index_fill(0, x._places.new_full([1], at), 0), entries, x.shape)
    lines, line = others._offsets().unique(return_inverse=True)
    zeros, index = entries.new_zeros(len(lines), *entries.shape[1:]), line.view(-1, *[1] * (entries.ndim - 1))
    entries = (
        entries - zeros.scatter_reduce(0, index.expand_as(entries), entries.detach(), "amax", include_self=False)[line]
    )
    return x._with(entries - zeros.index_add(0, line, entries.exp()).log()[line])


def softmax(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    logs: Any = log_softmax(input, dim, dtype=dtype)
    return logs._with(logs._entries.exp())
