"""Where operations round and overflow: scalars in half precision, and the ends of a dtype's range."""

import pytest
from oracle import compare, raised, with_gradient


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


@pytest.mark.parametrize("order", [2, -3, 0])
def test_the_norm_of_one_element_does_not_overflow(order):
    def program(T, device):
        return with_gradient(T, lambda x: T.linalg.vector_norm(x, order, 1) + x[:, 0] * 0, T.tensor([[-2.0], [0]]))

    compare(program)
    compare(lambda T, _: T.linalg.vector_norm(T.tensor([[1e30], [-1e30]]), order, 1))
