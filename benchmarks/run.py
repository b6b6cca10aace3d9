"""Time the workloads: run.py DEVICE MODE[,MODE...] [WORKLOAD...]

PyTorch's modes: eager, compile, graphs, tuned, and captured (a whole eager training step in
one CUDA graph). lazygrad's: lazy (undecorated) and jit. The modes of a workload run back to
back, so their ratios hold on a noisy machine. Prints a JSON line each. `differs` is the relative
distance of sampled results from the first mode's. `first_s` is cold only with empty caches.
"""

import ctypes
import importlib
import json
import statistics
import sys
import time

import numpy as np
from workloads import SOURCE, WORKLOADS, Train

OURS = ("lazy", "jit")
COMPILE = {"compile": "default", "graphs": "reduce-overhead", "tuned": "max-autotune-no-cudagraphs"}


def keep_freed_memory():
    """Without this, PyTorch's memory-bound CPU rows mostly time glibc's page faults."""
    libc = ctypes.CDLL(None)
    libc.mallopt(-4, 0)  # M_MMAP_MAX
    libc.mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD


def capture(T, step, optimizer):
    for group in optimizer.param_groups:
        group["capturable"] = True
    with T.cuda.stream(T.cuda.Stream()):
        step()
    T.cuda.synchronize()
    graph = T.cuda.CUDAGraph()
    with T.cuda.graph(graph):
        outputs = step()
    return lambda: (graph.replay(), outputs)[1]


def stepper(T, mode, work):
    """The function that does one whole unit of work and leaves nothing pending."""
    forward = work.loss if isinstance(work, Train) else work.fn
    if mode in COMPILE:
        forward = T.compile(forward, mode=COMPILE[mode])

    def train():
        work.optimizer.zero_grad()
        loss = forward()
        loss.backward()
        work.optimizer.step()
        return (loss,)

    def kernel(*args):
        out = forward(*args)
        return (out, *T.autograd.grad(out, args, work.grads)) if work.grads else (out,)

    step, args = (train, ()) if isinstance(work, Train) else (kernel, work.args)
    if mode == "captured":
        return capture(T, step, work.optimizer)
    if mode == "jit":
        step = T.jit(step)
    if mode in OURS:
        return lambda: T.realize(*step(*args))
    return lambda: step(*args)


def sample(outputs):
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    return [np.array(t.detach().reshape(-1)[:: t.numel() // 997 | 1].float().tolist()) for t in outputs]


def measure(name, dev, mode, seconds=0.15):
    T = importlib.import_module("lazygrad" if mode in OURS else "torch")
    SOURCE.seed(0)
    if mode in OURS:
        work, sync = WORKLOADS[name](T, dev), T.synchronize
        T.realize(*getattr(work, "args", ()), *(g for g in getattr(work, "grads", ()) if g is not None))
    else:
        T.compiler.reset()
        T.backends.cudnn.benchmark = True
        work = WORKLOADS[name](T, "cpu" if dev == "cpu" else "cuda")
        sync = (lambda: None) if dev == "cpu" else T.cuda.synchronize
    step = stepper(T, mode, work)

    def timed(n):
        sync()
        start = time.perf_counter()
        for _ in range(n):
            step()
        sync()
        return (time.perf_counter() - start) / n

    first = timed(1)
    timed(2 if mode == "captured" else 3)  # capturing has taken one training step already
    values = sample(step())
    n = max(1, int(seconds / timed(2)))
    t = statistics.median(timed(n) for _ in range(5))
    return values, {
        "ms": round(t * 1e3, 4),
        "first_s": round(first, 2),
        "tflops": round(work.flops / t / 1e12, 3),
        "gbs": round(getattr(work, "bytes", 0) / t / 1e9),
    }


def main(device, modes, *names):
    keep_freed_memory()
    for name in names or WORKLOADS:
        reference = None
        for mode in modes.split(","):
            try:
                values, row = measure(name, device, mode)
                reference = reference or values
                distances = [np.linalg.norm(v - r) / np.linalg.norm(r) for v, r in zip(values, reference, strict=True)]
                row["differs"] = round(float(np.max(distances)), 5)
            except Exception as error:
                row = {"error": repr(error)[:200]}
            print(json.dumps(dict(name=name, mode=mode, **row)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
