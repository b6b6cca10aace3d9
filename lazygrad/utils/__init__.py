"""Datasets and loaders, activation checkpointing, and small things that the training library shares."""

from lazygrad.utils import _einops_backend, _pytree, checkpoint, data, dlpack, hooks

__all__ = ["_pytree", "checkpoint", "data", "dlpack", "hooks"]

_einops_backend.install()
