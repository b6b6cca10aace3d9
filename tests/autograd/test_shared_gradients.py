"""Results of `autograd.grad` share memory with each other, and with the given gradient, where PyTorch's do."""

import pytest
from oracle import compare, noise

FUNCTIONS = {
    "sum": lambda T, a, b: a + b,
    "difference": lambda T, a, b: a - b,
    "scaled": lambda T, a, b: T.add(a, b, alpha=2),
    "computed": lambda T, a, b: (a + b).sin(),
    "transposed": lambda T, a, b: (a.T + b.clone()).sin(),
    "views": lambda T, a, b: a.view(4)[None].squeeze(0) + b.flatten(),
    "joined": lambda T, a, b: T.cat([a, b]),
    "stacked": lambda T, a, b: T.stack([a, b], 1),
    "used twice": lambda T, a, b: a + b + a,
    "product": lambda T, a, b: a * b,
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_write_to_a_gradient_reaches_what_it_does_in_pytorch(name, create_graph):
    def program(T, device):
        a, b = (noise(T, device, 2, 2, grad=True, seed=seed) for seed in (0, 1))
        y = FUNCTIONS[name](T, a, b)
        given = noise(T, device, *y.shape, seed=2)
        first, second = T.autograd.grad(y, (a, b), given, create_graph=create_graph)
        first.detach()[0].mul_(3)
        second.detach().add_(1)
        return first, second, given

    compare(program)
