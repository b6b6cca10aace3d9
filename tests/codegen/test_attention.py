"""The attention templates against float64, on lengths and head sizes that do not fill their tiles."""

import dataclasses
import math

import pytest
import torch
from codegen.accuracy import check_error, with_gradients
from oracle import compare, noise
from seeds import seed_as_the_cpu

import lazygrad
from lazygrad.engine import inspect
from lazygrad.graph.target import H100, OPENCL_GPU, with_capability
from lazygrad.runtime.backends import open_device
from lazygrad.runtime.counters import counters
from lazygrad.runtime.cuda.nvrtc import compile_cubin
from lazygrad.runtime.launch import Source
from lazygrad.settings import settings

sdpa = lazygrad.nn.functional.scaled_dot_product_attention


def attend(queries, keys, size, value_size=None, heads=(2, 2), mask=None, **options):
    def program(T, make):
        shapes = (heads[0], queries, size), (heads[1], keys, size), (heads[1], keys, value_size or size)
        q, k, v = (make(2, *shape, seed=seed, grad=True) for seed, shape in enumerate(shapes))
        output = T.nn.functional.scaled_dot_product_attention(q, k, v, mask and mask(T, make), **options)
        return with_gradients(T, make, output, q, k, v)

    return program


def written_out(change, length=200, size=32):
    def program(T, make):
        q, k, v = (make(3, length, size, seed=seed, grad=True) for seed in range(3))
        i = T.arange(length)
        output = change(T, q @ k.mT / math.sqrt(size), i[:, None], i).softmax(-1) @ v
        return with_gradients(T, make, output, q, k, v)

    return program


def stored(T, x):
    return x.realize() if T is lazygrad else x


def heads_of_one_projection(T, make):
    joined = make(2, 150, 3 * 2 * 32, grad=True)
    q, k, v = (x.view(2, 150, 2, 32).transpose(1, 2) for x in joined.split(64, 2))
    output = T.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    return with_gradients(T, make, output.transpose(1, 2).reshape(2, 150, 64), joined)


def one_operand(T, make):
    x = make(2, 300, 64, grad=True)
    return with_gradients(T, make, T.nn.functional.scaled_dot_product_attention(x, x, x, scale=0.02), x)


def learned_bias(T, make, length=70, size=16):
    q, bias = make(2, 2, length, size, grad=True), make(2, length, length, seed=1, grad=True)
    output = T.nn.functional.scaled_dot_product_attention(q, make(2, 2, length, size, seed=2), q, bias)
    return with_gradients(T, make, output, q, bias)


def fused_after(T, make):
    q, k, v, residual = (make(2, 3, 203, 40, seed=seed, grad=True) for seed in range(4))
    output = T.nn.functional.scaled_dot_product_attention(q, k, v) * make(40, seed=5) + residual
    return with_gradients(T, make, output.transpose(1, 2).contiguous(), q, k, v)


PROGRAMS = {
    "causal": attend(300, 300, 64, is_causal=True),
    "odd sizes": attend(37, 53, 20, 7),
    "grouped": attend(70, 140, 32, heads=(6, 2), enable_gqa=True),
    "padded keys": attend(50, 150, 16, mask=lambda T, make: make(2, 1, 1, 150, seed=5) > -0.5),
    "a window": written_out(lambda T, s, i, j: s.masked_fill((j > i) | (j < i - 40), -math.inf)),
    "one projection": heads_of_one_projection,
}
MORE = {
    "long": attend(1100, 1100, 128, heads=(9, 9), is_causal=True),
    "more keys": attend(130, 515, 128, is_causal=True),
    "more queries": attend(515, 130, 80, 48, is_causal=True),
    "wide": attend(150, 170, 256),
    "few": attend(3, 5, 8),
    "unaligned and large": attend(700, 600, 36, heads=(6, 6)),
    "a bias": attend(90, 133, 40, mask=lambda T, make: make(2, 90, 133, seed=5)),
    "an aligned bias": attend(200, 264, 64, mask=lambda T, make: make(2, 200, 264, seed=5)),
    "a transposed bias": attend(200, 264, 128, mask=lambda T, make: make(2, 264, 200, seed=5).mT),
    "a stored mask": attend(150, 272, 64, mask=lambda T, make: stored(T, make(2, 1, 150, 272, seed=5) > -0.5)),
    "a learned bias": learned_bias,
    "a large learned bias": lambda T, make: learned_bias(T, make, 264, 64),
    "one operand": one_operand,
    "work that follows": fused_after,
    "a wide window": written_out(lambda T, s, i, j: s.masked_fill((j > i) | (j < i - 150), -math.inf), 700, 96),
    "capped": written_out(lambda T, s, i, j: (5 * T.tanh(s / 5)).masked_fill(i < j, -math.inf), 260, 128),
    "slopes": written_out(lambda T, s, i, j: s - (i - j).abs().to(s.dtype) / 16),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients(device, each_path, name):
    check_error(PROGRAMS[name], device, "bfloat16")


@pytest.mark.parametrize("name", MORE)
def test_more_cases_on_a_gpu(device, each_path, name):
    if not open_device(device).target.runs_threads:
        pytest.skip("they take too long without one")
    check_error(MORE[name], device, "float16")


@pytest.mark.parametrize("name", ["odd sizes", "causal", "a window"])
def test_float32(device, each_path, name):
    check_error(
        PROGRAMS[name], device, "float32", peer="cuda" if device == "cuda" and torch.cuda.is_available() else "cpu"
    )


def test_the_plain_template_on_any_opencl_device(device, gpu_schedules):
    def program(T, make):
        return T.nn.functional.scaled_dot_product_attention(
            make(70, 6), make(21, 6, seed=1), make(21, 5), is_causal=True
        )

    check_error(program, device, "float32")


def test_a_gpu_stores_the_gradient_of_the_scores_for_a_bias(device, gpu_schedules):
    def program(T, make):
        shapes = (2, 37, 8), (2, 21, 8), (2, 21, 8), (37, 21)
        operands = q, k, v, bias = [make(*shape, seed=seed, grad=True) for seed, shape in enumerate(shapes)]
        scores = (q @ k.mT / 3 + bias).masked_fill(T.arange(37)[:, None] < T.arange(21), -math.inf)
        return with_gradients(T, make, scores.softmax(-1) @ v, *operands)

    check_error(program, device, "float32")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rows_that_see_nothing(device, dtype):
    """They give zeros, NaN or a plain mean, by how they were masked. The mean has a gradient."""

    def program(T, device):
        q, k = (noise(T, device, 2, 9, 8, seed=seed, dtype=dtype) for seed in range(2))
        v, hidden = noise(T, device, 2, 9, 8, seed=2, dtype=dtype, grad=True), T.arange(9)[:, None] - 2 < T.arange(9)
        zeros = T.nn.functional.scaled_dot_product_attention(q, k, v, ~hidden)
        nans, mean = ((q @ k.mT / 8).masked_fill(hidden, x).softmax(-1) @ v for x in (-math.inf, -1e30))
        return zeros, nans, mean, *(T.autograd.grad(x.sum(), v)[0] for x in (zeros, mean))

    compare(program, device, **({"atol": 3e-2} if dtype == "bfloat16" else {}))


def masked_before_a_division(device, queries):
    """The gradients of a bias and the values. -1e9 / √128 and -1e9 * (1 / √128) are 8 apart in float32."""
    shapes = (2, queries, 16), (2, 24, 16), (2, 24, 16), (queries, 24)
    q, k, v, bias = (noise(lazygrad, device, *x, seed=n, dtype="bfloat16", grad=n > 1) for n, x in enumerate(shapes))
    hidden = lazygrad.ones(24, dtype=lazygrad.bool, device=device).realize()
    logits = (q @ k.mT + bias).float().masked_fill(hidden, -1e9) / math.sqrt(128)
    return lazygrad.autograd.grad((logits.softmax(-1).bfloat16() @ v).sum(), (bias, v))


@pytest.mark.parametrize("queries", [1, 48])
def test_a_row_that_is_masked_before_a_division_gives_a_mean(device, queries):
    by_bias, by_values = lazygrad.realize(*masked_before_a_division(device, queries))
    assert not by_bias.any() and (by_values.float() * 24 / queries - 1).abs().max() < 2**-7


@pytest.mark.parametrize("queries", [1, 48])
def test_stored_scores_are_scaled_as_on_tensor_cores(monkeypatch, queries):
    monkeypatch.setattr(inspect, "target_for", lambda _: H100)
    sources = "".join(x.source for x in lazygrad.kernels(*masked_before_a_division("cpu", queries), backend="cuda"))
    assert "0.0883883" in sources and "11.3137" not in sources


@pytest.mark.parametrize("size", [64, 128])
def test_large_logits_cancel_exactly(device, size):
    """Tensor cores' templates fold a row's peak into an FMA, but only where its rounding cannot show."""
    if not open_device(device).target.runs_threads:
        pytest.skip("only a GPU's templates fold it")

    def run(raised):
        q, k, v, g = (noise(lazygrad, device, 2, 200, size, seed=n, dtype="bfloat16").realize() for n in range(4))
        q[:, 70:90] = 0  # so that the logits of these rows are exactly their bias
        bias = lazygrad.zeros(200, 200, device=device)
        bias[70:90] = raised
        operands = [x.realize().requires_grad_() for x in (q, k, v)]
        output = sdpa(*operands, bias.realize())
        return [x.cpu().float() for x in lazygrad.realize(output, *lazygrad.autograd.grad(output, operands, g))]

    for raised in 3e7, -1e30:
        for found, expected in zip(run(raised), run(0.0), strict=True):
            assert (found - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.parametrize("operand", range(3))
def test_float32_keeps_a_nan_whose_bits_are_all_set(device, operand):
    operands = [noise(lazygrad, "cpu", 2, 40, 16, seed=n).numpy().copy() for n in range(3)]
    operands[operand].view("int32")[:, 5, 3] = 0x7FFFFFFF, -1
    assert sdpa(*(lazygrad.tensor(x, device=device) for x in operands))[:, 5, 3].isnan().all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_dropout_draws_the_same_mask_as_on_the_cpu(device, dtype):
    def run(device):
        seed_as_the_cpu(device, 3)
        operands = [noise(lazygrad, device, 2, 75, 16, seed=seed, dtype=dtype, grad=True) for seed in range(3)]
        output = sdpa(*operands, dropout_p=0.3, is_causal=True)
        return [x.cpu().float() for x in lazygrad.realize(output, *lazygrad.autograd.grad(output.sum(), operands))]

    for found, expected in zip(run(device), run("cpu"), strict=True):
        assert (found - expected).norm() < (1e-5 if dtype == "float32" else 2e-2) * expected.norm()


def test_new_lengths_share_kernels(device):
    for length in 40, 77, 150, 260, 129:
        before = counters.kernels_compiled
        check_error(attend(length, length + 5, 16, is_causal=True), device, "bfloat16")
    assert counters.kernels_compiled == before


@pytest.mark.parametrize("size", [64, 128])
def test_one_backward_kernel_agrees_with_two(device, monkeypatch, size):
    """With dropout, and at lengths that change. Only the two give the same bits every time."""
    if not open_device(device).target.has_wgmma:
        pytest.skip("only Hopper has both forms")

    def run(length, deterministic):
        monkeypatch.setattr(settings, "numerics", settings.numerics._replace(deterministic=deterministic))
        lazygrad.manual_seed(3)
        operands = [noise(lazygrad, device, 3, length, size, seed=n, dtype="float16", grad=True) for n in range(3)]
        output = sdpa(*operands, dropout_p=0.3, is_causal=True)
        return [x.cpu().float() for x in lazygrad.realize(*lazygrad.autograd.grad(output, operands, operands[0]))]

    for length in 300, 777, 513, 40:
        for one, two, again in zip(run(length, False), run(length, True), run(length, True), strict=True):
            assert (one - two).norm() < 1e-3 * two.norm() and lazygrad.equal(two, again)


def gradient_kernels(monkeypatch, target, size=64, **options):
    monkeypatch.setattr(inspect, "target_for", lambda _: target)
    operands = [noise(lazygrad, "cpu", 2, 512, size, dtype="bfloat16").realize().requires_grad_() for _ in range(3)]
    output = sdpa(*operands, **options)
    return lazygrad.kernels(
        output, *lazygrad.autograd.grad(output, operands, operands[0].detach()), backend=target.backend
    )


@pytest.mark.parametrize("target", [H100, OPENCL_GPU], ids=lambda target: target.backend)
@pytest.mark.parametrize("options", [{"is_causal": True}, {"dropout_p": 0.1}], ids=str)
def test_no_kernel_stores_the_scores(monkeypatch, target, options):
    kernels = gradient_kernels(monkeypatch, target, **options)
    assert len(kernels) == (5 if target.has_wgmma else 4)
    assert not any(f"[{2 * 512 * 512}]" in kernel.source for kernel in kernels)


@pytest.mark.parametrize(
    ("size", "deterministic", "is_one"),
    [(64, False, True), (128, False, True), (128, True, False), (192, False, False)],
)
def test_when_the_backward_pass_is_one_kernel(monkeypatch, size, deterministic, is_one):
    monkeypatch.setattr(settings, "numerics", settings.numerics._replace(deterministic=deterministic))
    kernels = [x for x in gradient_kernels(monkeypatch, H100, size, is_causal=True)[1:] if "wgmma" in x.source]
    assert (len(kernels) == 1) == any("cp.reduce.async" in x.source for x in kernels) == is_one
    if is_one:
        assert compile_cubin(Source(kernels[0].name, kernels[0].source), 90).startswith(b"\x7fELF")


def test_the_copy_engine_stores_the_results_of_narrow_heads(monkeypatch):
    kernels = [x for x in gradient_kernels(monkeypatch, H100, is_causal=True) if "wgmma" in x.source]
    assert len(kernels) == 2 and all("cp.async.bulk.tensor.3d.global.shared" in x.source for x in kernels)


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float32"])
def test_the_copy_engine_fetches_a_stored_mask(monkeypatch, dtype):
    mask = noise(lazygrad, "cpu", 512, 512).to(getattr(lazygrad, dtype)).realize()
    kernels = [x for x in gradient_kernels(monkeypatch, H100, attn_mask=mask) if "wgmma" in x.source]
    assert kernels and not any(f"[{512 * 512}]" in x.source for x in kernels)
    assert all(f": {dtype}[512, 512]" in x.source for x in kernels)


@pytest.mark.parametrize("target", [H100, OPENCL_GPU], ids=lambda target: target.backend)
def test_a_learned_bias_needs_no_more_products(monkeypatch, target):
    monkeypatch.setattr(inspect, "target_for", lambda _: target)
    shapes = (20, 200, 64), (20, 304, 64), (20, 304, 64), (200, 304)
    operands = [noise(lazygrad, "cpu", *x, dtype="bfloat16").realize().requires_grad_() for x in shapes]
    gradients = lazygrad.autograd.grad(sdpa(*operands), operands, operands[0].detach())
    kernels = lazygrad.kernels(*gradients, backend=target.backend)
    assert not any(x.name.startswith("gemm") for x in kernels)
    assert (
        sum(f"bfloat16[{20 * 200 * 304}]" in x.source for x in kernels) == 2
    )  # one writes the gradient, and one sums it


@pytest.mark.parametrize("capability", [75, 80, 89, 100, 120])
def test_it_compiles_for_other_cards(monkeypatch, capability):
    target = with_capability(dataclasses.replace(H100, shared_bytes=(64 if capability < 80 else 99) << 10), capability)
    for kernel in gradient_kernels(monkeypatch, target, is_causal=True):
        assert ("mma.sync" in kernel.source) == (capability >= 80 and kernel.name.startswith("attention"))
        assert compile_cubin(Source(kernel.name, kernel.source), capability).startswith(b"\x7fELF")
