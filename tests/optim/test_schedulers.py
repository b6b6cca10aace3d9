"""Schedulers give PyTorch's rates, also after saving and loading."""

import copy
import math

import pytest
from oracle import compare, raised

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")

SCHEDULES = {
    "step": lambda S, o: S.StepLR(o, 3, 0.5),
    "multi_step": lambda S, o: S.MultiStepLR(o, [2, 5, 5], 0.5),
    "exponential": lambda S, o: S.ExponentialLR(o, 0.9),
    "constant": lambda S, o: S.ConstantLR(o, 0.5, 4),
    "linear": lambda S, o: S.LinearLR(o, 0.7, 0.0, 9),
    "polynomial": lambda S, o: S.PolynomialLR(o, 9, 2),
    "cosine": lambda S, o: S.CosineAnnealingLR(o, 5, 0.01),
    "restarts": lambda S, o: S.CosineAnnealingWarmRestarts(o, 2, 2, 0.01),
    "one_cycle": lambda S, o: S.OneCycleLR(o, [1.0, 2.0], 15),
    "three_phases": lambda S, o: S.OneCycleLR(o, 1.0, None, 3, 5, anneal_strategy="linear", three_phase=True),
    "lambda": lambda S, o: S.LambdaLR(o, [lambda n: 1 / (1 + n), lambda n: n]),
    "multiplicative": lambda S, o: S.MultiplicativeLR(o, lambda n: 1 / (1 + n)),
    "sequential": lambda S, o: S.SequentialLR(
        o, [S.LinearLR(o, 0.1, 1, 4), S.CosineAnnealingLR(o, 9), S.ConstantLR(o, 0.5, 2)], [3, 9]
    ),
    "no_warmup": lambda S, o: S.SequentialLR(o, [S.LinearLR(o, 0.1, 1, 4), S.CosineAnnealingLR(o, 9)], [0]),
    "continued": lambda S, o: S.SequentialLR(
        o, [S.ExponentialLR(o, 0.9), S.MultiplicativeLR(o, lambda n: 0.8), S.PolynomialLR(o, 9)], [3, 6]
    ),
    "warm_cycle": lambda S, o: S.SequentialLR(o, [S.LinearLR(o, 0.1, 1, 4), S.CyclicLR(o, 0.01, 0.3, 3)], [4]),
    "chained": lambda S, o: S.ChainedScheduler([S.ConstantLR(o, 0.5, 4), S.CosineAnnealingLR(o, 20)]),
    "plateau": lambda S, o: S.ReduceLROnPlateau(o, factor=0.5, patience=1, cooldown=1, min_lr=0.03),
}


def start(T, name, kind="SGD"):
    groups = [{"params": T.zeros(1, requires_grad=True), "lr": lr} for lr in (0.1, 0.5)]
    optimizer = getattr(T.optim, kind)(groups)
    return optimizer, SCHEDULES[name](T.optim.lr_scheduler, optimizer)


@pytest.mark.parametrize("name, kind", [*((name, "SGD") for name in SCHEDULES), ("one_cycle", "Adam")])
def test_rates(name, kind):
    def program(T, device):
        (optimizer, scheduler), seen = start(T, name, kind), []
        for step in range(14):
            if step == 6:
                saved = copy.deepcopy((optimizer.state_dict(), scheduler.state_dict()))
                optimizer, scheduler = start(T, name, kind)
                optimizer.load_state_dict(saved[0])
                scheduler.load_state_dict(saved[1])
            seen.append([(g["lr"], g.get("momentum"), g.get("betas")) for g in optimizer.param_groups])
            scheduler.step(*[math.cos(step)] if name == "plateau" else [])
            seen.append(scheduler.get_last_lr())
        return seen

    compare(program, rtol=1e-9, atol=1e-12)


def test_resuming_by_last_epoch_and_fractional_epochs():
    def program(T, device):
        S, (optimizer, restarts) = T.optim.lr_scheduler, start(T, "restarts")
        rates = [restarts.step(epoch) or restarts.get_last_lr() for epoch in (0.5, 2.25, 7.5)]
        for kind, setting in ((S.CosineAnnealingLR, 9), (S.ExponentialLR, 0.5), (S.LinearLR, 0.5), (S.StepLR, 2)):
            scheduler = kind(optimizer, setting, last_epoch=2)
            rates += [scheduler.get_last_lr(), scheduler.step() or scheduler.get_last_lr()]
        return rates

    compare(program, rtol=1e-9, atol=1e-12)


def test_bad_arguments():
    def program(T, device):
        S, optimizer = T.optim.lr_scheduler, T.optim.Adagrad([T.zeros(1, requires_grad=True)])
        cycle = start(T, "one_cycle")[1]
        mistakes = [
            lambda: S.StepLR(optimizer, 2, last_epoch=3),
            lambda: S.StepLR(None, 2),
            lambda: S.OneCycleLR(optimizer, 0.1, 10),
            lambda: S.LambdaLR(optimizer, [abs, abs]),
            lambda: S.SequentialLR(optimizer, [S.ReduceLROnPlateau(optimizer)], []),
            lambda: [cycle.step() for _ in range(16)],
        ]
        return [raised(x) for x in mistakes]

    compare(program)


@pytest.mark.parametrize("name", ["step", "restarts", "sequential"])
def test_a_rate_that_is_a_tensor_changes_in_place(name):
    def program(T, device):
        rate = T.tensor(0.1)
        scheduler = SCHEDULES[name](T.optim.lr_scheduler, T.optim.SGD([T.zeros(1, requires_grad=True)], rate))
        first = scheduler.get_last_lr()
        for _ in range(5):
            scheduler.step()
        return rate, first, scheduler.base_lrs if name != "sequential" else None

    compare(program)


@pytest.mark.filterwarnings("ignore:The epoch parameter")
@pytest.mark.parametrize("name", ["constant", "linear", "polynomial"])
def test_a_jump_to_an_epoch_follows_the_closed_form(name):
    def program(T, device):
        scheduler = start(T, name)[1]
        return [scheduler.step(epoch) or scheduler.get_last_lr() for epoch in (3, 12, 1)]

    compare(program)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "setting"),
    [("StepLR", 2), ("MultiStepLR", [1, 4]), ("ExponentialLR", 0.9), ("CosineAnnealingLR", 9), ("LambdaLR", abs)],
)
def test_going_straight_to_an_epoch(name, setting):
    def program(T, device):
        scheduler = getattr(T.optim.lr_scheduler, name)(T.optim.SGD([T.zeros(1)], 0.5), setting)
        return [scheduler.step(epoch) or scheduler.get_last_lr() for epoch in (4, None, 1.5, 0)]

    compare(program)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "build",
    [
        lambda optim, x: optim.lr_scheduler.CyclicLR(x, 0.1, 1, 2, 3, "triangular2"),
        lambda optim, x: optim.lr_scheduler.CyclicLR(x, 0.1, 1, 2, mode="exp_range", gamma=0.9),
        lambda optim, x: optim.lr_scheduler.CyclicLR(x, 0.1, 1, 3, scale_fn=lambda n: 1 / n, cycle_momentum=False),
        lambda optim, x: optim.swa_utils.SWALR(x, 0.05, 4),
        lambda optim, x: optim.swa_utils.SWALR(x, 0.05, 0, "linear"),
    ],
)
def test_cyclic_and_averaging_schedulers(build):
    def program(T, device):
        optimizer = T.optim.SGD([T.zeros(1)], 0.5, momentum=0.5)
        scheduler, (group,) = build(T.optim, optimizer), optimizer.param_groups
        return [(group["lr"], group["momentum"], scheduler.step()) for _ in range(12)]

    compare(program)


def test_a_plateau_keeps_floors_that_the_program_sets():
    def program(T, device):
        scheduler = start(T, "plateau")[1]
        scheduler.min_lrs = [0.08, 0.4]
        return [scheduler.step(1) or scheduler.get_last_lr() for _ in range(3)]

    compare(program)
