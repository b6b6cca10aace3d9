"""Activation checkpointing on the GPT of workloads.py: checkpointing.py DEVICE

Prints a JSON line for each configuration:

- `plain` is the workload `train_gpt` as it is.
- `blocks` checkpoints each block. The logits are outside the blocks, and stay whole.
- `blocks_and_loss` also takes the last layer and the loss over a few sequences at a time, each under a checkpoint.
  It is another program for the same model and loss.

`activations_gb` is the peak of a step, less what outlasts it: parameters, gradients and optimizer state, as they are
stored. `smaller` and `slower` are ratios to `plain`, and `differs` is the largest relative distance of a parameter's
gradient from that in `plain`.
"""

import inspect
import json
import statistics
import sys
import time

import numpy as np
from run import stepper
from workloads import SOURCE, WORKLOADS

import lazygrad as T
from lazygrad.runtime.counters import counters
from lazygrad.utils.checkpoint import checkpoint

F = T.nn.functional
LOSS_PARTS = 4


def configurations(work, dev):
    """The workload's model, and the function that gives its loss in each configuration."""
    inner = inspect.getclosurevars(work.loss).nonlocals
    model, x, y = inner["model"], inner["x"], inner["y"]
    *blocks, norm = model.blocks

    def hidden():
        h = model.tokens(x) + model.places.weight
        for block in blocks:
            h = checkpoint(block, h, use_reentrant=False)
        return norm(h)

    def head(h, targets):
        return F.cross_entropy(F.linear(h, model.tokens.weight).flatten(0, 1), targets.flatten())

    def in_parts():
        parts = zip(hidden().chunk(LOSS_PARTS), y.chunk(LOSS_PARTS), strict=True)
        return sum(checkpoint(head, *part, use_reentrant=False) for part in parts) / LOSS_PARTS

    mixed = T.autocast(dev, dtype=T.bfloat16, enabled=dev != "cpu")
    return model, {"plain": work.loss, "blocks": mixed(lambda: head(hidden(), y)), "blocks_and_loss": mixed(in_parts)}


def measure(step, steps=3):
    """The peak in bytes, the bytes that outlast a step, and the seconds of a step."""
    for _ in range(3):  # the first step also makes the optimizer's state
        step()
    T.synchronize()
    counters.peak_bytes, times = 0, []
    for _ in range(3):
        start = time.perf_counter()
        for _ in range(steps):
            step()
        T.synchronize()
        times.append((time.perf_counter() - start) / steps)
    return counters.peak_bytes, counters.bytes_in_use, statistics.median(times)


def distance(gradients, reference):
    return max(float(np.linalg.norm(g - r) / np.linalg.norm(r)) for g, r in zip(gradients, reference, strict=True))


def main(dev):
    SOURCE.seed(0)
    work = WORKLOADS["train_gpt"](T, dev)
    work.optimizer.param_groups[0]["lr"] = 0.0  # the same kernels run, and all configurations meet the same weights
    model, losses = configurations(work, dev)
    plain = None
    for name, loss in losses.items():
        peak, lasting, seconds = measure(stepper(T, "lazy", work._replace(loss=loss)))
        gradients = [g.cpu().numpy() for g in T.realize(*(p.grad for p in model.parameters()))]
        plain = plain or (peak - lasting, seconds, gradients)
        row = {"peak_gb": peak / 1e9, "activations_gb": (peak - lasting) / 1e9, "ms": seconds * 1e3}
        row |= {"smaller": plain[0] / (peak - lasting), "slower": seconds / plain[1]}
        rounded = {key: round(x, 3) for key, x in row.items()}
        print(json.dumps({"name": name, **rounded, "differs": distance(gradients, plain[2])}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
