"""The matrix-product templates against float64, on sizes that do not fill their tiles."""

import dataclasses

import numpy as np
import pytest
import torch
from oracle import compare, noise

import lazygrad
from lazygrad.engine import inspect
from lazygrad.graph.target import H100
from lazygrad.runtime.backends import open_device
from lazygrad.runtime.launch import Source
from lazygrad.runtime.nvrtc import compile_cubin

TOLERANCES = {"float64": 1e-13, "float32": 2e-6, "float16": 4e-4, "bfloat16": 3e-3}


def relative_error(program, device, dtype):
    """The operands are rounded alike, and then the reference computes in float64."""

    def operands(T, where, final):
        return lambda *shape, seed=0: noise(T, where, *shape, seed=seed).to(getattr(T, dtype)).to(final)

    found = program(operands(lazygrad, device, getattr(lazygrad, dtype)))
    exact = program(operands(torch, "cpu", torch.float64)).numpy()
    assert found.shape == exact.shape
    return np.linalg.norm(found.cpu().double().numpy() - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("orders", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize("m, n, k", [(67, 45, 83), (264, 328, 520)])
def test_each_operand_order(device, gpu_schedules, dtype, orders, m, n, k):
    def program(make):
        a = make(k, m).T if orders[0] == "t" else make(m, k)
        return a @ (make(n, k, seed=1).T if orders[1] == "t" else make(k, n, seed=1))

    assert relative_error(program, device, dtype) < TOLERANCES[dtype]


PROGRAMS = {
    "batches": lambda make: make(3, 2, 40, 24) @ make(3, 2, 24, 72, seed=1),
    "a shared operand": lambda make: make(40, 24) @ make(5, 24, 16, seed=1),
    "heads": lambda make: make(2, 72, 3, 16).transpose(1, 2) @ make(2, 80, 3, 16, seed=1).permute(0, 2, 3, 1),
    "slices": lambda make: make(50, 96)[3:, 32:64] @ make(64, 50, seed=1)[::2, 1:],
    "a long sum": lambda make: make(24, 8192) @ make(8192, 40, seed=1),
    "a long sum of prime length": lambda make: make(5003, 24).T @ make(5003, 17, seed=1),
    "a row": lambda make: make(1, 300) @ make(300, 77, seed=1),
    "a column": lambda make: make(77, 300) @ make(300, seed=1),
    "an outer product": lambda make: make(77, 1) @ make(1, 30, seed=1),
    "many tiles": lambda make: make(2200, 136) @ make(136, 2312, seed=1),
}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_shapes(device, name, dtype):
    assert relative_error(PROGRAMS[name], device, dtype) < TOLERANCES[dtype]


def test_float64(device):
    assert relative_error(lambda make: make(70, 130) @ make(90, 130, seed=1).T, device, "float64") < 1e-13


def test_integers_wrap(device):
    def program(T, device):
        a = (noise(T, device, 9, 40) * 50).to(T.int16)
        return a @ a.T

    compare(program, device)


def test_an_infinity_at_the_edge_stays_in_its_row(device):
    def program(T, device):
        a, b = noise(T, device, 33, 21).abs(), noise(T, device, 21, 19, seed=1).abs()
        a[5, 0] = b[20, 18] = float("inf")
        return a @ b

    compare(program, device)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_epilogue_with_two_results_and_a_residual(device, gpu_schedules, dtype):
    def program(T, device):
        shapes = (200, 64), (136, 64), (136,), (200, 136)
        x, w, b, r = (noise(T, device, *s, seed=i).to(getattr(T, dtype)) for i, s in enumerate(shapes))
        if T is lazygrad:
            T.realize(x, w, b, r)
        hidden = T.nn.functional.linear(x, w, b)
        results = hidden, hidden.relu().float() * r
        if T is lazygrad:
            assert len(T.kernels(*results)) == 1
            T.realize(*results)
        return results

    compare(program, device, rtol=1e-2 if dtype == "bfloat16" else 1e-4, atol=1e-3)


def test_half_precision_uses_hoppers_tensor_cores_where_it_is_aligned():
    def source(k):
        a = lazygrad.ones(64, k, dtype=lazygrad.bfloat16, device="cpu").realize()
        (kernel,) = lazygrad.kernels(a @ a.T, backend="cuda")
        return kernel.source

    if lazygrad.cuda.is_available() and lazygrad.cuda.get_device_capability() != (9, 0):
        pytest.skip("the GPU at hand is not a Hopper")
    assert "wgmma" in source(64)
    assert "wgmma" not in source(63) and "mma.sync" in source(63)


@pytest.mark.parametrize("capability", [75, 80])
@pytest.mark.parametrize("name", ["heads", "a long sum", "many tiles"])
def test_the_paths_of_older_cards(device, monkeypatch, name, capability):
    if device != "cuda":
        pytest.skip("only CUDA has a path for each generation")
    opened = open_device(device)
    older = dataclasses.replace(opened.target, capability=min(capability, opened.target.capability))
    monkeypatch.setattr(opened, "target", older)
    assert relative_error(PROGRAMS[name], device, "bfloat16") < TOLERANCES["bfloat16"]


@pytest.mark.parametrize("capability", [75, 86, 120])
def test_products_compile_for_other_cards(monkeypatch, capability):
    monkeypatch.setattr(inspect, "target_for", lambda _: dataclasses.replace(H100, capability=capability))
    a = noise(lazygrad, "cpu", 64, 64, dtype="bfloat16").realize()
    (kernel,) = lazygrad.kernels((a @ a).clamp(max=a), backend="cuda")
    assert ("mma.sync" in kernel.source) == (capability >= 80)
    assert compile_cubin(Source(kernel.name, kernel.source), capability).startswith(b"\x7fELF")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_convolution_and_its_gradients(device, dtype):
    def program(part):
        def run(make):
            x, w = make(4, 16, 13, 11).requires_grad_(), make(24, 16, 3, 3, seed=1).requires_grad_()
            T = lazygrad if isinstance(x, lazygrad.Tensor) else torch
            y = T.nn.functional.conv2d(x, w, stride=(1, 2), padding=1)
            return (y, *T.autograd.grad(y, (x, w), make(*y.shape, seed=2)))[part].detach()

        return run

    assert max(relative_error(program(part), device, dtype) for part in range(3)) < TOLERANCES[dtype]
