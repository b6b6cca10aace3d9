"""Makes sparse tensors, converts between layouts, and shows their indices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazygrad.core import deferred_checks
from lazygrad.core.layout.layouts import layout, sparse_coo, sparse_csc, sparse_csr, strided
from lazygrad.graph import dtypes
from lazygrad.ops.creation import arange, as_tensor, zeros
from lazygrad.ops.reductions import searchsorted
from lazygrad.ops.shapes import stack
from lazygrad.sparse.tensor import SparseTensor, rule
from lazygrad.tensors.tensor import Tensor

_COMPRESSED_AXIS = {sparse_csr: 0, sparse_csc: 1}


def _made(
    places: Tensor, values: Tensor, size: Sequence[int] | None, is_ordered: bool, kind: layout, requires_grad: bool
) -> SparseTensor:
    if places.ndim != 2 or not values.ndim or places.shape[1] != len(values):
        raise RuntimeError(f"indices of shape {tuple(places.shape)} do not fit values of shape {tuple(values.shape)}")
    if size is None:
        size = [*((places.amax(1) + 1).tolist() if len(values) else [0] * len(places)), *values.shape[1:]]
    if tuple(size[len(places) :]) != values.shape[1:] or len(size) < len(places):
        raise RuntimeError(f"{len(places)} sparse dimensions and values of {tuple(values.shape)} are not {tuple(size)}")
    message = f"an index is outside the sparse tensor's size {tuple(size)}"
    doubts = [deferred_checks.check_range(x, 0, n, message, RuntimeError) for x, n in zip(places, size, strict=False)]
    # A view of the given values is no leaf, so the sparse tensor is none either.
    entries = values.detach().requires_grad_() if requires_grad and not values.requires_grad else values.view_as(values)
    return SparseTensor.of(deferred_checks.depend(places, *doubts), entries, size, is_ordered, kind)


def _values(given: Any, dtype: Any, device: Any) -> Tensor:
    return given.to(device or given.device, dtype) if isinstance(given, Tensor) else as_tensor(given, dtype, device)


def sparse_coo_tensor(
    indices: Any = None,
    values: Any = None,
    size: Sequence[int] | None = None,
    *,
    dtype: Any = None,
    device: Any = None,
    pin_memory: bool = False,
    requires_grad: bool = False,
    check_invariants: bool | None = None,
    is_coalesced: bool | None = None,
) -> Tensor:
    """A sparse tensor from a column of `indices` for each of the `values`. With a size alone it is empty."""
    if values is None:
        size = indices if size is None else size
        indices, values = zeros(len(size), 0, device=device), zeros(0, dtype=dtype, device=device)
    values = _values(values, dtype, device)
    return _made(
        _values(indices, dtypes.int64, values.device), values, size, bool(is_coalesced), sparse_coo, requires_grad
    )


def sparse_compressed_tensor(
    compressed_indices: Any,
    plain_indices: Any,
    values: Any,
    size: Sequence[int] | None = None,
    *,
    dtype: Any = None,
    layout: Any = None,
    device: Any = None,
    pin_memory: bool = False,
    requires_grad: bool = False,
    check_invariants: bool | None = None,
) -> Tensor:
    """A matrix in the layout `sparse_csr` or `sparse_csc`. Batches and blocks are not supported."""
    values = _values(values, dtype, device)
    starts, others = (_values(x, None, values.device) for x in (compressed_indices, plain_indices))
    if layout not in _COMPRESSED_AXIS or starts.ndim != 1:
        raise NotImplementedError("the compressed layouts are sparse_csr and sparse_csc, with no batch dimensions")
    order = slice(None, None, -1 if _COMPRESSED_AXIS[layout] else 1)
    if size is None:
        size = [*[len(starts) - 1, int(others.max()) + 1 if len(others) else 0][order], *values.shape[1:]]
    if len(starts) != size[_COMPRESSED_AXIS[layout]] + 1:
        raise RuntimeError(f"{len(starts)} compressed indices do not fit the size {tuple(size)}")
    lines = searchsorted(starts.long(), arange(len(others), device=values.device), right=True) - 1
    x = _made(stack([lines, others.long()][order]), values, size, True, layout, requires_grad)
    x._index_dtype = starts.dtype
    return x


def sparse_csr_tensor(crow_indices: Any, col_indices: Any, values: Any, size: Any = None, **options: Any) -> Tensor:
    options.setdefault("layout", sparse_csr)
    return sparse_compressed_tensor(crow_indices, col_indices, values, size, **options)


def sparse_csc_tensor(ccol_indices: Any, row_indices: Any, values: Any, size: Any = None, **options: Any) -> Tensor:
    options.setdefault("layout", sparse_csc)
    return sparse_compressed_tensor(ccol_indices, row_indices, values, size, **options)


@rule("t", "T")
def _t(x: SparseTensor) -> Tensor:
    if x.ndim > 2:
        raise RuntimeError(f"t() takes at most 2 dimensions, not {x.ndim}")
    return transposed(x, 0, -1)


@rule("transpose")
def transposed(x: SparseTensor, dim0: int, dim1: int) -> SparseTensor:
    order = list(range(x.ndim))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    if order == sorted(order):
        return x
    if order[(count := len(x._places)) :] != list(range(count, x.ndim)):
        raise NotImplementedError("transpose: only the sparse dimensions of a sparse tensor can be exchanged")
    kind = {sparse_csr: sparse_csc, sparse_csc: sparse_csr}.get(x.layout, sparse_coo)
    places, shape = stack([x._places[at] for at in order[:count]]), [x.shape[at] for at in order]
    result = x.of(places, x._entries.view_as(x._entries), shape, kind != sparse_coo, kind)
    result._index_dtype = x._index_dtype
    return result


@rule("to_sparse")
def in_layout(x: Any, sparse_dim: int | None = None, *, layout: Any = None, dense_dim: int | None = None) -> Any:
    """`x` in a sparse layout. For a dense one it reads the number of elements that are not zero."""
    kind = layout or sparse_coo
    if x.layout == kind:
        if sparse_dim not in (None, len(x._places)):
            raise RuntimeError(f"to_sparse: the tensor has {len(x._places)} sparse dimensions, not {sparse_dim}")
        return x
    if x.layout == strided:
        count = x.ndim - (dense_dim or 0) if sparse_dim is None else sparse_dim
        if not min(x.ndim, 1) <= count <= x.ndim:
            raise RuntimeError(f"to_sparse: sparse_dim must be from 1 to {x.ndim}, not {count}")
        is_kept = (x != 0).unsqueeze(-1).flatten(count).any(-1)
        places = is_kept.nonzero().T
        x = SparseTensor.of(places, x[tuple(places)] if count else x.expand(places.shape[1]), x.shape, True)
    if kind == sparse_coo:
        return x._coalesced()
    if kind not in _COMPRESSED_AXIS or len(x._places) != 2:
        raise NotImplementedError(f"{kind} is not supported with {len(x._places)} sparse dimensions")
    if kind == sparse_csc:
        return transposed(in_layout(transposed(x, 0, 1), layout=sparse_csr), 0, 1)
    x = x._coalesced()
    return x.of(x._places, x._entries, x.shape, True, kind)


@rule("to_dense")
def densified(x: SparseTensor, dtype: Any = None, *, masked_grad: bool | None = None) -> Tensor:
    if masked_grad is False and x._entries.requires_grad:
        raise NotImplementedError("to_dense: masked_grad=False is not supported")
    return x._added_to(x._entries.new_zeros(x.shape, dtype=dtype))


def _expect(x: SparseTensor, kind: layout, name: str) -> SparseTensor:
    if x.layout != kind:
        raise RuntimeError(f"{name} needs the layout {kind}, not {x.layout}")
    return x


def _checked_order(x: SparseTensor, name: str) -> SparseTensor:
    if not x._is_ordered:
        raise RuntimeError(f"Cannot get {name} on an uncoalesced tensor, please call .coalesce() first")
    return x


def _starts(x: SparseTensor) -> Tensor:
    at = _COMPRESSED_AXIS[x.layout]
    return searchsorted(x._places[at], arange(x.shape[at] + 1, device=x.device)).to(x._index_dtype or dtypes.int64)


def _others(x: SparseTensor) -> Tensor:
    return x._places[1 - _COMPRESSED_AXIS[x.layout]].to(x._index_dtype or dtypes.int64)


def _gradient(x: SparseTensor) -> Tensor | None:
    """A leaf's `grad`. Each entry of a repeated place has got the whole gradient of that place."""
    if not x._entries.is_leaf or (each := x._entries.grad) is None:
        return None
    if x._is_ordered:
        return x._with(each)
    total, repeats = x._with(each)._coalesced(), x._with(each.new_ones(each.shape))._coalesced()
    return total._with(total._entries / repeats._entries)


def _set_gradient(x: SparseTensor, gradient: None) -> None:
    if gradient is not None:
        raise NotImplementedError("the grad of a sparse tensor can only be set to None")
    x._entries.grad = None


def _require_grad(x: SparseTensor, requires_grad: bool = True) -> Tensor:
    if x._entries.requires_grad != requires_grad:
        x._entries = x._entries.detach().requires_grad_() if requires_grad else x._entries.requires_grad_(False)
    return x


def _shown(x: SparseTensor, *_: Any) -> str:
    parts = f"indices={x._places!r},\n       values={x._entries.detach()!r}"
    return f"tensor({parts},\n       size={tuple(x.shape)}, nnz={len(x._entries)}, layout={x.layout})"


def _rebuilt(places: Tensor, entries: Tensor, shape: tuple[int, ...], is_ordered: bool, name: str) -> Tensor:
    return SparseTensor.of(places, entries, shape, is_ordered, layout(name))


SparseTensor.rules.update(
    {
        "indices": lambda x: _checked_order(_expect(x, sparse_coo, "indices"), "indices")._places,
        "_indices": lambda x: _expect(x, sparse_coo, "_indices")._places,
        "values": lambda x: _checked_order(x, "values")._entries.view_as(x._entries),
        "_values": lambda x: x._entries.detach(),
        "_nnz": lambda x: len(x._entries),
        "crow_indices": lambda x: _starts(_expect(x, sparse_csr, "crow_indices")),
        "col_indices": lambda x: _others(_expect(x, sparse_csr, "col_indices")),
        "ccol_indices": lambda x: _starts(_expect(x, sparse_csc, "ccol_indices")),
        "row_indices": lambda x: _others(_expect(x, sparse_csc, "row_indices")),
        "coalesce": lambda x: _expect(x, sparse_coo, "coalesce")._coalesced(),
        "is_coalesced": lambda x: _expect(x, sparse_coo, "is_coalesced")._is_ordered,
        "sparse_dim": lambda x: len(x._places),
        "dense_dim": lambda x: x.ndim - len(x._places),
        "to_sparse_coo": in_layout,
        "to_sparse_csr": lambda x, dense_dim=None: in_layout(x, layout=sparse_csr, dense_dim=dense_dim),
        "to_sparse_csc": lambda x, dense_dim=None: in_layout(x, layout=sparse_csc, dense_dim=dense_dim),
        "requires_grad": lambda x: x._entries.requires_grad,
        "requires_grad_": _require_grad,
        "requires_grad.__set__": _require_grad,
        "is_leaf": lambda x: x._entries.is_leaf,
        "grad_fn": lambda x: x._entries.grad_fn,
        "grad": _gradient,
        "grad.__set__": _set_gradient,
        "data": lambda x: x._with(x._entries.data),
        "__deepcopy__": lambda x, memo: x._with(x._entries.detach().clone().requires_grad_(x._entries.requires_grad)),
        "__reduce_ex__": lambda x, _: (_rebuilt, (x._places, x._entries, (*x.shape,), x._is_ordered, x.layout.name)),
        **dict.fromkeys(["__repr__", "__str__", "__format__"], _shown),
    }
)
