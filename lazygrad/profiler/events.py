"""What a profile holds: events, their totals by name, and the table of those."""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from lazygrad.runtime.memory import format_bytes


class DeviceType(enum.Enum):
    CPU = 0
    CUDA = 1  # or any other GPU


class Interval(NamedTuple):
    start: float
    end: float

    def elapsed_us(self) -> float:
        return self.end - self.start


@dataclass
class FunctionEvent:
    """One event of a profile, or the total of several. Times are in microseconds.

    `kind` is "kernel", "range", "launch", "copy", "cache_miss", "compile" or "load".
    A kernel on the CPU has both a CPU time and a device time. A range has the device time of the kernels that its
    calls became, whenever those ran.
    """

    name: str
    kind: str
    start: float  # since the profile began
    thread: int
    count: int = 1
    cpu_time_total: float = 0
    self_cpu_time_total: float = 0
    device_time_total: float = 0
    self_device_time_total: float = 0
    flops: int = 0
    nbytes: int = 0  # that a kernel must move, or that a copy did
    cpu_memory_usage: int = 0  # the bytes of the results and temporaries that a kernel is the first to write
    self_cpu_memory_usage: int = 0
    device_memory_usage: int = 0  # likewise on a GPU
    self_device_memory_usage: int = 0
    device: str = "cpu"
    input_shapes: list[list[int]] = field(default_factory=list)  # of a kernel's main call
    stack: list[str] = field(default_factory=list)  # the line of that call
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def key(self) -> str:
        return self.name

    @property
    def time_range(self) -> Interval:
        return Interval(self.start, self.start + (self.device_time if self.kind == "kernel" else self.cpu_time))

    @property
    def device_type(self) -> DeviceType:
        return DeviceType.CPU if self.device == "cpu" else DeviceType.CUDA

    @property
    def cpu_time(self) -> float:
        return self.cpu_time_total / max(self.count, 1)

    @property
    def device_time(self) -> float:
        return self.device_time_total / max(self.count, 1)

    @property
    def self_cuda_time_total(self) -> float:
        return self.self_device_time_total

    @property
    def cuda_time_total(self) -> float:
        return self.device_time_total

    cuda_time = device_time


_TIMES = ("cpu_time_total", "self_cpu_time_total", "device_time_total", "self_device_time_total")
_BYTES = ("cpu_memory_usage", "self_cpu_memory_usage", "device_memory_usage", "self_device_memory_usage")
_SUMMED = ("count", "flops", "nbytes", *_TIMES, *_BYTES)
_SORTABLE = (*_SUMMED, "cpu_time", "device_time")
_UNITS = {"s": 1e6, "ms": 1e3, "us": 1}


def _sum(events: list[FunctionEvent], first: FunctionEvent) -> FunctionEvent:
    totals: dict[str, Any] = {name: sum(getattr(x, name) for x in events) for name in _SUMMED}
    return replace(first, details={}, **totals)


class EventList(list[FunctionEvent]):
    _shows: tuple[str, ...] = ()  # the columns that it was grouped by

    def key_averages(self, group_by_input_shape: bool = False, group_by_stack_n: int = 0) -> EventList:
        """One event for each name, with the totals of all that have it."""
        groups: dict[Any, list[FunctionEvent]] = {}
        for x in self:
            x = replace(
                x,
                name=re.sub(r"^ProfilerStep#\d+$", "ProfilerStep*", x.name),
                input_shapes=x.input_shapes if group_by_input_shape else [],
                stack=x.stack[:group_by_stack_n],
            )
            groups.setdefault((x.kind, x.name, x.device, str(x.input_shapes), *x.stack), []).append(x)
        totals = EventList(_sum(events, events[0]) for events in groups.values())
        totals._shows = ("Input shapes",) * bool(group_by_input_shape) + ("Line",) * bool(group_by_stack_n)
        return totals

    def total_average(self) -> FunctionEvent:
        return _sum(self, FunctionEvent("Total", "total", 0, 0))

    @property
    def self_cpu_time_total(self) -> float:
        return self.total_average().self_cpu_time_total

    def table(
        self,
        sort_by: str | None = None,
        row_limit: int = 100,
        max_src_column_width: int = 75,
        max_name_column_width: int = 55,
        max_shapes_column_width: int = 80,
        header: str | None = None,
        top_level_events_only: bool = False,
        time_unit: str | None = None,
    ) -> str:
        """The events as text, greatest first, by default in device time. A `row_limit` of -1 shows all."""
        if top_level_events_only:
            raise NotImplementedError("table: top_level_events_only=True is not supported")
        if time_unit not in (None, *_UNITS):
            raise ValueError(f"table: the time_unit must be one of {', '.join(_UNITS)}, not {time_unit!r}")
        order = (sort_by or "device_time_total").replace("cuda", "device")
        if order not in _SORTABLE:
            raise ValueError(f"table: cannot sort by {sort_by!r}. Use one of {', '.join(_SORTABLE)}.")
        events = sorted(self, key=lambda x: (getattr(x, order), x.cpu_time_total), reverse=True)
        total = self.total_average()
        time = functools.partial(_time, unit=time_unit)
        columns = _columns(total, time)
        words: dict[str, Callable[[FunctionEvent], str]] = {
            "Name": lambda x: _fitted(x.name, max_name_column_width),
            "Input shapes": lambda x: _fitted(str(x.input_shapes or ""), max_shapes_column_width),
            "Line": lambda x: _fitted("".join(x.stack)[::-1], max_src_column_width)[::-1],
        }
        columns = {"Name": words["Name"], **columns, **{name: words[name] for name in self._shows}}
        shown = events if row_limit < 0 else events[:row_limit]
        lines = _aligned([list(columns), *([cell(x) for cell in columns.values()] for x in shown)], words)
        lines += ["", f"Self CPU time total: {time(total.self_cpu_time_total) or 0}"]
        lines.append(f"Self device time total: {time(total.self_device_time_total) or 0}")
        if not any(x.kind == "launch" for x in self) and not total.self_device_time_total:
            lines.append("No kernel ran. Work whose result the program drops is never computed.")
        return "\n".join([header, *lines] if header else lines)

    def __str__(self) -> str:
        return self.table()


def _columns(total: FunctionEvent, time: Callable[[float], str]) -> dict[str, Callable[[FunctionEvent], str]]:
    whole = total.self_device_time_total

    def rate(amount: int, x: FunctionEvent, unit: float) -> str:
        return f"{amount / x.device_time_total / unit:,.1f}" if amount and x.device_time_total else ""

    def memory(x: FunctionEvent) -> str:
        return format_bytes(nbytes) if (nbytes := x.cpu_memory_usage + x.device_memory_usage) else ""

    return {
        "Kind": lambda x: x.kind,
        "Calls": lambda x: str(x.count),
        "Self CPU": lambda x: time(x.self_cpu_time_total),
        "CPU total": lambda x: time(x.cpu_time_total),
        "Device total": lambda x: time(x.device_time_total),
        "Device %": lambda x: f"{x.device_time_total / whole:.1%}" if x.device_time_total and whole else "",
        "Device avg": lambda x: time(x.device_time),
        "GB/s": lambda x: rate(x.nbytes, x, 1e3),
        "GFLOP/s": lambda x: rate(x.flops, x, 1e3),
        **({"Memory": memory} if memory(total) else {}),
    }


def _time(microseconds: float, unit: str | None) -> str:
    unit = unit or next((name for name, scale in _UNITS.items() if microseconds >= scale), "us")
    return f"{microseconds / _UNITS[unit]:.3f}{unit}" if microseconds else ""


def _fitted(text: str, width: int | None) -> str:
    """The text cut to a width, without control characters, which a terminal would obey."""
    text = "".join(x if x.isprintable() else "?" for x in text)
    return text if width is None or len(text) <= width else f"{text[: max(width - 3, 0)]}..."


def _aligned(rows: list[list[str]], to_the_left: dict[str, Any]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    pads = [str.ljust if name in to_the_left or name == "Kind" else str.rjust for name in rows[0]]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return ["  ".join(pad(x, n) for pad, x, n in zip(pads, row, widths, strict=True)).rstrip() for row in rows]
