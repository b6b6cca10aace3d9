"""Long programs: no recursion, few kernels, and work in proportion to their length."""

import cProfile
import pstats
import runpy
from pathlib import Path

import pytest
from conftest import EVERYWHERE
from oracle import compare, noise

import lazygrad as lg
from lazygrad.schedule.fusion import fuse

PROGRAMS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "growth.py"))["PROGRAMS"]
SLOW = pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")


def joined(T, x):
    return T.stack([row * (n / 8) for n, row in enumerate(x.unbind())], 1)


def uneven(T, x):
    return T.cat([x[n : n + 1 + n % 2] for n in range(len(x) - 1)]).sin()


def written(T, x):
    y = x.clone()
    for n in range(1, len(x)):
        y[n] = y[n - 1] * 0.5 + x[n]
    return y


def gathered(T, x):
    """Its kernels differ only in the buffers that their indices come from."""
    for n in range(4):
        x = x[T.tensor([(k * (n + 2)) % len(x) for k in range(len(x))], device=x.device)].cumsum(1)
    return x


@pytest.mark.parametrize("function", [joined, gathered, *(pytest.param(f, marks=SLOW) for f in (uneven, written))])
def test_calls_that_differ_in_a_number_share_their_kernels(function, device):
    def program(T, device):
        x = noise(T, device, 150, 5).requires_grad_()
        y = function(T, x)
        (y * noise(T, device, *y.shape)).sum().backward()
        if T is lg:
            assert len({kernel.source for kernel in lg.kernels(y, x.grad)}) < 50
        return y, x.grad

    compare(program, device, rtol=1e-4, atol=1e-4)


def test_reads_and_writes_all_along_a_chain_of_views(device):
    def program(T, device):
        whole = rest = noise(T, device, 50, 3)
        total = 0
        for _ in range(49):
            total, rest = total + rest[0], rest.T[:, 1:].T
        rest.mul_(2)
        return total, whole

    compare(program, device)


@pytest.mark.parametrize("stretch", [1, 3, 7])
def test_a_program_is_fused_a_stretch_at_a_time(stretch, device, monkeypatch):
    """That bounds the memory of fusion. A stretch may end inside a softmax, or between an update and its gradient."""
    run, lengths = fuse._Fusion.run, []

    def counted(self, loops):
        loops = list(loops)
        lengths.append(len(loops))
        return run(self, loops)

    monkeypatch.setattr(fuse, "STRETCH", stretch)
    monkeypatch.setattr(fuse._Fusion, "run", counted)

    def program(T, device):
        x, w = noise(T, device, 6, 8), noise(T, device, 8, 8, seed=1, grad=True)
        optimizer = T.optim.SGD([w], lr=0.1, momentum=0.9)
        for _ in range(2):
            optimizer.zero_grad()
            y = T.nn.functional.layer_norm(written(T, x @ w), (8,)).softmax(1)
            (joined(T, y) @ x).square().sum().backward()
            optimizer.step()
        return y, w

    compare(program, device, rtol=1e-4, atol=1e-4)
    assert max(lengths) == stretch


def test_deep_graphs_are_recorded_printed_and_freed_without_recursion():
    x = lg.ones(2, 2, requires_grad=True)
    y = x
    for _ in range(2000):
        y = y.T.view(2, 2)
    y.sum().backward()
    assert "grad_fn" in repr(y) and x.grad.tolist() == [[1, 1], [1, 1]]
    del y


@SLOW
@pytest.mark.parametrize("name", PROGRAMS)
def test_python_calls_grow_in_proportion(name):
    def step(calls):
        x = lg.eye(16, device="cpu").realize().requires_grad_()
        loss = PROGRAMS[name](x, calls).sum()
        lg.kernels(loss, *lg.autograd.grad(loss, x))

    counts = []
    for calls in 200, 800:
        step(calls)  # fills the caches
        profile = cProfile.Profile()
        profile.runcall(step, calls)
        counts.append(pstats.Stats(profile).total_calls)
    assert counts[1] < 5.5 * counts[0]
