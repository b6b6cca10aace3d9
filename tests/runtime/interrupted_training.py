"""Trains under signals at random moments, and saves after each: interrupted_training.py COUNT [DEVICE [jit]].

It prints how many saves failed or were damaged, and how many interrupts were lost.
"""

import io
import random
import signal
import sys
import time

import numpy as np

import lazygrad as torch

count, device, *options = sys.argv[1:] if len(sys.argv) > 2 else (sys.argv[1], "cpu")
torch.set_default_device(device)
nn = torch.nn
embed, norm = nn.Embedding(9, 16), nn.BatchNorm1d(16)
model = nn.ModuleList([embed, nn.Linear(16, 16), norm, nn.Linear(16, 4)])
counter = torch.zeros(300, requires_grad=True)  # each step takes 1 from every element
optimizers = torch.optim.Adam(model.parameters()), torch.optim.SGD([counter], 1.0)
labels, started, failures, lost = torch.randint(4, (8,)), 0, [], 0


def train(ids):
    for optimizer in optimizers:
        optimizer.zero_grad()
    x = embed(ids)
    x = ((x @ x.mT).softmax(-1) @ x).mean(1)
    loss = nn.functional.cross_entropy(model[3](norm(model[1](x))), labels)
    (loss + counter.sum()).backward()
    for optimizer in optimizers:
        optimizer.step()
    return loss.detach()


train = torch.jit(train) if "jit" in options else train


def step():
    global started
    started += 1
    train(torch.as_tensor(np.random.randint(9, size=(8, 5)))).item()


def save(*_):
    """No update may have been made twice, or in part."""
    global started
    try:
        torch.save([model.state_dict(), optimizers[0].state_dict(), counter], file := io.BytesIO())
        file.seek(0)
        weights, _, taken = torch.load(file)
        (steps,) = set(taken.tolist())
        assert started - 1 <= -steps <= started and all(np.isfinite(x.tolist()).all() for x in weights.values())
        return int(-steps)
    except Exception as error:
        failures.append(repr(error))


for _ in range(4):
    step()
save()
signal.signal(signal.SIGINT, signal.default_int_handler)
for _ in range(int(count)):
    saves_in_handler = "handler" in options
    if saves_in_handler:
        seen = []
        signal.signal(signal.SIGALRM, lambda *_: seen.append(save()))  # noqa: B023
    else:
        signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        torch.set_grad_enabled(True)
        signal.setitimer(signal.ITIMER_REAL, 0.0002 + random.random() * 0.003)
        while signal.getitimer(signal.ITIMER_REAL)[0]:
            step()
        time.sleep(0.002)
        lost += not (saves_in_handler and seen)
    except KeyboardInterrupt:
        started = save() or started
print(len(failures), lost, *sorted(set(failures)))
