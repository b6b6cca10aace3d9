"""The older spellings of `amp.autocast("cuda")` and `amp.GradScaler("cuda")`."""

from __future__ import annotations

from typing import Any

from lazygrad import amp
from lazygrad.graph import dtypes


class autocast(amp.autocast):
    def __init__(self, enabled: bool = True, dtype: dtypes.DType = dtypes.float16, cache_enabled: bool = True) -> None:
        super().__init__("cuda", dtype, enabled, cache_enabled)


class GradScaler(amp.GradScaler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("cuda", *args, **kwargs)
