"""Saves nested state as safetensors, and loads that, plain safetensors and PyTorch's checkpoints."""

from lazygrad.serialization.files import load, save

__all__ = ["load", "save"]
