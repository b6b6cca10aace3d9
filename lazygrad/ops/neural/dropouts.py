"""Dropout. A mask is a function of its key, so the gradient draws it again and nothing is saved."""

from __future__ import annotations

from lazygrad.core.aliasing import writes
from lazygrad.core.aliasing.overlap import ELEMENTWISE
from lazygrad.core.base import Tensor
from lazygrad.core.composite import composite
from lazygrad.core.unknown_layouts import unknown_gradient_strides
from lazygrad.engine.record.traced_op import Role
from lazygrad.graph import build, dtypes
from lazygrad.graph.hashes import QUICK
from lazygrad.graph.ops import Op
from lazygrad.graph.value import Shape, Value, elementwise, where
from lazygrad.ops.neural.common import floating
from lazygrad.ops.random.defaults import next_key

__all__ = ["dropout", "dropout1d", "dropout2d", "dropout3d"]


def dropped(x: Value, shape: Shape, key: Value, p: Value) -> Value:
    """`x` times a mask of the given shape. It is a product, so that a dropped NaN stays, as in PyTorch."""
    p, lowest = p.to(x.dtype), -(2.0**31)
    bound = elementwise(Op.MIN, p * 2.0**32 + lowest, -lowest - 128).to(dtypes.int32)
    return x * where(build.random_bits(shape, key, QUICK) >= bound, where(p < 1, 1 / (1 - p), 0), 0)


def check_probability(p: float, error: type[Exception] = ValueError) -> None:
    if not 0 <= p <= 1:
        raise error(f"dropout probability has to be between 0 and 1, but got {p}")


@composite
def _dropout(x: Value, key: Value, p: Value, *, shared: int) -> Value:
    """Dropout whose mask is constant along the last `shared` axes, so that it can drop whole channels."""
    return dropped(floating(x), x.shape[: x.ndim - shared] + (1,) * shared, key, p).to(x.dtype)


_dropout.role = Role.DROPOUT


def _drawn(x: Tensor, p: float, shared: int) -> Tensor:
    return _dropout(x, next_key(None, x._spec.device, p == 1 or 0 in x._spec.shape), p, shared=shared)


_drawn_ = writes.inplace(_drawn, ELEMENTWISE)


def _drop(x: Tensor, p: float, training: bool, inplace: bool, shared: int) -> Tensor:
    check_probability(p)
    if not training or p == 0:
        return x
    drop = _drawn_ if inplace else _drawn
    return (unknown_gradient_strides(drop) if p == 1 else drop)(x, p, shared)  # PyTorch then draws no mask


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return _drop(input, p, training, inplace, 0)


def dropout1d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if input.ndim not in (2, 3):
        raise RuntimeError(f"dropout1d: expected a 2D or 3D input, but got shape {tuple(input.shape)}")
    return _drop(input, p, training, inplace, 1)


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Drop whole channels. As in PyTorch, the first two dimensions are the batch and the channels at any rank."""
    if input.ndim < 2:
        raise RuntimeError(f"dropout2d: expected a batch and channels, but got shape {tuple(input.shape)}")
    return _drop(input, p, training, inplace, input.ndim - 2)


def dropout3d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if input.ndim == 0:
        raise RuntimeError("dropout3d: expected an input with channels, but got a scalar")
    return _drop(input, p, training, inplace, 3 if input.ndim == 5 else input.ndim - 1)


def dropout_with_train(input: Tensor, p: float, train: bool) -> Tensor:
    """As `nn.functional.dropout`, with no defaults."""
    check_probability(p, RuntimeError)
    return dropout(input, p, train)
