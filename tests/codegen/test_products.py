"""The matrix-product templates against float64, on sizes that do not fill their tiles."""

import numpy as np
import pytest
import torch
from codegen.accuracy import check_error
from oracle import compare, noise

import lazygrad
from lazygrad.cache import BoundedCache
from lazygrad.codegen import generate
from lazygrad.codegen.gpu import products
from lazygrad.engine import inspect
from lazygrad.graph import dtypes, index
from lazygrad.graph.target import H100, with_capability
from lazygrad.runtime.backends import open_device
from lazygrad.runtime.cuda.nvrtc import compile_cubin
from lazygrad.runtime.launch import Source
from lazygrad.schedule import terms
from lazygrad.schedule.tuning import split, tiling
from lazygrad.schedule.tuning.operands import Operand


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


FOR_COPY_ENGINE = tiling.WIDE + tiling.HANDING_OVER + tiling.PAIRED


def name_of(chosen):
    return "-".join(map(str, chosen))


@pytest.mark.parametrize(
    "chosen", [t for t in tiling.PLAIN + tiling.MMA + tiling.WGMMA + FOR_COPY_ENGINE if not t.hands_over], ids=name_of
)
def test_each_tiling_with_a_split_sum(device, monkeypatch, chosen):
    if not open_device(device).target.has_wgmma:
        pytest.skip("only a Hopper has all templates")
    monkeypatch.setattr(products, "choose_tiling", lambda *_: chosen)
    monkeypatch.setattr(generate, "_written", BoundedCache(generate.MAX_REMEMBERED))
    monkeypatch.setattr(split, "choose_parts", lambda *_: 3)
    check_error(lambda *args: tuple(in_order(x, 2040, 1096, 424)(*args) for x in ("nt", "tn")), device, "bfloat16")


def with_two_results(T, make):
    hidden = T.nn.functional.linear(make(5001, 200), make(1336, 200, seed=1), make(1336, seed=2))
    return hidden, hidden.relu()


# Each has several tiles for a block, and ragged edges.
EPILOGUES = {
    "a bias and two results": with_two_results,
    "two matrices": lambda T, make: make(4900, 1336, seed=2).add_(
        (make(4900, 72) @ make(72, 1336, seed=1)) * make(4900, 1336, seed=3)
    ),
    "float32 down columns": lambda T, make: (
        (make(3, 2040, 72) @ make(3, 72, 1000, seed=1)).mT.contiguous().float() * make(3, 1000, 2040, seed=2).float()
    ),
}


@pytest.mark.parametrize("name", EPILOGUES)
@pytest.mark.parametrize("chosen", FOR_COPY_ENGINE, ids=name_of)
def test_each_tiling_with_an_epilogue(device, monkeypatch, chosen, name):
    if not open_device(device).target.has_wgmma:
        pytest.skip("only a Hopper has these tilings")
    monkeypatch.setattr(products, "choose_tiling", lambda *_: chosen)
    monkeypatch.setattr(generate, "_written", BoundedCache(generate.MAX_REMEMBERED))
    check_error(EPILOGUES[name], device, "float16" if chosen.columns == 224 else "bfloat16")


def products_on_hopper(program):
    """The sources of a program's products, whose operands are never read."""

    def make(*shape, seed=0):
        return lazygrad.empty(shape, dtype=lazygrad.bfloat16, device="cpu").realize()

    found = program(lazygrad, make)
    kernels = lazygrad.kernels(*(found if isinstance(found, tuple) else [found]), backend="cuda")
    return [Source(x.name, x.source) for x in kernels if "wgmma" in x.source]


@pytest.mark.parametrize("name", EPILOGUES)
@pytest.mark.parametrize("chosen", tiling.WIDE + tiling.PAIRED[-2:], ids=name_of)
def test_wide_and_handed_over_tiles_compile(monkeypatch, chosen, name):
    monkeypatch.setattr(inspect, "target_for", lambda _: H100)
    monkeypatch.setattr(products, "choose_tiling", lambda *_: chosen)
    monkeypatch.setattr(generate, "_written", BoundedCache(generate.MAX_REMEMBERED))
    (source,) = products_on_hopper(EPILOGUES[name])
    assert ("results_barriers" in source.text) == chosen.hands_over
    assert compile_cubin(source, 90).startswith(b"\x7fELF")


@pytest.mark.parametrize(
    "columns, added, is_handed_over", [(3072, (3072,), True), (3072, (16384, 1), False), (3073, (3073,), False)]
)
def test_a_tile_is_handed_over_if_only_a_bias_comes_before_its_rounding(monkeypatch, columns, added, is_handed_over):
    monkeypatch.setattr(inspect, "target_for", lambda _: H100)
    (source,) = products_on_hopper(lambda T, make: T.addmm(make(*added), make(16384, 512), make(columns, 512).T).relu())
    assert ("results_barriers" in source.text) == is_handed_over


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


@pytest.mark.parametrize("chosen", tiling.DOUBLE, ids=lambda t: str(t.rows))
@pytest.mark.parametrize("m, n, k", [(267, 145, 83), (266, 330, 522)])
def test_float64_on_tensor_cores(device, each_path, monkeypatch, chosen, m, n, k):
    """Even sizes are copied in runs."""
    if not open_device(device).target.float64_mma_rows:
        pytest.skip("this device has no tensor cores for float64")
    monkeypatch.setattr(products, "choose_tiling", lambda *_: chosen)
    monkeypatch.setattr(generate, "_written", BoundedCache(generate.MAX_REMEMBERED))

    def program(T, device):
        def make(*shape, seed=0):
            return noise(T, device, *shape, seed=seed, dtype="float64")

        return [in_order(orders, m, n, k)(T, make) for orders in ("nn", "nt", "tn", "tt")]

    compare(program, device, rtol=0, atol=1e-11)


@pytest.mark.parametrize("chosen", tiling.SLICED, ids=lambda t: f"{t.rows}-{t.columns}")
def test_slices_of_a_block_share_a_sum(device, gpu_schedules, monkeypatch, chosen):
    needed = 8 * chosen.depth * (chosen.rows + chosen.columns + 2 * tiling.PADDING)
    if device != "cpu" and open_device(device).target.shared_bytes < needed:
        pytest.skip("this device has too little shared memory")
    monkeypatch.setattr(products, "choose_tiling", lambda *_: chosen)
    monkeypatch.setattr(generate, "_written", BoundedCache(generate.MAX_REMEMBERED))
    orders, sizes = ("nt", (67, 45, 283)) if chosen.rows == chosen.columns else ("tn", (72, 44, 260))
    check_error(lambda T, make: in_order(orders, *sizes)(T, make).relu() + make(sizes[1]), device, "float32")


@pytest.mark.parametrize("m, n, k", [(3, 1061, 516), (7, 2117, 643)])
def test_few_rows_stream_the_weights(device, m, n, k):
    check_error(lambda T, make: (make(m, k) @ make(n, k, seed=1).T).relu(), device, "float32")


@pytest.mark.parametrize("columns", [8, 67])
def test_a_very_long_and_narrow_matrix_with_a_vector(device, columns):
    def program(T, make):
        a = make(140_003, columns)
        return a @ make(columns, seed=1), make(140_003, seed=2) @ a

    check_error(program, device, "bfloat16")


def for_hopper(monkeypatch, program, dtype):
    """The kernels that an H100 runs for a program."""

    def make(*shape, seed=0):
        return lazygrad.empty(shape, dtype=getattr(lazygrad, dtype), device="cpu").realize()

    with monkeypatch.context() as patch:
        patch.setattr(inspect, "target_for", lambda _: H100)
        return lazygrad.kernels(program(lazygrad, make), backend="cuda")


@pytest.mark.parametrize("dtype, columns", [("float32", 3076), ("bfloat16", 3080)])
def test_a_vector_times_a_wide_matrix_is_one_kernel(device, gpu_schedules, monkeypatch, dtype, columns):
    def program(T, make):
        return (make(601) @ make(601, columns, seed=1)).relu()

    assert len(for_hopper(monkeypatch, program, dtype)) == 1
    check_error(program, device, dtype)


def test_an_operand_with_no_contiguous_axis_is_copied(device, monkeypatch):
    def program(T, make):
        return make(70, 49, 64).mT.flatten(1) @ make(90, 3136, seed=1).T

    assert "align" in for_hopper(monkeypatch, program, "float32")[0].name
    check_error(program, device, "float32")


def test_unaligned_operands_of_a_long_sum_are_copied(device, monkeypatch):
    def is_on_wgmma(*sizes):
        return any("wgmma" in x.source for x in for_hopper(monkeypatch, in_order("nt", *sizes), "bfloat16"))

    assert is_on_wgmma(129, 257, 785) and not is_on_wgmma(7, 4099, 785) and not is_on_wgmma(785, 257, 129)
    check_error(in_order("nt", 129, 257, 785), device, "bfloat16")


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


def whole_numbers(T, device, *shape, dtype="float32", most=2):
    """Small ones have exact sums in any order."""
    values = np.random.default_rng(shape).integers(-most, most + 1, shape)
    return T.tensor(values, device=device).to(getattr(T, dtype))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.parametrize("m, n, k", [(2, 301, 1057), (13, 67, 1024), (32, 129, 287)])
def test_few_rows_and_few_columns(cpu, dtype, m, n, k):
    def program(T, device):
        x, w, columns = (whole_numbers(T, device, *s, dtype=dtype) for s in [(m, k), (n, k), (k, m)])
        if T is lazygrad:
            T.realize(x, w, columns)
        return (x @ w.T).relu() + w[:, 0], w @ columns

    compare(program, cpu, 0, 0)


@pytest.mark.parametrize("channels", [1, 2, 3])
def test_bfloat16_results_narrower_than_a_vector(cpu, channels):
    def program(T, device):
        shapes = [(2, 3, 9, 9), (channels, 3, 1, 1), (2, 3, 5, 2), (2, channels)]
        x, w, rows, columns = (whole_numbers(T, device, *s, dtype="bfloat16") for s in shapes)
        return T.nn.functional.conv2d(x, w, stride=2), rows @ columns

    compare(program, cpu, 0, 0)


def test_a_nan_beside_few_rows_stays_out():
    def program(T, device):
        x, w = noise(T, device, 3, 300), noise(T, device, 40, 300, seed=1)
        x[:, 277:], w[:, 277:], w[5, 276] = np.nan, np.inf, -np.inf
        if T is lazygrad:
            T.realize(x, w)
        return x[:, :277] @ w[:, :277].T

    compare(program, atol=1e-4)


def test_one_plan_serves_few_rows_and_many(cpu):
    w = whole_numbers(lazygrad, cpu, 133, 259).realize()
    for turn, rows in enumerate([3, 5, 1, 32, 33, 700, 2]):
        x = whole_numbers(lazygrad, cpu, rows, 259).realize()
        before = lazygrad.stats().plans_built
        np.testing.assert_array_equal((x @ w.T - 1).numpy(), x.numpy() @ w.numpy().T - 1)
        assert turn < 2 or lazygrad.stats().plans_built == before


def test_few_rows_with_a_sum_that_changes(cpu):
    for k in 300, 517, 1, 16, 2049:
        x, w = lazygrad.realize(*(whole_numbers(lazygrad, cpu, n, k, dtype="bfloat16", most=1) for n in (4, 37)))
        np.testing.assert_array_equal((x @ w.T).float().numpy(), x.float().numpy() @ w.float().numpy().T)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(1501, 4, 4, 4), (999, 2, 7, 5), (333, 9, 3, 20), (1, 3, 2, 30011)], ids=str)
def test_much_work_on_small_matrices(cpu, shape, dtype):
    def program(T, device):
        batch, m, n, k = shape
        a, b, c = (whole_numbers(T, device, batch, *s, dtype=dtype, most=1) for s in [(m, k), (k, n), (n, k)])
        if T is lazygrad:
            T.realize(a, b, c)
        return a @ b, a @ c.mT

    compare(program, cpu, 0, 0)


@pytest.mark.parametrize("dtype, most", [("int8", 127), ("int64", 1 << 40)])
def test_integers_wrap_in_tiles(device, gpu_schedules, dtype, most):
    def program(T, device):
        a, b = (whole_numbers(T, device, *s, dtype=dtype, most=most) for s in [(37, 301), (45, 301)])
        return a @ b.T, a[:7] @ b.T

    compare(program, device)


@pytest.mark.parametrize("dtype, k", [("float32", 811), ("bfloat16", 1630), ("float64", 48)])
def test_a_product_that_prefetches_between_steps(dtype, k):
    def program(T, make):
        return (make(2, k, 610).mT @ make(2, k, 301, seed=1)).add(make(610, 301, seed=2)).relu()

    check_error(program, "cpu", dtype)
    y = lazygrad.ones(610, k * 2, device="cpu").realize() @ lazygrad.ones(301, k * 2, device="cpu").realize().T
    assert "llvm.prefetch" in lazygrad.kernels(y)[0].source


def test_slabs_of_bytes_that_end_within_a_cache_line():
    def program(T, device):
        a, b = ((noise(T, device, *shape) * 9).to(T.int8) for shape in ((150, 832), (832, 140)))
        return a @ b

    compare(program)


@pytest.mark.parametrize("typical, is_copied", [(100, True), (20_000, False)])
def test_the_copy_engine_reads_a_slice_of_a_growing_buffer_unless_that_may_outgrow_a_map(typical, is_copied):
    length, row, column = index.size("n0", 2, 1 << 30, typical), index.loop("i0", 64), index.loop("r0", 4096)
    series = terms.Buffer("series", dtypes.float32, length * 64 * 4096)
    element = terms.load(series, index.flatten([index.loop("t", length), row, column], [length, 64, 4096]))
    assert (Operand(element, (row,), (column,)).matrix is not None) == is_copied
