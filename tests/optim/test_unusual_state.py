"""Parameters that are listed twice, and the state that loading and L-BFGS leave."""

import copy

import numpy as np
import pytest
from oracle import compare, noise


def stepped(T, name, settings, repeats=1, dtype="float32"):
    p, q = (noise(T, "cpu", 2, 2, dtype=dtype, grad=True, seed=seed) for seed in range(2))
    optimizer = getattr(T.optim, name)([q, *[p] * repeats], lr=0.05, **settings)

    def closure():
        optimizer.zero_grad()
        (loss := (p * q).square().sum() / 4).backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)
    return optimizer, closure, p


@pytest.mark.filterwarnings("ignore:optimizer contains")
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SGD", {"momentum": 0.9}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        ("Adam", {}),
    ],
)
def test_a_parameter_that_is_listed_twice(name, settings):
    compare(lambda T, device: stepped(T, name, settings, repeats=2)[2])


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_parameters_over_overlapping_arrays_are_updated_in_turn(name):
    def program(T, device):
        memory = np.arange(8, dtype=np.float32)
        params = [T.nn.Parameter(T.from_numpy(memory[start : start + 3])) for start in (1, 5, 0, 1)]
        optimizer = getattr(T.optim, name)(params, lr=0.1, weight_decay=0.5)
        for _ in range(3):
            optimizer.zero_grad()
            sum((p * n).sum() for n, p in enumerate(params, 1)).backward()
            optimizer.step()
        return T.tensor(memory)

    compare(program)


@pytest.mark.parametrize("as_numbers", [False, True])
@pytest.mark.parametrize("name", ["NAdam", "ASGD"])
def test_loaded_scalars_are_tensors_of_pytorchs_dtypes(name, as_numbers):
    def program(T, device):
        optimizer, closure, p = stepped(T, name, {}, dtype="float64")
        saved = copy.deepcopy(optimizer.state_dict())
        for state in saved["state"].values() if as_numbers else ():
            state.update({slot: x.item() for slot, x in state.items() if not x.ndim})
        optimizer.load_state_dict(saved)
        loaded = [x.clone() for _, x in sorted(optimizer.state[p].items())]
        optimizer.step(closure)
        return loaded, p

    compare(program, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("tolerance", [1e-7, 1e3])
def test_lbfgs_keeps_pytorchs_state(tolerance):
    def program(T, device):
        settings = {"max_iter": 2, "history_size": 7, "tolerance_grad": tolerance}
        (state,) = stepped(T, "LBFGS", settings, dtype="float64")[0].state.values()
        return sorted(state), state.get("al"), state["n_iter"]

    compare(program)
