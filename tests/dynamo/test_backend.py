"""Programs under `torch.compile(backend="lazygrad")`: training, shapes, memory, fallbacks and errors."""

import contextlib
import copy
import gc
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import lazygrad
from lazygrad.dynamo import backend, memory, region
from lazygrad.engine import recorder
from lazygrad.engine.flush.executor import Executor
from lazygrad.engine.plans import tuner
from lazygrad.engine.plans.bound import BoundPlan
from lazygrad.runtime.backends import open_device
from lazygrad.settings import settings


def test_the_entry_point_names_the_backend():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    group = "torch_dynamo_backends"
    assert EntryPoint("lazygrad", project["entry-points"][group]["lazygrad"], group).load() is backend


def test_a_network_trains_as_in_eager(compiled, fallbacks, device):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 3), nn.Flatten(), nn.Linear(64, 5)
    model = nn.Sequential(*layers).to(device)
    x, labels = torch.randn(6, 3, 8, 8).to(device), torch.randint(5, (6,)).to(device)

    def train(model, run):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.05), []
        for _ in range(3):
            optimizer.zero_grad()
            losses.append(F.cross_entropy(run(x), labels))
            losses[-1].backward()
            optimizer.step()
        return losses, model.state_dict()

    twin = copy.deepcopy(model)
    assert_close(train(model, compiled(model)), train(twin, twin))
    assert fallbacks() == [] and gc.isenabled()


def test_changing_shapes_stop_needing_plans(compiled, device):
    def function(x, w):
        q = (x.T @ w).view(1, -1, 2, 4).transpose(1, 2)
        y = F.scaled_dot_product_attention(q, q, q, is_causal=True)[:, :, 1:].flatten(1)
        return y / y.shape[1], y.shape[1] + 1

    fast, w, built = compiled(function, dynamic=True), torch.randn(8, 8).to(device).requires_grad_(), []
    for length in 11, 13, 19, 17, 23, 12, 30:
        x = torch.randn(8, 2, length).to(device)[:, 0]  # its stride changes too
        got, want = fast(x, w), function(x, w)
        assert_close(got, want)
        assert_close(*(torch.autograd.grad(y.square().sum(), w) for y, _ in (got, want)))
        built.append(lazygrad.stats().plans_built)
    assert built[2] == built[-1]


def test_kernels_use_the_tensors_memory_whatever_its_layout(compiled, monkeypatch, device):
    addresses, launch = [], BoundPlan.launch

    def noting(self, buffers, *rest):
        addresses.extend(x.handle for x in buffers)
        return launch(self, buffers, *rest)

    monkeypatch.setattr(BoundPlan, "launch", noting)
    base, alignment = torch.randn(20, 40).to(device), open_device(device).alignment
    views = [base, base.T, base[1:], base[3:, 1::3], base[2:, 3:30:2].T, base[:, 5:6], base[1:2, 1:2]]
    views += [base[0].expand(5, 40), base.flatten()[7:].unfold(0, 6, 2), base[1:1]]

    def function(*views):
        return [x * 2 + x.sum(1, keepdim=True) for x in views]

    got, want = compiled(function)(*views), function(*views)
    assert_close(got, want)
    for x, y, expected in zip(views[:-1], got, want, strict=False):
        assert y.stride() == expected.stride()
        assert x.data_ptr() // alignment * alignment in addresses and y.data_ptr() in addresses


def test_gradients_and_saved_tensors_keep_their_memory_until_they_are_dropped(compiled):
    def function(x, w):
        return ((x @ w).tanh() @ w).sin()

    fast, pool = compiled(function), open_device("cpu").pool
    inputs, w = torch.randn(3, 256, 256), (torch.randn(256, 256) / 16).requires_grad_()
    results = [fast(x, w) for x in inputs]
    gradients = [torch.autograd.grad(y.sum(), w)[0] for y in results]
    assert_close(gradients, [torch.autograd.grad(function(x, w).sum(), w)[0] for x in inputs], rtol=1e-4, atol=1e-3)
    assert results[0].untyped_storage().resizable()
    part, address = gradients[0][1:].numpy(), gradients[0].data_ptr()
    del gradients
    assert not pool.is_idle(address)
    del part
    assert pool.is_idle(address)


def test_writes_and_aliases_are_as_in_eager(compiled):
    def function(x, part, y):
        x.mul_(2)
        part.add_(1)
        z = x + y
        return y[1], z, z.T, z[1:, 2], x + y, y.clone(), y.T.clone(), y.T.contiguous()

    def outcome(function):
        x, y = torch.arange(12.0).view(3, 4), torch.arange(12.0).view(3, 4).sqrt()
        results = function(x, x[2], y)
        for n, result in enumerate(results):
            result += 10**n / 1000
        return x, y, results, [result.stride() for result in results]

    assert_close(outcome(compiled(function)), outcome(function))


def test_writes_to_many_inputs_are_one_call_and_read_the_old_values(compiled, monkeypatch, device):
    def function(a, b, c, count):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)
        c.T[1:].mul_(old.T[1:])
        count.add_(1)
        return a + c

    def outcome(function):
        inputs = *(torch.arange(12.0, device=device).view(3, 4) + n for n in range(3)), torch.tensor(0, device=device)
        return [function(*inputs) for _ in range(3)], inputs

    monkeypatch.setattr(torch, "_foreach_copy_", copies := mock.Mock(wraps=torch._foreach_copy_))
    assert_close(outcome(compiled(function)), outcome(function))
    assert 0 < copies.call_count <= 3 * 2  # one for each dtype


def test_what_we_lack_runs_in_pytorch_and_is_named(compiled, fallbacks, device):
    def function(x, w):
        image = F.conv2d(x, w).sin()
        spectrum = torch.fft.rfft(image).abs()
        return spectrum.sum(1) + image.cummax(2).values.mean(), image.as_strided((3, 3), (2, 5), 4) * 2

    x, w = torch.randn(2, 3, 6, 6).to(device), torch.randn(4, 3, 3, 3).to(device).requires_grad_()
    got, want = compiled(function)(x, w), function(x, w)
    assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert_close(*(torch.autograd.grad(a.sum() + b.sum(), w) for a, b in (got, want)), rtol=1e-4, atol=1e-4)
    assert "aten.cummax.default (1 of them), because it has no lowering" in fallbacks()


def test_integers_meet_a_float_in_pytorchs_default_dtype(compiled):
    def function(x):
        return x < 3.0000001, x + 1 == 16777216.0

    x = torch.tensor([3, 16777216])
    for dtype in torch.float64, torch.float32:
        torch.set_default_dtype(dtype)
        try:
            assert_close(compiled(function)(x), function(x))
        finally:
            torch.set_default_dtype(torch.float32)


def test_a_shape_may_depend_on_data(compiled):
    def function(x):
        return (x[x.sin() > 0] * 2).sum() + x.exp()

    fast = compiled(function)
    for x in torch.randn(2, 9):
        assert_close(fast(x), function(x))


def test_a_bad_index_raises_in_the_call(compiled):
    fast, table = compiled(lambda index, table: F.embedding(index + 1, table)), torch.randn(5, 3)
    with pytest.raises(IndexError, match="test_backend.py"):
        fast(torch.tensor([0, 4]), table)
    assert_close(fast(torch.tensor([0, 3]), table), table[[1, 4]])


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_dropout_follows_the_seed_and_its_gradient_has_the_same_mask(compiled, is_checkpointed):
    def attend(q, v):
        return F.scaled_dot_product_attention(q, q, v, dropout_p=0.25)

    def function(q, v, x):
        first = checkpoint(attend, q, v, use_reentrant=False) if is_checkpointed else attend(q, v)
        return first, attend(q, v), F.dropout(x, 0.25)

    q, v, x = torch.zeros(1, 32, 32), torch.eye(32)[None].requires_grad_(), torch.ones(32, 32, requires_grad=True)
    fast, runs = compiled(function), []
    for seed in 1, 2, 1:
        torch.manual_seed(seed)
        runs.append(fast(q, v, x))
    weights, others, dropped = runs[0]
    assert all(map(torch.equal, runs[0], runs[2])) and not any(map(torch.equal, runs[0], runs[1]))
    assert not torch.equal(weights, others)
    for kept in weights * 32, dropped:
        assert_close(kept.unique(), torch.tensor([0, 4 / 3]))
        assert 0.9 < kept.mean() < 1.1
    assert_close(torch.autograd.grad([weights, dropped], [v, x], [v, x]), (weights.mT, dropped))


def test_attention_works_inside_transforms_and_in_inference_mode(compiled):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x)

    def function(x):
        return attend(x), torch.vmap(attend)(x), torch.func.grad(lambda x: attend(x).square().sum())(x)

    x = torch.randn(2, 5, 8)
    assert_close(compiled(function)(x), function(x))
    with torch.inference_mode():
        assert_close(compiled(attend)(x), attend(x))


def test_autocast_gives_eagers_dtypes(compiled, device):
    def function(x, w):
        with torch.autocast(device, torch.bfloat16):
            return F.linear(x, w), F.scaled_dot_product_attention(x, x, x)

    x, w = torch.randn(1, 2, 5, 8).to(device), torch.randn(8, 8).to(device)
    assert_close(compiled(function)(x, w), function(x, w), rtol=2e-2, atol=2e-2)


def test_kernels_are_dumped_and_reported(compiled, tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "dump", tmp_path)
    with lazygrad.reporting(tmp_path / "report.html"):
        compiled(lambda x: (x @ x).relu())(torch.randn(8, 8))
    assert len(list(tmp_path.glob("*relu*.ll"))) == 1
    assert "test_backend.py" in (tmp_path / "report.html").read_text()


def test_max_autotune_measures_a_large_product(compiled, monkeypatch):
    contests = []
    monkeypatch.setattr(tuner.Tuner, "__call__", lambda self, contest: contests.append(contest) or 1)
    monkeypatch.setattr(recorder, "executor", Executor(None))
    x = torch.randint(-4, 5, (208, 208), generator=torch.Generator().manual_seed(0)).float()
    assert_close(compiled(lambda x: x @ x, mode="max-autotune")(x), x @ x)
    assert len(contests) == 1


def test_options_are_refused():
    with pytest.raises(ValueError, match="no options, but got max_autotune"):
        backend(None, [], options={"max_autotune": True})


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_kernels_wait_for_the_current_stream_and_it_waits_for_them(compiled, device):
    """Each side keeps the card busy for long enough that the other, if it did not wait, would read old values."""
    fast, stream = compiled(lambda x, w: x @ w @ w @ w + 1), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        x, w = torch.zeros(2048, 2048, device=device), torch.eye(2048, device=device)
        for value in range(1, 6):  # the later runs are CUDA graphs
            torch.cuda._sleep(1 << 25)
            result = fast(x.fill_(value), w)
            assert (result == value + 1).all()


def test_a_gpu_launches_in_the_order_of_the_current_stream_and_on_pytorchs_memory(compiled, monkeypatch):
    """The streams are mocks, and the CPU stands in for the device."""
    events, launch = mock.Mock(), BoundPlan.launch
    streams = SimpleNamespace(ExternalStream=lambda *_: events.ours, current_stream=lambda _: events.current)
    streams.device = contextlib.nullcontext
    monkeypatch.setattr(memory, "torch", SimpleNamespace(**vars(torch) | {"cuda": streams}))
    monkeypatch.setattr(region.Region, "place", memory.Gpu(torch.device("cpu"), 1))

    def noting(self, *arguments):
        events.launch(len(self.blocks) > 0)
        return launch(self, *arguments)

    def function(x, index):
        return (x @ x @ x)[index]

    monkeypatch.setattr(BoundPlan, "launch", noting)
    fast, x, index = compiled(function), torch.randn(16, 16), torch.tensor([3, 1])
    monkeypatch.setattr(open_device("cpu"), "allocate", events.allocate)
    assert_close(fast(x, index), function(x, index))
    waits = mock.call.ours.wait_stream(events.current), mock.call.current.wait_stream(events.ours)
    assert events.mock_calls == [waits[0], mock.call.launch(True), waits[1]]
    with pytest.raises(RuntimeError, match="out of"):
        fast(x, index + 20)
