"""Elementwise operations where PyTorch's samples do not go: special values, mixed types, operators and writes."""

import itertools
import math
import operator

import numpy as np
import pytest
from oracle import compare, noise, raised

import lazygrad

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-20, 100.0, -100.0, math.inf, -math.inf, math.nan]
DTYPES = ["bool", "uint8", "int8", "int64", "float16", "bfloat16", "float32", "float64"]
UNARY = """
    abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc erfinv exp exp2 expm1 floor frac isfinite isinf isnan
    isneginf isposinf log log10 log1p log2 logical_not logit nan_to_num neg reciprocal round rsqrt sigmoid sign signbit
    sin sinh sqrt square tan tanh trunc
""".split()  # noqa: SIM905
BINARY = """
    add atan2 clamp_max clamp_min copysign div eq floor_divide fmax fmin fmod ge hypot isclose logaddexp logical_xor lt
    maximum minimum mul ne pow remainder sub xlogy
""".split()  # noqa: SIM905


def pairs(T, values, dtype=None):
    return [T.tensor(part, dtype=dtype) for part in zip(*itertools.product(values, repeat=2), strict=True)]


def test_special_values_of_unary_operations(device):
    def program(T, device):
        x = T.tensor(SPECIAL)
        return dict(zip(UNARY, T.stack([getattr(x, name)().float() for name in UNARY]), strict=True))

    compare(program, device)


def test_special_values_of_binary_operations(device):
    def program(T, device):
        a, b = pairs(T, SPECIAL)
        return dict(zip(BINARY, T.stack([getattr(a, name)(b).float() for name in BINARY]), strict=True))

    compare(program, device)


def test_zeros_keep_their_signs(device):
    def program(T, device):
        x = T.tensor([0.0, -0.0, 0.25, -0.25])
        results = [-x, x.abs(), x.ceil(), x.round(), x.trunc(), x // 3, x // -3, x.fmod(0.25), x.erfinv(), x**3]
        return T.stack(results).signbit()

    compare(program, device)


@pytest.mark.parametrize("dtype", ["uint8", "int64"])
def test_integer_division_powers_and_shifts(device, dtype):
    def program(T, device):
        a, b = (x.to(getattr(T, dtype)) for x in pairs(T, [-100, -7, -2, -1, 0, 1, 2, 3, 7, 8, 63, 64, 100]))
        divisor = b + (b == 0)
        quotients = [a // divisor, a % divisor, a.fmod(divisor), a.div(divisor, rounding_mode="trunc")]
        return T.stack([*quotients, a**b, a**5, a << b, a >> b])

    compare(program, device)


def test_floor_division_of_floats_agrees_with_the_remainder(device):
    compare(lambda T, _: T.tensor([1.0, 0.7, -1.0, 6.0]) // T.tensor([0.1, 0.1, 0.1, 0.2]), device, rtol=0, atol=0)


@pytest.mark.parametrize(("dtype", "digits"), [("float32", 7), ("float64", 15)])
def test_erfinv_is_accurate_at_both_ends(dtype, digits):
    small = np.logspace(-digits, -0.1, 50)
    values = np.concatenate([small, 1 - small, small - 1, small**4])
    compare(lambda T, _: T.tensor(values, dtype=getattr(T, dtype)).erfinv(), rtol=10.0 ** (2 - digits), atol=0)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 3.0, 0.5, -0.5, -1, -2, 2.5, 4])
def test_powers_and_two_of_their_derivatives(exponent):
    def program(T, device):
        x = T.tensor([0.0, -1.5, 0.25, 4.0], requires_grad=True)
        y = x**exponent
        (first,) = T.autograd.grad((y * x).sum(), x, create_graph=True)
        return y, T.autograd.grad(y.sum(), x, retain_graph=True), T.autograd.grad(first[1:].sum(), x)[0][1:]

    compare(program)


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "rsqrt", "reciprocal", "erfinv", "logit", "exp2"])
def test_second_derivatives(name):
    def program(T, device):
        x = T.tensor([0.1, 0.4, 0.8], requires_grad=True)
        (first,) = T.autograd.grad(getattr(x, name)().sum(), x, create_graph=True)
        return T.autograd.grad(first.sum(), x)

    compare(program)


def test_gradients_at_ties_and_bounds(device):
    def program(T, device):
        x = T.tensor([-1.0, 0.0, 1.0, 2.0], requires_grad=True)
        one = T.ones(4)
        results = [x.clamp(0, 1), x.clamp(min=0), x.abs(), x.maximum(one), x.fmin(one), x.atan2(x * 2), x.xlogy(x)]
        return T.stack([T.autograd.grad(y.sum(), x)[0] for y in results])

    compare(program, device)


@pytest.mark.parametrize("op", [operator.add, operator.mul, operator.truediv, operator.lt, operator.or_, operator.sub])
def test_promotion(op):
    def outcome(a, b):
        try:
            return op(a, b).dtype
        except RuntimeError:
            return None

    def program(T, device):
        tensors = [T.ones(shape, dtype=getattr(T, dtype)) for dtype in DTYPES for shape in ((), (2,))]
        return [(outcome(a, b), outcome(b, a)) for a in tensors for b in (*tensors, True, 2, 2.5)]

    compare(program)


def test_half_precision_rounds_once_and_compares_with_rounded_scalars(device):
    def program(T, device):
        x = noise(T, device, 64, dtype="bfloat16")
        return x * 0.1234, (x.half() * 1e-3) * 1e5, T.full((2,), 0.1, dtype=T.float16) == 0.1

    compare(program, device, rtol=0, atol=0)


@pytest.mark.parametrize("name", "add sub mul truediv floordiv mod pow and or xor lshift rshift".split())  # noqa: SIM905
def test_operators_in_all_three_forms(name):
    def program(T, device):
        x = T.tensor([1.0, 2.0, 5.0] if name == "truediv" else [1, 2, 5])
        forward, view = getattr(operator, f"__{name}__"), x[1:]
        results = [forward(x, 3), forward(3, x)]
        return results, getattr(operator, f"__i{name}__")(x, 2) is x, view

    compare(program)


@pytest.mark.filterwarnings("ignore:__array_wrap__")
def test_numpy_operands():
    compare(lambda T, _: (np.float32(2) * T.ones(2), T.ones(2) ** np.int64(2), T.ones(2) - np.arange(2.0)))


def test_foreign_operands_get_their_turn():
    class Foreign:
        def __radd__(self, other):
            return "mine"

    x = lazygrad.ones(2)
    assert x + Foreign() == "mine"
    assert operator.eq(x, None) is False and (x != "text") is True
    assert {x: 1}[x] == 1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", ["exp", "sigmoid", "tanh", "sqrt", "rsqrt", "reciprocal", "square", "log", "abs"])
def test_a_gradient_saves_what_pytorch_saves(name, dtype):
    def after_writing(T, to_result):
        x = T.ones(3, dtype=getattr(T, dtype), requires_grad=True) * 2
        y = getattr(x, name)()
        (y if to_result else x).add_(1)
        return raised(y.sum().backward)

    compare(lambda T, _: [after_writing(T, True), after_writing(T, False)])


def test_out():
    def program(T, device):
        x, same, empty = T.arange(3.0), T.zeros(2, 3), T.zeros(0)
        T.add(x, 1, alpha=2, out=same[1])
        return T.clamp(x, max=1, out=empty) is empty, same, empty

    compare(program)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda T: T.ones(2) + T.ones(3),
        lambda T: T.ones(2) + None,
        lambda T: T.ones(2) * "two",
        lambda T: T.exp(2.0),
        lambda T: 1 - T.ones(2, dtype=T.bool),
        lambda T: T.arange(2) ** -1,
        lambda T: T.arange(2) // 0,
        lambda T: T.arange(2) % 0,
        lambda T: T.arange(2).add(1, alpha=0.5),
        lambda T: T.arange(2).div_(2),
        lambda T: T.ones(2).add_(T.ones(2, 2)),
        lambda T: T.ones(2).div(2, rounding_mode="up"),
        lambda T: T.ones(2).clamp(),
        lambda T: T.ones(2).masked_fill(T.ones(2), 0),
        lambda T: T.ones(2).masked_fill(T.ones(2) > 0, T.ones(2)),
        lambda T: T.arange(2).int().masked_fill(T.ones(2) > 0, -math.inf),
        lambda T: T.ones(2).half().masked_fill(T.ones(2) > 0, -1e9),
        lambda T: T.where(T.ones(2), 1, 2),
        lambda T: T.ones(2).isclose(T.arange(2)),
        lambda T: T.exp(T.ones(2), out=T.arange(2)),
        lambda T: T.exp(T.ones(2, requires_grad=True), out=T.ones(2)),
    ],
)
def test_mistakes_raise_as_in_pytorch(mistake):
    assert raised(lambda: mistake(lazygrad))
    compare(lambda T, _: raised(lambda: mistake(T)))


def test_integers_that_round_to_one_float_are_not_close_without_a_tolerance():
    compare(lambda T, _: [T.isclose(T.tensor([2**60, 3]), T.tensor([2**60 + 1, 3]), rtol, 0) for rtol in (0, 1e-5)])
