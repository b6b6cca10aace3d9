"""Independent loops that share a launch on a GPU."""

import re

from oracle import compare, noise

import lazygrad
from lazygrad.schedule.fusion import bundle

F = lazygrad.nn.functional


def names(*tensors):
    return [x.name for x in lazygrad.kernels(*tensors, backend="cuda")]


def stack_of_layers(count, rows, width):
    shapes = [(rows, width), *[(width, width)] * count, *[(width,)] * count]
    x, *parameters = (x.requires_grad_() for x in lazygrad.realize(*(lazygrad.empty(*shape) for shape in shapes)))
    with lazygrad.autocast("cpu", lazygrad.bfloat16):
        for weight, scale in zip(parameters[:count], parameters[count:], strict=True):
            x = x + F.linear(F.rms_norm(x, (width,), scale), weight)
    return x, parameters


def test_a_training_step_casts_its_weights_in_one_launch_and_totals_its_norms_gradients_in_another():
    y, parameters = stack_of_layers(6, 4096, 256)
    found = names(*lazygrad.autograd.grad(y.square().sum(), parameters))
    assert found.count("bundle_linear") == 1 and "map_linear" not in found
    assert sum(x.startswith("reduce") and "norm_grad" in x for x in found) == 6


def test_weights_are_not_cast_early_where_that_would_take_more_memory():
    with lazygrad.no_grad():
        assert names(stack_of_layers(6, 64, 1024)[0]).count("map_cast") == 6


def test_adjacent_maps_share_a_launch_unless_one_reads_the_other():
    a, b, w = lazygrad.realize(*(lazygrad.empty(*x) for x in ((2048, 128), (1024, 128), (128, 64))))
    kinds = [x.partition("_")[0] for x in names(a.exp() @ b.sin().T)]
    assert kinds == ["bundle", "gemm"]
    first = a.exp()
    assert not any(x.startswith("bundle") for x in names(first @ w, (first.flip(0) + first) @ w))


def test_maps_and_sums_of_many_sizes_find_their_blocks(device, gpu_schedules):
    def program(T, device):
        shapes = [(1100, 1000), (40, 24), (7, 300), (300, 5), (64, 2), *((n * 97 + 1,) for n in range(7))]
        xs = [noise(T, device, *shape, seed=n) for n, shape in enumerate(shapes)]
        xs = T.realize(*xs) if T is lazygrad else xs
        results = [x.amax(0) + 1 if x.ndim > 1 else x * 2 for x in xs]
        if T is lazygrad:
            assert re.search(r"1[12] loops over", T.kernels(*results, backend="cuda")[-1].source)
            T.realize(*results)
        return results

    compare(program, device)


def test_a_step_with_every_kind_of_bundle_is_right(device, gpu_schedules, monkeypatch):
    monkeypatch.setattr(bundle, "MIN_POINTS", 0)

    def program(T, device):
        x, F = noise(T, device, 1100, 64), T.nn.functional
        weights = [(noise(T, device, 64, 64, seed=n) / 8).requires_grad_() for n in range(4)]
        scales = [noise(T, device, 64, seed=n, grad=True) for n in range(4)]
        if T is lazygrad:
            T.realize(x, *weights, *scales)
        for weight, scale in zip(weights, scales, strict=True):
            x = x + F.linear(F.rms_norm(x, (64,), scale), weight.tanh())
        gradients = T.autograd.grad(x.square().mean(), weights + scales)
        return T.realize(*gradients) if T is lazygrad else gradients

    compare(program, device, rtol=1e-4, atol=1e-5)
