"""How closely the profiler's kernel times add up to a step's time on the device.

    python benchmarks/profiling.py cuda train_gpt [REPORT.html]

The step's own time comes from events around steps that run back to back, with no profiler.
"""

import json
import sys

from run import stepper
from workloads import WORKLOADS

import lazygrad
from lazygrad.profiler import profile

STEPS = 20


def milliseconds_a_step(step):
    start, end = (lazygrad.cuda.Event(enable_timing=True) for _ in range(2))
    step()  # the device works on this one while the first timed step is recorded
    start.record()
    for _ in range(STEPS):
        step()
    end.record()
    return start.elapsed_time(end) / STEPS


if __name__ == "__main__":
    device, name, *report = sys.argv[1:]
    step = stepper(lazygrad, "lazy", WORKLOADS[name](lazygrad, device))
    for _ in range(5):
        step()
    plain = milliseconds_a_step(step)
    with profile() as recorded:
        for _ in range(STEPS):
            step()
    totals = recorded.key_averages()
    kernels = totals.total_average().self_device_time_total / 1e3 / STEPS
    print(totals.table(row_limit=15), file=sys.stderr)
    print(
        json.dumps(
            {
                "name": name,
                "step_ms": round(plain, 3),
                "kernels_ms": round(kernels, 3),
                "ratio": round(kernels / plain, 3),
            }
        )
    )
    for path in report:
        with lazygrad.reporting(path):
            for _ in range(6):
                step()
