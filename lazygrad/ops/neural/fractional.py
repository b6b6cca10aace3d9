"""Fractional max pooling, whose windows lie at pseudo-random steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from lazygrad.core.base import Tensor
from lazygrad.core.composite import composite
from lazygrad.graph import build, dtypes
from lazygrad.graph import math as m
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Value, where
from lazygrad.ops.neural.common import check_spatial, floating, named, per_axis
from lazygrad.ops.random import rand

__all__ = [
    "fractional_max_pool2d", "fractional_max_pool2d_with_indices", "fractional_max_pool3d",
    "fractional_max_pool3d_with_indices",
]  # fmt: skip


def _starts(sample: Value, extent: int, window: int, count: int) -> Value:
    """Where each window begins. The first is at the start, and the last at the end."""
    pitch, place = sample.dtype.convert((extent - window) / max(count - 1, 1)), build.iota(count)
    starts = (m.trunc((place + sample) * pitch) - m.trunc(sample * pitch)).to(dtypes.int64)
    return where(place.eq(count - 1), extent - window, starts)


@composite
def _fractional_max_pool(
    x: Value, samples: Value, *, window: tuple[int, ...], size: tuple[int, ...]
) -> tuple[Value, Value]:
    rank = len(size)
    check_spatial(x, rank)
    lead, space = x.shape[:-rank], x.shape[-rank:]
    if any(count + length - 1 > extent for count, length, extent in zip(size, window, space, strict=True)):
        raise RuntimeError(f"{size} windows of {window} do not fit in {space}")
    batch = lead[0] if len(lead) == 2 else 1
    if samples.ndim != 3 or samples.shape[0] < batch or samples.shape[1:] != (lead[-1], rank):
        raise RuntimeError(f"_random_samples must have shape {(batch, lead[-1], rank)}, not {samples.shape}")
    planes = math.prod(lead)
    samples = build.reshape(build.narrow(build.stop_gradient(floating(samples)), 0, 0, batch), (planes, rank))
    shape, offset = (planes, *size, *window), build.full((), 0, dtypes.int64)
    for at, extent in enumerate(space):
        sample = build.narrow(samples, 1, rank - 1 - at if rank == 2 else at, 1)
        starts = _starts(sample, extent, window[at], size[at])
        starts = build.reshape(starts, (planes, *build.replaced((1,) * 2 * rank, at, size[at])))
        offset = offset * extent + starts + build.positions(shape, 1 + rank + at)
    flat, taps = build.reshape(x, (planes, math.prod(space))), range(1 + rank, 1 + 2 * rank)
    patches = floating(build.gather(flat, [build.positions(shape, 0), offset]))
    first = where(patches.eq(build.reduce(patches, Op.MAX, taps, keepdim=True)), offset, math.prod(space))
    last_nan = build.reduce(where(m.isnan(patches), offset, -1), Op.MAX, taps)
    winner = where(last_nan < 0, build.reduce(first, Op.MIN, taps), last_nan)
    peaks = build.gather(flat, [build.positions(winner.shape, 0), winner])
    return build.reshape(peaks, (*lead, *size)), build.reshape(winner, (*lead, *size))


def _pool(rank: int, always_indices: bool) -> Callable[..., Any]:
    def pool(
        input: Tensor,
        kernel_size: Any,
        output_size: Any = None,
        output_ratio: Any = None,
        return_indices: bool = False,
        _random_samples: Tensor | None = None,
    ) -> Any:
        if output_size is None:
            ratios = output_ratio if isinstance(output_ratio, Sequence) else [output_ratio] * rank
            if output_ratio is None or len(ratios) != rank:
                raise ValueError(f"fractional max pooling needs an output_size, or {rank} of output_ratio")
            output_size = [int(extent * ratio) for extent, ratio in zip(input.shape[-rank:], ratios, strict=False)]
        if _random_samples is None:
            planes = (1, 1, *input.shape[:-rank])[-2:]
            _random_samples = rand(*planes, rank, dtype=input.dtype, device=input.device)
        window, size = per_axis("kernel_size", kernel_size, rank), per_axis("output_size", output_size, rank, 0)
        results = _fractional_max_pool(input, _random_samples, window=window, size=size)
        return results if return_indices or always_indices else results[0]

    return named(pool, f"fractional_max_pool{rank}d{'_with_indices' * always_indices}")


fractional_max_pool2d, fractional_max_pool2d_with_indices = _pool(2, False), _pool(2, True)
fractional_max_pool3d, fractional_max_pool3d_with_indices = _pool(3, False), _pool(3, True)
