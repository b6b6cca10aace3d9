"""The older constructors: `Tensor(...)`, `FloatTensor(...)` and its kin, and `x.new(...)`."""

from __future__ import annotations

import numbers
from typing import TYPE_CHECKING, Any

from lazygrad.engine.signature import Size
from lazygrad.graph import dtypes
from lazygrad.graph.dtypes import DType
from lazygrad.tensors.base import TensorBase
from lazygrad.tensors.conversion import TYPE_NAMES
from lazygrad.tensors.device import DeviceLike
from lazygrad.tensors.ops.creation.filled import zeros
from lazygrad.tensors.ops.creation.host import tensor

if TYPE_CHECKING:
    from lazygrad.tensors.tensor import Tensor


def construct(arguments: tuple[Any, ...], dtype: DType, device: DeviceLike) -> Tensor:
    """Whole numbers, or a `Size`, are a shape. Anything else is data."""
    if len(arguments) != 1 or isinstance(arguments[0], numbers.Integral | Size):
        return zeros(*arguments or (0,), dtype=dtype, device=device)
    (data,) = arguments
    if isinstance(data, float):
        raise TypeError("new(): data must be a sequence (got float)")
    if not isinstance(data, TensorBase):
        return tensor(data, dtype=dtype, device=device)
    if data.dtype is not dtype:
        raise TypeError(f"new(): expected a tensor of {dtype.name}, not {data.dtype.name}")
    return data.view(data.shape)  # type: ignore[attr-defined]


def new(self: Tensor, *arguments: Any, device: DeviceLike = None) -> Tensor:
    return construct(arguments, self.dtype, self.device if device is None else device)


class TensorType:
    """Makes tensors of one dtype when called, and recognises them in `isinstance`."""

    def __init__(self, dtype: DType, device: str | None = None) -> None:
        self.dtype, self.device = dtype, device
        self.full_name = ".".join(filter(None, ["lazygrad", device, TYPE_NAMES[dtype]]))

    def __call__(self, *arguments: Any, device: DeviceLike = None) -> Tensor:
        return construct(arguments, self.dtype, self.device if device is None else device)

    def __instancecheck__(self, x: object) -> bool:
        return isinstance(x, TensorBase) and x.dtype is self.dtype and x._spec.device.startswith(self.device or "")

    def __repr__(self) -> str:
        return self.full_name


BoolTensor = TensorType(dtypes.bool)
ByteTensor = TensorType(dtypes.uint8)
CharTensor = TensorType(dtypes.int8)
ShortTensor = TensorType(dtypes.int16)
IntTensor = TensorType(dtypes.int32)
LongTensor = TensorType(dtypes.int64)
HalfTensor = TensorType(dtypes.float16)
BFloat16Tensor = TensorType(dtypes.bfloat16)
FloatTensor = TensorType(dtypes.float32)
DoubleTensor = TensorType(dtypes.float64)
