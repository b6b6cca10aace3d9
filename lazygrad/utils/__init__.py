"""Datasets and loaders, activation checkpointing, and small things that the training library shares."""

from lazygrad.utils import checkpoint, data, hooks

__all__ = ["checkpoint", "data", "hooks"]
