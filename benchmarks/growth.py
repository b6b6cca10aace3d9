"""How the host's work grows with a program's length: growth.py [PROGRAM ...] [--modes ...] [--calls 10000 100000]

It prints microseconds of CPU time, and kilobytes of peak memory, for each call of the forward pass. So the rows of one
program should look alike.

In the mode `cut` the engine runs pending work when it likes. In `whole` and `jit` the program is one graph.
"""

import argparse
import contextlib
import gc
import multiprocessing
import resource
import time
from collections import Counter

import lazygrad as torch
from lazygrad.engine import recorder
from lazygrad.engine.flush import segments
from lazygrad.engine.flush.executor import Executor
from lazygrad.engine.flush.gather import FlushCache
from lazygrad.engine.plans import plan
from lazygrad.engine.plans.bound import BoundPlan
from lazygrad.engine.plans.cache import PlanCache
from lazygrad.runtime.compiler import Compiler

PHASES = "record", "backward", "gather", "assemble", "schedule", "print", "generate", "compile", "bind", "run", "free"
MODES = "cut", "whole", "jit"
WIDTH = 16
PROGRAMS = {}


def program(function):
    """From a square matrix and a number of calls, to a tensor."""
    PROGRAMS[function.__name__] = function
    return function


@program
def chain(x, calls):
    for _ in range(calls // 2):
        x = (x * 1.25).tanh()
    return x


@program
def fan(x, calls):
    """Many readers of one tensor, whose results are all alive at once."""
    return sum([x * (n / calls) for n in range(calls // 2)])


@program
def views(x, calls):
    for _ in range(calls // 4):
        x = x.unsqueeze(0).transpose(1, 2)[0].view(WIDTH, WIDTH)
    return x


@program
def peel(x, calls):
    """A chain of views, each of which is read."""
    total, rest = x[0], x.repeat(calls // (3 * WIDTH) + 1, 1)
    for _ in range(calls // 3):
        total, rest = total + rest[0].detach(), rest[1:]
    return total


@program
def writes(x, calls):
    y = x.clone()
    for n in range(calls // 3):
        y[n % WIDTH] = y[(n + 1) % WIDTH] * 0.5
    return y


@program
def rnn(x, calls):
    state = x
    for _ in range(calls // 3):
        state = (state @ x + x).tanh()
    return state


@program
def stack(x, calls):
    return torch.stack([x * (n / calls) for n in range(calls)])


@program
def cat(x, calls):
    """Of the pieces of one tensor."""
    return torch.cat(x.repeat(calls // WIDTH, 1).split(1)[::-1])


class Clock:
    """The time of an inner phase does not count for the outer one."""

    def __init__(self):
        self.seconds, self.open, self.last = Counter(), [None], 0.0

    @contextlib.contextmanager
    def phase(self, name):
        self._book()
        self.open.append(name)
        yield
        self._book()
        self.open.pop()

    def _book(self):
        now = time.process_time()
        self.seconds[self.open[-1]] += now - self.last
        self.last = now

    def watch(self, owner, name, phase):
        setattr(owner, name, self.phase(phase)(getattr(owner, name)))


def watched_engine():
    clock, schedule = Clock(), plan.schedule

    def schedule_and_print(graph, *rest):
        scheduled = schedule(graph, *rest)
        with clock.phase("print"):
            str(graph), str(scheduled)
        return scheduled

    plan.schedule = schedule_and_print
    recorder.executor = Executor(on_disk=None)
    clock.watch(FlushCache, "find", "gather")
    clock.watch(FlushCache, "find_segment", "gather")
    clock.watch(recorder, "survey", "gather")
    clock.watch(PlanCache, "find", "assemble")
    clock.watch(plan, "_verified_schedule", "schedule")
    clock.watch(plan, "generate", "generate")
    clock.watch(Compiler, "build", "compile")
    clock.watch(BoundPlan, "__init__", "bind")
    clock.watch(BoundPlan, "run", "run")
    return clock


def peak_kilobytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(name, mode, calls):
    """It changes the engine, so it needs a process of its own."""
    x = (torch.eye(WIDTH) / 2).realize().requires_grad_()
    clock, before = watched_engine(), peak_kilobytes()
    if mode == "whole":
        recorder.MAX_PENDING_CALLS = recorder.MAX_PINNED_BYTES = 1 << 62
        segments.MIN_CALLS = 1 << 62

    def step(x):
        with clock.phase("record"):
            loss = PROGRAMS[name](x, calls).sum()
        with clock.phase("backward"):
            (gradient,) = torch.autograd.grad(loss, x, retain_graph=True)
        return loss, gradient

    with clock.phase("gather"):
        results = torch.realize(*(torch.jit(step) if mode == "jit" else step)(x))
    with clock.phase("print"):
        repr(results)
    with clock.phase("free"):
        del results
        recorder.executor = Executor()
        gc.collect()
    micros = [clock.seconds[phase] / calls * 1e6 for phase in PHASES]
    row = [*micros, sum(micros), (peak_kilobytes() - before) / calls]
    print(f"{name:7}{mode:6}{calls:8,}", *(f"{x:8.0f}" for x in row), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=list(PROGRAMS), help=", ".join(PROGRAMS))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--calls", nargs="+", type=int, default=[10_000, 100_000])
    options = parser.parse_args()
    print(f"{'calls':>21}", *(f"{phase:>8}" for phase in [*PHASES, "total", "KiB"]), flush=True)
    failures = 0
    for case in [(name, mode, n) for name in options.programs for mode in options.modes for n in options.calls]:
        child = multiprocessing.get_context("fork").Process(target=measure, args=case)
        child.start()
        child.join()
        failures += child.exitcode != 0
    raise SystemExit(failures)


if __name__ == "__main__":
    main()
