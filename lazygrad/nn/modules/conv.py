"""Convolutions and transposed convolutions in one to three dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from lazygrad.nn import functional as F
from lazygrad.nn.modules.members import weight_and_bias
from lazygrad.nn.modules.module import Module
from lazygrad.nn.modules.utils import Sizes, new_parameter, repeated, reset_uniform
from lazygrad.tensors.tensor import Tensor

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]


class _ConvNd(Module):
    _shown = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups", "bias")
    _dims: int
    _function: Callable[..., Tensor]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes,
        padding: Sizes | str,
        dilation: Sizes,
        transposed: bool,
        output_padding: Sizes,
        groups: int,
        bias: bool,
        padding_mode: str,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        """The arguments are in PyTorch's order, since users' layers derive from this class too."""
        super().__init__()
        self.transposed = transposed
        if not hasattr(self, "_dims"):
            self._dims = len(kernel_size)  # type: ignore[arg-type]
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride = repeated(kernel_size, self._dims), repeated(stride, self._dims)
        self.dilation = repeated(dilation, self._dims)
        self.padding: Any = padding if isinstance(padding, str) else repeated(padding, self._dims)
        self.padding_mode, self.output_padding = padding_mode, repeated(output_padding, self._dims)
        self._check_settings()
        self._reversed_padding_repeated_twice = self._widths()  # subclasses read it and set it
        outer, inner = (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        self.weight = new_parameter((outer, inner // groups, *self.kernel_size), device, dtype)
        self.register_parameter("bias", new_parameter((out_channels,), device, dtype) if bias else None)
        self.reset_parameters()

    def _check_settings(self) -> None:
        if self.groups <= 0 or self.in_channels % self.groups or self.out_channels % self.groups:
            raise ValueError(f"groups={self.groups} must divide {self.in_channels} and {self.out_channels} channels")
        if isinstance(self.padding, str) and self.padding not in ("same", "valid"):
            raise ValueError(f"padding must be sizes, 'same' or 'valid', not '{self.padding}'")
        if self.padding == "same" and set(self.stride) != {1}:
            raise ValueError("padding='same' is not supported for strided convolutions")
        modes = ("zeros",) if self.transposed else ("zeros", "reflect", "replicate", "circular")
        if self.padding_mode not in modes:
            raise ValueError(f"padding_mode must be one of {modes}, not '{self.padding_mode}'")

    def reset_parameters(self) -> None:
        reset_uniform(math.prod(self.weight.shape[1:]), self.weight, self.bias)

    def _spans(self) -> list[int]:
        """For each axis, how far a dilated window reaches past its first element."""
        return [d * (k - 1) for d, k in zip(self.dilation, self.kernel_size, strict=True)]

    def _widths(self) -> list[int]:
        """The padding as `pad` takes it."""
        if self.padding == "same":
            return [n for span in reversed(self._spans()) for n in (span // 2, span - span // 2)]
        return [0, 0] * self._dims if self.padding == "valid" else [n for p in self.padding[::-1] for n in (p, p)]


class _Conv(_ConvNd):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        window = kernel_size, stride, padding, dilation
        super().__init__(in_channels, out_channels, *window, False, 0, groups, bias, padding_mode, device, dtype)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input, padding = F.pad(input, self._reversed_padding_repeated_twice, self.padding_mode), 0
        return self._function(input, weight, bias, self.stride, padding, self.dilation, self.groups)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, *weight_and_bias(self))


class Conv1d(_Conv):
    _dims, _function = 1, staticmethod(F.conv1d)


class Conv2d(_Conv):
    _dims, _function = 2, staticmethod(F.conv2d)


class Conv3d(_Conv):
    _dims, _function = 3, staticmethod(F.conv3d)


class _ConvTransposeNd(_ConvNd):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        window = kernel_size, stride, padding, dilation
        super().__init__(
            in_channels, out_channels, *window, True, output_padding, groups, bias, padding_mode, device, dtype
        )

    def _output_padding(
        self, input: Tensor, output_size: Sequence[int] | None, *own_settings: Any, **named: Any
    ) -> tuple[int, ...]:
        return self.output_padding if output_size is None else self._padding_for(input, output_size)

    def _padding_for(self, input: Tensor, output_size: Sequence[int]) -> tuple[int, ...]:
        if len(output_size) not in (self._dims, input.ndim):
            raise ValueError(f"output_size must have {self._dims} or {input.ndim} sizes, not {len(output_size)}")
        axes = zip(input.shape[-self._dims :], self.stride, self.padding, self._spans(), strict=True)
        least = [(n - 1) * stride - 2 * padding + span + 1 for n, stride, padding, span in axes]
        extra = tuple(want - have for want, have in zip(output_size[-self._dims :], least, strict=True))
        if not all(0 <= n < stride for n, stride in zip(extra, self.stride, strict=True)):
            raise ValueError(f"output_size {tuple(output_size)} must be at least {least}, by less than the stride")
        return extra

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        extra = self._output_padding(input, output_size)
        return self._function(
            input, self.weight, self.bias, self.stride, self.padding, extra, self.groups, self.dilation
        )


class ConvTranspose1d(_ConvTransposeNd):
    _dims, _function = 1, staticmethod(F.conv_transpose1d)


class ConvTranspose2d(_ConvTransposeNd):
    _dims, _function = 2, staticmethod(F.conv_transpose2d)


class ConvTranspose3d(_ConvTransposeNd):
    _dims, _function = 3, staticmethod(F.conv_transpose3d)
