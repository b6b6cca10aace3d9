"""NVIDIA's assembler must not see an integer's negation beside its reader. Generated programs check the values."""

import pytest

import lazygrad


def source(x, backend):
    return "".join(kernel.source for kernel in lazygrad.kernels(x, backend=backend))


@pytest.mark.parametrize("negate", [lambda x: -x, lambda x: 0 - x, lambda x: x * -1, lambda x: ~x + 1])
@pytest.mark.parametrize("dtype", [lazygrad.int16, lazygrad.int32, lazygrad.int64])
def test_a_negation_is_hidden_from_a_maximum(negate, dtype):
    x = lazygrad.arange(24, dtype=dtype).view(8, 3).realize()
    assert source(negate(x).amax(1), "cuda").count("^ blockIdx.z") >= 3


def test_floats_and_plain_maxima_pay_nothing():
    x = lazygrad.arange(24.0).view(8, 3).realize()
    assert "blockIdx.z" not in source((-x).argmax(1), "cuda")
