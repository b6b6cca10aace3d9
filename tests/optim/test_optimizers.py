"""Optimizers take PyTorch's steps, keep its state, and make one plan of a step."""

import copy
import gc

import numpy as np
import pytest
from jitted import jitted
from oracle import compare, computed, noise, raised

import lazygrad

CASES = [
    ("SGD", {"weight_decay": 0.1, "maximize": True}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("Adam", {"weight_decay": 0.1, "amsgrad": True, "betas": (0.5, 0.6)}),
    ("Adam", {"betas": (0.0, 0.0)}),
    ("AdamW", {"weight_decay": 0.3, "betas": (0.9, 0.99999)}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
]


def make(T, name, settings, dtype=None):
    params = [noise(T, "cpu", *shape, dtype=dtype, grad=True, seed=1) for shape in ((3, 2), (), (4,))]
    return params, getattr(T.optim, name)([{"params": params[:2]}, {"params": params[2], "lr": 0.02}], 0.1, **settings)


def run(T, params, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        for p in params if step else params[::2]:
            p.grad = noise(T, "cpu", *p.shape, dtype=p.dtype, seed=step)
        optimizer.step()


@pytest.mark.parametrize("name, settings", CASES)
def test_steps_state_and_resuming(name, settings):
    def program(T, device):
        params, optimizer = make(T, name, settings)
        run(T, params, optimizer, range(3))
        saved = copy.deepcopy(optimizer.state_dict())
        others, resumed = make(T, name, settings)
        resumed.load_state_dict(copy.deepcopy(saved))
        run(T, others, resumed, range(3, 5))
        return params, others, sorted(saved["state"].items()), [sorted(g.items()) for g in saved["param_groups"]]

    compare(program, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "name, settings, dtype",
    [("SGD", {"momentum": 0.9, "dampening": 0.5}, "float32"), ("AdamW", {}, "float64"), ("AdamW", {}, "bfloat16")],
)
def test_dampening_and_dtypes(name, settings, dtype):
    def program(T, device):
        params, optimizer = make(T, name, settings, dtype)
        run(T, params, optimizer, range(3))
        return params

    compare(program)


def test_own_optimizer_closure_and_hooks():
    def program(T, device):
        class Halving(T.optim.SGD):
            @T.no_grad()
            def step(self, closure=None):
                loss = super().step(closure)
                for p in self.param_groups[0]["params"]:
                    p.mul_(0.5)
                return loss

        p, calls = noise(T, device, 3, grad=True), []
        optimizer = Halving([("p", p)], 0.1)
        optimizer.register_step_post_hook(lambda *_: calls.append(p.tolist()))

        def closure():
            optimizer.zero_grad(set_to_none=False)
            (loss := p.square().sum()).backward()
            return loss

        return (
            [optimizer.step(closure) for _ in range(2)],
            calls[-1],
            optimizer.param_groups[0]["param_names"],
        )

    compare(program)


def test_bad_arguments():
    def program(T, device):
        p, SGD = noise(T, device, 2, grad=True), T.optim.SGD
        mistakes = [
            lambda: SGD([]),
            lambda: SGD(p),
            lambda: SGD([p * 2]),
            lambda: SGD([1.0]),
            lambda: SGD([p], lr=-1),
            lambda: SGD([p], nesterov=True),
            lambda: SGD([{"params": [p]}, {"params": [p]}]),
            lambda: T.optim.Adam([p], betas=(0.9, 1.0)),
            lambda: SGD([p]).load_state_dict(make(T, "SGD", {})[1].state_dict()),
        ]
        return [raised(x) for x in mistakes]

    compare(program)


def test_nothing_is_written_after_a_bad_index():
    table = lazygrad.nn.Embedding(4, 2, device="cpu")
    optimizer, before = lazygrad.optim.AdamW(table.parameters()), table.weight.tolist()
    table(computed(lazygrad, [4], "cpu")).sum().backward()
    optimizer.step()
    with pytest.raises(IndexError):
        table.weight.grad.tolist()
    assert table.weight.tolist() == before and optimizer.state[table.weight]["step"].item() == 0


def test_an_own_optimizer_does_not_step_after_a_bad_index():
    class Zeroing(lazygrad.optim.Optimizer):
        def step(self):
            self.param_groups[0]["params"][0].data.zero_()

    table = lazygrad.nn.Embedding(4, 2, device="cpu")
    table(computed(lazygrad, [4], "cpu")).sum().backward()
    with pytest.raises(IndexError):
        Zeroing(table.parameters(), {}).step()
    assert table.weight.any().item()


def test_every_step_has_the_first_ones_plan():
    nn, x = lazygrad.nn, noise(lazygrad, "cpu", 5, 4)
    with lazygrad.device("cpu"):
        model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.LayerNorm(6), nn.Linear(6, 3))
    optimizer = lazygrad.optim.AdamW(model.parameters())
    schedule, counts = lazygrad.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10), []
    gc.collect()
    for _ in range(6):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        schedule.step()
        assert all(p._value().buffer is not None for p in model.parameters())
        counts.append((lazygrad.stats().plans_built, lazygrad.stats().bytes_in_use))
    assert counts[0][0] == counts[-1][0] and counts[-1][1] <= counts[1][1]


@pytest.mark.parametrize(
    "name, tie, jitted",
    [
        ("SGD", lambda w: w.t(), False),
        ("SGD", lambda w: w.data[1], True),
        ("AdamW", lambda w: w.data, False),
        ("LBFGS", lambda w: w.data, False),
    ],
)
def test_parameters_that_share_storage_all_get_their_updates(name, tie, jitted):
    def program(T, device):
        first, apart = (T.nn.Parameter(noise(T, "cpu", 2, 3, seed=seed)) for seed in (1, 2))
        second = T.nn.Parameter(tie(first))
        optimizer = getattr(T.optim, name)([first, apart, second], lr=0.1, **{"max_iter": 1} if name == "LBFGS" else {})

        def closure():
            optimizer.zero_grad()
            loss = (first * first + apart * apart).sum() + second.exp().sum()
            loss.backward()
            return loss

        def step():
            optimizer.step(closure)

        step = T.jit(step) if jitted and T is lazygrad else step
        for _ in range(4):
            step()
        return first, apart, second

    compare(program, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("is_jitted", [False, True])
def test_each_parameters_first_step_is_undampened_and_its_state_is_one_buffer(is_jitted, device):
    def program(T, device):
        early, late = noise(T, device, 3, grad=True), noise(T, device, 2, grad=True)
        optimizer = T.optim.SGD([{"params": [early]}, {"params": [late]}], 0.1, 0.9, 0.5, weight_decay=0.1)

        def step(uses_both):
            optimizer.zero_grad()
            (early.square().sum() + (late.square().sum() if uses_both else 0)).backward()
            optimizer.step()

        run = jitted(T, step, 6) if is_jitted else step
        for number in range(12):
            run(number > 3)
        return early, late, list(optimizer.state.values())

    compare(program, device)


@pytest.mark.parametrize(("steps", "moved"), [(0.0, -1.0), (3.0, -0.5)])
def test_dampened_momentum_that_was_saved_with_a_step_count_resumes(steps, moved):
    w = lazygrad.zeros(1, requires_grad=True)
    optimizer, w.grad = lazygrad.optim.SGD([w], 1.0, 0.9, 0.5), lazygrad.ones(1)
    state = {0: {"momentum_buffer": lazygrad.zeros(1), "step": lazygrad.tensor(steps)}}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    optimizer.step()
    assert (w.item(), list(optimizer.state[w])) == (moved, ["momentum_buffer"])


@pytest.mark.parametrize(
    "make", [lambda optim, p: optim.SGD(p, 0.1, 0.9), lambda optim, p: optim.Adam(p, 0.1)], ids=["SGD", "Adam"]
)
def test_an_optimizer_shares_the_state_that_it_has_loaded(make, device):
    def program(T, device):
        w = noise(T, device, 3, grad=True)
        optimizer = make(T.optim, [w])
        w.square().sum().backward()
        optimizer.step()
        saved = copy.deepcopy(optimizer.state_dict())
        for _ in range(2):
            optimizer.load_state_dict(saved)
            optimizer.step()
        return w, saved["state"]

    compare(program, device)


def test_a_rate_in_an_array_may_change_in_place():
    def program(T, device):
        w = T.ones(2, requires_grad=True)
        optimizer, w.grad = T.optim.SGD([w], np.array(0.5)), T.ones(2)
        for _ in range(3):
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.5
        return w

    compare(program)


def test_the_state_dict_of_dampened_momentum(device):
    def program(T, device):
        w = noise(T, device, 3, grad=True)
        optimizer = T.optim.SGD([w], 0.1, momentum=0.9, dampening=0.5)
        for _ in range(3):
            (w * w).sum().backward()
            optimizer.step()
            optimizer.load_state_dict(saved := copy.deepcopy(optimizer.state_dict()))
        return w, saved["state"]

    compare(program, device)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop"])
def test_loading_replaces_all_settings(name):
    """Those that an old state dict lacks get their defaults, and not the values that the optimizer had."""

    def program(T, device):
        kind, named = getattr(T.optim, name), [("weight", T.zeros(1, requires_grad=True))]
        saved, optimizer = kind([named[0][1]], lr=0.5).state_dict(), kind(named, lr=0.1, maximize=True)
        del saved["param_groups"][0]["maximize"]
        T.optim.lr_scheduler.StepLR(optimizer, 1)
        optimizer.load_state_dict(saved)
        bases = T.optim.lr_scheduler.StepLR(optimizer, 1).base_lrs
        return bases, dict(sorted(optimizer.state_dict()["param_groups"][0].items()))

    compare(program)


def test_loaded_state_of_any_dtype_takes_its_parameters():
    def program(T, device):
        optimizer = T.optim.Optimizer([p := T.zeros(2, dtype=T.float64)], {})
        state = {"step": T.tensor(3), "signs": T.tensor([1, -1]), "history": [T.ones(2)]}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: state}})
        return dict(optimizer.state[p])

    compare(program)


@pytest.mark.parametrize("name", ["Adam", "NAdam", "ASGD"])
def test_scalar_state_follows_a_default_of_float64(name):
    def program(T, device):
        T.set_default_dtype(T.float64)
        try:
            optimizer = getattr(T.optim, name)([p := T.ones(2, requires_grad=True)])
            p.grad = T.ones(2)
            optimizer.step()
            optimizer.step()
        finally:
            T.set_default_dtype(T.float32)
        return p, dict(sorted(optimizer.state[p].items()))

    compare(program, rtol=1e-12, atol=0)


def test_unusual_arguments_that_pytorch_takes():
    def program(T, device):
        (inner := T.ones(1, requires_grad=True) * 2).retain_grad()
        dampening = T.optim.SGD([inner], 0.1, 0.9, dampening=-0.5).defaults["dampening"]
        return dampening, type(T.optim.AdamW([inner], betas=[0.5, 0.6]).defaults["betas"])

    compare(program)
