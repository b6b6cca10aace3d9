"""Chooses the device of each tensor in a file, from `map_location` and from where it was saved."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lazygrad.core.aliasing.growth import over_storage
from lazygrad.core.aliasing.views import flat_storage
from lazygrad.core.device import device, device_name
from lazygrad.core.layout.strides import geometry_of, root_storage
from lazygrad.engine.recorder import META
from lazygrad.ops.creation import tensor
from lazygrad.runtime.backends import default_device_name
from lazygrad.settings import settings
from lazygrad.tensors.tensor import Tensor


def home_device() -> str:
    """The device of a program that names none. As in PyTorch, `with device("meta")` does not empty a file."""
    return default_device_name() if settings.as_torch or device_name() == META else device_name()


def default_restore_location(storage: Tensor, location: str) -> Tensor:
    """Move what a `map_location` function was given to a device."""
    return storage.to(location)


def check_bools(data: np.ndarray) -> None:
    if data.size and data.view(np.uint8).max() > 1:
        raise ValueError("a tensor of bools holds a byte that is neither 0 nor 1")


def _over_result(x: Tensor, placed: Any) -> Tensor:
    """A tensor that is laid out as `x`, with the bytes of what a `map_location` function has returned for it."""
    if root_storage(placed) is root_storage(x):
        return x
    if (size := root_storage(placed).spec.nbytes) != x.nbytes:
        raise ValueError(f"map_location returned a storage of {size} bytes for one of {x.nbytes}")
    return over_storage(placed, x.dtype, geometry_of(x), 0).clone()


class Placement:
    """The devices for one file. What was on `home`, the writer's default device, goes to the reader's default."""

    def __init__(self, map_location: Any) -> None:
        if not (map_location is None or callable(map_location) or isinstance(map_location, str | device | dict)):
            raise TypeError(f"map_location must be a device, a dict or a function, not {type(map_location).__name__}")
        self.map_location = device_name(map_location) if isinstance(map_location, str | device) else map_location
        self.home = "cpu"

    def place(self, array: np.ndarray, location: str) -> Tensor:
        if array.dtype == np.bool_:
            check_bools(array)
        return self.make(lambda name: tensor(array, device=name), location)

    def make(self, make: Callable[[str], Tensor], location: str) -> Tensor:
        """The tensor that `make` gives for the chosen device."""
        wanted = self.map_location
        if callable(wanted):
            x = make("cpu")
            placed = wanted(flat_storage(x), location)
            return x.to(self._restored(location)) if placed is None else _over_result(x, placed)
        if isinstance(wanted, dict):
            wanted = wanted.get(location)
        return make(self._restored(location) if wanted is None else device_name(wanted))

    def _restored(self, location: str) -> str:
        try:
            if location != self.home:
                return device_name(location)
            return home_device() if location == "cpu" or device_name() == META else device_name()
        except RuntimeError as error:
            raise ValueError(
                f"it has tensors on {location}; pass map_location to load them elsewhere. {error}"
            ) from None
