"""Whether a second gradient that is zero comes as zeros, as None or as an error, against PyTorch."""

import pytest
from oracle import compare, noise

FUNCTIONS = {
    "reflection": lambda F, x, y: F.pad(x, (1, 1), "reflect"),
    "constant": lambda F, x, y: F.pad(x, (1, 1), value=2),
    "pool": lambda F, x, y: F.max_pool1d(x, 2),
    "nll_loss": lambda F, x, y: F.nll_loss(x[0], y[0].argmax(1)),
    "prelu": lambda F, x, y: F.prelu(x, y[0, 0, :1]),
    "relu": lambda F, x, y: x.relu(),
    "maximum": lambda F, x, y: x.maximum(y),
    "weighted maximum": lambda F, x, y: x.maximum(y.detach()) * y,
    "clamp": lambda F, x, y: x.clamp(0, 1),
    "product": lambda F, x, y: x * y,
    "matmul": lambda F, x, y: x @ y.mT,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_history_of_a_gradient(name):
    def program(T, device):
        x, y = (noise(T, device, 1, 2, 4, grad=True, seed=seed) for seed in range(2))
        (g,) = T.autograd.grad(FUNCTIONS[name](T.nn.functional, x, y).sum(), x, create_graph=True)
        return g, g.requires_grad and T.autograd.grad(g.sum(), (x, y), allow_unused=True)

    compare(program)
