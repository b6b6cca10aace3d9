"""The wrapper that scripts put around a model in case there are several GPUs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from lazygrad.core.device import DeviceLike, cuda_count
from lazygrad.nn.modules.module import Module
from lazygrad.tensors.state import replace_tensors

__all__ = ["DataParallel"]


def moved(tree: Any, device: DeviceLike) -> Any:
    """The tree with its tensors on `device`. As in PyTorch, only dicts, lists and tuples are entered."""
    return replace_tensors(lambda _, x: x.to(device), tree)


class DataParallel(Module):
    """Runs `module` on one GPU, and moves it and its inputs there. With no GPU it only calls the module."""

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[DeviceLike] | None = None,
        output_device: DeviceLike = None,
        dim: int = 0,
    ) -> None:
        super().__init__()
        gpus = cuda_count()
        self.device_ids = list(range(gpus) if device_ids is None or not gpus else device_ids)
        if len(self.device_ids) > 1:
            raise NotImplementedError(
                f"DataParallel: dividing a batch among the GPUs {self.device_ids} is not supported. Pass "
                "device_ids=[0], or use DistributedDataParallel."
            )
        self.module = module.to(self.device_ids[0]) if self.device_ids else module
        self.output_device, self.dim = output_device, dim

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """As in PyTorch, the output of a single device stays there, whatever `output_device` is."""
        if self.device_ids:
            arguments, keywords = self.scatter(inputs, kwargs, self.device_ids)
            return self.module(*arguments[0], **keywords[0]) if arguments or keywords else self.module()
        device = next((p.device for p in self.module.parameters()), None)
        return self.module(*moved(inputs, device), **moved(kwargs, device))

    def scatter(self, inputs: Any, kwargs: Any, device_ids: Sequence[DeviceLike]) -> tuple[Any, Any]:
        """The arguments for each device, and the keywords for each."""
        (device,) = device_ids
        return (moved(inputs, device),), (moved(kwargs or {}, device),)
