"""The handle that registering a hook returns, where PyTorch has it."""

from lazygrad.tensors.hooks import RemovableHandle

__all__ = ["RemovableHandle"]
