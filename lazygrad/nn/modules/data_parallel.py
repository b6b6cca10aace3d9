"""The wrapper that scripts put around a model in case there are several GPUs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazygrad.nn.modules.module import Module
from lazygrad.tensors.device import DeviceLike
from lazygrad.tensors.tensor import Tensor

__all__ = ["DataParallel"]


def moved(x: Any, device: DeviceLike) -> Any:
    if isinstance(x, Tensor):
        return x.to(device)
    if isinstance(x, dict):
        return {key: moved(item, device) for key, item in x.items()}
    if isinstance(x, list | tuple):
        return getattr(x, "_make", type(x))(moved(item, device) for item in x)
    return x


class DataParallel(Module):
    """Runs `module` on one device, which is where its parameters are. The inputs are moved there."""

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[DeviceLike] | None = None,
        output_device: DeviceLike = None,
        dim: int = 0,
    ) -> None:
        super().__init__()
        if device_ids is not None and len(device_ids) > 1:
            raise NotImplementedError(f"DataParallel: device_ids={list(device_ids)} names more than one device")
        self.module = module.to(device_ids[0]) if device_ids else module
        self.device_ids, self.output_device, self.dim = list(device_ids or ()), output_device, dim

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        first = next(self.module.parameters(), None)
        device = None if first is None else first.device
        return moved(self.module(*moved(inputs, device), **moved(kwargs, device)), self.output_device)
