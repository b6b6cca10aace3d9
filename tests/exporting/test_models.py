"""Exported functions give what they give in Python, on other inputs than the examples."""

import collections
import copy
import dataclasses
import re

import pytest
from conftest import EVERYWHERE
from exporting.linking import Linked, assert_same, exported
from oracle import computed

import lazygrad as torch
import lazygrad.nn.functional as F
from lazygrad import models, nn
from lazygrad.graph import dtypes
from lazygrad.runtime.llvm.host import host_target

slow = pytest.mark.skipif(not EVERYWHERE, reason="LAZYGRAD_TEST_ALL=1 runs it")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 32), nn.Linear(32, 50, bias=False)
        layer = nn.TransformerEncoderLayer(32, 4, 48, activation="gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        return self.head(self.encoder(self.embedding(ids) + torch.arange(ids.shape[1]).sin()[:, None], mask))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        first = nn.Conv2d(3, 9, 3, 2, 1), nn.BatchNorm2d(9), nn.ReLU(inplace=True)
        self.body = nn.Sequential(*first, nn.Conv2d(9, 9, 3, 1, 1), nn.BatchNorm2d(9), nn.Dropout())
        self.shortcut = nn.Conv2d(3, 9, 1, 2)
        for norm in self.body[1], self.body[4]:
            norm.running_mean.normal_()
            norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        y = self.body(x)
        y += self.shortcut(x)
        return F.max_pool2d(y.relu(), 2), F.adaptive_avg_pool2d(y, 1)


@slow
@pytest.mark.parametrize("threads", [1, 3])
def test_a_transformer(threads, tmp_path):
    model, (example, ids) = Transformer().eval(), torch.randint(50, (2, 3, 13))
    for parameter in model.encoder.parameters():  # or the layers, which are copies, would share their weights
        parameter.data += 0.1 * torch.randn_like(parameter)
    linked = exported(model, example, tmp_path, threads=threads)
    assert_same(linked(ids), model(ids), 1e-4)
    assert linked.weights.stat().st_size < 1.05 * sum(x.nbytes for x in model.parameters())  # tied ones count once


def test_a_residual_block_from_any_device(device, tmp_path):
    with torch.device(device):
        model, (example, x) = Residual().eval(), torch.randn(2, 2, 3, 11, 13)
    assert_same(exported(model, (example,), tmp_path)(x), model(x), 1e-4)


@slow
@pytest.mark.parametrize("cpu", ["sse2", "avx2", "avx512"])
def test_each_cpu(cpu, tmp_path):
    if cpu.replace("512", "512vl") not in host_target().features:
        pytest.skip(f"this CPU lacks {cpu}")
    model = Residual().eval()

    def fn(x):
        return *model(x), x.double().round().sin(), x.half() * 3, x.bfloat16().floor(), x.fmod(0.3)

    example, x = torch.randn(2, 2, 3, 11, 13)
    assert_same(exported(fn, example, tmp_path, cpu=cpu)(x), fn(x), 1e-4)


@slow
def test_a_recurrent_network_with_its_state_outside(tmp_path):
    model = nn.LSTM(5, 7, 2, batch_first=True)
    x, h, c = torch.randn(3, 4, 5), torch.randn(2, 3, 7), torch.randn(2, 3, 7)
    linked = exported(model, (x * 0, (h * 0, c * 0)), tmp_path)
    y, state = model(x, (h, c))
    assert_same(linked(x, h, c), (y, *state))


@slow
def test_gradients_of_the_inputs(tmp_path):
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))

    def forces(x):
        return torch.autograd.grad(model(x.requires_grad_()).sum(), x)

    x = torch.randn(5, 3)
    assert_same(exported(forces, torch.zeros(5, 3), tmp_path)(x), forces(x))


def test_all_dtypes(tmp_path):
    others = [(torch.rand(7) * 3).to(dtype) for dtype in dtypes.REAL]

    def fn(*tensors):
        return [x * other for x, other in zip(tensors, others, strict=True)]

    given = [(torch.rand(3, 7) * 6).to(dtype) for dtype in dtypes.REAL]
    linked = exported(fn, list(map(torch.zeros_like, given)), tmp_path)
    assert_same(linked(*given), fn(*given), 0)
    types = "bool uint8_t int8_t int16_t int32_t int64_t uint16_t uint16_t float double"
    assert re.findall(r"const (\w+) \*in_", linked.header) == types.split()


def test_outputs_that_need_no_work(tmp_path):
    weight = torch.randn(2, 3)

    def fn(x, unused, empty):
        y = x + 1
        return x, weight, y, y, y.view(-1), x.T, torch.ones(2), empty, empty.sum(), x[:0], x.sum(), weight[1]

    given = torch.randn(2, 3), torch.randn(4), torch.randn(0, 5)
    assert_same(exported(fn, tuple(map(torch.zeros_like, given)), tmp_path)(*given), fn(*given))


def test_examples_are_not_told_apart_by_identity_or_storage(tmp_path):
    weight = torch.randn(4, 4)

    def fn(a, b, c, d):
        return a - 2 * b + 3 * c + d * weight

    linked, given = exported(fn, (weight, weight, weight.T, weight[0].expand(4, 4)), tmp_path), torch.randn(4, 4, 4)
    assert_same(linked(*given), fn(*given))


def test_a_pending_weight_that_comes_from_the_example(tmp_path):
    example = torch.randn(6, 4)
    mean, x = example.mean(0), torch.randn(6, 4)
    assert_same(exported(lambda x: x - mean, example, tmp_path)(x), x - mean)


def test_a_write_to_an_input_reaches_neither_the_example_nor_the_caller(tmp_path):
    def fn(x, places):
        x[places] = 5.0
        x[1:3] += 1
        return x.mul_(2), x.cumsum(0)

    example, x, places = torch.zeros(9), torch.randn(9), torch.tensor([7, 2])
    assert_same(exported(fn, (example, torch.tensor([0, 1])), tmp_path)(x, places), fn(x.clone(), places))
    assert example.tolist() == [0] * 9


def test_nested_tensors_are_named_after_their_places(tmp_path):
    @dataclasses.dataclass
    class Result:
        total: torch.Tensor
        absent: None
        best: tuple

    Pair = collections.namedtuple("Pair", "left right")

    def fn(pair, mask=None, *, extra):
        return Result(pair.left + extra["scale"][0], None, pair.right.max(0))

    a, b, c = torch.randn(3, 4)
    linked = exported(fn, {"pair": Pair(a, a), "mask": None, "extra": {"scale": [a]}}, tmp_path)
    names = "in_pair_left in_pair_right in_extra_scale_0 out_total out_best_values out_best_indices"
    assert re.findall(r"\*((?:in|out)_\w+)", linked.header) == names.split()
    assert_same(linked(a, b, c), (a + c, *b.max(0)))


def test_a_jitted_function_under_autocast(tmp_path):
    model, x = nn.Linear(6, 5), torch.randn(3, 6)
    fn = torch.jit(torch.autocast(x.device.type, torch.bfloat16)(model))
    fn(x * 0)
    assert_same(exported(fn, x * 0, tmp_path)(x), fn(x), 1e-2)


def test_an_example_with_history_in_anomaly_mode(tmp_path):
    example, x = nn.Linear(3, 3)(torch.ones(3)), torch.randn(3)
    with torch.autograd.detect_anomaly():
        linked = exported(nn.Sequential(nn.ReLU(inplace=True), linear := nn.Linear(3, 2)), example, tmp_path)
        assert torch.is_anomaly_enabled()
    assert_same(linked(x), linear(x.relu()))


@slow
def test_a_language_model_with_its_cache_outside(tmp_path):
    sizes = {"vocab_size": 40, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 12}
    model = models.from_config({"model_type": "gpt2", **sizes}).eval().requires_grad_(False)

    def step(ids, start, cache):
        return model(ids, cache=cache, start=start), cache

    linked = exported(step, (torch.tensor([[0]]), torch.tensor(0), model.new_cache(1, 12)), tmp_path)
    text, cache = torch.tensor([[7, 3, 39, 0]]), [x for pair in model.new_cache(1, 12) for x in pair]
    for n, wanted in enumerate(model(text).split(1, dim=1)):
        logits, *cache = linked(text[:, n : n + 1], torch.tensor(n), *map(torch.as_tensor, cache))
        assert_same([logits], wanted)


def test_a_cache_and_a_note_in_a_module_are_no_state(tmp_path):
    class Caching(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(5.0).exp() * torch.tensor([1, 2, 3, 4, 5])
            self.last = x * self.table
            return self.last

    model, x = Caching(), torch.randn(5)
    linked = exported(model, torch.zeros(5), tmp_path)
    assert model.table is None and not hasattr(model, "last")
    assert_same(linked(x), model(x))


def test_an_index_out_of_range_is_an_error_code(tmp_path):
    table, good = nn.Embedding(10, 3), torch.tensor([9, 0])
    linked = exported(table, torch.tensor([10, 10]), tmp_path)
    for bad in 10, -1, 1 << 40:
        linked(torch.tensor([3, bad]), expect="ERROR_RANGE")
        assert_same(linked(good), table(good))


def test_an_earlier_bad_index_is_raised_and_not_exported(tmp_path):
    weight = torch.arange(3.0)[computed(torch, [5])]
    with pytest.raises(IndexError):
        torch.export(lambda x: x * weight, torch.ones(1), tmp_path)
    assert not list(tmp_path.iterdir())


def test_retrained_weights_need_no_new_object(tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), torch.randn(2, 4)
    linked, other = exported(model, x, tmp_path / "first"), copy.deepcopy(model)
    for parameter in reversed(list(other.parameters())):  # the order of the updates does not matter
        nn.init.normal_(parameter)
    torch.export(other, x, tmp_path / "second", threads=2)
    code, linked.handle = linked.load(tmp_path / "second/model.weights")
    assert code == 0
    assert_same(linked(x), other(x))
    assert_same(Linked(tmp_path / "first")(x), model(x))
