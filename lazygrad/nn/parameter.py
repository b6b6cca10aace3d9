"""Tensors that a module registers when they are assigned to it."""

from __future__ import annotations

from typing import Any, Self

from lazygrad.core.aliasing.views import alias
from lazygrad.core.conversion import clone
from lazygrad.core.overriding.protocol import PLAIN_TYPES, disabled_handler, has_handler
from lazygrad.ops import creation
from lazygrad.tensors.attributes import RESERVED, check_reserved
from lazygrad.tensors.storage import make_subclass
from lazygrad.tensors.tensor import Tensor

__all__ = ["Buffer", "Parameter", "UninitializedBuffer", "UninitializedParameter", "is_lazy"]


def _checked(cls: type, data: Tensor | None) -> Tensor:
    if data is not None and not isinstance(data, Tensor):
        raise TypeError(f"{cls.__name__} takes a tensor, not {type(data).__name__}")
    return creation.empty(0) if data is None else data


class _Marking(type):
    """The metaclass by which any tensor is a `Parameter` or a `Buffer` if it has the attribute that `_mark` names."""

    def __instancecheck__(cls, x: Any) -> bool:
        if super().__instancecheck__(x):
            return True
        return isinstance(x, Tensor) and "_mark" in vars(cls) and getattr(x, vars(cls)["_mark"], False)


class Parameter(Tensor, metaclass=_Marking):
    """A leaf tensor that shares the storage of `data`, and that `Module.parameters` lists.

    Operations on it give plain tensors. If `data` is of a subclass with a `__torch_function__`, it keeps that class.
    """

    __torch_function__ = disabled_handler
    _mark, _is_param = "_is_param", True

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Self:
        data = _checked(cls, data)
        if not has_handler(type(data)):
            return make_subclass(cls, data, requires_grad)
        marked: Any = data.detach().requires_grad_(requires_grad)
        if not issubclass(type(marked), type(data)):
            raise RuntimeError(
                f"a Parameter can be made of a {type(data).__name__} only if its detach() keeps the class, "
                f"but it gave a {type(marked).__name__}"
            )
        marked._is_param = True
        return marked

    def __setattr__(self, name: str, value: Any) -> None:
        if name in RESERVED:
            check_reserved(self, name)
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        """As in PyTorch, its class makes the copy anew, without the attributes that the program has set."""
        return type(self)(clone(alias(self)), self._wants_gradient)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """As in PyTorch, one of a subclass comes back as a plain parameter."""
        rebuild, (_, *arguments), state = super().__reduce_ex__(protocol)
        return rebuild, (Parameter, *arguments), state

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


PLAIN_TYPES.add(Parameter)


class Buffer(Tensor, metaclass=_Marking):
    """State of a module that is not trained. Assigning one is the same as calling `Module.register_buffer`.

    It is a detached tensor of the class of `data`.
    """

    __torch_function__ = disabled_handler
    _mark = "_is_buffer"
    persistent: bool

    def __new__(cls, data: Tensor | None = None, *, persistent: bool = True) -> Self:
        data = _checked(cls, data)
        marked: Any = data.detach().requires_grad_(data.requires_grad)
        marked.persistent, marked._is_buffer = persistent, True
        return marked


class _Uninitialized(Tensor):
    """A tensor with no elements, until `materialize` gives it a shape and turns it into `cls_to_become`."""

    __torch_function__ = disabled_handler
    __deepcopy__, __reduce_ex__ = Tensor.__deepcopy__, Tensor.__reduce_ex__
    cls_to_become: type

    def materialize(self, shape: Any, device: Any = None, dtype: Any = None) -> None:
        self.data = self.new_empty(shape, device=device, dtype=dtype)
        self.__class__ = self.cls_to_become

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


class UninitializedParameter(_Uninitialized, Parameter):
    cls_to_become = Parameter

    def __new__(cls, requires_grad: bool = True, device: Any = None, dtype: Any = None) -> Self:
        return make_subclass(cls, creation.empty(0, device=device, dtype=dtype), requires_grad)


class UninitializedBuffer(_Uninitialized):
    cls_to_become = Tensor

    def __new__(cls, requires_grad: bool = False, device: Any = None, dtype: Any = None) -> Self:
        return make_subclass(cls, creation.empty(0, device=device, dtype=dtype), requires_grad)


def is_lazy(param: Any) -> bool:
    return isinstance(param, _Uninitialized)
