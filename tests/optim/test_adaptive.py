"""Adam's variants, Adadelta and Adagrad take PyTorch's steps and keep its state."""

import pytest
from conftest import EVERYWHERE
from oracle import compare, noise, raised

slow = pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")


@slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Adamax", {"weight_decay": 0.1}),
        ("NAdam", {"maximize": True}),
        ("NAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
        ("RAdam", {"weight_decay": 0.1}),
        ("RAdam", {"betas": (0.5, 0.9), "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ],
)
def test_adams_variants(name, options):
    def program(T, device):
        p = noise(T, device, 5, grad=True)
        optimizer = getattr(T.optim, name)([p], lr=0.1, **options)
        for step in range(12):
            p.grad = noise(T, device, 5, seed=step)
            optimizer.step()
        return p, dict(sorted(optimizer.state[p].items())), dict(sorted(optimizer.defaults.items()))

    compare(program)


def test_adadelta():
    def program(T, device):
        p = noise(T, device, 3, 2, grad=True)
        optimizer = T.optim.Adadelta([p], 0.5, rho=0.8, eps=1e-3, weight_decay=0.1, maximize=True)
        for seed in range(1, 4):
            p.grad = noise(T, device, 3, 2, seed=seed)
            optimizer.step()
        return p, optimizer.state_dict()["state"], optimizer.defaults, raised(lambda: T.optim.Adadelta([p], rho=2))

    compare(program)


def test_adagrad_has_its_state_before_the_first_step():
    def program(T, device):
        optimizer = T.optim.Adagrad([T.ones(2, requires_grad=True)], initial_accumulator_value=0.5)
        return optimizer.state_dict()["state"]

    compare(program)


def test_adagrad_starts_every_group_alike():
    def program(T, device):
        p = T.ones(2, requires_grad=True)
        p.grad = T.ones(2)
        T.optim.Adagrad([{"params": [p], "initial_accumulator_value": 3.0}], 1, initial_accumulator_value=1.0).step()
        return p

    compare(program)
