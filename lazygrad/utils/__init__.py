"""Datasets and loaders, and small things that the training library shares."""

from lazygrad.utils import data, hooks

__all__ = ["data", "hooks"]
