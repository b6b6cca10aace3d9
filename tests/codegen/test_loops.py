"""Elementwise loops, reductions and scatters, on shapes that reach each schedule and each tail."""

import numpy as np
import pytest
from oracle import compare, noise

import lazygrad
from lazygrad.cache import BoundedCache
from lazygrad.codegen import generate
from lazygrad.codegen.gpu import reduce

REDUCTIONS = [
    ((5, 10), 1),
    ((301, 77), 1),
    ((40, 2048), 1),
    ((3, 20011), 1),
    ((2, 300007), 1),
    ((77, 301), 0),
    ((5003, 3), 0),
    ((2048, 96), 0),
    ((6, 33, 10), 1),
    ((12, 5, 13, 9), (0, 2, 3)),
    ((150001,), 0),
]


@pytest.mark.parametrize("shape, dim", REDUCTIONS, ids=str)
def test_reductions_and_their_broadcasts(device, gpu_schedules, shape, dim):
    def program(T, device):
        x = noise(T, device, *shape)
        below = x - x.amax(dim, keepdim=True)
        results = x.mean(dim), below.exp() / below.exp().mean(dim, keepdim=True), (below == 0).sum(dim)
        return T.realize(*results) if T is lazygrad else results

    compare(program, device, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("shape", [(), (1,), (7,), (3, 5), (4099, 33), (70001,), (37, 3, 1024)], ids=str)
def test_elementwise_with_broadcasts_and_transposes(device, shape):
    def program(T, device):
        x, row = noise(T, device, *shape), noise(T, device, *shape[-1:], seed=1)
        order = list(range(len(shape)))[::-1]
        return (x * row + 1).permute(order) > 0.5, (x - row).half()

    compare(program, device)


LONG_SUMS = {
    "everything": ((4_000_000, 2), lambda x: x.sum()),
    "columns": ((4_000_000, 2), lambda x: x.sum(0)),
    "rows": ((8, 500_000), lambda x: x.sum(1)),
    "short runs": ((100_000, 3), lambda x: x[:, :2].sum()),
    "channels": ((200_000, 8, 2), lambda x: x.sum((0, 2))),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", LONG_SUMS)
def test_a_long_sum_keeps_its_digits(device, gpu_schedules, name, dtype):
    shape, total = LONG_SUMS[name]
    tenths = np.full(shape, 0.1, dtype)
    expected = total(np.ones(shape, np.int8)) * np.longdouble(tenths.flat[0])
    got = total(lazygrad.tensor(tenths, device=device)).cpu().numpy()
    assert np.abs(got / expected - 1).max() < 25 * np.finfo(dtype).eps


def test_a_sum_that_was_planned_for_short_rows_keeps_the_digits_of_long_ones(device, gpu_schedules):
    for width in (3, 5, 60_000):
        totals = lazygrad.tensor(np.full((width, 6), 0.1, np.float32), device=device).sum(0)
        np.testing.assert_allclose(totals.tolist(), width / 10, rtol=3e-6)


def test_a_long_sum_keeps_infinities(device, gpu_schedules):
    x = np.ones((4, 100_000, 3), np.float32)
    x[0, 5, 0], x[1, 5, 0], x[2, 5, 0], x[2, -5, 0], x[3] = np.inf, -np.inf, np.inf, -np.inf, 3e33
    totals = lazygrad.tensor(x, device=device)[..., :2].sum((1, 2))
    np.testing.assert_equal(totals.tolist(), [np.inf, -np.inf, np.nan, np.inf])


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "int32", "int16"])
def test_colliding_additions(device, dtype):
    def program(T, device):
        rows = T.tensor(np.random.default_rng(0).integers(0, 5, 700), device=device)
        values = (noise(T, device, 700, 21) * 4).round().to(getattr(T, dtype))
        return T.zeros(5, 21, dtype=values.dtype, device=device).index_add(0, rows, values)

    compare(program, device)


def test_a_deterministic_scatter_adds_in_order(device):
    rng = np.random.default_rng(0)
    rows, values = rng.integers(0, 3, 5000), rng.standard_normal(5000).astype(np.float32)
    expected = np.zeros(3, np.float32)
    np.add.at(expected, rows, values)
    lazygrad.use_deterministic_algorithms(True)
    try:
        operands = lazygrad.tensor(rows, device=device), lazygrad.tensor(values, device=device)
        assert lazygrad.zeros(3, device=device).index_add(0, *operands).tolist() == expected.tolist()
    finally:
        lazygrad.use_deterministic_algorithms(False)


def test_positions_past_32_bits(device):
    wide = lazygrad.arange(70_000, device=device).realize().expand(70_000, 70_000).reshape(-1)
    assert wide[4_899_999_997:].tolist() == [69_997, 69_998, 69_999]


@pytest.mark.parametrize("shape", [(1100, 96), (3, 700, 770)], ids=str)
def test_a_norms_weight_gradients_are_summed_beside_its_rows(device, gpu_schedules, shape):
    def program(T, device):
        sizes = shape, shape[-1:], shape[-1:], shape
        *operands, g = (noise(T, device, *size, seed=seed).requires_grad_(seed < 3) for seed, size in enumerate(sizes))
        if T is lazygrad:
            T.realize(*operands, g)
        gradients = T.autograd.grad(T.nn.functional.layer_norm(operands[0], shape[-1:], *operands[1:]), operands, g)
        if T is lazygrad:
            assert sum(f"[{g.numel()}]" in kernel.source for kernel in T.kernels(*gradients, backend="cuda")) == 1
            T.realize(*gradients)
        return gradients

    compare(program, device, atol=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_transpose_with_neighbours_in_both_directions(device, gpu_schedules, dtype):
    def program(T, device):
        x, y = (noise(T, device, *size, dtype=dtype) for size in ((3, 136, 200), (3, 200, 136)))
        if T is lazygrad:
            T.realize(x, y)
        results = (x.mT + y).contiguous(), x * 2
        return T.realize(*results) if T is lazygrad else results

    compare(program, device)


@pytest.mark.parametrize("shape, axis", [((3, 20008), 1), ((30011, 40), 0), ((600, 4100), 0), ((2, 70001), 1)], ids=str)
def test_long_rows_and_columns_on_a_gpus_schedule(device, gpu_schedules, shape, axis):
    def program(T, device):
        x = noise(T, device, *shape)
        return (x.realize() if T is lazygrad else x).log_softmax(axis), x.amin(axis)

    compare(program, device)


def test_columns_of_a_batch_of_matrices():
    def program(T, device):
        found = []
        for shape in (3, 301, 263), (5, 200, 300), (2, 777, 513):
            x = noise(T, device, *shape)
            y = (x.realize() if T is lazygrad else x).sin()
            found += [y, y.mean(1), x.amax(1)]
            if T is lazygrad:
                lazygrad.realize(*found)
        return found

    compare(program)


def test_large_odd_sizes_on_a_gpus_schedule(device, gpu_schedules):
    def program(T, device):
        x, row = noise(T, device, 211, 333), noise(T, device, 333, seed=1)
        if T is lazygrad:
            T.realize(x, row)
        return x + row, x[:, 2:] * 2, x.T.contiguous()

    compare(program, device)


def test_rows_that_are_kept_in_shared_memory(device):
    def program(T, device):
        x, g = noise(T, device, 3, 4, 9000, grad=True), noise(T, device, 3, 4, 9000, seed=1)
        if T is lazygrad:
            T.realize(x, g)
        return T.autograd.grad(T.nn.functional.group_norm(x, 2), x, g)

    compare(program, device)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "bfloat16", "float64"])
def test_scattered_elements_that_collide_within_a_vector_land_in_order(cpu, dtype):
    for length in 29, 8, 5, 43:

        def program(T, device, length=length):
            places, zeros = T.tensor([[n * n % 5 for n in range(length)]] * 2), T.zeros(2, 6, dtype=getattr(T, dtype))
            values = T.tensor([[n % 3 for n in range(length)]] * 2).to(zeros.dtype)
            return zeros.scatter(1, places, values), zeros.scatter_add(1, places, values), zeros.scatter(1, places, 1)

        compare(program)


def test_a_row_read_backwards_under_a_mask_needs_no_gather(cpu):
    def program(T, device):
        x = noise(T, device, 2, 3, 37, grad=True)
        y = T.nn.functional.pad(x, (19, 3), "reflect")
        return y, x.flip(2), T.autograd.grad(y, x, noise(T, device, *y.shape, seed=1))

    compare(program)
    (kernel,) = lazygrad.kernels(lazygrad.nn.functional.pad(noise(lazygrad, cpu, 3, 37).realize(), (19, 3), "reflect"))
    assert "gather" not in kernel.source


@pytest.mark.parametrize("how", ["amax", "amin", "sum"])
def test_a_large_scatter_with_nans_and_both_signs(device, gpu_schedules, how):
    rng = np.random.default_rng(0)
    values, start = (rng.integers(-900, 900, (rows, 31)).astype(np.float32) for rows in (37_001, 9000))
    for x in values, start:
        x.flat[rng.integers(0, x.size, 4000)] = [np.nan, -np.nan, np.inf, -np.inf] * 1000
    places = np.repeat(rng.integers(0, 9000, (37_001, 1)), 31, 1)

    def program(T, device):
        into, at, source = (T.tensor(x, device=device) for x in (start, places, values))
        return into.scatter_reduce(0, at, source, how)

    compare(program, device, 0, 0)


def test_positions_equal_only_a_label_that_fits_in_all_its_bits(device, gpu_schedules):
    def program(T, device):
        labels = T.tensor([5, -1, (1 << 32) + 5, 4095, 1 << 31, -(1 << 32)] * 4, device=device)
        return (T.arange(4096, device=device) == labels[:, None]).float()

    compare(program, device, 0, 0)


def test_rows_that_are_taken_last_first_have_changing_sizes(device, gpu_schedules, monkeypatch):
    monkeypatch.setattr(reduce, "MIN_REVERSED", 0)
    monkeypatch.setattr(generate, "_written", BoundedCache(generate.MAX_REMEMBERED))

    def program(T, device, rows):
        x, weight = noise(T, device, rows, 72, grad=True), noise(T, device, 72, grad=True, seed=1)
        y = T.nn.functional.layer_norm(x, (72,), weight)
        found = y.detach(), *T.autograd.grad(y, [x, weight], noise(T, device, rows, 72, seed=2))
        return T.realize(*found) if T is lazygrad else found

    for rows in (1303, 1511, 9):
        compare(lambda T, device: program(T, device, rows), device, rtol=1e-4, atol=1e-4)  # noqa: B023
