"""Hooks on different leaves run in the order of PyTorch's engine."""

import pytest
from oracle import compare

LAYERS = {
    "linear": (lambda nn: nn.Linear(4, 3), (2, 4)),
    "linear of batches": (lambda nn: nn.Linear(4, 3), (2, 2, 4)),
    "linear of a vector": (lambda nn: nn.Linear(4, 3), (4,)),
    "linear without bias": (lambda nn: nn.Linear(4, 3, bias=False), (2, 2, 4)),
    "convolution": (lambda nn: nn.Conv2d(1, 1, 1), (1, 1, 2, 2)),
    "batch norm": (lambda nn: nn.BatchNorm1d(4), (2, 4)),
    "group norm": (lambda nn: nn.GroupNorm(1, 4), (2, 4)),
    "instance norm": (lambda nn: nn.InstanceNorm1d(4, affine=True), (2, 4, 2)),
    "RMS norm": (lambda nn: nn.RMSNorm(4), (2, 4)),
    "cell": (lambda nn: nn.GRUCell(4, 4), (2, 4)),
    "shared layer": (lambda nn: nn.Sequential(layer := nn.Linear(4, 4), nn.LayerNorm(4), layer), (2, 4)),
    "encoder": (lambda nn: nn.TransformerEncoderLayer(4, 2, 4), (2, 2, 4)),
}


def order(T, name, register, run):
    make, shape = LAYERS[name]
    layer, x, seen = make(T.nn), T.ones(shape, requires_grad=True), []
    leaves = {**dict(layer.named_parameters()), "x": x}
    for key, leaf in leaves.items():
        getattr(leaf, register)(lambda _, key=key: seen.append((key, [y.grad is None for y in leaves.values()])))
    run(layer(x).float().sum(), list(leaves.values()))
    return seen


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("register", ["register_hook", "register_post_accumulate_grad_hook"])
def test_backward(name, register):
    compare(lambda T, device: order(T, name, register, lambda y, leaves: y.backward()))


@pytest.mark.parametrize("name", ["linear", "linear of batches", "linear without bias", "convolution", "shared layer"])
def test_autocast(name):
    def program(T, device):
        with T.autocast("cpu"):
            return order(T, name, "register_hook", lambda y, _: y.backward())

    compare(program)


def test_chosen_inputs():
    compare(lambda T, device: order(T, "shared layer", "register_hook", T.autograd.grad))
