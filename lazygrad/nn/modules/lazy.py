"""Layers that learn their input's size from their first call."""

from __future__ import annotations

import inspect
from typing import Any

from lazygrad.autograd.grad_mode import no_grad
from lazygrad.core.overriding.helpers import refuse_overrides
from lazygrad.nn.modules import batchnorm, conv
from lazygrad.nn.modules.linear import Linear
from lazygrad.nn.modules.module import Module
from lazygrad.nn.modules.tables import mark_as_state
from lazygrad.nn.parameter import UninitializedBuffer, UninitializedParameter, is_lazy
from lazygrad.tensors.tensor import Tensor

__all__ = [
    "LazyBatchNorm1d", "LazyBatchNorm2d", "LazyBatchNorm3d", "LazyConv1d", "LazyConv2d", "LazyConv3d",
    "LazyConvTranspose1d", "LazyConvTranspose2d", "LazyConvTranspose3d", "LazyInstanceNorm1d", "LazyInstanceNorm2d",
    "LazyInstanceNorm3d", "LazyLinear",
]  # fmt: skip


class LazyModuleMixin(Module):
    """Subclasses define `initialize_parameters`, which takes the arguments of `forward`."""

    cls_to_become: type | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        refuse_overrides(self, "_infer_parameters", "_lazy_load_hook")
        self._load_hook = self.register_load_state_dict_pre_hook(LazyModuleMixin._take_saved_shapes)
        self._initialize_hook = self.register_forward_pre_hook(LazyModuleMixin._initialize, with_kwargs=True)

    def _uninitialized(self) -> dict[str, Any]:
        return {name: x for name, x in (self._parameters | self._buffers).items() if is_lazy(x)}

    def has_uninitialized_params(self) -> bool:
        return bool(self._uninitialized())

    def _take_saved_shapes(self, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        for name, x in self._uninitialized().items():
            if (saved := state_dict.get(prefix + name)) is not None and saved.numel():
                x.materialize(saved.shape)

    def _initialize(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.initialize_parameters(*args, **kwargs)
        if self.has_uninitialized_params():
            raise RuntimeError(f"{type(self).__name__} has not been fully initialized")
        for name in ("_load_hook", "_initialize_hook"):
            vars(self).pop(name).remove()
        self.__class__ = self.cls_to_become or type(self)


class _LazyLayer(LazyModuleMixin):
    """A built-in lazy layer. It is constructed as the plain layer with 0 for its first argument, the input size."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        plain = vars(cls).get("_plain", cls.__bases__[-1])
        if cls.cls_to_become is None and not issubclass(plain, _LazyLayer):
            _, *parameters = inspect.signature(plain).parameters.values()
            cls.cls_to_become, cls.__signature__ = plain, inspect.Signature(parameters)  # type: ignore[attr-defined]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(0, *args, **kwargs)
        for table, kind in ((self._parameters, UninitializedParameter), (self._buffers, UninitializedBuffer)):
            for name, x in table.items():
                if x is not None and x.ndim:
                    table[name] = kind(device=x.device, dtype=x.dtype)
                    mark_as_state(table[name])

    def reset_parameters(self) -> None:
        if not self.has_uninitialized_params():
            super().reset_parameters()  # type: ignore[misc]

    def _sized(self, input: Tensor) -> tuple[int, ...]:
        """Set the layer's input size from `input`, and return the weight's shape."""
        raise NotImplementedError

    @no_grad()
    def initialize_parameters(self, input: Tensor, *args: Any, **kwargs: Any) -> None:
        shape, waiting = self._sized(input), self._uninitialized()
        for name, x in waiting.items():
            x.materialize(shape if name == "weight" else [getattr(self, "out_channels", shape[0])])
        if waiting:
            self.reset_parameters()


class LazyLinear(_LazyLayer, Linear):
    def _sized(self, input: Tensor) -> tuple[int, ...]:
        self.in_features = input.shape[-1]
        return self.out_features, self.in_features


class _LazyConv(_LazyLayer):
    def _sized(self, input: Tensor) -> tuple[int, ...]:
        refuse_overrides(self, "_get_in_channels", "_get_num_spatial_dims")
        self.in_channels = input.shape[-self._dims - 1]
        self._check_settings()
        outer, inner = (self.out_channels, self.in_channels)[:: -1 if self.transposed else 1]
        return outer, inner // self.groups, *self.kernel_size


class _LazyNorm(_LazyLayer):
    """A lazy batch norm. As in PyTorch, it becomes an instance of its `_plain` class only at its first call."""

    def _sized(self, input: Tensor) -> tuple[int, ...]:
        self.num_features = input.shape[1]
        return (self.num_features,)


class _LazyInstanceNorm(_LazyNorm, batchnorm._InstanceNorm):
    """Unlike a plain instance norm, it has weights and running statistics by default."""

    _plain: Any = _LazyNorm

    def __init__(
        self,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(eps, momentum, affine, track_running_stats, device, dtype, bias=bias)


class LazyConv1d(_LazyConv, conv.Conv1d):
    pass


class LazyConvTranspose1d(_LazyConv, conv.ConvTranspose1d):
    pass


class LazyBatchNorm1d(_LazyNorm, batchnorm._BatchNorm):
    _plain, _ranks = batchnorm.BatchNorm1d, batchnorm.BatchNorm1d._ranks


class LazyConv2d(_LazyConv, conv.Conv2d):
    pass


class LazyConvTranspose2d(_LazyConv, conv.ConvTranspose2d):
    pass


class LazyBatchNorm2d(_LazyNorm, batchnorm._BatchNorm):
    _plain, _ranks = batchnorm.BatchNorm2d, batchnorm.BatchNorm2d._ranks


class LazyConv3d(_LazyConv, conv.Conv3d):
    pass


class LazyConvTranspose3d(_LazyConv, conv.ConvTranspose3d):
    pass


class LazyBatchNorm3d(_LazyNorm, batchnorm._BatchNorm):
    _plain, _ranks = batchnorm.BatchNorm3d, batchnorm.BatchNorm3d._ranks


class LazyInstanceNorm1d(_LazyInstanceNorm):
    cls_to_become, _ranks = batchnorm.InstanceNorm1d, batchnorm.InstanceNorm1d._ranks


class LazyInstanceNorm2d(_LazyInstanceNorm):
    cls_to_become, _ranks = batchnorm.InstanceNorm2d, batchnorm.InstanceNorm2d._ranks


class LazyInstanceNorm3d(_LazyInstanceNorm):
    cls_to_become, _ranks = batchnorm.InstanceNorm3d, batchnorm.InstanceNorm3d._ranks
