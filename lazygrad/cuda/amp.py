"""The older spellings of `amp`'s names, with "cuda" as their device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lazygrad import amp
from lazygrad.graph import dtypes


class autocast(amp.autocast):
    def __init__(self, enabled: bool = True, dtype: dtypes.DType = dtypes.float16, cache_enabled: bool = True) -> None:
        super().__init__("cuda", dtype, enabled, cache_enabled)


class GradScaler(amp.GradScaler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("cuda", *args, **kwargs)


def custom_fwd(fwd: Callable[..., Any] | None = None, *, cast_inputs: dtypes.DType | None = None) -> Callable[..., Any]:
    return amp.custom_fwd(fwd, device_type="cuda", cast_inputs=cast_inputs)


def custom_bwd(bwd: Callable[..., Any]) -> Callable[..., Any]:
    return amp.custom_bwd(bwd, device_type="cuda")
