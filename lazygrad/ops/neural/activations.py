"""Activation functions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from lazygrad.core import autocast
from lazygrad.core.aliasing import writes
from lazygrad.core.aliasing.overlap import ELEMENTWISE
from lazygrad.core.arguments import axis, check_fits
from lazygrad.core.base import Tensor
from lazygrad.core.composite import Composite, composite
from lazygrad.graph import build, dtypes
from lazygrad.graph import math as m
from lazygrad.graph.value import Operand, Value, constant, where
from lazygrad.ops.neural.common import check_same_dtype, floating, on_axis
from lazygrad.ops.pointwise import elementary
from lazygrad.ops.pointwise.define import full_precision

__all__ = [
    "celu", "celu_", "elu", "elu_", "gelu", "glu", "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "hardtanh_",
    "leaky_relu", "leaky_relu_", "logsigmoid", "mish", "prelu", "relu", "relu6", "relu_", "selu", "selu_", "silu",
    "softplus", "softshrink", "softsign", "tanhshrink", "threshold", "threshold_", "_ActivationsMethods",
]  # fmt: skip

_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805
_LOG2_E = math.log2(math.e)
# A polynomial for log2 of the normal distribution's tail. The tail is within 2e-5 of itself out to 5 deviations.
_LOG2_NORMAL_TAIL = (
    -1.4720395e-06,
    5.3948832e-05,
    -0.00086779555,
    0.0082549572,
    -0.053440137,
    -0.45896899,
    -1.151074,
    -1.0,
)


def _activation(formula: Callable[..., Value]) -> Composite:
    """A composite of floats that computes half precision in float32, and rounds once."""

    @functools.wraps(formula)
    def rounded(x: Value, *numbers: Value, **static: Any) -> Value:
        return formula(floating(x), *numbers, **static).to(x.dtype)

    return composite(rounded)


def logistic(x: Value) -> Value:
    """The sigmoid, with a gradient rule: the derived gradient would be NaN where the exponential overflows."""
    return build.with_gradient(elementary.logistic(x), lambda g, y, x: [g * y * (1 - y)], x)


def log_logistic(x: Value) -> Value:
    y = m.minimum(x, 0) - m.log1p(m.exp(-abs(x)))
    return build.with_gradient(y, lambda g, y, x: [g * logistic(-x)], x)


def _clipped(x: Value, low: Operand, high: Operand) -> Value:
    """`x` clamped to the bounds. Unlike that of `clamp`, its gradient is zero at the bounds too."""
    return where(x <= low, low, where(x >= high, high, x))


def _exponential_below_zero(x: Value, alpha: Operand, rate: Operand = 1) -> Value:
    below = x <= 0
    return where(below, alpha * m.expm1(where(below, x, 0) * rate), x)  # the unused branch must not overflow


@composite
def _relu(x: Value) -> Value:
    if x.dtype is dtypes.bool:
        raise RuntimeError("boolean inputs are not supported")
    return build.with_gradient(where(x < 0, 0, x), lambda g, y, x: [where(y <= 0, 0, g)], x)


@composite
def _hardtanh(x: Value, low: Value, high: Value) -> Value:
    if x.dtype is dtypes.bool:
        raise RuntimeError("boolean inputs are not supported")
    return _clipped(x, low.to(x.dtype), high.to(x.dtype))


@_activation
def _leaky_relu(x: Value, slope: Value) -> Value:
    return where(x > 0, x, x * slope)


@composite
def _prelu(x: Value, weight: Value) -> Value:
    check_same_dtype(input=x, weight=weight)
    channels = x.shape[1] if x.ndim > 1 else 1
    if weight.ndim > 1 or weight.numel not in (1, channels):
        raise RuntimeError(f"a weight of shape {weight.shape} does not fit the {channels} channels of {x.shape}")
    slope = on_axis(weight, 1, x.ndim) if x.ndim > 1 else build.reshape(weight, ())
    return _leaky_relu(x, slope.wide())


@_activation
def _elu(x: Value, alpha: Value) -> Value:
    return _exponential_below_zero(x, alpha)


@_activation
def _celu(x: Value, alpha: Value) -> Value:
    return _exponential_below_zero(x, alpha, 1 / alpha.to(x.dtype))


@_activation
def _selu(x: Value) -> Value:
    return _SELU_SCALE * _exponential_below_zero(x, _SELU_ALPHA)


def _fast_gated(x: Value, argument: Callable[[Value], Value], slope: Callable[[Value], Operand]) -> Value:
    """`x` times the logistic function of `argument(x) * ln(2)`. `slope(x)` is the derivative of that argument."""

    def gate_and_rest(x: Value) -> tuple[Value, Value]:
        """They add up to 1. A subtraction would keep the reciprocal's error, which a large slope would magnify."""
        power = m.fast_exp2(-argument(x))
        gate = m.fast_reciprocal(1 + power)
        rest = m.minimum(power, 2.0**126) * gate
        return build.with_gradient(gate, rising, x), build.with_gradient(rest, lambda g, y, x: rising(-g, y, x), x)

    def rising(g: Value, _: Value, x: Value) -> list[Value]:
        gate, rest = gate_and_rest(x)
        return [g * (gate * rest) * slope(x)]

    def gradient(g: Value, _: Value, x: Value) -> list[Value]:
        gate, rest = gate_and_rest(x)
        return [g * m.fma(x * gate, rest * slope(x), gate)]

    return build.with_gradient(x * gate_and_rest(x)[0], gradient, x)


def _fast_normal_cdf(x: Value) -> Value:
    size, exponent = abs(x), constant(_LOG2_NORMAL_TAIL[0], x.dtype)
    for coefficient in _LOG2_NORMAL_TAIL[1:]:
        exponent = m.fma(exponent, size, coefficient)
    tail = m.fast_exp2(exponent)

    def gradient(g: Value, _: Value, x: Value) -> list[Value]:
        return [g * m.fast_exp2(m.fma(x * x, -_LOG2_E / 2, -math.log2(2 * math.pi) / 2))]

    return build.with_gradient(where(x < 0, tail, 1 - tail), gradient, x)


@composite
def _gelu(x: Value, *, approximate: str) -> Value:
    """GELU. Half precision takes shorter formulas, whose errors stay far below its rounding."""
    wide, scale, cubic = floating(x), math.sqrt(2 / math.pi), 0.044715
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    if x.dtype.is_half and approximate == "tanh":
        return _fast_gated(
            wide,
            lambda x: x * m.fma(x * x, 2 * scale * cubic * _LOG2_E, 2 * scale * _LOG2_E),
            lambda x: m.fma(x * x, 6 * scale * cubic, 2 * scale),
        ).to(x.dtype)
    if x.dtype.is_half:
        return (wide * _fast_normal_cdf(wide)).to(x.dtype)
    if approximate == "tanh":
        return 0.5 * x * (1 + m.tanh(scale * (x + cubic * (x * x * x))))
    return 0.5 * x * (1 + m.erf(x * math.sqrt(0.5)))


@composite
def _silu(x: Value) -> Value:
    wide = floating(x)
    return (_fast_gated(wide, lambda x: x * _LOG2_E, lambda _: 1) if x.dtype.is_half else wide * logistic(x)).to(
        x.dtype
    )


@_activation
def _mish(x: Value) -> Value:
    return x * m.tanh(-log_logistic(-x))


@_activation
def _hardsigmoid(x: Value) -> Value:
    return build.with_gradient((_clipped(x, -3, 3) + 3) / 6, lambda g, _, x: [where(abs(x) < 3, g / 6, 0)], x)


@_activation
def _hardswish(x: Value) -> Value:
    def gradient(g: Value, _: Value, x: Value) -> list[Value]:
        return [where(x <= -3, 0, where(x < 3, g * (x / 3 + 0.5), g))]

    return build.with_gradient(x * _hardsigmoid(x), gradient, x)


@_activation
def _logsigmoid(x: Value) -> Value:
    return log_logistic(x)


@_activation
def _softplus(x: Value, beta: Value, threshold: Value) -> Value:
    return where(x * beta > threshold, x, -log_logistic(-x * beta) / beta)


@composite
def _softsign(x: Value) -> Value:
    y = x.wide() / (abs(x.wide()) + 1)
    return y.to(x.dtype) if x.dtype.is_half else y


@_activation
def _glu(x: Value, *, dim: int) -> Value:
    along = axis(dim, x.ndim)
    if x.ndim == 0 or x.shape[along] % 2:
        raise RuntimeError(f"dimension {dim} of shape {x.shape} cannot be halved")
    half = x.shape[along] // 2
    return build.narrow(x, along, 0, half) * logistic(build.narrow(x, along, half, half))


@composite
def _threshold(x: Value, threshold: Value, value: Value) -> Value:
    return where(x.wide() <= threshold.to(dtypes.widened(x.dtype)), value.to(x.dtype), x)


@composite
def _hardshrink(x: Value, width: Value) -> Value:
    return where(abs(floating(x)) <= width.to(x.dtype).wide(), 0, x)  # PyTorch rounds the width too


@_activation
def _softshrink(x: Value, width: Value) -> Value:
    return where(abs(x) <= width, 0, where(x > 0, x - width, x + width))


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    return relu_(input) if inplace else _relu(input)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    return hardtanh(input, 0, 6, inplace)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    if min_val > max_val:
        raise ValueError(f"hardtanh: min_val {min_val} is greater than max_val {max_val}")
    if input.dtype is dtypes.uint8 and min_val <= -1:
        raise RuntimeError(f"hardtanh: an unsigned tensor cannot have the negative bound {min_val}")
    if not input.dtype.is_floating_point:
        check_fits("hardtanh", min_val, input.dtype)
        check_fits("hardtanh", max_val, input.dtype)
    return hardtanh_(input, min_val, max_val) if inplace else _hardtanh(input, min_val, max_val)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    return leaky_relu_(input, negative_slope) if inplace else _leaky_relu(input, negative_slope)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    return _prelu(*autocast.narrowed(input, weight))


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    return elu_(input, alpha) if inplace else _elu(input, alpha)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    if alpha == 0:
        raise RuntimeError("celu: alpha cannot be 0")
    return celu_(input, alpha) if inplace else _celu(input, alpha)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    return selu_(input) if inplace else _selu(input)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    return _gelu(input, approximate=approximate)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    return _silu_(input) if inplace else _silu(input)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    return _mish_(input) if inplace else _mish(input)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    return _hardsigmoid_(input) if inplace else _hardsigmoid(input)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    return _hardswish_(input) if inplace else _hardswish(input)


def logsigmoid(input: Tensor) -> Tensor:
    return _logsigmoid(input)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    return _softplus(full_precision(input), beta, threshold)


def softsign(input: Tensor) -> Tensor:
    return _softsign(input)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    return _glu(input, dim=dim)


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    return threshold_(input, threshold, value) if inplace else _threshold(input, threshold, value)


def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    return _hardshrink(input, lambd)


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    if lambd < 0:
        raise RuntimeError(f"softshrink: lambd must not be negative, but is {lambd}")
    return _softshrink(input, lambd)


def tanhshrink(input: Tensor) -> Tensor:
    return input - input.tanh()


relu_ = writes.inplace(relu, ELEMENTWISE)
threshold_ = writes.inplace(threshold, ELEMENTWISE)
hardtanh_ = writes.inplace(hardtanh, ELEMENTWISE)
leaky_relu_ = writes.inplace(leaky_relu, ELEMENTWISE)
elu_ = writes.inplace(elu, ELEMENTWISE)
celu_ = writes.inplace(celu, ELEMENTWISE)
selu_ = writes.inplace(selu, ELEMENTWISE)
_silu_ = writes.inplace(silu, ELEMENTWISE)
_mish_ = writes.inplace(mish, ELEMENTWISE)
_hardsigmoid_ = writes.inplace(hardsigmoid, ELEMENTWISE)
_hardswish_ = writes.inplace(hardswish, ELEMENTWISE)


class _ActivationsMethods:
    hardshrink = hardshrink
    prelu = prelu
    relu, relu_ = relu, relu_
