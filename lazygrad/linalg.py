"""The norms of `torch.linalg`."""

from __future__ import annotations

import math

from lazygrad.graph.dtypes import DType
from lazygrad.tensors.ops.arguments import axis, integers
from lazygrad.tensors.ops.keywords import common_keywords
from lazygrad.tensors.ops.reductions.norms import vector_norm
from lazygrad.tensors.ops.reductions.sums import Dims
from lazygrad.tensors.tensor import Tensor

__all__ = ["norm", "vector_norm"]


@common_keywords
def norm(
    input: Tensor,
    ord: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """A vector norm over one dimension, or a matrix norm over two."""
    if ord is None and dim is None:
        return vector_norm(input, 2, None, keepdim, dtype=dtype)
    dims = tuple(range(input.ndim)) if dim is None else integers(dim)
    if len(dims) == 1 and not isinstance(ord, str):
        return vector_norm(input, 2 if ord is None else ord, dims, keepdim, dtype=dtype)
    if len(dims) != 2:
        raise RuntimeError(f"linalg.norm: ord={ord!r} is not defined over {len(dims)} dimensions")
    if ord is None or ord == "fro":
        return vector_norm(input, 2, dims, keepdim, dtype=dtype)
    if ord in ("nuc", 2, -2):
        raise NotImplementedError(f"linalg.norm: ord={ord!r} of a matrix needs a singular value decomposition")
    if isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise RuntimeError(f"linalg.norm: ord={ord!r} is not a matrix norm")
    summed, compared = (axis(d, input.ndim) for d in (dims if abs(ord) == 1 else reversed(dims)))
    if summed == compared:
        raise RuntimeError(f"linalg.norm: dim {dims} names a dimension twice")
    totals = vector_norm(input, 1, summed, keepdim=True, dtype=dtype)
    if ord > 0 and not input.shape[compared]:
        return totals.sum(dims, keepdim)
    return totals.amax(dims, keepdim) if ord > 0 else totals.amin(dims, keepdim)
