"""Checkpoints in PyTorch's formats, and safetensors files."""

from lazygrad.serialization.allowlist import add_safe_globals, clear_safe_globals, get_safe_globals, safe_globals
from lazygrad.serialization.files import DEFAULT_PROTOCOL as DEFAULT_PROTOCOL
from lazygrad.serialization.files import get_unsafe_globals_in_checkpoint, load, save
from lazygrad.serialization.placement import default_restore_location


class SourceChangeWarning(Warning):
    """Programs filter it out. It is never raised, since no source code is read from a file."""


__all__ = [
    "SourceChangeWarning",
    "add_safe_globals",
    "clear_safe_globals",
    "default_restore_location",
    "get_safe_globals",
    "get_unsafe_globals_in_checkpoint",
    "load",
    "safe_globals",
    "save",
]
