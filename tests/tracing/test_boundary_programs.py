"""Random histories on both sides of a jitted function. A gradient is PyTorch's, or else it is refused."""

import random
from collections import Counter

import pytest
import torch

import lazygrad

PROGRAMS = 100


def history(T, choices):
    """Three tensors that may be leaves, views, written, hooked, or computed from each other."""
    tensors = [T.tensor([1.0 + i, 2.0], requires_grad=True) for i in range(3)]
    for _ in range(choices.randint(1, 5)):
        a, b, kind = choices.choice(tensors), choices.choice(tensors), choices.randrange(4)
        if kind == 0:
            tensors.append(a * b)
        elif kind == 1:
            tensors.append(a[:])
        elif kind == 2:
            view = (base := a + 1)[:]
            tensors += [base, view, view * 2]
            choices.choice([base, view]).add_(b)
        elif not a.is_leaf and a._base is None:
            a.register_hook(lambda gradient: gradient * 3)
    return choices.choices(tensors[-5:], k=3)


INSIDE = [
    lambda T, a, b, c: T.autograd.grad((a * b * c).sum(), a),
    lambda T, a, b, c: T.autograd.grad((a * (b + 1) + c.detach()).sum(), [a, c], allow_unused=True),
    lambda T, a, b, c: T.autograd.grad((b * c).sum(), a, allow_unused=True),
]
FORWARD = [
    lambda a, b: (a * b, a.detach() * b),
    lambda a, b: (a[:], a),
    lambda a, b: (h := a * 2, h * b),
    lambda a, b: ((h := a * b)[:], h),
    lambda a, b: (a.add_(b), a * 2),
]


def agree_or_refuse(program, function):
    """`program` runs with the plain function in PyTorch, and with a trace and a replay of it here."""
    replayed, outcomes = lazygrad.jit(function(lazygrad)), Counter()
    for seed in range(PROGRAMS):
        try:
            expected = program(torch, function(torch), random.Random(seed))
        except RuntimeError:  # it wrote to a leaf, or to a tensor that was saved
            continue
        for jitted in replayed, lazygrad.jit(function(lazygrad)):
            try:
                assert program(lazygrad, jitted, random.Random(seed)) == expected, seed
                outcomes["agreed"] += 1
            except RuntimeError as error:
                assert "into or out of a jitted" in str(error), seed
                outcomes["refused"] += 1
    assert outcomes["agreed"] > outcomes["refused"] > 0


def as_lists(gradients):
    return [None if x is None else x.tolist() for x in gradients]


@pytest.mark.parametrize("body", INSIDE)
def test_a_gradient_inside(body):
    agree_or_refuse(lambda T, f, choices: as_lists(f(*history(T, choices))), lambda T: lambda *xs: body(T, *xs))


@pytest.mark.parametrize("body", FORWARD)
def test_a_gradient_outside(body):
    def program(T, f, choices):
        a, b, c = history(T, choices)
        tensors = [*f(a, b), *f(b, a), a, b, c]
        used = choices.sample(tensors, choices.randint(1, 3))
        total = sum(x * (i + 2) for i, x in enumerate(used)).sum()
        return as_lists(T.autograd.grad(total, choices.choice(used + tensors), allow_unused=True))

    agree_or_refuse(program, lambda T: body)
