"""Turns mixed precision on or off for a block of code, or for a function."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, Self

from lazygrad.core import kept_casts
from lazygrad.core.autocast import end_block, state
from lazygrad.core.device import runtime_type
from lazygrad.graph.dtypes import DType
from lazygrad.graph.registry import BY_DEVICE_TYPE


def is_autocast_available(device_type: str) -> bool:
    return device_type.partition(":")[0] in BY_DEVICE_TYPE


def _key(device_type: str) -> str:
    """The key of a device type in the autocast state. With no GPU, "cuda" must not turn it on for the CPU."""
    kind = runtime_type(device_type)
    return device_type if kind == "cpu" else kind


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    return _key(device_type) in state.dtypes


def get_autocast_dtype(device_type: str) -> DType:
    return state.chosen.get(_key(device_type)) or BY_DEVICE_TYPE[device_type].autocast_dtype


def is_autocast_cache_enabled() -> bool:
    return state.caches


def clear_autocast_cache() -> None:
    """Free the kept casts of parameters, and let later casts in this block see what has been written to them."""
    state.first_values.clear()
    kept_casts.copies.clear()


class autocast:
    """Inside it, products and convolutions on that type of device run in `dtype`, and accumulate in float32.

    Unless `cache_enabled` is False, they see a parameter as it was at its first cast in the outermost block.
    With gradients off, a cast that several blocks use is kept until its parameter changes.
    """

    def __init__(
        self, device_type: str, dtype: DType | None = None, enabled: bool = True, cache_enabled: bool | None = None
    ) -> None:
        if not isinstance(device_type, str):
            raise ValueError(f"autocast: device_type must be a string, not {type(device_type).__name__}")
        if not is_autocast_available(device_type):
            available = ", ".join(sorted(BY_DEVICE_TYPE))
            raise RuntimeError(f"autocast: unknown device type '{device_type}'. Available: {available}.")
        self.device = device_type.partition(":")[0]
        self.fast_dtype = dtype or get_autocast_dtype(self.device)
        self._enabled = enabled and self.fast_dtype.is_half
        if enabled and not self._enabled:
            warnings.warn(f"autocast is disabled: it takes float16 or bfloat16, not {dtype}", stacklevel=2)
        self._cache_enabled = state.caches if cache_enabled is None else cache_enabled
        self._outer: list[tuple[dict[str, DType], dict[str, DType], bool]] = []

    def __enter__(self) -> Self:
        self._outer.append((state.dtypes, state.chosen, state.caches))
        key = _key(self.device)
        others = {device: dtype for device, dtype in state.dtypes.items() if device != key}
        state.dtypes = others | {key: self.fast_dtype} if self._enabled else others
        state.chosen, state.caches = state.chosen | {key: self.fast_dtype}, self._cache_enabled
        return self

    def __exit__(self, *_: object) -> None:
        state.dtypes, state.chosen, state.caches = self._outer.pop()
        if not state.chosen:
            end_block()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def decorated(*args: Any, **kwargs: Any) -> Any:
            # A new context for each call, since threads may share the function.
            with autocast(self.device, self.fast_dtype, self._enabled, self._cache_enabled):
                return function(*args, **kwargs)

        return decorated
