"""What NVIDIA's assembler would get wrong is hidden from it. `differential/test_integers.py` checks the values."""

import pytest

import lazygrad


def hidden(formula, dtype):
    x = lazygrad.arange(24).view(8, 3).to(dtype).realize()
    return "".join(kernel.source for kernel in lazygrad.kernels(formula(x), backend="cuda")).count("| blockIdx.z")


@pytest.mark.parametrize("formula", [lambda x: -x, lambda x: x.abs(), lambda x: ~x + 1, lambda x: (-x.int()).short()])
def test_an_int16_is_hidden_from_its_reader(formula):
    assert hidden(lambda x: formula(x) < 5, lazygrad.int16)


@pytest.mark.parametrize("text", ["-x", "0 - x", "x * -1", "(x ^ -1) + 1", "-x // 1", "(-x.long()).to(x.dtype)"])
@pytest.mark.parametrize("dtype", [lazygrad.int8, lazygrad.int32])
def test_a_negation_is_hidden_from_a_maximum(text, dtype):
    assert hidden(lambda x: eval(text, {"x": x}).amax(1), dtype) >= 3


def test_plain_sums_and_maxima_pay_nothing():
    assert not hidden(lambda x: (x + x.flip(0)).amax(1), lazygrad.int32)


@pytest.mark.parametrize("dtype", [lazygrad.float32, lazygrad.bfloat16, lazygrad.int64])
def test_other_dtypes_pay_nothing(dtype):
    assert not hidden(lambda x: (-x).abs().amax(1), dtype)
