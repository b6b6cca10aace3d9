"""A flush keeps the fewest bytes from which the held values follow by elementwise calls."""

import gc
import itertools
import random

import pytest
from oracle import compare, noise

import lazygrad as torch
from lazygrad.engine.flush import cut

ROWS = 64
MATRIX = ROWS * ROWS * 4


def kept_by_a_read(forward):
    """The bytes that `loss.item()` leaves in use for `backward`."""
    x, w = torch.realize(noise(torch, "cpu", ROWS, ROWS), noise(torch, "cpu", ROWS, ROWS, seed=1, grad=True))
    gc.collect()
    before = torch.stats().bytes_in_use
    loss = forward(x, w)
    loss.item()
    return torch.stats().bytes_in_use - before - loss.nbytes


FORWARDS = {
    "a chain follows from its start": (lambda x, w: (x @ w).sin().exp().tanh().square().sum(), MATRIX),
    "branches follow from a value that is not held": (
        lambda x, w: (((y := x @ w) + 1).sin() * (y - 1).cos()).sum(),
        MATRIX,
    ),
    "a sum is smaller than its terms": (lambda x, w: (x @ w + w @ x + x.T @ w).sin().sum(), MATRIX),
    "a narrow copy is smaller than its source": (lambda x, w: (x @ w).half().float().sin().cos().sum(), MATRIX // 2),
    "an outer sum follows from its vectors": (
        lambda x, w: ((x @ w[:, :1]) + (x[:1] @ w)).sin().cos().sum(),
        2 * ROWS * 4,
    ),
    "nothing is stored for what follows from the operands": (lambda x, w: (x * w).sin().exp().sum(), 0),
    "a reduction is never repeated": (lambda x, w: (x * w).sum(0).sin().sum(), ROWS * 4),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_bytes_kept_for_backward(name):
    forward, expected = FORWARDS[name]
    assert kept_by_a_read(forward) == expected


@pytest.mark.parametrize("name", FORWARDS)
def test_gradients_after_a_read(name):
    def program(T, device):
        x, w = noise(T, device, 8, 8), noise(T, device, 8, 8, seed=1, grad=True)
        loss = FORWARDS[name][0](x, w)
        value = loss.item()
        loss.backward()
        return value, w.grad

    compare(program, "cpu", rtol=2e-3, atol=2e-3)


def test_an_input_that_a_lazy_value_needs_is_not_overwritten():
    x = torch.tensor([1.0, 2.0], device="cpu")
    above, below = x + 1, x - 1
    x = (above * below).realize()
    assert (x.tolist(), above.tolist(), below.tolist()) == ([0, 3], [2, 3], [0, 1])


def test_the_cut_is_the_cheapest_of_all_choices():
    source = random.Random(0)
    for _ in range(60):
        operands = {x: source.sample(range(x), source.randint(1, 2)) for x in range(3, 8)}
        costs, wanted = {x: source.choice([0, 1, 2, 3, 5, 8]) for x in range(8)}, set(source.sample(range(8), 3))

        def suffices(kept, operands=operands, costs=costs, wanted=wanted):
            known = set()
            for x in range(8):
                if x in kept or not costs[x] or (x in operands and known.issuperset(operands[x])):
                    known.add(x)
            return wanted <= known

        choices = itertools.chain.from_iterable(itertools.combinations(range(8), n) for n in range(4))
        found = cut.cheapest_cut(wanted, operands, costs)
        assert suffices(found)
        assert sum(map(costs.get, found)) == min(sum(map(costs.get, kept)) for kept in choices if suffices(kept))
