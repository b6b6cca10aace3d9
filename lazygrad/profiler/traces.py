"""Events as a trace in Chrome's JSON format, which Perfetto opens, or as the stacks of a flame graph."""

from __future__ import annotations

import gzip
import json
import os
import re
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from lazygrad.profiler.events import EventList, FunctionEvent

_HOST, _DEVICES = 1, 2  # the trace's two "processes"
_METRICS = ("self_cpu_time_total", "self_device_time_total", "self_cuda_time_total")


def write_trace(events: Sequence[FunctionEvent], path: str | os.PathLike[str], metadata: dict[str, Any]) -> None:
    trace = metadata | {"displayTimeUnit": "ms", "traceEvents": list(_entries(events))}
    data = json.dumps(trace).encode()
    Path(path).write_bytes(gzip.compress(data) if os.fspath(path).endswith(".gz") else data)


def _entries(events: Sequence[FunctionEvent]) -> Iterator[dict[str, Any]]:
    devices = dict.fromkeys(x.device for x in events if x.kind == "kernel")
    tracks = {name: number for number, name in enumerate(devices, 1)}
    for process, name in (_HOST, "host"), (_DEVICES, "kernels"):
        yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}}
    for name, track in tracks.items():
        yield {"ph": "M", "name": "thread_name", "pid": _DEVICES, "tid": track, "args": {"name": name}}
    for x in events:
        details = {"line": "".join(x.stack), "shapes": str(x.input_shapes or ""), "bytes": x.nbytes, "flops": x.flops}
        is_kernel = x.kind == "kernel"
        # Whole nanoseconds at both ends, or rounding could make neighbours overlap, and Perfetto would drop one.
        start, end = (round(t * 1e3) for t in x.time_range)
        yield {
            "ph": "X",
            "name": x.name,
            "cat": x.kind,
            "pid": _DEVICES if is_kernel else _HOST,
            "tid": tracks[x.device] if is_kernel else x.thread,
            "ts": start / 1e3,
            "dur": (end - start) / 1e3,
            "args": {name: value for name, value in details.items() if value} | x.details,
        }
        if "bytes_in_use" in x.details:
            in_use = {"bytes": x.details["bytes_in_use"]}
            yield {"ph": "C", "name": "memory in use", "pid": _DEVICES, "ts": start / 1e3, "args": in_use}


def write_stacks(events: EventList, path: str | os.PathLike[str], metric: str) -> None:
    if metric not in _METRICS:
        raise ValueError(f"export_stacks: the metric must be one of {', '.join(_METRICS)}, not {metric!r}")
    with open(path, "w", encoding="utf-8", errors="replace") as file:
        for x in events.key_averages(group_by_stack_n=1):
            if microseconds := round(getattr(x, metric)):
                print(";".join(re.sub(r"[;\s]", "_", part) for part in (*x.stack, x.name)), microseconds, file=file)


def tensorboard_trace_handler(
    dir_name: str | os.PathLike[str], worker_name: str | None = None, use_gzip: bool = False
) -> Callable[[Any], None]:
    """A function for `on_trace_ready` that writes each cycle's trace to a new file in the folder."""

    def save(profile: Any) -> None:
        Path(dir_name).mkdir(parents=True, exist_ok=True)
        stem = f"{worker_name or f'{socket.gethostname()}_{os.getpid()}'}.{time.time_ns()}"
        profile.export_chrome_trace(Path(dir_name, f"{stem}.pt.trace.json{'.gz' * use_gzip}"))

    return save
