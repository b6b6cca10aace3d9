"""A tensor's storage without its history: aliases, plain writes, deep copies and pickles."""

# mypy: disable-error-code="misc"
from __future__ import annotations

import copy
from typing import Any, TypeVar

import numpy as np

from lazygrad.core.aliasing.growth import over_storage
from lazygrad.core.aliasing.views import alias, detach, flat_storage, follow_growth, replace_data, share
from lazygrad.core.aliasing.writes import keep_as_state, overwrite
from lazygrad.core.arguments import check_fits
from lazygrad.core.base import OwnVersion, Tensor, TensorBase, mode, wrap
from lazygrad.core.conversion import clone, move
from lazygrad.core.deferred_checks import read
from lazygrad.core.device import device_name
from lazygrad.core.layout.geometry import Geometry
from lazygrad.core.layout.strides import (
    geometry_of,
    is_flipped,
    is_unknown,
    laid_out,
    preserved_strides,
    repeats_elements,
    storage_offset,
)
from lazygrad.core.tracer import current_tracer
from lazygrad.engine import recorder
from lazygrad.graph.dtypes import DType, Number
from lazygrad.tensors.attributes import attributes_of

Kind = TypeVar("Kind", bound=TensorBase)


def make_subclass(cls: type[Kind], data: Tensor, require_grad: bool = False) -> Kind:
    """A leaf of the class, with the storage of `data`."""
    result: Any = object.__new__(cls)
    share(result, detach(data) if mode.levels else data)
    if isinstance(counter := data._counts_writes, OwnVersion):
        result._counts_writes, counter.is_checked = counter, True
    return result.requires_grad_(require_grad)


def _unpickle(
    cls: type[Kind], raw: np.ndarray, shape: Any, dtype: DType, device: str, requires_grad: bool, strides: Any = None
) -> Kind:
    value = recorder.upload(raw.view(dtype.numpy).reshape(shape), dtype, device_name(device))
    return make_subclass(cls, laid_out(wrap(value), strides), requires_grad)


def _unpickle_view(cls: type[Kind], flat: Tensor, shape: Any, strides: Any, offset: int, requires_grad: bool) -> Kind:
    return make_subclass(cls, over_storage(flat, flat.dtype, Geometry(shape, strides), offset), requires_grad)


class Storing(TensorBase):
    detach = detach
    _make_subclass = staticmethod(make_subclass)

    @property
    def data(self: Tensor) -> Tensor:
        """The same storage, with no history. Writes through it have a version counter of their own."""
        if mode.scope is not None:
            mode.scope.note_data(self)
        result = detach(self)
        result._counts_writes = OwnVersion()
        return result

    @data.setter
    def data(self: Tensor, new: Tensor) -> None:
        if not isinstance(new, TensorBase):
            raise TypeError(f"data must be a tensor, not {type(new).__name__}")
        if self._wants_gradient and not new.dtype.is_inexact:
            raise RuntimeError(f"the data of a tensor that requires grad must be floating point, not {new.dtype.name}")
        self._storage.check_changeable()
        if self._storage.is_state or self._wants_gradient:
            keep_as_state(new)
        replace_data(self, new)

    @property
    def _version(self) -> int:
        if self._storage.version < 0:
            raise RuntimeError("Inference tensors do not track version counter.")
        current_tracer(even_suspended=True).refuse("it read a tensor's _version")
        return self._counts_writes.count if isinstance(self._counts_writes, OwnVersion) else self._storage.version

    def as_subclass(self: Tensor, cls: type[Kind]) -> Kind:
        result: Any = self.view(self.shape)
        result.__class__ = cls
        return result

    def copy_(self: Tensor, src: Tensor | Number, non_blocking: bool = False) -> Tensor:
        if self._chain and repeats_elements(self):
            raise RuntimeError("copy_: several elements of an expanded tensor share one place; clone it")
        return overwrite(self, move(src, self._spec.device) if isinstance(src, TensorBase) else src)

    def fill_(self: Tensor, value: Tensor | Number) -> Tensor:
        if not isinstance(value, TensorBase):
            check_fits("fill_", value, self.dtype)
            return overwrite(self, value)
        if value.ndim:
            raise RuntimeError(f"fill_: the value must have no dimensions, but its shape is {tuple(value.shape)}")
        return overwrite(self, move(value, self._spec.device))

    def zero_(self: Tensor) -> Tensor:
        return overwrite(self, 0)

    def __copy__(self: Tensor) -> Tensor:
        result = make_subclass(type(self), self, self.requires_grad)
        result._instance_dict.update(attributes_of(self))
        return result

    def __deepcopy__(self: Tensor, memo: dict[Any, Any]) -> Tensor:
        """A copy that shares storage with the copies of its views. Values are immutable, so no memory is copied."""
        if not self.is_leaf:
            raise RuntimeError("Only leaves of the gradient history support deepcopy: detach the tensor first")
        follow_growth(self)
        # As in PyTorch, the copy of a parameter or of a conjugate shares storage with no other copy.
        is_apart = getattr(self, "_is_param", False) or is_flipped(self)
        result = memo[id(self)] = make_subclass(
            type(self), clone(alias(self)) if is_apart else self, self.requires_grad
        )
        if not is_apart:
            storage = self._storage
            if storage not in memo:
                memo[storage] = laid_out(wrap(storage.value), storage.strides)._storage
            result._storage, result._viewed, result._counts_writes = memo[storage], None, True
        result._instance_dict.update(copy.deepcopy(attributes_of(self), memo))
        if type(self) is TensorBase.tensor_type:  # as in PyTorch, a copy of a parameter has no gradient
            result._grad = copy.deepcopy(self._grad, memo)
        return result

    def __reduce_ex__(self: Tensor, protocol: Any) -> tuple[Any, ...]:
        if self._chain and not (is_unknown(self) or is_flipped(self) or (part := geometry_of(self)).is_dense):
            place = flat_storage(self), part.shape, part.strides, storage_offset(self)  # with its gaps and repeats
            return _unpickle_view, (type(self), *place, self.requires_grad), attributes_of(self) or None
        raw = read(self).reshape(-1).view(np.uint8)
        state = (type(self), raw, tuple(self.shape), self.dtype, self._spec.device, self.requires_grad)
        steps = preserved_strides(self)
        return _unpickle, (*state, steps and tuple(steps)), attributes_of(self) or None
