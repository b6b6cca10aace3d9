"""The table from ATen's operations to lazygrad's.

A lowering takes the arguments of its ATen operation, with lazygrad's tensors, dtypes and device names in place of
PyTorch's. It raises for arguments that it cannot take, and that call then runs in PyTorch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

import lazygrad
from lazygrad.core.base import wrap
from lazygrad.tensors.tensor import Tensor

F = TypeVar("F", bound=Callable[..., Any])
lg: Any = lazygrad  # whose functions take far more kinds of argument here than their annotations name
functional = lg.nn.functional

# The operations whose arguments are those of a public function of the same name.
_FUNCTIONS = """
    abs acos acosh add addcdiv addcmul addmm all amax amin any arange argmax argmin asin asinh atan atan2 atanh baddbmm
    bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor bmm cat ceil clamp clamp_max
    clamp_min copysign cos cosh cumprod cumsum diagonal digamma div dot eq erf erfc erfinv exp exp2 expm1 flip floor
    floor_divide fmax fmin fmod full full_like gather ge gt hypot index_add index_select isinf isnan le lerp lgamma log
    log10 log1p log2 logical_and logical_not logical_or logical_xor lt masked_fill max maximum mean min minimum mm mul
    mv ne neg ones ones_like permute pow prod rand rand_like randint randn randn_like reciprocal relu remainder round
    rsqrt scatter scatter_add scatter_reduce select select_scatter sigmoid sign signbit sin sinh slice_scatter sort
    split sqrt squeeze sub sum t tan tanh topk transpose tril triu trunc unbind unsqueeze var var_mean where zeros
    zeros_like
"""
_LAYERS = "avg_pool2d avg_pool3d gelu hardtanh leaky_relu silu"
_METHODS = "__lshift__ __rshift__ expand repeat unfold"

# By the name of an operation, such as "aten::add", or of one overload, such as "aten::view.default".
LOWERINGS: dict[str, Callable[..., Any]] = {
    f"aten::{name}": getattr(owner, name)
    for owner, names in [(lg, _FUNCTIONS), (functional, _LAYERS), (Tensor, _METHODS)]
    for name in names.split()
}


def lowering_of(op: Any) -> Callable[..., Any] | None:
    if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable:
        return None
    return LOWERINGS.get(f"{op._schema.name}.{op._overloadname}") or LOWERINGS.get(op._schema.name)


def lowers(*names: str) -> Callable[[F], F]:
    def register(lowering: F) -> F:
        LOWERINGS.update({name if "::" in name else f"aten::{name}": lowering for name in names})
        return lowering

    return register


def leaf(x: Tensor) -> Tensor:
    """The same value, as a tensor that a gradient can be taken for."""
    return wrap(x._value()).requires_grad_()


def _pullback(function: Callable[[Tensor], Tensor], x: Tensor, gradient: Tensor) -> Tensor:
    """The gradient of `function` at `x`, by lazygrad's own rules. What it does not read of the call never runs."""
    x = leaf(x)
    return lg.autograd.grad(function(x), x, gradient)[0]


# Views, copies and conversions. A region has no strides and no writes, so a copy is its source.


@lowers("alias", "clone", "detach", "lift_fresh_copy")
def _same(x: Tensor) -> Tensor:
    return x


@lowers("view.default", "_unsafe_view")
def _view(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.reshape(shape)


@lowers("slice")
def _slice(x: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    return x[(slice(None),) * (dim % x.ndim) + (slice(start, end, step),)]


@lowers("as_strided")
def _as_strided(line: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None = None) -> Tensor:
    """The tracer gives it the operand's elements in the order of memory."""
    if offset is not None:
        raise NotImplementedError("it counts from the start of a storage")
    return line.as_strided(shape, strides)


@lowers("split_with_sizes")
def _split(x: Tensor, sizes: Sequence[int], dim: int = 0) -> Any:
    return x.split(sizes, dim)


@lowers("_to_copy", "prims::convert_element_type")
def _convert(x: Tensor, dtype: Any = None, device: str | None = None) -> Tensor:
    return x.to(dtype or x.dtype)


@lowers("copy")
def _copy(x: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(x.dtype).expand(x.shape)


@lowers("constant_pad_nd")
def _pad(x: Tensor, widths: Sequence[int], value: float = 0) -> Tensor:
    return functional.pad(x, widths, value=value)


@lowers("sym_size.int")
def _size(x: Tensor, dim: int) -> int:
    return x.shape[dim]


@lowers("sym_numel")
def _numel(x: Tensor) -> int:
    return x.shape.numel()


# New tensors


@lowers("scalar_tensor")
def _scalar(value: float, **options: Any) -> Tensor:
    return lg.full((), value, **{"dtype": lg.float32} | options)


@lowers("empty")
def _empty(shape: Sequence[int], **options: Any) -> Tensor:
    return lg.zeros(shape, **options)


@lowers("empty_permuted", "empty_strided")
def _empty_in_layout(shape: Sequence[int], layout: Sequence[int], **options: Any) -> Tensor:
    return lg.zeros(shape, **options)


@lowers("new_empty_strided")
def _new_empty(x: Tensor, shape: Sequence[int], strides: Sequence[int], **options: Any) -> Tensor:
    return x.new_zeros(shape, **options)


@lowers("prims::iota")
def _iota(length: int, *, start: int, step: int, dtype: Any, device: str, requires_grad: bool) -> Tensor:
    return lg.arange(start, start + length * step, step, dtype=dtype, device=device)


# Indexing


def _subscript(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


@lowers("index.Tensor", "_unsafe_index")
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return x[_subscript(indices)]


@lowers("index_put", "_unsafe_index_put")
def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    if all(index is not None for index in indices):
        return lg.index_put(x, tuple(indices), values, accumulate)
    if accumulate:
        return x + _pullback(lambda x: _index(x, indices), x, values.expand(_index(x, indices).shape))
    result = wrap(x._value())
    result[_subscript(indices)] = values
    return result


@lowers("diagonal_scatter")
def _diagonal_scatter(x: Tensor, values: Tensor, *diagonal: int) -> Tensor:
    result = wrap(x._value())
    result.diagonal(*diagonal).copy_(values)
    return result


@lowers("embedding")
def _embedding(weight: Tensor, indices: Tensor, *only_for_the_gradient: Any) -> Tensor:
    return functional.embedding(indices, weight)


@lowers("embedding_dense_backward")
def _embedding_backward(gradient: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool) -> Tensor:
    def embed(weight: Tensor) -> Tensor:
        return functional.embedding(indices, weight, None if padding < 0 else padding, scale_grad_by_freq=by_frequency)

    return _pullback(embed, gradient.new_zeros((rows, gradient.shape[-1])), gradient)


# Layers


@lowers("_softmax")
def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return lg.softmax(x.float() if half_to_float else x, dim)


@lowers("gelu_backward")
def _gelu_backward(gradient: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    return _pullback(lambda x: functional.gelu(x, approximate=approximate), x, gradient)


@lowers("linalg_vector_norm")
def _norm(x: Tensor, *arguments: Any, **options: Any) -> Tensor:
    return lg.linalg.vector_norm(x, *arguments, **options)


@lowers("native_dropout")
def _dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    p = 0.0 if train is False else p
    factor = functional.dropout(lg.ones_like(x, dtype=lg.promote_types(x.dtype, lg.float32)), p)
    return (x * factor).to(x.dtype), factor != 0


def _nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Tensor:
    return functional.nll_loss(x, target, weight, ignore_index=ignored, reduction=("none", "mean", "sum")[reduction])


@lowers("nll_loss_forward")
def _nll_loss_forward(x: Tensor, target: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    """The loss, and the total weight of its targets, which is 0 where there is no reduction of a batch."""
    weight, reduction, ignored = options
    total = _nll_loss(lg.full_like(x, -1), target, weight, 2, ignored) if reduction or x.ndim == 1 else x.new_zeros(())
    return _nll_loss(x, target, *options), total


@lowers("nll_loss_backward")
def _nll_loss_backward(gradient: Tensor, x: Tensor, target: Tensor, *options: Any) -> Tensor:
    """A comparison with the target. Unlike a scatter, it fuses with the gradient of the softmax."""
    weight, reduction, ignored, total = options
    gradient = -(gradient / total if reduction == 1 else gradient).expand(target.shape).unsqueeze(-1)
    target = target.long().unsqueeze(-1)
    is_hit = (lg.arange(x.shape[-1], device=x.device) == target) & (target != ignored)
    return lg.where(is_hit, gradient if weight is None else gradient * weight, 0)


def _per_axis(sizes: Sequence[int], rank: int) -> tuple[int, ...]:
    return tuple(sizes) * (rank if len(sizes) == 1 else 1)


@lowers("convolution")
def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    stride, padding, dilation, is_transposed, extra, groups = geometry
    rank = weight.ndim - 2
    stride, padding, dilation, extra = (_per_axis(sizes, rank) for sizes in (stride, padding, dilation, extra))
    if is_transposed:
        return getattr(functional, f"conv_transpose{rank}d")(x, weight, bias, stride, padding, extra, groups, dilation)
    return getattr(functional, f"conv{rank}d")(x, weight, bias, stride, padding, dilation, groups)


@lowers("convolution_backward")
def _convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *rest: Any) -> tuple[Any, ...]:
    *geometry, wanted = rest
    return (
        _pullback(lambda x: _convolution(x, weight, None, *geometry), x, gradient) if wanted[0] else None,
        _pullback(lambda weight: _convolution(x, weight, None, *geometry), weight, gradient) if wanted[1] else None,
        gradient.sum([0, *range(2, gradient.ndim)]) if wanted[2] else None,
    )


def _lower_pooling(rank: int) -> None:
    maximum, average = getattr(functional, f"max_pool{rank}d"), getattr(functional, f"avg_pool{rank}d")

    @lowers(f"max_pool{rank}d_with_indices")
    def max_pool(x: Tensor, window: Sequence[int], stride: Sequence[int] = (), *rest: Any) -> Any:
        return maximum(x, window, stride or window, *rest, return_indices=True)

    @lowers(f"max_pool{rank}d_with_indices_backward")
    def max_pool_backward(gradient: Tensor, x: Tensor, window: Any, stride: Any, *rest: Any) -> Tensor:
        *geometry, _indices = rest
        return _pullback(lambda x: maximum(x, window, stride or window, *geometry), x, gradient)

    @lowers(f"avg_pool{rank}d_backward")
    def avg_pool_backward(gradient: Tensor, x: Tensor, *geometry: Any) -> Tensor:
        return _pullback(lambda x: average(x, *geometry), x, gradient)


_lower_pooling(2)
_lower_pooling(3)


@lowers("_adaptive_avg_pool2d")
def _adaptive_pool(x: Tensor, size: Sequence[int]) -> Tensor:
    return functional.adaptive_avg_pool2d(x, size)


@lowers("_adaptive_avg_pool2d_backward")
def _adaptive_pool_backward(gradient: Tensor, x: Tensor) -> Tensor:
    return _pullback(lambda x: _adaptive_pool(x, gradient.shape[-2:]), x, gradient)
