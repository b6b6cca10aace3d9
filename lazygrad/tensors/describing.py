"""A tensor's metadata, which needs no computation: its sizes, dtype, device and strides."""

from __future__ import annotations

from typing import Any, overload

from lazygrad.core import device as devices
from lazygrad.core.aliasing.twins import check_own
from lazygrad.core.arguments import axis
from lazygrad.core.base import TensorBase
from lazygrad.core.layout import strides
from lazygrad.core.layout.layouts import checked_format, contiguous_format, is_dense_in, memory_format, strided
from lazygrad.core.layout.unknown import check_known
from lazygrad.engine import recorder
from lazygrad.engine.record.spec import Size


def _along(values: tuple[int, ...], dim: int) -> int:
    if not values:
        raise IndexError(f"Dimension specified as {dim} but tensor has no dimensions")
    return values[axis(dim, len(values))]


class Describing(TensorBase):
    layout = strided
    is_sparse = is_quantized = is_nested = is_mps = is_xla = is_xpu = is_mkldnn = False

    @property
    def device(self) -> devices.device:
        return devices.shown(self._spec.device)

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def is_cpu(self) -> bool:
        return self._spec.device == "cpu"

    @property
    def is_meta(self) -> bool:
        return self._spec.device == recorder.META

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self._spec.nbytes

    @overload
    def size(self, dim: None = None) -> Size: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> Size | int:
        return self._spec.shape if dim is None else _along(self._spec.shape, dim)

    def dim(self) -> int:
        return len(self._spec.shape)

    def numel(self) -> int:
        return self._spec.shape.numel()

    ndimension, nelement = dim, numel

    def element_size(self) -> int:
        return self.dtype.itemsize

    def get_device(self) -> int:
        return -1 if self.device.index is None else self.device.index

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def is_signed(self) -> bool:
        return self.dtype.is_signed

    def is_complex(self) -> bool:
        return self.dtype.is_complex

    def is_inference(self) -> bool:
        return self._storage.version < 0

    def stride(self, dim: int | None = None) -> Any:
        """The strides that PyTorch would report. The compiler chooses the real layout."""
        check_known(self, "stride()")
        return strides.strides(self) if dim is None else _along(strides.strides(self), dim)

    def storage_offset(self) -> int:
        check_own(self, "storage_offset()")
        check_known(self, "storage_offset()")
        return strides.plain_offset(self)

    def is_contiguous(self, memory_format: memory_format = contiguous_format) -> bool:
        check_known(self, "is_contiguous()")
        if memory_format is contiguous_format:
            return strides.is_contiguous(self)
        return is_dense_in(checked_format(memory_format, contiguous_format), strides.geometry_of(self))

    def __len__(self) -> int:
        if not self._spec.shape:
            raise TypeError("len() of a 0-d tensor")
        return self._spec.shape[0]
