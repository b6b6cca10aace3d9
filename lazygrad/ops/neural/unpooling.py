"""Puts the results of max pooling back where they came from, among zeros."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from lazygrad.core import autocast, deferred_checks
from lazygrad.core.arguments import integers
from lazygrad.core.base import Tensor
from lazygrad.core.composite import composite
from lazygrad.graph import build, dtypes
from lazygrad.graph.value import Shape, Value
from lazygrad.ops.neural.common import Sizes, check_spatial, named, per_axis

__all__ = ["max_unpool1d", "max_unpool2d", "max_unpool3d"]


@composite
def _max_unpool(x: Value, indices: Value, *, space: Shape) -> Value:
    check_spatial(x, len(space))
    if indices.shape != x.shape or indices.dtype is not dtypes.int64:
        raise RuntimeError(f"indices must be int64 of shape {x.shape}, not {indices.dtype.name} of {indices.shape}")
    if min(space) < 0:
        raise ValueError(f"the result would have the negative size {space}")
    planes = x.shape[: -len(space)]
    coordinates = [*(build.positions(x.shape, axis) for axis in range(len(planes))), indices]
    zeros = build.full((*planes, math.prod(space)), 0, x.dtype)
    return build.reshape(build.scatter(zeros, coordinates, x), planes + space)


def _of_rank(rank: int) -> Callable[..., Tensor]:
    def max_unpool(
        input: Tensor,
        indices: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        output_size: Sequence[int] | None = None,
    ) -> Tensor:
        kernel = per_axis("kernel_size", kernel_size, rank)
        steps = kernel if stride is None else per_axis("stride", stride, rank)
        axes = zip(input.shape[-rank:], kernel, steps, per_axis("padding", padding, rank, least=0), strict=False)
        space = usual = tuple((extent - 1) * step + length - 2 * pad for extent, length, step, pad in axes)
        if output_size is not None:
            space = integers(output_size)[2 if len(output_size) == rank + 2 else 0 :]
            if len(space) != rank or any(abs(a - b) >= step for a, b, step in zip(space, usual, steps, strict=True)):
                raise ValueError(f"max_unpool: output_size {output_size} is not within a stride of {usual}")
        result = _max_unpool(*autocast.widened(input, on="cpu"), indices, space=space)
        message = "max_unpool: an index is outside the result"
        doubt = deferred_checks.check_range(indices, 0, math.prod(space), message, RuntimeError)
        return deferred_checks.depend(result, doubt)

    return named(max_unpool, f"max_unpool{rank}d")


max_unpool1d, max_unpool2d, max_unpool3d = map(_of_rank, (1, 2, 3))
