"""Copies of tensors to and from other libraries, by DLPack."""

from lazygrad.runtime.dlpack import DLDeviceType
from lazygrad.tensors.dlpack import from_dlpack, to_dlpack

__all__ = ["DLDeviceType", "from_dlpack", "to_dlpack"]
