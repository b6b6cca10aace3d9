"""L-BFGS evaluates the points that PyTorch's does."""

import pytest
from conftest import EVERYWHERE
from oracle import compare

slow = pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")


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
