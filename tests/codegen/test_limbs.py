"""Float32 products on Hopper's tensor cores. Only rounding may tell them from plain ones."""

import numpy as np
import pytest
import torch
from codegen.accuracy import check_error, with_gradients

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

F = lazygrad.nn.functional


@pytest.fixture
def force(device, monkeypatch):
    """A function that gives all products one tiling and a number of parts. At first those are the largest, and 1."""
    if not open_device(device).target.has_wgmma:
        pytest.skip("only a Hopper has this template")

    def choose(chosen, parts=1):
        monkeypatch.setattr(products, "choose_tiling", lambda *_: chosen)
        monkeypatch.setattr(products, "choose_grouped_tiling", lambda *_: chosen)
        monkeypatch.setattr(split, "choose_parts", lambda *_: parts)

    monkeypatch.setattr(generate, "_written", BoundedCache(generate.MAX_REMEMBERED))
    choose(tiling.LIMBS[0])
    return choose


@pytest.fixture
def on_limbs(monkeypatch):
    """A function that gives those of an H100's kernels for some results that use the template."""
    monkeypatch.setattr(inspect, "target_for", lambda _: H100)
    return lambda *results: [x for x in lazygrad.kernels(*results, backend="cuda") if "store_limbs" in x.source]


def empty(*shape):
    return lazygrad.empty(shape, device="cpu").realize()


def multiplied(a, b, device):
    return (lazygrad.tensor(a, device=device) @ lazygrad.tensor(b, device=device)).cpu().numpy()


def test_large_products_on_hopper_take_it_and_no_others(on_limbs, monkeypatch):
    a, small = empty(2048, 2048), empty(128, 128)
    assert len(on_limbs((a @ a).relu() + a)) == len(lazygrad.kernels((a @ a).relu() + a, backend="cuda")) == 1
    assert not on_limbs(small @ small)
    assert not on_limbs(a.double() @ a.double())
    monkeypatch.setattr(inspect, "target_for", lambda _: with_capability(H100, 80))
    assert not on_limbs(a @ a)


def test_an_epilogue_does_not_change_the_order_of_a_sum(on_limbs):
    """A checkpoint computes a product twice, with other work fused into it."""
    for size in range(384, 768, 64):
        a, b, c = empty(size, 192), empty(192, 2 * size), empty(size, 2 * size)
        assert len(on_limbs(a @ b)) == len(on_limbs(((a @ b).erf() * c).sin() + c.flip(0)))


COMPILED = {
    "unaligned, with an epilogue": lambda: F.gelu(F.linear(empty(1501, 1023), empty(1499, 1023), empty(1499))),
    "a split sum of few rows": lambda: empty(40, 4096) @ empty(4096, 2048),
    "groups": lambda: F.grouped_mm(
        empty(4096, 512), empty(4, 512, 1024), offs=lazygrad.tensor([1, 2, 3, 4096], dtype=lazygrad.int32, device="cpu")
    ),
}


@pytest.mark.parametrize("name", COMPILED)
def test_it_compiles(on_limbs, name):
    (kernel,) = on_limbs(COMPILED[name]())
    assert compile_cubin(Source(kernel.name, kernel.source), H100.capability).startswith(b"\x7fELF")


@pytest.mark.parametrize("chosen", tiling.LIMBS, ids=lambda t: f"{t.rows}-{t.columns}")
@pytest.mark.parametrize("m, n, k, parts", [(2052, 1100, 424, 1), (301, 267, 459, 3)])
def test_a_layer_and_its_gradients(device, force, chosen, m, n, k, parts):
    def program(T, make):
        x, w, bias = make(m, k, grad=True), make(n, k, seed=1, grad=True), make(n, seed=2, grad=True)
        return with_gradients(T, make, T.nn.functional.linear(x, w, bias).tanh() + make(m, n, seed=3), x, w, bias)

    force(chosen, parts)
    check_error(program, device, "float32")


def convolution(T, make):
    x, w = make(3, 12, 17, 15, grad=True), make(20, 12, 3, 3, seed=1, grad=True)
    return with_gradients(T, make, T.nn.functional.conv2d(x, w, stride=(1, 2), padding=1), x, w)


def groups(T, make):
    x, w, ends = make(400, 72, grad=True), make(4, 72, 136, seed=1, grad=True), [7, 7, 270, 400]
    if T is lazygrad:
        y = F.grouped_mm(x, w, offs=T.tensor(ends, dtype=T.int32))
    else:
        y = T.cat([rows @ matrix for rows, matrix in zip(x.tensor_split(ends[:-1]), w, strict=True)])
    return with_gradients(T, make, y, x, w)


PROGRAMS = {
    "heads": lambda T, make: make(2, 172, 3, 40).transpose(1, 2) @ make(2, 180, 3, 40, seed=1).permute(0, 2, 3, 1),
    "slices": lambda T, make: (make(250, 196)[3:, 32:164] @ make(264, 250, seed=1)[::2, 1:]).T.contiguous(),
    "a repeated element": lambda T, make: make(150, 1).expand(150, 70) @ make(70, 90, seed=1),
    "a convolution": convolution,
    "groups": groups,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_other_operands(device, force, name):
    check_error(PROGRAMS[name], device, "float32")


def test_sizes_that_change(device, force):
    random = np.random.default_rng(0)
    for turn, (m, k) in enumerate([(300, 200), (517, 131), (2, 700), (2049, 64), (129, 3)]):
        a, b = (random.integers(-99, 100, shape).astype(np.float32) for shape in ((m, k), (k, 140)))
        before = lazygrad.stats().plans_built
        np.testing.assert_array_equal(multiplied(a, b, device), a @ b)
        assert turn < 2 or lazygrad.stats().plans_built == before


def test_a_permutation_moves_any_finite_number_unchanged(device, force):
    random = np.random.default_rng(0)
    a = np.nan_to_num(random.integers(0, 1 << 32, (256, 256), np.uint32).view(np.float32))
    a[:128] = np.where(abs(a[:128]) > 1e20, 2.0**-149, a[:128])  # these rows stay on the tensor cores
    order = random.permutation(256)
    moves = np.eye(256, dtype=np.float32)[order]
    np.testing.assert_array_equal(multiplied(moves, a, device), a[order])
    np.testing.assert_array_equal(multiplied(a, moves.T.copy(), device), a[:, order])


@pytest.mark.parametrize("bits", [(12, 12), (16, 8), (17, 7), (15, 9)], ids=str)
def test_a_product_that_float32_can_hold_is_exact(device, force, bits):
    a, b = (np.random.default_rng(n).integers(1 - 2**n, 2**n, (256, 256)).astype(np.float32) for n in bits)
    np.testing.assert_array_equal(multiplied(a, np.diag(b[0]), device), a * b[0])


@pytest.mark.parametrize("scales", [(1, 1), (1e-40, 1e20), (1e-19, 1e-19), (1e12, 1e11), (1e36, 1e-30)], ids=str)
def test_a_long_sum_of_positive_terms_keeps_its_digits(device, force, scales):
    a, b = ((np.random.default_rng(n).random((130, 16384)) * x).astype(np.float32) for n, x in enumerate(scales))
    error = multiplied(a, b.T.copy(), device) / (a.astype(np.float64) @ b.T.astype(np.float64)) - 1
    assert abs(error.mean()) < 2.0**-23 and error.std() < 2.0**-21


@pytest.mark.parametrize("parts", [1, 2])
def test_infinities_and_nans_reach_the_elements_that_they_do_in_pytorch(device, force, parts):
    random = np.random.default_rng(0)
    a, b = (random.standard_normal(shape, np.float32) for shape in ((201, 333), (333, 150)))
    a[3, 5] = a[200, 332] = a[200, 0] = b[9, 9] = np.inf
    a[8, 8], b[300, 149], b[5, :50], a[77, 100], a[78, 1] = np.nan, -np.inf, 0, np.finfo(np.float32).max, 1e30
    force(tiling.LIMBS[0], parts)
    np.testing.assert_allclose(multiplied(a, b, device), torch.tensor(a) @ torch.tensor(b), rtol=1e-5, atol=1e-4)
