"""Threads that train models of their own, forked workers, and a compiler that fails."""

import copy
import itertools
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import lazygrad as lg
from lazygrad import nn
from lazygrad.core.aliasing import writes
from lazygrad.engine import recorder
from lazygrad.runtime.backends import open_device
from lazygrad.runtime.compiler import CompileError
from lazygrad.tracing import function


def training(device, seed, wrap=lambda step: step):
    """A function that trains for some steps and gives the losses. Its data and weights depend on the seed alone."""
    lg.manual_seed(seed)
    with lg.device(device):
        model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
        inputs, labels = lg.randn(12, 6), lg.randint(3, (12,))
    lg.realize(inputs, labels, *model.parameters())
    optimizer, generator = lg.optim.Adam(model.parameters(), lr=0.01 * (1 + seed)), lg.Generator().manual_seed(seed)

    @wrap
    def step():
        optimizer.zero_grad()
        noise = lg.rand(12, 6, generator=generator, device=device)
        loss = nn.functional.cross_entropy(model(inputs + noise), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return lambda steps: [step().item() for _ in range(steps)]


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def test_threads_train_as_they_would_alone(device, frequent_switches):
    def runs():
        return [training(device, seed, lg.jit if seed % 2 else lambda step: step) for seed in range(4)]

    def train(run):
        start.wait()
        return run(30)

    start = threading.Barrier(4)
    with ThreadPoolExecutor(4) as threads:  # first, so that they also trace and compile side by side
        together = list(threads.map(train, runs()))
    np.testing.assert_allclose(together, [run(30) for run in runs()], rtol=1e-5)
    assert all(losses[-1] < losses[0] for losses in together)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_trains_or_says_why_not(device):
    def work():
        for action in lambda: run(3), lambda: lg.ones(2, device=device).tolist(), lambda: training("cpu", 0)(2):
            try:
                results.put(action())
            except RuntimeError as error:
                results.put(str(error))

    run, context = training(device, 0), multiprocessing.get_context("fork")
    run(2)
    results = context.Queue()
    worker = context.Process(target=work, daemon=True)
    worker.start()
    inherited, new, on_cpu = (results.get(timeout=300) for _ in range(3))
    worker.join()
    later = run(3)
    if device == "cpu":
        assert (inherited, new) == (later, [1, 1])
    else:
        assert "was forked after" in inherited and "was forked after" in new
    assert on_cpu == training("cpu", 0)(2) and worker.exitcode == 0


@pytest.mark.parametrize("error", [CompileError, KeyboardInterrupt])
@pytest.mark.parametrize("wrap", [lambda step: step, lg.jit], ids=["lazy", "jit"])
def test_a_failed_compile_leaves_tensors_usable(device, monkeypatch, wrap, error):
    def fail(sources):
        raise error

    x, weight = lg.tensor([1.0, 2.0], device=device), lg.tensor([3.0, 4.0], device=device, requires_grad=True)
    optimizer = lg.optim.SGD([weight], lr=1)

    @wrap
    def step():
        optimizer.zero_grad()
        (weight * x).sum().backward()
        optimizer.step()

    with monkeypatch.context() as patches, pytest.raises(error):
        patches.setattr(open_device(device), "build", fail)
        step()
    assert weight.tolist() == [2, 2]  # the step stayed pending
    step()
    assert weight.tolist() == [1, 0]


ROW_WRITES = {
    "row": lambda x, i: x.__setitem__(i, lg.ones(2, device=x.device)),
    "add": lambda x, i: x[i].add_(1),
    "index": lambda x, i: x.__setitem__(lg.tensor([i], device=x.device), 1.0),
    "out": lambda x, i: lg.add(x[i], 1, out=x[i]),
    "index_add": lambda x, i: x.index_add_(0, lg.tensor([i], device=x.device), lg.ones(1, 2, device=x.device)),
}


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("write", ROW_WRITES.values(), ids=ROW_WRITES)
def test_threads_that_write_their_own_rows_lose_none(write, is_shared, device, frequent_switches):
    x = lg.zeros(120, 2, device=device)
    array = x.numpy() if is_shared else None
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: write(x, i), range(len(x))))
    assert x.tolist() == [[1, 1]] * len(x) and (array is None or array.all())


def preempted(work, other, at):
    """Run `work`, and all of `other` in a thread at its `at`th unlocked call or return. False if it has fewer."""
    events = itertools.count(1)

    def switch(frame, event, argument):
        is_locked = writes.lock._is_owned() or recorder.lock._is_owned()
        if event in ("call", "c_return") and not is_locked and next(events) == at:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(other).result()

    before = sys.getprofile()
    sys.setprofile(switch)
    try:
        work()
    finally:
        sys.setprofile(before)
    return next(events) > at


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.numpy()[0].fill(1),
        lambda x: x[0].numpy().fill(1),
        lambda x: np.from_dlpack(x)[0].fill(1),
        lambda x: x[0].copy_(copy.deepcopy(x)[0] + 1),
    ],
    ids=["numpy", "view", "dlpack", "deepcopy"],
)
def test_no_write_is_lost_wherever_another_thread_takes_over(write):
    for at in itertools.count(1):
        x = lg.from_numpy(np.zeros((2, 2), np.float32)).cpu()
        if not preempted(partial(write, x), partial(x.index_fill_, 0, lg.tensor([1], device="cpu"), 1), at):
            break
        assert x.tolist() == [[1, 1], [1, 1]], at
    assert at > 10


def test_threads_that_add_to_one_gradient_lose_nothing(device, frequent_switches):
    w = lg.zeros(3, device=device, requires_grad=True)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: w.sum().backward(), range(200)))
    assert w.grad.tolist() == [200] * 3


def test_jitted_functions_in_threads_write_their_own_rows(device, frequent_switches):
    x, add = lg.zeros(4, 3, device=device), lg.jit(lambda row: row.add_(1).sum())

    def work(number):
        for _ in range(100):
            add(x[number]) if number else x[number].add_(1)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert x.tolist() == [[100] * 3] * 4


@pytest.mark.parametrize(
    "meddle",
    [lambda x: x.tolist(), lambda x: x[1].add_(10), lambda x: x[1].add_(10).realize()],
    ids=["read", "write", "both"],
)
def test_a_replay_repeats_nothing_that_another_thread_did_during_the_trace(meddle, device, monkeypatch):
    def run(wrap):
        x = lg.zeros(2, device=device)
        step = wrap(lambda: x[0].add_(1) * 2)
        return x, step

    x, step = run(lg.jit)
    expected, plain = run(lambda step: step)
    close_guards = function._close_guards

    def after_the_function(*arguments):
        monkeypatch.undo()
        threads.submit(meddle, x).result()
        close_guards(*arguments)

    with ThreadPoolExecutor(1) as threads:
        monkeypatch.setattr(function, "_close_guards", after_the_function)
        assert [step().item() for _ in range(4)] == [plain().item() for _ in range(4)]
    meddle(expected)
    assert x.tolist() == expected.tolist()
