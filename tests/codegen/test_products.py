"""The matrix-product templates against float64, on sizes that do not fill their tiles."""

import pytest
import torch
from codegen.accuracy import check_error
from oracle import compare, noise

import lazygrad
from lazygrad.cache import BoundedCache
from lazygrad.codegen import generate
from lazygrad.codegen.gpu import products
from lazygrad.engine import inspect
from lazygrad.graph.target import H100, with_capability
from lazygrad.runtime.backends import open_device
from lazygrad.runtime.cuda.nvrtc import compile_cubin
from lazygrad.runtime.launch import Source
from lazygrad.schedule.tuning import split, tiling


def in_order(orders, m, n, k):
    def program(T, make):
        a = make(k, m).T if orders[0] == "t" else make(m, k)
        return a @ (make(n, k, seed=1).T if orders[1] == "t" else make(k, n, seed=1))

    return program


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("orders", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize("m, n, k", [(67, 45, 83), (264, 328, 520)])
def test_each_operand_order(device, gpu_schedules, dtype, orders, m, n, k):
    check_error(in_order(orders, m, n, k), device, dtype)


@pytest.mark.parametrize(
    "chosen", tiling.PLAIN + tiling.MMA + tiling.WGMMA + tiling.PAIRED, ids=lambda t: "-".join(map(str, t))
)
def test_each_tiling_with_a_split_sum(device, monkeypatch, chosen):
    if not open_device(device).target.has_wgmma:
        pytest.skip("only a Hopper has all templates")
    monkeypatch.setattr(products, "choose_tiling", lambda *_: chosen)
    monkeypatch.setattr(generate, "_written", BoundedCache(generate.MAX_REMEMBERED))
    monkeypatch.setattr(split, "choose_parts", lambda *_: 3)
    check_error(lambda *args: tuple(in_order(x, 2040, 1096, 424)(*args) for x in ("nt", "tn")), device, "bfloat16")


@pytest.fixture
def set_precision():
    """In both frameworks, until the test ends."""

    def change(precision):
        for T in lazygrad, torch:
            T.set_float32_matmul_precision(precision)

    yield change
    change("highest")


@pytest.mark.parametrize("orders", ["nn", "tt"])
def test_tf32_is_used_under_pytorchs_flag(device, set_precision, orders):
    a = noise(lazygrad, "cpu", 512, 512).realize()
    assert "tf32" not in lazygrad.kernels(a @ a, backend="cuda")[0].source
    set_precision("high")
    assert "tf32" in lazygrad.kernels(a @ a, backend="cuda")[0].source
    if device == "cuda" and torch.cuda.is_available():
        check_error(in_order(orders, 520, 648, 332 if orders == "tt" else 1332), device, "float32", peer="cuda")


PROGRAMS = {
    "batches": lambda T, make: make(3, 2, 40, 24) @ make(3, 2, 24, 72, seed=1),
    "a shared operand": lambda T, make: make(40, 24) @ make(5, 24, 16, seed=1),
    "heads": lambda T, make: make(2, 72, 3, 16).transpose(1, 2) @ make(2, 80, 3, 16, seed=1).permute(0, 2, 3, 1),
    "slices": lambda T, make: make(50, 96)[3:, 32:64] @ make(64, 50, seed=1)[::2, 1:],
    "a long sum": lambda T, make: make(24, 8192) @ make(8192, 40, seed=1),
    "a long sum of prime length": lambda T, make: make(5003, 24).T @ make(5003, 17, seed=1),
    "a row": lambda T, make: make(1, 300) @ make(300, 77, seed=1),
    "a column": lambda T, make: make(77, 300) @ make(300, seed=1),
    "an outer product": lambda T, make: make(77, 1) @ make(1, 30, seed=1),
    "many tiles": lambda T, make: make(2200, 136) @ make(136, 2312, seed=1),
}


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_shapes(device, name, dtype):
    check_error(PROGRAMS[name], device, dtype)


@pytest.mark.parametrize("name", ["heads", "a long sum of prime length"])
def test_each_path(device, each_path, name):
    check_error(PROGRAMS[name], device, "bfloat16")


def test_large_unaligned_operands_are_copied_for_the_copy_engine(device):
    a = noise(lazygrad, "cpu", 801, 803, dtype="bfloat16").realize()
    assert "wgmma" in "".join(kernel.source for kernel in lazygrad.kernels(a @ a.T, backend="cuda"))
    check_error(in_order("tn", 801, 803, 805), device, "bfloat16")


def test_float64(device):
    compare(lambda T, device: (x := noise(T, device, 70, 130, dtype="float64")) @ x[3:].T, device, rtol=0, atol=1e-12)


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


@pytest.mark.parametrize("capability", [75, 80, 86, 89, 100, 120])
def test_products_compile_for_other_cards(monkeypatch, capability):
    monkeypatch.setattr(inspect, "target_for", lambda _: with_capability(H100, capability))
    a = noise(lazygrad, "cpu", 64, 64, dtype="bfloat16").realize()
    (kernel,) = lazygrad.kernels((a @ a).clamp(max=a), backend="cuda")
    assert ("mma.sync" in kernel.source) == (capability >= 80)
    assert compile_cubin(Source(kernel.name, kernel.source), capability).startswith(b"\x7fELF")


def test_an_epilogue_that_reads_two_matrices_and_overwrites_one(device):
    def program(T, make):
        total = make(300, 520, seed=2)
        return total.add_((make(300, 72) @ make(72, 520, seed=1)) * make(300, 520, seed=3))

    check_error(program, device, "bfloat16")


@pytest.mark.parametrize("m, n, k", [(4100, 200, 328), (8200, 1536, 768), (9000, 56, 40)])
def test_a_bias_gradient_is_summed_in_the_weights_product(device, m, n, k):
    def program(T, make):
        w, bias = make(n, k, seed=1, grad=True), make(n, seed=2, grad=True)
        return T.autograd.grad(T.nn.functional.linear(make(m, k), w, bias), (w, bias), make(m, n, seed=3))

    def make(*shape, seed=0, grad=False):
        return lazygrad.empty(shape, dtype=lazygrad.bfloat16, device="cpu").realize().requires_grad_(grad)

    kernels = lazygrad.kernels(*program(lazygrad, make), backend="cuda")
    assert sum("row_sum" in kernel.source for kernel in kernels) == 1
    if device == "cuda":
        check_error(program, device, "bfloat16")
