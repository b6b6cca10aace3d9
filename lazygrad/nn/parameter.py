"""Tensors that a module registers when they are assigned to it."""

from __future__ import annotations

from typing import Any, Self

from lazygrad.tensors.ops import creation
from lazygrad.tensors.storage import make_subclass
from lazygrad.tensors.tensor import Tensor

__all__ = ["Buffer", "Parameter", "UninitializedBuffer", "UninitializedParameter", "is_lazy"]


def _sharing(cls: Any, data: Tensor | None, requires_grad: bool) -> Any:
    if data is not None and not isinstance(data, Tensor):
        raise TypeError(f"{cls.__name__} takes a tensor, not {type(data).__name__}")
    return make_subclass(cls, creation.empty(0) if data is None else data, requires_grad)


class Parameter(Tensor):
    """A leaf tensor that shares the storage of `data`, and that `Module.parameters` lists."""

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Self:
        return _sharing(cls, data, requires_grad)

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class Buffer(Tensor):
    """State of a module that is not trained. Assigning one is the same as calling `Module.register_buffer`."""

    persistent: bool

    def __new__(cls, data: Tensor | None = None, *, persistent: bool = True) -> Self:
        buffer = _sharing(cls, data, data is not None and data.requires_grad)
        buffer.persistent = persistent
        return buffer


class _Uninitialized(Tensor):
    """It has no elements until `materialize` gives it a shape, and the class that it stands for."""

    cls_to_become: type

    def materialize(self, shape: Any, device: Any = None, dtype: Any = None) -> None:
        self.data = self.new_empty(shape, device=device, dtype=dtype)
        self.__class__ = self.cls_to_become

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


class UninitializedParameter(_Uninitialized, Parameter):
    cls_to_become = Parameter

    def __new__(cls, requires_grad: bool = True, device: Any = None, dtype: Any = None) -> Self:
        return _sharing(cls, creation.empty(0, device=device, dtype=dtype), requires_grad)


class UninitializedBuffer(_Uninitialized):
    cls_to_become = Tensor

    def __new__(cls, requires_grad: bool = False, device: Any = None, dtype: Any = None) -> Self:
        return _sharing(cls, creation.empty(0, device=device, dtype=dtype), requires_grad)


def is_lazy(param: Any) -> bool:
    return isinstance(param, _Uninitialized)
