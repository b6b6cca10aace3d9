"""Trains one small model for many steps that are nearly alike, so that what the engine has kept of one meets another.

A step may record the same calls in another order, with other numbers, sizes or operands, and read or keep other values.
Run `python -m differential.variations DEVICE FIRST COUNT` to try more seeds than the tests do.
"""

import random
import sys
from typing import NamedTuple

import numpy as np
import torch
import torch.utils.checkpoint

import lazygrad
from differential.checking import fresh_lazygrad
from differential.running import Runner

WIDTH, WEIGHTS = 4, 4


def _looped(x, w, turns):
    for _ in range(turns):
        x = (x @ w).tanh()
    return x


# Each takes two activations, a weight and a number, and keeps the shape.
STATEMENTS = [
    lambda T, x, y, w, k: x * k,
    lambda T, x, y, w, k: x * k,
    lambda T, x, y, w, k: x + y,
    lambda T, x, y, w, k: T.add(x, y, alpha=k),
    lambda T, x, y, w, k: (x * y).tanh(),
    lambda T, x, y, w, k: x @ w,
    lambda T, x, y, w, k: x * w[int(k * 4) % WIDTH],
    lambda T, x, y, w, k: T.nn.functional.leaky_relu(x, k),
    lambda T, x, y, w, k: x.sum(0, keepdim=True).expand_as(x) * k,
    lambda T, x, y, w, k: T.cat(x.split(WIDTH // 2, 1)[::-1], 1),
    lambda T, x, y, w, k: x.clone().mul_(k).add_(y),
    lambda T, x, y, w, k: x * T.var_mean(y, 1, keepdim=True)[1],
    lambda T, x, y, w, k: x * T.nn.functional.embedding((y[:, 0] > 0.1).long(), w),
    lambda T, x, y, w, k: _looped(x, w, int(k * 8)),
    lambda T, x, y, w, k: T.utils.checkpoint.checkpoint(lambda x: (x @ w * k).sin(), x, use_reentrant=False),
]
OPTIMIZERS = [
    lambda T, weights: T.optim.SGD(weights, 0.01),
    lambda T, weights: T.optim.SGD([{"params": weights[::2], "lr": 0.03}, {"params": weights[1::2]}], 0.01, 0.5),
    lambda T, weights: T.optim.AdamW(weights, 0.01, eps=1e-3),
]
READS = ["before backward", "after backward", "after the update", "a gradient", "nothing"]


class Statement(NamedTuple):
    kind: int
    x: int
    y: int
    weight: int
    number: float


class Step(NamedTuple):
    statements: tuple[Statement, ...]  # value 0 is the batch times a weight, and each of these makes the next
    order: tuple[int, ...]
    rows: int
    read: str
    kept: int | None  # a value that outlives the step
    frozen: int | None
    clips: bool
    updates: bool  # or the gradients accumulate
    sets_to_none: bool


def _order(draw, statements):
    """A random order in which each statement follows those that make its operands."""
    done = [0]
    while ready := [n for n, s in enumerate(statements, 1) if n not in done and s.x in done and s.y in done]:
        done.append(draw.choice(ready))
    return tuple(done[1:])


def _statement(draw, place, kinds):
    source = draw.randrange(place)
    other = draw.choice([source, draw.randrange(place)])
    return Statement(draw.choice(kinds), source, other, draw.randrange(WEIGHTS), draw.choice([0.25, 0.5, 0.75, 1.5]))


def _varied(draw, step):
    """The step with one thing changed."""
    statements, place = [*step.statements], draw.randrange(len(step.statements))
    field = draw.choice(["x", "weight", "number", "number"])
    statements[place] = statements[place]._replace(**{field: getattr(_statement(draw, place + 1, [0]), field)})
    changes = [
        *[{"order": _order(draw, step.statements)}] * 4,
        {"statements": tuple(statements), "order": _order(draw, statements) if field == "x" else step.order},
        {"rows": draw.choice([1, 2, 3, WIDTH, 5])},
        {"read": draw.choice(READS)},
        {"kept": draw.randrange(len(statements))},
        {"frozen": draw.randrange(1, WEIGHTS)},
        *({name: not getattr(step, name)} for name in ("clips", "updates", "sets_to_none")),
    ]
    return step._replace(**draw.choice(changes))


def steps_for(seed, count=40):
    """Runs of a few kinds of step, which differ from one another in one thing."""
    draw = random.Random(seed)
    kinds = [draw.randrange(len(STATEMENTS)) for _ in range(draw.randint(1, 4))]
    statements = tuple(_statement(draw, place, kinds) for place in range(1, draw.randint(6, 14)))
    clips, sets_to_none = (draw.random() < 0.5 for _ in range(2))
    read = draw.choice([READS[0], draw.choice(READS)])  # a backward pass that runs alone shows least of its order
    pool = [Step(statements, _order(draw, statements), 3, read, None, None, clips, True, sets_to_none)]
    for _ in range(draw.randint(1, 3)):
        pool.append(_varied(draw, draw.choice(pool)))
    return [step for _ in range(count) for step in [draw.choice(pool)] * draw.choice([1, 1, 2, 5])][:count]


def train(T, seed, steps, device="cpu"):
    """All that the steps read, and then the weights. In float64, rounding hides nothing."""
    noise = np.random.default_rng(seed)

    def new(*shape):
        return T.tensor(noise.normal(0, 0.5, shape), device=device)

    weights = [new(WIDTH, WIDTH).requires_grad_() for _ in range(WEIGHTS)]
    optimizer, seen, kept = OPTIMIZERS[seed % len(OPTIMIZERS)](T, weights), [], []
    for step in steps:
        for place, w in enumerate(weights):
            w.requires_grad_(place != step.frozen)
        values = {0: new(step.rows, WIDTH) @ weights[0]}
        for place in step.order:
            s = step.statements[place - 1]
            values[place] = STATEMENTS[s.kind](T, values[s.x], values[s.y], weights[s.weight], s.number)
        loss = (sum(values[place].mean() * (1 + place / 8) for place in range(len(values))) / 16).tanh()
        kept += [] if step.kept is None else [values[step.kept].detach()]
        del values
        seen += [loss.item()] if step.read == "before backward" else []
        loss.backward()
        seen += [loss.item()] if step.read == "after backward" else []
        seen += weights[0].grad.flatten().tolist() if step.read == "a gradient" else []
        if step.clips:
            T.nn.utils.clip_grad_norm_(weights, 0.1)
        if step.updates:
            optimizer.step()
            optimizer.zero_grad(step.sets_to_none)
        seen += [loss.item()] if step.read == "after the update" else []
    return seen + [n for x in (*weights, *kept) for n in x.flatten().tolist()]


def check_variations(seed, device="cpu"):
    steps = steps_for(seed)
    with fresh_lazygrad(device, gpu_schedules=False):
        if seed % 2:
            Runner(lazygrad, device).lower_thresholds()
        got = train(lazygrad, seed, steps, device)
    np.testing.assert_allclose(got, train(torch, seed, steps), rtol=1e-7, atol=1e-10, err_msg=f"seed {seed}")


if __name__ == "__main__":
    device, first, count = sys.argv[1], *map(int, sys.argv[2:])
    for seed in range(first, first + count):
        check_variations(seed, device)
    print(f"{count} seeds agreed")
