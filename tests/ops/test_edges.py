"""Operations at the ends of a dtype's range and precision, and writes to tensors that their gradients do not need."""

import itertools
import math

import pytest
from oracle import compare, raised

import lazygrad


def with_gradient(T, function, x):
    y = function(x.requires_grad_())
    return y, T.autograd.grad(y.sum(), x)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_an_element_ties_with_the_scalar_that_it_was_rounded_from(dtype):
    def program(T, device):
        x, limit = T.tensor([0.3, -0.3, 0.1, -0.1], dtype=getattr(T, dtype)), T.tensor(0.3)
        choices = [lambda x: x.clamp(-0.3, 0.3), lambda x: x.clamp_min(0.1), limit.maximum, lambda x: x.fmin(limit)]
        return [with_gradient(T, choose, x) for choose in choices], x.histc(2, -0.3, 0.3).sum()

    compare(program)


def test_remainders_and_powers_round_their_scalar():
    def program(T, device):
        x = T.tensor([100, 0.3, 7], dtype=T.bfloat16)
        return x % 0.3, x.fmod(0.3), 1.01**x, x.xlogy(1.002), T.special.xlog1py(x, -0.99)

    compare(program)


@pytest.mark.parametrize(
    "action",
    [
        lambda T, x: x.clamp(0, 256),
        lambda T, x: x.int().clamp_min(-(2**40)),
        lambda T, x: x.char().clamp_max_(200),
        lambda T, x: T.where(x > 1, x, 300),
        lambda T, x: x**256,
        lambda T, x: x % 256,
    ],
)
def test_a_number_that_would_wrap_is_refused(action):
    compare(lambda T, _: raised(lambda: action(T, T.tensor([1, 100], dtype=T.uint8))))


@pytest.mark.parametrize("name", ["sum", "nansum", "mean", "prod", "cumsum", "cumprod"])
def test_totals_are_computed_in_the_dtype_of_out(name):
    compare(lambda T, _: getattr(T, name)(T.tensor([[60000], [59008], [1]]).half(), 0, out=T.empty(0)))


def test_steps_do_not_overflow_where_the_result_fits():
    def program(T, device):
        x, rows = T.tensor([300, 300]).half(), T.tensor([[0, 0], [60000, 60000], [3, 4]]).half()
        return (
            T.linalg.vecdot(x, T.tensor([300, -299]).half()),
            x.addr(x, x, alpha=0.01),
            with_gradient(T, lambda x: x.renorm(2, 0, 1), rows),
            T.tensor([60000.0, 70000, 0]).mean(dtype=T.float16),
            T.trapezoid(T.tensor([1, 200, 200, 1], dtype=T.uint8)),
        )

    compare(program)


@pytest.mark.parametrize(("dtype", "far"), [("float32", 200), ("float64", 1100)])
def test_ldexp_reaches_beyond_the_largest_power(dtype, far, device):
    def program(T, device):
        x = T.tensor([2.0 ** (-far // 2), 3 * 2.0 ** (far // 2), 0, 3, 3, 3], dtype=getattr(T, dtype))
        return x.ldexp(T.tensor([far, -far, 10**6, 10**6, -(10**6), -7]))

    compare(program, device, rtol=1e-6, atol=0)


def test_infinities_and_zeros():
    def program(T, device):
        return (
            T.tensor([-math.inf, 1]).quantile(0.75),
            with_gradient(T, T.special.entr, T.tensor([0, 1, math.inf])),
            with_gradient(T, lambda x: x.renorm(2, 0, math.inf), T.tensor([[0.0, 0], [3, 4]])),
            T.linalg.matrix_rank(T.tensor([[1, 0], [0, 1e-9]]), 0.0),
            T.tensor([1e10, 1e10]).histc(3),
        )

    compare(program)


FLAT_SOMEWHERE = {
    "pow": lambda T, x, y: x ** y.detach(),
    "hardswish": lambda T, x, y: T.nn.functional.hardswish(x + y),
    "xlogy": lambda T, x, y: x.xlogy(y),
    "xlog1py": lambda T, x, y: T.special.xlog1py(x, y),
    "2-norm": lambda T, x, y: T.stack([x, y]).norm(2, 0),
    "3-norm": lambda T, x, y: T.stack([x, y]).norm(3, 0),
}


@pytest.mark.parametrize("function", FLAT_SOMEWHERE.values(), ids=FLAT_SOMEWHERE)
def test_a_flat_stretch_stops_the_nans_that_pytorch_stops(function, device):
    points = list(itertools.product([-7.0, 0, 0.5, 4], [-7.0, 0, 2], [-1.5, 0, math.nan]))

    def program(T, device):
        x, y, g = (T.tensor(column, dtype=T.float32) for column in zip(*points, strict=True))
        result = function(T, x.requires_grad_(), y.requires_grad_())
        return result, T.autograd.grad(result, (x, y), g, materialize_grads=True)

    compare(program, device)


WRITES = {
    "erfinv": lambda x, other: x.erfinv().mul_(2),
    "copysign": lambda x, other: (x.copysign(other), other.neg_())[0],
    "ldexp": lambda x, other: (other.ldexp(x), other.neg_())[0],
    "quantile": lambda x, other: (x.quantile(0.3), x.neg_())[0],
}


@pytest.mark.parametrize("step", WRITES.values(), ids=WRITES)
def test_a_write_that_pytorch_allows_before_backward(step):
    compare(lambda T, _: with_gradient(T, lambda x: step(x * 1, T.tensor([2.0, -1])), T.tensor([0.1, 0.6])))


def test_the_gradient_of_kron_uses_the_factors_that_it_saw():
    x, other = lazygrad.ones(2, requires_grad=True), lazygrad.tensor([2.0, 3])
    product = x.kron(other)
    other.zero_()
    product.sum().backward()
    assert x.grad.tolist() == [5, 5]


def test_a_sum_to_no_dimensions_widens_even_one_integer():
    compare(lambda T, _: T.tensor(3, dtype=T.int32).sum_to_size(()))


def test_large_integers_among_floats_keep_their_low_bits():
    data = [[2**60 + 1, 1.0], [-2.5, 2**63 - 1]]
    compare(lambda T, _: str(T.tensor(data, dtype=T.int64).tolist()))
    with pytest.raises(RuntimeError, match="overflow"):
        lazygrad.tensor([2**63, 1.0], dtype=lazygrad.int64)


@pytest.mark.parametrize("order", [2, -3, 0])
def test_the_norm_of_one_element_does_not_overflow(order):
    def program(T, device):
        return with_gradient(T, lambda x: T.linalg.vector_norm(x, order, 1) + x[:, 0] * 0, T.tensor([[-2.0], [0]]))

    compare(program)
    compare(lambda T, _: T.linalg.vector_norm(T.tensor([[1e30], [-1e30]]), order, 1))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_threshold_does_not_round_its_bound_to_half_precision(dtype):
    def program(T, device):
        x = T.tensor([0.1, 0.3, 0.7], dtype=getattr(T, dtype))
        return with_gradient(T, lambda x: T.nn.functional.threshold(x, 0.3, 9.0), x)

    compare(program)


def test_norm_takes_the_nuclear_norm():
    def program(T, device):
        x = T.tensor([[[1.0, 2], [3, -4]], [[0, 1], [5, 2]]])
        whole = with_gradient(T, lambda x: T.norm(x, "nuc"), x[0].clone())
        return whole, x.norm("nuc", (2, 0), True), raised(lambda: x.norm("nuc"))

    compare(program, atol=1e-4)


def test_relu6_and_pairwise_distance_have_pytorchs_attributes():
    def program(T, device):
        clip, distance, x = T.nn.ReLU6(), T.nn.PairwiseDistance(3), T.tensor([-1.0, 2, 7])
        seen = [isinstance(clip, T.nn.Hardtanh), clip.max_val == 6, clip(x), distance.norm]
        clip.max_val, distance.norm = 1, 1
        return seen, clip(x), distance(x, -x)

    compare(program)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64"])
def test_histc_counts_integers_as_pytorch_does_on_a_gpu(dtype, device):
    def program(T, device):
        x = T.tensor([0, 1, 1, 3, 7, 7, 7, 8, 200], dtype=getattr(T, dtype), device=device)
        x = x if T is lazygrad else x.double()  # which PyTorch needs on the CPU
        counts = [x.histc(8, 0, 7), x.histc(3, -1, 300), x.histc(4), x[1:3].histc(3), x[:0].histc(2)]
        assert all(y.dtype == x.dtype for y in counts)
        return [y.long() for y in counts]

    compare(program, device)


def test_histc_tells_large_integers_apart():
    assert (lazygrad.tensor([0, 1, 1, 3]) + 2**60).histc(4).tolist() == [1, 2, 0, 1]
