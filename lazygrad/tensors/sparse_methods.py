"""The methods of `Tensor` that are about sparse layouts. `lazygrad/sparse/` has their rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lazygrad.core.base import TensorBase


def _by_rule(name: str, takes_dense: bool = False) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._entries is None and not takes_dense:
            raise RuntimeError(f"{name} needs a sparse tensor, but the layout is {self.layout}")
        return TensorBase.sparse_type.rules[name](self, *args, **kwargs)

    method.__name__ = method.__qualname__ = name
    return method


class Sparsifying(TensorBase):
    is_sparse_csr = False

    to_sparse, to_sparse_coo = _by_rule("to_sparse", True), _by_rule("to_sparse_coo", True)
    to_sparse_csr, to_sparse_csc = _by_rule("to_sparse_csr", True), _by_rule("to_sparse_csc", True)
    sparse_mask = _by_rule("sparse_mask", True)
    coalesce, is_coalesced = _by_rule("coalesce"), _by_rule("is_coalesced")
    indices, values = _by_rule("indices"), _by_rule("values")
    crow_indices, col_indices = _by_rule("crow_indices"), _by_rule("col_indices")
    ccol_indices, row_indices = _by_rule("ccol_indices"), _by_rule("row_indices")
    _indices, _values, _nnz = _by_rule("_indices"), _by_rule("_values"), _by_rule("_nnz")

    def sparse_dim(self) -> int:
        return 0

    def dense_dim(self) -> int:
        return self.ndim
