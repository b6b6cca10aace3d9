"""The handle that registering a hook returns, where PyTorch has it."""

from lazygrad.core.gradients.hooks import RemovableHandle

__all__ = ["RemovableHandle"]
