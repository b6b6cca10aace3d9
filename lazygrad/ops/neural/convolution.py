"""Convolutions and their transposes, in one to three dimensions."""

from __future__ import annotations

import operator
from collections.abc import Callable

from lazygrad.core import autocast
from lazygrad.core.aliasing.hidden_bases import as_batch
from lazygrad.core.base import Tensor
from lazygrad.core.composite import Composite, allowing_writes
from lazygrad.graph import build, dtypes, heavy
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Shape, Value
from lazygrad.ops.neural.common import Sizes, check_same_dtype, check_spatial, frozen, named, on_axis, per_axis

__all__ = ["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"]


MAX_FIXED_TAPS = 31


def _batched(x: Value, weight: Value, bias: Value | None, rank: int, groups: int) -> Value:
    """Check the operands of a convolution or its transpose, and give the input a batch axis if it has none."""
    check_spatial(x, rank)
    check_same_dtype(input=x, weight=weight, bias=bias)
    if x.dtype is dtypes.bool:
        raise NotImplementedError("boolean operands are not supported")
    if weight.ndim != rank + 2 or 0 in weight.shape[2:]:
        raise RuntimeError(f"an input of shape {x.shape} needs a {rank + 2}D weight with taps, but got {weight.shape}")
    if groups < 1 or weight.shape[0] < groups or weight.shape[0] % groups:
        raise RuntimeError(f"a weight of shape {weight.shape} cannot be divided into {groups} groups")
    if 0 in x.shape[-rank:] and 0 not in x.shape[:-rank]:
        raise RuntimeError(f"only the batch or the channels may be empty, but the input has shape {x.shape}")
    return x if x.ndim == rank + 2 else build.unsqueeze(x, 0)


def _check_channels(x: Value, weight: Value, expected: int, groups: int) -> None:
    if x.shape[1] != expected:
        raise RuntimeError(
            f"with groups={groups}, a weight of shape {weight.shape} expects {expected} channels, "
            f"but the input of shape {x.shape} has {x.shape[1]}"
        )


def _finished(y: Value, bias: Value | None, x: Value) -> Value:
    """Add the bias, round, and leave out the batch axis if `x` had none."""
    if min(y.shape[2:]) < (1 if y.shape[0] else 0):
        raise RuntimeError(f"an input of shape {x.shape} is too small for the kernel: the output would be {y.shape}")
    if bias is not None:
        if bias.shape != y.shape[1:2]:
            raise RuntimeError(f"expected a bias of shape {y.shape[1:2]}, but got {bias.shape}")
        y = y + on_axis(bias.wide(), 1, y.ndim)
    y = y.to(x.dtype)
    return y if y.ndim == x.ndim else build.reshape(y, y.shape[1:])


def _reaches(weight: Value, dilation: Shape) -> list[int]:
    """How far the last tap lies from the first, on each axis."""
    return [gap * (length - 1) for gap, length in zip(dilation, weight.shape[2:], strict=True)]


def _padding(padding: Sizes | str, reaches: list[int], stride: Shape) -> tuple[tuple[int, int], ...]:
    if padding == "same":
        if max(stride) > 1:
            raise RuntimeError(f"padding='same' is not supported with stride {stride}")
        return tuple((reach // 2, reach - reach // 2) for reach in reaches)
    if isinstance(padding, str):
        if padding != "valid":
            raise RuntimeError(f"padding must be sizes, 'same' or 'valid', not {padding!r}")
        padding = 0
    return tuple((width, width) for width in per_axis("padding", padding, len(reaches), least=0))


def _fixed(weight: Value, groups: int) -> Shape:
    """Groups need a template that knows the weight's shape. Only long filters have lengths that keep changing."""
    is_fixed = groups > 1 and all(taps <= MAX_FIXED_TAPS for taps in weight.shape[2:])
    return tuple(map(operator.index, weight.shape)) if is_fixed else ()


def _convolution(rank: int) -> Callable[..., Tensor]:
    def formula(
        x: Value, weight: Value, bias: Value | None, *, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int
    ) -> Value:
        images = _batched(x, weight, bias, rank, groups)
        _check_channels(images, weight, weight.shape[1] * groups, groups)
        stride, dilation = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
        geometry = heavy.Geometry(
            stride, _padding(padding, _reaches(weight, dilation), stride), dilation, groups, _fixed(weight, groups)
        )
        y = _finished(heavy.conv(images, weight, geometry), bias, x)
        return y if images.shape[1] else build.narrow(y, y.ndim - rank - 1, 0, 0)  # no channels in, none out

    name = f"conv{rank}d"
    operation = autocast.narrowing_layer(Composite(formula, name))
    # PyTorch's gradient may read a padded copy.
    same_size = autocast.narrowing_layer(allowing_writes(Composite(formula, name)))

    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        y = (same_size if padding == "same" else operation)(
            input,
            weight,
            bias,
            stride=frozen(stride),
            padding=frozen(padding),
            dilation=frozen(dilation),
            groups=groups,
        )
        if len(y._spec.shape) == rank + 1:
            y._base_of = as_batch
        return y

    return named(conv, name)


def _transposed_convolution(rank: int) -> Callable[..., Tensor]:
    def formula(x: Value, weight: Value, bias: Value | None, *, sizes: tuple[Sizes, ...], groups: int) -> Value:
        images = _batched(x, weight, bias, rank, groups)
        _check_channels(images, weight, weight.shape[0], groups)
        stride, dilation = per_axis("stride", sizes[0], rank), per_axis("dilation", sizes[1], rank)
        padding, extra = per_axis("padding", sizes[2], rank, 0), per_axis("output_padding", sizes[3], rank, 0)
        if any(more >= max(step, gap) for more, step, gap in zip(extra, stride, dilation, strict=True)):
            raise RuntimeError(f"output_padding {extra} must be smaller than stride {stride} or dilation {dilation}")
        axes = zip(images.shape[2:], stride, _reaches(weight, dilation), padding, extra, strict=True)
        space = [(extent - 1) * step + reach + 1 - 2 * width + more for extent, step, reach, width, more in axes]
        geometry = heavy.Geometry(
            stride, tuple((width, width) for width in padding), dilation, groups, _fixed(weight, groups)
        )
        shape = (images.shape[0], weight.shape[1] * groups, *space)
        return _finished(heavy.convolution(Op.CONV_INPUT, images, weight, geometry, shape), bias, x)

    operation = Composite(formula, f"conv_transpose{rank}d")

    def conv_transpose(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Tensor:
        sizes = (frozen(stride), frozen(dilation), frozen(padding), frozen(output_padding))
        y = operation(*autocast.narrowed(input, weight, bias), sizes=sizes, groups=groups)
        if len(y._spec.shape) == rank + 1:
            y._base_of = as_batch
        return y

    return named(conv_transpose, operation.name)


conv1d = _convolution(1)
conv2d = _convolution(2)
conv3d = _convolution(3)
conv_transpose1d = _transposed_convolution(1)
conv_transpose2d = _transposed_convolution(2)
conv_transpose3d = _transposed_convolution(3)
