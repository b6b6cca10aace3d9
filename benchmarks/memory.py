"""Peak memory on CUDA: memory.py MODE WORKLOAD

The modes are those of run.py. Each measurement takes a process of its own, and counts all that the framework's
allocator has handed out, operands included. The workload `attention_plain` is this file's own.
"""

import importlib
import json
import math
import sys

from run import OURS, stepper
from workloads import WORKLOADS, Work, rand, workload


@workload
def attention_plain(T, dev):
    """Forward and backward of attention in plain operations."""
    q, k, v, g = (rand(T, dev, 4, 16, 4096, 64, grad=n < 3) for n in range(4))
    return Work(lambda q, k, v: (q @ k.transpose(-1, -2) / math.sqrt(64)).softmax(-1) @ v, (q, k, v), grads=(g,))


if __name__ == "__main__":
    mode, name = sys.argv[1:]
    T = importlib.import_module("lazygrad" if mode in OURS else "torch")
    step = stepper(T, mode, WORKLOADS[name](T, "cuda"))
    for turn in range(5):
        if turn == 2:  # compiling and tuning are over
            T.cuda.reset_peak_memory_stats()
        step()
        T.cuda.synchronize()
    print(json.dumps({"name": name, "mode": mode, "peak_gb": round(T.cuda.max_memory_allocated() / 1e9, 3)}))
