"""Events as a trace in Chrome's JSON format, which Perfetto opens."""

from __future__ import annotations

import gzip
import json
import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from lazygrad.profiler.events import FunctionEvent

_HOST, _DEVICES = 1, 2  # the trace's two "processes"


def write_trace(events: Sequence[FunctionEvent], path: str | os.PathLike[str], with_memory: bool) -> None:
    trace = {"displayTimeUnit": "ms", "traceEvents": list(_entries(events, with_memory))}
    data = json.dumps(trace).encode()
    Path(path).write_bytes(gzip.compress(data) if os.fspath(path).endswith(".gz") else data)


def _entries(events: Sequence[FunctionEvent], with_memory: bool) -> Iterator[dict[str, Any]]:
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
        start, end = (round(t * 1e3) for t in (x.start, x.start + (x.device_time if is_kernel else x.cpu_time)))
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
        if with_memory and x.kind == "launch":
            in_use = {"bytes": x.details["bytes_in_use"]}
            yield {"ph": "C", "name": "memory in use", "pid": _DEVICES, "ts": start / 1e3, "args": in_use}


def tensorboard_trace_handler(
    dir_name: str | os.PathLike[str], worker_name: str | None = None, use_gzip: bool = False
) -> Callable[[Any], None]:
    """For `on_trace_ready`: each cycle's trace goes to a new file in the folder."""

    def save(profile: Any) -> None:
        Path(dir_name).mkdir(parents=True, exist_ok=True)
        stem = f"{worker_name or f'{socket.gethostname()}_{os.getpid()}'}.{time.time_ns()}"
        profile.export_chrome_trace(Path(dir_name, f"{stem}.pt.trace.json{'.gz' * use_gzip}"))

    return save
