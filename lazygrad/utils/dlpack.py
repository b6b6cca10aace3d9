"""Copies of tensors to and from other libraries, by DLPack."""

from lazygrad.core.sharing.dlpack import from_dlpack, to_dlpack
from lazygrad.runtime.dlpack import DLDeviceType

__all__ = ["DLDeviceType", "from_dlpack", "to_dlpack"]
