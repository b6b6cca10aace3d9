"""Convolution and both of its gradients against float64, on each template."""

import pytest
import torch
from codegen.accuracy import check_error, with_gradients
from oracle import compare, noise

import lazygrad
from lazygrad.engine import recorder
from lazygrad.engine.flush.executor import Executor
from lazygrad.runtime.backends import open_device
from lazygrad.schedule.rewrites import convolution


def convolve(image, weight, name=None, **options):
    def program(T, make):
        x, w = make(*image, grad=True), make(*weight, seed=1, grad=True)
        output = getattr(T.nn.functional, name or f"conv{len(image) - 2}d")(x, w, **options)
        return with_gradients(T, make, output, x, w)

    return program


PROGRAMS = {
    "padded": convolve((4, 16, 13, 11), (24, 16, 3, 3), padding=1),
    "strided": convolve((3, 8, 14, 11), (16, 8, 3, 3), stride=2, padding=1),
    "a photograph": convolve((2, 3, 20, 20), (10, 3, 7, 7), stride=2, padding=3),
    "strided and dilated": convolve((2, 8, 31), (8, 8, 4), stride=3, dilation=2, padding=9),
    "depthwise": convolve((2, 16, 9, 10), (16, 1, 3, 3), padding=1, groups=16),
}
MORE = {
    "large": convolve((16, 64, 28, 28), (136, 64, 3, 3), padding=1),
    "one tap": convolve((8, 64, 14, 14), (128, 64, 1, 1)),
    "one strided tap": convolve((8, 64, 14, 15), (128, 64, 1, 1), stride=2),
    "patches": convolve((4, 3, 32, 32), (48, 3, 8, 8), stride=8),
    "grouped": convolve((4, 32, 10, 10), (48, 16, 3, 2), groups=2, dilation=(2, 1)),
    "odd groups": convolve((4, 15, 10, 10), (21, 5, 3, 3), groups=3, stride=(2, 1)),
    "transposed": convolve((4, 32, 7, 7), (32, 24, 4, 4), "conv_transpose2d", stride=2, padding=1, output_padding=1),
    "depthwise and strided": convolve((4, 24, 33, 31), (24, 1, 5, 5), stride=2, padding=2, groups=24),
    "a volume": convolve((2, 8, 6, 7, 8), (16, 8, 3, 3, 3), stride=(1, 2, 2), padding=1),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients(device, each_path, name):
    check_error(PROGRAMS[name], device, "bfloat16")


@pytest.mark.parametrize("name", MORE)
def test_more_cases_on_a_gpu(device, each_path, name):
    if not open_device(device).target.runs_threads:
        pytest.skip("they take too long without one")
    check_error(MORE[name], device, "float16")


def test_the_implicit_products_on_any_opencl_device(device, gpu_schedules):
    check_error(convolve((2, 3, 9, 8), (5, 3, 3, 2), stride=(2, 1), padding=1), device, "bfloat16")
    check_error(convolve((2, 3, 9), (3, 1, 3), stride=2, padding=1, dilation=2, groups=3), device, "bfloat16")


FEW_CHANNELS = {
    "a stride of 2": convolve((2, 3, 21, 18), (10, 3, 7, 7), stride=2, padding=3),
    "patches with a rest": convolve((2, 3, 14, 13), (9, 3, 4, 4), stride=4),
    "gaps between windows": convolve((2, 2, 14, 13), (9, 2, 2, 3), stride=(3, 4), padding=1),
    "a short row": convolve((2, 1, 9, 8), (9, 1, 3, 3), padding=1),
    "a long row": convolve((2, 3, 12, 11), (9, 3, 2, 7), stride=(2, 1), dilation=(3, 1), padding=(4, 2)),
    "transposed": convolve((2, 9, 7), (9, 3, 5), "conv_transpose1d", stride=3, padding=2, output_padding=1),
}


@pytest.mark.parametrize("name", FEW_CHANNELS)
def test_neighbouring_taps_as_channels(device, name, monkeypatch):
    if open_device(device).target.emulates_threads:
        pytest.skip("the CPU checks the same indices sooner")
    monkeypatch.setattr(recorder, "executor", Executor(on_disk=None))
    monkeypatch.setattr(convolution, "_is_copied_in_runs", lambda x, axis, *_: axis == 1 and x.shape[1] < 8)
    check_error(FEW_CHANNELS[name], device, "bfloat16")


def test_kernel_sizes_that_change_between_runs(device):
    for taps in 2, 3, 5:

        def program(T, device, taps=taps):
            x, w = noise(T, device, 2, 3, 17, grad=True), noise(T, device, 4, 3, taps, seed=1)
            return T.autograd.grad(T.nn.functional.conv1d(x, w, stride=2, padding=1).square().sum(), x)

        compare(program, device)


def test_tf32_is_used_under_pytorchs_flag(device, monkeypatch):
    def source():
        x, w = lazygrad.realize(noise(lazygrad, "cpu", 16, 64, 28, 28), noise(lazygrad, "cpu", 64, 64, 3, 3))
        return "".join(k.source for k in lazygrad.kernels(lazygrad.nn.functional.conv2d(x, w), backend="cuda"))

    assert "tf32" not in source()
    monkeypatch.setattr(lazygrad.backends.cudnn, "allow_tf32", True)
    assert "tf32" in source()
    if device == "cuda" and torch.cuda.is_available():
        check_error(MORE["large"], device, "float32", peer="cuda")


@pytest.mark.parametrize(
    "image, weight, options, products",
    [
        ((2, 5, 9, 8), (80, 5, 3, 3), {"stride": 2, "padding": 1}, 4),
        ((2, 5, 9, 8), (80, 5, 1, 1), {"stride": 2}, 1),
        ((2, 6, 23), (300, 3, 4), {"stride": 3, "dilation": 2, "padding": 4, "groups": 2}, 3),
        ((1, 5, 7, 13), (80, 5, 2, 5), {"stride": (1, 4), "padding": (1, 2)}, 3),
    ],
)
def test_a_cpu_multiplies_no_empty_taps_in_a_strided_gradient(image, weight, options, products):
    def program(T, device):
        x, w = noise(T, device, *image, grad=True), noise(T, device, *weight, seed=1)
        y = getattr(T.nn.functional, f"conv{len(image) - 2}d")(x, w, **options)
        (gradient,) = T.autograd.grad(y, x, noise(T, device, *y.shape, seed=2) / 30)
        if T is lazygrad:
            assert sum(kernel.name.startswith("gemm") for kernel in T.kernels(gradient)) == products
        return gradient

    compare(program)
