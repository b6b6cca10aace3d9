"""Decorators that make an `autograd.Function` follow autocast."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from lazygrad.amp.autocast_mode import autocast, get_autocast_dtype, is_autocast_enabled
from lazygrad.graph import dtypes
from lazygrad.tensors.state import replace_tensors
from lazygrad.tensors.tensor import Tensor


def _cast(x: Tensor, device_type: str, dtype: dtypes.DType) -> Tensor:
    eligible = x.dtype.is_floating_point and x.dtype is not dtypes.float64 and x.device.type == device_type
    return x.to(dtype) if eligible else x


def custom_fwd(
    fwd: Callable[..., Any] | None = None, *, device_type: str, cast_inputs: dtypes.DType | None = None
) -> Callable[..., Any]:
    """With `cast_inputs`, a `forward` that is called under autocast gets that dtype, and runs without autocast."""
    if fwd is None:
        return functools.partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)

    @functools.wraps(fwd)
    def forward(ctx: Any, *args: Any) -> Any:
        enabled = is_autocast_enabled(device_type)
        if enabled and cast_inputs is not None:
            args, enabled = replace_tensors(lambda _, x: _cast(x, device_type, cast_inputs), args), False
        ctx._autocast = autocast(device_type, get_autocast_dtype(device_type), enabled)
        with ctx._autocast:
            return fwd(ctx, *args)

    return forward


def custom_bwd(bwd: Callable[..., Any] | None = None, *, device_type: str) -> Callable[..., Any]:
    """Runs `backward` in the autocast state that its `forward` had."""
    if bwd is None:
        return functools.partial(custom_bwd, device_type=device_type)

    @functools.wraps(bwd)
    def backward(ctx: Any, *gradients: Any) -> Any:
        with ctx._autocast:
            return bwd(ctx, *gradients)

    return backward
