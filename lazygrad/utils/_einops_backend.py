"""Teaches einops about tensors once the program imports it. einops finds every subclass of its `AbstractBackend`."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

from lazygrad.ops.creation import arange, from_numpy
from lazygrad.ops.products import einsum
from lazygrad.ops.shapes import cat, stack
from lazygrad.tensors.tensor import Tensor

_BACKENDS = "einops._backends"


class _Operations:
    framework_name = "lazygrad"

    arange, from_numpy, einsum = staticmethod(arange), staticmethod(from_numpy), staticmethod(einsum)
    stack_on_zeroth_dimension = staticmethod(stack)

    def is_appropriate_type(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor)

    def is_float_type(self, x: Tensor) -> bool:
        return x.is_floating_point()

    def to_numpy(self, x: Tensor) -> np.ndarray:
        return x.numpy(force=True)

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return x.permute(axes)

    def reduce(self, x: Tensor, operation: str, axes: Sequence[int]) -> Tensor:
        if operation == "prod":  # `prod` takes one dimension, and einops has put the reduced ones last
            return x.flatten(min(axes)).prod(-1)
        return getattr(x, {"min": "amin", "max": "amax"}.get(operation, operation))(axes)

    def add_axis(self, x: Tensor, new_position: int) -> Tensor:
        return x.unsqueeze(new_position)

    def add_axes(self, x: Tensor, n_axes: int, pos2len: dict[int, int]) -> Tensor:
        for position in sorted(pos2len):
            x = x.unsqueeze(position)
        return x.expand([pos2len.get(position, -1) for position in range(n_axes)])

    def tile(self, x: Tensor, repeats: Sequence[int]) -> Tensor:
        return x.repeat(repeats)

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return cat(tensors, axis)

    def layers(self) -> ModuleType:
        return importlib.import_module("lazygrad.utils.einops")


def _register(backends: Any) -> None:
    """Define the backend class. einops's module holds it, since a base class refers to its subclasses weakly."""
    backends.LazygradBackend = type("LazygradBackend", (_Operations, backends.AbstractBackend), {})


class _Loader:
    """Stands in for the loader of einops's backends until the module runs."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        _register(module)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _BACKENDS:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


def install() -> None:
    if _BACKENDS in sys.modules:
        _register(importlib.import_module(_BACKENDS))  # which waits, if another thread is still importing it
    else:
        sys.meta_path.insert(0, _Finder())
