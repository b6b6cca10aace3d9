"""Tensors from numbers, lists and arrays. The data is always copied."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from lazygrad.engine import recorder
from lazygrad.graph import dtypes
from lazygrad.graph.dtypes import DType
from lazygrad.runtime.backends import default_device_name
from lazygrad.tensors.base import TensorBase, wrap
from lazygrad.tensors.conversion import convert
from lazygrad.tensors.device import DeviceLike
from lazygrad.tensors.ops.arguments import check_fits
from lazygrad.tensors.ops.creation.options import Options, Target, like, target

if TYPE_CHECKING:
    from lazygrad.tensors.tensor import Tensor

_OF_NUMPY = {dtype.numpy: dtype for dtype in dtypes.ALL}
_NUMBERS = frozenset({bool, int, float})


def plain_number(x: Any) -> Any:
    """A NumPy scalar, or a tensor of one element, as a Python number."""
    return x.item() if isinstance(x, TensorBase | np.generic | np.ndarray) else x  # type: ignore[union-attr]


def inferred_dtype(data: Any) -> DType:
    """Arrays and tensors keep their dtype, Python floats take the default, and sequences promote their items."""
    if isinstance(data, TensorBase):
        return data.dtype
    if isinstance(data, np.ndarray | np.generic):
        if data.dtype not in _OF_NUMPY:
            raise TypeError(f"can't convert an array of {data.dtype}: the dtypes are {', '.join(map(str, _OF_NUMPY))}")
        return _OF_NUMPY[data.dtype]
    if isinstance(data, int | float):
        return dtypes.Defaults.floating if isinstance(data, float) else dtypes.of_number(data)
    if isinstance(data, str | bytes):
        raise TypeError(f"a tensor cannot be made of {type(data).__name__}")
    if not isinstance(data, Sequence):
        raise RuntimeError(f"Could not infer dtype of {type(data).__name__}")
    kinds = set(map(type, data))
    found = set(map(inferred_dtype, [kind() for kind in kinds] if kinds <= _NUMBERS else data))
    return reduce(dtypes.promote_types, found) if found else dtypes.Defaults.floating


def _without_tensors(data: Any) -> Any:
    """In a list, a tensor of one element counts as a number."""
    if isinstance(data, TensorBase):
        return float(data) if data.dtype.is_floating_point else int(data)  # type: ignore[call-overload, arg-type]
    if isinstance(data, list | tuple) and not _NUMBERS.issuperset(map(type, data)):
        return list(map(_without_tensors, data))
    return data


def _array(data: Any, dtype: DType) -> np.ndarray:
    if isinstance(data, np.ndarray):
        return data
    try:
        array = np.asarray(_without_tensors(data))
    except ValueError as error:
        raise ValueError(f"tensor: the nested sequences must have equal lengths and hold numbers: {error}") from None
    if dtype.rank == 1 and array.size:
        check_fits("tensor", plain_number(array.min()), dtype)
        check_fits("tensor", plain_number(array.max()), dtype)
    return array


def from_data(data: Any, to: Target) -> Tensor:
    if isinstance(data, TensorBase):
        return to.finish(convert(wrap(data._value()), to.device, to.dtype))
    with np.errstate(all="ignore"):  # a float that is too large becomes infinite, without a warning
        return to.finish(wrap(recorder.upload(_array(data, to.dtype), to.dtype, to.device)))


def _device_of(data: Any) -> str | None:
    return data._spec.device if isinstance(data, TensorBase) else None


def tensor(data: Any, **options: Unpack[Options]) -> Tensor:
    """A new leaf with a copy of a number, a nested sequence, an array or a tensor."""
    return from_data(data, target("tensor", options, inferred_dtype(data), _device_of(data)))


def new_tensor(self: Tensor, data: Any, **options: Unpack[Options]) -> Tensor:
    inferred_dtype(data)  # refuses what is not numbers
    return from_data(data, like("new_tensor", self, options))


def as_tensor(data: Any, dtype: DType | None = None, device: DeviceLike = None) -> Tensor:
    """As `tensor`, but a tensor keeps its history, and is not copied if it already fits."""
    to = target("as_tensor", {"dtype": dtype, "device": device}, inferred_dtype(data), _device_of(data))
    return convert(data, to.device, to.dtype) if isinstance(data, TensorBase) else from_data(data, to)  # type: ignore[arg-type]


def from_numpy(array: np.ndarray) -> Tensor:
    """A copy of the array, on the backend's device."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"from_numpy: expected np.ndarray (got {type(array).__name__})")
    return from_data(array, Target(inferred_dtype(array), default_device_name()))


def scalar_tensor(s: Any, **options: Unpack[Options]) -> Tensor:
    return from_data(plain_number(s), target("scalar_tensor", options))


def frombuffer(buffer: Any, *, dtype: DType, count: int = -1, offset: int = 0, requires_grad: bool = False) -> Tensor:
    """A copy of the bytes, on the backend's device."""
    return from_numpy(np.frombuffer(buffer, dtype.numpy, count, offset)).requires_grad_(requires_grad)


def array_wrap(self: Tensor, array: np.ndarray, context: Any = None, return_scalar: bool = False) -> Tensor:
    """What a NumPy function makes of a tensor is a tensor. As in PyTorch, truth values become bytes."""
    return tensor(array.astype(np.uint8) if array.dtype == np.bool_ else array, device=self.device)
