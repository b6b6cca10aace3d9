"""Helpers for publishing operations as functions and as methods."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

from lazygrad.core.aliasing.overlap import COMBINING, EffectRule
from lazygrad.core.aliasing.writes import inplace

F = TypeVar("F", bound=Callable[..., Any])


def with_inplace(function: F, effect: EffectRule = COMBINING) -> tuple[F, F]:
    """A function and its in-place form, as in `exp, exp_ = with_inplace(exp, ELEMENTWISE)`."""
    return function, inplace(function, effect)  # type: ignore[return-value]


def export_all(namespace: dict[str, Any], kind: type = object) -> None:
    """Set a module's `__all__` to its public names of that kind, without the submodules that Python binds there.

    A type checker sees no `__all__` then, and follows the module's `import *` lines instead.
    """
    found = (name for name, x in namespace.items() if isinstance(x, kind) and not isinstance(x, ModuleType))
    namespace["__all__"] = sorted(name for name in found if not name.startswith("_"))
