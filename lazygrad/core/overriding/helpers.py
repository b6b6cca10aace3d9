"""Refuses a subclass's version of a helper method that PyTorch would call, and that lazygrad has no use for."""

from __future__ import annotations


def refuse_overrides(x: object, *names: str) -> None:
    """Raise if the class of `x` has one of these methods. It is called where PyTorch would call them."""
    for name in names:
        if hasattr(type(x), name):
            raise NotImplementedError(
                f"{type(x).__name__} overrides {name}, a helper of PyTorch's that lazygrad would never call. "
                "Override the public method that calls it instead."
            )
