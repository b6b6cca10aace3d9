"""Turns the arrays of a file into tensors, on the devices that `map_location` and the file ask for."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from lazygrad.tensors.device import device, device_name
from lazygrad.tensors.ops.creation import tensor
from lazygrad.tensors.tensor import Tensor


class Placement:
    """`home` was the writer's default device. What lived there goes to the reader's default device."""

    def __init__(self, map_location: Any) -> None:
        if not (map_location is None or callable(map_location) or isinstance(map_location, str | device | dict)):
            raise TypeError(f"map_location must be a device, a dict or a function, not {type(map_location).__name__}")
        self.map_location = device_name(map_location) if isinstance(map_location, str | device) else map_location
        self.home = "cpu"
        self._made: dict[Hashable, Tensor] = {}

    def shared(self, key: Hashable, read: Callable[[], np.ndarray], location: str) -> Tensor:
        """The tensors of one key share their storage, as tied weights do."""
        if key not in self._made:
            self._made[key] = self.place(read(), location)
        return self._made[key].detach()

    def place(self, array: np.ndarray, location: str) -> Tensor:
        if array.dtype == np.bool_ and array.size and array.view(np.uint8).max() > 1:
            raise ValueError("a tensor of bools holds a byte that is neither 0 nor 1")
        wanted = self.map_location
        if callable(wanted) and (placed := wanted(tensor(array, device="cpu"), location)) is not None:
            return placed
        if isinstance(wanted, dict):
            wanted = wanted.get(location)
        return tensor(array, device=wanted if isinstance(wanted, str | device) else self._restored(location))

    def _restored(self, location: str) -> str:
        try:
            return device_name(None if location == self.home else location)
        except RuntimeError as error:
            raise ValueError(
                f"it has tensors on {location}; pass map_location to load them elsewhere. {error}"
            ) from None
