"""Complex tensors and their parts: the views of them, conjugates, and polar coordinates."""

from __future__ import annotations

import math

from lazygrad.core import autocast
from lazygrad.core.aliasing import views
from lazygrad.core.aliasing.overlap import ELEMENTWISE
from lazygrad.core.arguments import check_tensors
from lazygrad.core.base import Tensor
from lazygrad.core.composite import Composite, composite
from lazygrad.core.conversion import clone, unchanged
from lazygrad.core.layout import strides
from lazygrad.core.unknown_layouts import unknown_batch_strides
from lazygrad.graph import build, dtypes
from lazygrad.graph import complex as cx
from lazygrad.graph import math as m
from lazygrad.graph.value import Value, float_type, where
from lazygrad.ops.exports import with_inplace
from lazygrad.ops.keywords import common_keywords
from lazygrad.ops.pointwise.define import Operand, unary
from lazygrad.ops.pointwise.rounding import sign

__all__ = [
    "angle", "complex", "conj", "conj_physical", "imag", "is_conj", "is_neg", "isreal", "polar", "real", "resolve_conj",
    "resolve_neg", "sgn", "view_as_complex", "view_as_real", "_ComplexMethods",
]  # fmt: skip

_real, _imag, _conj = map(views.view, (cx.real, cx.imag, cx.conj))


def real(input: Tensor) -> Tensor:
    """A view of the real parts. A real tensor is its own."""
    return _real(input) if input.dtype.is_complex else unchanged(input)


def imag(input: Tensor) -> Tensor:
    """A view of the imaginary parts."""
    if not input.dtype.is_complex:
        raise RuntimeError("imag is not implemented for tensors with non-complex dtypes.")
    return _imag(input)


def conj(input: Tensor) -> Tensor:
    """A view of the conjugates. A real tensor is its own."""
    return _conj(input) if input.dtype.is_complex else input


def is_conj(input: Tensor) -> bool:
    """Whether it is a view that conjugates what its storage holds."""
    return input.dtype.is_complex and strides.is_flipped(input)


def is_neg(input: Tensor) -> bool:
    """Whether it is a view that negates what its storage holds, as the imaginary part of a conjugate does."""
    return not input.dtype.is_complex and strides.is_flipped(input)


def resolve_conj(input: Tensor) -> Tensor:
    return clone(input) if is_conj(input) else unchanged(input)


def resolve_neg(input: Tensor) -> Tensor:
    return clone(input) if is_neg(input) else unchanged(input)


def view_as_real(input: Tensor) -> Tensor:
    """A view with the two parts along a new last dimension."""
    check_tensors("view_as_real", input)
    if not input.dtype.is_complex:
        raise RuntimeError("view_as_real is only supported for complex tensors")
    if is_conj(input):
        raise RuntimeError("view_as_real doesn't work on unresolved conjugated tensors: call resolve_conj() first")
    return views.as_real(input)


def view_as_complex(input: Tensor) -> Tensor:
    """A view of a tensor whose last dimension has the two parts."""
    check_tensors("view_as_complex", input)
    (input,) = autocast.widened(input, on="cpu")
    if not input.dtype.is_floating_point or input.dtype is dtypes.bfloat16:
        raise RuntimeError(f"view_as_complex is only supported for float32 and float64 tensors, not {input.dtype.name}")
    if input.shape[-1:] != (2,):
        raise RuntimeError(f"view_as_complex: Tensor must have a last dimension of size 2, not {tuple(input.shape)}")
    *steps, last = strides.strides(input)
    is_odd = any(step % 2 for step, extent in zip(steps, input.shape, strict=False) if extent != 1)
    if last != 1 or is_odd or strides.storage_offset(input) % 2:
        raise RuntimeError(
            "view_as_complex: Tensor must have a last dimension with stride 1, and its other strides and its storage "
            "offset must be divisible by 2. Call contiguous() first"
        )
    return views.as_complex(input)


def _check_parts(a: Value, b: Value) -> None:
    if a is None or b is None or a.weak or b.weak:
        raise TypeError("both operands must be tensors")
    if a.dtype is not b.dtype or not a.dtype.is_floating_point or a.dtype is dtypes.bfloat16:
        raise RuntimeError(f"both operands must be float32, or both float64, not {a.dtype.name} and {b.dtype.name}")


@composite
def _complex(re: Value, im: Value) -> Value:
    _check_parts(re, im)
    return cx.from_parts(re, im)


@common_keywords
def complex(real: Tensor, imag: Tensor) -> Tensor:
    return _complex(real, imag)


@composite
def _polar(size: Value, turn: Value) -> Value:
    """As in PyTorch, the gradient of the size is taken along the result's own direction."""
    _check_parts(size, turn)
    size = build.with_gradient(size, lambda g, _, size: [g * m.sign(size)], size, tangent="formula")
    return cx.from_parts(size * m.cos(turn), size * m.sin(turn))


@common_keywords
def polar(abs: Tensor, angle: Tensor) -> Tensor:
    return _polar(*autocast.widened(abs, angle, on="cpu"))


@composite
def _angle(z: Value) -> Value:
    def gradient(g: Value, _: Value, re: Value, im: Value) -> list[Value]:
        size = cx.magnitude(cx.from_parts(re, im))
        size = where(size.eq(0), 1, size)
        return [-g * (im / size / size), g * (re / size / size)]

    if z.dtype.is_complex:
        re, im = cx.real(z), cx.imag(z)
        return build.with_gradient(m.atan2(im, re), gradient, re, im)
    x = z.to(float_type(z))
    return build.stop_gradient(where(m.isnan(x), x, where(x < 0, build.full((), math.pi, x.dtype), 0)))


angle = unary(_angle)
_conj_physical, _sgn = Composite(cx.conj, "conj_physical"), Composite(cx.direction, "sgn")


@common_keywords
def conj_physical(input: Tensor) -> Tensor:
    """The conjugates, as a new tensor. A real tensor is its own."""
    return _conj_physical(input) if input.dtype.is_complex else unchanged(input)


@common_keywords
def sgn(input: Tensor) -> Tensor:
    """`input / abs(input)`, and 0 at 0."""
    return _sgn(input) if input.dtype.is_complex else sign(input)


@unknown_batch_strides
def isreal(input: Tensor) -> Tensor:
    return imag(input) == 0 if input.dtype.is_complex else input.new_ones(input.shape, dtype=dtypes.bool)


def _set_real(self: Tensor, value: Operand) -> None:
    real(self).copy_(value)


def _set_imag(self: Tensor, value: Operand) -> None:
    imag(self).copy_(value)


class _ComplexMethods:
    angle = angle
    conj = conj
    conj_physical, conj_physical_ = with_inplace(conj_physical, ELEMENTWISE)
    is_conj, is_neg, isreal = is_conj, is_neg, isreal
    real, imag = property(real, _set_real), property(imag, _set_imag)
    resolve_conj, resolve_neg = resolve_conj, resolve_neg
    sgn, sgn_ = with_inplace(sgn, ELEMENTWISE)
