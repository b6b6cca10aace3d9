"""A program that does not fit its device moves tensors to the host, and gets the same numbers."""

import gc

import numpy as np
import pytest
from oracle import computed, noise
from runtime.handwritten import run_python

import lazygrad as torch
from lazygrad.engine.memory import pressure
from lazygrad.engine.plans.bound import BoundPlan
from lazygrad.runtime.backends import open_device
from lazygrad.runtime.memory import Buffer
from lazygrad.settings import Settings

nn, F = torch.nn, torch.nn.functional


@pytest.fixture
def limit(device, monkeypatch):
    """Allows the device so many bytes more than it holds now, for the length of the test."""
    opened = open_device(device)
    for name in ("capacity", "is_capped"):
        monkeypatch.setattr(opened.pool, name, getattr(opened.pool, name))

    def cap(nbytes):
        gc.collect()
        torch.cuda.empty_cache()
        opened.pool.cap(torch.cuda.memory_allocated(device) + nbytes)
        torch.cuda.reset_peak_memory_stats(device)
        return opened.pool.capacity

    yield cap
    if opened.offloader is not None:  # tensors that outlive the test come back
        opened.pool.capacity = 1 << 60
        stored = [x for x in gc.get_objects() if type(x) is Buffer and x.saved is not None]
        opened.offloader.bring_back(stored)
        for buffer in stored:
            buffer.saved = None
        opened.offloader = None


@pytest.fixture
def gpu(device):
    if device == "cpu":
        pytest.skip("a CPU has nowhere to move tensors to")
    return device


def clear_out(gpu):
    """What earlier tests left on the device would be the first to leave it."""
    gc.collect()
    with pytest.raises(torch.OutOfMemoryError):
        pressure.offloader(open_device(gpu)).with_room(refuse, 1 << 20)


def refuse():
    raise torch.OutOfMemoryError


def trainer(device, optimizer_class=torch.optim.AdamW, depth=6):
    torch.manual_seed(0)
    layers = [x for _ in range(depth) for x in (nn.Linear(64, 64, bias=False), nn.BatchNorm1d(64), nn.Dropout(0.1))]
    model = nn.Sequential(*layers).to(device)
    optimizer = optimizer_class(model.parameters(), lr=0.01)

    def step(x):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), x.argmax(1))
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, step


def train(device, wrap):
    model, step = trainer(device)
    step, x = wrap(step), noise(torch, device, 128, 64)
    return [step(x).item() for _ in range(5)], {name: x.tolist() for name, x in model.state_dict().items()}


@pytest.mark.parametrize("wrap", [lambda step: step, torch.jit], ids=["plain", "jit"])
@pytest.mark.parametrize("share", [0.5, 0.25])
def test_training_under_a_part_of_its_peak_gives_the_same_bits(gpu, limit, share, wrap):
    limit(1 << 40)
    held = torch.cuda.memory_allocated(gpu)
    expected = train(gpu, wrap)
    capacity = limit(int((torch.cuda.max_memory_allocated(gpu) - held) * share))
    assert train(gpu, wrap) == expected
    assert torch.cuda.max_memory_reserved(gpu) <= capacity


def test_the_least_recently_used_tensor_leaves_and_comes_back(gpu, limit):
    clear_out(gpu)
    limit(3 * 65536 + 4096)
    a, b, c = (torch.tensor(np.full(16384, n, np.float32), device=gpu) for n in range(3))
    d = torch.tensor(np.full(16384, 3, np.float32), device=gpu)

    def away():
        return [x._value().buffer.handle is None for x in (a, b, c, d)]

    assert away() == [True, False, False, False]
    b.add_(10).realize()
    a.add_(10).realize()
    assert away() == [False, False, True, False]
    assert [(x.tolist()[-1], x.mean().item()) for x in (a, b, c, d, a)] == [(n, n) for n in (10, 11, 2, 3, 10)]
    assert "Moved to the host" in torch.cuda.memory_summary(gpu)


def test_tensors_that_the_collector_ignores_leave_too(gpu, limit):
    x = torch.tensor(np.arange(16384, dtype=np.float32), device=gpu)
    gc.freeze()
    try:
        clear_out(gpu)
    finally:
        gc.unfreeze()
    assert x._value().buffer.handle is None and x.tolist() == list(range(16384))


class Momentum(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            velocity = self.state[p].setdefault("velocity", torch.zeros_like(p))
            p.sub_(velocity.mul_(0.9).add_(p.grad), alpha=self.defaults["lr"])


@pytest.mark.parametrize("optimizer_class", [torch.optim.AdamW, Momentum])
def test_steps_that_cannot_fit_leave_no_trace(device, limit, optimizer_class):
    if device != "cpu" and optimizer_class is Momentum:
        pytest.skip("the device makes no difference to a user's optimizer")
    limit(3 << 20)
    x, results = noise(torch, device, 128, 64), []
    for tries_too_much in False, True:
        model, step = trainer(device, optimizer_class, depth=1)
        for _ in range(2):
            if tries_too_much:
                with pytest.raises(torch.OutOfMemoryError, match=r"MiB.*\(LAZYGRAD_MEMORY_LIMIT\)"):
                    step(x.repeat(128, 1))
            torch.manual_seed(1)
            step(x)
        results.append([t.tolist() for name, t in model.state_dict().items() if "tracked" not in name])
    for got, want in zip(*results, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-6)


def test_a_bad_index_is_still_reported_after_memory_has_run_out(device, limit):
    limit(1 << 20)
    x = torch.arange(4.0, device=device)
    picked = x[computed(torch, [7], device)]
    with pytest.raises(torch.OutOfMemoryError):
        (picked + torch.ones(1 << 20, device=device)).tolist()
    with pytest.raises(IndexError):
        picked.tolist()
    assert x.tolist() == [0, 1, 2, 3]


def test_an_interrupted_plan_leaves_its_inputs_as_they_were(gpu, limit, monkeypatch):
    clear_out(gpu)
    limit(3 * 65536)
    tensors = [torch.tensor(np.full(16384 - 8 * n, n, np.float32), device=gpu) for n in range(5)]
    for x in tensors:
        x.add_(1)
    launch, left = BoundPlan.launch, [True] * 3

    def interrupted(*arguments):
        if not left:
            raise KeyboardInterrupt
        left.pop()
        return launch(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(BoundPlan, "launch", interrupted)
        torch.realize(*tensors)
    assert [x.mean().item() for x in tensors] == [1, 2, 3, 4, 5]


def test_the_variable_caps_the_default_device(device):
    code = f"""
        import lazygrad as torch
        x = torch.arange(3.0).realize()
        try:
            torch.ones(1000, 1000).realize()
        except torch.cuda.OutOfMemoryError as error:
            print("3.81 MiB" in str(error), "1.00 MiB" in str(error), x.tolist())
        print(torch.cuda.memory_allocated("{device}"))
    """
    output = run_python(code, LAZYGRAD_BACKEND=device, LAZYGRAD_MEMORY_LIMIT="1MiB")
    assert output.splitlines() == ["True True [0.0, 1.0, 2.0]", "256"]


def test_how_a_limit_is_written():
    def read(text):
        return Settings.read({"LAZYGRAD_MEMORY_LIMIT": text}).memory_limit

    assert list(map(read, ["6GB", "1.5 gib", "512M", "4096", " "])) == [6 * 10**9, 3 << 29, 512 * 10**6, 4096, None]
    for text in "0", "-1GB", "GB", "6 apples", "1e9", "50%":
        with pytest.raises(RuntimeError, match="LAZYGRAD_MEMORY_LIMIT=.* such as 6GB"):
            read(text)
