"""Adam's variants, L-BFGS, weight averaging and cyclic rates follow PyTorch's."""

import pytest
from conftest import EVERYWHERE
from oracle import compare, noise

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


@slow
@pytest.mark.parametrize("options", [{"lr": 0.3, "history_size": 2}, {"line_search_fn": "strong_wolfe"}])
def test_lbfgs(options):
    def program(T, device):
        x, y = (T.tensor([start, 0.5], dtype=T.float64, requires_grad=True) for start in (-1.2, 1.0))
        optimizer, losses = T.optim.LBFGS([x, y], max_iter=7, **options), []

        def closure():
            optimizer.zero_grad()
            loss = (20 * (y - x**2) ** 2 + (1 - x) ** 2).sum()
            loss.backward()
            losses.append(loss.item())
            return loss

        return [optimizer.step(closure) for _ in range(3)], losses, x, y

    compare(program, rtol=1e-5, atol=1e-8)


@slow
@pytest.mark.parametrize("exponential", [False, True])
def test_averaged_model(exponential):
    def program(T, device):
        swa, model = T.optim.swa_utils, T.nn.BatchNorm1d(2)
        averaged = swa.AveragedModel(model, multi_avg_fn=swa.get_ema_multi_avg_fn(0.7) if exponential else None)
        for step in range(3):
            model.weight.data += noise(T, device, 2, seed=step)
            averaged.update_parameters(model)
        swa.update_bn([noise(T, device, 4, 2, seed=seed) for seed in range(2)], averaged)
        return averaged.state_dict()

    compare(program)


def test_a_moving_average_in_half_precision():
    def program(T, device):
        mean, new = T.linspace(1, 2, 6).bfloat16(), T.linspace(1.1, 2.9, 6).bfloat16()
        T.optim.swa_utils.get_ema_multi_avg_fn(0.99)([mean], [new], 1)
        return mean.tolist()

    compare(program, rtol=0, atol=0)


def test_a_function_for_lists_gets_one_dtype_at_a_time():
    def program(T, device):
        model, lengths = T.nn.BatchNorm1d(2), []
        averaged = T.optim.swa_utils.AveragedModel(model, None, None, lambda x, *_: lengths.append(len(x)), True)
        for _ in range(2):
            averaged.update_parameters(model)
        return sorted(lengths)

    compare(program)


def test_update_bn_leaves_a_model_without_batch_norms_alone():
    def program(T, device):
        model = T.nn.Sequential(T.nn.Dropout().eval())
        T.optim.swa_utils.update_bn([], model)
        return model.training, model[0].training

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
def test_schedulers(build):
    def program(T, device):
        optimizer = T.optim.SGD([T.zeros(1)], 0.5, momentum=0.5)
        scheduler, (group,) = build(T.optim, optimizer), optimizer.param_groups
        return [(group["lr"], group["momentum"], scheduler.step()) for _ in range(12)]

    compare(program)
