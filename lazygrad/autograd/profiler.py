"""The profiler under PyTorch's older interface."""

from __future__ import annotations

from typing import Any

from lazygrad.profiler import profiles
from lazygrad.profiler.events import EventList, FunctionEvent
from lazygrad.profiler.profiles import ProfilerActivity
from lazygrad.profiler.ranges import record_function

__all__ = ["EventList", "FunctionEvent", "profile", "record_function"]


class profile(profiles.profile):
    """It records kernels on every device, so `use_cuda`, `use_device` and `use_kineto` add nothing."""

    def __init__(
        self,
        enabled: bool = True,
        *,
        use_cuda: bool = False,
        use_device: str | None = None,
        use_kineto: bool = False,
        use_cpu: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(activities=None if use_cpu else [ProfilerActivity.CUDA], **options)
        self.enabled = enabled

    def __enter__(self) -> Any:
        return super().__enter__() if self.enabled else None

    @property
    def function_events(self) -> EventList:
        return self.events()

    @property
    def self_cpu_time_total(self) -> float:
        return self.events().self_cpu_time_total

    def table(self, *args: Any, **kwargs: Any) -> str:
        return self.events().table(*args, **kwargs)

    def total_average(self) -> FunctionEvent:
        return self.events().total_average()

    def __str__(self) -> str:
        return self.table()
