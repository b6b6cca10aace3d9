"""Where the time goes: kernels by the device's clock, and the compiler's work by the host's."""

from lazygrad.profiler.events import DeviceType, EventList, FunctionEvent
from lazygrad.profiler.profiles import ProfilerActivity, profile, supported_activities
from lazygrad.profiler.ranges import record_function
from lazygrad.profiler.schedules import ProfilerAction, schedule
from lazygrad.profiler.traces import tensorboard_trace_handler

__all__ = [
    "DeviceType",
    "EventList",
    "FunctionEvent",
    "ProfilerAction",
    "ProfilerActivity",
    "profile",
    "record_function",
    "schedule",
    "supported_activities",
    "tensorboard_trace_handler",
]
