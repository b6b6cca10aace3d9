"""Whether memory stays flat over a long training run: endurance.py [--jit] [--steps N]

It runs on the default device, and prints a row after each tenth of the run. It fails if a figure grew by more than
its allowance after the second row, by which time every batch size has been met and compiled.
"""

import argparse
import gc
import mmap
import sys
import time
from pathlib import Path

import numpy as np

import lazygrad as torch
import lazygrad.nn.functional as F
from lazygrad import nn
from lazygrad.runtime.backends import open_device

EPOCH = 100  # steps
# Over 8,000 steps, one object or one buffer that is lost in each step is beyond these.
ALLOWANCES = {
    "resident KiB": 2048,
    "objects": 500,
    "Python blocks": 2000,
    "in use KiB": 16,
    "pool KiB": 256,
    "plans": 0,
}


def make_step():
    layers = nn.Linear(20, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 5)
    model = nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    def step(inputs, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    return step, optimizer


def train(steps, jit):
    """Yields an epoch's mean loss after each tenth of the steps."""
    step, optimizer = make_step()
    step = torch.jit(step) if jit else step
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    numbers = np.random.default_rng(0)
    batch_sizes = numbers.integers(2, 49, EPOCH)
    for epoch in range(1, steps // EPOCH + 1):
        total = torch.zeros(())
        for count, size in enumerate(batch_sizes):
            inputs = numbers.standard_normal((size, 20), np.float32)
            loss = step(torch.tensor(inputs), torch.tensor(inputs[:, :5].argmax(1)))
            scheduler.step()
            total += loss
            if count % 7 == 0:
                loss.item()
        mean = total.item() / EPOCH
        if epoch * EPOCH % (steps // 10) == 0:
            yield mean


def measure():
    torch.synchronize()
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    pool, stats = open_device(str(torch.get_default_device())).pool, torch.stats()
    host = resident >> 10, len(gc.get_objects()), sys.getallocatedblocks()
    return *host, stats.bytes_in_use >> 10, pool.reserved_bytes >> 10, stats.plans_built


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jit", action="store_true")
    parser.add_argument("--steps", type=int, default=10_000, help="a multiple of 1,000")
    options = parser.parse_args()
    torch.manual_seed(0)
    print(*(f"{name:>13}" for name in ["CPU seconds", "loss", *ALLOWANCES]))
    rows = []
    for loss in train(options.steps, options.jit):
        rows.append(measure())
        print(f"{time.process_time():13.1f} {loss:13.3f}", *(f"{x:13,}" for x in rows[-1]), flush=True)
    growth = {name: last - first for name, first, last in zip(ALLOWANCES, rows[1], rows[-1], strict=True)}
    if grown := {name: amount for name, amount in growth.items() if amount > ALLOWANCES[name]}:
        sys.exit(f"Memory grew on {torch.get_default_device()}: {grown}")
    print(f"Memory stayed flat on {torch.get_default_device()}: {growth}")


if __name__ == "__main__":
    main()
