"""Rprop, ASGD, Adafactor and Muon take PyTorch's steps, keep its state, and resume from it."""

import copy

import pytest
import torch
from oracle import assert_same, compare, noise, raised

import lazygrad


def stepped(T, name, options, shapes, dtype=None, steps=5):
    params = [noise(T, "cpu", *shape, dtype=dtype, grad=True, seed=9) for shape in shapes]
    optimizer = getattr(T.optim, name)(params, **options)
    defaults = dict(optimizer.defaults)
    for step in range(steps):
        for p in params:
            p.grad = noise(T, "cpu", *p.shape, dtype=dtype, seed=step)
        optimizer.step()
        optimizer.param_groups[0]["lr"] *= 0.9
        if step == 1:
            saved, optimizer = copy.deepcopy(optimizer.state_dict()), getattr(T.optim, name)(params)
            optimizer.load_state_dict(saved)
    return params, optimizer.state_dict()["state"], defaults


@pytest.mark.parametrize(
    ("name", "options", "dtype"),
    [
        ("Rprop", {"lr": 0.1, "step_sizes": (0.03, 0.13), "maximize": True}, None),
        ("Rprop", {}, "complex64"),
        ("ASGD", {"lr": 0.1, "lambd": 0.3, "t0": 1, "weight_decay": 0.1}, None),
        ("ASGD", {"t0": 1}, "complex64"),
        ("Adafactor", {"lr": 0.6, "weight_decay": 0.1, "maximize": True}, None),
        ("Adafactor", {"eps": (0.9, 2.0), "d": 1.1}, "float64"),
    ],
)
def test_steps_and_state(name, options, dtype):
    compare(lambda T, _: stepped(T, name, options, [(2, 3, 4), (5,)], dtype))


@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}])
def test_muon(options):
    """Sums in another order can flip a rounding to bfloat16, which later iterations magnify. So there are two."""
    options = options | {"lr": 0.1, "ns_steps": 2}
    compare(lambda T, _: stepped(T, "Muon", options, [(6, 3), (3, 5)], steps=3), atol=3e-3)


def test_muon_in_a_jitted_step_follows_its_settings():
    def train(wrap):
        w = noise(lazygrad, "cpu", 3, 3, grad=True)
        optimizer = lazygrad.optim.Muon([w], 0.1, ns_steps=1)

        @wrap
        def step():
            optimizer.zero_grad()
            w.sin().sum().backward()
            optimizer.step()

        for steps in (1, 1, 1, 1, 0, 0):
            optimizer.param_groups[0]["ns_steps"] = steps
            step()
        return w

    assert_same(train(lazygrad.jit), torch.tensor(train(lambda f: f).tolist()))


def test_bad_settings():
    def program(T, device):
        p, optim = [T.ones(2, requires_grad=True)], T.optim
        makers = [lambda: optim.Muon(p), lambda: optim.Rprop(p, etas=(1, 2)), lambda: optim.Adafactor(p, d=0.5)]
        return [*map(raised, makers), raised(lambda: optim.ASGD(p, -1))]

    compare(program)
