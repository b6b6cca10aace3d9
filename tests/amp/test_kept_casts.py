"""In inference, autocast casts a weight once for each value that it has, and holds no copy that is of no use."""

import gc

import pytest
from oracle import compare, noise
from weights import seeded

import lazygrad
from lazygrad import nn
from lazygrad.amp.autocast_mode import clear_autocast_cache
from lazygrad.core.kept_casts import USES_AFTER_CHANGE
from lazygrad.engine import recorder
from lazygrad.runtime.counters import counters

COPY = 64 * 64 * 2  # bytes


def infer(function, x, mode=lazygrad.no_grad, **options):
    with mode(), lazygrad.autocast(x.device.type, lazygrad.bfloat16, **options):
        return function(x).float().tolist()


def held():
    recorder.flush_held()
    gc.collect()
    return counters.bytes_in_use


@pytest.fixture
def layer(device):
    layer = seeded(lazygrad, nn.Linear(64, 64, bias=False), device)
    layer.weight.realize()
    return layer


@pytest.fixture
def x(device):
    return noise(lazygrad, device, 4, 64).realize()


@pytest.mark.parametrize("mode", [lazygrad.no_grad, lazygrad.inference_mode])
@pytest.mark.parametrize("view", [lambda w: w, lambda w: w.T, lambda w: w.chunk(2, 1)[1]], ids=["whole", "T", "half"])
def test_a_weight_is_cast_once(layer, x, mode, view):
    def call(x):
        return x @ view(layer.weight)

    before, first = held(), infer(call, x, mode)
    assert held() == before
    assert infer(call, x, mode) == first
    assert held() == before + view(layer.weight).numel() * 2
    x = x.bfloat16().realize()
    with mode(), lazygrad.autocast(x.device.type, lazygrad.bfloat16):
        assert ["cast" in k.name for k in lazygrad.kernels(call(x), backend="cuda")] == [False]
    assert infer(call, x, mode) == first


def test_weights_of_all_shapes_share_the_plans_of_their_casts(device):
    model = nn.Sequential(*(nn.Linear(n, n + 1) for n in range(3, 9))).to(device)
    x, *_ = lazygrad.realize(noise(lazygrad, device, 2, 3), *model.parameters())
    first, plans = infer(model, x), counters.plans_built
    assert [infer(model, x) for _ in range(3)] == [first] * 3
    assert counters.plans_built <= plans + 3


WRITES = {
    "data": lambda layer, x: layer.weight.data.mul_(2).sum(),
    "row": lambda layer, x: layer.weight.data[3].add_(1),
    "new data": lambda layer, x: setattr(layer.weight, "data", layer.weight.data + 1),
    "state dict": lambda layer, x: layer.load_state_dict({"weight": layer.weight.detach() + 1}),
}


@pytest.mark.parametrize("how", [*WRITES, "optimizer", "jitted data", "jitted optimizer"])
def test_a_write_drops_the_copy(layer, x, how):
    optimizer = lazygrad.optim.SGD(layer.parameters(), 0.5)

    def train(layer, x):
        layer(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    plain = (WRITES | {"optimizer": train})[how.removeprefix("jitted ")]
    write = lazygrad.jit(plain) if "jitted" in how else plain
    for _ in range(3):
        write(layer, x)
    before = held()
    for _ in range(2):
        seen = [infer(layer, x) for _ in range(USES_AFTER_CHANGE)]
        assert held() == before + COPY
        write(layer, x)
        layer.weight.realize()
        assert held() == before
        assert seen[-1] != infer(layer, x) == infer(layer, x, cache_enabled=False)


def test_writes_through_numpy_show():
    layer, x = seeded(lazygrad, nn.Linear(4, 4), "cpu"), noise(lazygrad, "cpu", 2, 4)
    for _ in range(2):
        for _ in range(USES_AFTER_CHANGE + 1):
            infer(layer, x)
        array = layer.weight.detach().numpy()
        for _ in range(3):
            array += 1
            assert infer(layer, x) == infer(layer, x, cache_enabled=False)
        array += 1
        del array
        assert infer(layer, x) == infer(layer, x, cache_enabled=False)


def test_one_block_leaves_no_copy(layer, x):
    before = held()
    with lazygrad.no_grad(), lazygrad.autocast(x.device.type, lazygrad.bfloat16):
        layer(layer(layer(x))).tolist()
        assert held() == before + COPY
    assert held() == before


@pytest.mark.parametrize("end", ["training", "clearing", "dying"])
def test_the_copy_is_freed(layer, x, end):
    before = held()
    assert infer(layer, x) == infer(layer, x) and held() == before + COPY
    if end == "training":
        infer(layer, x, lazygrad.enable_grad)
    elif end == "clearing":
        clear_autocast_cache()
    else:
        del layer.weight
    assert held() == before - 2 * COPY * (end == "dying")


def test_an_optimizer_still_updates_in_place(layer, x):
    layer.weight.grad = lazygrad.ones_like(layer.weight).realize()
    assert infer(layer, x) == infer(layer, x)
    handle = layer.weight._value().buffer.handle
    lazygrad.optim.SGD(layer.parameters(), 0.5).step()
    assert layer.weight.realize()._value().buffer.handle == handle


def test_slices_do_not_add_up(layer, x):
    before = held()
    for start in [*range(32)] * 2:
        infer(lambda x, start=start: x[:, :32] @ layer.weight[start : start + 32], x)
    assert held() <= before + 2 * COPY


def test_results_and_strides_are_pytorchs():
    def program(T, device):
        conv, results = seeded(T, T.nn.Conv2d(3, 4, 2)).to(memory_format=T.channels_last), []
        for dtype in (T.bfloat16, T.float16) * 3:
            with T.no_grad(), T.autocast("cpu", dtype):
                y = conv(noise(T, device, 2, 3, 4, 4))
            results.append((y.tolist(), y.dtype == dtype, y.stride()))
        return results

    compare(program, atol=5e-2)
